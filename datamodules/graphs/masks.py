"""What is hidden of a graph, and the batch of live slots that several such graphs make."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.chain_graph import LEAVES, ROOTS, SPAN
from ...core.tokenizer import IGNORE, Tokenizer
from .store import Graph, marker_ids

Arrays = dict[str, np.ndarray]
_SPAN_CHANCES = 0.8 ** np.arange(SPAN) / (0.8 ** np.arange(SPAN)).sum()
#: Keys whose values are rows of ``tokens``, or -1.
_ROWS = ("heads", "mlm_rows", "borders", "relation_rows", "tail_rows")


@dataclass
class Hidden:
    """``spans`` (n, 2) of roots, which show ``roots`` instead; and for each triple, whether a part of it is hidden."""

    roots: np.ndarray
    spans: np.ndarray
    relations: np.ndarray
    tails: np.ndarray


class Masker:
    """Hides these shares of the ordinary roots, of the relations and of the tails. No triple loses both."""

    def __init__(self, tokenizer: Tokenizer, tokens: float = 0.0, relations: float = 0.0, tails: float = 0.0) -> None:
        self.token_rate, self.relation_rate, self.tail_rate = tokens, relations, tails
        self.mask = marker_ids(tokenizer)[2]
        self._is_ordinary = ~np.isin(np.arange(tokenizer.vocab_size), tokenizer.special)
        # A word has one id after a blank and another after a bracket.
        bare = {index: token.lstrip("Ġ▁") or token for token, index in tokenizer.vocabulary.items()}
        self._words = np.arange(tokenizer.vocab_size)
        self._words[list(bare)] = [tokenizer.vocabulary.get(token, index) for index, token in bare.items()]
        self._ordinary = np.flatnonzero(self._is_ordinary)

    def choose(self, graph: Graph, random: np.random.Generator) -> Hidden:
        lots = random.random(len(graph.tails))
        free, shown, spans = self._is_ordinary[graph.roots], graph.roots.copy(), []
        left = int(self.token_rate * free.sum() + random.random())
        lengths = 1 + random.choice(SPAN, len(free), p=_SPAN_CHANCES)
        for start, length in zip(random.permutation(len(free)).tolist(), lengths.tolist(), strict=True):
            if not left:
                break
            end = start + min(length, left)
            if end <= len(free) and free[start:end].all():
                # Its neighbours stay visible: the boundary loss reads them.
                free[max(start - 1, 0) : end + 1], left, lot = False, left - (end - start), random.random()
                if lot < 0.9:
                    shown[start:end] = self.mask if lot < 0.8 else random.choice(self._ordinary, end - start)
                spans.append((start, end))
        hidden_spans = np.array(spans, dtype=np.int64).reshape(-1, 2)
        return Hidden(shown, hidden_spans, lots >= 1 - self.relation_rate, lots < self.tail_rate)

    def lay_out(self, graph: Graph, hidden: Hidden, relations: int) -> Arrays:
        """One graph's live slots, roots first. A hidden tail is one masked leaf, whatever its length."""
        tails, count = graph.tails, len(graph.roots)
        roots, lengths = tails["root"].astype(np.int64), np.where(hidden.tails, 1, tails["length"]).astype(np.int64)
        firsts = np.cumsum(lengths) - lengths
        owners = np.repeat(np.arange(len(tails)), lengths)
        leaves = np.arange(len(owners))
        places = leaves - firsts[np.searchsorted(roots, roots)][owners]

        starts, ends = hidden.spans.T
        spans = np.repeat(np.arange(len(starts)), ends - starts)
        span_places = np.arange(len(spans)) - np.searchsorted(spans, spans)
        masked = starts[spans] + span_places
        tokens = tails["tokens"][owners, leaves - firsts[owners]].astype(np.int64)
        # A leaf that repeats a masked root would give it away.
        tokens[hidden.tails[owners] | np.isin(self._words[tokens], self._words[graph.roots[masked]])] = self.mask
        heads = tails["head_start"][owners, None] + np.arange((tails["head_end"] - tails["head_start"]).max(initial=1))
        whole_tails = np.where(np.arange(LEAVES) < tails["length"][:, None], tails["tokens"].astype(np.int64), IGNORE)
        return {
            "tokens": np.concatenate([hidden.roots, tokens]),
            "slots": np.concatenate([np.arange(count), ROOTS + LEAVES * roots[owners] + places]),
            "tails": np.concatenate([np.full(count, -1), owners]),
            "relations": np.where(hidden.relations, relations, tails["relation"]).astype(np.int64)[owners],
            "heads": np.where(heads < tails["head_end"][owners, None], heads, -1),
            "mlm_rows": masked,
            "mlm_targets": graph.roots[masked],
            "borders": np.stack([starts - 1, ends], axis=1).clip(0, count - 1)[spans],
            "span_places": span_places,
            "relation_rows": count + firsts[hidden.relations],
            "relation_targets": tails["relation"][hidden.relations].astype(np.int64),
            "tail_rows": count + firsts[hidden.tails],
            "tail_targets": whole_tails[hidden.tails],
        }


def shuffled(graph: Graph, random: np.random.Generator) -> Graph:
    """The tails by root, and on one root in a random order, which therefore tells nothing about them."""
    return Graph(graph.roots, graph.tails[np.lexsort((random.random(len(graph.tails)), graph.tails["root"]))])


def join(graphs: Sequence[Arrays]) -> Arrays:
    """Laid-out graphs as one batch, whose rows are the roots of all and then the leaves of all."""
    sizes = np.array([len(graph["tokens"]) for graph in graphs])
    cells = np.flatnonzero(np.arange(sizes.max()) < sizes[:, None])
    order = np.argsort(np.concatenate([graph["slots"] for graph in graphs]) >= ROOTS, kind="stable")
    grid = np.full((len(graphs), sizes.max()), -1)
    grid.flat[cells[order]] = np.arange(len(order))
    widest, batch = max(graph["heads"].shape[1] for graph in graphs), {"grid": grid, "cells": cells[order]}
    for name in graphs[0]:
        parts = [graph[name] for graph in graphs]
        if name == "heads":
            parts = [np.pad(part, ((0, 0), (0, widest - part.shape[1])), constant_values=-1) for part in parts]
        if name in _ROWS:
            parts = [np.where(part < 0, -1, rows[part]) for part, rows in zip(parts, grid, strict=True)]
        batch[name] = np.concatenate(parts)
    return batch | {name: batch[name][order] for name in ("tokens", "slots", "tails")}
