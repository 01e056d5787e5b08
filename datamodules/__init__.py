"""DataModules, and the loaders that make any map-style dataset resumable.

Each is imported on first use, so that ``prepare`` does not wait for torch.
"""

from typing import TYPE_CHECKING

from ..core.lazy import lazy_exports

if TYPE_CHECKING:
    from .chain_graphs import ChainGraphs
    from .loader import EvalLoader, TrainLoader
    from .market_shards import MarketShards
    from .token_files import TokenFiles

__all__ = ["ChainGraphs", "EvalLoader", "MarketShards", "TokenFiles", "TrainLoader"]

_HOMES = {"ChainGraphs": "chain_graphs", "MarketShards": "market_shards", "TokenFiles": "token_files"}
__getattr__ = lazy_exports(__name__, _HOMES | {"EvalLoader": "loader", "TrainLoader": "loader"})
