"""What the model sees of each bar. Training and forecasts both come through here, and nothing looks ahead."""

from dataclasses import dataclass

import numpy as np

from .bars import DAY_MS, Bars

FEATURES = (
    *("return", "direction", "open", "high", "low", "volatility", "volume"),
    *("gap", "time_sin", "time_cos", "masked"),
)
VOLATILITY_BARS = 64
#: Bars that a window needs before its first, for that bar's volatility to mean something.
WARM_UP_BARS = 16
#: No feature depends on a bar further back than this.
MEMORY_BARS = 2 * VOLATILITY_BARS + 4
_LEAST_VOLATILITY = 1e-5
_LIMIT = 10.0
_PRINT_SIGMAS, _PRINT_MOVE = 30.0, 0.03


@dataclass
class BarFeatures:
    """One row a bar. ``masked`` marks the likely splits and bad prints, whose return counts as unknown."""

    features: np.ndarray
    log_close: np.ndarray
    volatility: np.ndarray
    last_move: np.ndarray
    masked: np.ndarray
    splits: int


def _trailing_mean(values: np.ndarray, before: np.ndarray, unit: float) -> np.ndarray:
    """Over a ticker's last VOLATILITY_BARS. In whole units, so that other rows cannot even change the rounding."""
    sums = np.zeros(len(values) + 1, dtype=np.uint64)
    np.cumsum(np.rint(values / unit).astype(np.uint64), out=sums[1:])
    count = np.minimum(before + 1, VOLATILITY_BARS)
    return (sums[1:] - sums[np.arange(1, len(sums)) - count]) * unit / count


def _volatility(returns: np.ndarray, before: np.ndarray) -> np.ndarray:
    return np.sqrt(_trailing_mean(returns**2, before, 1e-15)).clip(_LEAST_VOLATILITY)


def _previous(values: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Each row's predecessor; a ticker's first bar is its own."""
    return np.where(before > 0, np.roll(values, 1), values)


def bar_features(bars: Bars, bar_ms: int, max_move: float) -> BarFeatures:
    before = bars.bars_before()
    log_close = np.log(bars.values["close"])
    previous_close = _previous(log_close, before)
    returns = log_close - previous_close
    gaps = (bars.time - _previous(bars.time, before)) / bar_ms

    jump = np.abs(returns) > max_move
    usual = _previous(_volatility(np.where(jump, 0, returns), before), before)
    # Only between adjacent bars: a gap of this size overnight is news.
    spike = np.abs(returns) > np.maximum(_PRINT_MOVE, _PRINT_SIGMAS * usual)
    spike &= (gaps <= 1) & (before > WARM_UP_BARS)
    # The way back from a bad print is as false as the print, and far too easy to predict.
    last = _previous(returns, before)
    rebound = _previous(jump | spike, before) & (np.abs(returns + last) < np.abs(last) / 2)
    masked = jump | spike | rebound
    returns[masked] = 0
    volatility = _volatility(returns, before)

    log_volume = np.log1p(bars.values["volume"])
    day_angle = bars.time % DAY_MS * (2 * np.pi / DAY_MS)

    def shape(name: str, reference: np.ndarray) -> np.ndarray:
        distance = np.log(bars.values[name]) - reference
        return np.where(masked | (np.abs(distance) > max_move), 0, distance / volatility)

    columns = (
        *(returns / volatility, np.sign(returns)),
        *(shape("open", previous_close), shape("high", log_close), shape("low", log_close)),
        *(np.log(volatility / 1e-3) / 2, log_volume - _trailing_mean(log_volume, before, 1e-9)),
        *(np.log(gaps.clip(1)) / 2, np.sin(day_angle), np.cos(day_angle), masked),
    )
    features = np.empty((len(bars), len(FEATURES)), dtype=np.float16)
    for place, column in enumerate(columns):
        features[:, place] = np.clip(column, -_LIMIT, _LIMIT) if column.dtype != bool else column

    rows = np.arange(len(bars))
    moved = np.maximum.accumulate(np.where(returns != 0, rows, -1))
    last_move = np.where(rows - moved < np.minimum(before + 1, VOLATILITY_BARS), returns[moved], 0)
    # A jump that the next bar takes back was a print. This count is for the report, and reaches no feature.
    splits = int((jump & ~rebound & ~np.roll(rebound, -1)).sum())
    return BarFeatures(features, log_close, volatility.astype(np.float32), last_move.astype(np.float32), masked, splits)
