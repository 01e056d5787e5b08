"""Turns forecasts into positions. A position is the share of the capital in a ticker, and is negative when short."""

from dataclasses import dataclass

import numpy as np

from .tape import Stretch


@dataclass(frozen=True)
class Rule:
    """How to trade. :func:`~.backtesting.backtest` explains the fields; ``threshold`` is a log return."""

    horizon: int = 1
    delay: int = 0
    long_only: bool = False
    top_k: int | None = None
    threshold: float = 0.0

    def signals(self, forecasts: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Returns 1 for each bar (bars,) whose forecast says buy, -1 for sell, and else 0."""
        if self.top_k:
            buys, sells = self._extremes(forecasts, time, self.top_k)
        else:
            buys, sells = forecasts > self.threshold, forecasts < -self.threshold
        return buys.astype(np.int8) - (sells & (not self.long_only))

    def _extremes(self, forecasts: np.ndarray, time: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Marks the highest and the lowest forecasts of each time."""
        rows = np.flatnonzero(~np.isnan(forecasts))
        rows = rows[np.lexsort((forecasts[rows], time[rows]))]
        lower = np.arange(len(rows)) - np.searchsorted(time[rows], time[rows])
        rivals = np.searchsorted(time[rows], time[rows], side="right") - np.searchsorted(time[rows], time[rows])
        taken = np.minimum(count, rivals if self.long_only else rivals // 2)
        buys, sells = np.zeros((2, len(time)), bool)
        buys[rows], sells[rows] = lower >= rivals - taken, lower < taken
        return buys, sells

    def stake(self, tickers: np.ndarray) -> np.ndarray | float:
        """Returns a full position, which is such that all of them together are the whole capital."""
        return 1 / (self.top_k * (1 if self.long_only else 2)) if self.top_k else 1 / tickers


class Positions:
    """Follows a rule through a tape. Each signal is held for the horizon, with that share of a full position."""

    def __init__(self, rule: Rule, forecaster: int) -> None:
        self.rule = rule
        self.forecaster = forecaster
        # The last bars of each ticker, whose signals still count.
        self._ticker = np.zeros(0, np.int64)
        self._signals = np.zeros(0, np.int8)

    def at(self, stretch: Stretch) -> np.ndarray:
        """Returns the position (bars,) that is taken at each bar's open, from the signals of earlier bars alone."""
        if stretch.is_closing:
            return np.zeros(len(stretch.time))
        rule = self.rule
        ticker = np.append(self._ticker, stretch.ticker)
        order = np.argsort(ticker, kind="stable")
        ticker = ticker[order]
        signals = np.append(self._signals, rule.signals(stretch.forecasts[:, self.forecaster], stretch.time))[order]
        bounds = np.searchsorted(ticker, np.arange(ticker[-1] + 2))
        rows = np.arange(len(ticker))
        totals = np.append(0, np.cumsum(signals))
        newest, oldest = (np.maximum(rows - rule.delay - back, bounds[ticker]) for back in (0, rule.horizon))
        held = (totals[newest] - totals[oldest])[order >= len(self._ticker)]
        still_counts = bounds[ticker + 1] - rows <= rule.horizon + rule.delay
        self._ticker, self._signals = ticker[still_counts], signals[still_counts]
        return held / rule.horizon * rule.stake(stretch.tickers)
