"""Finds the heads of a table of triples in a text."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ....core.chain_graph import LEAVES
from ....core.errors import require
from .chunks import Fact
from .records import HEAD, RELATION, TAIL, read_records

# Scripts that put no blanks between words are matched character by character.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_NEARBY_WORDS = 50


def words_of(text: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in _WORD.findall(text))


def find_head(head: str, text: str) -> tuple[int, int] | None:
    """The first place with the head's whole words: as written if there is one, else in any letter case."""
    wanted, words = words_of(head), list(_WORD.finditer(text))
    plain = words_of(text)
    starts = [n for n in range(len(words)) if wanted and plain[n : n + len(wanted)] == wanted]
    spans = [(words[n].start(), words[n + len(wanted) - 1].end()) for n in starts]
    return next((span for span in spans if text[slice(*span)] == head), spans[0] if spans else None)


class Triples:
    """A head is matched as whole words, in any letter case, and the longest at a place wins.

    Each mention takes up to seven of its head's triples: first those whose tail is nearby, then the others in turn.
    """

    def __init__(self, name: str, encoding: str, relations: Sequence[str] | None) -> None:
        rows: dict[tuple[tuple[str, ...], str, str], None] = {}
        for where, (head, relation, tail) in read_records(name, (HEAD, RELATION, TAIL), encoding):
            known = relations is None or relation.lower() in relations
            require(known, f"{where} has the unknown relation {relation!r}. Known: {', '.join(relations or ())}.")
            rows[words_of(head), relation.lower(), " ".join(tail.split())] = None
        require(rows, f"{name} has no triples.")
        self.rows = sorted(rows)
        self.relations = list(relations or sorted({relation for _, relation, _ in rows}))
        self._relation_ids = {relation: number for number, relation in enumerate(self.relations)}
        self._by_head: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._by_tail: dict[tuple[tuple[str, ...], str], list[int]] = defaultdict(list)
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for number, (words, _, tail) in enumerate(self.rows):
            self._by_head[words].append(number)
            self._by_tail[words, words_of(tail)[0]].append(number)
            self._lengths[words[0]].add(len(words))
        self._mentions: Counter[tuple[str, ...]] = Counter()

    @property
    def unmentioned(self) -> int:
        """The triples whose head has been in no text so far."""
        return sum(len(numbers) for head, numbers in self._by_head.items() if not self._mentions[head])

    def facts(self, text: str) -> list[Fact]:
        matches, words, facts, place = list(_WORD.finditer(text)), words_of(text), [], 0
        while place < len(words):
            phrases = [words[place : place + length] for length in self._lengths.get(words[place], ())]
            head = max((phrase for phrase in phrases if phrase in self._by_head), key=len, default=())
            if head:
                start, end = matches[place].start(), matches[place + len(head) - 1].end()
                for number in self._chosen(head, words[max(0, place - _NEARBY_WORDS) : place + _NEARBY_WORDS]):
                    _, relation, tail = self.rows[number]
                    facts.append(Fact(start, end, self._relation_ids[relation], tail, start, number))
            place += len(head) or 1
        return facts

    def _chosen(self, head: tuple[str, ...], nearby: tuple[str, ...]) -> list[int]:
        numbers, turn = self._by_head[head], LEAVES * self._mentions[head]
        self._mentions[head] += 1
        if len(numbers) <= LEAVES:
            return numbers
        near = [number for word in nearby for number in self._by_tail.get((head, word), [])[:2]]
        return list(dict.fromkeys([*near, *(numbers[(turn + n) % len(numbers)] for n in range(LEAVES))]))[:LEAVES]
