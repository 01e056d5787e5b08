"""Maps sample indices to the windows of blocks, and collates those windows into batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ...core.errors import require
from ..loading.order import Draw, permuted
from .bars import DAY_MS, time_text
from .blocks import Block
from .cache import BlockArrays, BlockCache

# A page that was read stays in a process's resident memory until its map is closed, so large blocks are reopened.
_LARGE_BLOCK_ROWS = 2_000_000
_WINDOWS_BEFORE_REOPENING = 256


class MarketWindows:
    """Serves ``counts[n]`` evenly spaced windows of block n, block after block. Evaluation uses this order.

    With ``named``, a batch also has each window's ``ticker`` and ``time``.
    """

    def __init__(self, blocks: Sequence[Block], counts: Sequence[int], cache: BlockCache, named: bool = False) -> None:
        self.blocks = list(blocks)
        self.counts = np.array(counts)
        self.cache = cache
        self.named = named
        self._open_blocks: dict[int, BlockArrays] = {}
        self._windows_read = 0

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a memory map for a spawned worker would copy the whole file.
        return {**self.__dict__, "_open_blocks": {}}

    def require_unchanged(self) -> None:
        """Raises a UserError if a local shard has changed since it was listed."""
        self.cache.guard.require_unchanged()

    def make_batch(self, draw: Draw) -> dict[str, Any]:
        """Returns a batch with the keys and shapes that :class:`~litrig.datamodules.MarketShards` lists."""
        block_starts = np.cumsum(self.counts) - self.counts
        block_indices = np.searchsorted(block_starts, draw.indices, side="right") - 1
        return self._collate(block_indices, draw.indices - block_starts[block_indices])

    def _window_indices(self, block_index: int, offsets: np.ndarray, available: int) -> np.ndarray:
        """Maps offsets below the block's count to indices among the ``available`` windows that it really has."""
        return offsets * available // self.counts[block_index]

    def _collate(self, block_indices: np.ndarray, offsets: np.ndarray) -> dict[str, Any]:
        """Makes a batch from each sample's block and its offset in that block, both (batch,)."""
        needed = np.unique(block_indices).tolist()
        self._windows_read += len(block_indices)
        self._open_only(needed)
        parts = [self._read_windows(index, offsets[block_indices == index]) for index in needed]
        batch = parts[0]
        if len(parts) > 1:
            # The parts are grouped by block, and this puts their rows back in the order that was asked for.
            order = np.argsort(np.argsort(block_indices, kind="stable"))
            batch = {name: np.concatenate([part[name] for part in parts])[order] for name in batch}
        return {name: rows.tolist() if name == "ticker" else torch.from_numpy(rows) for name, rows in batch.items()}

    def _open_only(self, needed: list[int]) -> None:
        """Opens the blocks with these indices, and closes all others."""
        has_large_block = any(len(arrays.time) > _LARGE_BLOCK_ROWS for arrays in self._open_blocks.values())
        if has_large_block and self._windows_read > _WINDOWS_BEFORE_REOPENING:
            self._open_blocks = {}
            self._windows_read = 0
        usable = {index: arrays for index, arrays in self._open_blocks.items() if not arrays.is_stale()}
        self._open_blocks = {}  # Windows cannot rebuild a block that is still mapped
        self._open_blocks = {index: usable.get(index) or self.cache.open(self.blocks[index]) for index in needed}

    def _read_windows(self, block_index: int, offsets: np.ndarray) -> dict[str, np.ndarray]:
        block = self.blocks[block_index]
        arrays = self._open_blocks[block_index]
        require_windows(block, len(arrays.anchors))
        last_rows = arrays.anchors[self._window_indices(block_index, offsets, len(arrays.anchors))].astype(np.int64)

        # These three are (windows, horizons). A target is unknown past the block's end, and across a break.
        target_rows = last_rows[:, None] + np.array(block.settings.horizons)
        known = target_rows < len(arrays.time)
        target_rows = np.where(known, target_rows, last_rows[:, None])
        known &= arrays.breaks[target_rows] == arrays.breaks[last_rows, None]
        returns = np.where(known, arrays.log_close[target_rows] - arrays.log_close[last_rows, None], 0)

        lookback = block.settings.lookback
        windows_by_first_row = sliding_window_view(arrays.features, (lookback, arrays.features.shape[1]))[:, 0]
        time = arrays.time[last_rows]
        batch = {
            "features": windows_by_first_row[last_rows - lookback + 1],
            "returns": returns.astype(np.float32),
            "known": known,
            "volatility": arrays.volatility[last_rows],
            "last_move": arrays.last_move[last_rows],
            "day": time // DAY_MS,
        }
        if self.named:
            batch |= {"ticker": arrays.names[arrays.ticker[last_rows]], "time": time}
        return batch


