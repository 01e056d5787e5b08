"""Cuts a split that holds several corpora into windows, each of which lies within one corpus."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch

from ..loading.mixture import Mixture, spread_sample
from ..loading.order import Draw
from .shards import Shard
from .windows import TokenWindows


class CorpusWindows(TokenWindows):
    """Its evaluation batches also have ``corpus`` (batch, 1), the number of each window's corpus.

    Args:
        sizes: The tokens of each corpus, in their order in the shards.
        weights: For training: what each corpus's share of the windows is proportional to.
        limit: For evaluation: use only about this many windows.
    """

    def __init__(
        self,
        shards: list[Shard],
        context: int,
        vocab_size: int,
        sizes: Mapping[str, int],
        weights: Mapping[str, float] | None = None,
        token_bytes: np.ndarray | None = None,
        limit: int | None = None,
    ) -> None:
        super().__init__(shards, context, vocab_size, training=weights is not None, token_bytes=token_bytes)
        rounded = math.floor if self.training else math.ceil
        counts = {name: rounded(max(size - 1, 0) / context) for name, size in sizes.items()}
        self.mixture = None if weights is None else Mixture(counts, weights)
        self._first_tokens = np.cumsum([0, *sizes.values()])
        self._first_windows = np.cumsum([0, *counts.values()])
        self._used = spread_sample(list(counts.values()), limit) if limit else None

    def __len__(self) -> int:
        return int(self._first_windows[-1]) if self._used is None else len(self._used)

    @cached_property
    def fingerprint(self) -> str:
        return f"{super().fingerprint}, windows by corpus {self.mixture and list(self.mixture.quotas.values())}"

    def make_batch(self, draw: Draw) -> dict[str, torch.Tensor]:
        windows = draw.indices if self._used is None else self._used[draw.indices]
        if self.mixture:
            windows = self.mixture.samples(windows, draw.epoch or 0)
        corpora = np.searchsorted(self._first_windows, windows, side="right") - 1
        starts = self._first_tokens[corpora] + (windows - self._first_windows[corpora]) * self.context
        batch = self.batch_at(starts, self._first_tokens[corpora + 1], draw)
        return batch if self.training else batch | {"corpus": torch.from_numpy(corpora[:, None])}
