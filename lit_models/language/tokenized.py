"""A model of tokens, whose checkpoints carry its tokenizer."""

from typing import Any

from ...core.datamodule import from_datamodule
from ...core.errors import require
from ...core.steps import is_fitting
from ...core.tokenizer import Tokenizer
from ..base import BaseModule


class TokenizedModule(BaseModule):
    """Takes its ``tokenizer`` from the DataModule or a checkpoint, and refuses data that was made with another."""

    tokenizer: Tokenizer | None = None
    _trained_on: dict[str, Any] | None = None

    def setup(self, stage: str) -> None:
        super().setup(stage)
        tokenizer = from_datamodule(self.trainer, "tokenizer")
        if isinstance(tokenizer, Tokenizer):
            self._adopt(tokenizer)
        if stage == "fit":
            self._trained_on = from_datamodule(self.trainer, "split_sizes")

    def overlap_with_training(self, split: str) -> str | None:
        before, now = self._trained_on, from_datamodule(self.trainer, "split_sizes")
        if not (before and now) or before["corpus"] != now["corpus"] or before["train"] <= now["train"]:
            return None
        return (
            f"This is the model's own training data, divided anew: {1 - now['train'] / before['train']:.0%} of what it "
            "trained on is now held out, so these figures may flatter it. For other shares, train a new run."
        )

    def _adopt(self, tokenizer: Tokenizer) -> None:
        require(
            self.tokenizer is None or self.tokenizer.vocabulary == tokenizer.vocabulary,
            "The data was tokenized with another vocabulary than the model was trained on, so its ids mean other "
            "things. Give --data.path the raw text, or prepare it with --tokenizer set to the folder of the "
            "model's training data, or to its pretrained model.",
        )
        self.tokenizer = tokenizer

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["litrig"]["tokenizer"] = self.tokenizer.definition if self.tokenizer else None
        checkpoint["litrig"]["division"] = self._trained_on

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if not is_fitting(self._trainer):
            self._trained_on = checkpoint.get("litrig", {}).get("division")
        if definition := checkpoint.get("litrig", {}).get("tokenizer"):
            self._adopt(Tokenizer(definition))
