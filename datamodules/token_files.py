"""The DataModule of the language models."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from lightning import LightningDataModule

from ..core.errors import UserError, require, require_positive
from ..core.raw_data import RawFormat
from ..core.steps import is_fitting
from ..core.tokenizer import Tokenizer
from .loader import EvalLoader, TrainLoader
from .prepare import formats
from .tokens.corpus_windows import CorpusWindows
from .tokens.layouts import no_split, read_folder
from .tokens.music_vocabulary import CHORALE_PERIOD, has_bars, is_chorale, is_music
from .tokens.piece_windows import PieceWindows
from .tokens.windows import TokenWindows


class TokenFiles(LightningDataModule):
    """Reads windows of tokens from files, which may be larger than memory.

    A batch has ``input_ids`` and ``targets``, both (batch, context).

    Args:
        path: A folder of token files. On the command line also raw text or MIDI, which is prepared into the run folder.
        context: Tokens in a window.
        batch_size: Windows in a micro-batch on one rank.
        tokens_per_step: Tokens in an optimizer step over all ranks. Sets the Trainer's accumulation.
        num_workers: Loader processes. A window is one read, so they help only on slow disks.
        tokenizer: For raw text: char, bpe, a tokenizer file or a Hub name. A file or Hub name also serves token files
            that come with no tokenizer. A folder's own tokenizer always wins.
        vocab_size: The vocabulary of token files that come with no tokenizer, or the size of a bpe trained on raw text.
        fit_val_tokens: Validation during fit scores a fixed sample of about this many tokens; validate scores all.
        val_fraction: For raw files: the share held out for validation.
        test_fraction: For raw files: the share held out for testing.
        encoding: For raw text: its encoding.
        transpose: For music: move each training window by up to this many semitones.
        time_stretch: For MIDI: stretch each training window in time by up to this share, such as 0.05.
        weights: For several corpora: what each one's share of training is proportional to, such as {novels: 3, web: 1}.
            By default its size.
        markers: For raw text: read a control token's name, such as <|endoftext|>, as that token.
        text_rules: For raw text: the version of the rules that prepare it. By default a run's own, else the newest.
        tokenization: For raw MIDI: tsd, the default, or remi, which tells bars and suits sequenced music.
        midi_rules: For raw MIDI: the version of the rules that prepare it. By default a run's own, else the newest.
    """

    raw_formats: Sequence[RawFormat] = (formats.TEXT, formats.MIDI)

    def __init__(
        self,
        path: str,
        context: int = 1024,
        batch_size: int = 8,
        tokens_per_step: int | None = None,
        num_workers: int = 0,
        tokenizer: str | None = None,
        vocab_size: int | None = None,
        fit_val_tokens: int = 262_144,
        val_fraction: float = 0.1,
        test_fraction: float = 0.0,
        encoding: str = "utf-8",
        transpose: int = 0,
        time_stretch: float = 0.0,
        weights: dict[str, float] | None = None,
        markers: bool = False,
        text_rules: Literal[1, 2] | None = None,
        tokenization: Literal["tsd", "remi"] | None = None,
        midi_rules: Literal[1, 2] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        # A Path among the hyperparameters would save, then fail to load.
        self.hparams.update(path=str(path), tokenizer=tokenizer and str(tokenizer))
        require_positive("data.", context=context, batch_size=batch_size, tokens_per_step=tokens_per_step)
        require_positive("data.", vocab_size=vocab_size, fit_val_tokens=fit_val_tokens)
        self.path = path
        self.context = context
        self.batch_size = batch_size
        self.num_workers = num_workers

        folder = read_folder(Path(path).expanduser())
        self._shards = folder.splits
        self.split_sizes = folder.division
        #: Another name for ``split_sizes``.
        self.division = self.split_sizes
        self._corpus_sizes = folder.corpora
        #: The names of the corpora, if there are several.
        self.corpora = list(folder.corpora)
        self._windows: dict[str, TokenWindows] = {}
        self.tokenizer = folder.tokenizer
        if self.tokenizer is None and tokenizer not in (None, "char", "bpe"):
            self.tokenizer = Tokenizer.find(str(tokenizer))
        require(self.corpora or not weights, f"--data.weights is for several corpora, and {path} holds one.")
        known_size = self.tokenizer.vocab_size if self.tokenizer else folder.vocab_size or vocab_size
        if known_size is None:
            raise UserError(
                f"The token files in {path} come with no tokenizer. Give the one that made them, such as "
                "--data.tokenizer openai-community/gpt2, or at least --data.vocab_size."
            )
        self.vocab_size = known_size
        require(0 <= transpose <= 24, f"--data.transpose must be from 0 to 24 semitones, not {transpose}.")
        require(0 <= time_stretch <= 0.5, f"--data.time_stretch must be from 0 to 0.5, not {time_stretch}.")
        require(
            is_music(self.tokenizer) or not (transpose or time_stretch),
            f"--data.transpose and --data.time_stretch are for music, and {path} holds none. Set them to 0.",
        )
        require(
            not (time_stretch and self.tokenizer and has_bars(self.tokenizer)),
            f"--data.time_stretch would move notes out of their bars, and {path} holds REMI tokens. Set it to 0.",
        )

    @property
    def model_settings(self) -> dict[str, int]:
        """The model's arguments that the data decides: ``GPT(**datamodule.model_settings)``."""
        settings = {"vocab_size": self.vocab_size, "context": self.context}
        if self.tokenizer and is_chorale(self.tokenizer):
            settings["period"] = CHORALE_PERIOD
        return settings

    def windows(self, split: str) -> TokenWindows:
        """Returns the dataset of the train, val or test split."""
        if split not in self._windows:
            require(split in self._shards, no_split(Path(self.path), split))
            self._windows[split] = self._make_windows(split)
            self._windows[split].check_ids()
        return self._windows[split]

    def _make_windows(self, split: str, limit: int | None = None) -> TokenWindows:
        shards = self._shards[split]
        training = split == "train"
        if self.tokenizer and is_music(self.tokenizer):
            return PieceWindows(
                shards, self.context, self.tokenizer, training, self.hparams["transpose"], self.hparams["time_stretch"]
            )
        # Bits per byte are measured only outside training.
        token_bytes = self.tokenizer.token_bytes if self.tokenizer and not training else None
        weights = self.hparams["weights"] if training else None
        windows: TokenWindows
        if self.corpora and (weights or not training):
            sizes = {name: by_split.get(split, 0) for name, by_split in self._corpus_sizes.items()}
            windows = CorpusWindows(shards, self.context, self.vocab_size, sizes, weights, token_bytes, limit)
        else:
            windows = TokenWindows(shards, self.context, self.vocab_size, training, token_bytes)
        require(
            windows.tokens > self.context,
            f"The {split} split of {self.path} has {windows.tokens:,} tokens, and a window needs "
            f"{self.context + 1:,}. Use more text or a smaller --data.context.",
        )
        return windows

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.windows("train")
            self._set_accumulation()
            if self.trainer is None or self.trainer.limit_val_batches:
                self.windows("val")

    def _set_accumulation(self) -> None:
        """Has the Trainer accumulate as many micro-batches as make ``tokens_per_step``."""
        tokens_per_step = self.hparams["tokens_per_step"]
        trainer = self.trainer
        if tokens_per_step is None or trainer is None:
            return
        tokens_at_once = self.batch_size * self.context * trainer.world_size
        micro_batches, left_over = divmod(tokens_per_step, tokens_at_once)
        require(
            left_over == 0,
            f"--data.tokens_per_step {tokens_per_step} is not a multiple of batch_size x context x ranks = "
            f"{self.batch_size} x {self.context} x {trainer.world_size} = {tokens_at_once}. "
            "Change it or --data.batch_size.",
        )
        require(
            trainer.accumulate_grad_batches in (1, micro_batches),
            f"--data.tokens_per_step {tokens_per_step} means {micro_batches} micro-batches a step, but "
            f"--trainer.accumulate_grad_batches is {trainer.accumulate_grad_batches}. Give only one of them.",
        )
        trainer.accumulate_grad_batches = micro_batches

    def train_dataloader(self) -> TrainLoader:
        return TrainLoader(self.windows("train"), self.trainer, self.batch_size, self.num_workers)

    def val_dataloader(self) -> EvalLoader:
        if not is_fitting(self.trainer):
            return self._eval_loader("val")
        limit = math.ceil(self.hparams["fit_val_tokens"] / self.context)
        if self.corpora and limit < len(self.windows("val")):
            # Evenly spaced windows could miss a small corpus.
            return EvalLoader(self._make_windows("val", limit), self.trainer, self.batch_size, self.num_workers)
        return self._eval_loader("val", limit)

    def test_dataloader(self) -> EvalLoader:
        return self._eval_loader("test")

    def predict_dataloader(self) -> EvalLoader:
        """Returns the test split where there is one, else the validation split."""
        return self._eval_loader("test" if "test" in self._shards else "val")

    def _eval_loader(self, split: str, limit: int | None = None) -> EvalLoader:
        return EvalLoader(self.windows(split), self.trainer, self.batch_size, self.num_workers, limit=limit)
