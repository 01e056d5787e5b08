"""Precision, recall and F1 of whole triples, counted at every threshold at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from ...core.triples import Extracted, Passage, stands_in
from ...core.triples.lexicon import Lexicon
from .metrics import GROUPS, HELD_OUT, IN_TEXT, NOT_IN_TEXT, SEEN

#: Those among which validation chooses.
THRESHOLDS = tuple(percent / 100 for percent in (1, 2, 3, 5, 7, *range(10, 100, 5)))
_ALL = ""
_GROUPS = (_ALL, *GROUPS)


class TripleMetrics(Metric):
    """A triple is right if its head, relation and tail all are. Case, blanks and underscores count only in code."""

    full_state_update = False
    #: (groups, thresholds): the triples that reach each threshold, and the right ones among them.
    predicted: Tensor
    right: Tensor
    #: (groups,)
    true: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.threshold = 0.5
        for name in ("predicted", "right"):
            self.add_state(name, torch.zeros(len(_GROUPS), len(THRESHOLDS), dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("true", torch.zeros(len(_GROUPS), dtype=torch.long), dist_reduce_fx="sum")

    def update(self, passages: Sequence[Passage], found: Sequence[Sequence[Extracted]], lexicon: Lexicon) -> None:
        key = lexicon.key
        predicted, right = np.zeros((2, len(_GROUPS), len(THRESHOLDS)), dtype=np.int64)
        true = np.zeros(len(_GROUPS), dtype=np.int64)
        relation_ids = {name: number for number, name in enumerate(lexicon.relations)}
        for (text, triples), guesses in zip(passages, found, strict=True):
            truth = {(key(one.head), one.relation, key(one.tail)): one for one in triples}
            for one in truth.values():
                true[_groups(one.head, one.tail, text, lexicon)] += 1
            for guess in guesses:
                groups = _groups(guess.head, guess.tail, text, lexicon)
                reaches = guess.probability >= np.array(THRESHOLDS)
                predicted[groups] += reaches
                right[groups] += reaches * ((key(guess.head), relation_ids[guess.relation], key(guess.tail)) in truth)
        self.predicted += self.predicted.new_tensor(predicted)
        self.right += self.right.new_tensor(right)
        self.true += self.true.new_tensor(true)

    def _f1(self) -> Tensor:
        return 2 * self.right / (self.predicted + self.true[:, None]).clamp_min(1)

    def choose_threshold(self) -> None:
        """Takes the threshold with the best F1 on held-out heads, which are what new text has, or else on all."""
        with self.sync_context():
            held_out = _GROUPS.index(HELD_OUT)
            scores = self._f1()[held_out if self.right[held_out].any() else 0]
        if scores.any():
            self.threshold = THRESHOLDS[int(scores.argmax())]

    def compute(self) -> dict[str, Tensor]:
        at = THRESHOLDS.index(self.threshold)
        values = {"threshold": torch.tensor(self.threshold, device=self.device)}
        for row, group in enumerate(_GROUPS):
            if self.true[row] or group == _ALL:
                values[f"{group}triple_precision"] = self.right[row, at] / self.predicted[row, at].clamp_min(1)
                values[f"{group}triple_recall"] = self.right[row, at] / self.true[row].clamp_min(1)
                values[f"{group}triple_f1"] = self._f1()[row, at]
                values[f"{group}triples"] = self.true[row].float()
        return values


def _groups(head: str, tail: str, text: str, lexicon: Lexicon) -> list[int]:
    groups = [_ALL, IN_TEXT if stands_in(tail, text) else NOT_IN_TEXT]
    if not lexicon.is_code:
        groups.append(SEEN if lexicon.has_head(head) else HELD_OUT)
    return list(map(_GROUPS.index, groups))
