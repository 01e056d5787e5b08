"""Opens a table of bars as header rows and chunks of data rows: CSV, TSV or Parquet, gzipped, zipped or not."""

import contextlib
import csv
import gzip
import io
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import PurePosixPath
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.core import url_to_fs

from ...core.errors import UserError, first_line, require
from .delimited import find_delimiter, read_rows
from .sources import is_gzipped, plain_name, suffix_of, text_encoding

KINDS = ".csv, .tsv, .txt, .parquet or .zip"
ROWS_AT_ONCE = 250_000
#: The data must begin within this many lines.
_SAMPLE_LINES = 60
#: Matches a number with any thousands marks, and with a sign such as $ before or after it.
_NUMBER = re.compile(r"[^\w\s]?\s*-?[\d.,' \u00a0\u202f]*\d(e[+-]?\d+)?\s*[^\w\s]?", re.IGNORECASE)
_CELL_ACROSS_LINES = re.compile(r'(?:^|[,;\t|]) *"([^"]*\n[^"]*)"(?:[,;\t|]|$)')
_NUMBER_BEFORE_DELIMITER = re.compile(r"\d[,;\t|]")
_MAX_LINES_IN_CELL = 20


@dataclass
class Table:
    name: str
    #: All rows above the data, titles included.
    headers: list[list[str]]
    #: The data, ROWS_AT_ONCE rows at a time, with its columns numbered from 0.
    chunks: Iterator[pd.DataFrame]


def is_table_file(name: str) -> bool:
    return suffix_of(name) in (".csv", ".tsv", ".txt", ".parquet", ".zip")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(unicodedata.normalize("NFKC", cell).strip()))


@contextlib.contextmanager
def errors_named(name: str, encoding: str) -> Iterator[None]:
    """Turns the errors of decoding, decompressing and parsing into a UserError that names the file."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{name} is not {encoding} text. Give its --encoding, such as cp1252 or utf-16.") from error
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error, pa.ArrowException) as error:
        raise UserError(f"Cannot read {name}: {first_line(error)}.") from error


def open_tables(name: str, encoding: str, multiline_cells: bool = True) -> Iterator[Table]:
    """Yields the file's table, or each table in a zip. A table must be read before the next is asked for."""
    system, path = url_to_fs(name)
    name = plain_name(name)
    with system.open(path, "rb") as file:
        if suffix_of(name) != ".zip":
            yield _open_table(name, file, encoding, multiline_cells)
            return
        with zipfile.ZipFile(file) as archive:
            visible = [member for member in archive.namelist() if not PurePosixPath(member).name.startswith(".")]
            members = sorted(filter(is_table_file, visible))
            require(members, f"{name} has no {KINDS} files.")
            for member in members:
                with archive.open(member) as member_file:
                    yield _open_table(f"{name}/{member}", member_file, encoding, multiline_cells)


def _open_table(name: str, file: IO[bytes], encoding: str, multiline_cells: bool) -> Table:
    if is_gzipped(name):
        file = gzip.open(file)  # type: ignore[assignment]  # noqa: SIM115 (the caller closes what it wraps)
    if suffix_of(name) == ".parquet":
        return _parquet_table(name, file)
    lines = io.TextIOWrapper(file, text_encoding(encoding))
    return _text_table(name, _with_cells_joined(lines) if multiline_cells else lines)


def _parquet_table(name: str, file: IO[bytes]) -> Table:
    parquet = pq.ParquetFile(file)
    frames = (batch.to_pandas(ignore_metadata=True) for batch in parquet.iter_batches(ROWS_AT_ONCE))
    numbered = (frame.set_axis(range(frame.shape[1]), axis=1) for frame in frames)
    return Table(name, [parquet.schema_arrow.names], numbered)


def _text_table(name: str, file: Iterable[str]) -> Table:
    lines = (_without_unclosed_quotes(line) for line in file if line.strip(' \t\n,;|"'))
    sample = list(islice(lines, _SAMPLE_LINES))
    require(sample, f"{name} is empty.")
    if "\0" in sample[0]:
        raise UnicodeError("it has NUL characters, as UTF-16 has")
    for data_rows in (_rows_with_four_prices, _rows_below_a_header):
        if delimiter := find_delimiter(sample, lambda rows: len(data_rows(rows)), _SAMPLE_LINES):  # noqa: B023
            rows = (cells for _, cells in read_rows(chain(sample, lines), delimiter))
            top = list(islice(rows, _SAMPLE_LINES))
            first = data_rows(top)[0]
            # A first bar that lacks a price is a bad row to count, and no title.
            while first > 1 and len(top[first - 1]) == len(top[first]) and sum(map(is_number, top[first - 1])) >= 3:
                first -= 1
            headers = [[cell.strip() for cell in row] for row in top[:first]]
            width = max(len(top[first]), len(headers[-1]) if headers else 0)
            return Table(name, headers, _chunks(chain(top[first:], rows), width))
    raise UserError(
        f"{name} is no table of bars: no row near its top has prices between commas, semicolons, tabs or bars. "
        "Give a table of open, high, low and close, or of closes under a header."
    )


def _rows_with_four_prices(rows: list[list[str]]) -> list[int]:
    return [index for index, row in enumerate(rows) if len(row) >= 4 and sum(map(is_number, row)) >= 4]


def _rows_below_a_header(rows: list[list[str]]) -> list[int]:
    """Finds the data of a table that has fewer prices, such as Date,Close: rows with a number, as wide as a header."""
    for index, (above, row) in enumerate(pairwise(rows), 1):
        is_header = sum(bool(cell.strip()) for cell in above) >= 2 and not any(map(is_number, above))
        if is_header and len(row) == len(above) and any(map(is_number, row)):
            return [later for later in range(index, len(rows)) if len(rows[later]) == len(above)]
    return []


def _with_cells_joined(lines: Iterator[str]) -> Iterator[str]:
    """Joins the lines of a quoted cell that has line breaks. A stray quote, which bars follow, joins nothing."""
    ahead: list[str] = []
    while line := ahead.pop(0) if ahead else next(lines, ""):
        while line.count('"') % 2:
            ahead += islice(lines, _MAX_LINES_IN_CELL - len(ahead))
            closing = next((index for index, later in enumerate(ahead) if '"' in later.replace('""', "")), None)
            if closing is None:
                break
            rest = "".join(ahead[: closing + 1])
            cell = _CELL_ACROSS_LINES.search((line + rest).replace('""', ""))
            if not cell or len(_NUMBER_BEFORE_DELIMITER.findall(cell[1])) >= 4:
                break
            line = (line + rest).removesuffix("\n").replace("\n", " ") + "\n"
            del ahead[: closing + 1]
        yield line


def _without_unclosed_quotes(line: str) -> str:
    """Drops the quotes of a line that has an odd number. An open one would swallow the rest of the file."""
    return line.replace('"', "") if line.count('"') % 2 else line


def _chunks(rows: Iterator[list[str]], width: int) -> Iterator[pd.DataFrame]:
    while chunk := list(islice(rows, ROWS_AT_ONCE)):
        yield pd.DataFrame([row if len(row) == width else _resized(row, width) for row in chunk], dtype="string")


def _resized(row: list[str], width: int) -> list[str]:
    """Pads a short row. A row with cells to spare has shifted columns, so it is emptied, and counts as a bad row."""
    has_extra_cells = any(cell.strip() for cell in row[width:])
    return [""] * width if has_extra_cells else (row + [""] * width)[:width]
