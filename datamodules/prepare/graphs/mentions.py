"""Finds where a passage mentions the heads and tails of its triples.

A graph seldom spells a name as its text does. The rules run from strict to loose, and the first that finds a name wins.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property, lru_cache

from ....core.triples import LETTER, Span, Triple, with_blanks, without_qualifier
from ....core.triples.values import DATE, NUMBER, iso_date, plain_number

_INSIDE_WORD = re.compile(rf"(?<={LETTER}){LETTER}|(?<=\d)[.,]?\d|(?<=\d[.,])\d")
_WORD = re.compile(r"[\w\u0300-\u036f]+")
_NUMERAL = re.compile(r"\d+|\b[IVX]+\b")
#: The share of their letters that a misspelled mention and its name have in common.
_MIN_SIMILARITY = 0.8
#: The loosest rules compare a name with every run of words, so a longer text does without them.
_MAX_LOOSE_CHARACTERS = 5000
#: "Italian" stands for "Italy", by this many first letters.
_STEM = 4


@lru_cache(1 << 12)
def _folded(character: str) -> str:
    """Drops a character's case and accent, and a blank or an underscore altogether."""
    parts = unicodedata.normalize("NFD", character.casefold())
    return "".join(part for part in parts if not (unicodedata.combining(part) or part.isspace() or part == "_"))


@lru_cache(1 << 12)
def _without_marks(character: str) -> str:
    return "and" if character == "&" else "".join(filter(str.isalnum, _folded(character)))


def _letters(text: str) -> str:
    return "".join(map(_without_marks, text))


def _numbers_differ(one: str, other: str) -> bool:
    """World War II is no misspelling of World War I."""
    numbers = [_NUMERAL.findall(text) for text in (one, other)]
    return all(numbers) and numbers[0] != numbers[1]


class _FoldedText:
    """Searches a text in which each character has gone through ``fold``."""

    def __init__(self, text: str, fold: Callable[[str], str]) -> None:
        self.text = text
        self.fold = fold
        parts = list(map(fold, text))
        self._folded = "".join(parts)
        self._origins = [index for index, part in enumerate(parts) for _ in part]

    def find(self, name: str) -> list[Span]:
        """Returns the places at which the name stands as whole words."""
        key = "".join(map(self.fold, name))
        spans = []
        position = self._folded.find(key) if key else -1
        while position >= 0:
            start, end = self._origins[position], self._origins[position + len(key) - 1] + 1
            while end < len(self.text) and unicodedata.combining(self.text[end]):
                end += 1
            if not (_INSIDE_WORD.match(self.text, start) or _INSIDE_WORD.match(self.text, end)):
                spans.append((start, end))
            position = self._folded.find(key, position + 1)
        return spans


class MentionFinder:
    """Finds names in one text. ``loose`` also accepts a misspelling, a part of the name, or its initials."""

    def __init__(self, text: str, loose: bool) -> None:
        self.text = text
        self.loose = loose and len(text) <= _MAX_LOOSE_CHARACTERS
        self._with_marks = _FoldedText(text, _folded)
        self._found: dict[str, list[Span]] = {}

    @cached_property
    def _without_marks(self) -> _FoldedText:
        return _FoldedText(self.text, _without_marks)

    @cached_property
    def _words(self) -> list[Span]:
        return [match.span() for match in _WORD.finditer(self.text)]

    def find(self, name: str) -> list[Span]:
        if name not in self._found:
            spans = next(filter(None, self._by_each_rule(with_blanks(name).strip('"'))), [])
            # "A" is not mentioned by every "a" if it stands there itself.
            first = name.lstrip('"')[:1]
            self._found[name] = [span for span in spans if self.text[span[0]] == first] or spans
        return self._found[name]

    def _by_each_rule(self, name: str) -> Iterator[list[Span]]:
        bare = without_qualifier(name)
        yield self._with_marks.find(name)
        yield self._with_marks.find(bare)
        if day := iso_date(bare):
            yield [match.span() for match in DATE.finditer(self.text) if iso_date(match[0]) == day]
            # Wikidata gives a year alone as its first day.
            if day.endswith("-01-01"):
                yield self._with_marks.find(day[:4])
        if number := plain_number(bare):
            yield [match.span() for match in NUMBER.finditer(self.text) if plain_number(match[0]) == number]
        if day or number or not self.loose:
            return
        yield self._without_marks.find(name)
        yield self._without_marks.find(bare)
        yield self._with_marks.find(bare.partition(", ")[0])
        yield self._most_similar(bare)
        yield self._by_initials(bare)
        words = bare.split()
        for length in range(len(words) - 1, (len(words) - 1) // 2, -1):
            yield self._proper_name(words[:length])
        if len(words) == 1 or (len(words) == 2 and words[1].islower()):
            yield self._by_stem(words[0])

    def _most_similar(self, name: str) -> list[Span]:
        letters = _letters(name)
        matcher = SequenceMatcher(b=letters, autojunk=False)
        word_count = len(_WORD.findall(name))
        best, found = _MIN_SIMILARITY, []
        for first, (start, _) in enumerate(self._words):
            for _, end in self._words[first + max(0, word_count - 3) : first + word_count + 1]:
                candidate = self.text[start:end]
                if _letters(candidate)[:1] != letters[:1] or _numbers_differ(candidate, name):
                    continue
                matcher.set_seq1(_letters(candidate))
                if matcher.real_quick_ratio() > best and matcher.quick_ratio() > best and matcher.ratio() > best:
                    best, found = matcher.ratio(), [(start, end)]
        return found

    def _by_initials(self, name: str) -> list[Span]:
        initials = [word[0] for word in name.split() if word[0].isupper()]
        if len(initials) < 2:
            return []
        pattern = rf"\b(?:{''.join(initials)}[A-Z]?\b|{'[.]'.join(initials)}(?:[.][A-Z])?\b[.]?)"
        return [match.span() for match in re.finditer(pattern, self.text)]

    def _proper_name(self, words: Sequence[str]) -> list[Span]:
        """Finds the first words of a name, unless they end in a small word such as "of"."""
        return [] if words[-1].islower() else self._without_marks.find(" ".join(words))

    def _by_stem(self, word: str) -> list[Span]:
        stem = word[: max(_STEM, len(word) - 2)]
        is_name = word[0].isupper() and len(stem) >= _STEM
        return [(start, end) for start, end in self._words if is_name and self.text[start:end].startswith(stem)]


def located(finder: MentionFinder, triples: Iterable[tuple[str, int, str]]) -> list[Triple]:
    """Returns the distinct triples with their mentions.

    "Denmark" within "University of Denmark" counts only where the text has it nowhere else.
    """
    triples = list(dict.fromkeys(triples))
    found = {name: finder.find(name) for head, _, tail in triples for name in (head, tail)}
    everything = {span for spans in found.values() for span in spans}

    def is_nested(span: Span) -> bool:
        return any(other != span and other[0] <= span[0] and span[1] <= other[1] for other in everything)

    mentions = {name: [span for span in spans if not is_nested(span)] or spans for name, spans in found.items()}
    return [Triple(head, relation, tail, mentions[head], mentions[tail]) for head, relation, tail in triples]
