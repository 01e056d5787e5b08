"""Cuts a text into chain graphs, and hangs each fact's tail on the tokens of its head."""

import re
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from ....core.chain_graph import LEAVES, ROOTS
from ....core.tokenizer import Tokenizer
from ...graphs.store import marker_ids

TEXT_ROOTS = ROOTS - 2
_MOST_CARRIED = 32
#: Where to cut, best first: before a definition, at a blank line, at a line's or sentence's end, between words.
_CUTS = (r"\n(?=[ \t]*(?:async def|def|class) )", r"\n[ \t]*\n", r"\n|[.!?](?=\s)", r"\s")


@dataclass(frozen=True)
class Fact:
    """The head is the characters from ``start`` to ``end``; the text states the fact at ``at``."""

    start: int
    end: int
    relation: int
    tail: str
    at: int
    #: What counts as one triple in the report.
    key: Hashable


@dataclass
class Chunk:
    """A graph in the making."""

    roots: list[int]
    line: int = 0
    tails: list[tuple[int, int, int, int, int, list[int]]] = field(default_factory=list)
    _used: dict[int, int] = field(default_factory=dict)

    def hang(self, head: range, relation: int, tokens: Sequence[int]) -> bool:
        """On the head's first token that has room for the whole tail, if one has."""
        root = next((root for root in head if self._used.get(root, 0) + len(tokens) <= LEAVES), None)
        if root is None or not tokens:
            return False
        self._used[root] = self._used.get(root, 0) + len(tokens)
        self.tails.append((root, head.start, head.stop, len(tokens), relation, [*tokens, *[0] * LEAVES][:LEAVES]))
        return True


def covering(offsets: np.ndarray, start: int, end: int) -> range:
    """The tokens that overlap these characters."""
    return range(int(np.searchsorted(offsets[1], start, "right")), int(np.searchsorted(offsets[0], end)))


class Chunker:
    """Every token of a text lands in one chunk. A head that lies before its fact's chunk, as the name of a long
    function does, is repeated at that chunk's start."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._opening, self._closing, _ = marker_ids(tokenizer)
        self._tail_tokens = lru_cache(1 << 16)(self._encode_tail)

    def _encode_tail(self, tail: str) -> list[int]:
        tokens = self.tokenizer.encode(" " + tail).tolist() if len(tail) < 1000 else []
        return tokens if set(tokens).isdisjoint(self.tokenizer.special) else []

    def chunks(self, text: str, facts: Sequence[Fact], tied: set[Hashable], line: int = 1) -> Iterator[Chunk]:
        """Adds to ``tied`` the keys of the facts that found room."""
        ids, offsets = self.tokenizer.encode_with_offsets(text)
        cuts = [np.searchsorted(offsets[1], [m.end() for m in re.finditer(cut, text)], "right") for cut in _CUTS]
        line_ends = np.array([match.start() for match in re.finditer("\n", text)])
        heads = [covering(offsets, fact.start, fact.end) for fact in facts]
        stated = np.maximum(
            [head.stop - 1 for head in heads], np.searchsorted(offsets[1], [f.at for f in facts], "right")
        )
        order = np.argsort(stated, kind="stable")
        stated, start = stated[order], 0

        def between(low: int, high: int) -> list[int]:
            return order[np.searchsorted(stated, low) : np.searchsorted(stated, high)].tolist()

        while start < len(ids):
            room = TEXT_ROOTS - sum(map(len, _carried([heads[n] for n in between(start, start + TEXT_ROOTS)], start)))
            end = len(ids) if start + room >= len(ids) else _cut(cuts, start + room // 3, start + room)
            own = between(start, end)
            chunk, placed = Chunk([self._opening], line + int(np.searchsorted(line_ends, offsets[1][start] - 1))), {}
            for head in _carried([heads[n] for n in own], start):
                placed[head] = range(len(chunk.roots), len(chunk.roots) + len(head))
                chunk.roots += ids[head.start : head.stop]
            shift = len(chunk.roots) - start
            chunk.roots += [*ids[start:end], self._closing]
            placed |= {h: range(h.start + shift, h.stop + shift) for h in (heads[n] for n in own) if h.start >= start}
            self._hang_all(chunk, text, [(facts[n], placed[heads[n]]) for n in own if heads[n] in placed], tied)
            yield chunk
            start = end

    def _hang_all(self, chunk: Chunk, text: str, facts: list[tuple[Fact, range]], tied: set[Hashable]) -> None:
        hung = set()
        # Not in the text's order, or the root that a tail hangs on would tell where to look for it.
        for fact, head in sorted(facts, key=lambda pair: zlib.crc32(f"{pair[0].start} {pair[0].tail}".encode())):
            # A second copy of a triple would give the first away when that is hidden.
            triple = "".join(text[fact.start : fact.end].casefold().split()), fact.relation, fact.tail
            if triple in hung or chunk.hang(head, fact.relation, self._tail_tokens(fact.tail)):
                hung.add(triple)
                tied.add(fact.key)


def _carried(heads: list[range], start: int) -> list[range]:
    carried: list[range] = []
    for head in dict.fromkeys(head for head in heads if head.start < start):
        if sum(map(len, carried)) + len(head) > _MOST_CARRIED:
            break
        carried.append(head)
    return sorted(carried, key=lambda head: head.start)


def _cut(cuts: list[np.ndarray], earliest: int, latest: int) -> int:
    for places in cuts:
        before = places[: np.searchsorted(places, latest, "right")]
        if len(before) and before[-1] >= earliest:
            return int(before[-1])
    return latest
