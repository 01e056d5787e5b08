"""Streams the records of JSON Lines or JSON, and keeps each number as the text that was written."""

import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO

from ....core.errors import UserError, require
from .fields import Fault, Record, plain_label

SUFFIXES = (".jsonl", ".ndjson", ".json")
#: A value that takes several lines is parsed whole.
MAX_CHARACTERS = 500_000_000
#: As floats, 1.50 and 1e3 would become 1.5 and 1000.0. Without strict, a text may have a tab in it.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)
#: Files that were concatenated keep each one's byte order mark, and DOS ends a file with Ctrl-Z.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?:#|//|```).*)*")
#: Matches a string, which stays, or what people type and JSON forbids: a comment, a last comma or a number like 007.
_SLIP = re.compile(r'("(?:[^"\\]|\\.)*")|//.*|,(?=\s*[\]}])|(?<![\w.+-])(0\d[\d.]*)')
_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*"[^"\n]*"\s*:|\[\s*"[^"\n]*"\s*,\s*")')
#: A list or an object that holds the records may be inside this many others.
_MAX_WRAPPERS = 4


def looks_like_json(text: str) -> bool:
    """Tells JSON under another suffix. An object of three fields has two commas, so it would pass for a table's row."""
    return bool(_JSON_START.match(text)) and text.rstrip().endswith(("}", "]"))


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
    if depth and isinstance(value, list) and (not value or isinstance(value[0], dict | list)):
        return [record for item in value for record in _unwrapped(item, is_record, depth - 1)]
    if depth and isinstance(value, dict) and not is_record(value):
        holders = []
        for label, part in value.items():
            inner = _unwrapped(part, is_record, depth - 1)
            # Only its label tells a list of triples from any other list of lists.
            is_named = plain_label(label) in ("triples", "queries") and isinstance(part, list)
            if is_named or any(isinstance(item, dict) and is_record(item) for item in inner):
                holders.append(inner)
        # Of several, such as train and test, none is chosen for the user.
        if len(holders) == 1:
            return holders[0]
    return [value]


def _values(file: IO[str], name: str) -> Iterator[tuple[int, object]]:
    """Yields each top-level value with its first line. There is one a line, unless the first goes on below."""
    is_first = True
    number = 0
    while line := file.readline(MAX_CHARACTERS + 1):
        number += 1
        _check(line, name)
        values = _line_values(line, number)
        is_open = line.lstrip().startswith(("[", "{")) and line.rstrip().endswith(("[", "{", ","))
        if is_first and is_open and isinstance(values[0][1], Fault):
            rest = file.read(MAX_CHARACTERS)
            _check(line + rest, name)
            try:
                yield from _parsed(line + rest, number)
                return
            except RecursionError as error:
                raise UserError(f"{name} is nested too deeply.") from error
            except json.JSONDecodeError as error:
                # A first record that is cut off after a comma spoils only its own line.
                is_cut_off = error.lineno == 2 and line.lstrip().startswith("{") and line.rstrip().endswith(",")
                require(
                    is_cut_off and rest.lstrip().startswith("{"),
                    f"Line {number + error.lineno - 1} of {name} is not JSON ({error.msg}). "
                    "Give a list, or one object a line.",
                )
                file = io.StringIO(rest)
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
        return _parsed(line, number)
    except (json.JSONDecodeError, RecursionError) as error:
        return [(number, Fault(f"is not JSON ({getattr(error, 'msg', 'too deep')}). Give one object a line."))]


def _parsed(text: str, line: int) -> list[tuple[int, object]]:
    try:
        return list(_decoded(text, line))
    except json.JSONDecodeError:
        return list(_decoded(_SLIP.sub(lambda slip: f'"{slip[2]}"' if slip[2] else slip[1] or "", text), line))


def _decoded(text: str, line: int) -> Iterator[tuple[int, object]]:
    start = end = 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        value, end = _DECODER.raw_decode(text, start)
        yield line, value
