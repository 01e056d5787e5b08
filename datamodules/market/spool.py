"""Sorts bars through a file, so that memory holds a few tickers and never a whole shard."""

from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

from .bars import VALUES, Bars


class _PartIndex(NamedTuple):
    #: The part's tickers, sorted, (tickers,).
    names: np.ndarray
    #: The file's row at which each ticker's bars begin, and the row at which the part ends, (tickers + 1,).
    starts: np.ndarray


class BarSpool:
    """Appends parts to a temporary file, each grouped by ticker, so that a range of tickers takes one read a part."""

    def __init__(self, file: IO[bytes], extras: Sequence[str] = ()) -> None:
        self._columns = (*VALUES, *extras)
        self._row = np.dtype([("time", "<i8"), *((name, "<f8") for name in self._columns)])
        self._file = file
        self._parts: list[_PartIndex] = []
        self.rows = 0

    def add(self, part: Bars) -> None:
        names, ranks = np.unique(np.array(part.names, dtype=str), return_inverse=True)
        # The smallest type lets NumPy sort by radix. The sort is stable, because the last duplicate is the one to keep.
        ticker = ranks.astype(np.min_scalar_type(len(names)))[part.ticker]
        order = np.argsort(ticker, kind="stable")
        rows = np.empty(len(part), self._row)
        for name, column in {"time": part.time, **part.values}.items():
            rows[name] = column
        self._file.write(rows.take(order).data)
        starts = self.rows + np.searchsorted(ticker[order], np.arange(len(names) + 1))
        self._parts.append(_PartIndex(names, starts))
        self.rows += len(part)

    @property
    def names(self) -> set[str]:
        return {name for part in self._parts for name in part.names.tolist()}

    def counts(self, names: Sequence[str]) -> np.ndarray:
        """Returns the number of rows of each ticker. ``names`` must be sorted, and include all of the spool's."""
        all_names = np.array(names, dtype=str)
        counts = np.zeros(len(names), dtype=np.int64)
        for part in self._parts:
            counts[np.searchsorted(all_names, part.names)] += np.diff(part.starts)
        return counts

    def read(self, first: str, last: str) -> list[Bars]:
        """Returns the bars of the tickers from ``first`` to ``last`` inclusive, as parts for :func:`~.bars.merge`."""
        parts = []
        for names, starts in self._parts:
            low = int(np.searchsorted(names, first))
            high = int(np.searchsorted(names, last, side="right"))
            self._file.seek(starts[low] * self._row.itemsize)
            rows = np.frombuffer(self._file.read((starts[high] - starts[low]) * self._row.itemsize), self._row)
            ticker = np.repeat(np.arange(high - low), np.diff(starts[low : high + 1]))
            values = {name: rows[name] for name in self._columns}
            parts.append(Bars(names[low:high].tolist(), ticker, rows["time"], values))
        return parts
