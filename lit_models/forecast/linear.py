"""The linear baseline: ridge regression on the features of a window's last bars."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

BARS = 16
_FOLDS = 5
#: For each window. The first serves where the data is too short to choose.
_PENALTIES = (1e-2, 1e-4, 1e-3, 1e-1, 1.0, 10.0, 100.0)
#: Targets are clipped at this many typical moves, or a few wild ones would decide the fit.
_LIMIT = 5.0
_DAY_MS = 86_400_000


def _inputs(features: Tensor) -> Tensor:
    """Flattens the last bars of (batch, lookback, features), and appends a 1 for the intercept."""
    return F.pad(features[:, -BARS:].flatten(1).float(), (0, 1), value=1)


def _typical_move(volatility: Tensor, horizons: Sequence[int]) -> Tensor:
    return volatility[:, None].float() * torch.tensor(horizons, device=volatility.device).sqrt()


def _ridge(gram: Tensor, moments: Tensor, penalty: float) -> Tensor:
    """Solves the normal equations. The intercept, whose diagonal entry counts the windows, is not shrunk."""
    shrinkage = torch.full((len(gram),), penalty * float(gram[-1, -1]) + 1e-9, dtype=gram.dtype)
    shrinkage[-1] = 1e-9
    return torch.linalg.solve(gram + shrinkage.diag(), moments)


@dataclass
class LinearBaseline:
    """Has one regression on each horizon's return, in units of a typical move, and one on that return's sign."""

    horizons: Sequence[int]
    #: (inputs, 2 x horizons)
    weights: Tensor

    @classmethod
    def fit(
        cls, batches: Iterable[Mapping[str, Tensor]], horizons: Sequence[int], span: tuple[int, int]
    ) -> "LinearBaseline | None":
        """Fits it in one pass and in fixed memory, or returns None if there is no batch.

        Each output's penalty is chosen by cross-validation over five stretches of the batches' ``span`` of time.
        """
        first_day, last_day = span[0] // _DAY_MS, (span[1] - 1) // _DAY_MS
        #: For each fold, the inputs' products with the inputs and then with the targets.
        sums = None
        for batch in batches:
            inputs = _inputs(batch["features"]).double()
            scaled = (batch["returns"] / _typical_move(batch["volatility"], horizons)).clamp(-_LIMIT, _LIMIT)
            both = torch.cat([inputs, scaled, scaled.sign()], dim=1)
            if sums is None:
                sums = torch.zeros(_FOLDS, inputs.shape[1], both.shape[1], dtype=torch.float64)
            folds = ((batch["day"] - first_day) * _FOLDS // (last_day - first_day + 1)).clamp(0, _FOLDS - 1)
            for fold in folds.unique():
                sums[fold] += inputs[folds == fold].T @ both[folds == fold]
        if sums is None:
            return None
        grams, moments = sums.tensor_split([sums.shape[1]], dim=2)
        gram, moment = grams.sum(0), moments.sum(0)
        errors = torch.zeros(len(_PENALTIES), moment.shape[1], dtype=torch.float64)
        for index, penalty in enumerate(_PENALTIES):
            for held_gram, held_moment in zip(grams, moments, strict=True):
                weights = _ridge(gram - held_gram, moment - held_moment, penalty)
                # The squared error on the held-out fold, but for a constant.
                errors[index] += (weights * (held_gram @ weights - 2 * held_moment)).sum(0)
        candidates = torch.stack([_ridge(gram, moment, penalty) for penalty in _PENALTIES])
        return cls(horizons, candidates[errors.argmin(0), :, torch.arange(moment.shape[1])].T.float())

    def __call__(self, features: Tensor, volatility: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log returns, and scores that are above 0 for a rise, each (batch, horizons)."""
        with torch.autocast(features.device.type, enabled=False):
            scaled, scores = (_inputs(features) @ self.weights.to(features.device)).chunk(2, dim=1)
        return scaled * _typical_move(volatility, self.horizons), scores
