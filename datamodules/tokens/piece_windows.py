"""Windows of music, which never cross from one piece into the next."""

from functools import cached_property

import numpy as np
import torch

from ...core.errors import require
from ...core.tokenizer import IGNORE, Tokenizer
from ..loading.order import Draw
from .layouts import Shard
from .music_vocabulary import START, MusicVocabulary
from .windows import TokenWindows


class PieceWindows(TokenWindows):
    """Pieces, each opened by a start token, in windows that begin on a beat where beats have a fixed length.

    In training a piece gives as many windows as would cover it, each at a random place. Outside training each moves on
    by a quarter and scores only what is new, so that every token but the start token is scored once.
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
        self.vocabulary, self.transpose, self.time_stretch = MusicVocabulary(tokenizer), transpose, time_stretch
        period = self.vocabulary.period
        require(context % (4 * period) == 0, f"--data.context must be a multiple of {4 * period} for this music.")
        self._stride = context if training else context // 4
        self._firsts = np.flatnonzero(shards[0].map() == tokenizer.vocabulary[START])
        self._targets = np.diff(self._firsts, append=self.tokens) - 1
        counts = 1 + -(-np.maximum(self._targets - context, 0) // self._stride)
        self._window_bounds = np.concatenate([[0], np.cumsum(counts)])

    def __len__(self) -> int:
        return int(self._window_bounds[-1])

    @cached_property
    def fingerprint(self) -> str:
        return f"{super().fingerprint}, transpose {self.transpose}, time_stretch {self.time_stretch}"

    def make_batch(self, draw: Draw) -> dict[str, torch.Tensor]:
        inputs = np.zeros((len(draw.indices), self.context), dtype=np.int64)
        targets = np.full_like(inputs, IGNORE)
        for row, (index, seed) in enumerate(zip(draw.indices, draw.seeds, strict=True)):
            piece = np.searchsorted(self._window_bounds, index, side="right") - 1
            number = index - self._window_bounds[piece]
            ids = self._augmented(piece, seed) if self.training else self._window(piece, number * self._stride)
            inputs[row, : len(ids) - 1], targets[row, : len(ids) - 1] = ids[:-1], ids[1:]
            if number and not self.training:
                targets[row, : self.context - self._stride] = IGNORE
        batch = {"input_ids": inputs, "targets": targets} | ({} if self.training else {"index": draw.indices})
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _window(self, piece: np.integer, start: int) -> np.ndarray:
        end = min(start + self.context, self._targets[piece]) + 1
        return self._read(self._firsts[piece] + np.arange(start, end))

    def _augmented(self, piece: np.integer, seed: int) -> np.ndarray:
        random, period = np.random.default_rng(seed), self.vocabulary.period
        latest = -(-max(self._targets[piece] - self.context, 0) // period)
        # Drawn past both ends and pulled back, or a piece's opening and close would hardly ever be seen.
        margin = self.context // (2 * period)
        ids = self._window(piece, period * int(np.clip(random.integers(-margin, latest + margin + 1), 0, latest)))
        ids = self.vocabulary.transposed(ids, int(random.integers(-self.transpose, self.transpose + 1)))
        if self.time_stretch:
            ids = self.vocabulary.stretched(ids, 1 + random.uniform(-self.time_stretch, self.time_stretch))
        return ids
