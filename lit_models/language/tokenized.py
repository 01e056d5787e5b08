"""The base class of the models that read tokens. Their checkpoints carry the tokenizer."""

from ...core.errors import require
from ...core.lightning_internals import datamodule_of, trainer_of
from ...core.protocols import HasSplitSizes, HasTokenizer
from ...core.run.checkpoint import Checkpoint, SplitSizes, model_info, stamp
from ...core.steps import is_fitting
from ...core.tokenizer import Tokenizer
from ..base import BaseModule


class TokenizedModule(BaseModule):
    """Takes its ``tokenizer`` from the DataModule or a checkpoint, and refuses data that was made with another."""

    tokenizer: Tokenizer | None = None
    _trained_split_sizes: SplitSizes | None = None

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = datamodule_of(self.trainer)
        if isinstance(data, HasTokenizer) and isinstance(data.tokenizer, Tokenizer):
            self._set_tokenizer(data.tokenizer)
        if stage == "fit":
            self._trained_split_sizes = self._data_split_sizes()

    def _data_split_sizes(self) -> SplitSizes | None:
        data = datamodule_of(self.trainer)
        return data.split_sizes if isinstance(data, HasSplitSizes) else None

    def overlap_with_training(self, split: str) -> str | None:
        """Warns when the same corpus now has a smaller training split, since the rest has moved into the others."""
        before = self._trained_split_sizes
        now = self._data_split_sizes()
        if not (before and now) or before["corpus"] != now["corpus"]:
            return None
        if before.get("stretches", 1) != now.get("stretches", 1):
            return (
                "This is the model's own training data, with other parts of it held out, so these figures may flatter "
                "it. Give --data.path the data that it was trained on."
            )
        if before["train"] <= now["train"]:
            return None
        return (
            f"This is the model's own training data, divided anew: {1 - now['train'] / before['train']:.0%} of what it "
            "trained on is now held out, so these figures may flatter it. For other shares, train a new run."
        )

    def _set_tokenizer(self, tokenizer: Tokenizer) -> None:
        require(
            self.tokenizer is None or self.tokenizer.vocabulary == tokenizer.vocabulary,
            "The data was tokenized with another vocabulary than the model was trained on, so its ids mean other "
            "things. Give --data.path the raw files. Or prepare text with --tokenizer set to the folder of the "
            "model's training data, or to its pretrained model; and MIDI with the model's --tokenization.",
        )
        self.tokenizer = tokenizer

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        info = stamp(checkpoint, self)
        info["tokenizer"] = self.tokenizer.definition if self.tokenizer else None
        if self.tokenizer:
            info["separator"] = self.tokenizer.separator
            info["markers"] = self.tokenizer.markers
        info["division"] = self._trained_split_sizes

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_load_checkpoint(checkpoint)
        info = model_info(checkpoint)
        if not is_fitting(trainer_of(self)):
            self._trained_split_sizes = info.get("division")
        if definition := info.get("tokenizer"):
            self._set_tokenizer(Tokenizer.stored(definition, info))
