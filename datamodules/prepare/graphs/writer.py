"""Writes chunks as the files that :class:`~..graph_store.GraphStore` reads."""

from pathlib import Path
from typing import IO, Any

import numpy as np

from ....core.files import write_json
from ....core.tokenizer import Tokenizer
from ...graphs.baselines import count_training_split
from ...graphs.store import GRAPH, KIND, SPLITS, GraphStore, tail_type
from ..splits import digest
from ..token_folder import id_type, write_description
from .chunks import Chunk


class GraphWriter:
    def __init__(self, folder: Path, tokenizer: Tokenizer, roots: IO[bytes], tails: IO[bytes]) -> None:
        self.folder, self.tokenizer, self._roots, self._tails = folder, tokenizer, roots, tails
        self._dtype = id_type(tokenizer)
        self._records = {"graphs": 0, "roots": 0, "tails": 0}
        self._graphs: list[tuple[int, int, int, int, int]] = []
        self._sources: dict[str, int] = {}
        #: For each graph, the digest of its file, and of its own text. Graphs with one digest stay in one split.
        self.by_file: list[str] = []
        self.by_text: list[str] = []

    def add(self, chunk: Chunk, source: str, file_digest: str, text_digest: str | None = None) -> None:
        roots, records = np.array(chunk.roots, self._dtype).tobytes(), self._records
        self._roots.write(roots)
        self._tails.write(np.array(chunk.tails, tail_type(self._dtype)).tobytes())
        for name, count in (("graphs", 1), ("roots", len(chunk.roots)), ("tails", len(chunk.tails))):
            records[name] += count
        number = self._sources.setdefault(source, len(self._sources))
        self._graphs.append((records["roots"], records["tails"], number, chunk.line, 0))
        self.by_file.append(file_digest)
        self.by_text.append(text_digest or digest(roots))

    def finish(self, splits: list[str], report: dict[str, Any]) -> dict[str, Any]:
        """Given each graph's split; returns meta.json."""
        self._roots.flush()
        self._tails.flush()
        graphs = np.array(self._graphs, GRAPH)
        graphs["split"] = [SPLITS.index(split) for split in splits]
        graphs.tofile(self.folder / "graphs.bin")
        counts = {split: splits.count(split) for split in SPLITS if split in splits}
        meta = write_description(self.folder, KIND, self.tokenizer, records=self._records, graphs=counts, **report)
        write_json(self.folder / "sources.json", list(self._sources))
        write_json(self.folder / "counts.json", count_training_split(GraphStore(self.folder), self.tokenizer))
        return meta
