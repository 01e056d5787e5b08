"""Plans and builds blocks.

A block is one shard, or several small ones, sorted and with its features computed. It is built once, into files that
all workers and ranks map into memory.
"""

import contextlib
import json
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from ...core.files import digest
from ...core.messages import counted
from ...core.run.folder import FORMAT
from ..loading.order import mix
from .bars import COLUMNS, Bars, merge, unsorted_bars
from .features import FEATURES, MEMORY_BARS, WARM_UP_BARS, bar_features
from .shard_catalog import Shard
from .spool import BarSpool

#: Consecutive shards are joined until they have this many rows, so that daily bars get years of history.
BLOCK_ROWS = 4_000_000
# This bounds the temporary arrays, and keeps them in the processor's cache.
_ROWS_AT_ONCE = 1 << 17
#: The files of a built block, with their types. :class:`~.cache.BlockArrays` says what they hold.
ARRAY_TYPES = {
    "features": "<f2",
    "log_close": "<f8",
    "open_to_close": "<f4",
    "volatility": "<f4",
    "last_move": "<f4",
    "breaks": "<i4",
    "time": "<i8",
    "ticker": "<i4",
    "anchors": "<i4",
}


@dataclass(frozen=True)
class WindowSettings:
    """The options that decide a block's windows.

    Its repr is hashed into the data fingerprint that checkpoints store, so what that shows must not change.
    """

    lookback: int
    horizons: tuple[int, ...]
    stride: int
    bar_ms: int
    max_move: float
    tickers: tuple[str, ...] | None
    #: Bars before this time are not used, even as history.
    earliest: int
    #: The user's own columns, which follow the other features.
    extras: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Block:
    """Describes one part of a split.

    A window belongs to the block in which its longest horizon ends, so a block needs the one before it and never the
    one after. Each ticker's last windows are therefore left to the next block, unless this is the split's last.
    """

    shards: tuple[Shard, ...]
    #: The earlier shards, into which its first windows look back.
    history: tuple[Shard, ...]
    #: The whole split's span, in Unix milliseconds. No bar at or after ``end`` is read, so no target lies there.
    start: int
    end: int
    is_last: bool
    settings: WindowSettings
    split: str = "train"

    @property
    def name(self) -> str:
        return self.shards[0].name + (f" to {self.shards[-1].name}" if len(self.shards) > 1 else "")

    @cached_property
    def key(self) -> str:
        """Names the block's folder in the cache, by hashing all that its content depends on."""
        files = [
            [(shard.name, shard.digest, shard.version) for shard in group] for group in (self.shards, self.history)
        ]
        content = (self.start, self.end, self.is_last, self.settings, self.settings.extras)
        return digest(repr((FORMAT, ARRAY_TYPES, files, content)).encode())


def plan_blocks(
    shards: Sequence[Shard],
    start: int,
    end: int,
    settings: WindowSettings,
    rows: Callable[[Shard, int, int], float],
    split: str = "train",
) -> list[Block]:
    """Groups the shards of the split from ``start`` to ``end`` into blocks of at least BLOCK_ROWS, but for the last.

    ``rows(shard, start, end)`` estimates how many of a shard's bars are used in that time. With it, a shard that
    barely reaches into the split does not become a block of its own.
    """
    earlier = [shard for shard in shards if settings.earliest <= shard.last < start]
    history: list[Shard] = []
    while earlier and sum(rows(shard, settings.earliest, start) for shard in history) < BLOCK_ROWS:
        history.insert(0, earlier.pop())

    groups: list[list[Shard]] = []
    rows_in_group = 0.0
    for shard in shards:
        if shard.last >= start and shard.first < end:
            if not groups or rows_in_group >= BLOCK_ROWS:
                groups.append([])
                rows_in_group = 0.0
            groups[-1].append(shard)
            rows_in_group += rows(shard, start, end)

    return [
        Block(tuple(group), tuple(previous), start, end, group is groups[-1], settings, split)
        for previous, group in pairwise([history, *groups])
    ]


class CancelledError(Exception):
    """The program is ending, and a block that is being prefetched would hold up its exit."""


def _cancel_if_exiting() -> None:
    if not threading.main_thread().is_alive():
        raise CancelledError


@dataclass
class _BuildCounts:
    rows: int = 0
    breaks: int = 0
    windows: int = 0
    tickers: int = 0
    masked: int = 0
    stock_splits: int = 0
    dropped: int = 0

    def describe(self) -> str:
        return (
            f"{counted(self.windows, 'window')} of {counted(self.tickers, 'ticker')}. "
            f"Masked {self.stock_splits:,} likely splits and {self.masked - self.stock_splits:,} bad prints; "
            f"dropped {self.dropped:,} duplicate or bad rows."
        )


