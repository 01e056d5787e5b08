"""Chain graphs on disk: only the live slots, in three memory-mapped files."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...core.chain_graph import LEAVES
from ...core.errors import require
from ...core.files import read_json
from ...core.run.folder import check_format
from ...core.tokenizer import Tokenizer

KIND = "litrig-graphs"
SPLITS = ("train", "val", "test")
#: ``roots`` and ``tails`` are where the graph's records end.
GRAPH = np.dtype([("roots", "<u8"), ("tails", "<u8"), ("source", "<u4"), ("line", "<u4"), ("split", "u1")])


def tail_type(token: str) -> np.dtype:
    """A triple: its tail's ``tokens`` hang on ``root``, one of the roots from ``head_start`` to before ``head_end``."""
    places = [(name, "u1") for name in ("root", "head_start", "head_end", "length")]
    return np.dtype([*places, ("relation", "<u2"), ("tokens", token, LEAVES)])


@dataclass
class Graph:
    roots: np.ndarray
    tails: np.ndarray


def holds_graphs(folder: Path) -> bool:
    meta = read_json(folder / "meta.json") if folder.is_dir() else {}
    return isinstance(meta, dict) and meta.get("kind") == KIND


def marker_ids(tokenizer: Tokenizer) -> list[int]:
    """The ids that open a text, close it, and mask a token."""
    names = ("<s>", "</s>", "<mask>")
    require(
        all(name in tokenizer.vocabulary for name in names),
        "GraphMERT needs a tokenizer with <s>, </s> and <mask>, as RoBERTa's has. Give another, or bpe.",
    )
    return [tokenizer.vocabulary[name] for name in names]


class GraphStore:
    """A folder that ``prepare graphs`` made."""

    def __init__(self, folder: Path) -> None:
        require(holds_graphs(folder), f"{folder} holds no graphs. First run: litrig prepare graphs {folder} --out DIR")
        self.folder, self.meta = folder, read_json(folder / "meta.json")
        check_format(self.meta["format"], folder)
        self._types = {"graphs": GRAPH, "roots": np.dtype(self.meta["dtype"]), "tails": tail_type(self.meta["dtype"])}
        for name, count in self.meta["records"].items():
            path = folder / f"{name}.bin"
            is_intact = path.exists() and path.stat().st_size == count * self._types[name].itemsize
            require(is_intact, f"{path} is missing or truncated. Copy or prepare the folder again.")

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a memory map for a spawned worker would copy the whole file.
        return {name: value for name, value in self.__dict__.items() if name != "arrays"}

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(np.memmap(self.folder / f"{name}.bin", t, "r")) for name, t in self._types.items()}

    def read(self, name: str) -> Any:
        require((self.folder / name).exists(), f"{self.folder / name} is missing. Copy or prepare the folder again.")
        return json.loads((self.folder / name).read_bytes())

    def numbers(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.arrays["graphs"]["split"] == SPLITS.index(split))

    def __getitem__(self, number: int) -> Graph:
        ends = self.arrays["graphs"]
        parts = [self.arrays[n][ends[n][number - 1] if number else 0 : ends[n][number]] for n in ("roots", "tails")]
        return Graph(parts[0].astype(np.int64), parts[1])
