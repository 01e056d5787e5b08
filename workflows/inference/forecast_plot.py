"""Draws forecasts."""

from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ...core.messages import say
from ...datamodules.market.bars import Bars, bar_size_text
from .outputs import save_figure

_MOST_TICKERS = 12


def plot_forecasts(bars: Bars, rows: list[dict[str, Any]], bar_ms: int, path: Path) -> None:
    """For each ticker, its recent closes with the forecast prices, and the chance of a rise at each horizon."""
    from matplotlib.figure import Figure

    by_ticker = [(ticker, list(own)) for ticker, own in groupby(rows, key=lambda row: row["ticker"])]
    if len(by_ticker) > _MOST_TICKERS:
        say(f"The plot shows the first {_MOST_TICKERS} of {len(by_ticker):,} tickers.")
    by_ticker, bounds = by_ticker[:_MOST_TICKERS], bars.bounds()
    figure = Figure(figsize=(10, 0.4 + 2.4 * len(by_ticker)), layout="constrained")
    grid = figure.subplots(len(by_ticker), 2, squeeze=False, width_ratios=(2, 1))
    for (prices, odds), (ticker, own) in zip(grid, by_ticker, strict=True):
        own.sort(key=lambda row: row["horizon"])
        number, horizons = bars.names.index(ticker), [row["horizon"] for row in own]
        closes = bars.values["close"][bounds[number] : bounds[number + 1]]
        ahead = [closes[-1] * (1 + row["return"]) for row in own]
        prices.plot(np.arange(1 - len(closes), 1), closes, label="close")
        prices.plot([0, *horizons], [closes[-1], *ahead], "o--", markersize=3, label="forecast")
        prices.set_title(f"{ticker}, from {own[0]['timestamp']}", loc="left", parse_math=False)
        prices.ticklabel_format(axis="y", useOffset=False)
        drawn = odds.bar(list(map(str, horizons)), [row["p_rise"] for row in own], color="C1")
        odds.bar_label(drawn, fmt="%.2f", fontsize=8, label_type="center")
        odds.axhline(0.5, color="gray", linewidth=0.8)
        odds.set(ylim=(0, 1), ylabel="chance of a rise")
    grid[0][0].legend()
    grid[-1][0].set_xlabel(f"{bar_size_text(bar_ms)} bars from the last")
    grid[-1][1].set_xlabel("bars ahead")
    save_figure(figure, path)
