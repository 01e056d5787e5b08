"""Tells the rows that are bars from those whose prices cannot be right."""

import numpy as np

from ...market.bars import PRICES

# Vendors round a bar's prices separately, so its close may lie a little above its high.
_PRICE_TOLERANCE = 1.001
# A price that jumps by this factor, and later jumps back, was in another unit meanwhile.
_THERE_AND_BACK = 8
# With no way back to see, it takes a factor that no market makes, and so few bars that it is no reverse split.
_ONE_WAY = 50
_ONE_WAY_BARS = 5


def has_valid_prices(values: dict[str, np.ndarray]) -> np.ndarray:
    """Marks the rows (rows,) whose prices are finite and above 0, with the high on top and the low at the bottom."""
    prices = np.stack([values[role] for role in PRICES])
    high_on_top = prices.max(axis=0) <= values["high"] * _PRICE_TOLERANCE
    low_at_bottom = values["low"] <= prices.min(axis=0) * _PRICE_TOLERANCE
    return high_on_top & low_at_bottom & (prices > 0).all(axis=0) & np.isfinite(prices).all(axis=0)


def is_off_scale(values: dict[str, np.ndarray], ticker: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Marks the bars (bars,) whose prices are in another unit than their ticker's, such as pence for pounds."""
    off_scale = values["high"] > _ONE_WAY * values["low"]
    order = np.lexsort((time, ticker))
    returns = np.diff(np.log(values["close"][order]), prepend=0)
    tickers = ticker[order]
    returns[np.diff(tickers, prepend=-1) != 0] = 0
    jumps = np.where(np.abs(returns) > np.log(_THERE_AND_BACK), returns, 0)
    for code in np.unique(tickers[jumps != 0]):
        rows = slice(*np.searchsorted(tickers, [code, code + 1]))
        off_scale[order[rows]] |= _in_other_unit(np.cumsum(jumps[rows]))
    return off_scale


def _in_other_unit(level: np.ndarray) -> np.ndarray:
    """Takes the running sum (bars,) of one ticker's jumps, and marks the bars away from its usual level."""
    distance = np.abs(level - np.sort(level)[len(level) // 2])
    is_away = distance > np.log(_THERE_AND_BACK) / 2
    first, last = np.flatnonzero(~is_away)[[0, -1]]
    for edge in (slice(0, first), slice(last + 1, None)):
        is_away[edge] &= (len(level[edge]) <= _ONE_WAY_BARS) & (distance[edge] > np.log(_ONE_WAY))
    return is_away
