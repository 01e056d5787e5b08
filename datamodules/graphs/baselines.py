"""How two trivial rules rank a hidden tail. Both know the training split's counts, and see what the model sees."""

import re
from collections import Counter
from typing import Any

import numpy as np

from ...core.chain_graph import RANKED
from ...core.tokenizer import Tokenizer
from .masks import Arrays, Hidden
from .store import Graph, GraphStore

_COUNTED_TAILS = 10_000
_LONGEST_PHRASE = 4


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def _phrase(tokens: Any, tokenizer: Tokenizer) -> str:
    """A tail without its punctuation, which tokenizers space in different ways."""
    text = tokenizer.decode(tokens)
    return " ".join(_words(text)) or text.strip()


def count_training_split(store: GraphStore, tokenizer: Tokenizer) -> dict[str, Any]:
    """The most frequent token and relation, and each relation's most frequent tails with their counts."""
    tokens = np.zeros(tokenizer.vocab_size, dtype=np.int64)
    tails: list[Counter[tuple[int, ...]]] = [Counter() for _ in store.meta["relations"]]
    for number in store.numbers("train"):
        graph = store[number]
        np.add.at(tokens, graph.roots, 1)
        for relation, length, ids in zip(
            *(graph.tails[n].tolist() for n in ("relation", "length", "tokens")), strict=True
        ):
            tails[relation][tuple(ids[:length])] += 1
    tokens[tokenizer.special] = 0
    phrases: list[Counter[str]] = [Counter() for _ in tails]
    for own, counts in zip(phrases, tails, strict=True):
        for ids, count in counts.most_common(_COUNTED_TAILS):
            own[_phrase(ids, tokenizer)] += count
    relation = int(np.argmax([counts.total() for counts in tails]))
    return {"token": int(tokens.argmax()), "relation": relation, "tails": [dict(p.most_common()) for p in phrases]}


class Baselines:
    """frequent ranks the relation's most frequent tails. copy ranks the words and known tails that the text shows:
    the more frequent as this relation's tail first, and then the nearer to the head."""

    def __init__(self, counts: dict[str, Any], tokenizer: Tokenizer) -> None:
        self.counts, self.tokenizer = counts, tokenizer
        self._frequent = [list(tails)[:RANKED] for tails in counts["tails"]]

    def ranks(self, graph: Graph, hidden: Hidden) -> Arrays:
        """From 1 to 10, or 0 for further down."""
        shown = np.where(np.isin(hidden.roots, self.tokenizer.special), self.tokenizer.encode(" ;")[0], hidden.roots)
        ranks: dict[str, list[int]] = {"frequent_ranks": [], "copy_ranks": []}
        for tail in graph.tails[hidden.tails]:
            truth, known = _phrase(tail["tokens"][: tail["length"]].tolist(), self.tokenizer), tail["relation"]
            around = shown[: tail["head_start"]], shown[tail["head_end"] :]
            before, after = (_words(self.tokenizer.decode(part.tolist())) for part in around)
            copied = self._copied(before, after, self.counts["tails"][known])
            for own, guesses in zip(ranks.values(), (self._frequent[known], copied), strict=True):
                own.append(guesses.index(truth) + 1 if truth in guesses else 0)
        return {name: np.array(own, dtype=np.int64) for name, own in ranks.items()}

    @staticmethod
    def _copied(before: list[str], after: list[str], counts: dict[str, int]) -> list[str]:
        words, candidates = [*before, "", *after], []
        for start in range(len(words)):
            for length in range(1, _LONGEST_PHRASE + 1):
                phrase = " ".join(words[start : start + length])
                if phrase in counts or (phrase and length == 1):
                    candidates.append((-counts.get(phrase, 0), abs(start - len(before) - 0.25), phrase))
        return list(dict.fromkeys(phrase for *_, phrase in sorted(candidates)))[:RANKED]
