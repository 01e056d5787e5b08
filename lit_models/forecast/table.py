"""Forecast metrics as tables, with a plain verdict."""

import math
from collections.abc import Mapping, Sequence

_BASIS_POINTS = 1e4


def _errors_needed(days: float) -> float:
    """Student's t at 97.5%. An error from a few days is itself uncertain."""
    return {1: math.inf, 2: 12.7, 3: 4.3, 4: 3.2}.get(round(days)) or 1.96 + 2.4 / (days - 1) + 3.3 / (days - 1) ** 2


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)


def forecast_table(results: Mapping[str, float], horizons: Sequence[int]) -> str:
    values = {name.partition("/")[2]: value for name, value in results.items()}
    scored = [h for h in horizons if f"moves/{h}" in values]

    def cell(name: str, h: int, factor: float = 1, digits: int = 3) -> str:
        error = values.get(f"{name}_se/{h}")
        bar = "" if error is None else f" +- {factor * error:.{digits}f}".replace("nan", "?")
        return f"{factor * values[f'{name}/{h}']:.{digits}f}{bar}"

    def is_clear(lead: float, error_of: str, h: int) -> bool:
        return lead > _errors_needed(values[f"days/{h}"]) * values[f"{error_of}_se/{h}"]

    def beats(name: str) -> list[str]:
        return [str(h) for h in scored if is_clear(values[f"{name}_edge/{h}"], f"{name}_edge", h)]

    def beats_the_weaker_rule(h: int) -> bool:
        weaker = min(values[f"direction_acc_majority/{h}"], values[f"direction_acc_reverse/{h}"])
        return is_clear(values[f"direction_acc/{h}"] - max(weaker, 0.5), "direction_acc", h)

    directions = [["bars", "moves", "accuracy", "majority", "reverse", "edge"]]
    returns = [["bars", "MAE in bp", "zero", "reverse", "IC", "reverse", "rank IC", "reverse"]]
    for h in scored:
        names = ("direction_acc", "direction_acc_majority", "direction_acc_reverse", "direction_edge")
        directions.append([str(h), f"{values[f'moves/{h}']:,.0f}", *(cell(name, h) for name in names)])
        errors = (cell(name, h, _BASIS_POINTS, 2) for name in ("mae", "mae_zero", "mae_reverse"))
        returns.append([str(h), *errors, *(cell(n, h) for n in ("ic", "ic_reverse", "rank_ic", "rank_ic_reverse"))])

    lines = [f"loss {values['loss']:.4f}", "", _aligned(directions), "", _aligned(returns), ""]
    lines.append("+- is a standard error by day. To beat the baselines is to lead the best of them, by a t-test at 5%.")
    wins = {"direction": beats("direction"), "MAE": beats("mae")}
    if all(values[f"days/{h}"] < 2 for h in scored):
        lines.append("The split has one day, too few to tell whether the model beats a baseline.")
    elif not any(wins.values()) and not any(map(beats_the_weaker_rule, scored)):
        lines.append("The model beats no baseline, at any horizon.")
    else:
        for what, won in wins.items():
            where = f"only at the horizon{'s' * (len(won) > 1)} {', '.join(won)}" if won else "at no horizon"
            lines.append(
                f"On {what} the model beats the baselines {'at every horizon' if len(won) == len(scored) else where}."
            )
    if missing := [str(h) for h in horizons if h not in scored]:
        lines.append(f"The split is too short for any target {', '.join(missing)} bars ahead.")
    return "\n".join(lines)
