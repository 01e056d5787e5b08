"""Blocks: a shard, or several small ones, sorted once with its features into files that workers and ranks map."""

import contextlib
import json
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from filelock import FileLock

from ...core.errors import RunError, first_line
from ...core.files import atomic_folder, digest, remove_partials
from ...core.messages import counted, say
from ...core.run.folder import FORMAT
from ..loading.order import mix
from .bars import Bars, merge, unsorted_bars
from .features import FEATURES, MEMORY_BARS, WARM_UP_BARS, bar_features
from .shard_catalog import Shard
from .spool import BarSpool

#: Consecutive shards are joined until they have this many rows, so that daily bars get years of history.
BLOCK_ROWS = 4_000_000
# Bounds the temporaries, and keeps them in the processor's cache.
_ROWS_AT_ONCE = 1 << 17
_ARRAYS = {
    **{"features": "<f2", "log_close": "<f8", "volatility": "<f4", "last_move": "<f4"},
    **{"breaks": "<i4", "time": "<i8", "ticker": "<i4", "anchors": "<i4"},
}


@dataclass(frozen=True)
class WindowSettings:
    lookback: int
    horizons: tuple[int, ...]
    stride: int
    bar_ms: int
    max_move: float
    tickers: tuple[str, ...] | None
    #: Bars before this time are not even history.
    earliest: int


@dataclass(frozen=True)
class Block:
    """Part of a split that runs from ``start`` to ``end``. No bar at or after ``end`` is read, so no target is there.

    A window belongs to the block in which its longest horizon ends, so a block needs the one before it and never the
    one after. Each ticker's last windows are therefore left to the next block, unless this is the split's last.
    """

    shards: tuple[Shard, ...]
    history: tuple[Shard, ...]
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
        files = [[(s.name, s.digest, s.version) for s in group] for group in (self.shards, self.history)]
        facts = FORMAT, files, self.start, self.end, self.is_last, self.settings
        return digest(repr(facts).encode())


def plan_blocks(
    shards: Sequence[Shard],
    start: int,
    end: int,
    settings: WindowSettings,
    rows: Callable[[Shard, int, int], float],
    split: str = "train",
) -> list[Block]:
    """``rows(shard, start, end)`` estimates the bars that count, so that a sliver of a shard is no block of its own."""
    earlier = [shard for shard in shards if settings.earliest <= shard.last < start]
    history: list[Shard] = []
    while earlier and sum(rows(shard, settings.earliest, start) for shard in history) < BLOCK_ROWS:
        history.insert(0, earlier.pop())
    groups: list[list[Shard]] = []
    filled = float(BLOCK_ROWS)
    for shard in shards:
        if shard.last >= start and shard.first < end:
            if filled >= BLOCK_ROWS:
                groups, filled = [*groups, []], 0.0
            groups[-1].append(shard)
            filled += rows(shard, start, end)
    return [
        Block(tuple(group), tuple(before), start, end, group is groups[-1], settings, split)
        for before, group in zip([history, *groups], groups, strict=False)
    ]


class _CancelledError(Exception):
    """The program is ending, and a block that is being fetched ahead would hold up its exit."""


def _check_still_wanted() -> None:
    if not threading.main_thread().is_alive():
        raise _CancelledError


def _spool(shards: Sequence[Shard], block: Block, file: IO[bytes]) -> tuple[BarSpool, int]:
    """The shards' bars in the block's time, and how many rows were unusable."""
    spool, unusable = BarSpool(file), 0
    for shard in shards:
        for table in shard.tables(tickers=block.settings.tickers):
            _check_still_wanted()
            part = unsorted_bars(table)
            unusable += len(table) - len(part)
            in_time = (part.time >= block.settings.earliest) & (part.time < block.end)
            spool.add(part if in_time.all() else part.take(in_time))
    pa.default_memory_pool().release_unused()
    return spool, unusable


def _sorted_parts(history: BarSpool, own: BarSpool, names: list[str], block: Block) -> Iterator[tuple[Bars, int]]:
    """A few whole tickers at a time, with the history that they need, and how many duplicates they had."""
    needed = max(block.settings.horizons) + block.settings.lookback + MEMORY_BARS
    bounds = np.concatenate([[0], np.cumsum(history.counts(names) + own.counts(names))])
    cuts = np.unique(np.searchsorted(bounds, [*range(0, bounds[-1], _ROWS_AT_ONCE), bounds[-1]]))
    for low, high in pairwise(cuts):
        _check_still_wanted()
        parts = own.read(names[low], names[high - 1])
        rows, bars = sum(map(len, parts)), merge(parts)
        duplicates = rows - len(bars)
        if history.rows:
            earlier = merge(history.read(names[low], names[high - 1]))
            bars = merge([earlier.take(earlier.bars_after() < needed), bars])
        numbers = low + np.searchsorted(names[low:high], bars.names)
        yield Bars(names, numbers[bars.ticker], bars.time, bars.values), duplicates


