"""Cuts a text into chain graphs, and attaches each triple's tail to the tokens of its head, as leaves."""

import re
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ....core.chain_graph import LEAVES
from ....core.tokenizer import Tokenizer
from ....core.triples import Span
from ....core.triples.encoding import TEXT_ROOTS, covering, marker_ids

#: The most tokens of earlier heads that are repeated at a chunk's start.
_MAX_REPEATED_TOKENS = 32
# A longer tail cannot fit its leaves, so it is not even tokenized.
_MAX_TAIL_CHARACTERS = 1000
#: Where to cut, best first: before a definition, at a blank line, at a line's or sentence's end, between words.
_CUT_PATTERNS = (r"\n(?=[ \t]*(?:async def|def|class) )", r"\n[ \t]*\n", r"\n|[.!?](?=\s)", r"\s")
#: The same, but no sentence ends with an initial or a title, as in "Alan B. Shepard".
_PASSAGE_CUT_PATTERNS = (*_CUT_PATTERNS[:2], r"\n|(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Mt))[.!?](?=\s)", r"\s")


@dataclass(frozen=True)
class Fact:
    """A triple whose head was found in a text."""

    #: The head is ``text[start:end]``.
    start: int
    end: int
    relation: int
    tail: str
    #: The character at which the text states the triple. A call may lie far below the name of the calling function.
    stated_at: int
    #: Facts with the same key count as one triple in the report.
    key: Hashable
    #: The names that the graph gives the head and the tail, where they are not those above.
    names: tuple[str, str] | None = None

    def names_in(self, text: str) -> tuple[str, str]:
        return self.names or (text[self.start : self.end], self.tail)


class TailRecord(NamedTuple):
    """One record of :func:`~...graphs.store.tail_type`."""

    root: int
    head_start: int
    head_end: int
    length: int
    relation: int
    tokens: list[int]


@dataclass
class Chunk:
    """A chain graph under construction."""

    roots: list[int]
    #: The line of the source file at which its text begins.
    line: int = 0
    tails: list[TailRecord] = field(default_factory=list)
    #: The characters of the text that it holds.
    span: Span = (0, 0)
    #: The facts that it states, and of those the one in each record of ``tails``.
    stated: list[Fact] = field(default_factory=list)
    hung: list[Fact] = field(default_factory=list)
    _leaves_used: dict[int, int] = field(default_factory=dict)

    def hang(self, head: range, relation: int, tokens: Sequence[int]) -> bool:
        """Attaches a tail to the first of the head's roots that has enough free leaves. Returns whether one had."""
        root = next((root for root in head if self._leaves_used.get(root, 0) + len(tokens) <= LEAVES), None)
        if root is None or not tokens:
            return False
        self._leaves_used[root] = self._leaves_used.get(root, 0) + len(tokens)
        padded = [*tokens] + [0] * (LEAVES - len(tokens))
        self.tails.append(TailRecord(root, head.start, head.stop, len(tokens), relation, padded))
        return True


class _FactIndex:
    """Finds the facts that a range of tokens states."""

    def __init__(self, facts: Sequence[Fact], offsets: np.ndarray) -> None:
        heads = [covering(offsets, fact.start, fact.end) for fact in facts]
        stating_tokens = np.searchsorted(offsets[1], [fact.stated_at for fact in facts], "right")
        # A fact never belongs to a chunk that ends before its head does.
        positions = np.maximum([head.stop - 1 for head in heads], stating_tokens)
        order = np.argsort(positions, kind="stable")
        self._positions = positions[order]
        self._facts = [(facts[index], heads[index]) for index in order]

    def between(self, start: int, end: int) -> list[tuple[Fact, range]]:
        """Returns the facts stated from token ``start`` to before ``end``, each with the tokens of its head."""
        return self._facts[np.searchsorted(self._positions, start) : np.searchsorted(self._positions, end)]


