"""What GraphMERT predicts from its encoder's states: tokens, relations and whole tails."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.chain_graph import LEAVES, ROOTS, SPAN
from .graphmert import GraphEncoder, is_root, take_rows


def _projection(inputs: int, width: int, eps: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.LayerNorm(width, eps))


class BoundaryHead(nn.Module):
    """A masked token's state from the two roots around its span and its place in it (Joshi et al. 2020)."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.places = nn.Embedding(SPAN, width)
        self.layers = nn.Sequential(_projection(3 * width, width, eps), _projection(width, width, eps))

    def forward(self, borders: Tensor, places: Tensor) -> Tensor:
        return self.layers(torch.cat([borders.flatten(1), self.places(places)], dim=1))


@dataclass
class HiddenTails:
    """For each hidden tail: its leaf's state (n, width), and its text's states, tokens and liveness (n, roots, ...)."""

    leaf: Tensor
    states: Tensor
    tokens: Tensor
    live: Tensor

    def __getitem__(self, rows: Tensor) -> "HiddenTails":
        return HiddenTails(self.leaf[rows], self.states[rows], self.tokens[rows], self.live[rows])


class TailHead(nn.Module):
    """Writes a tail out from one masked leaf, so that nothing in the input tells its length.

    At each place it stops, takes a token of the vocabulary or, with ``copy``, points at a token of the text.
    """

    STOP, VOCABULARY, COPY = range(3)

    def __init__(self, width: int, copy: bool, eps: float) -> None:
        super().__init__()
        self.places = nn.Embedding(LEAVES, width)
        self.prefix_norm = nn.LayerNorm(width, eps)
        self.state = _projection(2 * width, width, eps)
        self.pointer = nn.Linear(width, width) if copy else None
        #: How much the pointer favours the token that follows, in the text, the one just written.
        self.continuation = nn.Parameter(torch.tensor(5.0)) if copy else None
        self.choice = nn.Linear(2 * width, 3) if copy else nn.Linear(width, 2)

    def forward(
        self, tails: HiddenTails, previous: Tensor, embedded: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """For k prefixes of each tail, given by their last tokens (n, k) and lengths (k,): a state for the vocabulary,
        the chances of the three choices, and the pointer's chances over the text."""
        begun = (places > 0)[:, None]
        prefix = self.prefix_norm(embedded * begun + self.places(places))
        state = seen = self.state(torch.cat([tails.leaf[:, None].expand_as(prefix), prefix], dim=-1))
        pointed = None
        if self.pointer is not None and self.continuation is not None:
            follows = (previous[..., None] == tails.tokens.roll(1, 1)[:, None]) & begun
            scores = self.pointer(state) @ tails.states.mT * state.size(-1) ** -0.5 + self.continuation * follows
            pointed = scores.float().masked_fill(~tails.live[:, None], -torch.inf).softmax(-1)
            seen = torch.cat([state, pointed.to(state.dtype) @ tails.states.to(state.dtype)], dim=-1)
        choices = self.choice(seen).float()
        stops_at_once = ~begun & (torch.arange(choices.size(-1), device=places.device) == self.STOP)
        return state, choices.masked_fill(stops_at_once, -torch.inf).softmax(-1), pointed


class GraphMERTNet(nn.Module):
    """The encoder, with RoBERTa's tied LM head and those of the other heads that are trained."""

    def __init__(
        self, encoder: GraphEncoder, relations: int | None, tails: bool, copy: bool, boundaries: bool, eps: float
    ) -> None:
        super().__init__()
        vocab_size, width = encoder.embedding.weight.shape
        self.encoder = encoder
        self.token_head = _projection(width, width, eps)
        self.token_bias = nn.Parameter(torch.zeros(vocab_size))
        self.boundary_head = BoundaryHead(width, eps) if boundaries else None
        self.relation_head = nn.Linear(width, relations) if relations else None
        self.tail_head = TailHead(width, copy, eps) if tails else None
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)
        # Sinusoids, from which attention to a neighbour is learned far sooner than from noise.
        angles = torch.outer(torch.arange(ROOTS), (ROOTS ** -(torch.arange(width) // 2 * 2 / width)))
        encoder.positions.weight.data.copy_(0.03 * torch.sin(angles + torch.arange(width) % 2 * math.pi / 2))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.encoder(batch)

    def vocabulary_logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.encoder.embedding.weight, self.token_bias).float()

    def hidden_tails(self, states: Tensor, batch: Mapping[str, Tensor]) -> HiddenTails:
        rows, grid = batch["tail_rows"], batch["grid"]
        text = grid[batch["cells"][rows] // grid.size(1), :ROOTS]
        live = is_root(text, batch["slots"])
        return HiddenTails(take_rows(states, rows), take_rows(states, text), take_rows(batch["tokens"], text), live)

    def continue_tails(
        self, tails: HiddenTails, previous: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        assert self.tail_head is not None
        return self.tail_head(tails, previous, self.encoder.embedding(previous), places)
