"""GraphMERT's metrics and their baselines, as sums that neither batch size nor the number of ranks changes."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics import Metric

_RANKINGS = ("", "frequent/", "copy/")
_MEANS = (
    *("mlm_loss", "boundary_loss", "relation_loss", "tail_loss"),
    *(f"{rule}{name}" for name in ("token_accuracy", "relation_accuracy") for rule in _RANKINGS[:2]),
    *(f"{rule}tail_{name}" for name in ("hits@1", "hits@10", "mrr") for rule in _RANKINGS),
)
Sums = Mapping[str, tuple[Tensor, Tensor]]


def summed(values: Tensor, count: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return values.sum(), values.new_full((), len(values), dtype=torch.long) if count is None else count


def ranking_sums(rule: str, ranks: Tensor) -> Sums:
    """``ranks`` count from 1, and are 0 for a tail that is not among the first ten."""
    found = ranks > 0
    values = {"hits@1": ranks == 1, "hits@10": found, "mrr": found / ranks.clamp_min(1)}
    return {f"{rule}tail_{name}": summed(value) for name, value in values.items()}


class GraphMetrics(Metric):
    """Means over the whole split, the loss from its parts with their ``weights``, and the relations' macro-F1."""

    full_state_update = False
    sums: Tensor
    not_finite: Tensor
    confusion: Tensor

    def __init__(self, relations: int, weights: Mapping[str, float]) -> None:
        super().__init__()
        self.weights = weights
        # In millionths, for the reasons that TokenMetrics gives.
        self.add_state("sums", torch.zeros(len(_MEANS), 2, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("not_finite", torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("confusion", torch.zeros(2, 3, relations, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, sums: Sums, relations: Tensor | None = None, guesses: Mapping[str, Tensor] | None = None) -> None:
        """``guesses`` at the hidden ``relations`` are the model's, under "", and a baseline's, under its prefix."""
        for name, (total, count) in sums.items():
            self.not_finite += total - total
            self.sums[_MEANS.index(name)] += torch.stack([(total.nan_to_num(0, 0, 0) * 1e6).round().long(), count])
        for rule, guessed in (guesses or {}).items():
            assert relations is not None
            for row, counted in enumerate((relations[guessed == relations], guessed, relations)):
                self.confusion[_RANKINGS.index(rule), row] += counted.bincount(minlength=self.confusion.size(2))

    def compute(self) -> dict[str, Tensor]:
        means = {name: total / 1e6 / count for name, (total, count) in zip(_MEANS, self.sums, strict=True) if count}
        loss = self.not_finite + sum(weight * means.get(name, 0) for name, weight in self.weights.items())
        for rule, (right, guessed, actual) in zip(_RANKINGS, self.confusion, strict=False):
            if actual.any():
                means[f"{rule}relation_f1"] = (2 * right / (guessed + actual))[actual > 0].mean()
        return {"loss": loss, **means}


def graph_table(results: Mapping[str, float]) -> str:
    """A row for each metric, with the baselines beside it."""
    values = {name.partition("/")[2]: value for name, value in results.items()}
    lines = [f"{next(iter(results)).partition('/')[0]:<18}{'model':>9}{'frequent':>10}{'copy':>10}"]
    for name in (name for name in values if "/" not in name):
        cells = [f"{values[rule + name]:>9.4f}" for rule in _RANKINGS if rule + name in values]
        lines.append(f"{name:<18}{' '.join(cells)}")
    return "\n".join(lines)
