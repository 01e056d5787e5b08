"""Draws the report's line charts with matplotlib, as inline SVG that is sized for a phone's column.

A metric's name goes in an HTML caption, so it can wrap, and matplotlib never sees text that a user wrote.
"""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# These colors and the gray read well on both a light and a dark page.
_RUN_COLORS = ("#2b7bd6", "#d9700f", "#1f9d61", "#d1478c", "#8a63d2", "#a08a00", "#169ba8", "#d6453d")
_GRAY = "#808080"
_STYLE = {
    "figure.figsize": (4.8, 2.8),
    "figure.subplot.left": 0.17,
    "figure.subplot.right": 0.96,
    "figure.subplot.bottom": 0.12,
    "figure.subplot.top": 0.96,
    "font.size": 11.5,
    "axes.edgecolor": _GRAY,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": _GRAY,
    "grid.alpha": 0.25,
    "xtick.labelcolor": _GRAY,
    "ytick.labelcolor": _GRAY,
    "xtick.bottom": False,
    "ytick.left": False,
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "litrig",  # the same runs give the same page
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_MAX_POINTS = 600
_MAX_POINTS_WITH_MARKERS = 40


class Point(NamedTuple):
    step: int
    value: float


@dataclass
class Curve:
    run_index: int
    points: list[Point]
    #: The steps at which the run was resumed.
    restarts: Sequence[int] = ()
    #: The baseline's name, for a curve that is not the model's.
    baseline: str | None = None
    #: The steps at which the loss jumped.
    spikes: Sequence[int] = ()


def color_of(run_index: int) -> str:
    return _RUN_COLORS[run_index % len(_RUN_COLORS)]


def chart_html(title: str, curves: Sequence[Curve], last_step: int) -> str:
    """Returns a <figure> of the curves, with a caption that gives the latest value of each run."""
    values = [point.value for curve in curves for point in curve.points]
    # Perplexity, or a loss that diverged, would flatten everything else on a linear axis.
    is_log = min(values) > 0 and max(values) > 1000 * min(values)
    name = escape(title) + (" (log scale)" if is_log else "")
    latest = " ".join(
        f'<b style="color: {color_of(curve.run_index)}">{_short_number(curve.points[-1].value)}</b>'
        for curve in curves
        if not curve.baseline
    )
    return (
        f"<figure><figcaption><span>{name}</span> {latest}</figcaption>"
        f'<div role="img" aria-label="{name} by step">{_svg(curves, last_step, is_log)}</div></figure>'
    )


def _svg(curves: Sequence[Curve], last_step: int, is_log: bool) -> str:
    from matplotlib import ticker

    def draw(axes: "Axes") -> None:
        for curve in curves:
            _draw(axes, curve)
        axes.set_xlim(0, last_step)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        if is_log:
            axes.set_yscale("log")
            axes.minorticks_off()
        else:
            # In a narrower range, the labels' four digits would all be the same.
            low, high = axes.get_ylim()
            margin = max(0, 0.005 * abs(high) - (high - low)) / 2
            axes.set_ylim(low - margin, high + margin)
            axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda value, _: _short_number(value))

    return svg_of(draw)


def svg_of(draw: Callable[["Axes"], None]) -> str:
    """Returns the <svg> of a chart in the report's style, whose content ``draw`` gives."""
    from matplotlib import style
    from matplotlib.figure import Figure

    # "default" sets the user's own matplotlibrc aside.
    with style.context(["default", _STYLE]):
        figure = Figure()
        draw(figure.subplots())
        file = io.StringIO()
        figure.savefig(file, format="svg", transparent=True, metadata=_NO_METADATA)
    # The XML declaration and the doctype before this tag have no place inside HTML.
    return "<svg" + file.getvalue().partition("<svg")[2]


def _draw(axes: "Axes", curve: Curve) -> None:
    color = color_of(curve.run_index)
    steps, values = zip(*_thinned(curve.points), strict=True)
    if curve.baseline:
        # It starts at the left edge, so that a single validation also makes a line.
        axes.plot([0, *steps], [values[0], *values], color=color, linestyle="dotted", linewidth=1)
        axes.annotate(curve.baseline, (0, values[0]), (3, 2), textcoords="offset points", color=color, size="small")
        return
    marker = "o" if len(steps) <= _MAX_POINTS_WITH_MARKERS else ""
    axes.plot(steps, values, color=color, marker=marker, markersize=3.5, clip_on=False)
    for step in curve.restarts:
        axes.axvline(step, color=color, linestyle="dashed", linewidth=1, alpha=0.7)
    for step in curve.spikes:
        axes.plot(step, 1, "v", color=color, transform=axes.get_xaxis_transform(), clip_on=False, gid="spike")


def _thinned(points: list[Point]) -> list[Point]:
    """Keeps the lowest and the highest point of each stretch, so that a long run stays small and shows its spikes."""
    if len(points) <= _MAX_POINTS:
        return points
    size = math.ceil(2 * len(points) / _MAX_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        kept |= {min(stretch, key=lambda point: point.value), max(stretch, key=lambda point: point.value)}
    return sorted(kept)


def _short_number(value: float) -> str:
    """Formats four significant digits, as in 0.001234 or 12.5k."""
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < 1000 * unit:
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.4g}"