def _build(block: Block, folder: Path) -> None:
    settings, own_from = block.settings, min(shard.first for shard in block.shards)
    counts: Counter[str] = Counter()
    rows = breaks = 0
    with contextlib.ExitStack() as stack:
        history, _ = _spool(block.history, block, stack.enter_context(tempfile.TemporaryFile(dir=folder)))
        own, dropped = _spool(block.shards, block, stack.enter_context(tempfile.TemporaryFile(dir=folder)))
        names = sorted(history.names | own.names)
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        for part, duplicates in _sorted_parts(history, own, names, block):
            made, before = bar_features(part, settings.bar_ms, settings.max_move), part.bars_before()
            anchors = rows + _anchors(part, before, own_from, block)
            # Two bars have the same count exactly when no masked bar or change of ticker lies between them.
            part_breaks = breaks + np.cumsum(made.masked | (before == 0))
            rows, breaks, dropped = rows + len(part), int(part_breaks[-1]), dropped + duplicates
            arrays = vars(made) | {"breaks": part_breaks, "time": part.time, "ticker": part.ticker, "anchors": anchors}
            for name, file in files.items():
                file.write(arrays[name].astype(_ARRAYS[name], copy=False).tobytes())
            counts.update(splits=made.splits, masked=int(made.masked.sum()), windows=len(anchors))
            counts.update(tickers=int((before == 0).sum()))
    (folder / "meta.json").write_text(json.dumps({"names": names}))
    say(
        f"{block.name}, {block.split}: {counted(counts['windows'], 'window')} of "
        f"{counted(counts['tickers'], 'ticker')}. "
        f"Masked {counts['splits']:,} likely splits and {counts['masked'] - counts['splits']:,} bad prints; "
        f"dropped {dropped:,} duplicate or bad rows."
    )


def _anchors(bars: Bars, before: np.ndarray, own_from: int, block: Block) -> np.ndarray:
    """The rows at which this block's windows end."""
    settings, reach, after = block.settings, max(block.settings.horizons), bars.bars_after()
    is_own = bars.time >= own_from
    own_bars = np.bincount(bars.ticker[is_own], minlength=len(bars.names))[bars.ticker]
    owned = np.where(is_own, block.is_last | (after >= reach), after - own_bars < reach)
    usable = (bars.time >= block.start) & (before >= settings.lookback - 1 + WARM_UP_BARS)
    usable &= after >= min(settings.horizons)
    # Each ticker and block has its own phase, or a stride of 60 would train on one minute of the hour.
    phase = (mix(np.arange(len(bars.names)), own_from) % np.uint64(settings.stride)).astype(np.int32)[bars.ticker]
    return np.flatnonzero(owned & usable & (after % settings.stride == phase))


class BlockArrays:
    """A built block, memory-mapped."""

    def __init__(self, folder: Path) -> None:
        meta = json.loads((folder / "meta.json").read_bytes())
        self.names = np.array(meta["names"])
        self.arrays = {
            name: np.asarray(np.memmap(folder / name, dtype, "r"))
            if (folder / name).stat().st_size
            else np.zeros(0, dtype)
            for name, dtype in _ARRAYS.items()
        }
        self.arrays["features"] = self.arrays["features"].reshape(-1, len(FEATURES))
        self.anchors = self.arrays["anchors"]


@dataclass(frozen=True)
class BlockCache:
    """At most ``capacity`` blocks on disk. One is built at a time, whatever the number of workers and ranks."""

    folder: Path
    capacity: int

    def open(self, block: Block) -> BlockArrays:
        home = self.folder / block.key
        while True:
            with contextlib.suppress(FileNotFoundError):
                arrays = BlockArrays(home)
                (home / "used").touch()
                return arrays
            self.fetch(block)

    def fetch(self, block: Block) -> None:
        home = self.folder / block.key
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock"):
                if not all((home / name).exists() for name in (*_ARRAYS, "meta.json", "used")):
                    shutil.rmtree(home, ignore_errors=True)
                    self._make_room()
                    with atomic_folder(home) as partial:
                        _build(block, partial)
                        (partial / "used").touch()
        except OSError as error:
            raise RunError(
                f"Cannot write the shard cache in {self.folder}: {first_line(error)}. "
                "Free some space, or give another --data.cache_dir."
            ) from error

    def fetch_ahead(self, blocks: Sequence[Block]) -> None:
        def fetch() -> None:
            # A failure comes up again, and is reported, when training needs the block.
            with contextlib.suppress(_CancelledError, RunError):
                for block in blocks:
                    self.fetch(block)

        threading.Thread(target=fetch, name="fetch-shards").start()

    def _make_room(self) -> None:
        remove_partials(self.folder)
        marks = sorted(self.folder.glob("?" * 16 + "/used"), key=lambda mark: mark.stat().st_mtime_ns)
        for mark in marks[: max(0, len(marks) + 1 - self.capacity)]:
            shutil.rmtree(mark.parent, ignore_errors=True)
