"""Ranks masked tails by two trivial rules, which know the training split's counts and see what the model sees."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.chain_graph import RANKED
from ...core.tokenizer import Tokenizer
from .masks import Arrays, Hidden
from .store import Graph, GraphStore

_MAX_TAILS_PER_RELATION = 10_000
_MAX_PHRASE_WORDS = 4


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def _phrase(tokens: Sequence[int], tokenizer: Tokenizer) -> str:
    """Decodes a tail without its punctuation, which tokenizers space in different ways."""
    text = tokenizer.decode(tokens)
    return " ".join(_words(text)) or text.strip()


def count_training_split(store: GraphStore, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns counts.json: the most frequent ``token`` and ``relation``, and each relation's ``tails`` with counts."""
    token_counts = np.zeros(tokenizer.vocab_size, dtype=np.int64)
    tails_by_relation: list[Counter[tuple[int, ...]]] = [Counter() for _ in store.meta["relations"]]
    # A folder that is all held out has no other counts than its own.
    for index in store.numbers("train") if "train" in store.meta["graphs"] else range(len(store.arrays["graphs"])):
        graph = store[index]
        np.add.at(token_counts, graph.roots, 1)
        columns = [graph.tails[name].tolist() for name in ("relation", "length", "tokens")]
        for relation, length, ids in zip(*columns, strict=True):
            tails_by_relation[relation][tuple(ids[:length])] += 1
    token_counts[tokenizer.special] = 0
    return {
        "token": int(token_counts.argmax()),
        "relation": int(np.argmax([tails.total() for tails in tails_by_relation])),
        "tails": [_phrase_counts(tails, tokenizer) for tails in tails_by_relation],
    }


def _phrase_counts(tails: Counter[tuple[int, ...]], tokenizer: Tokenizer) -> dict[str, int]:
    """Decodes the most frequent tails, and adds up those that spell the same phrase. The most frequent comes first."""
    phrases: Counter[str] = Counter()
    for ids, count in tails.most_common(_MAX_TAILS_PER_RELATION):
        phrases[_phrase(ids, tokenizer)] += count
    return dict(phrases.most_common())


class Baselines:
    """Guesses masked tails by two rules, given the result of :func:`count_training_split`.

    ``frequent`` guesses the relation's most frequent tails. ``copy`` guesses words and known tails from the visible
    text: first those that are most often this relation's tail, and then those nearest to the head.
    """

    def __init__(self, counts: dict[str, Any], tokenizer: Tokenizer) -> None:
        self.counts = counts
        self.tokenizer = tokenizer
        self._frequent_tails = [list(tails)[:RANKED] for tails in counts["tails"]]

    def ranks(self, graph: Graph, hidden: Hidden) -> Arrays:
        """Returns the true tail's rank under each rule, (masked tails,): from 1 to 10, or 0 if it was not guessed."""
        # Special tokens become punctuation, or else <mask> would be copied as the word "mask".
        semicolon = self.tokenizer.encode(" ;")[0]
        visible = np.where(np.isin(hidden.roots, self.tokenizer.special), semicolon, hidden.roots)
        frequent_ranks, copy_ranks = [], []
        for triple in graph.tails[hidden.tails]:
            truth = _phrase(triple["tokens"][: triple["length"]].tolist(), self.tokenizer)
            before_head = _words(self.tokenizer.decode(visible[: triple["head_start"]].tolist()))
            after_head = _words(self.tokenizer.decode(visible[triple["head_end"] :].tolist()))
            copied = _copied_guesses(before_head, after_head, self.counts["tails"][triple["relation"]])
            frequent_ranks.append(_rank(truth, self._frequent_tails[triple["relation"]]))
            copy_ranks.append(_rank(truth, copied))
        return {
            "frequent_ranks": np.array(frequent_ranks, dtype=np.int64),
            "copy_ranks": np.array(copy_ranks, dtype=np.int64),
        }


def _rank(truth: str, guesses: list[str]) -> int:
    return guesses.index(truth) + 1 if truth in guesses else 0


def _copied_guesses(before_head: list[str], after_head: list[str], tail_counts: dict[str, int]) -> list[str]:
    # The empty word stands for the head, so that no phrase reaches across it.
    words = [*before_head, "", *after_head]
    candidates = []
    for start in range(len(words)):
        # The quarter breaks a tie in favour of the word after the head.
        distance = abs(start - len(before_head) - 0.25)
        for length in range(1, _MAX_PHRASE_WORDS + 1):
            phrase = " ".join(words[start : start + length])
            if phrase in tail_counts or (phrase and length == 1):
                candidates.append((-tail_counts.get(phrase, 0), distance, phrase))
    return list(dict.fromkeys(phrase for _, _, phrase in sorted(candidates)))[:RANKED]
