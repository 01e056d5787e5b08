"""GraphMERT's heads, which predict tokens, relations and whole tails. :mod:`.graphmert` explains the graphs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.chain_graph import LEAVES, ROOTS, SPAN
from .extraction_heads import ExtractionHeads
from .graphmert import GraphEncoder, is_root, take_rows


def _projection(inputs: int, width: int, eps: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.LayerNorm(width, eps))


class BoundaryHead(nn.Module):
    """SpanBERT's head (Joshi et al. 2020), which predicts a masked token from the two tokens around its span."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.places = nn.Embedding(SPAN, width)
        self.layers = nn.Sequential(_projection(3 * width, width, eps), _projection(width, width, eps))

    def forward(self, borders: Tensor, offsets: Tensor) -> Tensor:
        """Returns states (n, width), given those around the span (n, 2, width) and the offsets (n,) into it."""
        return self.layers(torch.cat([borders.flatten(1), self.places(offsets)], dim=1))


@dataclass
class MaskedTails:
    """What the tail head knows about n masked tails. Each is one masked leaf in a graph with a text."""

    #: (n, width)
    leaf_states: Tensor
    #: (n, roots, width)
    text_states: Tensor
    #: (n, roots)
    text_tokens: Tensor
    #: (n, roots), false for padding.
    text_mask: Tensor

    def __len__(self) -> int:
        return len(self.leaf_states)

    def __getitem__(self, rows: Tensor) -> "MaskedTails":
        return MaskedTails(self.leaf_states[rows], self.text_states[rows], self.text_tokens[rows], self.text_mask[rows])


class TailStep(NamedTuple):
    """The tail head's prediction of what follows each of k prefixes of n tails."""

    #: (n, k, width), from which ``vocabulary_logits`` predicts a token.
    states: Tensor
    #: (n, k, choices): the probabilities of ``TailHead.STOP``, ``VOCABULARY`` and, with copying, ``COPY``.
    choices: Tensor
    #: (n, k, roots): the probability of copying each token of the text, given ``COPY``. None without copying.
    pointer: Tensor | None


class TailHead(nn.Module):
    """A pointer-generator that decodes a tail from one masked leaf, so that the input does not reveal its length.

    At each position it stops, takes a token of the vocabulary or, with ``copy``, copies a token of the text.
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

    def forward(self, tails: MaskedTails, last_tokens: Tensor, last_embeddings: Tensor, lengths: Tensor) -> TailStep:
        """Predicts what follows k prefixes of each tail.

        It sees only a prefix's length (k,) and its last token, as an id (n, k) and an embedding (n, k, width).
        """
        has_begun = (lengths > 0)[:, None]
        prefix = self.prefix_norm(last_embeddings * has_begun + self.places(lengths))
        state = self.state(torch.cat([tails.leaf_states[:, None].expand_as(prefix), prefix], dim=-1))
        choice_input = state
        pointer = None
        if self.pointer is not None and self.continuation is not None:
            text = tails.text_states
            # Nothing comes before the first token. Rolling would put there whatever the batch is padded with.
            token_before = F.pad(tails.text_tokens[:, :-1], (1, 0), value=-1)
            follows_last = (last_tokens[..., None] == token_before[:, None]) & has_begun
            scores = self.pointer(state) @ text.mT * state.size(-1) ** -0.5 + self.continuation * follows_last
            pointer = scores.float().masked_fill(~tails.text_mask[:, None], -torch.inf).softmax(-1)
            choice_input = torch.cat([state, pointer.to(state.dtype) @ text.to(state.dtype)], dim=-1)
        logits = self.choice(choice_input).float()
        # A tail has at least one token.
        is_early_stop = ~has_begun & (torch.arange(logits.size(-1), device=lengths.device) == self.STOP)
        return TailStep(state, logits.masked_fill(is_early_stop, -torch.inf).softmax(-1), pointer)


class GraphMERTNet(nn.Module):
    """The encoder with RoBERTa's tied LM head, and optional heads for relations, tails, boundaries and extraction."""

    def __init__(
        self,
        encoder: GraphEncoder,
        relations: int | None,
        tails: bool,
        copy: bool,
        boundaries: bool,
        eps: float,
        extraction: ExtractionHeads | None = None,
    ) -> None:
        super().__init__()
        vocab_size, width = encoder.embedding.weight.shape
        self.encoder = encoder
        self.token_head = _projection(width, width, eps)
        self.token_bias = nn.Parameter(torch.zeros(vocab_size))
        self.boundary_head = BoundaryHead(width, eps) if boundaries else None
        self.relation_head = nn.Linear(width, relations) if relations else None
        self.tail_head = TailHead(width, copy, eps) if tails else None
        self.extraction = extraction
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        if extraction is not None:
            # Most pairs have no relation, however many relations there are.
            extraction.pairs.classes.bias.data[-1] = math.log(extraction.pairs.classes.out_features) + 1
        # Positions start as sinusoids, from which attention to a neighbour is learned far sooner than from noise.
        angles = torch.outer(torch.arange(ROOTS), (ROOTS ** -(torch.arange(width) // 2 * 2 / width)))
        encoder.positions.weight.data.copy_(0.03 * torch.sin(angles + torch.arange(width) % 2 * math.pi / 2))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Returns the encoder's states (rows, width)."""
        return self.encoder(batch)

    def vocabulary_logits(self, states: Tensor) -> Tensor:
        """Maps a head's states (..., width) to logits (..., vocab_size), through the tied embeddings."""
        return F.linear(states, self.encoder.embedding.weight, self.token_bias).float()

    def masked_tails(self, states: Tensor, batch: Mapping[str, Tensor]) -> MaskedTails:
        """Gathers, from the encoder's states (rows, width), the leaf and the text of each masked tail."""
        leaf_rows = batch["tail_rows"]
        grid = batch["grid"]
        graphs = batch["cells"][leaf_rows] // grid.size(1)
        text_rows = grid[graphs, :ROOTS]
        return MaskedTails(
            leaf_states=take_rows(states, leaf_rows),
            text_states=take_rows(states, text_rows),
            text_tokens=take_rows(batch["tokens"], text_rows),
            text_mask=is_root(text_rows, batch["slots"]),
        )

    def continue_tails(self, tails: MaskedTails, last_tokens: Tensor, lengths: Tensor) -> TailStep:
        """Predicts what follows k prefixes of each of n tails, given their last tokens (n, k) and lengths (k,)."""
        assert self.tail_head is not None
        return self.tail_head(tails, last_tokens, self.encoder.embedding(last_tokens), lengths)
