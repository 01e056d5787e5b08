"""Reads .pt files of dense chain graphs, which store all 1,024 slots of a graph and the positions of its triples."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fsspec.core import url_to_fs

from ....core.chain_graph import LEAVES, ROOTS
from ....core.errors import UserError, first_line, require
from ....core.run.reading import UNREADABLE
from ....core.tokenizer import Tokenizer
from .chunks import Chunk
from .python_facts import RELATIONS

SLOTS = ROOTS * (1 + LEAVES)
MAX_RELATIONS = 1000
#: This many graphs of each file are decoded, to check that the tokenizer is the one that made them.
_CHECKED_GRAPHS = 50


class DenseGraph(NamedTuple):
    chunk: Chunk
    #: The source file that its metadata names, if any.
    source: str | None
    #: Its code or, if it has none, its ids as text. It decides the split of a graph with no source.
    text: str


def _load(name: str) -> list[Any]:
    import torch

    system, path = url_to_fs(name)
    try:
        with system.open(path, "rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except UNREADABLE as error:
        raise UserError(
            f"{name} is damaged, or holds more than plain values; litrig runs no code from a file."
        ) from error
    graphs = content.get("chain_graphs") if isinstance(content, dict) else None
    require(isinstance(graphs, list) and graphs, f"{name} has no chain_graphs.")
    return graphs  # type: ignore[return-value]


def _integers(values: Any) -> list[int]:
    """Converts a tensor, an array or a list."""
    return [int(value) for value in (values.tolist() if hasattr(values, "tolist") else values)]


def _first_consecutive(positions: list[int]) -> range:
    """Returns the first position and those that follow it without a gap: 3, 4 of [3, 4, 9]."""
    first = positions[0]
    length = next((index for index, position in enumerate(positions) if position != first + index), len(positions))
    return range(first, first + length)


class DenseGraphs:
    """Converts the graphs of .pt files to chunks. Relations keep the files' ids, unless ``relations`` lists them."""

    def __init__(self, tokenizer: Tokenizer, relations: Sequence[str] | None) -> None:
        self.tokenizer = tokenizer
        self._given_relations = relations
        self._relation_ids: dict[str, int] = {}
        #: How many triples have been read, and how many of them fitted into their graph.
        self.triples = 0
        self.attached = 0

    @property
    def relations(self) -> list[str]:
        """Returns the names by id, with a placeholder for each id that no triple has used."""
        if self._given_relations:
            return list(self._given_relations)
        names = {index: name for name, index in self._relation_ids.items()}
        return [names.get(index, f"unused_{index}") for index in range(max(names, default=-1) + 1)]

    def read(self, name: str) -> Iterator[DenseGraph]:
        graphs = _load(name)
        spells_code = []
        for index, graph in enumerate(graphs):
            try:
                chunk = self._chunk(graph)
                code = str(graph.get("code") or "")
                source = (graph.get("metadata") or {}).get("file")
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
                raise UserError(f"Cannot use graph {index} of {name}: {cause}.") from error
            if index < _CHECKED_GRAPHS and code:
                spells_code.append(self._spells(chunk.roots, code))
            if index + 1 == min(len(graphs), _CHECKED_GRAPHS):
                require(
                    sum(spells_code) >= len(spells_code) / 2,
                    f"Under this tokenizer the ids in {name} do not spell its code. Give the --tokenizer that made it.",
                )
            yield DenseGraph(chunk, str(source) if source else None, code or str(chunk.roots))

    def _spells(self, ids: list[int], code: str) -> bool:
        """Returns whether the ids decode to a part of the code, apart from whitespace and a character cut in two."""
        text = self.tokenizer.decode([token for token in ids if token not in self.tokenizer.special])
        return "".join(text.split()).strip("\ufffd") in "".join(code.split())

    def _chunk(self, graph: dict[str, Any]) -> Chunk:
        ids = _integers(graph["input_ids"])
        in_use = _integers(graph["attention_mask"])
        require(len(ids) == len(in_use) == SLOTS, f"it has {len(ids)} slots, not {SLOTS}")
        require(
            min(ids) >= 0 and max(ids) < self.tokenizer.vocab_size,
            f"its ids run from {min(ids)} to {max(ids)}, outside the vocabulary of {self.tokenizer.vocab_size}. "
            "Give the --tokenizer that made it",
        )
        root_count = sum(map(bool, in_use[:ROOTS]))
        require(root_count and all(in_use[:root_count]), "its roots are empty, or have padding before their end")
        chunk = Chunk(ids[:root_count])
        in_chunk = set()
        for triple in graph["triples"]:
            relation = self._relation_id(triple)
            head_slots = _integers(triple["head_pos"])
            tail_slots = _integers(triple["tail_pos"])
            require(
                all(0 <= slot < root_count for slot in head_slots),
                f"the head_pos {head_slots} is outside its {root_count} roots",
            )
            require(
                all(0 <= slot < SLOTS and in_use[slot] for slot in tail_slots),
                f"the tail_pos {tail_slots} is outside its live slots",
            )
            self.triples += 1
            if head_slots and tail_slots:
                tokens = [
                    ids[slot] for slot in _first_consecutive(tail_slots) if ids[slot] not in self.tokenizer.special
                ]
                key = (str(triple.get("head", head_slots)), relation, str(triple.get("tail", tokens)))
                if key in in_chunk or chunk.hang(_first_consecutive(head_slots), relation, tokens):
                    in_chunk.add(key)
                    self.attached += 1
        return chunk

    def _relation_id(self, triple: dict[str, Any]) -> int:
        """Returns the id to store for a triple's relation, after checking that names and ids pair up one to one."""
        name = str(triple["relation"]).lower()
        file_id = int(triple["relation_id"])
        limit = len(RELATIONS) if name in RELATIONS else MAX_RELATIONS
        require(0 <= file_id < limit, f"the relation {name!r} has the unknown id {file_id}")
        if name in self._relation_ids:
            is_consistent = self._relation_ids[name] == file_id
        else:
            is_consistent = file_id not in self._relation_ids.values()
        require(is_consistent, f"the relation {name!r} with the id {file_id} contradicts the graphs before it")
        self._relation_ids[name] = file_id
        given = self._given_relations
        if given is None:
            return file_id
        require(name in given, f"it has the unknown relation {name!r}. Known: {', '.join(given)}")
        return given.index(name)
