"""Turns a split into a tape: its bars in the order of time, each with its move and the forecasts at its close."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from ...datamodules.market.walk import Piece, Quotes

#: Maps features (windows, lookback, features) and volatility (windows,) to log returns (windows,).
Forecaster = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Stretch(NamedTuple):
    """All bars of a stretch of time, sorted by ticker and time. Each array is (bars,) unless it says otherwise."""

    #: Tickers are numbered in the order of their first bars.
    ticker: np.ndarray
    time: np.ndarray
    #: The price at which an order is filled, which is the open.
    price: np.ndarray
    #: The log return from the ticker's price before to this one.
    move: np.ndarray
    #: Whether the bar is masked, so that its own move counts as none.
    is_masked: np.ndarray
    #: How many tickers there have been so far.
    tickers: np.ndarray
    #: (bars, forecasters), with NaN for a bar that has too little history.
    forecasts: np.ndarray
    #: One value, which is true for the tape's last stretch. That has a row for each ticker, at its last close.
    is_closing: np.ndarray


class LastValues:
    """Remembers a value for each ticker from one stretch to the next."""

    def __init__(self, initial: float = 0.0) -> None:
        self._initial = initial
        self._values = np.zeros(0)

    def of(self, ticker: np.ndarray) -> np.ndarray:
        unseen = max(0, ticker.max() + 1 - len(self._values))
        self._values = np.append(self._values, np.full(unseen, self._initial))
        return self._values[ticker]

    def shift(self, ticker: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Returns the value of each bar's predecessor, and remembers each ticker's last."""
        is_first = np.diff(ticker, prepend=-1) != 0
        previous = np.where(is_first, self.of(ticker), np.roll(values, 1))
        is_last = np.roll(is_first, -1)
        self._values[ticker[is_last]] = values[is_last]
        return previous


class Tape:
    """Yields the stretches of a split, once.

    Args:
        walk: The pieces of each stretch.
        names: The tickers that are known to trade when it begins. The others are added as they appear.
        forecasters: Each gives a column of ``forecasts``.
    """

    def __init__(
        self, walk: Iterable[Iterable[Piece]], names: Sequence[str], forecasters: Sequence[Forecaster]
    ) -> None:
        self.walk = walk
        self.names = list(names)
        self.forecasters = forecasters
        self._first_times = np.full(len(names), np.iinfo(np.int64).min)

    def __iter__(self) -> Iterator[Stretch]:
        sessions, closes = LastValues(np.nan), LastValues(np.nan)
        end = None
        for pieces in self.walk:
            parts = [(*piece.bars, self._forecasts(piece)) for piece in pieces]
            *columns, forecasts = map(np.concatenate, zip(*parts, strict=True))
            bars = Quotes(*columns)
            ticker = self._numbered(bars.ticker, bars.time)
            order = np.argsort(ticker, kind="stable")
            ticker, time, is_masked = ticker[order], bars.time[order], bars.is_masked[order]
            # A ticker's first bar has no session before it, and so no move.
            move = np.nan_to_num(sessions.shift(ticker, bars.session[order]) + bars.overnight[order])
            closes.shift(ticker, bars.close[order])
            tickers = np.searchsorted(self._first_times, time, side="right")
            yield Stretch(ticker, time, bars.open[order], move, is_masked, tickers, forecasts[order], np.array(False))
            end = time.max()
        if end is not None:
            ticker = np.flatnonzero(~np.isnan(closes.of(np.arange(len(self.names)))))
            yield Stretch(
                ticker=ticker,
                time=np.full(len(ticker), end),
                price=closes.of(ticker),
                move=sessions.of(ticker),
                is_masked=np.zeros(len(ticker), bool),
                tickers=np.full(len(ticker), len(self.names)),
                forecasts=np.full((len(ticker), len(self.forecasters)), np.nan),
                is_closing=np.array(True),
            )

    def _forecasts(self, piece: Piece) -> np.ndarray:
        forecasts = np.full((len(piece.has_window), len(self.forecasters)), np.nan, np.float32)
        for column, forecaster in enumerate(self.forecasters if piece.has_window.any() else ()):
            forecasts[piece.has_window, column] = forecaster(piece.features, piece.volatility)
        return forecasts

    def _numbered(self, names: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Returns each bar's number of its ticker, and numbers the tickers that are new."""
        starts = np.flatnonzero(np.append(True, names[1:] != names[:-1]))
        known = set(self.names)
        new = sorted((time[start], str(names[start])) for start in starts if names[start] not in known)
        self.names += [name for _, name in new]
        self._first_times = np.append(self._first_times, np.array([first for first, _ in new], np.int64))
        numbers = {name: number for number, name in enumerate(self.names)}
        return np.repeat([numbers[name] for name in names[starts]], np.diff(starts, append=len(names)))


def save(stretch: Stretch, file: IO[bytes]) -> None:
    for array in stretch:
        np.save(file, array)


def replay(file: IO[bytes]) -> Iterator[Stretch]:
    """Yields the stretches that were saved in the file."""
    end = file.seek(0, 2)
    file.seek(0)
    while file.tell() < end:
        yield Stretch(*(np.load(file) for _ in Stretch._fields))
