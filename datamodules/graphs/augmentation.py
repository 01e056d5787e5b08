"""Varies the passages that extraction is trained on: it swaps their names, and joins them into paragraphs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ...core.triples import Passage, Span, Triple
from ...core.triples.encoding import TEXT_ROOTS
from ...core.triples.values import kind_of
from .passages import PassageStore

_MAX_MENTIONS_PER_ROLE = 2000
#: Passages this near in their file are usually on one topic, and so the hardest to keep apart.
_NEARBY = 50
_ATTEMPTS = 5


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
        roles = list(_roles(passage))
        names = {name: (role, spans) for name, role, spans in roles}
        spans = [span for _, _, mentions in roles for span in mentions]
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


class Joiner:
    """Lets other passages follow one, so that a model trained on sentences does not link all names of a paragraph.

    Args:
        passages: The store.
        numbers: The passages that may be drawn.
        lengths: The tokens of each passage of the store.
        rate: The chance that one more follows, each time.
    """

    def __init__(self, passages: PassageStore, numbers: np.ndarray, lengths: np.ndarray, rate: float) -> None:
        self.rate = rate
        self._passages = passages
        self._numbers = numbers
        self._lengths = lengths

    def paragraph(self, number: int, passage: Passage, random: np.random.Generator) -> list[Passage]:
        """Returns the passage and those that follow it. They share no name, so nothing holds between them."""
        paragraph, room = [passage], TEXT_ROOTS - self._lengths[number]
        place = int(np.searchsorted(self._numbers, number))
        while random.random() < self.rate:
            reach = _NEARBY if random.random() < 0.5 else len(self._numbers)
            drawn = self._numbers[(place + random.integers(-reach, reach, _ATTEMPTS)) % len(self._numbers)]
            for other in drawn[self._lengths[drawn] <= room]:
                candidate = self._passages.read([other])[0].passage
                if _names([candidate]).isdisjoint(_names(paragraph)):
                    paragraph.append(candidate)
                    room -= self._lengths[other]
                    break
            else:
                break
        return paragraph


def _names(passages: Iterable[Passage]) -> set[str]:
    return {name for passage in passages for triple in passage.triples for name in (triple.head, triple.tail)}


def joined(passages: Sequence[Passage]) -> Passage:
    """Returns one passage of them all, with a blank between their texts."""
    triples, offset = [], 0
    for passage in passages:
        for head, relation, tail, *mentions in passage.triples:
            heads, tails = ([(start + offset, end + offset) for start, end in spans] for spans in mentions)
            triples.append(Triple(head, relation, tail, heads, tails))
        offset += len(passage.text) + 1
    return Passage(" ".join(passage.text for passage in passages), triples)