def require_windows(block: Block, count: int) -> None:
    require(
        count,
        f"The {block.split} split, from {time_text(block.start)} to {time_text(block.end)} UTC, gives no window in "
        f"{block.name}: no ticker has a bar there with --data.lookback {block.settings.lookback} bars before it and "
        "one after. Move --data.val_start and --data.test_start, or give a shorter lookback or more data.",
    )


class _EpochPlan(NamedTuple):
    #: The blocks' indices, in the epoch's order, (blocks,).
    order: np.ndarray
    #: The position in the epoch at which each of those begins, and the epoch's length, (blocks + 1,).
    starts: np.ndarray

    def turn_at(self, positions: np.ndarray | int) -> np.ndarray:
        """Returns the index into ``order`` of the block that covers each position."""
        return np.searchsorted(self.starts, positions, side="right") - 1


class MixedWindows(MarketWindows):
    """Serves training's order. Each epoch shuffles the blocks, and then the windows within each group of ``mix``.

    A block's count is a quota, estimated from Parquet footers and filled from a permutation of its real windows. So a
    resume finds any position without reading the shards before it.
    """

    def __init__(
        self, blocks: Sequence[Block], counts: Sequence[int], cache: BlockCache, mix: int, seed: int, fingerprint: str
    ) -> None:
        super().__init__(blocks, counts, cache)
        self.mix = mix
        self.seed = seed
        self.fingerprint = fingerprint
        self._epoch = 0
        self._latest_plan: dict[int, _EpochPlan] = {}
        #: The epoch and the group whose successor was prefetched last.
        self._prefetched_after: tuple[int, int] | None = None

    def _plan(self, epoch: int) -> _EpochPlan:
        if epoch not in self._latest_plan:
            order = permuted(np.arange(len(self.blocks)), len(self.blocks), self.seed, epoch)
            starts = np.concatenate([[0], np.cumsum(self.counts[order])])
            self._latest_plan = {epoch: _EpochPlan(order, starts)}
        return self._latest_plan[epoch]

    def blocks_at(self, epoch: int, position: int) -> list[Block]:
        """Returns the group of blocks that are being mixed at this position of an epoch, oldest first."""
        plan = self._plan(epoch)
        group = int(plan.turn_at(position)) // self.mix
        return [self.blocks[index] for index in sorted(self._group_members(plan, group))]

    def _group_members(self, plan: _EpochPlan, group: int) -> np.ndarray:
        return plan.order[group * self.mix : (group + 1) * self.mix]

    def make_batch(self, draw: Draw) -> dict[str, Any]:
        """Takes ``draw.indices`` as unshuffled positions in the epoch, and shuffles each within its group."""
        self._epoch = draw.epoch or 0
        plan = self._plan(self._epoch)
        groups = plan.turn_at(draw.indices) // self.mix
        shuffled = np.empty_like(draw.indices)
        for group in np.unique(groups).tolist():
            start = int(plan.starts[group * self.mix])
            end = int(plan.starts[min((group + 1) * self.mix, len(self.blocks))])
            in_group = groups == group
            offsets = draw.indices[in_group] - start
            shuffled[in_group] = start + permuted(offsets, end - start, self.seed, self._epoch, group)
        turns = plan.turn_at(shuffled)
        batch = self._collate(plan.order[turns], shuffled - plan.starts[turns])
        self._prefetch_after(int(groups.max()))
        return batch

    def _window_indices(self, block_index: int, offsets: np.ndarray, available: int) -> np.ndarray:
        if available == self.counts[block_index]:
            return offsets
        # Each epoch has another permutation, so that the same windows are not always the ones left out or repeated.
        return permuted(offsets % available, available, self.seed, self._epoch, block_index, 0)

    def _prefetch_after(self, group: int) -> None:
        """Starts building the next group's blocks, which after the last group are the next epoch's first."""
        if self._prefetched_after != (self._epoch, group) and len(self.blocks) > self.mix:
            self._prefetched_after = (self._epoch, group)
            upcoming = [self.blocks[index] for index in self._group_members(self._plan(self._epoch), group + 1)]
            self.cache.prefetch(upcoming or self.blocks_at(self._epoch + 1, 0))
