"""Cuts memory-mapped token shards into windows, and collates the windows into batches."""

import math
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.errors import UserError
from ...core.files import content_digest
from ...core.tokenizer import IGNORE
from ..loading.order import Draw, mix
from .shards import Shard

_MAX_SCANNED_TOKENS = 1 << 29
_SCAN_BLOCK_TOKENS = 1 << 20
# Each memory map holds a file descriptor, and macOS allows a process 256.
_MAX_OPEN_SHARDS = 64


class TokenWindows:
    """Joins the shards of one split end to end, and cuts them into windows of ``context`` targets that do not overlap.

    In evaluation the last, short window is padded, so that every token but the first is scored once. In training it is
    dropped, and each epoch after the first shifts the cuts.

    Args:
        token_bytes: The UTF-8 length of each token (vocab_size,). With it, evaluation batches count their bytes.
    """

    def __init__(
        self, shards: list[Shard], context: int, vocab_size: int, training: bool, token_bytes: np.ndarray | None = None
    ) -> None:
        self.shards = shards
        self.context = context
        self.vocab_size = vocab_size
        self.training = training
        self.token_bytes = token_bytes
        self.tokens = sum(shard.count for shard in shards)
        self._shard_starts = np.cumsum([0] + [shard.count for shard in shards])
        self._map = lru_cache(_MAX_OPEN_SHARDS)(Shard.map)

    def __len__(self) -> int:
        targets = self.tokens - 1
        return targets // self.context if self.training else math.ceil(targets / self.context)

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a memory map for a spawned worker would copy the whole file.
        return {name: value for name, value in self.__dict__.items() if name != "_map"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _map=lru_cache(_MAX_OPEN_SHARDS)(Shard.map))

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the data. Checkpoints store this text and a resume compares it, so its wording is fixed."""
        digest = content_digest([shard.path for shard in self.shards])
        return f"{self.tokens} tokens in windows of {self.context}, content {digest}"

    def check_ids(self) -> None:
        """Refuses ids outside the vocabulary. A very large split is only sampled: :meth:`make_batch` checks too."""
        stride = _SCAN_BLOCK_TOKENS * math.ceil(self.tokens / _MAX_SCANNED_TOKENS)
        for shard in self.shards:
            ids = shard.map()
            for start in range(0, shard.count, stride):
                self._require_in_vocabulary(ids[start : start + _SCAN_BLOCK_TOKENS], shard.path)

    def _require_in_vocabulary(self, ids: np.ndarray, source: Path) -> None:
        low, high = int(ids.min()), int(ids.max())
        if low < 0 or high >= self.vocab_size:
            raise UserError(
                f"{source} has the id {low if low < 0 else high}, outside the vocabulary of {self.vocab_size}. "
                "Give the --data.vocab_size or --data.tokenizer that these files were made with, or move away any "
                "that is not meant as tokens."
            )

    def make_batch(self, draw: Draw) -> dict[str, torch.Tensor]:
        """Returns ``input_ids`` and ``targets`` (batch, context); in evaluation also ``index``, ``bytes`` (batch,)."""
        starts = draw.indices * self.context
        if draw.epoch:
            shift = int(mix(np.array([draw.epoch]), 0)[0]) % self.context
            starts = np.minimum(starts + shift, self.tokens - 1 - self.context)
        positions = starts[:, None] + np.arange(self.context + 1)
        ids = self._read(np.minimum(positions, self.tokens - 1))
        self._require_in_vocabulary(ids, self.shards[0].path.parent)
        is_scored = positions[:, 1:] < self.tokens
        batch = {"input_ids": ids[:, :-1].copy(), "targets": np.where(is_scored, ids[:, 1:], IGNORE)}
        if not self.training:
            batch["index"] = draw.indices
            if self.token_bytes is not None:
                batch["bytes"] = (self.token_bytes[ids[:, 1:]] * is_scored).sum(1)
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _read(self, positions: np.ndarray) -> np.ndarray:
        """Returns the ids at these positions of the joined shards, as int64 of the same shape."""
        if len(self.shards) == 1:
            return self._map(self.shards[0])[positions].astype(np.int64)
        shard_indices = np.searchsorted(self._shard_starts, positions, side="right") - 1
        ids = np.empty(positions.shape, dtype=np.int64)
        for index in np.unique(shard_indices):
            in_shard = shard_indices == index
            ids[in_shard] = self._map(self.shards[index])[positions[in_shard] - self._shard_starts[index]]
        return ids
