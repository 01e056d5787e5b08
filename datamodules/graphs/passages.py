"""Reads the text and the triples of each prepared graph, and makes batches of them for extraction."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.errors import require
from ...core.tokenizer import Tokenizer
from ...core.triples import Passage, Span, Triple
from ...core.triples.encoding import EncodedPassage, collate_passages
from ...core.triples.values import kind_of
from ..loading.data_files import DataFiles

PASSAGES = "passages.jsonl"
#: Where each line of that file ends, in bytes.
PASSAGE_ENDS = "passages.bin"
_MAX_MENTIONS_PER_ROLE = 2000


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


def _role(triple: Triple, is_tail: bool, mention: str) -> str:
    return f"{triple.relation} {'tail' if is_tail else 'head'} {kind_of(mention)}"


def _roles(passage: Passage) -> Iterable[tuple[str, str, list[Span]]]:
    """Yields the name, the role and the mentions of each head and tail that the text has."""
    for triple in passage.triples:
        for is_tail, (name, spans) in enumerate(
            [(triple.head, triple.head_mentions), (triple.tail, triple.tail_mentions)]
        ):
            if spans:
                yield name, _role(triple, bool(is_tail), passage.text[slice(*spans[0])]), spans


def mentions_by_role(passages: Iterable[Passage]) -> dict[str, list[str]]:
    """Returns mentions.json: what stands as the head or the tail of each relation, with dates and numbers apart."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for passage in passages:
        for _, role, spans in _roles(passage):
            if len(found[role]) < _MAX_MENTIONS_PER_ROLE:
                found[role][passage.text[slice(*spans[0])]] = None
    return {role: list(mentions) for role, mentions in found.items()}


class NameSwapper:
    """Swaps a passage's names for others, so that a model learns from the wording and not from who is meant."""

    def __init__(self, mentions: dict[str, list[str]], rate: float) -> None:
        self.rate = rate
        self._by_role = mentions
        by_kind: dict[str, set[str]] = defaultdict(set)
        for role, texts in mentions.items():
            by_kind[role.split()[-1]].update(texts)
        self._by_kind = {kind: sorted(texts) for kind, texts in by_kind.items()}

    def swap(self, passage: Passage, random: np.random.Generator) -> Passage:
        """Returns the passage with other mentions. Its triples keep their names."""
        names = {name: (role, spans) for name, role, spans in _roles(passage)}
        spans = [span for _, _, mentions in _roles(passage) for span in mentions]
        replacements: dict[Span, str] = {}
        for role, mentions in names.values():
            if random.random() < self.rate and not any(_overlap(one, other) for one in mentions for other in spans):
                replacements |= dict.fromkeys(mentions, self._draw(role, random))
        return _replaced(passage, replacements)

    def _draw(self, role: str, random: np.random.Generator) -> str:
        alike = self._by_role[role]
        # The fewer names a role has, the sooner they are learned by heart, and the more often it takes any other.
        pool = alike if random.random() < len(alike) / (len(alike) + 8) else self._by_kind[role.split()[-1]]
        return pool[random.integers(len(pool))]


def _overlap(one: Span, other: Span) -> bool:
    return one != other and one[0] < other[1] and other[0] < one[1]


def _replaced(passage: Passage, replacements: dict[Span, str]) -> Passage:
    text = passage.text
    for (start, end), new in sorted(replacements.items(), reverse=True):
        text = text[:start] + new + text[end:]

    def moved(spans: list[Span]) -> list[Span]:
        def shift(position: int) -> int:
            return sum(len(new) - (end - start) for (start, end), new in replacements.items() if end <= position)

        return [(start + shift(start), end + shift(end)) for start, end in spans]

    triples = [
        Triple(head, relation, tail, moved(head_mentions), moved(tail_mentions))
        for head, relation, tail, head_mentions, tail_mentions in passage.triples
    ]
    return Passage(text, triples)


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
