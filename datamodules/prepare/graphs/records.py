"""Reads records of a few named text fields, such as triples or queries, from a CSV, TSV, JSON or JSON Lines file."""

import io
import re
from collections.abc import Iterator

from ....core.errors import UserError
from ..sources import read_bytes, suffix_of, text_encoding
from ..tables import errors_named
from .fields import (
    HEAD,
    RELATION,
    TAIL,
    Fault,
    Fields,
    Record,
    as_text,
    field_names,
    find_columns,
    has_fields,
    pick,
    values_in,
)
from .json_records import SUFFIXES, json_records, looks_like_json
from .table_records import table_records

__all__ = ["HEAD", "RELATION", "TAIL", "Fault", "read_records", "records_and_faults"]

MAX_BYTES = 500_000_000
#: Left in, they would make two relations of one that looks the same.
_NO_BREAK_SPACE = re.compile("[\u00a0\u2007\u202f]")


def read_records(name: str, fields: Fields, encoding: str = "utf-8") -> Iterator[tuple[str, list[str]]]:
    """Yields each record's location ("Line 3 of kg.csv") and its values, in the order of ``fields``.

    A table with no header must have exactly these fields, in this order.
    """
    for location, values in records_and_faults(name, fields, encoding):
        if isinstance(values, Fault):
            raise UserError(f"{location} {values.cause}")
        yield location, values


def records_and_faults(name: str, fields: Fields, encoding: str = "utf-8") -> Iterator[tuple[str, list[str] | Fault]]:
    """Is like :func:`read_records`, but goes on after a bad record. It raises only if the whole file is of no use."""
    try:
        content = read_bytes(name, MAX_BYTES)
    except UserError as error:
        raise UserError(f"Cannot use {name}: {error}.") from error
    with errors_named(name, encoding):
        text = content.decode(text_encoding(encoding))
        if "\0" in text:
            raise UnicodeError("it has NUL characters, as UTF-16 has")
        read = _json_fields if suffix_of(name) in SUFFIXES or looks_like_json(text) else table_records
        for unit, number, values in read(text, name, fields):
            yield f"{unit} {number} of {name}", _as_texts(values, fields)


def _json_fields(text: str, name: str, fields: Fields) -> Iterator[Record]:
    """Yields each object's or list's values in the order of the fields. A first list may name the others' columns."""
    records = json_records(io.StringIO(text, newline=None), name, lambda record: has_fields(record, fields))
    header: list[str] = []
    for index, (unit, number, value) in enumerate(records):
        if isinstance(value, dict):
            value = values_in(value, fields)
        elif isinstance(value, list) and index == 0 and has_fields(map(as_text, value), fields):
            header = list(map(as_text, value))
            continue
        elif isinstance(value, list) and header:
            value = pick(value, find_columns(header, fields)) if len(value) == len(header) else None
        yield Record(unit, number, value)


def _as_texts(values: object, fields: Fields) -> list[str] | Fault:
    if isinstance(values, Fault):
        return values
    if not isinstance(values, list) or len(values) != len(fields):
        return Fault(f"is no object with {field_names(fields)}.")
    texts = [_NO_BREAK_SPACE.sub(" ", as_text(value)) for value in values]
    return texts if all(texts) else Fault(f"has no {fields[texts.index('')][0]}.")
