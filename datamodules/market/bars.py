"""Holds the price bars of many tickers as plain arrays, and sorts them by ticker and then by time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import require

PRICES = ("open", "high", "low", "close")
VALUES = (*PRICES, "volume")
COLUMNS = ("timestamp", "ticker", *VALUES)
DAY_MS = 86_400_000
#: No market is closed for longer.
LONGEST_CLOSE_MS = 10 * DAY_MS
_UNIT_MS = {"day": DAY_MS, "hour": 3_600_000, "minute": 60_000, "second": 1000, "ms": 1}
# A ticker's index and 139 years of milliseconds share one int64 sort key.
_TIME_BITS = 42


@dataclass
class Bars:
    """A table with one row a bar. All methods but ``take`` and ``to_table`` need it sorted, as by :func:`merge`."""

    #: The tickers' names.
    names: list[str]
    #: Each bar's index into ``names``, (bars,).
    ticker: np.ndarray
    #: Unix milliseconds, (bars,).
    time: np.ndarray
    #: One array (bars,) for each of :data:`VALUES`, and for each of the user's extra columns.
    values: dict[str, np.ndarray]
    #: The tickers whose prices are known to be adjusted for splits.
    adjusted: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.time)

    def take(self, rows: np.ndarray | slice) -> "Bars":
        values = {name: column[rows] for name, column in self.values.items()}
        return Bars(self.names, self.ticker[rows], self.time[rows], values, self.adjusted)

    def bounds(self) -> np.ndarray:
        """Returns (tickers + 1,) row numbers: ticker n has the rows from bounds[n] to before bounds[n + 1]."""
        return np.searchsorted(self.ticker, np.arange(len(self.names) + 1))

    def bars_before(self) -> np.ndarray:
        """Returns how many earlier bars of its ticker each bar has, (bars,)."""
        first_rows = self.bounds().astype(np.int32)[:-1]
        return np.arange(len(self), dtype=np.int32) - first_rows[self.ticker]

    def bars_after(self) -> np.ndarray:
        """Returns how many later bars of its ticker each bar has, (bars,)."""
        last_rows = self.bounds().astype(np.int32)[1:] - 1
        return last_rows[self.ticker] - np.arange(len(self), dtype=np.int32)

    def size_ms(self) -> int | None:
        """Returns the bar size: the commonest time between a ticker's bars, or None when no ticker has two."""
        same_ticker = np.diff(self.ticker) == 0
        gaps, counts = np.unique(np.diff(self.time)[same_ticker], return_counts=True)
        return int(gaps[counts.argmax()]) if len(gaps) else None

    def to_table(self) -> pa.Table:
        time = pa.array(self.time, pa.timestamp("ms", "UTC"))
        return pa.table({"timestamp": time, "ticker": pa.array(self.names).take(self.ticker), **self.values})


def extra_names(columns: str | Sequence[str] | None, option: str) -> tuple[str, ...]:
    """Returns the user's extra columns, which are given as a list or between commas."""
    listed = columns.split(",") if isinstance(columns, str) else columns or ()
    names = tuple(filter(None, (str(name).strip() for name in listed)))
    folded = [name.casefold() for name in (*names, *COLUMNS, "time")]
    require(len(set(folded)) == len(folded), f"{option} must name different columns, other than {', '.join(COLUMNS)}.")
    return names


def milliseconds(times: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Converts timestamps of any unit to Unix milliseconds."""
    return pc.cast(pc.cast(times, pa.timestamp("ms", "UTC"), safe=False), pa.int64())


def unsorted_bars(table: pa.Table, extras: Sequence[str] = ()) -> Bars:
    """Converts a table of :data:`COLUMNS`, dropping the rows that lack a time, a ticker or a price above zero."""
    usable = pc.and_(pc.is_valid(table["timestamp"]), pc.is_valid(table["ticker"]))
    for name in PRICES:
        usable = pc.and_(usable, pc.and_(pc.greater(table[name], 0), pc.is_finite(table[name])))
    if not pc.all(usable, skip_nulls=False).as_py():
        table = table.filter(usable)
    tickers = pc.dictionary_encode(table["ticker"]).combine_chunks()
    values = {name: table[name].to_numpy().astype(np.float64, copy=False) for name in (*VALUES, *extras)}
    values["volume"] = np.nan_to_num(values["volume"], posinf=0).clip(0)
    time = milliseconds(table["timestamp"]).to_numpy()
    return Bars(tickers.dictionary.to_pylist(), tickers.indices.to_numpy(), time, values)


def merge(parts: Sequence[Bars]) -> Bars:
    """Concatenates and sorts bars. Of several with one ticker and time, it keeps the last.

    To save memory it takes the ``values`` out of the parts, which cannot be used afterwards.
    """
    names = sorted({name for part in parts for name in part.names})
    index_of = {name: index for index, name in enumerate(names)}
    ticker = np.concatenate(
        [np.array([index_of[name] for name in part.names], np.int32)[part.ticker] for part in parts]
    )
    time = np.concatenate([part.time for part in parts])
    order = _sorted_unique_rows(ticker, time)
    values = {name: np.concatenate([part.values.pop(name) for part in parts])[order] for name in list(parts[0].values)}
    unadjusted = {name for part in parts for name in part.names if name not in part.adjusted}
    return Bars(names, ticker[order], time[order], values, frozenset(names) - unadjusted)


def _sorted_unique_rows(ticker: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Returns the last row of each (ticker, time), in sorted order."""
    if not len(time):
        return np.zeros(0, dtype=np.int64)
    key = (ticker.astype(np.int64) << _TIME_BITS) + (time - time.min())
    order = np.argsort(key)
    key = key[order]
    group_starts = np.flatnonzero(np.concatenate([[True], key[1:] != key[:-1]]))
    del key
    has_duplicates = len(group_starts) < len(order)
    return np.maximum.reduceat(order, group_starts) if has_duplicates else order


def bar_size_text(size_ms: int) -> str:
    """Formats a bar size, as in "15-minute"."""
    unit = next(unit for unit, unit_ms in _UNIT_MS.items() if size_ms % unit_ms == 0)
    return f"{size_ms // _UNIT_MS[unit]}-{unit}"


def time_text(time_ms: int) -> str:
    """Formats Unix milliseconds in UTC, as in "2024-01-31 10:00"."""
    return str(np.datetime64(int(time_ms), "ms").astype("datetime64[m]")).replace("T", " ")
