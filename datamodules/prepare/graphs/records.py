"""Rows of a few named text fields, from a CSV, TSV or JSON Lines file as people save it."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ....core.errors import UserError, first_line, require
from ....core.messages import say
from ..sources import read_bytes, suffix_of, text_encoding
from ..tables import errors_named

MAX_BYTES = 500_000_000
HEAD = ("head", "subject", "subj", "source", "headentity", "entity1", "from", "h", "s")
RELATION = ("relation", "predicate", "pred", "rel", "relationship", "relationtype", "type", "label", "edge", "r", "p")
TAIL = ("tail", "object", "obj", "target", "tailentity", "entity2", "to", "t", "o")
_TITLE_ROWS = 20
#: Each field's accepted names, its own first.
Fields = Sequence[Sequence[str]]


def read_records(name: str, fields: Fields, encoding: str = "utf-8") -> Iterator[tuple[str, list[str]]]:
    """Where each row is, in words, and its values. A table with no header has exactly these fields, in this order."""
    try:
        content = read_bytes(name, MAX_BYTES)
    except UserError as error:
        raise UserError(f"Cannot use {name}: {error}.") from error
    with errors_named(name, encoding):
        text = content.decode(text_encoding(encoding))
        if "\0" in text:
            raise UnicodeError
        is_json = suffix_of(name) in (".jsonl", ".ndjson", ".json")
        for line, values in (_json_rows if is_json else _table_rows)(text, name, fields):
            where = f"Line {line} of {name}"
            for field, value in zip(fields, values, strict=True):
                require(isinstance(value, str | int | float) and str(value).strip(), f"{where} has no {field[0]}.")
            yield where, [str(value).strip() for value in values]


def _columns(labels: Sequence[str], fields: Fields) -> list[int | None]:
    plain = [re.sub(r"[\W_]+", "", label).lower() for label in labels]
    return [next((plain.index(word) for word in field if word in plain), None) for field in fields]


def _json_rows(text: str, name: str, fields: Fields) -> Iterator[tuple[int, list[Any]]]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"Line {number} of {name} is not JSON ({first_line(error)}). Give one object a line."
                ) from error
            if isinstance(record, dict):
                record = [None if n is None else list(record.values())[n] for n in _columns(list(record), fields)]
            require(
                isinstance(record, list) and len(record) == len(fields),
                f"Line {number} of {name} is no object with {', '.join(field[0] for field in fields)}.",
            )
            yield number, record


def _table_rows(text: str, name: str, fields: Fields) -> Iterator[tuple[int, list[Any]]]:
    def rows(separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, **dialect)
        return ((reader.line_num, row) for row in reader if any(cell.strip() for cell in row))

    tops = {separator: [row for _, row in islice(rows(separator), _TITLE_ROWS)] for separator in "\t;|,"}
    require(tops[","], f"{name} is empty.")
    headers = [(s, n) for s, top in tops.items() for n, row in enumerate(top) if None not in _columns(row, fields)]
    if headers:
        separator, above = headers[0]
        header: list[str] | None = tops[separator][above]
    else:
        fitting = [separator for separator, top in tops.items() if {len(row) for row in top} == {len(fields)}]
        names = [[word for word in field if len(word) > 1] for field in fields]
        require(
            fitting and _columns(tops[fitting[0]][0], names) == [None] * len(fields),
            f"{name} has no header with {', '.join(field[0] for field in fields)}, nor just those columns in that "
            "order. Add or mend the header row.",
        )
        separator, above, header = fitting[0], -1, None
        first = ", ".join(f"{field[0]} {cell[:40]!r}" for field, cell in zip(fields, tops[separator][0], strict=True))
        say(f"{name} has no header that litrig knows, so its first row is read as {first}.")
    columns = _columns(header, fields) if header else range(len(fields))
    width = len(header or fields)
    try:
        body = list(rows(separator, strict=True))  # or an open quote would swallow the rows after it
    except csv.Error:
        if separator != "\t":
            raise
        body = list(rows(separator, quoting=csv.QUOTE_NONE))  # between tabs, people leave quotes as they are
    for number, row in body[above + 1 :]:
        require(
            not any(cell.strip() for cell in row[width:]),
            f"Line {number} of {name} has more than {width} cells. Put quotes around a cell with {separator!r} in it.",
        )
        if row != header:
            yield number, [row[column] if column is not None and column < len(row) else None for column in columns]
