"""What the features of a bar are, and what they would be if its prices were turned upside down."""

import torch
from torch import Tensor

#: The names of a bar's features, in the order in which ``MarketShards`` gives them.
FEATURE_NAMES = (
    *("return", "direction", "open", "high", "low", "volatility", "volume"),
    *("gap", "time_sin", "time_cos", "masked"),
)


def mirrored(features: Tensor) -> Tensor:
    """Returns the features (..., features) of the inverse prices: each move is reversed, and highs become lows."""
    moves, high, low, others = features.tensor_split(
        [FEATURE_NAMES.index(name) for name in ("high", "low", "volatility")], -1
    )
    return torch.cat([-moves, -low, -high, others], dim=-1)
