"""Lays forecast metrics out as tables, and says in words whether the model beats the baselines."""

import math
from collections.abc import Mapping, Sequence

_BASIS_POINTS = 1e4
#: One horizon's metrics, by name.
Metrics = Mapping[str, float]
#: The heading of each metric's column.
_DIRECTION_COLUMNS = {
    "moves": "moves",
    "direction_acc": "accuracy",
    **{f"direction_acc_{baseline}": baseline for baseline in ("majority", "reverse", "linear")},
    "direction_edge": "edge",
}
_RETURN_COLUMNS = {
    "mae": "MAE in bp",
    **{f"mae_{baseline}": baseline for baseline in ("zero", "reverse", "linear")},
    "ic": "IC",
    **{f"ic_{baseline}": baseline for baseline in ("reverse", "linear")},
    "rank_ic": "rank IC",
    **{f"rank_ic_{baseline}": baseline for baseline in ("reverse", "linear")},
}


def forecast_table(results: Mapping[str, float], horizons: Sequence[int], quantiles: Sequence[float] = ()) -> str:
    """Returns the text for results with names such as ``val/loss`` and ``val/mae/60``."""
    values = {name.partition("/")[2]: value for name, value in results.items()}
    by_horizon = {horizon: _of_horizon(values, horizon) for horizon in horizons if f"moves/{horizon}" in values}
    lines = [
        f"loss {values['loss']:.4f}",
        "",
        _table(by_horizon, _DIRECTION_COLUMNS),
        "",
        _table(by_horizon, _RETURN_COLUMNS),
        "",
        _table(by_horizon, _uncertainty_columns(quantiles)),
        "",
        "+- is a standard error by day. To beat the baselines is to lead the best of them, by a t-test at 5%.",
        *_verdict(by_horizon),
    ]
    if unscored := [str(horizon) for horizon in horizons if horizon not in by_horizon]:
        lines.append(f"The split is too short for any target {', '.join(unscored)} bars ahead.")
    return "\n".join(lines)


def _of_horizon(values: Mapping[str, float], horizon: int) -> Metrics:
    suffix = f"/{horizon}"
    return {name.removesuffix(suffix): value for name, value in values.items() if name.endswith(suffix)}


def _uncertainty_columns(quantiles: Sequence[float]) -> dict[str, str]:
    columns = {"brier": "Brier score", "brier_majority": "majority", "calibration_error": "calibration error"}
    if quantiles:
        columns |= {"coverage": f"in the {quantiles[-1] - quantiles[0]:.0%} interval", "interval": "its width in bp"}
    return columns


def _table(by_horizon: Mapping[int, Metrics], headings: Mapping[str, str]) -> str:
    names = [name for name in headings if any(name in metrics for metrics in by_horizon.values())]
    rows = [[str(horizon), *(_cell(metrics, name) for name in names)] for horizon, metrics in by_horizon.items()]
    return aligned([["bars", *(headings[name] for name in names)], *rows])


def _cell(metrics: Metrics, name: str) -> str:
    """Formats a metric, with its standard error if it has one."""
    if name == "moves":
        return f"{metrics[name]:,.0f}"
    factor, digits = (_BASIS_POINTS, 2) if name.startswith(("mae", "interval")) else (1, 3)
    text = f"{factor * metrics.get(name, math.nan):.{digits}f}"
    error = metrics.get(f"{name}_se")
    if error is None:
        return text
    return f"{text} +- ?" if math.isnan(error) else f"{text} +- {factor * error:.{digits}f}"


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)


def _verdict(by_horizon: Mapping[int, Metrics]) -> list[str]:
    """Returns the sentences that say at which horizons the model beats the baselines."""
    if all(metrics["days"] < 2 for metrics in by_horizon.values()):
        return ["The split has one day, too few to tell whether the model beats a baseline."]
    wins = {
        "direction": _winning_horizons(by_horizon, "direction_edge"),
        "MAE": _winning_horizons(by_horizon, "mae_edge"),
    }
    if not any(wins.values()) and not any(map(_beats_weaker_baseline, by_horizon.values())):
        return ["The model beats no baseline, at any horizon."]
    sentences = []
    for metric, won in wins.items():
        if len(won) == len(by_horizon):
            where = "at every horizon"
        elif won:
            where = f"only at the {'horizons' if len(won) > 1 else 'horizon'} {', '.join(map(str, won))}"
        else:
            where = "at no horizon"
        sentences.append(f"On {metric} the model beats the baselines {where}.")
    return sentences


def _winning_horizons(by_horizon: Mapping[int, Metrics], edge: str) -> list[int]:
    return [
        horizon
        for horizon, metrics in by_horizon.items()
        if is_significant(metrics[edge], metrics[f"{edge}_se"], metrics["days"])
    ]


def _beats_weaker_baseline(metrics: Metrics) -> bool:
    """Says whether the direction's accuracy is clearly above both a coin toss and the weaker of its baselines."""
    weaker = min(metrics["direction_acc_majority"], metrics["direction_acc_reverse"])
    lead = metrics["direction_acc"] - max(weaker, 0.5)
    return is_significant(lead, metrics["direction_acc_se"], metrics["days"])


def is_significant(lead: float, standard_error: float, days: float) -> bool:
    return lead > _critical_t(round(days)) * standard_error


def _critical_t(days: int) -> float:
    """Returns the 97.5% quantile of Student's t with days - 1 degrees of freedom, from a table and then a series."""
    table = {1: math.inf, 2: 12.7, 3: 4.3, 4: 3.2}
    if days in table:
        return table[days]
    degrees = days - 1
    return 1.96 + 2.4 / degrees + 3.3 / degrees**2
