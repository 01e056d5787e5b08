"""The Tiny Recursive Model (Jolicoeur-Martineau 2025), made causal."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import KVCache, Rotary, SelfAttention, run_block


class Depth(NamedTuple):
    """How often the blocks are applied. It changes the shape of no weight."""

    cycles: int
    latent_steps: int
    supervision_steps: int


class PostNormBlock(nn.Module):
    """Applies causal attention and a SwiGLU layer to (batch, time, width), with a norm after each residual sum."""

    def __init__(self, width: int, heads: int, inner: int, dropout: float, rotary: Rotary) -> None:
        super().__init__()
        self.attention = SelfAttention(width, heads, bias=False, dropout=0.0, rotary=rotary)
        self.gate_and_up = nn.Linear(width, 2 * inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)
        self.norm = nn.RMSNorm(width, eps=1e-5, elementwise_affine=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, start: int, cache: KVCache | None) -> Tensor:
        x = self.norm(x + self.dropout(self.attention(x, start, cache)))
        gate, up = self.gate_and_up(x).chunk(2, dim=-1)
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
    ) -> None:
        super().__init__()
        self.depth = depth
        self.recompute = recompute
        rotary = Rotary(width // heads, context)
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(PostNormBlock(width, heads, inner, dropout, rotary) for _ in range(layers))
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.register_buffer("y_start", torch.randn(width))
        self.register_buffer("z_start", torch.randn(width))

    def forward(self, tokens: Tensor, cache: KVCache | None = None, every_step: bool = False) -> Tensor:
        """Returns the last supervision step's logits (batch, time, vocab_size) for ids (batch, time).

        With ``every_step`` it returns those of all the steps: (steps, batch, time, vocab_size).
        """
        start = 0 if cache is None else cache.advance(tokens).size(1) - tokens.size(1)
        x = self.embedding(tokens)
        answers = [self._f(x, start, cache)] if self.depth is None else self._recurse(x, start, cache, *self.depth)
        return self.head(torch.stack(answers) if every_step else answers[-1])

    def _f(self, x: Tensor, start: int, cache: KVCache | None) -> Tensor:
        for block in self.blocks:
            x = run_block(block, self.recompute and cache is None, x, start, cache)
        return x

    def _recurse(
        self, x: Tensor, start: int, cache: KVCache | None, cycles: int, latent_steps: int, supervision_steps: int
    ) -> list[Tensor]:
        """Returns the answer y (batch, time, width) after each supervision step."""

        def cycle(y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
            for _ in range(latent_steps):
                z = self._f(z + y + x, start, cache)
            return self._f(y + z, start, cache), z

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
