"""Price bars of many tickers as plain arrays, sorted by ticker and then time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

VALUES = ("open", "high", "low", "close", "volume")
COLUMNS = ("timestamp", "ticker", *VALUES)
DAY_MS = 86_400_000
# A ticker's number and 139 years of milliseconds share one int64 sort key.
_TIME_BITS = 42


@dataclass
class Bars:
    """``ticker`` indexes ``names``, which is sorted. ``time`` is in Unix milliseconds."""

    names: list[str]
    ticker: np.ndarray
    time: np.ndarray
    values: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.time)

    def take(self, rows: np.ndarray | slice) -> "Bars":
        values = {name: column[rows] for name, column in self.values.items()}
        return Bars(self.names, self.ticker[rows], self.time[rows], values)

    def bounds(self) -> np.ndarray:
        """Ticker n has rows bounds[n] to bounds[n + 1]."""
        return np.searchsorted(self.ticker, np.arange(len(self.names) + 1))

    def bars_before(self) -> np.ndarray:
        """For each row, how many earlier bars its ticker has."""
        return np.arange(len(self), dtype=np.int32) - self.bounds().astype(np.int32)[self.ticker]

    def bars_after(self) -> np.ndarray:
        return self.bounds().astype(np.int32)[1:][self.ticker] - 1 - np.arange(len(self), dtype=np.int32)

    def size_ms(self) -> int | None:
        """The commonest time between a ticker's bars; None when no ticker has two."""
        gaps, counts = np.unique(np.diff(self.time)[np.diff(self.ticker) == 0], return_counts=True)
        return int(gaps[counts.argmax()]) if len(gaps) else None

    def to_table(self) -> pa.Table:
        time = pa.array(self.time, pa.timestamp("ms", "UTC"))
        return pa.table({"timestamp": time, "ticker": pa.array(self.names).take(self.ticker), **self.values})


def milliseconds(times: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.cast(pc.cast(times, pa.timestamp("ms", "UTC"), safe=False), pa.int64())


def unsorted_bars(table: pa.Table) -> Bars:
    """The rows of a table of :data:`COLUMNS` that have a time, a ticker and prices above zero, in their order."""
    usable = pc.and_(pc.is_valid(table["timestamp"]), pc.is_valid(table["ticker"]))
    for name in VALUES[:4]:
        usable = pc.and_(usable, pc.and_(pc.greater(table[name], 0), pc.is_finite(table[name])))
    if not pc.all(usable, skip_nulls=False).as_py():
        table = table.filter(usable)
    tickers = pc.dictionary_encode(table["ticker"]).combine_chunks()
    values = {name: table[name].to_numpy().astype(np.float64, copy=False) for name in VALUES}
    values["volume"] = np.nan_to_num(values["volume"], posinf=0).clip(0)
    time = milliseconds(table["timestamp"]).to_numpy()
    return Bars(tickers.dictionary.to_pylist(), tickers.indices.to_numpy(), time, values)


def merge(parts: Sequence[Bars]) -> Bars:
    """Join and sort. Of several bars with one ticker and time, the last is kept. The parts are emptied, for memory."""
    names = sorted({name for part in parts for name in part.names})
    numbers = {name: number for number, name in enumerate(names)}
    ticker = np.concatenate([np.array([numbers[name] for name in p.names], np.int32)[p.ticker] for p in parts])
    time = np.concatenate([part.time for part in parts])
    order = np.zeros(0, dtype=np.int64)
    if len(time):
        key = (ticker.astype(np.int64) << _TIME_BITS) + (time - time.min())
        order = np.argsort(key)
        key = key[order]
        firsts = np.flatnonzero(np.concatenate([[True], key[1:] != key[:-1]]))
        del key
        if len(firsts) < len(order):
            order = np.maximum.reduceat(order, firsts)
    values = {name: np.concatenate([part.values.pop(name) for part in parts])[order] for name in VALUES}
    return Bars(names, ticker[order], time[order], values)


def bar_size_text(size_ms: int) -> str:
    unit, length = next(
        (unit, length)
        for unit, length in (("day", DAY_MS), ("hour", 3_600_000), ("minute", 60_000), ("second", 1000), ("ms", 1))
        if size_ms % length == 0
    )
    return f"{size_ms // length}-{unit}"


def time_text(time_ms: int) -> str:
    return str(np.datetime64(int(time_ms), "ms").astype("datetime64[m]")).replace("T", " ")
