"""Streams sentences that bring their own triples, from JSON Lines, JSON or Parquet."""

import contextlib
import gzip
import io
from collections.abc import Generator, Iterator
from typing import NamedTuple

from fsspec.core import url_to_fs

from ....core.errors import UserError, require
from ..chats.records import read_records as read_rows
from ..sources import is_gzipped, suffix_of, text_encoding
from ..tables import errors_named
from .fields import HEAD, RELATION, TAIL, Fault, Record, as_text, has_fields, plain_label, values_in
from .json_records import SUFFIXES, json_records

_TEXT = ("text", "sent", "sentence")
_TRIPLES = ("triples",)
_TRIPLE = (HEAD, RELATION, TAIL)
_AS_A_TRIPLE = "Give [head, relation, tail], or an object with those names."


class Sentence(NamedTuple):
    #: From 1. In a file that is one JSON list, or Parquet, it counts the items or the rows.
    line: int
    text: str
    triples: list[tuple[str, str, str]]


def is_sentence_file(name: str) -> bool:
    """Returns whether to take a file that is found in a folder. There, a .json is more often a description."""
    return suffix_of(name) in (".jsonl", ".ndjson", ".parquet")


def has_own_triples(name: str, encoding: str = "utf-8") -> bool:
    """Returns whether the first record has a field of triples. What cannot be read has none."""
    if suffix_of(name) not in (*SUFFIXES, ".parquet"):
        return False
    with contextlib.suppress(UserError), contextlib.closing(_records(name, encoding)) as records:
        for record in records:
            return isinstance(record.value, dict) and _has_triples(record.value)
    return False


def read_sentences(name: str, encoding: str = "utf-8", text_field: str | None = None) -> Iterator[Sentence]:
    """Yields each record's text and triples. They are stripped, and otherwise as written."""
    for unit, number, record in _records(name, encoding):
        location = f"{unit} {number} of {name}"
        if isinstance(record, Fault):
            raise UserError(f"{location} {record.cause}")
        if not isinstance(record, dict):
            raise UserError(f"{location} is no object. Give one with text and triples on each line.")
        yield Sentence(number, _text(record, text_field, location), _triples(record, location))


def _records(name: str, encoding: str) -> Generator[Record, None, None]:
    if suffix_of(name) == ".parquet":
        yield from (Record(*row) for row in read_rows(name, encoding))
        return
    system, path = url_to_fs(name)
    with (
        errors_named(name, encoding),
        system.open(path, "rb") as binary,
        io.TextIOWrapper(gzip.open(binary) if is_gzipped(name) else binary, text_encoding(encoding)) as file,
    ):
        yield from json_records(file, name, _has_triples)


def _has_triples(record: dict[str, object]) -> bool:
    return has_fields(record, [_TRIPLES])


def _text(record: dict[str, object], text_field: str | None, location: str) -> str:
    names = _TEXT if text_field is None else (plain_label(text_field),)
    [value] = [record[text_field]] if text_field is not None and text_field in record else values_in(record, [names])
    if text := as_text(value):
        return text
    if has_fields(record, [names]):
        raise UserError(f"{location} has no text. Give the sentence as one string.")
    fields = ", ".join(map(repr, record))[:200] or "none"
    raise UserError(f"{location} has no field {text_field or 'text'!r}. Give --text_field one of its own: {fields}.")


def _triples(record: dict[str, object], location: str) -> list[tuple[str, str, str]]:
    [items] = values_in(record, [_TRIPLES])
    if not isinstance(items, list):
        raise UserError(f'{location} has no list of triples. Give "triples": [] for a sentence that states nothing.')
    return [_triple(item, f"{location}: triple {number}") for number, item in enumerate(items, start=1)]


def _triple(item: object, location: str) -> tuple[str, str, str]:
    values = values_in(item, _TRIPLE) if isinstance(item, dict) else item
    if not isinstance(values, list) or len(values) != len(_TRIPLE):
        raise UserError(f"{location} does not have three parts. {_AS_A_TRIPLE}")
    head, relation, tail = texts = list(map(as_text, values))
    for field, text in zip(_TRIPLE, texts, strict=True):
        require(text, f"{location} has no {field[0]}. {_AS_A_TRIPLE}")
    return head, relation, tail
