"""Sorts bars through a file, so that memory holds a few tickers and never a whole shard."""

from collections.abc import Sequence
from typing import IO

import numpy as np

from .bars import VALUES, Bars

_ROW = np.dtype([("time", "<i8"), *((name, "<f8") for name in VALUES)])


class BarSpool:
    """Each part that is added is written grouped by ticker, so a range of tickers is one read of each part."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        #: Each part's sorted names, and the row of the file at which each name's bars begin, with the end last.
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self.rows = 0

    def add(self, part: Bars) -> None:
        names, ranks = np.unique(np.array(part.names, dtype=str), return_inverse=True)
        # NumPy sorts 16-bit keys by radix. Stable, because the last of two duplicates is the one to keep.
        ticker = ranks.astype(np.min_scalar_type(len(names)))[part.ticker]
        order = np.argsort(ticker, kind="stable")
        rows = np.empty(len(part), _ROW)
        for name, column in {"time": part.time, **part.values}.items():
            rows[name] = column
        self._file.write(rows.take(order).data)
        self._parts.append((names, self.rows + np.searchsorted(ticker[order], np.arange(len(names) + 1))))
        self.rows += len(part)

    @property
    def names(self) -> set[str]:
        return {name for names, _ in self._parts for name in names.tolist()}

    def counts(self, names: Sequence[str]) -> np.ndarray:
        """The rows of each of these sorted names, which include all of the spool's."""
        counts, wanted = np.zeros(len(names), dtype=np.int64), np.array(names, dtype=str)
        for own, starts in self._parts:
            counts[np.searchsorted(wanted, own)] += np.diff(starts)
        return counts

    def read(self, first: str, last: str) -> list[Bars]:
        """The bars of the tickers from ``first`` to ``last``, in parts for :func:`~.bars.merge`."""
        parts = []
        for names, starts in self._parts:
            low, high = int(np.searchsorted(names, first)), int(np.searchsorted(names, last, side="right"))
            self._file.seek(starts[low] * _ROW.itemsize)
            rows = np.frombuffer(self._file.read((starts[high] - starts[low]) * _ROW.itemsize), _ROW)
            ticker = np.repeat(np.arange(high - low), np.diff(starts[low : high + 1]))
            parts.append(Bars(names[low:high].tolist(), ticker, rows["time"], {name: rows[name] for name in VALUES}))
        return parts
