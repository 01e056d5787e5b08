"""Measures whether a forecast's probabilities and intervals can be taken at their word, in fixed memory."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

_BINS = 20


class UncertaintyMetrics(Metric):
    """Computes ``brier/h`` and ``calibration_error/h`` of the chance of a rise, and with quantiles their coverage."""

    full_state_update = False
    #: (horizons, bins of the chance, 4): the moves, their chances, the rises, and the squared errors.
    by_chance: Tensor
    #: (horizons, 2 + quantiles): the targets, the widths of their intervals, and how many lie below each quantile.
    by_quantile: Tensor

    def __init__(self, horizons: Sequence[int], quantiles: Sequence[float]) -> None:
        super().__init__()
        self.horizons = list(horizons)
        self.quantiles = list(quantiles)
        self.add_state("by_chance", torch.zeros(len(horizons), _BINS, 4), dist_reduce_fx="sum")
        self.add_state("by_quantile", torch.zeros(len(horizons), 2 + len(quantiles)), dist_reduce_fx="sum")

    def update(self, batch: Mapping[str, Tensor], scores: Mapping[str, Tensor]) -> None:
        """Adds a batch, with the ``scores`` that :meth:`~..conformer.Conformer.score` gives it."""
        returns = batch["returns"]
        if "p_rise" in scores:
            chance, rose = scores["p_rise"].nan_to_num(), (returns > 0).float()
            values = torch.stack([torch.ones_like(chance), chance, rose, (chance - rose).square()], dim=-1)
            horizon = torch.arange(len(self.horizons), device=chance.device).expand_as(chance)
            bins = (chance * _BINS).long().clamp_max(_BINS - 1)
            counted = values * scores["moves"][..., None]
            self.by_chance += torch.zeros_like(self.by_chance).index_put_((horizon, bins), counted, accumulate=True)
        if "quantiles" in scores:
            quantiles = scores["quantiles"]
            width = quantiles[..., -1:] - quantiles[..., :1]
            values = torch.cat([torch.ones_like(width), width, returns[..., None] < quantiles], dim=-1)
            self.by_quantile += (values * batch["known"][..., None]).sum(0)

    def compute(self) -> dict[str, Tensor]:
        values = {}
        for horizon, by_chance, by_quantile in zip(self.horizons, self.by_chance, self.by_quantile, strict=True):
            moves, chances, rises, squares = by_chance.T
            if total := moves.sum():
                share_of_rises = rises.sum() / total
                values[f"brier/{horizon}"] = squares.sum() / total
                values[f"brier_majority/{horizon}"] = share_of_rises * (1 - share_of_rises)
                values[f"calibration_error/{horizon}"] = (chances - rises).abs().sum() / total
            if known := by_quantile[0]:
                width, *below = by_quantile[1:] / known
                values[f"coverage/{horizon}"] = below[-1] - below[0]
                values[f"interval/{horizon}"] = width
                values |= {
                    f"below_{level:g}/{horizon}": share for level, share in zip(self.quantiles, below, strict=True)
                }
        return values
