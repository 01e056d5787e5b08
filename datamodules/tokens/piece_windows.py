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
        start_id = tokenizer.vocabulary[START]
        # These three have one entry a piece; the last also ends with the number of windows.
        self._piece_starts = np.concatenate([at + np.flatnonzero(ids == start_id) for at, ids in self._scan(0)])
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
        pieces = np.searchsorted(self._first_windows, draw.indices, side="right") - 1
        windows_in_piece = draw.indices - self._first_windows[pieces]
        if self.training:
            generators = [np.random.default_rng(seed) for seed in draw.seeds]
            starts = np.array([self._random_start(*pair) for pair in zip(pieces, generators, strict=True)])
            windows = list(map(self._augmented, self._windows(pieces, starts), generators))
        else:
            windows = self._windows(pieces, windows_in_piece * self._stride)
        for row, ids in enumerate(windows):
            inputs[row, : len(ids) - 1] = ids[:-1]
            targets[row, : len(ids) - 1] = ids[1:]
        if not self.training:
            # The window before has scored these.
            targets[windows_in_piece > 0, : self.context - self._stride] = IGNORE
        batch = {"input_ids": inputs, "targets": targets}
        if not self.training:
            batch["index"] = draw.indices
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _windows(self, pieces: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
        """Returns up to ``context`` + 1 ids of each piece, from its token number in ``starts``."""
        lengths = np.minimum(self.context, self._target_counts[pieces] - starts) + 1
        rows = self._read((self._piece_starts[pieces] + starts).tolist(), int(lengths.max()))
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def _random_start(self, piece: int, random: np.random.Generator) -> int:
        """Draws the token of a piece at which a training window begins."""
        period = self.vocabulary.period
        # Starts are counted in periods. They are drawn past both ends and clipped, or else a piece's opening and
        # close would hardly ever be seen.
        last_start = math.ceil(max(self._target_counts[piece] - self.context, 0) / period)
        margin = self.context // (2 * period)
        return period * int(np.clip(random.integers(-margin, last_start + margin + 1), 0, last_start))

    def _augmented(self, ids: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Transposes and stretches a window at random."""
        ids = self.vocabulary.transposed(ids, int(random.integers(-self.transpose, self.transpose + 1)))
        if self.time_stretch:
            ids = self.vocabulary.stretched(ids, 1 + random.uniform(-self.time_stretch, self.time_stretch))
        return ids
