"""DataModules, the loaders that make any map-style dataset resumable, and the base class for your own raw files.

Each is imported on first use, so that ``prepare`` does not wait for torch.
"""

from typing import TYPE_CHECKING

from ..core.lazy import lazy_exports

if TYPE_CHECKING:
    from .chain_graphs import ChainGraphs
    from .example_files import ExampleFiles
    from .loader import EvalLoader, TrainLoader
    from .market_shards import MarketShards
    from .prepare.file_format import FileFormat
    from .token_files import TokenFiles

__all__ = ["ChainGraphs", "EvalLoader", "ExampleFiles", "FileFormat", "MarketShards", "TokenFiles", "TrainLoader"]

_HOMES = {
    "ChainGraphs": "chain_graphs",
    "EvalLoader": "loader",
    "ExampleFiles": "example_files",
    "FileFormat": "prepare.file_format",
    "MarketShards": "market_shards",
    "TokenFiles": "token_files",
    "TrainLoader": "loader",
}
__getattr__ = lazy_exports(__name__, _HOMES)
