"""Windows of tokens, read from memory-mapped shards."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from ...core.errors import UserError
from ...core.files import content_digest
from ...core.tokenizer import IGNORE
from ..loading.order import Draw, mix
from .layouts import Shard

_SCAN_BUDGET = 1 << 29
_SCAN_BLOCK = 1 << 20
# Each map holds a file descriptor, and macOS allows a process 256.
_OPEN_SHARDS = 64


class TokenWindows:
    """The shards of one split, joined end to end and cut into windows of ``context`` targets that do not overlap.

    Outside training the last, short window is padded, so that every token but the first is scored once. In
    training it is dropped, and from the second epoch on the cuts move.
    """

    def __init__(
        self, shards: list[Shard], context: int, vocab_size: int, training: bool, token_bytes: np.ndarray | None = None
    ) -> None:
        self.shards, self.context, self.vocab_size = shards, context, vocab_size
        self.training, self.token_bytes = training, token_bytes
        self._bounds = np.cumsum([0] + [shard.count for shard in shards])
        self.tokens = int(self._bounds[-1])
        self._map = lru_cache(_OPEN_SHARDS)(Shard.map)

    def __len__(self) -> int:
        return (self.tokens - 1) // self.context if self.training else -(-(self.tokens - 1) // self.context)

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a memory map for a spawned worker would copy the whole file.
        return {name: value for name, value in self.__dict__.items() if name != "_map"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _map=lru_cache(_OPEN_SHARDS)(Shard.map))

    @cached_property
    def fingerprint(self) -> str:
        digest = content_digest([shard.path for shard in self.shards])
        return f"{self.tokens} tokens in windows of {self.context}, content {digest}"

    def check_ids(self) -> None:
        """Scan the split, or evenly spaced blocks of a very large one; :meth:`make_batch` checks the rest when read."""
        stride = _SCAN_BLOCK * -(-self.tokens // _SCAN_BUDGET)
        for shard in self.shards:
            ids = shard.map()
            for start in range(0, shard.count, stride):
                self._check(ids[start : start + _SCAN_BLOCK], shard.path)

    def _check(self, ids: np.ndarray, source: object) -> None:
        low, high = int(ids.min()), int(ids.max())
        if low < 0 or high >= self.vocab_size:
            raise UserError(
                f"{source} has the id {low if low < 0 else high}, outside the vocabulary of {self.vocab_size}. "
                "Give the --data.vocab_size or --data.tokenizer that these files were made with."
            )

    def make_batch(self, draw: Draw) -> dict[str, torch.Tensor]:
        starts = draw.indices * self.context
        if draw.epoch:
            shift = int(mix(np.array([draw.epoch]), 0)[0]) % self.context
            starts = np.minimum(starts + shift, self.tokens - 1 - self.context)
        places = starts[:, None] + np.arange(self.context + 1)
        ids = self._read(np.minimum(places, self.tokens - 1))
        self._check(ids, self.shards[0].path.parent)
        scored = places[:, 1:] < self.tokens
        batch = {"input_ids": ids[:, :-1].copy(), "targets": np.where(scored, ids[:, 1:], IGNORE)}
        if not self.training:
            batch["index"] = draw.indices
            if self.token_bytes is not None:
                batch["bytes"] = (self.token_bytes[ids[:, 1:]] * scored).sum(1)
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _read(self, places: np.ndarray) -> np.ndarray:
        if len(self.shards) == 1:
            return self._map(self.shards[0])[places].astype(np.int64)
        owners = np.searchsorted(self._bounds, places, side="right") - 1
        ids = np.empty(places.shape, dtype=np.int64)
        for owner in np.unique(owners):
            own = owners == owner
            ids[own] = self._map(self.shards[owner])[places[own] - self._bounds[owner]]
        return ids
