"""A line chart as inline SVG. Labels are HTML beside it, so that they keep their size on a phone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_MOST_POINTS = 600
_TICKS = 5
_DOTS_UP_TO = 40
COLORS = 8


@dataclass
class Curve:
    run_number: int
    points: list[tuple[float, float]]
    restarts: Sequence[int]
    #: The name of the trivial rule, for a curve that is not the model's.
    baseline: str | None = None


def number(value: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < 1000 * unit:
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.4g}"


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    rough = (high - low) / _TICKS
    unit = 10 ** math.floor(math.log10(rough))
    spacing = max(whole, next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough))
    return [spacing * index for index in range(math.ceil(low / spacing), math.floor(high / spacing) + 1)]


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Keep each stretch's lowest and highest point, so that a spike is never averaged away."""
    if len(points) <= _MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        kept |= {min(stretch, key=lambda point: point[1]), max(stretch, key=lambda point: point[1])}
    return sorted(kept)


def chart(title: str, curves: Sequence[Curve], last_step: int) -> str:
    values = [value for curve in curves for _, value in curve.points]
    # Perplexity, or a loss that diverged, would flatten everything else on a linear axis.
    logarithmic = min(values) > 0 and max(values) > 1000 * min(values)
    scale = math.log10 if logarithmic else float
    low, high = scale(min(values)), scale(max(values))
    margin = max(0.05 * (high - low), 1e-3 * abs(high)) or 1.0
    low, high = low - margin, high + margin

    def x(step: float) -> str:
        return f"{100 * step / last_step:.2f}"

    def y(scaled: float) -> str:
        return f"{100 * (high - scaled) / (high - low):.2f}"

    shapes, labels, latest = [], [], []
    for tick in _ticks(low, high, whole=logarithmic):
        shapes.append(f'<path class="grid" d="M0 {y(tick)}H100"/>')
        labels.append(f'<span class="y" style="top:{y(tick)}%">{number(10**tick if logarithmic else tick)}</span>')
    labels += [f'<span class="x" style="left:{x(t)}%">{number(t)}</span>' for t in _ticks(0, last_step, whole=True)]
    for curve in curves:
        color = f"c{curve.run_number % COLORS}"
        places = [f"{x(step)} {y(scale(value))}" for step, value in _thinned(curve.points)]
        if curve.baseline:
            # From the left edge, so that a single validation also makes a line.
            level = y(scale(curve.points[0][1]))
            shapes.append(f'<path class="baseline {color}" d="M0 {level}L{"L".join(places)}"/>')
            labels.append(f'<span class="rule {color}" style="top:{level}%">{curve.baseline}</span>')
            continue
        shapes += [f'<path class="restart {color}" d="M{x(step)} 0V100"/>' for step in curve.restarts]
        shapes.append(f'<path class="line {color}" d="M{"L".join(places)}"/>')
        if len(places) <= _DOTS_UP_TO:
            shapes.append(f'<path class="dots {color}" d="{"".join(f"M{place}h0" for place in places)}"/>')
        latest.append(f'<b class="{color}">{number(curve.points[-1][1])}</b>')
    name = escape(title) + (" (log scale)" if logarithmic else "")
    return (
        f'<figure><figcaption><span>{name}</span> {" ".join(latest)}</figcaption><div class="plot">'
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="{name} by step">'
        f"{''.join(shapes)}</svg>{''.join(labels)}</div></figure>"
    )
