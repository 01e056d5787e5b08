"""Masks tokens and triples, and collates graphs into a batch.

A batch holds only the slots that are in use, one row each. docs/graph-data.md lists its keys and their shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.chain_graph import LEAVES, ROOTS, SPAN
from ...core.tokenizer import IGNORE, Tokenizer
from ...core.triples.encoding import marker_ids
from .store import Graph

Arrays = dict[str, np.ndarray]
#: As in SpanBERT, a span's length follows a truncated geometric distribution.
_SPAN_LENGTH_PROBABILITIES = 0.8 ** np.arange(SPAN) / (0.8 ** np.arange(SPAN)).sum()
#: The keys whose values are row numbers, or -1 for padding.
_ROW_NUMBER_KEYS = ("heads", "mlm_rows", "borders", "relation_rows", "tail_rows")


@dataclass
class Hidden:
    """The masking of one graph."""

    #: The text's tokens as the model sees them, (roots,).
    roots: np.ndarray
    #: The start and the end of each masked span of roots, (spans, 2).
    spans: np.ndarray
    #: Whether each triple's relation is masked, (triples,).
    relations: np.ndarray
    #: Whether each triple's tail is masked, (triples,).
    tails: np.ndarray


class Masker:
    """Masks the given shares of a graph's text ``tokens``, ``relations`` and ``tails``. No triple loses both."""

    def __init__(self, tokenizer: Tokenizer, tokens: float = 0.0, relations: float = 0.0, tails: float = 0.0) -> None:
        self.token_rate = tokens
        self.relation_rate = relations
        self.tail_rate = tails
        self.mask = marker_ids(tokenizer).mask
        self._is_ordinary = ~np.isin(np.arange(tokenizer.vocab_size), tokenizer.special)
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)
        self._word_ids = _ids_without_leading_space(tokenizer)

    def choose(self, graph: Graph, random: np.random.Generator) -> Hidden:
        """Draws what to mask. Stored runs depend on the order of these draws."""
        # One draw serves both: a low one masks the triple's tail, and a high one its relation.
        triple_draws = random.random(len(graph.tails))
        roots, spans = self._mask_spans(graph.roots, random)
        return Hidden(
            roots, spans, relations=triple_draws >= 1 - self.relation_rate, tails=triple_draws < self.tail_rate
        )

    def _mask_spans(self, roots: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns the corrupted roots (roots,), and the spans (spans, 2) that the model must predict."""
        corrupted = roots.copy()
        can_mask = self._is_ordinary[roots]
        budget = int(self.token_rate * can_mask.sum() + random.random())
        lengths = 1 + random.choice(SPAN, len(roots), p=_SPAN_LENGTH_PROBABILITIES)
        starts = random.permutation(len(roots))
        spans = []
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            if not budget:
                break
            end = start + min(length, budget)
            if end > len(roots) or not can_mask[start:end].all():
                continue
            spans.append((start, end))
            budget -= end - start
            # The span's neighbours stay visible, because the span boundary loss reads them.
            can_mask[max(start - 1, 0) : end + 1] = False
            # As in BERT, 80% of the spans get the mask token, 10% get random tokens, and 10% stay as they are.
            draw = random.random()
            if draw < 0.8:
                corrupted[start:end] = self.mask
            elif draw < 0.9:
                corrupted[start:end] = random.choice(self._ordinary_ids, end - start)
        return corrupted, np.array(spans, dtype=np.int64).reshape(-1, 2)

    def lay_out(self, graph: Graph, hidden: Hidden, relations: int) -> Arrays:
        """Returns the inputs and targets of one masked graph, with a row for each root and then for each leaf.

        A masked tail is a single leaf, whatever its length. A masked relation has the id ``relations``, their count.
        """
        triples = graph.tails
        root_count = len(graph.roots)

        # For each triple:
        triple_roots = triples["root"].astype(np.int64)
        leaf_counts = np.where(hidden.tails, 1, triples["length"]).astype(np.int64)
        first_leaves = np.cumsum(leaf_counts) - leaf_counts
        first_leaves_of_root = first_leaves[np.searchsorted(triple_roots, triple_roots)]
        shown_relations = np.where(hidden.relations, relations, triples["relation"]).astype(np.int64)
        is_tail_token = np.arange(LEAVES) < triples["length"][:, None]
        padded_tails = np.where(is_tail_token, triples["tokens"].astype(np.int64), IGNORE)

        # For each masked root:
        span_starts, span_ends = hidden.spans.T
        span_of_masked = np.repeat(np.arange(len(span_starts)), span_ends - span_starts)
        position_in_span = np.arange(len(span_of_masked)) - np.searchsorted(span_of_masked, span_of_masked)
        masked_rows = span_starts[span_of_masked] + position_in_span
        span_borders = np.stack([span_starts - 1, span_ends], axis=1).clip(0, root_count - 1)[span_of_masked]

        # For each leaf:
        triple_of_leaf = np.repeat(np.arange(len(triples)), leaf_counts)
        leaves = np.arange(len(triple_of_leaf))
        leaf_slots = ROOTS + LEAVES * triple_roots[triple_of_leaf] + leaves - first_leaves_of_root[triple_of_leaf]
        leaf_tokens = triples["tokens"][triple_of_leaf, leaves - first_leaves[triple_of_leaf]].astype(np.int64)
        # A leaf that repeats a masked root would give it away.
        repeats_masked_root = np.isin(self._word_ids[leaf_tokens], self._word_ids[graph.roots[masked_rows]])
        leaf_tokens[hidden.tails[triple_of_leaf] | repeats_masked_root] = self.mask
        longest_head = (triples["head_end"] - triples["head_start"]).max(initial=1)
        head_rows = triples["head_start"][triple_of_leaf, None] + np.arange(longest_head)

        return {
            "tokens": np.concatenate([hidden.roots, leaf_tokens]),
            "slots": np.concatenate([np.arange(root_count), leaf_slots]),
            "tails": np.concatenate([np.full(root_count, -1), triple_of_leaf]),
            "relations": shown_relations[triple_of_leaf],
            "heads": np.where(head_rows < triples["head_end"][triple_of_leaf, None], head_rows, -1),
            "mlm_rows": masked_rows,
            "mlm_targets": graph.roots[masked_rows],
            "borders": span_borders,
            "span_places": position_in_span,
            "relation_rows": root_count + first_leaves[hidden.relations],
            "relation_targets": triples["relation"][hidden.relations].astype(np.int64),
            "tail_rows": root_count + first_leaves[hidden.tails],
            "tail_targets": padded_tails[hidden.tails],
        }


def _ids_without_leading_space(tokenizer: Tokenizer) -> np.ndarray:
    """Maps each id to that of the same token with no space before it, (vocab_size,): "Ġking" to "king"."""
    word_ids = np.arange(tokenizer.vocab_size)
    for token, index in tokenizer.vocabulary.items():
        word_ids[index] = tokenizer.vocabulary.get(token.lstrip("Ġ▁") or token, index)
    return word_ids


def shuffled(graph: Graph, random: np.random.Generator) -> Graph:
    """Sorts the triples by root, and shuffles those of one root, so that their order gives nothing away."""
    order = np.lexsort((random.random(len(graph.tails)), graph.tails["root"]))
    return Graph(graph.roots, graph.tails[order], order)


def join(graphs: Sequence[Arrays]) -> Arrays:
    """Collates the results of :meth:`Masker.lay_out` into a batch, whose rows are all roots and then all leaves."""
    sizes = np.array([len(graph["tokens"]) for graph in graphs])
    is_leaf = np.concatenate([graph["slots"] for graph in graphs]) >= ROOTS
    roots_first = np.argsort(is_leaf, kind="stable")
    # ``grid`` (graphs, longest) gives the batch's row for each row of each graph, and ``cells`` (rows,) inverts it.
    cells = np.flatnonzero(np.arange(sizes.max()) < sizes[:, None])[roots_first]
    grid = np.full((len(graphs), sizes.max()), -1)
    grid.flat[cells] = np.arange(len(cells))

    batch = {"grid": grid, "cells": cells}
    longest_head = max(graph["heads"].shape[1] for graph in graphs)
    for name in graphs[0]:
        parts = [graph[name] for graph in graphs]
        if name == "heads":
            parts = [np.pad(part, ((0, 0), (0, longest_head - part.shape[1])), constant_values=-1) for part in parts]
        if name in _ROW_NUMBER_KEYS:
            parts = [np.where(part < 0, -1, batch_rows[part]) for part, batch_rows in zip(parts, grid, strict=True)]
        batch[name] = np.concatenate(parts)
    for name in ("tokens", "slots", "tails"):
        batch[name] = batch[name][roots_first]
    return batch
