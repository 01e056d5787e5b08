"""The DataModule of a pretrained language model."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from lightning import LightningDataModule

from ..core.errors import require_positive
from ..core.language.chat import TokenPrompt
from ..core.messages import printable, say, warn
from ..core.raw_data import RawFormat
from ..core.run.checkpoint import SplitSizes
from ..core.steps import is_fitting
from .examples.split import Examples
from .examples.store import ExampleStore
from .loader import EvalLoader, TrainLoader
from .prepare import formats

#: Of a text, so many tokens are shown, or are a prompt.
_OPENING_TOKENS = 32


class ExampleFiles(LightningDataModule):
    """Reads chats and texts as separate examples, and packs a batch's examples side by side into rows.

    A batch has ``input_ids``, ``targets``, ``position_ids`` and ``sample``, all (rows, time). Each example's positions
    begin at 0, and ``sample`` is its place in the batch's ``index`` (batch_size,).

    Args:
        path: A folder from `litrig prepare chats`. On the command line also raw chats or text, which are prepared into
            the run folder.
        context: The most tokens of an example. A longer chat is left out and counted, and a longer text is cut.
        batch_size: Examples in a micro-batch on one rank.
        num_workers: Loader processes.
        weights: For several corpora: what each one's share of the examples is proportional to, such as
            {support: 3, general: 1}. By default its size.
        fit_val_examples: Validation during fit scores a fixed sample of about this many; validate scores all.
        tokenizer: For raw files: the model whose tokenizer and chat template to use. The command line takes it from
            --model.pretrained.
        revision: For raw files: that model's revision on the Hub.
        val_fraction: For raw files: the share of each corpus that is held out for validation.
        test_fraction: For raw files: the share of each corpus that is held out for testing.
        encoding: For raw files: their encoding.
        markers: For raw files: read a control token's name, such as <|im_end|>, as that token.
    """

    raw_formats: Sequence[RawFormat] = (formats.CHATS,)

    def __init__(
        self,
        path: str,
        context: int = 1024,
        batch_size: int = 8,
        num_workers: int = 0,
        weights: dict[str, float] | None = None,
        fit_val_examples: int = 256,
        tokenizer: str | None = None,
        revision: str | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.0,
        encoding: str = "utf-8",
        markers: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        # A Path among the hyperparameters would save, then fail to load.
        self.hparams.update(path=str(path), tokenizer=tokenizer and str(tokenizer))
        require_positive("data.", context=context, batch_size=batch_size, fit_val_examples=fit_val_examples)
        self.context = context
        self.batch_size = batch_size
        self.num_workers = num_workers
        self._store = ExampleStore(Path(path).expanduser())
        self._splits: dict[str, Examples] = {}
        self._has_shown_example = False
        meta = self._store.meta
        self.tokenizer = self._store.read_tokenizer()
        self.chat_template: str | None = meta["chat_template"]
        #: The names of the corpora, if there are several.
        self.corpora: list[str] = meta["corpora"] if len(meta["corpora"]) > 1 else []
        self.split_sizes = SplitSizes(corpus=[sum(meta["tokens"].values())], train=meta["tokens"].get("train", 0))

    @property
    def model_settings(self) -> dict[str, int]:
        """What the data needs of the model."""
        return {"vocab_size": self.tokenizer.vocab_size, "context": self.context}

    @property
    def _is_first_rank(self) -> bool:
        return self.trainer is None or self.trainer.is_global_zero

    def examples(self, split: str) -> Examples:
        """Returns the dataset of the train, val or test split."""
        if split not in self._splits:
            weights = self.hparams["weights"] if split == "train" else None
            self._splits[split] = Examples(self._store, split, self.context, weights)
            if (report := self._splits[split].too_long_report()) and self._is_first_rank:
                warn(report)
        return self._splits[split]

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.examples("train")
            if self.trainer is None or self.trainer.limit_val_batches:
                self.examples("val")

    def marked_example(self) -> str:
        """Returns a training example of middling length as the model sees it, with its scored parts between ⟦ and ⟧."""
        examples = self.examples("train")
        rows = examples.rows
        candidates = np.flatnonzero(rows["is_text"] == rows["is_text"].min())  # the chats, if there are any
        index = candidates[np.argsort(rows["length"][candidates], kind="stable")[len(candidates) // 2]]
        [(ids, scored)] = examples.read(np.array([index]))
        if rows["is_text"][index]:
            ids, scored = ids[:_OPENING_TOKENS], scored[:_OPENING_TOKENS]
        decode = self.tokenizer.decoder_after([])
        runs = groupby(zip(map(decode, ids.tolist()), scored, strict=True), key=lambda token: token[1])
        text = "".join(
            ("⟦{}⟧" if is_scored else "{}").format("".join(piece for piece, _ in run)) for is_scored, run in runs
        )
        return text + ("..." if rows["is_text"][index] else "")

    def held_out_prompts(self, count: int) -> list[TokenPrompt]:
        """Returns the openings of evenly spaced validation examples: a chat's ends before its first answer."""
        examples = self.examples("val")
        count = min(count, len(examples))
        indices = np.arange(count) * len(examples) // count
        prompts = []
        for (ids, scored), is_text in zip(examples.read(indices), examples.rows["is_text"][indices], strict=True):
            end = max(1, min(_OPENING_TOKENS, len(ids) // 2)) if is_text else int(scored.argmax())
            prompts.append(TokenPrompt(ids[:end].tolist(), self.tokenizer.decode(ids[:end].tolist())))
        return prompts

    def count_batch(self, batch: Mapping[str, Any]) -> tuple[int, int]:
        return len(batch["index"]), batch["input_ids"].numel()

    def train_dataloader(self) -> TrainLoader:
        if self._is_first_rank and not self._has_shown_example:
            self._has_shown_example = True
            say(f"A training example, with what is scored between ⟦ and ⟧:\n{printable(self.marked_example())}\n")
        return TrainLoader(self.examples("train"), self.trainer, self.batch_size, self.num_workers)

    def val_dataloader(self) -> EvalLoader:
        examples = self.examples("val")
        if is_fitting(self.trainer):
            examples = Examples(self._store, "val", self.context, limit=self.hparams["fit_val_examples"])
        return self._eval_loader(examples)

    def test_dataloader(self) -> EvalLoader:
        return self._eval_loader(self.examples("test"))

    def predict_dataloader(self) -> EvalLoader:
        """Returns the test split where there is one, else the validation split."""
        return self._eval_loader(self.examples("test" if "test" in self._store.meta["examples"] else "val"))

    def _eval_loader(self, examples: Examples) -> EvalLoader:
        return EvalLoader(examples, self.trainer, self.batch_size, self.num_workers)
