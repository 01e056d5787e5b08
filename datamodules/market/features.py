"""Computes the model's input features of each bar, for training and for forecasts. No feature looks ahead."""

from dataclasses import dataclass

import numpy as np

from .bars import DAY_MS, VALUES, Bars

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
# Adjusted prices have no splits, but vendors miss some. A move by this factor is likelier one of those than real.
_MISSED_SPLIT = 4.0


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
    #: The masked bars, and the bad prints that only the next bar shows. No target spans one, (bars,).
    unknown: np.ndarray
    #: How many of the masked bars are likely stock splits. It is only reported.
    splits: int


def bar_features(bars: Bars, bar_ms: int, max_move: float) -> BarFeatures:
    """Computes the features of sorted bars. A log return beyond ``max_move`` is masked, unless prices are adjusted."""
    bars_before = bars.bars_before()
    log_close = np.log(bars.values["close"])
    previous_close = _previous(log_close, bars_before)
    returns = log_close - previous_close
    gaps = (bars.time - _previous(bars.time, bars_before)) / bar_ms

    is_adjusted = np.array([name in bars.adjusted for name in bars.names], bool)[bars.ticker]
    masked, unknown, splits = _find_false_moves(returns, gaps, bars_before, max_move, is_adjusted)
    limit = np.where(is_adjusted, max(max_move, np.log(_MISSED_SPLIT)), max_move)
    returns[masked] = 0
    volatility = _volatility(returns, bars_before)
    log_volume = np.log1p(bars.values["volume"])
    time_of_day = bars.time % DAY_MS * (2 * np.pi / DAY_MS)

    def scaled_distance(price: str, log_reference: np.ndarray) -> np.ndarray:
        distance = np.log(bars.values[price]) - log_reference
        return np.where(masked | (np.abs(distance) > limit), 0, distance / volatility)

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
    extras = [_standardized(column, bars_before) for name, column in bars.values.items() if name not in VALUES]
    features = np.empty((len(bars), len(FEATURES) + len(extras)), dtype=np.float16)
    for index, column in enumerate([*(columns[name] for name in FEATURES), *extras]):
        features[:, index] = np.clip(column, -_FEATURE_LIMIT, _FEATURE_LIMIT)
    last_move = _last_move(returns, bars_before).astype(np.float32)
    return BarFeatures(features, log_close, volatility.astype(np.float32), last_move, masked, unknown, splits)


def _find_false_moves(
    returns: np.ndarray, gaps: np.ndarray, bars_before: np.ndarray, max_move: float, is_adjusted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns ``masked``, ``unknown`` and ``splits``, as :class:`BarFeatures` describes them."""
    is_jump = np.abs(returns) > max_move
    usual_volatility = _previous(_volatility(np.where(is_jump, 0, returns), bars_before), bars_before)
    is_spike = np.abs(returns) > np.maximum(_BAD_PRINT_RETURN, _BAD_PRINT_SIGMAS * usual_volatility)
    # A spike counts only between adjacent bars: a move of this size overnight is news.
    is_spike &= (gaps <= 1) & (bars_before > WARM_UP_BARS)
    # The way back from a bad print is as false as the print, and far too easy to predict.
    previous_returns = _previous(returns, bars_before)
    undoes_previous = np.abs(returns + previous_returns) < np.abs(previous_returns) / 2
    is_rebound = _previous(is_jump | is_spike, bars_before) & undoes_previous
    is_false = (is_jump | is_spike) & (~is_adjusted | (np.abs(returns) > np.log(_MISSED_SPLIT)))
    # A jump that the next bar undoes was a bad print. This looks ahead, but it reaches no feature.
    is_undone = np.roll(is_rebound, -1)
    is_split = is_false & is_jump & ~is_rebound & ~is_undone
    return is_false | is_rebound, is_false | is_rebound | is_undone, int(is_split.sum())


def _standardized(values: np.ndarray, bars_before: np.ndarray) -> np.ndarray:
    """Returns each value's z-score among its ticker's last VOLATILITY_BARS values, or 0 for one that is missing.

    It joins windows of 1, 2, 4... bars (Chan et al. 1979). Running sums would let rows outside the window change the
    rounding, and would lose a small spread around a large mean.
    """
    is_known = np.isfinite(values)
    count, mean, squares = is_known.astype(float), np.where(is_known, values, 0), np.zeros(len(values))
    for shift in 2 ** np.arange(int(np.log2(VOLATILITY_BARS))):
        earlier_count, earlier_mean, earlier_squares = (
            np.where(bars_before >= shift, np.roll(column, shift), 0) for column in (count, mean, squares)
        )
        share = earlier_count / (count + earlier_count).clip(1)
        step = earlier_mean - mean
        squares = squares + earlier_squares + step * step * count * share
        mean = mean + step * share
        count = count + earlier_count
    spread = np.sqrt(squares / count.clip(1))
    return np.divide(values - mean, spread, out=np.zeros(len(values)), where=is_known & (spread > 0))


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
