"""The dataset of one split of prepared examples."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch

from ...core.errors import require
from ...core.messages import counted
from ...core.tokenizer import IGNORE
from ..loading.mixture import Mixture, spread_sample
from ..loading.order import Draw
from ..tokens.layouts import no_split
from .packing import pack
from .store import SPLITS, ExampleStore

_PLACES_SHOWN = 3


class Examples:
    """A chat is one sample, or is left out if it is too long. A text is cut into samples that fit the context.

    Args:
        store: The prepared folder.
        split: train, val or test.
        context: The most tokens that the model is given at once.
        weights: What each corpus's share of the samples is proportional to.
        limit: Use only about this many samples.
    """

    def __init__(
        self,
        store: ExampleStore,
        split: str,
        context: int,
        weights: Mapping[str, float] | None = None,
        limit: int | None = None,
    ) -> None:
        self.store = store
        self.split = split
        self.context = context
        self._start_ids = np.array(store.meta["start_ids"], dtype=np.int64)
        require(context > len(self._start_ids), f"--data.context {context} is too small.")
        rows = store.table[store.table["split"] == SPLITS.index(split)]
        require(len(rows), no_split(store.folder, split))
        # The last token is only a target.
        is_too_long = (rows["is_text"] == 0) & (rows["length"] > context + 1)
        self._too_long = rows[is_too_long]
        self._total = len(rows)
        rows = self._with_texts_cut(rows[~is_too_long])
        require(len(rows), self.too_long_report() or no_split(store.folder, split))
        self.rows = rows[np.argsort(rows["corpus"], kind="stable")]
        corpora = store.meta["corpora"]
        sizes = np.bincount(self.rows["corpus"], minlength=len(corpora)).tolist()
        self.mixture = Mixture(dict(zip(corpora, sizes, strict=True)), weights) if weights else None
        if limit:
            self.rows = self.rows[spread_sample(sizes, limit)]

    def _with_texts_cut(self, rows: np.ndarray) -> np.ndarray:
        """Each piece of a text follows the model's start tokens. If it has none, it repeats the token before it."""
        overlap = 0 if len(self._start_ids) else 1
        size = self.context + 1 - len(self._start_ids)
        counts = np.where(rows["is_text"], -((overlap - rows["length"]) // (size - overlap)), 1)
        pieces = np.repeat(rows, counts)
        offsets = (np.arange(len(pieces)) - np.repeat(counts.cumsum() - counts, counts)) * (size - overlap)
        pieces["start"] += offsets
        pieces["length"] = np.where(pieces["is_text"], np.minimum(pieces["length"] - offsets, size), pieces["length"])
        return pieces

    def too_long_report(self) -> str | None:
        if not len(self._too_long):
            return None
        places = ", ".join(map(self.store.place_of, self._too_long[:_PLACES_SHOWN]))
        more = f" and {len(self._too_long) - _PLACES_SHOWN:,} more" if len(self._too_long) > _PLACES_SHOWN else ""
        return (
            f"Left out {len(self._too_long):,} of {counted(self._total, f'{self.split} example')} as too long for "
            f"--data.context {self.context}: {places}{more}. The longest needs {self._too_long['length'].max() - 1:,}."
        )

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the data. Checkpoints store this text and a resume compares it, so its wording is fixed."""
        shares = f", by corpus {list(self.mixture.quotas.values())}" if self.mixture else ""
        cut = f" of up to {self.context} tokens" if self.rows["is_text"].any() else ""
        return f"{len(self)} examples{cut}{shares}, content {self.store.files.digest}"

    def require_unchanged(self) -> None:
        self.store.files.require_unchanged()

    def read(self, indices: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each sample's ids, and whether each is scored."""
        rows = self.rows[indices]
        samples = self.store.read(list(zip(rows["start"].tolist(), rows["length"].tolist(), strict=True)))
        unscored = np.zeros(len(self._start_ids), dtype=bool)
        return [
            (np.append(self._start_ids, ids), np.append(unscored, scored)) if is_text else (ids, scored)
            for (ids, scored), is_text in zip(samples, rows["is_text"], strict=True)
        ]

    def make_batch(self, draw: Draw) -> dict[str, torch.Tensor]:
        """Returns a batch as :class:`~litrig.datamodules.ExampleFiles` describes it."""
        indices = self.mixture.samples(draw.indices, draw.epoch or 0) if self.mixture else draw.indices
        samples = self.read(indices)
        lengths = [len(ids) - 1 for ids, _ in samples]
        rows = pack(lengths)
        shape = (len(rows), max(sum(lengths[sample] for sample in row) for row in rows))
        batch = {name: np.zeros(shape, dtype=np.int64) for name in ("input_ids", "position_ids", "sample")}
        batch["targets"] = np.full(shape, IGNORE, dtype=np.int64)
        for number, row in enumerate(rows):
            end = 0
            for sample in row:
                ids, scored = samples[sample]
                start, end = end, end + lengths[sample]
                batch["input_ids"][number, start:end] = ids[:-1]
                batch["targets"][number, start:end] = np.where(scored[1:], ids[1:], IGNORE)
                batch["position_ids"][number, start:end] = np.arange(end - start)
                batch["sample"][number, start:end] = sample
            batch["position_ids"][number, end:] = np.arange(shape[1] - end)
        batch["index"] = indices
        if self.split != "train":
            batch["corpus"] = self.rows["corpus"][indices].astype(np.int64)[batch["sample"]]
        return {name: torch.from_numpy(values) for name, values in batch.items()}
