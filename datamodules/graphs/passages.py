"""Reads the text and the triples of each prepared graph, and makes batches of them for extraction."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.errors import require
from ...core.tokenizer import Tokenizer
from ...core.triples import Passage, Triple
from ...core.triples.encoding import EncodedPassage, collate_passages
from ..loading.data_files import DataFiles

PASSAGES = "passages.jsonl"
#: Where each line of that file ends, in bytes.
PASSAGE_ENDS = "passages.bin"


class StoredPassage(NamedTuple):
    passage: Passage
    #: For each of the graph's records in tails.bin: its head's id, and whether its tail stands in the text.
    leaves: list[tuple[int, bool]]

    def line(self) -> bytes:
        record = {"text": self.passage.text, "triples": self.passage.triples, "leaves": self.leaves}
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> "StoredPassage":
        record = json.loads(line)
        triples = [
            Triple(head, relation, tail, list(map(tuple, head_mentions)), list(map(tuple, tail_mentions)))
            for head, relation, tail, head_mentions, tail_mentions in record["triples"]
        ]
        return cls(Passage(record["text"], triples), record["leaves"])


class PassageStore:
    """Opens the passages of a prepared folder, which are numbered as its ``count`` graphs are."""

    def __init__(self, folder: Path, count: int) -> None:
        lines, ends = folder / PASSAGES, folder / PASSAGE_ENDS
        self._ends = np.fromfile(ends, "<u8") if ends.exists() else np.zeros(0)
        is_intact = len(self._ends) == count and lines.exists() and lines.stat().st_size == self._ends[-1]
        require(is_intact, f"{lines} or {ends.name} is missing or truncated. Copy or prepare the folder again.")
        self.files = DataFiles([lines])

    def read(self, numbers: Iterable[int]) -> list[StoredPassage]:
        ranges = [(int(self._ends[number - 1]) if number else 0, int(self._ends[number])) for number in numbers]
        return list(map(StoredPassage.from_line, self.files.read([(0, start, end - start) for start, end in ranges])))


def passage_batch(passages: Sequence[Passage], tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    """Returns the inputs and the targets of extraction. docs/graph-data.md lists their keys."""
    encoded = [EncodedPassage(passage.text, tokenizer) for passage in passages]
    mentions: list[list[tuple[int, int]]] = []
    links = set()
    for row, (passage, encoding) in enumerate(zip(passages, encoded, strict=True)):
        numbers: dict[tuple[int, int], int] = {}
        for triple in passage.triples:
            heads, tails = (
                [numbers.setdefault(roots, len(numbers)) for roots in map(encoding.roots_of, spans) if roots]
                for spans in (triple.head_mentions, triple.tail_mentions)
            )
            links |= {(row, head, tail, triple.relation) for head in heads for tail in tails if head != tail}
        mentions.append(list(numbers))
    most = max(1, *map(len, mentions))
    return collate_passages(encoded) | {
        "mentions": np.array([spans + [(-1, -1)] * (most - len(spans)) for spans in mentions], dtype=np.int64),
        "links": np.array(sorted(links), dtype=np.int64).reshape(-1, 4),
    }
