"""GraphMERT's encoder (Belova et al. 2025): RoBERTa's blocks over the live slots of chain graphs.

The states of all graphs lie in one (slots, width) tensor, roots first. Only attention sees them padded.
Rows are taken with index_select, whose gradient a CPU sums in a fixed order; plain indexing's it does not.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.chain_graph import LEAVES, ROOTS
from .layers import run_block


def take_rows(states: Tensor, rows: Tensor) -> Tensor:
    """``states[rows]``, with row 0 standing in for the -1 of padding."""
    return states.index_select(0, rows.flatten().clamp_min(0)).view(*rows.shape, *states.shape[1:])


def root_of(slots: Tensor) -> Tensor:
    return torch.where(slots < ROOTS, slots, (slots - ROOTS) // LEAVES)


def is_root(rows: Tensor, slots: Tensor) -> Tensor:
    """Which of these rows of a batch are roots, not leaves or padding."""
    return (rows >= 0) & (take_rows(slots, rows) < ROOTS)


def path_lengths(slots: Tensor, tails: Tensor) -> Tensor:
    """Shortest paths (graphs, n, n) between slots (graphs, n). Leaves of one tail are neighbours."""
    roots, is_leaf = root_of(slots), slots >= ROOTS
    paths = (roots[:, :, None] - roots[:, None]).abs() + is_leaf[:, :, None] + is_leaf[:, None]
    paths = paths.masked_fill((tails[:, :, None] == tails[:, None]) & is_leaf[:, None], 1)
    return paths.masked_fill(slots[:, :, None] == slots[:, None], 0)


class DecayMask(nn.Module):
    """rate ** GELU(sqrt(distance) - offset), which multiplies attention's logits, blended in by a learned gate."""

    def __init__(self, rate: float, gate: float) -> None:
        super().__init__()
        self.rate = rate
        self.offset = nn.Parameter(torch.tensor(1.0))
        self.gate = nn.Parameter(torch.tensor(gate))

    def forward(self, distances: Tensor) -> Tensor:
        return 1 + self.gate * (torch.exp(math.log(self.rate) * F.gelu(distances.sqrt() - self.offset)) - 1)


class HGAT(nn.Module):
    """For a leaf t of relation r, the sum over its head's h of softmax(LeakyReLU(a_r . [W_r t; W_r h])) W_r h."""

    def __init__(self, relations: int, width: int, dropout: float) -> None:
        super().__init__()
        self.maps = nn.Parameter(torch.randn(relations, width, width) * 0.02)
        self.scorers = nn.Parameter(torch.randn(relations, 2, width) * 0.02)
        self.dropout = nn.Dropout(dropout)

    def forward(self, leaves: Tensor, heads: Tensor, in_head: Tensor, relations: Tensor) -> Tensor:
        """``leaves`` (n, width), their ``heads`` (n, tokens, width), and which of those tokens are no padding."""
        # a . W x is (a W) . x, and W is linear, so each leaf needs W only once: after the sum.
        for_leaf, for_head = (self.scorers @ self.maps).index_select(0, relations).unbind(1)
        scores = (leaves * for_leaf).sum(-1, keepdim=True) + (heads * for_head[:, None]).sum(-1)
        shares = F.leaky_relu(scores, 0.2).masked_fill(~in_head, -torch.inf).softmax(-1)
        order = relations.argsort(stable=True)
        counts = relations.bincount(minlength=len(self.maps)).tolist()
        by_relation = (shares[..., None] * heads).sum(1).index_select(0, order).split(counts)
        mapped = torch.cat([F.linear(*pair) for pair in zip(by_relation, self.maps.unbind(), strict=True)])
        return self.dropout(mapped.index_select(0, order.argsort()))


class EncoderBlock(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, dropout: float, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, grid: Tensor, cells: Tensor, bias: Tensor, decay: Tensor | None) -> Tensor:
        query, key, value = take_rows(self.qkv(x), grid).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if decay is None:
            mixed = F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        else:
            mixed = torch.addcmul(bias, (query * query.size(-1) ** -0.5) @ key.mT, decay).softmax(-1) @ value
        mixed = mixed.transpose(1, 2).reshape(-1, x.size(1)).index_select(0, cells)
        x = self.attention_norm(x + self.dropout(self.out(mixed)))
        return self.mlp_norm(x + self.dropout(self.down(F.gelu(self.up(x)))))


class GraphEncoder(nn.Module):
    """A batch of ``ChainGraphs`` to states (slots, width). :class:`~..graphmert.GraphMERT` explains the arguments.

    ``relations`` counts the hidden relation too. A ``decay`` of None leaves the mask out, as a ``hgat`` of None H-GAT.
    """

    def __init__(
        self,
        vocab_size: int,
        relations: int,
        layers: int,
        heads: int,
        width: int,
        inner: int,
        hgat: HGAT | None,
        decay: DecayMask | None,
        dropout: float,
        eps: float,
        recompute: bool,
    ) -> None:
        super().__init__()
        self.recompute = recompute
        self.embedding = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(ROOTS, width)
        self.places = nn.Embedding(LEAVES, width)
        self.relations = nn.Embedding(relations, width)
        self.hgat, self.decay = hgat, decay
        self.norm, self.dropout = nn.LayerNorm(width, eps), nn.Dropout(dropout)
        self.blocks = nn.ModuleList(EncoderBlock(width, heads, inner, dropout, eps) for _ in range(layers))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        slots, relations, heads, grid = batch["slots"], batch["relations"], batch["heads"], batch["grid"]
        roots, leaves = self.embedding(batch["tokens"]).split([len(slots) - len(relations), len(relations)])
        if self.hgat is not None:
            leaves = leaves + self.hgat(leaves, take_rows(roots, heads), heads >= 0, relations)
        leaves = leaves + self.relations(relations) + self.places((slots[len(roots) :] - ROOTS) % LEAVES)
        x = self.dropout(self.norm(torch.cat([roots, leaves]) + self.positions(root_of(slots))))

        bias = torch.zeros_like(grid, dtype=x.dtype).masked_fill(grid < 0, -torch.inf)[:, None, None]
        decay = None
        if self.decay is not None:
            decay = self.decay(path_lengths(take_rows(slots, grid), take_rows(batch["tails"], grid)))
            decay = decay.to(x.dtype)[:, None]
        for block in self.blocks:
            x = run_block(block, self.recompute, x, grid, batch["cells"], bias, decay)
        return x
