"""Streams the records of a JSON Lines, JSON, CSV or Parquet file."""

import contextlib
import csv
import gzip
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import IO, NamedTuple

import pyarrow.parquet as pq
from fsspec.core import url_to_fs

from ....core.errors import UserError, require
from ..delimited import DELIMITERS, find_delimiter, read_rows
from ..sources import is_gzipped, plain_name, suffix_of, text_encoding
from ..tables import errors_named
from .shapes import SHAPES, field_name, has_shape, is_message

KINDS = ".jsonl, .json, .csv, .parquet or .txt"
TEXT_SUFFIXES = (".txt", ".md")
#: A JSON list is parsed whole.
MAX_JSON_CHARACTERS = 500_000_000
_TABLE_SUFFIXES = (".csv", ".tsv")
#: Matches the files that describe a data set.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state|meta|metadata)\.(md|txt|json)", re.IGNORECASE
)
#: The header must be among this many lines.
_TOP_LINES = 20


class Record(NamedTuple):
    #: What ``number`` counts, from 1: Line, Item or Row.
    unit: str
    number: int
    #: The parsed value, or a UserError that says what is wrong with "it".
    value: object


def is_chat_file(name: str) -> bool:
    """Returns whether to take a file that is found in a folder."""
    is_known = suffix_of(name) in (".jsonl", ".ndjson", ".json", ".parquet", *_TABLE_SUFFIXES, *TEXT_SUFFIXES)
    return is_known and not _NOT_DATA.fullmatch(PurePosixPath(plain_name(name)).name)


def read_records(name: str, encoding: str) -> Iterator[Record]:
    system, path = url_to_fs(name)
    with errors_named(name, encoding), contextlib.ExitStack() as stack:
        binary = stack.enter_context(system.open(path, "rb"))
        if is_gzipped(name):
            binary = stack.enter_context(gzip.open(binary))
        if suffix_of(name) == ".parquet":
            batches = pq.ParquetFile(binary, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from (Record("Row", number, row) for number, row in enumerate(rows, start=1))
        else:
            read = _table_records if suffix_of(name) in _TABLE_SUFFIXES else _json_records
            yield from read(io.TextIOWrapper(binary, text_encoding(encoding), newline=""), name)


def _require_no_nul(line: str) -> None:
    if "\0" in line:
        raise UnicodeError("it has NUL characters, as UTF-16 has")


def _json_records(file: IO[str], name: str) -> Iterator[Record]:
    """Reads a value a line, unless the first line opens one that goes on below."""
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_JSON_CHARACTERS + 1), ""), start=1):
        if not line.strip():
            continue
        _require_no_nul(line)
        _require_small(line, name)
        try:
            # Files that were concatenated keep each one's byte order mark.
            value = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            if is_first and (line.lstrip().startswith("[") or line.strip() == "{"):
                yield from _items(_whole_json("\n" * (number - 1) + line + file.read(MAX_JSON_CHARACTERS), name), 1)
                return
            value = UserError(f"It is not JSON ({getattr(error, 'msg', 'too deep')}). Give one object a line.")
        yield from _items(value, number) if is_first else [Record("Line", number, value)]
        is_first = False


def _require_small(text: str, name: str) -> None:
    require(
        len(text) <= MAX_JSON_CHARACTERS,
        f"{name} is one JSON value of over {MAX_JSON_CHARACTERS:,} characters. Save it as JSON Lines or Parquet.",
    )


def _whole_json(text: str, name: str) -> object:
    _require_small(text, name)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"Line {error.lineno} of {name} is not JSON ({error.msg}). Give a list, or one object a line."
        ) from error
    except RecursionError as error:
        raise UserError(f"{name} is nested too deeply.") from error


def _items(value: object, line: int) -> Iterator[Record]:
    """Yields the items of a list of records. Any other value, a list of messages too, is one record."""
    if isinstance(value, list) and not (value and is_message(value[0])):
        yield from (Record("Item", number, item) for number, item in enumerate(value, start=1))
    else:
        yield Record("Line", line, value)


def _is_header(cells: list[str]) -> bool:
    return has_shape(list(map(field_name, cells)))


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_JSON_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _header_score(rows: list[list[str]]) -> int:
    return len(next(filter(_is_header, rows), []))


def _table_records(file: IO[str], name: str) -> Iterator[Record]:
    top = list(islice(file, _TOP_LINES))
    _require_no_nul("".join(top[:1]))
    with _long_cells():
        delimiter = find_delimiter(top, _header_score, _TOP_LINES)
        if delimiter is None:
            raise UserError(f"{name} has no header with {SHAPES}. Add or mend the header row.")
        header: list[str] = []
        line = 0
        try:
            # Without strict, a quote that is never closed would swallow the rows after it.
            for line, cells in read_rows(chain(top, file), delimiter, strict=True):
                if not "".join(cells).strip(DELIMITERS):
                    continue  # an empty row of a table with one column, whose delimiter cannot be told
                if not header:
                    header = cells if _is_header(cells) else []
                elif any(cell.strip() for cell in cells[len(header) :]):
                    yield Record(
                        "Line",
                        line,
                        UserError(
                            f"It has more than {len(header)} cells. Put quotes around a cell with {delimiter!r} in it."
                        ),
                    )
                elif [
                    cell.removeprefix("\ufeff") for cell in cells
                ] != header:  # files that were concatenated repeat it
                    yield Record("Line", line, dict.fromkeys(header) | dict(zip(header, cells, strict=False)))
        except csv.Error as error:
            raise UserError(
                f"The row after line {line} of {name} has a stray quote ({error}). Put quotes around such a cell, and "
                "double those inside it."
            ) from error
