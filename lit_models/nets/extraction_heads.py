"""GraphMERT's heads for extraction, which find a text's mentions and the relations between them.

Each mention gets a *query*: a leaf whose relation and tail are both masked, and whose head is the mention. A query
attends to the text and nothing attends to it, so it changes neither the text's states nor another query's.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.chain_graph import LEAVES, ROOTS
from .graphmert import take_rows

#: Lengths and distances, in roots, share an embedding between two of these.
_BUCKETS = (1, 2, 3, 4, 5, 7, 10, 15, 24, 40)
_SPAN_WIDTH = 64


def _bucket(values: Tensor) -> Tensor:
    return torch.bucketize(values, values.new_tensor(_BUCKETS), right=True)


def query_batch(tokens: Tensor, mentions: Tensor, mask_token: int, masked_relation: int) -> dict[str, Tensor]:
    """Returns the encoder's input for texts (texts, n) with a query on each mention (texts, m, 2).

    A mention is its first and last root, and -1 pads both tensors. The ``grid`` is (texts, n + m).
    """
    is_root, is_query = tokens >= 0, mentions[..., 0] >= 0
    cell_numbers = torch.arange(is_root.numel() + is_query.numel(), device=tokens.device).view(len(tokens), -1)
    root_cells, query_cells = cell_numbers.split([tokens.size(1), mentions.size(1)], dim=1)
    cells = torch.cat([root_cells[is_root], query_cells[is_query]])
    grid = torch.full_like(cell_numbers, -1)
    grid.view(-1)[cells] = torch.arange(len(cells), device=tokens.device)

    first, last = mentions[is_query].unbind(1)
    offsets = torch.arange(int((last - first).max()) + 1 if len(first) else 1, device=tokens.device)
    head_rows = (grid[is_query.nonzero()[:, 0], 0] + first)[:, None] + offsets
    positions = is_root.nonzero()[:, 1]
    return {
        "tokens": torch.cat([tokens[is_root], torch.full_like(first, mask_token)]),
        "slots": torch.cat([positions, ROOTS + LEAVES * first]),
        "tails": torch.cat([torch.full_like(positions, -1), torch.arange(len(first), device=tokens.device)]),
        "relations": torch.full_like(first, masked_relation),
        "heads": head_rows.masked_fill(offsets > (last - first)[:, None], -1),
        "grid": grid,
        "cells": cells,
        "is_key": torch.cat([is_root, torch.zeros_like(is_query)], dim=1),
    }


class MentionHead(nn.Module):
    """Scores every run of roots as the head or the tail of some triple. A mention may be of any length."""

    def __init__(self, width: int) -> None:
        super().__init__()
        #: Whether a root starts a mention, ends one, or lies inside one.
        self.tags = nn.Linear(width, 3)
        self.ends = nn.Linear(width, 2 * _SPAN_WIDTH)
        self.lengths = nn.Linear(len(_BUCKETS) + 1, 1)

    def forward(self, text: Tensor) -> Tensor:
        """Maps states (texts, n, width) to logits (texts, first root, last root)."""
        starts, ends, inside = self.tags(text).float().unbind(-1)
        first, last = self.ends(text).chunk(2, dim=-1)
        positions = torch.arange(text.size(1), device=text.device)
        lengths = F.one_hot(_bucket(positions - positions[:, None]), len(_BUCKETS) + 1).to(text.dtype)
        # One root that lies outside any mention sinks every run that covers it.
        penalties = F.logsigmoid(inside)
        up_to = penalties @ (positions[:, None] <= positions).float()
        return (
            (starts - up_to + penalties)[:, :, None]
            + (ends + up_to)[:, None]
            + (first @ last.mT).float() * _SPAN_WIDTH**-0.5
            + self.lengths(lengths)[..., 0].float()
        )


class PairHead(nn.Module):
    """Says which relation holds from each mention to each other. The last class is "none"."""

    def __init__(self, width: int, relations: int, dropout: float, eps: float) -> None:
        super().__init__()
        hidden = min(width, 512)
        #: Makes a mention's vectors as a head and as a tail: one to add to the other's, and one to multiply with it.
        self.roles = nn.Linear(3 * width, 4 * hidden)
        self.attention = nn.Linear(width, 2 * width)
        self.context = nn.Linear(width, hidden)
        self.distances = nn.Linear(2 * len(_BUCKETS) + 2, hidden)
        self.norm = nn.LayerNorm(hidden, eps)
        self.dropout = nn.Dropout(dropout)
        self.classes = nn.Linear(hidden, relations + 1)

    def forward(self, text: Tensor, is_text: Tensor, queries: Tensor, mentions: Tensor) -> Tensor:
        """Returns logits (texts, head, tail, relations + 1).

        The shapes are ``text`` (texts, n, width), ``is_text`` (texts, n), ``queries`` (texts, m, width) and
        ``mentions`` (texts, m, 2).
        """
        rows = mentions.clamp_min(0) + text.size(1) * torch.arange(len(text), device=text.device)[:, None, None]
        features = torch.cat([queries, take_rows(text.flatten(0, 1), rows).flatten(2)], dim=-1)
        as_head, as_tail, head_factor, tail_factor = self.roles(features).chunk(4, dim=-1)

        # A pair reads the words that both of its mentions attend to, which are often those that name the relation.
        head_scores, tail_scores = (part @ text.mT for part in self.attention(queries).chunk(2, dim=-1))
        scores = (head_scores[:, :, None] + tail_scores[:, None]).float() * text.size(-1) ** -0.5
        weights = scores.masked_fill(~is_text[:, None, None], -torch.inf).softmax(-1)
        values = self.context(text)
        context = (weights.flatten(1, 2).to(values.dtype) @ values).unflatten(1, weights.shape[1:3])

        first, last = mentions.unbind(-1)
        gaps = torch.maximum(first[:, None] - last[:, :, None], first[:, :, None] - last[:, None])
        is_before = first[:, :, None] < first[:, None]
        distances = F.one_hot(2 * _bucket(gaps) + is_before, self.distances.in_features).to(text.dtype)
        pairs = as_head[:, :, None] + as_tail[:, None] + head_factor[:, :, None] * tail_factor[:, None]
        return self.classes(self.dropout(self.norm(F.gelu(pairs + context + self.distances(distances))))).float()


class ExtractionHeads(nn.Module):
    def __init__(self, width: int, relations: int, dropout: float, eps: float) -> None:
        super().__init__()
        self.mentions = MentionHead(width)
        self.pairs = PairHead(width, relations, dropout, eps)