class Chunker:
    """Cuts texts into chunks, so that every token lands in exactly one.

    A head that lies before its fact's chunk, as the name of a long function does, is repeated at that chunk's start.
    """

    def __init__(self, tokenizer: Tokenizer, cut_patterns: Sequence[str] = _CUT_PATTERNS) -> None:
        self._cut_patterns = cut_patterns
        self.tokenizer = tokenizer
        self._markers = marker_ids(tokenizer)
        self._tail_tokens = lru_cache(1 << 16)(self._encode_tail)

    def _encode_tail(self, tail: str) -> list[int]:
        """Returns a tail's tokens, or none if it is too long or spells a special token."""
        tokens = self.tokenizer.encode(" " + tail, markers=True).tolist() if len(tail) < _MAX_TAIL_CHARACTERS else []
        return tokens if set(tokens).isdisjoint(self.tokenizer.special) else []

    def is_too_long(self, tail: str) -> bool:
        """Returns whether a tail has more tokens than a root has leaves."""
        return len(tail) >= _MAX_TAIL_CHARACTERS or len(self._tail_tokens(tail)) > LEAVES

    def chunks(self, text: str, facts: Sequence[Fact], attached: set[Hashable], line: int = 1) -> Iterator[Chunk]:
        """Yields the chunks of a text that begins at ``line``. Adds the keys of the facts that fit to ``attached``."""
        ids, offsets = self.tokenizer.encode_with_offsets(text)
        token_starts, token_ends = offsets
        cut_points = [
            np.searchsorted(token_ends, [match.end() for match in re.finditer(pattern, text)], "right")
            for pattern in self._cut_patterns
        ]
        newlines = np.array([match.start() for match in re.finditer("\n", text)])
        index = _FactIndex(facts, offsets)
        start = 0
        while start < len(ids):
            room = TEXT_ROOTS - sum(map(len, _heads_to_repeat(index.between(start, start + TEXT_ROOTS), start)))
            end = len(ids) if start + room >= len(ids) else _best_cut(cut_points, start + room // 3, start + room)
            stated = index.between(start, end)
            roots, roots_of_head = self._roots(ids, start, end, stated)
            chunk = Chunk(roots, line + int(np.searchsorted(newlines, token_ends[start] - 1)))
            chunk.span = int(token_starts[start]), int(token_ends[end - 1])
            chunk.stated = [fact for fact, _ in stated]
            located = [(fact, roots_of_head[head]) for fact, head in stated if head in roots_of_head]
            self._attach(chunk, text, located, attached)
            yield chunk
            start = end

    def _roots(
        self, ids: list[int], start: int, end: int, facts: list[tuple[Fact, range]]
    ) -> tuple[list[int], dict[range, range]]:
        """Returns the roots of the chunk of ``ids[start:end]``, and a map from a head's tokens to its roots."""
        roots = [self._markers.opening]
        roots_of_head = {}
        for head in _heads_to_repeat(facts, start):
            roots_of_head[head] = range(len(roots), len(roots) + len(head))
            roots += ids[head.start : head.stop]
        shift = len(roots) - start
        for _, head in facts:
            if head.start >= start:
                roots_of_head[head] = range(head.start + shift, head.stop + shift)
        return [*roots, *ids[start:end], self._markers.closing], roots_of_head

    def _attach(self, chunk: Chunk, text: str, facts: list[tuple[Fact, range]], attached: set[Hashable]) -> None:
        in_chunk = set()
        # The order is a hash's. In the text's order, a tail's root would hint at where in the text to look for it.
        for fact, head in sorted(facts, key=lambda pair: zlib.crc32(f"{pair[0].start} {pair[0].tail}".encode())):
            head_text = "".join(text[fact.start : fact.end].casefold().split())
            triple = (head_text, fact.relation, fact.tail)
            # A triple is stored once, since a second copy would give the first away when that is masked.
            if triple not in in_chunk and chunk.hang(head, fact.relation, self._tail_tokens(fact.tail)):
                in_chunk.add(triple)
                chunk.hung.append(fact)
            if triple in in_chunk:
                attached.add(fact.key)


def passage_spans(text: str, tokenizer: Tokenizer) -> list[Span]:
    """Cuts a text into ranges of characters that each fit a graph."""
    spans = [chunk.span for chunk in Chunker(tokenizer, _PASSAGE_CUT_PATTERNS).chunks(text, [], set())]
    if len(spans) < 2:
        return spans
    # At the start of a text, a word may have more tokens than it had after a blank.
    return [
        (start + inner_start, start + inner_end)
        for start, end in spans
        for inner_start, inner_end in passage_spans(text[start:end], tokenizer)
    ]


def _heads_to_repeat(facts: list[tuple[Fact, range]], start: int) -> list[range]:
    """Returns the facts' heads that begin before token ``start``, as many as fit, in the text's order."""
    repeated: list[range] = []
    for head in dict.fromkeys(head for _, head in facts if head.start < start):
        if sum(map(len, repeated)) + len(head) > _MAX_REPEATED_TOKENS:
            break
        repeated.append(head)
    return sorted(repeated, key=lambda head: head.start)


def _best_cut(cut_points: list[np.ndarray], earliest: int, latest: int) -> int:
    """Returns the last cut of the best kind that occurs from token ``earliest`` to ``latest``, or else ``latest``."""
    for points in cut_points:
        allowed = points[: np.searchsorted(points, latest, "right")]
        if len(allowed) and allowed[-1] >= earliest:
            return int(allowed[-1])
    return latest
