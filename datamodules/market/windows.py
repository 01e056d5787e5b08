"""Which window of which block a sample number means, in training and outside it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ...core.errors import require
from ..loading.order import Draw, permuted
from .bars import DAY_MS, time_text
from .blocks import Block, BlockArrays, BlockCache

# Pages once read stay in a process's resident memory until the map is closed.
_LARGE_BLOCK_ROWS = 2_000_000
_WINDOWS_A_MAPPING = 256


class MarketWindows:
    """``counts[n]`` windows of each block, evenly spaced: all of them when that is how many it has."""

    def __init__(self, blocks: Sequence[Block], counts: Sequence[int], cache: BlockCache, named: bool = False) -> None:
        self.blocks, self.counts, self.cache, self.named = list(blocks), np.array(counts), cache, named
        self._open: dict[int, BlockArrays] = {}
        self._windows_read = 0

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a memory map for a spawned worker would copy the whole file.
        return {**self.__dict__, "_open": {}}

    def make_batch(self, draw: Draw) -> dict[str, Any]:
        starts = np.cumsum(self.counts) - self.counts
        numbers = np.searchsorted(starts, draw.indices, side="right") - 1
        return self._batch(numbers, draw.indices - starts[numbers])

    def _choose(self, number: int, slots: np.ndarray, available: int) -> np.ndarray:
        return slots * available // self.counts[number]

    def _batch(self, numbers: np.ndarray, slots: np.ndarray) -> dict[str, Any]:
        needed = np.unique(numbers).tolist()
        self._windows_read += len(numbers)
        is_large = any(len(block.arrays["time"]) > _LARGE_BLOCK_ROWS for block in self._open.values())
        if is_large and self._windows_read > _WINDOWS_A_MAPPING:
            self._open, self._windows_read = {}, 0
        self._open = {n: self._open.get(n) or self.cache.open(self.blocks[n]) for n in needed}
        parts = [self._windows(number, slots[numbers == number]) for number in needed]
        batch = parts[0]
        if len(parts) > 1:
            order = np.argsort(np.argsort(numbers, kind="stable"))
            batch = {name: np.concatenate([part[name] for part in parts])[order] for name in batch}
        return {name: v.tolist() if name == "ticker" else torch.from_numpy(v) for name, v in batch.items()}

    def _windows(self, number: int, slots: np.ndarray) -> dict[str, np.ndarray]:
        block, opened = self.blocks[number], self._open[number]
        require_windows(block, len(opened.anchors))
        arrays, lookback = opened.arrays, block.settings.lookback
        ends = opened.anchors[self._choose(number, slots, len(opened.anchors))].astype(np.int64)
        later = ends[:, None] + np.array(block.settings.horizons)
        known = later < len(arrays["time"])
        later = np.where(known, later, ends[:, None])
        known &= arrays["breaks"][later] == arrays["breaks"][ends, None]
        moves = np.where(known, arrays["log_close"][later] - arrays["log_close"][ends, None], 0)
        windows = sliding_window_view(arrays["features"], (lookback, arrays["features"].shape[1]))[:, 0]
        time = arrays["time"][ends]
        batch = {"features": windows[ends - lookback + 1], "returns": moves.astype(np.float32), "known": known}
        batch |= {
            "volatility": arrays["volatility"][ends],
            "last_move": arrays["last_move"][ends],
            "day": time // DAY_MS,
        }
        return batch | ({"ticker": opened.names[arrays["ticker"][ends]], "time": time} if self.named else {})


def require_windows(block: Block, count: int) -> None:
    require(
        count,
        f"The {block.split} split, from {time_text(block.start)} to {time_text(block.end)} UTC, gives no window in "
        f"{block.name}: no ticker has a bar there with --data.lookback {block.settings.lookback} bars before it and "
        "one after. Move --data.val_start and --data.test_start, or give a shorter lookback or more data.",
    )


class MixedWindows(MarketWindows):
    """Training's order. Each epoch shuffles the blocks, takes them ``mix`` at a time, and shuffles within those.

    A block's count is a quota from its Parquet footers, filled from a permutation of its windows. So any position
    can be found without reading a shard before it.
    """

    def __init__(
        self, blocks: Sequence[Block], counts: Sequence[int], cache: BlockCache, mix: int, seed: int, fingerprint: str
    ) -> None:
        super().__init__(blocks, counts, cache)
        self.mix, self.seed, self.fingerprint = mix, seed, fingerprint
        self._plans: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._epoch, self._fetched_after = 0, (-1, -1)

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's order of blocks, and the position at which each begins, with the epoch's length last."""
        if epoch not in self._plans:
            order = permuted(np.arange(len(self.blocks)), len(self.blocks), self.seed, epoch)
            self._plans = {epoch: (order, np.concatenate([[0], np.cumsum(self.counts[order])]))}
        return self._plans[epoch]

    def blocks_at(self, epoch: int, position: int) -> list[Block]:
        order, starts = self._plan(epoch)
        first = (int(np.searchsorted(starts, position, side="right")) - 1) // self.mix * self.mix
        return [self.blocks[number] for number in sorted(order[first : first + self.mix])]

    def make_batch(self, draw: Draw) -> dict[str, Any]:
        self._epoch = draw.epoch or 0
        order, starts = self._plan(self._epoch)
        groups = (np.searchsorted(starts, draw.indices, side="right") - 1) // self.mix
        positions = np.empty_like(draw.indices)
        for group in np.unique(groups).tolist():
            low, high = int(starts[group * self.mix]), int(starts[min((group + 1) * self.mix, len(order))])
            inside = groups == group
            positions[inside] = low + permuted(draw.indices[inside] - low, high - low, self.seed, self._epoch, group)
        places = np.searchsorted(starts, positions, side="right") - 1
        batch = self._batch(order[places], positions - starts[places])
        self._fetch_after(int(groups.max()))
        return batch

    def _choose(self, number: int, slots: np.ndarray, available: int) -> np.ndarray:
        if available == self.counts[number]:
            return slots
        # Another permutation each epoch, so that the same windows are not always the ones left out or repeated.
        return permuted(slots % available, available, self.seed, self._epoch, number, 0)

    def _fetch_after(self, group: int) -> None:
        if self._fetched_after != (self._epoch, group) and len(self.blocks) > self.mix:
            self._fetched_after = self._epoch, group
            following = self._plan(self._epoch)[0][(group + 1) * self.mix :][: self.mix]
            upcoming = [self.blocks[number] for number in following] or self.blocks_at(self._epoch + 1, 0)
            self.cache.fetch_ahead(upcoming)