def build(block: Block, folder: Path) -> str:
    """Writes a block's files into the folder, a few tickers at a time. Returns a line that describes the block."""
    with contextlib.ExitStack() as stack:
        extras = block.settings.extras
        history = BarSpool(stack.enter_context(tempfile.TemporaryFile(dir=folder)), extras)
        current = BarSpool(stack.enter_context(tempfile.TemporaryFile(dir=folder)), extras)
        adjusted = frozenset(name for shard in (*block.history, *block.shards) for name in shard.adjusted_tickers())
        _fill_spool(history, block.history, block)
        counts = _BuildCounts(dropped=_fill_spool(current, block.shards, block))
        names = sorted(history.names | current.names)
        files = {name: stack.enter_context((folder / name).open("wb")) for name in ARRAY_TYPES}
        for bars, duplicates in _sorted_ticker_groups(history, current, names, block.settings):
            counts.dropped += duplicates
            _append(replace(bars, adjusted=adjusted), block, files, counts)
    (folder / "meta.json").write_text(json.dumps({"names": names, "features": len(FEATURES) + len(extras)}))
    return f"{block.name}, {block.split}: {counts.describe()}"


def _fill_spool(spool: BarSpool, shards: Sequence[Shard], block: Block) -> int:
    """Adds the shards' bars that the block may see to the spool. Returns the number of unusable rows."""
    unusable = 0
    for shard in shards:
        for table in shard.tables((*COLUMNS, *block.settings.extras), block.settings.tickers):
            _cancel_if_exiting()
            bars = unsorted_bars(table, block.settings.extras)
            unusable += len(table) - len(bars)
            is_visible = (bars.time >= block.settings.earliest) & (bars.time < block.end)
            spool.add(bars if is_visible.all() else bars.take(is_visible))
    pa.default_memory_pool().release_unused()
    return unusable


def _sorted_ticker_groups(
    history: BarSpool, current: BarSpool, names: list[str], settings: WindowSettings
) -> Iterator[tuple[Bars, int]]:
    """Yields the sorted bars of a few whole tickers, with the history that they need, and their count of duplicates."""
    history_needed = max(settings.horizons) + settings.lookback + MEMORY_BARS
    ticker_starts = np.concatenate([[0], np.cumsum(history.counts(names) + current.counts(names))])
    total_rows = ticker_starts[-1]
    group_bounds = np.unique(np.searchsorted(ticker_starts, [*range(0, total_rows, _ROWS_AT_ONCE), total_rows]))
    for low, high in pairwise(group_bounds):
        _cancel_if_exiting()
        parts = current.read(names[low], names[high - 1])
        rows = sum(map(len, parts))
        bars = merge(parts)
        duplicates = rows - len(bars)
        if history.rows:
            earlier = merge(history.read(names[low], names[high - 1]))
            bars = merge([earlier.take(earlier.bars_after() < history_needed), bars])
        index_in_block = low + np.searchsorted(names[low:high], bars.names)
        yield Bars(names, index_in_block[bars.ticker], bars.time, bars.values), duplicates


def _append(bars: Bars, block: Block, files: Mapping[str, IO[bytes]], counts: _BuildCounts) -> None:
    """Computes the arrays of a few tickers, appends them to the block's files, and updates ``counts``."""
    computed = bar_features(bars, block.settings.bar_ms, block.settings.max_move)
    bars_before = bars.bars_before()
    begins_ticker = bars_before == 0
    arrays = {
        "features": computed.features,
        "log_close": computed.log_close,
        "open_to_close": computed.log_close - np.log(bars.values["open"]),
        "volatility": computed.volatility,
        "last_move": computed.last_move,
        "breaks": counts.breaks + np.cumsum(computed.unknown | begins_ticker),
        "time": bars.time,
        "ticker": bars.ticker,
        "anchors": counts.rows + _window_ends(bars, bars_before, block),
    }
    for name, dtype in ARRAY_TYPES.items():
        files[name].write(arrays[name].astype(dtype, copy=False).tobytes())
    counts.rows += len(bars)
    counts.breaks = int(arrays["breaks"][-1])
    counts.windows += len(arrays["anchors"])
    counts.tickers += int(begins_ticker.sum())
    counts.masked += int(computed.unknown.sum())
    counts.stock_splits += computed.splits


def _window_ends(bars: Bars, bars_before: np.ndarray, block: Block) -> np.ndarray:
    """Returns the rows of ``bars`` at which this block's windows end, (windows,)."""
    settings = block.settings
    bars_after = bars.bars_after()
    longest_horizon = max(settings.horizons)
    block_start = min(shard.first for shard in block.shards)

    is_current = bars.time >= block_start
    current_bars_of_ticker = np.bincount(bars.ticker[is_current], minlength=len(bars.names))[bars.ticker]
    left_by_previous_block = bars_after - current_bars_of_ticker < longest_horizon
    kept_by_this_block = block.is_last | (bars_after >= longest_horizon)
    belongs_here = np.where(is_current, kept_by_this_block, left_by_previous_block)

    in_split = bars.time >= block.start
    has_history = bars_before >= settings.lookback - 1 + WARM_UP_BARS
    has_target = bars_after >= min(settings.horizons)
    # Each ticker and block has its own phase, or else a stride of 60 would train on one minute of the hour.
    phases = (mix(np.arange(len(bars.names)), block_start) % np.uint64(settings.stride)).astype(np.int32)
    on_stride = bars_after % settings.stride == phases[bars.ticker]
    return np.flatnonzero(belongs_here & in_split & has_history & has_target & on_stride)
