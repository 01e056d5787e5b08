"""Draws forecasts."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.messages import say
from ...datamodules.market.bars import Bars, bar_size_text
from ..outputs import save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TICKERS = 12


def plot_forecasts(bars: Bars, rows: list[dict[str, Any]], bar_ms: int, path: Path) -> None:
    """Draws each ticker's recent closes with the forecast prices, and the probability of a rise at each horizon."""
    from matplotlib.figure import Figure

    by_ticker = [(ticker, list(group)) for ticker, group in groupby(rows, key=lambda row: row["ticker"])]
    if len(by_ticker) > _MAX_TICKERS:
        say(f"The plot shows the first {_MAX_TICKERS} of {len(by_ticker):,} tickers.")
    by_ticker = by_ticker[:_MAX_TICKERS]
    bounds = bars.bounds()
    figure = Figure(figsize=(10, 0.4 + 2.4 * len(by_ticker)), layout="constrained")
    grid = figure.subplots(len(by_ticker), 2, squeeze=False, width_ratios=(2, 1))
    for (price_axes, rise_axes), (ticker, forecasts) in zip(grid, by_ticker, strict=True):
        forecasts.sort(key=lambda row: row["horizon"])
        index = bars.names.index(ticker)
        _draw_prices(price_axes, bars.values["close"][bounds[index] : bounds[index + 1]], forecasts)
        _draw_rise_probabilities(rise_axes, forecasts)
    grid[0][0].legend()
    grid[-1][0].set_xlabel(f"{bar_size_text(bar_ms)} bars from the last")
    grid[-1][1].set_xlabel("bars ahead")
    save_figure(figure, path)


def _draw_prices(axes: "Axes", closes: np.ndarray, forecasts: list[dict[str, Any]]) -> None:
    horizons = [row["horizon"] for row in forecasts]
    prices = [closes[-1] * (1 + row["return"]) for row in forecasts]
    axes.plot(np.arange(1 - len(closes), 1), closes, label="close")
    axes.plot([0, *horizons], [closes[-1], *prices], "o--", markersize=3, label="forecast")
    if quantiles := [name for name in forecasts[0] if name.startswith("q")]:
        low, high = ([closes[-1] * (1 + row[name]) for row in forecasts] for name in (quantiles[0], quantiles[-1]))
        label = f"{quantiles[0]} to {quantiles[-1]}"
        axes.fill_between([0, *horizons], [closes[-1], *low], [closes[-1], *high], color="C1", alpha=0.2, label=label)
    axes.set_title(f"{forecasts[0]['ticker']}, from {forecasts[0]['timestamp']}", loc="left", parse_math=False)
    axes.ticklabel_format(axis="y", useOffset=False)


def _draw_rise_probabilities(axes: "Axes", forecasts: list[dict[str, Any]]) -> None:
    drawn = axes.bar([str(row["horizon"]) for row in forecasts], [row["p_rise"] for row in forecasts], color="C1")
    axes.bar_label(drawn, fmt="%.2f", fontsize=8, label_type="center")
    axes.axhline(0.5, color="gray", linewidth=0.8)
    axes.set(ylim=(0, 1), ylabel="chance of a rise")
