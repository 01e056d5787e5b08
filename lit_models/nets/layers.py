"""Layers that the networks share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

#: For relative attention. A multiple of 16, so that CUDA's memory-efficient kernel need not pad the bias.
_QUERIES_AT_ONCE = 256
#: A KV cache grows by this many positions at a time.
_SPARE_POSITIONS = 64


@dataclass
class KVCache:
    """Holds the tokens that a causal network has seen, and their keys and values.

    It has a slot for each attention call of a forward pass, not for each layer, since TRNTR calls a layer many times.
    """

    tokens: Tensor | None = None
    slots: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    _next_slot: int = 0
    #: The last few inputs of each call of a :class:`ShortConvolution`.
    recent_inputs: list[Tensor] = field(default_factory=list)
    _next_recent: int = 0
    #: The keys and the values of each slot, with room for later ones. The slots are views of their beginnings.
    _rooms: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def advance(self, tokens: Tensor) -> Tensor:
        """Begins a forward pass over new tokens (batch, new), and returns all the tokens so far (batch, time)."""
        self._next_slot = 0
        self._next_recent = 0
        self.tokens = tokens if self.tokens is None else torch.cat([self.tokens, tokens], dim=1)
        return self.tokens

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends keys and values (batch, heads, new, head_width) to the next slot, and returns all that it has."""
        slot = self._next_slot
        self._next_slot += 1
        if slot == len(self.slots):
            self.slots.append((key, value))
            return key, value
        past_key, past_value = self.slots[slot]
        if key.requires_grad:  # autograd allows no writing in place
            self.slots[slot] = torch.cat([past_key, key], dim=2), torch.cat([past_value, value], dim=2)
            self._rooms.pop(slot, None)
            return self.slots[slot]
        # Copying all keys for each token would cost a batch more than the network does.
        past, total = past_key.size(2), past_key.size(2) + key.size(2)
        if slot not in self._rooms or self._rooms[slot][0].size(2) < total:
            spare = (0, 0, 0, key.size(2) + _SPARE_POSITIONS)
            self._rooms[slot] = F.pad(past_key, spare), F.pad(past_value, spare)
        keys, values = self._rooms[slot]
        keys[:, :, past:total], values[:, :, past:total] = key, value
        self.slots[slot] = keys[:, :, :total], values[:, :, :total]
        return self.slots[slot]

    def select(self, rows: Tensor) -> None:
        """Keeps these rows of the batch, in this order."""
        self.tokens = None if self.tokens is None else self.tokens[rows]
        self.slots = [(key[rows], value[rows]) for key, value in self.slots]
        self.recent_inputs = [inputs[rows] for inputs in self.recent_inputs]
        self._rooms = {}

    def with_earlier(self, x: Tensor, count: int) -> Tensor:
        """Returns x (batch, new, width) after the ``count`` inputs that this call had before, or after zeros."""
        slot = self._next_recent
        self._next_recent += 1
        if slot == len(self.recent_inputs):
            self.recent_inputs.append(x.new_zeros(len(x), count, x.size(2)))
        joined = torch.cat([self.recent_inputs[slot], x], dim=1)
        self.recent_inputs[slot] = joined[:, x.size(1) :]
        return joined


@dataclass(frozen=True)
class Extras:
    """What a block may have beyond the plain transformer's parts. :class:`~..gpt.GPT` explains each."""

    convolution: int = 0
    value_embeddings_every: int = 0
    attention_gate: bool = False
    #: Rows of a table of value embeddings.
    vocab_size: int = 0

    def by_block(self, layers: int) -> list["Extras"]:
        """Returns what each block has. The last is always among those with value embeddings."""
        every = self.value_embeddings_every
        without = replace(self, value_embeddings_every=0)
        return [self if every and later % every == 0 else without for later in reversed(range(layers))]


class ShortConvolution(nn.Module):
    """Adds to each channel a weighted sum of its own last ``kernel`` values. It begins as the identity.

    A token then sees its neighbours at once, which attention would take much of a short run to learn.
    """

    def __init__(self, kernel: int, width: int) -> None:
        super().__init__()
        #: A row for each distance, from 0.
        self.weight = nn.Parameter(torch.zeros(kernel, width))

    def forward(self, x: Tensor, cache: KVCache | None) -> Tensor:
        """Maps x (batch, time, width) to the same shape."""
        own, *earlier = self.weight.unbind()
        padded = F.pad(x, (0, 0, len(earlier), 0)) if cache is None else cache.with_earlier(x, len(earlier))
        # For so few taps this is quicker than Conv1d, which wants time as the last dimension.
        mixed = x * (1 + own)
        for distance, weight in enumerate(earlier, start=1):
            mixed = torch.addcmul(mixed, padded[:, len(earlier) - distance : -distance], weight)
        return mixed


def convolved(convolution: ShortConvolution | None, x: Tensor, cache: KVCache | None) -> Tensor:
    return x if convolution is None else convolution(x, cache)


