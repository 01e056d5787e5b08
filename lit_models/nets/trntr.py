"""The Tiny Recursive Model (Jolicoeur-Martineau 2025), made causal."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import (
    Extras,
    KVCache,
    Rotary,
    SelfAttention,
    ShortConvolution,
    convolved,
    run_block,
    zero_value_embeddings,
)


class Depth(NamedTuple):
    """How often the blocks are applied. It changes the shape of no weight."""

    cycles: int
    latent_steps: int
    supervision_steps: int


class PostNormBlock(nn.Module):
    """Applies causal attention and a SwiGLU layer to (batch, time, width), with a norm after each residual sum."""

    def __init__(
        self,
        width: int,
        heads: int,
        inner: int,
        dropout: float,
        rotary: Rotary,
        qk_norm: bool = False,
        extras: Extras | None = None,
    ) -> None:
        super().__init__()
        kernel = extras.convolution if extras else 0
        self.attention = SelfAttention(
            width, heads, bias=False, dropout=0.0, rotary=rotary, qk_norm=qk_norm, extras=extras
        )
        self.gate_and_up = nn.Linear(width, 2 * inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)
        self.norm = nn.RMSNorm(width, eps=1e-5, elementwise_affine=False)
        self.dropout = nn.Dropout(dropout)
        self.attention_convolution = ShortConvolution(kernel, width) if kernel else None
        self.mlp_convolution = ShortConvolution(kernel, width) if kernel else None

    def forward(self, x: Tensor, start: int, cache: KVCache | None, tokens: Tensor | None = None) -> Tensor:
        inputs = convolved(self.attention_convolution, x, cache)
        x = self.norm(x + self.dropout(self.attention(inputs, start, cache, tokens)))
        gate, up = self.gate_and_up(convolved(self.mlp_convolution, x, cache)).chunk(2, dim=-1)
        return self.norm(x + self.dropout(self.down(F.silu(gate) * up)))


class TRNTRNet(nn.Module):
    """Predicts each next token. :class:`~..trntr.TRNTR` explains the arguments.

    As in the paper, x is the embedded input, y the answer, z the latent state, and f the blocks. With no ``depth``,
    the answer is f(x).
    """

    y_start: Tensor
    z_start: Tensor

    def __init__(
        self,
        vocab_size: int,
        context: int,
        layers: int,
        heads: int,
        width: int,
        inner: int,
        depth: Depth | None,
        dropout: float = 0.0,
        recompute: bool = False,
        modern: bool = False,
        extras: Extras | None = None,
    ) -> None:
        super().__init__()
        self.depth = depth
        self.recompute = recompute
        self._blocks_take_ids = bool(extras and extras.value_embeddings_every)
        rotary = Rotary(width // heads, context)
        self.embedding = nn.Embedding(vocab_size, width)
        by_block = (extras or Extras()).by_block(layers)
        blocks = [PostNormBlock(width, heads, inner, dropout, rotary, modern, own) for own in by_block]
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.register_buffer("y_start", torch.randn(width))
        self.register_buffer("z_start", torch.randn(width))
        zero_value_embeddings(self)
        if modern:
            self._start_as_identity(blocks)

    def _start_as_identity(self, blocks: list[PostNormBlock]) -> None:
        """The first answer is then the embedded token, with nothing random laid over it."""
        for block in blocks:
            for layer in (block.attention.qkv, block.gate_and_up):
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
            nn.init.zeros_(block.attention.out.weight)
            nn.init.zeros_(block.down.weight)
        for tensor in (self.head.weight, self.y_start, self.z_start):
            nn.init.zeros_(tensor)

    def forward(
        self, tokens: Tensor, cache: KVCache | None = None, every_step: bool = False, before_head: bool = False
    ) -> Tensor:
        """Returns the last supervision step's logits (batch, time, vocab_size) for ids (batch, time).

        With ``every_step`` it returns those of all the steps: (steps, batch, time, vocab_size). With ``before_head``
        it returns the head's input instead, whose last size is the width.
        """
        start = 0 if cache is None else cache.advance(tokens).size(1) - tokens.size(1)
        x = self.embedding(tokens)
        ids = [tokens] if self._blocks_take_ids else []

        def f(state: Tensor) -> Tensor:
            for block in self.blocks:
                state = run_block(block, self.recompute and cache is None, state, start, cache, *ids)
            return state

        answers = [f(x)] if self.depth is None else self._recurse(f, x, *self.depth)
        states = torch.stack(answers) if every_step else answers[-1]
        return states if before_head else self.head(states)

    def _recurse(
        self, f: Callable[[Tensor], Tensor], x: Tensor, cycles: int, latent_steps: int, supervision_steps: int
    ) -> list[Tensor]:
        """Returns the answer y (batch, time, width) after each supervision step."""

        def cycle(y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
            for _ in range(latent_steps):
                z = f(z + y + x)
            return f(y + z), z

        y = self.y_start
        z = self.z_start
        answers = []
        for _ in range(supervision_steps):
            with torch.no_grad():
                for _ in range(cycles - 1):
                    y, z = cycle(y, z)
            if not torch.compiler.is_compiling():
                # Autocast would reuse the weights that it cast without gradients, and the blocks would never learn.
                torch.clear_autocast_cache()
            y, z = cycle(y.detach(), z.detach())
            answers.append(y)
        return answers
