"""Computes the model's input features of each bar, for training and for forecasts. No feature looks ahead."""

from dataclasses import dataclass

import numpy as np

from .bars import DAY_MS, Bars

FEATURES = (
    "return",
    "direction",
    "open",
    "high",
    "low",
    "volatility",
    "volume",
    "gap",
    "time_sin",
    "time_cos",
    "masked",
)
#: Volatility and the usual volume are trailing means over this many bars.
VOLATILITY_BARS = 64
#: A window needs this many bars before its first, for that bar's volatility to mean something.
WARM_UP_BARS = 16
#: No feature depends on a bar further back than this.
MEMORY_BARS = 2 * VOLATILITY_BARS + 4
_MIN_VOLATILITY = 1e-5
_FEATURE_LIMIT = 10.0
# A bad print is a wrong price in the feed. It is recognised as a log return beyond both of these.
_BAD_PRINT_SIGMAS = 30.0
_BAD_PRINT_RETURN = 0.03


@dataclass
class BarFeatures:
    #: The model's inputs in float16, (bars, features).
    features: np.ndarray
    #: The log of the closing price, from which the targets are computed, (bars,).
    log_close: np.ndarray
    #: The trailing root mean square of the log returns, (bars,).
    volatility: np.ndarray
    #: The latest log return that is not zero, which the baselines use, (bars,).
    last_move: np.ndarray
    #: Whether the bar is a likely stock split or bad print, whose return counts as unknown, (bars,).
    masked: np.ndarray
    #: How many of the masked bars are likely stock splits. It is only reported.
    splits: int


def bar_features(bars: Bars, bar_ms: int, max_move: float) -> BarFeatures:
    """Computes the features of sorted bars. A log return beyond ``max_move`` is masked."""
    bars_before = bars.bars_before()
    log_close = np.log(bars.values["close"])
    previous_close = _previous(log_close, bars_before)
    returns = log_close - previous_close
    gaps = (bars.time - _previous(bars.time, bars_before)) / bar_ms

    masked, splits = _find_false_moves(returns, gaps, bars_before, max_move)
    returns[masked] = 0
    volatility = _volatility(returns, bars_before)
    log_volume = np.log1p(bars.values["volume"])
    time_of_day = bars.time % DAY_MS * (2 * np.pi / DAY_MS)

    def scaled_distance(price: str, log_reference: np.ndarray) -> np.ndarray:
        distance = np.log(bars.values[price]) - log_reference
        return np.where(masked | (np.abs(distance) > max_move), 0, distance / volatility)

    columns = {
        "return": returns / volatility,
        "direction": np.sign(returns),
        "open": scaled_distance("open", previous_close),
        "high": scaled_distance("high", log_close),
        "low": scaled_distance("low", log_close),
        "volatility": np.log(volatility / 1e-3) / 2,
        "volume": log_volume - _trailing_mean(log_volume, bars_before, resolution=1e-9),
        "gap": np.log(gaps.clip(1)) / 2,
        "time_sin": np.sin(time_of_day),
        "time_cos": np.cos(time_of_day),
        "masked": masked.astype(np.float32),
    }
    features = np.empty((len(bars), len(FEATURES)), dtype=np.float16)
    for index, name in enumerate(FEATURES):
        features[:, index] = np.clip(columns[name], -_FEATURE_LIMIT, _FEATURE_LIMIT)
    last_move = _last_move(returns, bars_before)
    return BarFeatures(features, log_close, volatility.astype(np.float32), last_move.astype(np.float32), masked, splits)


def _find_false_moves(
    returns: np.ndarray, gaps: np.ndarray, bars_before: np.ndarray, max_move: float
) -> tuple[np.ndarray, int]:
    """Returns a mask (bars,) of the likely stock splits and bad prints, and the number of splits among them."""
    is_jump = np.abs(returns) > max_move
    usual_volatility = _previous(_volatility(np.where(is_jump, 0, returns), bars_before), bars_before)
    is_spike = np.abs(returns) > np.maximum(_BAD_PRINT_RETURN, _BAD_PRINT_SIGMAS * usual_volatility)
    # A spike counts only between adjacent bars: a move of this size overnight is news.
    is_spike &= (gaps <= 1) & (bars_before > WARM_UP_BARS)
    # The way back from a bad print is as false as the print, and far too easy to predict.
    previous_returns = _previous(returns, bars_before)
    undoes_previous = np.abs(returns + previous_returns) < np.abs(previous_returns) / 2
    is_rebound = _previous(is_jump | is_spike, bars_before) & undoes_previous
    # A jump that the next bar undoes was a bad print. This looks ahead, but it reaches no feature.
    is_split = is_jump & ~is_rebound & ~np.roll(is_rebound, -1)
    return is_jump | is_spike | is_rebound, int(is_split.sum())


def _last_move(returns: np.ndarray, bars_before: np.ndarray) -> np.ndarray:
    """Returns each bar's latest return that is not zero, or 0 if its ticker has none in VOLATILITY_BARS."""
    rows = np.arange(len(returns))
    last_moved_row = np.maximum.accumulate(np.where(returns != 0, rows, -1))
    is_recent = rows - last_moved_row < np.minimum(bars_before + 1, VOLATILITY_BARS)
    return np.where(is_recent, returns[last_moved_row], 0)


def _volatility(returns: np.ndarray, bars_before: np.ndarray) -> np.ndarray:
    return np.sqrt(_trailing_mean(returns**2, bars_before, resolution=1e-15)).clip(_MIN_VOLATILITY)


def _trailing_mean(values: np.ndarray, bars_before: np.ndarray, resolution: float) -> np.ndarray:
    """Averages over each ticker's last VOLATILITY_BARS.

    It sums whole multiples of ``resolution``, so that rows outside the window cannot even change the rounding.
    """
    sums = np.zeros(len(values) + 1, dtype=np.uint64)
    np.cumsum(np.rint(values / resolution).astype(np.uint64), out=sums[1:])
    count = np.minimum(bars_before + 1, VOLATILITY_BARS)
    return (sums[1:] - sums[np.arange(1, len(sums)) - count]) * resolution / count


def _previous(values: np.ndarray, bars_before: np.ndarray) -> np.ndarray:
    """Shifts the values by one bar. A ticker's first bar keeps its own value."""
    return np.where(bars_before > 0, np.roll(values, 1), values)
