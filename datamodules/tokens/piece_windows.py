"""Cuts music into windows that never cross from one piece into the next."""

import math
from functools import cached_property

import numpy as np
import torch

from ...core.errors import require
from ...core.tokenizer import IGNORE, Tokenizer
from ..loading.order import Draw
from .music_vocabulary import START, MusicVocabulary
from .shards import Shard
from .windows import TokenWindows


class PieceWindows(TokenWindows):
    """Cuts pieces, each of which opens with a start token, into windows. A chorale's windows begin on a beat.

    In training a piece gives as many windows as would cover it, each cropped at random and augmented. In evaluation a
    window slides by a quarter of the context and scores only its new tokens, so every token after the start token is
    scored once.
    """

    def __init__(
        self,
        shards: list[Shard],
        context: int,
        tokenizer: Tokenizer,
        training: bool,
        transpose: int = 0,
        time_stretch: float = 0.0,
    ) -> None:
        super().__init__(shards, context, tokenizer.vocab_size, training)
        self.vocabulary = MusicVocabulary(tokenizer)
        self.transpose = transpose
        self.time_stretch = time_stretch
        period = self.vocabulary.period
        require(context % (4 * period) == 0, f"--data.context must be a multiple of {4 * period} for this music.")
        self._stride = context if training else context // 4
        # These three have one entry a piece; the last also ends with the number of windows.
        self._piece_starts = np.flatnonzero(shards[0].map() == tokenizer.vocabulary[START])
        self._target_counts = np.diff(self._piece_starts, append=self.tokens) - 1
        beyond_first_window = np.maximum(self._target_counts - context, 0)
        window_counts = 1 + np.ceil(beyond_first_window / self._stride).astype(np.int64)
        self._first_windows = np.concatenate([[0], np.cumsum(window_counts)])

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    @cached_property
    def fingerprint(self) -> str:
        return f"{super().fingerprint}, transpose {self.transpose}, time_stretch {self.time_stretch}"

    def make_batch(self, draw: Draw) -> dict[str, torch.Tensor]:
        """Returns ``input_ids`` and ``targets`` (batch, context), right-padded; in evaluation also ``index``."""
        inputs = np.zeros((len(draw.indices), self.context), dtype=np.int64)
        targets = np.full_like(inputs, IGNORE)
        for row, (index, seed) in enumerate(zip(draw.indices, draw.seeds, strict=True)):
            piece = int(np.searchsorted(self._first_windows, index, side="right")) - 1
            window_in_piece = index - self._first_windows[piece]
            if self.training:
                ids = self._augmented_crop(piece, seed)
            else:
                ids = self._window(piece, window_in_piece * self._stride)
            inputs[row, : len(ids) - 1] = ids[:-1]
            targets[row, : len(ids) - 1] = ids[1:]
            if window_in_piece > 0 and not self.training:
                # The window before has scored these.
                targets[row, : self.context - self._stride] = IGNORE
        batch = {"input_ids": inputs, "targets": targets}
        if not self.training:
            batch["index"] = draw.indices
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _window(self, piece: int, start: int) -> np.ndarray:
        """Returns up to ``context`` + 1 ids of a piece, from its token number ``start``."""
        end = min(start + self.context, self._target_counts[piece]) + 1
        return self._read(self._piece_starts[piece] + np.arange(start, end))

    def _augmented_crop(self, piece: int, seed: int) -> np.ndarray:
        """Returns a random window of a piece, transposed and stretched at random."""
        random = np.random.default_rng(seed)
        period = self.vocabulary.period
        # Starts are counted in periods. They are drawn past both ends and clipped, or else a piece's opening and
        # close would hardly ever be seen.
        last_start = math.ceil(max(self._target_counts[piece] - self.context, 0) / period)
        margin = self.context // (2 * period)
        start = int(np.clip(random.integers(-margin, last_start + margin + 1), 0, last_start))
        ids = self._window(piece, period * start)
        ids = self.vocabulary.transposed(ids, int(random.integers(-self.transpose, self.transpose + 1)))
        if self.time_stretch:
            ids = self.vocabulary.stretched(ids, 1 + random.uniform(-self.time_stretch, self.time_stretch))
        return ids
