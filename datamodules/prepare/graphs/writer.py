"""Writes chunks as the files that :class:`~...graphs.store.GraphStore` reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ....core.files import digest, write_json
from ....core.tokenizer import Tokenizer
from ....core.triples import Passage, Triple, head_id, stands_in
from ....core.triples.lexicon import Lexicon
from ...graphs.augmentation import mentions_by_role
from ...graphs.baselines import count_training_split
from ...graphs.passages import PASSAGE_ENDS, PassageStore, StoredPassage
from ...graphs.store import GRAPH, KIND, SPLITS, GraphStore, tail_type
from ..token_folder import id_type, write_description
from .chunks import Chunk


class _GraphRecord(NamedTuple):
    """One record of :data:`~...graphs.store.GRAPH`."""

    roots_end: int
    tails_end: int
    source: int
    line: int
    split: int = 0


class GraphWriter:
    """Streams graphs to the open files ``roots``, ``tails`` and, if there is one, ``passages``.

    Their splits are assigned at the end.
    """

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, roots: IO[bytes], tails: IO[bytes], passages: IO[bytes] | None
    ) -> None:
        self.folder = folder
        self.tokenizer = tokenizer
        self._roots_file = roots
        self._tails_file = tails
        self._passages_file = passages
        self._passage_ends: list[int] = []
        self._dtype = id_type(tokenizer)
        self._root_count = 0
        self._tail_count = 0
        self._graphs: list[_GraphRecord] = []
        self._source_ids: dict[str, int] = {}
        #: For each graph, the digest of its file, and that of its own text. Graphs with one digest stay in one split.
        self.file_digests: list[str] = []
        self.text_digests: list[str] = []
        #: For each graph with a passage, the ids of its heads.
        self.heads: list[set[int]] = []

    def add(self, chunk: Chunk, source: str, file_digest: str, text_digest: str | None = None) -> None:
        roots = np.array(chunk.roots, self._dtype).tobytes()
        self._roots_file.write(roots)
        self._tails_file.write(np.array(chunk.tails, tail_type(self._dtype)).tobytes())
        self._root_count += len(chunk.roots)
        self._tail_count += len(chunk.tails)
        source_id = self._source_ids.setdefault(source, len(self._source_ids))
        self._graphs.append(_GraphRecord(self._root_count, self._tail_count, source_id, chunk.line))
        self.file_digests.append(file_digest)
        self.text_digests.append(text_digest or digest(roots))

    def add_passage(self, chunk: Chunk, text: str, triples: list[Triple]) -> None:
        """Adds the passage of the graph that was added last. ``text`` is the one that the chunk was cut from."""
        if self._passages_file is None:
            return
        own_text = text[slice(*chunk.span)]
        leaves = [(head_id(fact.names_in(text)[0]), stands_in(fact.tail, own_text)) for fact in chunk.hung]
        self._passages_file.write(StoredPassage(Passage(own_text, triples), leaves).line())
        self._passage_ends.append(self._passages_file.tell())
        self.heads.append({head for head, _ in leaves} | {head_id(triple.head) for triple in triples})

    def finish_passages(self, splits: list[str], relations: list[str], is_code: bool) -> None:
        """Writes the passages' index, and what their training split shows of names."""
        assert self._passages_file is not None
        self._passages_file.flush()
        np.array(self._passage_ends, "<u8").tofile(self.folder / PASSAGE_ENDS)
        store = PassageStore(self.folder, len(splits))
        numbers = [number for number, split in enumerate(splits) if split == "train"]

        def training_passages() -> Iterator[Passage]:
            return (store.read([number])[0].passage for number in numbers)

        heads = set() if is_code else {head for number in numbers for head in self.heads[number]}
        write_json(self.folder / "lexicon.json", Lexicon.learn(training_passages(), relations, heads, is_code).record)
        write_json(self.folder / "mentions.json", {} if is_code else mentions_by_role(training_passages()))

    def finish(self, splits: list[str], report: dict[str, Any]) -> dict[str, Any]:
        """Writes the remaining files, given each graph's split. Returns meta.json, which includes the ``report``."""
        self._roots_file.flush()
        self._tails_file.flush()
        graphs = np.array(self._graphs, GRAPH)
        graphs["split"] = [SPLITS.index(split) for split in splits]
        graphs.tofile(self.folder / "graphs.bin")
        records = {"graphs": len(graphs), "roots": self._root_count, "tails": self._tail_count}
        split_sizes = {split: splits.count(split) for split in SPLITS if split in splits}
        meta = write_description(self.folder, KIND, self.tokenizer, records=records, graphs=split_sizes, **report)
        write_json(self.folder / "sources.json", list(self._source_ids))
        write_json(self.folder / "counts.json", count_training_split(GraphStore(self.folder), self.tokenizer))
        return meta
