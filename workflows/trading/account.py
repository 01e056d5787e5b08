"""Compounds returns and costs, and sums them up, in memory that grows only with the number of days."""

import math
from collections import Counter

import numpy as np

from ...datamodules.market.bars import DAY_MS

BASIS_POINT = 1e-4
#: The break-even cost comes from a histogram of the amounts traded at once, with bins of this width.
_TURNOVER_BIN = 1e-3
_CURVE_POINTS = 600
_MAX_LOG_RETURN = 700


def _log_growth(returns: np.ndarray) -> np.ndarray:
    """A loss of more than everything counts as one of nearly everything."""
    return np.log1p(np.maximum(returns, 1e-12 - 1))


def _simple(log_return: float) -> float:
    return math.expm1(min(log_return, _MAX_LOG_RETURN))


class Account:
    """One strategy's capital, which starts at 1.

    Args:
        cost: What a trade costs, as a share of the amount traded.
        span: The first and the last time that it will see, for the spacing of its ``curve``.
    """

    def __init__(self, cost: float, span: tuple[int, int] = (0, 0)) -> None:
        self.cost = cost
        self.trades = 0
        self.masked_bars = 0
        #: For each of some hundred stretches of time: its last time, the log of the capital then, and its worst log
        #: drawdown.
        self.curve: dict[int, tuple[int, float, float]] = {}
        self._curve_step = max(1, (span[1] - span[0]) // _CURVE_POINTS) if span[1] else np.iinfo(np.int64).max
        self._log_gross = self._log_net = self._log_peak = 0.0
        self._bars = 0
        self._last_time: int | None = None
        self._log_net_by_day: Counter[int] = Counter()
        #: The number of times and the amount traded, in each bin.
        self._turnovers = np.zeros((2, 0))

    def add(self, time: np.ndarray, returns: np.ndarray, turnover: np.ndarray) -> None:
        """Books rising times (times,), each with the return up to it and the share of the capital traded at it."""
        log_gross = _log_growth(returns)
        log_net = log_gross + _log_growth(-self.cost * turnover)
        capital = self._log_net + np.cumsum(log_net)
        peak = np.maximum(self._log_peak, np.maximum.accumulate(capital))
        self._log_gross += float(log_gross.sum())
        self._log_net, self._log_peak = float(capital[-1]), float(peak[-1])
        self._bars += int((time != self._last_time).sum())
        self._last_time = time[-1]

        days, starts = np.unique(time // DAY_MS, return_index=True)
        self._log_net_by_day.update(dict(zip(days.tolist(), np.add.reduceat(log_net, starts).tolist(), strict=True)))
        points, starts = np.unique(time // self._curve_step, return_index=True)
        lasts = np.append(starts[1:], len(time)) - 1
        for point, last, drawdown in zip(points, lasts, np.minimum.reduceat(capital - peak, starts), strict=True):
            worst = min(drawdown, self.curve[point][2]) if point in self.curve else drawdown
            self.curve[point] = (int(time[last]), float(capital[last]), float(worst))

        bins = (turnover / _TURNOVER_BIN).astype(int)
        size = max(self._turnovers.shape[1], bins.max() + 1)
        self._turnovers = np.pad(self._turnovers, ((0, 0), (0, size - self._turnovers.shape[1])))
        self._turnovers += [np.bincount(bins, turnover > 0, size), np.bincount(bins, turnover, size)]

    @property
    def log_net_return(self) -> float:
        return self._log_net

    def figures(self) -> dict[str, float | None]:
        """Returns the results, with None for one that the data cannot give."""
        sharpe, sharpe_error = self._sharpe()
        return {
            "gross_return": _simple(self._log_gross),
            "net_return": _simple(self._log_net),
            "break_even_bps": self._break_even(),
            "turnover": float(self._turnovers[1].sum()) / self._bars,
            "max_drawdown": -math.expm1(min(drawdown for _, _, drawdown in self.curve.values())) + 0.0,
            "sharpe": sharpe,
            "sharpe_se": sharpe_error,
            "trades": self.trades,
            "masked_bars": self.masked_bars,
            "bars": self._bars,
            "days": len(self._log_net_by_day),
        }

    def _break_even(self) -> float | None:
        """Returns the cost at which the same trades would have ended with nothing gained or lost, by bisection."""
        counts, amounts = self._turnovers[:, self._turnovers[0] > 0]
        if not len(counts):
            return None
        low, high = -1.0, 1.0
        for _ in range(64):
            cost = (low + high) / 2
            is_profitable = self._log_gross + counts @ _log_growth(-cost * amounts / counts) > 0
            low, high = (cost, high) if is_profitable else (low, cost)
        return cost / BASIS_POINT

    def _sharpe(self) -> tuple[float | None, float | None]:
        """Returns the yearly Sharpe ratio of the daily net returns, and its standard error (Mertens 2002)."""
        days = np.array(list(self._log_net_by_day))
        returns = np.expm1(np.minimum(list(self._log_net_by_day.values()), _MAX_LOG_RETURN / 4))
        if len(days) < 2 or not returns.std():
            return None, None
        daily = returns.mean() / returns.std(ddof=1)
        standard = (returns - returns.mean()) / returns.std()
        skew, kurtosis = (standard**3).mean(), (standard**4).mean()
        variance = (1 - skew * daily + (kurtosis - 1) / 4 * daily**2) / (len(days) - 1)
        # A long gap lies between two runs, and is no part of the trading calendar.
        gaps = np.diff(days)
        days_a_year = 365.25 / gaps[gaps <= 10 * np.median(gaps)].mean()
        return float(daily * days_a_year**0.5), float((max(variance, 0) * days_a_year) ** 0.5)
