"""Forecast metrics beside their trivial baselines, with error bars by day, in fixed memory."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

# Windows of one day are far from independent, so errors come from leaving out whole days. Days share this many
# groups, which is what keeps the memory fixed; an odd number, so that no group is always the same weekday.
_DAY_GROUPS = 61
_FORECAST_BINS, _OUTCOME_BINS = 129, 65
_LIMIT, _RESOLUTION = 10.0, 0.005
_SUMS = (
    *("known", "huber", "error", "error_zero", "error_reverse"),
    *("moves", "bce", "right", "rises", "right_reverse"),
    *("y", "yy", "x", "xx", "xy", "x_reverse", "xx_reverse", "xy_reverse"),
)
WITH_ERROR_BARS = ("direction_acc", "direction_edge", "mae", "mae_edge", "ic", "rank_ic")


def _bins(values: Tensor, count: int) -> Tensor:
    """Finer near zero, where most values are."""
    stretched = torch.asinh(values / _RESOLUTION) / torch.asinh(torch.tensor(_LIMIT / _RESOLUTION))
    return (stretched.nan_to_num() * (count // 2)).round().long() + count // 2


def _correlation(n: Tensor, x: Tensor, y: Tensor, xx: Tensor, yy: Tensor, xy: Tensor) -> Tensor:
    """0 for a constant, as for the zero forecast."""
    spread = ((xx - x * x / n).clamp_min(0) * (yy - y * y / n).clamp_min(0)).sqrt()
    return torch.where(spread > 0, (xy - x * y / n) / spread, 0.0)


def _rank_correlation(counts: Tensor) -> Tensor:
    """Spearman's, from counts (..., forecast bins, outcome bins); the values in a bin are ties."""
    by_x, by_y = counts.sum(-1), counts.sum(-2)
    x, y = (margin.cumsum(-1) - margin / 2 for margin in (by_x, by_y))
    xy = torch.einsum("...i,...ij,...j->...", x, counts, y)
    sums = (by_x * x, by_y * y, by_x * x * x, by_y * y * y)
    return _correlation(by_x.sum(-1), *(part.sum(-1) for part in sums), xy)  # type: ignore[call-arg]


