"""GraphMERT's metrics and baselines. They are sums, so neither batch size nor the number of ranks changes them."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics import Metric

from ...core.triples.lexicon import Lexicon

# A metric's name begins with its predictor: the model, or one of two baselines.
MODEL = ""
FREQUENT = "frequent/"
COPY = "copy/"
_PREDICTORS = (MODEL, FREQUENT, COPY)
#: The predictors of single tokens and relations. The copy baseline predicts only tails.
_CLASSIFIERS = (MODEL, FREQUENT)
# Before that may stand the group of triples that it is of.
HELD_OUT = "held_out_heads/"
SEEN = "seen_heads/"
IN_TEXT = "tail_in_text/"
NOT_IN_TEXT = "tail_not_in_text/"
GROUPS = (HELD_OUT, SEEN, IN_TEXT, NOT_IN_TEXT)
_RANKINGS = [predictor + name for name in ("tail_hits@1", "tail_hits@10", "tail_mrr") for predictor in _PREDICTORS]
_MEANS = (
    *("mlm_loss", "boundary_loss", "relation_loss", "tail_loss", "mention_loss", "pair_loss"),
    *(predictor + name for name in ("token_accuracy", "relation_accuracy") for predictor in _CLASSIFIERS),
    *(group + name for group in ("", *GROUPS) for name in _RANKINGS),
)
#: Each metric's sum and count, by name.
Sums = dict[str, tuple[Tensor, Tensor]]


def sum_and_count(values: Tensor, count: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the sum of values (n,), and the count that it is to be divided by: n, unless one is given."""
    if count is None:
        count = values.new_full((), len(values), dtype=torch.long)
    return values.sum(), count


def ranking_sums(predictor: str, ranks: Tensor) -> Sums:
    """Returns the sums of hits@1, hits@10 and the reciprocal rank.

    ``ranks`` (tails,) count from 1, and are 0 for a tail that is not among the first ten.
    """
    is_found = ranks > 0
    return {
        f"{predictor}tail_hits@1": sum_and_count(ranks == 1),
        f"{predictor}tail_hits@10": sum_and_count(is_found),
        f"{predictor}tail_mrr": sum_and_count(is_found / ranks.clamp_min(1)),
    }


def tail_groups(batch: Mapping[str, Tensor], lexicon: Lexicon | None) -> dict[str, Tensor]:
    """Says which hidden tails (tails,) belong to each group that the data can tell apart. All belong to ""."""
    groups = {"": torch.ones_like(batch["tail_rows"], dtype=torch.bool)}
    if "tails_in_text" in batch:
        in_text = batch["tails_in_text"]
        groups |= {IN_TEXT: in_text, NOT_IN_TEXT: ~in_text}
        if lexicon and not lexicon.is_code:
            is_seen = in_text.new_tensor([head in lexicon.heads for head in batch["tail_heads"].tolist()])
            groups |= {SEEN: is_seen, HELD_OUT: ~is_seen}
    return groups


class GraphMetrics(Metric):
    """Computes the means over a split, the total loss with its parts' ``weights``, and the relations' macro-F1."""

    full_state_update = False
    #: (metrics, 2): each metric's sum in millionths, and its count.
    sums: Tensor
    #: NaN once any sum was not finite, and 0 until then. An integer could not hold that.
    not_finite: Tensor
    #: (classifiers, 3, relations): how often each relation was predicted correctly, was predicted, and was the target.
    relation_counts: Tensor

    def __init__(self, relations: int, weights: Mapping[str, float]) -> None:
        super().__init__()
        self.weights = weights
        # Integers, because fp32 stops counting at 2**24 and MPS has no fp64.
        self.add_state("sums", torch.zeros(len(_MEANS), 2, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("not_finite", torch.zeros(()), dist_reduce_fx="sum")
        relation_counts = torch.zeros(len(_CLASSIFIERS), 3, relations, dtype=torch.long)
        self.add_state("relation_counts", relation_counts, dist_reduce_fx="sum")

    def update(
        self, sums: Sums, relations: Tensor | None = None, predictions: Mapping[str, Tensor] | None = None
    ) -> None:
        """Adds a batch. ``predictions`` has each predictor's ids (n,) for the masked ``relations`` (n,)."""
        for name, (total, count) in sums.items():
            self.not_finite += total - total  # x - x is NaN for an infinite or NaN x
            millionths = (total.nan_to_num(0, 0, 0) * 1e6).round().long()
            self.sums[_MEANS.index(name)] += torch.stack([millionths, count])
        for predictor, predicted in (predictions or {}).items():
            assert relations is not None
            correct = relations[predicted == relations]
            counts = [ids.bincount(minlength=self.relation_counts.size(2)) for ids in (correct, predicted, relations)]
            self.relation_counts[_CLASSIFIERS.index(predictor)] += torch.stack(counts)

    def compute(self) -> dict[str, Tensor]:
        means = {name: total / 1e6 / count for name, (total, count) in zip(_MEANS, self.sums, strict=True) if count}
        loss = self.not_finite + sum(weight * means.get(name, 0) for name, weight in self.weights.items())
        for predictor, (correct, predicted, actual) in zip(_CLASSIFIERS, self.relation_counts, strict=True):
            if actual.any():
                f1_by_relation = 2 * correct / (predicted + actual)
                means[f"{predictor}relation_f1"] = f1_by_relation[actual > 0].mean()
        for group in GROUPS:
            if count := self.sums[_MEANS.index(f"{group}tail_mrr"), 1]:
                means[f"{group}hidden_tails"] = count.float()
        return {"loss": loss, **means}


def graph_table(results: Mapping[str, float]) -> str:
    """Returns the results of validate or test as a table, with a row for each metric and the baselines beside it."""
    split = next(iter(results)).partition("/")[0]
    values = {name.partition("/")[2]: value for name, value in results.items()}
    sections = [_section(split, values)]
    for group in GROUPS:
        of_group = {name.removeprefix(group): value for name, value in values.items() if name.startswith(group)}
        if of_group:
            sections.append(_section(group.strip("/").replace("_", " "), of_group))
    return "\n\n".join(sections)


def _section(title: str, values: Mapping[str, float]) -> str:
    lines = [f"{title:<18}{'model':>9}{'frequent':>10}{'copy':>10}"]
    for name in values:
        if "/" not in name:
            digits = 0 if name in ("triples", "hidden_tails") else 4
            cells = [f"{values[one + name]:>9.{digits}f}" for one in _PREDICTORS if one + name in values]
            lines.append(f"{name:<18}{' '.join(cells)}")
    return "\n".join(lines)
