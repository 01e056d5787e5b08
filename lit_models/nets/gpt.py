"""A decoder-only transformer, in GPT-2's form or the modern one."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import (
    Extras,
    KVCache,
    NGramEmbedding,
    Rotary,
    SelfAttention,
    ShortConvolution,
    convolved,
    run_block,
    zero_value_embeddings,
)


class SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        return x * x  # autocast would compute square() in fp32


def _norm(width: int, modern: bool, bias: bool) -> nn.Module:
    return nn.RMSNorm(width, eps=1e-6, elementwise_affine=False) if modern else nn.LayerNorm(width, bias=bias)


class Block(nn.Module):
    """A pre-norm transformer block over (batch, time, width). With ``rotary`` it has the modern form."""

    def __init__(
        self,
        width: int,
        heads: int,
        inner: int,
        bias: bool,
        dropout: float,
        gelu: str,
        rotary: Rotary | None,
        extras: Extras | None = None,
    ) -> None:
        super().__init__()
        kernel = extras.convolution if extras else 0
        modern = rotary is not None
        self.attention_norm = _norm(width, modern, bias)
        self.attention = SelfAttention(width, heads, bias, dropout, rotary, qk_norm=modern, extras=extras)
        self.mlp_norm = _norm(width, modern, bias)
        self.up = nn.Linear(width, inner, bias=bias)
        self.activation = SquaredReLU() if modern else nn.GELU("tanh" if gelu == "tanh" else "none")
        self.down = nn.Linear(inner, width, bias=bias)
        self.dropout = nn.Dropout(dropout)
        self.attention_convolution = ShortConvolution(kernel, width) if kernel else None
        self.mlp_convolution = ShortConvolution(kernel, width) if kernel else None

    def forward(self, x: Tensor, start: int, cache: KVCache | None, tokens: Tensor | None = None) -> Tensor:
        inputs = convolved(self.attention_convolution, self.attention_norm(x), cache)
        x = x + self.dropout(self.attention(inputs, start, cache, tokens))
        inputs = convolved(self.mlp_convolution, self.mlp_norm(x), cache)
        return x + self.dropout(self.down(self.activation(self.up(inputs))))


class GPTNet(nn.Module):
    """Predicts each next token. :class:`~..gpt.GPT` explains the arguments."""

    def __init__(
        self,
        vocab_size: int,
        context: int,
        layers: int,
        heads: int,
        width: int,
        inner: int,
        modern: bool,
        bias: bool,
        gelu: str = "tanh",
        dropout: float = 0.0,
        ngram_order: int = 1,
        ngram_buckets: int = 1,
        recompute: bool = False,
        extras: Extras | None = None,
    ) -> None:
        super().__init__()
        self.recompute = recompute
        self._blocks_take_ids = bool(extras and extras.value_embeddings_every)
        rotary = Rotary(width // heads, context) if modern else None
        self.embedding = nn.Embedding(vocab_size, width)
        self.positions = None if modern else nn.Embedding(context, width)
        self.ngrams = NGramEmbedding(ngram_order, ngram_buckets, width) if ngram_order > 1 else None
        self.dropout = nn.Dropout(dropout)
        by_block = (extras or Extras()).by_block(layers)
        blocks = [Block(width, heads, inner, bias, dropout, gelu, rotary, own) for own in by_block]
        self.blocks = nn.ModuleList(blocks)
        self.norm = _norm(width, modern, bias)
        self.head = nn.Linear(width, vocab_size, bias=False)
        if not modern:
            self.head.weight = self.embedding.weight
        residual_outputs = [layer for block in blocks for layer in (block.attention.out, block.down)]
        self._initialize(modern, residual_outputs)

    def _initialize(self, modern: bool, residual_outputs: list[nn.Linear]) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=module.in_features**-0.5 if modern else 0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=1.0 if modern else 0.02)
        # Every block starts as the identity (modern), or adds a share that does not grow with depth (GPT-2).
        for layer in residual_outputs:
            nn.init.normal_(layer.weight, std=0.0 if modern else 0.02 / math.sqrt(len(residual_outputs)))
        if modern:
            nn.init.zeros_(self.head.weight)
        if self.ngrams is not None:
            nn.init.zeros_(self.ngrams.table.weight)
        zero_value_embeddings(self)

    def forward(self, tokens: Tensor, cache: KVCache | None = None, before_head: bool = False) -> Tensor:
        """Returns logits (batch, time, vocab_size) for ids (batch, time). With a cache, give only the new ids.

        With ``before_head`` it returns the head's input (batch, time, width) instead.
        """
        history = tokens if cache is None else cache.advance(tokens)
        start = history.size(1) - tokens.size(1)
        states = self.through_blocks(self.embed(history, start), tokens, start, cache)
        return states if before_head else self.head(states)

    def through_blocks(self, x: Tensor, tokens: Tensor, start: int, cache: KVCache | None) -> Tensor:
        """Returns the head's input for the embeddings x of ``tokens``; both are (batch, time, width)."""
        x = self.dropout(x)
        ids = [tokens] if self._blocks_take_ids else []
        for block in self.blocks:
            x = run_block(block, self.recompute and cache is None, x, start, cache, *ids)
        return self.norm(x)

    def embed(self, history: Tensor, start: int) -> Tensor:
        """Returns the blocks' input (batch, time - start, width) for ids (batch, time), from ``start`` on."""
        x = self.embedding(history[:, start:])
        if self.positions is not None:
            x = x + self.positions(torch.arange(start, history.size(1), device=x.device))
        return x if self.ngrams is None else x + self.ngrams(history, start)

    def load_gpt2(self, weights: Mapping[str, Tensor]) -> None:
        """Loads the state dict of a transformers ``GPT2LMHeadModel``, whose linear layers are stored transposed."""
        self.load_state_dict(from_gpt2_names(weights, transposed=True))


def is_gpt2_linear(name: str) -> bool:
    """Says whether one of GPT-2's names is a linear layer's weight: that of c_attn, c_proj or c_fc."""
    return ".c_" in name and name.endswith(".weight")


def from_gpt2_names(weights: Mapping[str, Tensor], transposed: bool) -> dict[str, Tensor]:
    """Returns GPT-2's weights as a state dict of :class:`GPTNet`. ``transposed`` says how its linear layers are."""
    renamed = {}
    for name, weight in weights.items():
        is_linear = is_gpt2_linear(name)
        for theirs, ours in GPT2_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name] = weight.T if transposed and is_linear else weight
    return renamed


#: Parts of GPT-2's weight names, and ours for them. Those that begin with a dot are inside a block.
GPT2_NAMES = {
    "transformer.wte.": "embedding.",
    "transformer.wpe.": "positions.",
    "transformer.h.": "blocks.",
    "transformer.ln_f.": "norm.",
    "lm_head.": "head.",
    ".ln_1.": ".attention_norm.",
    ".attn.c_attn.": ".attention.qkv.",
    ".attn.c_proj.": ".attention.out.",
    ".ln_2.": ".mlp_norm.",
    ".mlp.c_fc.": ".up.",
    ".mlp.c_proj.": ".down.",
}
