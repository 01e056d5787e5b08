"""Finds the heads of a table of triples in a text."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ....core.chain_graph import LEAVES
from ....core.errors import require
from .chunks import Fact
from .records import HEAD, RELATION, TAIL, read_records

# Thai, Japanese and Chinese put no spaces between words, so they are matched character by character.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_NEARBY_WORDS = 50

Words = tuple[str, ...]


def words_of(text: str) -> Words:
    """Splits a text into case-folded words and punctuation marks."""
    return tuple(word.casefold() for word in _WORD.findall(text))


def find_head(head: str, text: str) -> tuple[int, int] | None:
    """Returns the characters of the head's first mention as whole words. An exact match wins over one in any case."""
    head_words = words_of(head)
    text_words = words_of(text)
    matches = list(_WORD.finditer(text))
    length = len(head_words)
    starts = [start for start in range(len(text_words)) if length and text_words[start : start + length] == head_words]
    spans = [(matches[start].start(), matches[start + length - 1].end()) for start in starts]
    exact = [(start, end) for start, end in spans if text[start:end] == head]
    return next(iter(exact or spans), None)


class _Triple(NamedTuple):
    head: Words
    relation: str
    tail: str


class Triples:
    """Reads a table of triples, and finds the mentions of their heads in texts.

    A head is matched as whole words, in any letter case, and the longest at a position wins. Each mention takes up to
    seven of its head's triples: first those whose tail is nearby, then the others in turn.
    """

    def __init__(self, name: str, encoding: str, relations: Sequence[str] | None) -> None:
        triples = set()
        for location, (head, relation, tail) in read_records(name, (HEAD, RELATION, TAIL), encoding):
            is_known = relations is None or relation.lower() in relations
            require(is_known, f"{location} has the unknown relation {relation!r}. Known: {', '.join(relations or ())}.")
            triples.add(_Triple(words_of(head), relation.lower(), " ".join(tail.split())))
        require(triples, f"{name} has no triples.")
        self.rows = sorted(triples)
        self.relations = list(relations or sorted({triple.relation for triple in triples}))
        self._relation_ids = {relation: index for index, relation in enumerate(self.relations)}
        self._rows_by_head: dict[Words, list[int]] = defaultdict(list)
        self._rows_by_head_and_first_tail_word: dict[tuple[Words, str], list[int]] = defaultdict(list)
        self._head_lengths_by_first_word: dict[str, set[int]] = defaultdict(set)
        for row, triple in enumerate(self.rows):
            self._rows_by_head[triple.head].append(row)
            self._rows_by_head_and_first_tail_word[triple.head, words_of(triple.tail)[0]].append(row)
            self._head_lengths_by_first_word[triple.head[0]].add(len(triple.head))
        self._mentions: Counter[Words] = Counter()

    @property
    def unmentioned(self) -> int:
        """Counts the triples whose head has been in no text so far."""
        return sum(len(rows) for head, rows in self._rows_by_head.items() if not self._mentions[head])

    def facts(self, text: str) -> list[Fact]:
        """Returns the facts of every mention of a head. A fact's key is its triple's row."""
        matches = list(_WORD.finditer(text))
        words = words_of(text)
        facts = []
        position = 0
        while position < len(words):
            head = self._longest_head_at(words, position)
            if head:
                start = matches[position].start()
                end = matches[position + len(head) - 1].end()
                nearby = words[max(0, position - _NEARBY_WORDS) : position + _NEARBY_WORDS]
                for row in self._rows_for_mention(head, nearby):
                    _, relation, tail = self.rows[row]
                    facts.append(Fact(start, end, self._relation_ids[relation], tail, stated_at=start, key=row))
            position += len(head) or 1
        return facts

    def _longest_head_at(self, words: Words, position: int) -> Words:
        lengths = self._head_lengths_by_first_word.get(words[position], ())
        phrases = (words[position : position + length] for length in lengths)
        return max((phrase for phrase in phrases if phrase in self._rows_by_head), key=len, default=())

    def _rows_for_mention(self, head: Words, nearby: Words) -> list[int]:
        """Counts one more mention of a head, and chooses the triples for it."""
        rows = self._rows_by_head[head]
        first_in_turn = LEAVES * self._mentions[head]
        self._mentions[head] += 1
        if len(rows) <= LEAVES:
            return rows
        near = [row for word in nearby for row in self._rows_by_head_and_first_tail_word.get((head, word), [])[:2]]
        in_turn = [rows[(first_in_turn + offset) % len(rows)] for offset in range(LEAVES)]
        return list(dict.fromkeys(near + in_turn))[:LEAVES]
