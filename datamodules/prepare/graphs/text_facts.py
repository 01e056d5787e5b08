"""Finds the heads of a table of triples in a text."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....core.chain_graph import LEAVES
from ....core.errors import require
from ....core.triples import UNSPACED, with_blanks, without_qualifier
from .chunks import Fact
from .fields import HEAD, RELATION, TAIL
from .records import read_records

_NEARBY_WORDS = 50

Words = tuple[str, ...]


class _Splitter(NamedTuple):
    """Splits a text into words and punctuation marks. Scripts with no spaces are matched character by character."""

    pattern: re.Pattern[str]
    fold: Callable[[str], str]

    def __call__(self, text: str) -> Words:
        return tuple(map(self.fold, self.pattern.findall(text)))


#: By the version of the rules. In the second, an accent is the same whether or not it is a character of its own.
_SPLITTERS = {
    1: _Splitter(re.compile(rf"[^\W{UNSPACED}]+|\S"), str.casefold),
    2: _Splitter(
        re.compile(rf"(?:[^\W{UNSPACED}]|[\u0300-\u036f])+|\S[\u3099\u309a]?"),
        lambda word: unicodedata.normalize("NFC", word.casefold()),
    ),
}
words_of = _SPLITTERS[2]


def _spellings(head: str) -> list[str]:
    """Returns the ways in which a text may write a head, the closest first."""
    return [head, with_blanks(head), without_qualifier(with_blanks(head))]


def find_head(head: str, text: str) -> tuple[int, int] | None:
    """Returns the characters of the head's first mention as whole words. An exact match wins over one in any case."""
    text_words = words_of(text)
    matches = list(words_of.pattern.finditer(text))
    for spelling in _spellings(head):
        words = words_of(spelling)
        length = len(words)
        starts = [start for start in range(len(text_words)) if length and text_words[start : start + length] == words]
        spans = [(matches[start].start(), matches[start + length - 1].end()) for start in starts]
        if spans:
            return next(((start, end) for start, end in spans if text[start:end] == spelling), spans[0])
    return None


class RelationNames:
    """Numbers relations by their lower-cased names, and remembers how each was first spelled."""

    def __init__(self, allowed: Sequence[str] | None) -> None:
        self._allowed = allowed
        self._spellings: dict[str, str] = {}

    def add(self, relation: str, location: str) -> None:
        if relation.lower() not in self._spellings:
            is_known = self._allowed is None or relation.lower() in self._allowed
            known = ", ".join(self._allowed or ())
            require(is_known, f"{location} has the unknown relation {relation!r}. Known: {known}.")
            self._spellings[relation.lower()] = relation

    @property
    def names(self) -> list[str]:
        return list(self._allowed or sorted(self._spellings))

    @property
    def spelled(self) -> list[str]:
        return [self._spellings.get(name, name) for name in self.names]


def tail_as_text(tail: str, around: str) -> str:
    """Returns a tail as its leaves spell it: with blanks for underscores, unless the text has those too."""
    return unicodedata.normalize("NFC", tail if tail in around else with_blanks(tail))


class _Triple(NamedTuple):
    head: Words
    relation: str
    tail: str


class Triples:
    """Reads a table of triples, and finds the mentions of their heads in texts.

    A head is matched as whole words, in any letter case, and the longest at a position wins. Each mention takes up to
    seven of its head's triples: first those whose tail is nearby, then the others in turn.
    """

    def __init__(self, name: str, encoding: str, relations: RelationNames, rules: int) -> None:
        self._rules = rules
        self._words_of = _SPLITTERS[rules]
        #: Each distinct triple, with its head as the table spells it.
        self._heads: dict[_Triple, str] = {}
        for location, (head, relation, tail) in read_records(name, (HEAD, RELATION, TAIL), encoding):
            relations.add(relation, location)
            self._heads.setdefault(_Triple(self._words_of(head), relation.lower(), " ".join(tail.split())), head)
        require(self._heads, f"{name} has no triples.")
        self.rows = sorted(self._heads)
        self._relation_ids = {relation: index for index, relation in enumerate(relations.names)}
        self._rows_by_head: dict[Words, list[int]] = defaultdict(list)
        self._rows_by_head_and_first_tail_word: dict[tuple[Words, str], list[int]] = defaultdict(list)
        self._head_lengths_by_first_word: dict[str, set[int]] = defaultdict(set)
        self._index_rows()
        self._mentions: Counter[Words] = Counter()

    def _index_rows(self) -> None:
        whole_names = {self._words_of(with_blanks(head)) for head in set(self._heads.values())}
        spellings_of: dict[str, set[Words]] = {}
        for row, triple in enumerate(self.rows):
            head = self._heads[triple]
            if self._rules == 1:
                spellings, tail = {triple.head}, triple.tail
            else:
                if head not in spellings_of:
                    *whole, bare = [self._words_of(spelling) for spelling in _spellings(head)]
                    # Where the table has a "Paris", that is what the word means, and not "Paris (band)".
                    spellings_of[head] = {*whole} if bare in whole_names else {*whole, bare}
                spellings, tail = spellings_of[head], with_blanks(triple.tail)
            for words in spellings:
                self._rows_by_head[words].append(row)
                self._rows_by_head_and_first_tail_word[words, self._words_of(tail)[0]].append(row)
                self._head_lengths_by_first_word[words[0]].add(len(words))

    @property
    def unmentioned(self) -> int:
        """Counts the triples whose head has been in no text so far."""
        return len(self.rows) - len({row for head in self._mentions for row in self._rows_by_head[head]})

    def facts(self, text: str) -> list[Fact]:
        """Returns the facts of every mention of a head. A fact's key is its triple's row."""
        matches = list(self._words_of.pattern.finditer(text))
        words = self._words_of(text)
        facts = []
        position = 0
        while position < len(words):
            head = self._longest_head_at(words, position)
            if head:
                start = matches[position].start()
                end = matches[position + len(head) - 1].end()
                first, stop = max(0, position - _NEARBY_WORDS), min(len(words), position + _NEARBY_WORDS)
                around = text[matches[first].start() : matches[stop - 1].end()]
                for row in self._rows_for_mention(head, words[first:stop]):
                    _, relation, tail = triple = self.rows[row]
                    leaves = tail if self._rules == 1 else tail_as_text(tail, around)
                    names = self._heads[triple], tail
                    facts.append(Fact(start, end, self._relation_ids[relation], leaves, start, row, names))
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