class Rotary(nn.Module):
    """Rotary position embedding (Su et al. 2021)."""

    cos: Tensor
    sin: Tensor

    def __init__(self, head_width: int, context: int, base: float = 10_000.0) -> None:
        super().__init__()
        angles = torch.outer(torch.arange(context), base ** -(torch.arange(0, head_width, 2) / head_width))
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], dim=-1)[:, None], persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], dim=-1)[:, None], persistent=False)

    def forward(self, x: Tensor, start: int) -> Tensor:
        """Rotates x (batch, time, heads, head_width), whose first position is ``start``."""
        positions = slice(start, start + x.size(1))
        return torch.addcmul(
            x * self.cos[positions],
            x.roll(x.size(-1) // 2, dims=-1),  # swaps the halves; the first one's minus sign is in self.sin
            self.sin[positions],
        ).to(x.dtype)


class SelfAttention(nn.Module):
    """Multi-head self-attention. When it is ``causal``, no position sees a later one."""

    def __init__(
        self,
        width: int,
        heads: int,
        bias: bool,
        dropout: float,
        rotary: Rotary | None = None,
        qk_norm: bool = False,
        causal: bool = True,
        extras: Extras | None = None,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qk_norm = qk_norm
        self.rotary = rotary
        self.causal = causal
        #: What ``qk_norm`` applies to queries and keys.
        self.normalize: Callable[..., Tensor] = F.rms_norm
        #: Relative attention: a module that returns a bias for the logits, given the queries and the number of keys.
        self.relative: nn.Module | None = None
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.out = nn.Linear(width, width, bias=bias)
        extras = extras or Extras()
        self.value_embedding = nn.Embedding(extras.vocab_size, width) if extras.value_embeddings_every else None
        self.gate = nn.Parameter(torch.zeros(heads, width)) if extras.attention_gate else None

    def forward(self, x: Tensor, start: int = 0, cache: KVCache | None = None, tokens: Tensor | None = None) -> Tensor:
        """Maps x (batch, time, width) to the same shape.

        ``start`` is the number of tokens already in the cache. Value embeddings need the ids (batch, time).
        """
        batch, time, width = x.shape
        # Queries and keys stay in one tensor for now, so that one call normalizes or rotates both.
        qk, value = self.qkv(x).view(batch, time, 3 * self.heads, -1).split([2 * self.heads, self.heads], dim=2)
        if self.qk_norm:
            qk = self.normalize(qk, qk.shape[-1:], eps=1e-6)
        if self.rotary is not None:
            qk = self.rotary(qk, start)
        query, key = qk.transpose(1, 2).chunk(2, dim=1)
        if self.value_embedding is not None:
            value = value + self.value_embedding(tokens).view_as(value).to(value.dtype)
        value = value.transpose(1, 2)
        if cache is not None:
            key, value = cache.extend(key, value)
        if self.relative is None or time <= _QUERIES_AT_ONCE:
            attended = self._attend(query, key, value)
        else:
            attended = self._attend_in_slices(query, key, value)
        attended = attended.transpose(1, 2)
        if self.gate is not None:
            attended = attended * (2 * F.linear(x, self.gate).sigmoid())[..., None]
        return self.out(attended.reshape(batch, time, width))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is (batch, heads, positions, head_width). The queries are those of the keys' last positions."""
        queries = query.size(2)
        keys = key.size(2)
        mask = None
        # is_causal aligns its mask with the first key, which is wrong once there are earlier ones.
        if keys > queries or self.relative is not None:
            mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        if self.relative is not None and mask is not None:
            mask = self.relative(query * query.size(-1) ** -0.5, keys).masked_fill(~mask, -torch.inf)
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal and mask is None,
        )

    def _attend_in_slices(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """No fused kernel skips the masked half of a bias, so each slice of queries is given only the keys it sees."""
        keys = key.size(2) - query.size(2)
        slices = []
        for queries in query.split(_QUERIES_AT_ONCE, dim=2):
            keys += queries.size(2)
            slices.append(self._attend(queries, key[:, :, :keys], value[:, :, :keys]))
        return torch.cat(slices, dim=2)


def zero_value_embeddings(net: nn.Module) -> None:
    """A rare token's row is hardly trained, and noise in it would stay."""
    for layer in net.modules():
        if isinstance(layer, SelfAttention) and layer.value_embedding is not None:
            nn.init.zeros_(layer.value_embedding.weight)


class NGramEmbedding(nn.Module):
    """Embeds the last 2, 3, ... ``order`` tokens at each position through one hashed table.

    Short-range statistics then cost a lookup, where attention needs hundreds of steps to find them.
    """

    _PRIME = 2_147_483_647
    _TOKEN_MULTIPLIER = 1_000_003
    _HASH_MULTIPLIER = 48_271

    def __init__(self, order: int, buckets: int, width: int) -> None:
        super().__init__()
        self.order = order
        self.table = nn.Embedding(buckets, width)

    def forward(self, tokens: Tensor, start: int) -> Tensor:
        """Returns the summed embeddings (batch, time - start, width) for ids (batch, time), from ``start`` on."""
        time = tokens.size(1)
        # Ids are raised by one, so that 0 can stand for what lies before the first token.
        padded = F.pad(tokens + 1, (self.order - 1, 0))
        hashed = tokens + 1
        hashes = []
        for distance in range(1, self.order):
            earlier = padded[:, self.order - 1 - distance :][:, :time]
            hashed = (hashed + earlier * self._TOKEN_MULTIPLIER + distance) * self._HASH_MULTIPLIER % self._PRIME
            hashes.append(hashed[:, start:])
        return self.table(torch.stack(hashes) % self.table.num_embeddings).sum(0)


def run_block(block: Callable[..., Tensor], recompute: bool, *inputs: Any) -> Tensor:
    """Calls a block. ``recompute`` is activation checkpointing: the backward pass computes the activations again."""
    if recompute and torch.is_grad_enabled():
        return checkpoint(block, *inputs, use_reentrant=False)
    return block(*inputs)