class ForecastMetrics(Metric):
    """For each horizon h: ``direction_acc/h``, ``mae/h``, ``ic/h`` and ``rank_ic/h``, their baselines and errors."""

    full_state_update = False
    sums: Tensor
    ranks: Tensor
    reverse_ranks: Tensor

    def __init__(self, horizons: Sequence[int], direction_weight: float) -> None:
        super().__init__()
        self.horizons, self.direction_weight = list(horizons), direction_weight
        table = (len(horizons), _FORECAST_BINS, _OUTCOME_BINS)
        self.add_state("sums", torch.zeros(_DAY_GROUPS, len(horizons), len(_SUMS)), dist_reduce_fx="sum")
        self.add_state("ranks", torch.zeros(_DAY_GROUPS, *table, dtype=torch.int32), dist_reduce_fx="sum")
        self.add_state("reverse_ranks", torch.zeros(table, dtype=torch.int32), dist_reduce_fx="sum")

    def update(self, batch: Mapping[str, Tensor], scored: Mapping[str, Tensor]) -> None:
        """``scored`` is (batch, horizons) throughout: what :meth:`~.conformer.Conformer.score` gives."""
        known, moves, outcome = batch["known"], scored["moves"], batch["returns"]
        reverse, rose = -batch["last_move"][:, None].expand_as(outcome), outcome > 0
        # In units of each window's own volatility, or the wildest ticker would decide the correlations.
        y, x, x_reverse = ((v / scored["scale"]).clamp(-_LIMIT, _LIMIT) for v in (outcome, scored["forecast"], reverse))
        values = {"known": known, "huber": scored["huber"], "error": (scored["forecast"] - outcome).abs()}
        values |= {"error_zero": outcome.abs(), "error_reverse": (reverse - outcome).abs()}
        values |= {"moves": moves, "bce": scored["bce"] * moves, "right": scored["right"], "rises": rose & moves}
        values |= {"right_reverse": ((reverse > 0) == rose) & moves, "y": y, "yy": y * y}
        for suffix, forecast in (("", x), ("_reverse", x_reverse)):
            values |= {f"x{suffix}": forecast, f"xx{suffix}": forecast * forecast, f"xy{suffix}": forecast * y}
        rows = torch.stack([values[name].float() * known for name in _SUMS], dim=-1)
        group = batch["day"] % _DAY_GROUPS
        # Added up apart first: one window is too small to change a large fp32 total.
        self.sums += torch.zeros_like(self.sums).index_add_(0, group, rows)

        horizon, y_bins = torch.arange(len(self.horizons), device=group.device), _bins(y, _OUTCOME_BINS)
        self.ranks.index_put_((group[:, None], horizon, _bins(x, _FORECAST_BINS), y_bins), known.int(), accumulate=True)
        self.reverse_ranks.index_put_((horizon, _bins(x_reverse, _FORECAST_BINS), y_bins), known.int(), accumulate=True)

    def compute(self) -> dict[str, Tensor]:
        sums = self.sums.cpu().double()
        total = dict(zip(_SUMS, sums.sum((0, 1)), strict=True))
        huber, bce = total["huber"] / total["known"], total["bce"] / total["moves"].clamp_min(1)
        values = {"loss": huber + self.direction_weight * bce, "return_loss": huber, "direction_loss": bce}
        by_horizon = {h: self._of_horizon(sums[:, n], n) for n, h in enumerate(self.horizons) if sums[:, n, 0].sum()}
        for name in next(iter(by_horizon.values()), {}):
            values |= {f"{name}/{horizon}": own[name] for horizon, own in by_horizon.items()}
        return {name: value.float().to(self.sums.device) for name, value in values.items()}

    def _of_horizon(self, sums: Tensor, number: int) -> dict[str, Tensor]:
        present = sums[:, 0] > 0
        groups = int(present.sum())

        def whole_then_each_left_out(parts: Tensor) -> Tensor:
            return parts.sum(0) - torch.cat([torch.zeros_like(parts[:1]), parts[present]])

        s = dict(zip(_SUMS, whole_then_each_left_out(sums).T, strict=True))
        # The majority of the split itself, which no real forecaster could know: the baseline at its best.
        majority = s["rises"] if 2 * s["rises"][0] > s["moves"][0] else s["moves"] - s["rises"]
        best_rule = majority if majority[0] >= s["right_reverse"][0] else s["right_reverse"]
        least_error = s["error_zero"] if s["error_zero"][0] <= s["error_reverse"][0] else s["error_reverse"]
        estimates = {
            "direction_acc": s["right"] / s["moves"],
            "direction_acc_majority": majority / s["moves"],
            "direction_acc_reverse": s["right_reverse"] / s["moves"],
            "direction_edge": (s["right"] - best_rule) / s["moves"],
            **{f"mae{suffix}": s[f"error{suffix}"] / s["known"] for suffix in ("", "_zero", "_reverse")},
            "mae_edge": (least_error - s["error"]) / s["known"],
            **{
                f"ic{end}": _correlation(s["known"], s[f"x{end}"], s["y"], s[f"xx{end}"], s["yy"], s[f"xy{end}"])
                for end in ("", "_reverse")
            },
            "rank_ic": _rank_correlation(whole_then_each_left_out(self.ranks[:, number].cpu().double())),
            "rank_ic_reverse": _rank_correlation(self.reverse_ranks[number, None].cpu().double()),
            "moves": s["moves"],
        }
        values = {name: estimate[0] for name, estimate in estimates.items()}
        values["days"] = torch.tensor(groups)
        for name in WITH_ERROR_BARS:
            # The jackknife's standard error. One day has none.
            left_out = estimates[name][1:]
            variance = (left_out - left_out.mean()).square().sum() * (groups - 1) / groups
            values[f"{name}_se"] = variance.sqrt() if groups > 1 else torch.tensor(torch.nan)
        return values
