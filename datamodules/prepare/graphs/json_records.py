"""Streams the records of JSON Lines or JSON, and keeps each number as the text that was written."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

from ....core.errors import UserError, require

SUFFIXES = (".jsonl", ".ndjson", ".json")
#: A value that takes several lines is parsed whole.
MAX_CHARACTERS = 500_000_000
#: As floats, 1.50 and 1e3 would become 1.5 and 1000.0. Without strict, a text may have a tab in it.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)
#: Files that were concatenated keep each one's byte order mark, and DOS ends a file with Ctrl-Z.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?:#|//).*)*")
#: A list or an object that holds the records may be inside this many others.
_MAX_WRAPPERS = 4


class Record(NamedTuple):
    #: What ``number`` counts, from 1: Line, or Item in a file that is one list.
    unit: str
    number: int
    value: object


class Fault(NamedTuple):
    """Stands for a record that cannot be read."""

    #: Follows the record's location, as in "is not JSON."
    cause: str


def json_records(file: IO[str], name: str, is_record: Callable[[dict[str, object]], bool]) -> Iterator[Record]:
    """Yields the records, out of any lists and objects that only wrap them. A line that is not JSON gives a Fault."""
    values = _values(file, name)
    first_two = list(islice(values, 2))
    for line, value in chain(first_two, values):
        records = _unwrapped(value, is_record, _MAX_WRAPPERS)
        if len(first_two) == 1 and len(records) > 1:
            yield from (Record("Item", number, record) for number, record in enumerate(records, start=1))
        else:
            yield from (Record("Line", line, record) for record in records)


def _unwrapped(value: object, is_record: Callable[[dict[str, object]], bool], depth: int) -> list[object]:
    if isinstance(value, list) and depth and not value:
        return []
    if isinstance(value, list) and depth and isinstance(value[0], dict | list):
        return [record for item in value for record in _unwrapped(item, is_record, depth - 1)] if depth > 3 else value
    if isinstance(value, dict) and depth and not is_record(value):
        inner = [_unwrapped(part, is_record, depth - 1) for part in value.values() if isinstance(part, dict | list)]
        holders = [part for part in inner if any(isinstance(item, dict) and is_record(item) for item in part)]
        # Of several, such as train and test, none is taken for the user.
        if len(holders) == 1:
            return holders[0]
    return [value]


def _values(file: IO[str], name: str) -> Iterator[tuple[int, object]]:
    """Yields each top-level value with the number of the line where it begins."""
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), start=1):
        _check(line, name)
        values = _line_values(line, number)
        if is_first and values and isinstance(values[0][1], Fault) and line.lstrip().startswith(("[", "{")):
            if line.rstrip().endswith(("[", "{", ",")):
                yield from _values_across_lines(line + file.read(MAX_CHARACTERS), number, name)
                return
        yield from values
        is_first = is_first and not values


def _check(text: str, name: str) -> None:
    if "\0" in text:
        raise UnicodeError("it has NUL characters, as UTF-16 has")
    require(
        len(text) <= MAX_CHARACTERS,
        f"{name} is one JSON value of over {MAX_CHARACTERS:,} characters. Save it as JSON Lines.",
    )


def _line_values(line: str, number: int) -> list[tuple[int, object]]:
    try:
        return list(_decoded(line, number))
    except (json.JSONDecodeError, RecursionError) as error:
        return [(number, Fault(f"is not JSON ({getattr(error, 'msg', 'too deep')}). Give one object a line."))]


def _values_across_lines(text: str, first_line: int, name: str) -> Iterator[tuple[int, object]]:
    _check(text, name)
    try:
        yield from _decoded(text, first_line)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(
            f"Line {line} of {name} is not JSON ({error.msg}). Give a list, or one object a line."
        ) from error
    except RecursionError as error:
        raise UserError(f"{name} is nested too deeply.") from error


def _decoded(text: str, line: int) -> Iterator[tuple[int, object]]:
    start = end = 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        value, end = _DECODER.raw_decode(text, start)
        yield line, value
