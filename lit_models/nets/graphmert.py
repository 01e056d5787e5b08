"""GraphMERT's encoder (Belova et al. 2025): RoBERTa's blocks over chain graphs.

A chain graph has 1,024 *slots*. The first 128 are *roots*, which hold the text's tokens. Each root has 7 *leaves*,
which hold the tail tokens of the triples whose head is at that root. Most slots are empty, so a batch has a *row* only
for each filled one: the roots of all its graphs, and then their leaves. Only attention sees the rows padded by graph.

The encoder reads these tensors of a batch:

- ``tokens`` and ``slots`` (rows,): each row's token id, and its slot in its graph.
- ``tails`` (rows,): which of its graph's tails a leaf belongs to; -1 for a root.
- ``relations`` (leaves,): each leaf's relation.
- ``heads`` (leaves, longest head): the rows of each leaf's head, padded with -1.
- ``grid`` (graphs, longest graph): the rows of each graph, padded with -1.
- ``cells`` (rows,): where each row is in the flattened grid.
- ``is_key`` (graphs, longest graph), if it is there: the cells that can be attended to. By default all that are filled.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.chain_graph import LEAVES, ROOTS
from .layers import run_block


def take_rows(states: Tensor, rows: Tensor) -> Tensor:
    """Returns ``states[rows]``, with row 0 standing in for the -1 of padding."""
    # A CPU sums the gradient of index_select in a fixed order, and that of plain indexing in a varying one.
    return states.index_select(0, rows.flatten().clamp_min(0)).view(*rows.shape, *states.shape[1:])


def root_of(slots: Tensor) -> Tensor:
    """Returns the root that each leaf hangs on. A root's own is itself."""
    return torch.where(slots < ROOTS, slots, (slots - ROOTS) // LEAVES)


def is_root(rows: Tensor, slots: Tensor) -> Tensor:
    """Says which of these rows of a batch are roots, and not leaves or padding."""
    return (rows >= 0) & (take_rows(slots, rows) < ROOTS)


def path_lengths(slots: Tensor, tails: Tensor) -> Tensor:
    """Returns the lengths (graphs, n, n) of the shortest paths between slots (graphs, n).

    The roots form a chain, a leaf is one step from its root, and the leaves of one tail are one step from each other.
    """
    roots = root_of(slots)
    is_leaf = slots >= ROOTS
    lengths = (roots[:, :, None] - roots[:, None]).abs() + is_leaf[:, :, None] + is_leaf[:, None]
    in_same_tail = (tails[:, :, None] == tails[:, None]) & is_leaf[:, None]
    is_same_slot = slots[:, :, None] == slots[:, None]
    return lengths.masked_fill(in_same_tail, 1).masked_fill(is_same_slot, 0)


class DecayMask(nn.Module):
    """Computes a factor for attention's logits that decays with the distance in the graph.

    The factor is rate ** GELU(sqrt(distance) - offset). A learned gate blends it in: at 0 the factor is 1 everywhere.
    """

    def __init__(self, rate: float, gate: float) -> None:
        super().__init__()
        self.rate = rate
        self.offset = nn.Parameter(torch.tensor(1.0))
        self.gate = nn.Parameter(torch.tensor(gate))

    def forward(self, distances: Tensor) -> Tensor:
        return 1 + self.gate * (torch.exp(math.log(self.rate) * F.gelu(distances.sqrt() - self.offset)) - 1)


def _pool_heads(leaves: Tensor, heads: Tensor, in_head: Tensor, leaf_scorer: Tensor, head_scorer: Tensor) -> Tensor:
    scores = (leaves * leaf_scorer).sum(-1, keepdim=True) + (heads * head_scorer[:, None]).sum(-1)
    attention = F.leaky_relu(scores, 0.2).masked_fill(~in_head, -torch.inf).softmax(-1)
    return (attention[..., None] * heads).sum(1)


class HGAT(nn.Module):
    """Hierarchical graph attention: each leaf attends to the tokens of its triple's head.

    For a leaf t of relation r, it returns the sum over the head's tokens h of
    softmax(LeakyReLU(a_r . [W_r t; W_r h])) W_r h. ``maps`` holds each W_r, and ``scorers`` the two halves of each a_r.
    """

    def __init__(self, relations: int, width: int, dropout: float) -> None:
        super().__init__()
        self.maps = nn.Parameter(torch.randn(relations, width, width) * 0.02)
        self.scorers = nn.Parameter(torch.randn(relations, 2, width) * 0.02)
        self.dropout = nn.Dropout(dropout)

    def forward(self, leaves: Tensor, heads: Tensor, in_head: Tensor, relations: Tensor) -> Tensor:
        """Returns what to add to the ``leaves`` (n, width).

        ``heads`` is (n, tokens, width), ``in_head`` (n, tokens) is false for its padding, and ``relations`` is (n,).
        """
        # a . W x is (a W) . x, and W is linear, so each leaf needs W only once: after the weighted sum.
        leaf_scorer, head_scorer = (self.scorers @ self.maps).index_select(0, relations).unbind(1)
        pooled = _pool_heads(leaves, heads, in_head, leaf_scorer, head_scorer)
        # Sorted by relation, the leaves take one matrix product for each W_r.
        order = relations.argsort(stable=True)
        counts = relations.bincount(minlength=len(self.maps)).tolist()
        groups = pooled.index_select(0, order).split(counts)
        mapped = torch.cat([F.linear(group, matrix) for group, matrix in zip(groups, self.maps.unbind(), strict=True)])
        return self.dropout(mapped.index_select(0, order.argsort()))


class SharedHGAT(nn.Module):
    """:class:`HGAT` with W_r = diag(1 + s_r) W. With 300 relations, a matrix for each would outweigh RoBERTa."""

    def __init__(self, relations: int, width: int, dropout: float) -> None:
        super().__init__()
        self.map = nn.Linear(width, width, bias=False)
        self.scales = nn.Parameter(torch.zeros(relations, width))
        self.scorers = nn.Parameter(torch.randn(relations, 2, width) * 0.02)
        self.dropout = nn.Dropout(dropout)

    def forward(self, leaves: Tensor, heads: Tensor, in_head: Tensor, relations: Tensor) -> Tensor:
        scales = 1 + self.scales.index_select(0, relations)
        scorers = (self.scorers.index_select(0, relations) * scales[:, None]) @ self.map.weight
        return self.dropout(self.map(_pool_heads(leaves, heads, in_head, *scorers.unbind(1))) * scales)


class EncoderBlock(nn.Module):
    """RoBERTa's post-norm block, in which each row attends to the rows of its own graph."""

    def __init__(self, width: int, heads: int, inner: int, dropout: float, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, inner)
        self.down = nn.Linear(inner, width)
        self.attention_norm = nn.LayerNorm(width, eps)
        self.mlp_norm = nn.LayerNorm(width, eps)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, grid: Tensor, cells: Tensor, bias: Tensor, decay: Tensor | None) -> Tensor:
        """Maps x (rows, width) to the same shape.

        With a ``grid`` of (graphs, n), ``bias`` (graphs, 1, 1, n) hides its padding, and ``decay`` (graphs, 1, n, n)
        multiplies the logits.
        """
        # Each is (graphs, heads, n, head_width).
        query, key, value = take_rows(self.qkv(x), grid).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if decay is None:
            attended = F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        else:
            # The fused kernel can add to the logits, but not multiply them.
            attended = torch.addcmul(bias, (query * query.size(-1) ** -0.5) @ key.mT, decay).softmax(-1) @ value
        attended = attended.transpose(1, 2).reshape(-1, x.size(1)).index_select(0, cells)
        x = self.attention_norm(x + self.dropout(self.out(attended)))
        return self.mlp_norm(x + self.dropout(self.down(F.gelu(self.up(x)))))


