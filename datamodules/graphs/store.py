"""Reads prepared chain graphs from three files, which hold no padding. See docs/formats.md."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.chain_graph import LEAVES
from ...core.errors import require
from ...core.files import read_json
from ...core.run.folder import check_format
from ..loading.data_files import DataFiles

KIND = "litrig-graphs"
SPLITS = ("train", "val", "test")
_READ_BY_GRAPH = ("roots", "tails")
#: A record of graphs.bin. ``roots`` and ``tails`` say where the graph's records end in the other two files.
GRAPH = np.dtype([("roots", "<u8"), ("tails", "<u8"), ("source", "<u4"), ("line", "<u4"), ("split", "u1")])


def tail_type(token_dtype: str) -> np.dtype:
    """Returns the type of a record of tails.bin, which is one triple.

    The head is the roots from ``head_start`` to before ``head_end``. The tail is the first ``length`` of the
    ``tokens``, and they are leaves of ``root``, which is one of the head's roots.
    """
    positions = [(name, "u1") for name in ("root", "head_start", "head_end", "length")]
    return np.dtype([*positions, ("relation", "<u2"), ("tokens", token_dtype, LEAVES)])


@dataclass
class Graph:
    #: The text's token ids, (roots,).
    roots: np.ndarray
    #: Records of :func:`tail_type`, (triples,).
    tails: np.ndarray
    #: Where each of them stands among the graph's stored records, if they were shuffled.
    order: np.ndarray | None = None


def holds_graphs(folder: Path) -> bool:
    meta = read_json(folder / "meta.json") if folder.is_dir() else {}
    return isinstance(meta, dict) and meta.get("kind") == KIND


class GraphStore:
    """Opens a folder that ``prepare graphs`` made. ``store[index]`` is one graph."""

    def __init__(self, folder: Path) -> None:
        require(holds_graphs(folder), f"{folder} holds no graphs. First run: litrig prepare graphs {folder} --out DIR")
        self.folder = folder
        self.meta = read_json(folder / "meta.json")
        check_format(self.meta["format"], folder)
        self._types = {"graphs": GRAPH, "roots": np.dtype(self.meta["dtype"]), "tails": tail_type(self.meta["dtype"])}
        for name, count in self.meta["records"].items():
            path = folder / f"{name}.bin"
            is_intact = path.exists() and path.stat().st_size == count * self._types[name].itemsize
            require(is_intact, f"{path} is missing or truncated. Copy or prepare the folder again.")
        self._index_file = DataFiles([folder / "graphs.bin"])
        self._files = DataFiles([folder / f"{name}.bin" for name in _READ_BY_GRAPH])
        #: The records that are held in memory. Those of ``roots`` and ``tails`` are read graph by graph.
        self.arrays = {"graphs": self._index_file.guarded(lambda: np.fromfile(folder / "graphs.bin", GRAPH), [0])}

    @property
    def digest(self) -> str:
        """Identifies the content of the roots and the tails."""
        return self._files.digest

    def require_unchanged(self) -> None:
        """Raises a UserError if a file has changed since the store was opened."""
        self._files.require_unchanged()
        self._index_file.require_unchanged()

    def read(self, name: str) -> Any:
        """Returns the content of one of the folder's JSON files."""
        require((self.folder / name).exists(), f"{self.folder / name} is missing. Copy or prepare the folder again.")
        return json.loads((self.folder / name).read_bytes())

    def numbers(self, split: str) -> np.ndarray:
        """Returns the indices of a split's graphs."""
        return np.flatnonzero(self.arrays["graphs"]["split"] == SPLITS.index(split))

    def __getitem__(self, index: int) -> Graph:
        return self.graphs(np.array([index]))[0]

    def graphs(self, indices: np.ndarray) -> list[Graph]:
        """Reads several graphs at once."""
        pairs = zip(self._records_of(indices, "roots"), self._records_of(indices, "tails"), strict=True)
        return [Graph(roots.astype(np.int64), tails) for roots, tails in pairs]

    def _records_of(self, indices: np.ndarray, name: str) -> list[np.ndarray]:
        dtype = self._types[name]
        ends = self.arrays["graphs"][name]
        starts = np.where(indices, ends[indices - 1], 0)
        offsets = (starts * dtype.itemsize).tolist()
        sizes = ((ends[indices] - starts) * dtype.itemsize).tolist()
        file_index = _READ_BY_GRAPH.index(name)
        parts = self._files.read([(file_index, offset, size) for offset, size in zip(offsets, sizes, strict=True)])
        return [np.frombuffer(part, dtype) for part in parts]
