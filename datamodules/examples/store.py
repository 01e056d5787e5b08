"""Opens a folder of prepared examples. docs/formats.md describes its files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...core.errors import require
from ...core.files import read_json
from ...core.run.folder import check_format, shown
from ...core.tokenizer import Tokenizer
from ..loading.data_files import DataFiles

KIND = "litrig-examples"
TOKENS, SCORED, TABLE = "tokens.bin", "scored.bin", "examples.bin"
SPLITS = ("train", "val", "test")
EXAMPLE = np.dtype(
    [
        *[("start", "<i8"), ("length", "<i8"), ("number", "<u4"), ("source", "<u4")],
        *[("corpus", "u1"), ("split", "u1"), ("is_text", "u1")],
    ]
)


class ExampleStore:
    """Holds the table of the examples in memory, and reads their tokens from the disk."""

    def __init__(self, folder: Path) -> None:
        require(folder.exists(), f"--data.path {folder} does not exist.")
        self.folder = folder
        self.meta = read_json(folder / "meta.json") if folder.is_dir() else {}
        require(
            self.meta.get("kind") == KIND,
            f"{folder} holds no examples. First run: litrig prepare chats {folder} --tokenizer MODEL --out DIR",
        )
        check_format(self.meta["format"], folder)
        self._dtype = np.dtype(self.meta["dtype"])
        tokens = sum(self.meta["tokens"].values())
        sizes = {TOKENS: tokens * self._dtype.itemsize, SCORED: tokens}
        sizes[TABLE] = sum(self.meta["examples"].values()) * EXAMPLE.itemsize
        for name in (*sizes, "tokenizer.json"):
            path = folder / name
            is_whole = path.is_file() and path.stat().st_size == sizes.get(name, path.stat().st_size)
            require(is_whole, f"{shown(path)} is missing or cut. Copy or prepare the folder again.")
        self.files = DataFiles([folder / name for name in sizes])
        self.table = np.frombuffer(self.files.read([(2, 0, sizes[TABLE])])[0], EXAMPLE)

    def read_tokenizer(self) -> Tokenizer:
        return Tokenizer.stored((self.folder / "tokenizer.json").read_text(encoding="utf-8"), self.meta)

    def read(self, spans: Sequence[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the ids, and whether each is scored, for each start and length."""
        width = self._dtype.itemsize
        ids = self.files.read([(0, start * width, length * width) for start, length in spans])
        marks = self.files.read([(1, start, length) for start, length in spans])
        return [
            (np.frombuffer(one, self._dtype).astype(np.int64), np.frombuffer(scored, bool))
            for one, scored in zip(ids, marks, strict=True)
        ]

    def place_of(self, row: np.void) -> str:
        """Returns where an example stood, as in "line 3 of chats.jsonl"."""
        source = self.meta["sources"][row["source"]]
        return f"{source['unit'].lower()} {row['number']} of {source['name']}"
