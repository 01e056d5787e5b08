"""Reads records of a few named text fields, such as triples or queries, from a CSV, TSV or JSON Lines file."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence

from ....core.errors import UserError, first_line, require
from ....core.messages import say
from ..delimited import find_delimiter, read_rows, top_rows
from ..sources import read_bytes, suffix_of, text_encoding
from ..tables import errors_named

MAX_BYTES = 500_000_000
# A field is given by the column names that are accepted for it. The first is its name in messages.
HEAD = ("head", "subject", "subj", "source", "headentity", "entity1", "from", "h", "s")
RELATION = ("relation", "predicate", "pred", "rel", "relationship", "relationtype", "type", "label", "edge", "r", "p")
TAIL = ("tail", "object", "obj", "target", "tailentity", "entity2", "to", "t", "o")
Fields = Sequence[Sequence[str]]
#: The header must be among this many rows.
_TOP_ROWS = 20


def read_records(name: str, fields: Fields, encoding: str = "utf-8") -> Iterator[tuple[str, list[str]]]:
    """Yields each record's location ("Line 3 of kg.csv") and its values, in the order of ``fields``.

    A table with no header must have exactly these fields, in this order.
    """
    try:
        content = read_bytes(name, MAX_BYTES)
    except UserError as error:
        raise UserError(f"Cannot use {name}: {error}.") from error
    with errors_named(name, encoding):
        text = content.decode(text_encoding(encoding))
        if "\0" in text:
            raise UnicodeError("it has NUL characters, as UTF-16 has")
        read = _json_records if suffix_of(name) in (".jsonl", ".ndjson", ".json") else _table_records
        for line, values in read(text, name, fields):
            location = f"Line {line} of {name}"
            for field, value in zip(fields, values, strict=True):
                is_given = isinstance(value, str | int | float) and str(value).strip()
                require(is_given, f"{location} has no {field[0]}.")
            yield location, [str(value).strip() for value in values]


def _find_columns(labels: Sequence[str], fields: Fields) -> list[int | None]:
    """Returns each field's index among the labels, or None. Letter case and punctuation do not count."""
    normalized = [re.sub(r"[\W_]+", "", label).lower() for label in labels]
    return [next((normalized.index(name) for name in field if name in normalized), None) for field in fields]


def _pick(cells: Sequence[object], columns: Sequence[int | None]) -> list[object]:
    return [cells[column] if column is not None and column < len(cells) else None for column in columns]


def _field_names(fields: Fields) -> str:
    return ", ".join(field[0] for field in fields)


def _json_records(text: str, name: str, fields: Fields) -> Iterator[tuple[int, list[object]]]:
    """Yields the line number and the values of each line, which is an object or a list."""
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"Line {number} of {name} is not JSON ({first_line(error)}). Give one object a line."
            ) from error
        if isinstance(record, dict):
            record = _pick(list(record.values()), _find_columns(list(record), fields))
        require(
            isinstance(record, list) and len(record) == len(fields),
            f"Line {number} of {name} is no object with {_field_names(fields)}.",
        )
        yield number, record


def _table_records(text: str, name: str, fields: Fields) -> Iterator[tuple[int, list[object]]]:
    """Yields the line number and the values of each row below the header."""
    lines = io.StringIO(text, newline="").readlines()
    require(top_rows(lines, ",", 1), f"{name} is empty.")
    delimiter = find_delimiter(lines, lambda rows: _score(rows, fields), _TOP_ROWS)
    if delimiter is None:
        raise _no_header(name, fields)
    top = top_rows(lines, delimiter, _TOP_ROWS)
    header = _find_header(top, fields)
    columns: Sequence[int | None]
    if header:
        columns = _find_columns(header, fields)
        first_data_row = top.index(header) + 1
    else:
        _check_first_row_is_data(top[0], name, fields)
        columns = range(len(fields))
        first_data_row = 0
    width = len(header or fields)
    for number, cells in _all_rows(lines, delimiter)[first_data_row:]:
        require(
            not any(cell.strip() for cell in cells[width:]),
            f"Line {number} of {name} has more than {width} cells. Put quotes around a cell with {delimiter!r} in it.",
        )
        # Files that were concatenated repeat their header.
        if cells != header:
            yield number, _pick(cells, columns)


def _find_header(rows: list[list[str]], fields: Fields) -> list[str] | None:
    return next((row for row in rows if None not in _find_columns(row, fields)), None)


def _score(rows: list[list[str]], fields: Fields) -> int:
    """Gives 2 to rows with a header, 1 to rows that all have one cell a field, and 0 to any others."""
    if _find_header(rows, fields):
        return 2
    return 1 if {len(row) for row in rows} == {len(fields)} else 0


def _check_first_row_is_data(row: list[str], name: str, fields: Fields) -> None:
    """Refuses a header that names only some of the fields. Otherwise it shows the user how the row is read."""
    # A single letter, such as s or o, may well be data.
    longer_names = [[word for word in field if len(word) > 1] for field in fields]
    if any(column is not None for column in _find_columns(row, longer_names)):
        raise _no_header(name, fields)
    reading = ", ".join(f"{field[0]} {cell[:40]!r}" for field, cell in zip(fields, row, strict=True))
    say(f"{name} has no header that litrig knows, so its first row is read as {reading}.")


def _no_header(name: str, fields: Fields) -> UserError:
    return UserError(
        f"{name} has no header with {_field_names(fields)}, nor just those columns in that order. "
        "Add or mend the header row."
    )


def _all_rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    try:
        # Without strict, a quote that is never closed would swallow the rows after it.
        return list(read_rows(lines, delimiter, strict=True))
    except csv.Error:
        if delimiter != "\t":
            raise
        # Between tabs, people leave quotes unescaped.
        return list(read_rows(lines, delimiter, quoting=csv.QUOTE_NONE))