class GraphEncoder(nn.Module):
    """Encodes a batch of ``ChainGraphs``. :class:`~..graphmert.GraphMERT` explains the arguments.

    ``relations`` includes the id of a masked relation. ``hgat`` and ``decay`` may be None, to do without them.
    """

    def __init__(
        self,
        vocab_size: int,
        relations: int,
        layers: int,
        heads: int,
        width: int,
        inner: int,
        hgat: HGAT | SharedHGAT | None,
        decay: DecayMask | None,
        dropout: float,
        eps: float,
        recompute: bool,
    ) -> None:
        super().__init__()
        self.recompute = recompute
        self.embedding = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(ROOTS, width)
        #: Embeds which of its root's leaves a leaf is.
        self.places = nn.Embedding(LEAVES, width)
        self.relations = nn.Embedding(relations, width)
        self.hgat = hgat
        self.decay = decay
        self.norm = nn.LayerNorm(width, eps)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(EncoderBlock(width, heads, inner, dropout, eps) for _ in range(layers))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Returns the states (rows, width)."""
        x = self._embed(batch)
        slots = batch["slots"]
        grid = batch["grid"]
        is_key = batch.get("is_key", grid >= 0)
        padding_bias = torch.zeros_like(grid, dtype=x.dtype).masked_fill(~is_key, -torch.inf)[:, None, None]
        decay = None
        if self.decay is not None:
            decay = self.decay(path_lengths(take_rows(slots, grid), take_rows(batch["tails"], grid)))
            decay = decay.to(x.dtype)[:, None]
        for block in self.blocks:
            x = run_block(block, self.recompute, x, grid, batch["cells"], padding_bias, decay)
        return x

    def _embed(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Returns the blocks' input (rows, width). A leaf has the position of its root."""
        slots = batch["slots"]
        relations = batch["relations"]
        heads = batch["heads"]
        leaf_count = len(relations)
        root_count = len(slots) - leaf_count
        roots, leaves = self.embedding(batch["tokens"]).split([root_count, leaf_count])
        if self.hgat is not None:
            leaves = leaves + self.hgat(leaves, take_rows(roots, heads), heads >= 0, relations)
        leaves = leaves + self.relations(relations) + self.places((slots[root_count:] - ROOTS) % LEAVES)
        return self.dropout(self.norm(torch.cat([roots, leaves]) + self.positions(root_of(slots))))
