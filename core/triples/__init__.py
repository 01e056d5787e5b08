"""Passages of text and the triples that they state, which GraphMERT and its data share."""

import re
import unicodedata
import zlib
from functools import lru_cache
from typing import NamedTuple

#: The start and the end of a mention, in characters.
Span = tuple[int, int]
#: Thai, Japanese and Chinese, which put no spaces between words, as the inside of a regular expression's [].
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
#: Matches a letter of any other script, or an accent that is a character of its own.
LETTER = rf"(?:[^\W\d_{UNSPACED}]|[\u0300-\u036f])"
_QUALIFIER = re.compile(r"(?<=\S)[ _]\([^()]*\)$")


class Triple(NamedTuple):
    """A triple of a passage. Its head or its tail may have no mention there."""

    head: str
    #: Negative for one that the model does not know, which only held-out data has.
    relation: int
    tail: str
    head_mentions: list[Span]
    tail_mentions: list[Span]


class Passage(NamedTuple):
    """The text of one graph, and the triples that it states."""

    text: str
    triples: list[Triple]


class Extracted(NamedTuple):
    """A triple that a model found, with the characters of the text that mention its head and its tail."""

    head: str
    relation: str
    tail: str
    probability: float
    head_span: Span
    tail_span: Span


@lru_cache(1 << 10)
def name_key(name: str) -> str:
    """Returns what names are compared by. Letter case, blanks, underscores and Unicode's forms do not count."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFC", name).casefold())


def without_qualifier(name: str) -> str:
    """Returns "Paris" for "Paris (band)" and for "Paris_(band)"."""
    return _QUALIFIER.sub("", name)


def with_blanks(name: str) -> str:
    """Returns "Ada Fenwick" for "Ada_Fenwick"."""
    return " ".join(name.replace("_", " ").split()) or name


def head_id(name: str) -> int:
    """Identifies a head, for telling those of the training split from the others."""
    return zlib.crc32(name_key(without_qualifier(name)).encode(errors="replace"))


def stands_in(name: str, text: str) -> bool:
    """Returns whether the text has the name word for word, apart from what :func:`name_key` ignores."""
    return name_key(name) in name_key(text)
