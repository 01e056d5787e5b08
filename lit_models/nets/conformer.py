"""A Conformer (Gulati et al. 2020) over a window of bars, with heads on its last position."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import Rotary, SelfAttention, run_block


def _feed_forward(width: int, inner: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, inner), nn.SiLU(), nn.Dropout(dropout), nn.Linear(inner, width)
    )


class ConvolutionModule(nn.Module):
    """Applies a gated linear unit and a depthwise convolution over time to (batch, time, width)."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 2 * width)
        self.depthwise = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width)
        # The paper's BatchNorm would let a window see the batch's other windows, some of which lie in its future.
        self.step_norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = F.glu(self.expand(self.norm(x)))
        x = self.depthwise(x.mT).mT  # Conv1d takes (batch, width, time)
        return self.project(F.silu(self.step_norm(x)))


class ConformerBlock(nn.Module):
    """Applies attention and a convolution, between two half-weighted feed-forwards, to (batch, time, width)."""

    def __init__(self, width: int, heads: int, inner: int, kernel: int, dropout: float, rotary: Rotary) -> None:
        super().__init__()
        self.first_half = _feed_forward(width, inner, dropout)
        self.attention_norm = nn.LayerNorm(width)
        # Every bar of a window is in the past, so each may see all the others.
        self.attention = SelfAttention(width, heads, bias=True, dropout=0.0, rotary=rotary, causal=False)
        self.convolution = ConvolutionModule(width, kernel)
        self.second_half = _feed_forward(width, inner, dropout)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + 0.5 * self.dropout(self.first_half(x))
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        x = x + self.dropout(self.convolution(x))
        return self.norm(x + 0.5 * self.dropout(self.second_half(x)))


class ConformerNet(nn.Module):
    """Forecasts from a window of bars. :class:`~..conformer.Conformer` explains the arguments."""

    def __init__(
        self,
        features: int,
        lookback: int,
        horizons: int,
        layers: int,
        heads: int,
        width: int,
        inner: int,
        kernel: int,
        dropout: float,
        recompute: bool,
        quantiles: Sequence[float] = (),
    ) -> None:
        super().__init__()
        self.recompute = recompute
        rotary = Rotary(width // heads, lookback)
        self.embed = nn.Linear(features, width)
        self.blocks = nn.ModuleList(ConformerBlock(width, heads, inner, kernel, dropout, rotary) for _ in range(layers))
        self.return_head = nn.Linear(width, horizons)
        self.direction_head = nn.Linear(width, horizons)
        # The first forecast is the trivial one: no move, and even odds.
        for parameter in (*self.return_head.parameters(), *self.direction_head.parameters()):
            nn.init.zeros_(parameter)
        self.quantile_head = nn.Linear(width, horizons * len(quantiles)) if quantiles else None
        if self.quantile_head is not None:
            # The first quantiles are those of a random walk.
            nn.init.zeros_(self.quantile_head.weight)
            with torch.no_grad():
                self.quantile_head.bias.copy_(torch.special.ndtri(torch.tensor(quantiles)).repeat(horizons))

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """Maps features (batch, lookback, features) to returns and logits of a rise, each (batch, horizons).

        With a quantile head, the quantiles (batch, horizons, quantiles) follow. They are sorted, so that none cross.
        """
        x = self.embed(features.to(self.embed.weight.dtype))
        for block in self.blocks:
            x = run_block(block, self.recompute, x)
        returns, logits = self.return_head(x[:, -1]).float(), self.direction_head(x[:, -1]).float()
        if self.quantile_head is None:
            return returns, logits
        return returns, logits, self.quantile_head(x[:, -1]).float().view(*returns.shape, -1).sort().values
