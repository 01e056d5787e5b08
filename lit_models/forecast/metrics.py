"""Computes forecast metrics beside their baselines, with standard errors by day, in fixed memory.

The baselines are *zero* (no move), *majority* (the more common direction), *reverse* (the last move is undone) and,
where one was fitted, *linear*.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

# Windows of one day are far from independent, so errors come from leaving out whole days. Days share this many
# groups, which is what keeps the memory fixed; an odd number, so that no group is always the same weekday.
_DAY_GROUPS = 61
# Rank correlations come from a histogram of forecasts against outcomes, with this many bins.
_FORECAST_BINS = 129
_OUTCOME_BINS = 65
# In units of a typical move: where values are clipped, and below what size the bins stop getting finer.
_LIMIT = 10.0
_RESOLUTION = 0.005
#: What is summed over the windows. x is the forecast and y the outcome, both in units of a typical move.
_SUMS = (
    *("known", "huber", "error", "error_zero", "error_reverse"),
    *("moves", "bce", "right", "rises", "right_reverse"),
    *("y", "yy", "x", "xx", "xy", "x_reverse", "xx_reverse", "xy_reverse"),
    *("pinball", "known_linear", "error_linear", "right_linear", "x_linear", "xx_linear", "xy_linear"),
)
_KNOWN = _SUMS.index("known")
WITH_ERROR_BARS = ("direction_acc", "direction_edge", "mae", "mae_edge", "ic", "rank_ic")


def _bin_indices(values: Tensor, bins: int) -> Tensor:
    """Returns each value's bin. The bins are finer near zero, where most values are."""
    stretched = torch.asinh(values / _RESOLUTION) / torch.asinh(torch.tensor(_LIMIT / _RESOLUTION))
    return (stretched.nan_to_num() * (bins // 2)).round().long() + bins // 2


def _correlation(n: Tensor, x: Tensor, y: Tensor, xx: Tensor, yy: Tensor, xy: Tensor) -> Tensor:
    """Returns Pearson's correlation from the sums of x, y and their products over n pairs, or 0 for a constant."""
    spread = ((xx - x * x / n).clamp_min(0) * (yy - y * y / n).clamp_min(0)).sqrt()
    return torch.where(spread > 0, (xy - x * y / n) / spread, 0.0)


def _rank_correlation(histogram: Tensor) -> Tensor:
    """Returns Spearman's correlation from a histogram (..., forecast bins, outcome bins). A bin's values are ties."""
    x_counts = histogram.sum(-1)
    y_counts = histogram.sum(-2)
    x_ranks = x_counts.cumsum(-1) - x_counts / 2
    y_ranks = y_counts.cumsum(-1) - y_counts / 2
    return _correlation(
        n=x_counts.sum(-1),
        x=(x_counts * x_ranks).sum(-1),
        y=(y_counts * y_ranks).sum(-1),
        xx=(x_counts * x_ranks * x_ranks).sum(-1),
        yy=(y_counts * y_ranks * y_ranks).sum(-1),
        xy=torch.einsum("...i,...ij,...j->...", x_ranks, histogram, y_ranks),
    )


def _jackknife_totals(by_day: Tensor, has_data: Tensor) -> Tensor:
    """Sums (day groups, ...) over its groups. Row 0 has all of them, and each other row lacks one that has data."""
    left_out = torch.cat([torch.zeros_like(by_day[:1]), by_day[has_data]])
    return by_day.sum(0) - left_out


def _of_whole_split(totals: Tensor) -> float:
    return float(totals[0])


def _jackknife_error(estimates: Tensor) -> Tensor:
    """Returns the standard error from the estimates (days,) that each lack one day. A single day has none."""
    days = len(estimates)
    if days < 2:
        return torch.tensor(torch.nan)
    return ((estimates - estimates.mean()).square().sum() * (days - 1) / days).sqrt()


class ForecastMetrics(Metric):
    """Computes ``direction_acc/h``, ``mae/h``, ``ic/h`` and ``rank_ic/h`` for each horizon h, with their baselines.

    The IC, or information coefficient, is the correlation of forecasts and outcomes. A metric's *edge* is the model's
    lead over the best baseline, and a name that ends in ``_se`` is a standard error.
    """

    full_state_update = False
    #: (day groups, horizons, sums)
    sums: Tensor
    #: (day groups, horizons, forecast bins, outcome bins)
    histogram: Tensor
    #: (horizons, forecast bins, outcome bins), for the reverse baseline.
    reverse_histogram: Tensor
    #: Likewise for the linear one.
    linear_histogram: Tensor

    def __init__(self, horizons: Sequence[int], direction_weight: float) -> None:
        super().__init__()
        self.horizons = list(horizons)
        self.direction_weight = direction_weight
        bins = (len(horizons), _FORECAST_BINS, _OUTCOME_BINS)
        self.add_state("sums", torch.zeros(_DAY_GROUPS, len(horizons), len(_SUMS)), dist_reduce_fx="sum")
        self.add_state("histogram", torch.zeros(_DAY_GROUPS, *bins, dtype=torch.int32), dist_reduce_fx="sum")
        self.add_state("reverse_histogram", torch.zeros(bins, dtype=torch.int32), dist_reduce_fx="sum")
        self.add_state("linear_histogram", torch.zeros(bins, dtype=torch.int32), dist_reduce_fx="sum")

    def update(self, batch: Mapping[str, Tensor], scores: Mapping[str, Tensor]) -> None:
        """Adds a batch, with the ``scores`` (batch, horizons) that :meth:`~..conformer.Conformer.score` gives it."""
        known = batch["known"]
        outcome = batch["returns"]
        moves = scores["moves"]
        rose = outcome > 0
        reverse = -batch["last_move"][:, None].expand_as(outcome)
        # In units of each window's own volatility, or the wildest ticker would decide the correlations.
        y = (outcome / scores["scale"]).clamp(-_LIMIT, _LIMIT)
        x = (scores["forecast"] / scores["scale"]).clamp(-_LIMIT, _LIMIT)
        x_reverse = (reverse / scores["scale"]).clamp(-_LIMIT, _LIMIT)
        linear = scores.get("linear", torch.zeros_like(outcome))
        x_linear = (linear / scores["scale"]).clamp(-_LIMIT, _LIMIT)
        values = {
            "known": known,
            "huber": scores["huber"],
            "error": (scores["forecast"] - outcome).abs(),
            "error_zero": outcome.abs(),
            "error_reverse": (reverse - outcome).abs(),
            "moves": moves,
            "bce": scores["bce"] * moves,
            "right": scores["right"],
            "rises": rose & moves,
            "right_reverse": ((reverse > 0) == rose) & moves,
            "y": y,
            "yy": y * y,
            "x": x,
            "xx": x * x,
            "xy": x * y,
            "x_reverse": x_reverse,
            "xx_reverse": x_reverse * x_reverse,
            "xy_reverse": x_reverse * y,
            "pinball": scores.get("pinball", torch.zeros_like(outcome)),
            "known_linear": known & ("linear" in scores),
            "error_linear": (linear - outcome).abs(),
            "right_linear": (scores.get("linear_rises", rose) == rose) & moves,
            "x_linear": x_linear,
            "xx_linear": x_linear * x_linear,
            "xy_linear": x_linear * y,
        }
        by_window = torch.stack([values[name].float() * known for name in _SUMS], dim=-1)
        day_group = batch["day"] % _DAY_GROUPS
        # The batch is summed on its own first: one window is too small to change a large fp32 total.
        self.sums += torch.zeros_like(self.sums).index_add_(0, day_group, by_window)

        horizon = torch.arange(len(self.horizons), device=day_group.device)
        y_bins = _bin_indices(y, _OUTCOME_BINS)
        x_bins = _bin_indices(x, _FORECAST_BINS)
        reverse_bins = _bin_indices(x_reverse, _FORECAST_BINS)
        self.histogram.index_put_((day_group[:, None], horizon, x_bins, y_bins), known.int(), accumulate=True)
        self.reverse_histogram.index_put_((horizon, reverse_bins, y_bins), known.int(), accumulate=True)
        linear_bins = _bin_indices(x_linear, _FORECAST_BINS)
        self.linear_histogram.index_put_((horizon, linear_bins, y_bins), known.int(), accumulate=True)

    def compute(self) -> dict[str, Tensor]:
        sums = self.sums.cpu().double()
        total = dict(zip(_SUMS, sums.sum((0, 1)), strict=True))
        return_loss = total["huber"] / total["known"]
        direction_loss = total["bce"] / total["moves"].clamp_min(1)
        values = {
            "loss": return_loss + self.direction_weight * direction_loss,
            "return_loss": return_loss,
            "direction_loss": direction_loss,
        }
        if total["pinball"]:
            values["quantile_loss"] = total["pinball"] / total["known"]
            values["loss"] = values["loss"] + values["quantile_loss"]
        by_horizon = {
            horizon: self._horizon_metrics(sums[:, index], index)
            for index, horizon in enumerate(self.horizons)
            if sums[:, index, _KNOWN].sum()
        }
        names = next(iter(by_horizon.values()), {}).keys()
        for name in names:
            values |= {f"{name}/{horizon}": metrics[name] for horizon, metrics in by_horizon.items()}
        return {name: value.float().to(self.sums.device) for name, value in values.items()}

    def _horizon_metrics(self, sums_by_day: Tensor, index: int) -> dict[str, Tensor]:
        """Returns the metrics of the horizon at ``index``, given its sums (day groups, sums)."""
        has_data = sums_by_day[:, _KNOWN] > 0
        # From here on every tensor is (1 + days,): the value of the whole split, then those that each lack one day.
        sums = dict(zip(_SUMS, _jackknife_totals(sums_by_day, has_data).T, strict=True))
        histogram = _jackknife_totals(self.histogram[:, index].cpu().double(), has_data)
        known = sums["known"]
        moves = sums["moves"]

        # The majority of the split itself, which no real forecaster could know: the baseline at its best.
        right_majority = sums["rises"] if 2 * sums["rises"][0] > moves[0] else moves - sums["rises"]
        rivals = ("reverse", "linear") if sums["known_linear"][0] else ("reverse",)
        right_baseline = max(right_majority, *(sums[f"right_{name}"] for name in rivals), key=_of_whole_split)
        error_baseline = min(sums["error_zero"], *(sums[f"error_{name}"] for name in rivals), key=_of_whole_split)
        estimates = {
            "direction_acc": sums["right"] / moves,
            "direction_acc_majority": right_majority / moves,
            "direction_edge": (sums["right"] - right_baseline) / moves,
            "mae": sums["error"] / known,
            "mae_zero": sums["error_zero"] / known,
            "mae_edge": (error_baseline - sums["error"]) / known,
            "ic": _correlation(known, sums["x"], sums["y"], sums["xx"], sums["yy"], sums["xy"]),
            "rank_ic": _rank_correlation(histogram),
            "moves": moves,
        }
        for name, histograms in zip(rivals, (self.reverse_histogram, self.linear_histogram), strict=False):
            x, xx, xy = (sums[f"{product}_{name}"] for product in ("x", "xx", "xy"))
            estimates |= {
                f"direction_acc_{name}": sums[f"right_{name}"] / moves,
                f"mae_{name}": sums[f"error_{name}"] / known,
                f"ic_{name}": _correlation(known, x, sums["y"], xx, sums["yy"], xy),
                f"rank_ic_{name}": _rank_correlation(histograms[index, None].cpu().double()),
            }
        values = {name: estimate[0] for name, estimate in estimates.items()}
        values["days"] = has_data.sum()
        return values | {f"{name}_se": _jackknife_error(estimates[name][1:]) for name in WITH_ERROR_BARS}
