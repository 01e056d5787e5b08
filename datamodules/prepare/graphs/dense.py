"""Reads .pt files of dense chain graphs: 1,024 slots each, with their triples' positions."""

from collections.abc import Iterator, Sequence
from typing import Any

from fsspec.core import url_to_fs

from ....core.chain_graph import LEAVES, ROOTS
from ....core.errors import UserError, first_line, require
from ....core.run.reading import UNREADABLE
from ....core.tokenizer import Tokenizer
from .chunks import Chunk
from .python_facts import RELATIONS

SLOTS = ROOTS * (1 + LEAVES)
MAX_RELATIONS = 1000
_CHECKED_GRAPHS = 50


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
    return [int(value) for value in (values.tolist() if hasattr(values, "tolist") else values)]


def _run(places: list[int]) -> range:
    """The first of the places, and those that follow it without a gap."""
    length = next((number for number, place in enumerate(places) if place != places[0] + number), len(places))
    return range(places[0], places[0] + length)


class DenseGraphs:
    """Relation ids are the files' own, unless ``relations`` gives the names in another order."""

    def __init__(self, tokenizer: Tokenizer, relations: Sequence[str] | None) -> None:
        self.tokenizer, self._given = tokenizer, relations
        self._ids: dict[str, int] = {}
        self.triples = self.tied = 0

    @property
    def relations(self) -> list[str]:
        names = {number: name for name, number in self._ids.items()}
        return list(self._given or [names.get(n, f"unused_{n}") for n in range(max(names, default=-1) + 1)])

    def read(self, name: str) -> Iterator[tuple[Chunk, str | None, str]]:
        """Each graph, with the file that it names as its source, if it does, and its text."""
        graphs, matches = _load(name), []
        for number, graph in enumerate(graphs):
            try:
                chunk, code = self._chunk(graph), str(graph.get("code") or "")
                source = (graph.get("metadata") or {}).get("file")
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
                raise UserError(f"Cannot use graph {number} of {name}: {cause}.") from error
            if number < _CHECKED_GRAPHS and code:
                text = self.tokenizer.decode([token for token in chunk.roots if token not in self.tokenizer.special])
                matches.append("".join(text.split()).strip("\ufffd") in "".join(code.split()))
            if number + 1 == min(len(graphs), _CHECKED_GRAPHS):
                require(
                    2 * sum(matches) >= len(matches),
                    f"Under this tokenizer the ids in {name} do not spell its code. Give the --tokenizer that made it.",
                )
            yield chunk, source and str(source), code or str(chunk.roots)

    def _chunk(self, graph: Any) -> Chunk:
        ids, live = _integers(graph["input_ids"]), _integers(graph["attention_mask"])
        require(len(ids) == len(live) == SLOTS, f"it has {len(ids)} slots, not {SLOTS}")
        require(
            min(ids) >= 0 and max(ids) < self.tokenizer.vocab_size,
            f"its ids run from {min(ids)} to {max(ids)}, outside the vocabulary of {self.tokenizer.vocab_size}. "
            "Give the --tokenizer that made it",
        )
        count = sum(map(bool, live[:ROOTS]))
        require(count and all(live[:count]), "its roots are empty, or have padding before their end")
        chunk, hung = Chunk(ids[:count]), set()
        for triple in graph["triples"]:
            relation = self._relation(triple)
            heads, tails = _integers(triple["head_pos"]), _integers(triple["tail_pos"])
            require(all(0 <= place < count for place in heads), f"the head_pos {heads} is outside its {count} roots")
            require(all(0 <= p < SLOTS and live[p] for p in tails), f"the tail_pos {tails} is outside its live slots")
            self.triples += 1
            if heads and tails:
                tokens = [ids[place] for place in _run(tails) if ids[place] not in self.tokenizer.special]
                key = str(triple.get("head", heads)), relation, str(triple.get("tail", tokens))
                if key in hung or chunk.hang(_run(heads), relation, tokens):
                    hung.add(key)
                    self.tied += 1
        return chunk

    def _relation(self, triple: Any) -> int:
        name, number = str(triple["relation"]).lower(), int(triple["relation_id"])
        limit = len(RELATIONS) if name in RELATIONS else MAX_RELATIONS
        require(0 <= number < limit, f"the relation {name!r} has the unknown id {number}")
        other = self._ids.get(name, number) != number or (name not in self._ids and number in self._ids.values())
        require(not other, f"the relation {name!r} with the id {number} contradicts the graphs before it")
        self._ids[name] = number
        if self._given is None:
            return number
        require(name in self._given, f"it has the unknown relation {name!r}. Known: {', '.join(self._given)}")
        return self._given.index(name)
