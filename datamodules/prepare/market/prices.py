"""Tells the rows that are bars from those whose prices cannot be right."""

import numpy as np

from ...market.bars import PRICES

# Vendors round a bar's prices separately, so its close may lie a little above its high.
_PRICE_TOLERANCE = 1.001
# Bars between large jumps are in another unit if two of these hold: the price comes back, they are few, and the jump is
# impossible. One alone may be a crash or a split.
_LARGE_JUMP = 8
_IMPOSSIBLE_JUMP = 50
_FEW_BARS = 5


def has_valid_prices(values: dict[str, np.ndarray]) -> np.ndarray:
    """Marks the rows (rows,) whose prices are finite and above 0, with the high on top and the low at the bottom."""
    prices = np.stack([values[role] for role in PRICES])
    high_on_top = prices.max(axis=0) <= values["high"] * _PRICE_TOLERANCE
    low_at_bottom = values["low"] <= prices.min(axis=0) * _PRICE_TOLERANCE
    return high_on_top & low_at_bottom & (prices > 0).all(axis=0) & np.isfinite(prices).all(axis=0)


def is_off_scale(values: dict[str, np.ndarray], ticker: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Marks the bars (bars,) whose prices are in another unit than their ticker's, such as pence for pounds."""
    off_scale = values["high"] > _IMPOSSIBLE_JUMP * values["low"]
    order = np.lexsort((time, ticker))
    returns = np.diff(np.log(values["close"][order]), prepend=0)
    tickers = ticker[order]
    returns[np.diff(tickers, prepend=-1) != 0] = 0
    jumps = np.where(np.abs(returns) > np.log(_LARGE_JUMP), returns, 0)
    for code in np.unique(tickers[jumps != 0]):
        rows = slice(*np.searchsorted(tickers, [code, code + 1]))
        off_scale[order[rows]] |= _in_other_unit(np.cumsum(jumps[rows]))
    return off_scale


def _in_other_unit(level: np.ndarray) -> np.ndarray:
    """Takes the running sum (bars,) of one ticker's jumps, and marks the bars away from its usual level."""
    distance = np.abs(level - np.sort(level)[len(level) // 2])
    is_away = distance > np.log(_LARGE_JUMP) / 2
    for start, end in np.flatnonzero(np.diff(is_away, prepend=False, append=False)).reshape(-1, 2):
        signs = (start > 0 and end < len(level), end - start <= _FEW_BARS, distance[start] > np.log(_IMPOSSIBLE_JUMP))
        is_away[start:end] = sum(map(bool, signs)) >= 2
    return is_away
