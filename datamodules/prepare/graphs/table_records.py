"""Finds the records in a CSV or TSV table, among the titles, comments and footers that people and programs add."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from typing import NamedTuple

from ....core.errors import UserError, require
from ....core.messages import counted, say, warn
from ..delimited import find_delimiter, read_rows, top_rows
from .fields import Fault, Fields, Record, field_names, find_columns, has_fields, pick, plain_label

#: The header must be among this many rows.
_TOP_ROWS = 20
#: Matches a cell of the line that Markdown or a database's shell draws below a header.
_RULE = re.compile(r":?[-+=]{3,}:?")
#: Matches the start of a row about the table, such as "Total", "(8 rows)" or "Exported: 2024-01-31".
_NOTE = re.compile(r"\W*(total\b|[\d,]+ (rows?|records?|triples?)\b|(exported|generated)\b|\w+:(\s|$))", re.IGNORECASE)
#: Matches what pandas, R, Excel and Spark call columns that have no names, as joined plain labels.
_UNNAMED = re.compile(r"(|v|x|c|col|column|field)(0,\1[1],\1[2]|1,\1[2],\1[3])")


class _Row(NamedTuple):
    line: int
    cells: list[str]
    #: Why the line could not be split into cells.
    fault: Fault | None = None


def table_records(text: str, name: str, fields: Fields) -> Iterator[Record]:
    """Yields each data row's values in the order of the fields, or its Fault."""
    # Files that were concatenated keep each one's byte order mark, and DOS ends a file with Ctrl-Z.
    lines = [line.removeprefix("\ufeff") for line in io.StringIO(text.removesuffix("\x1a"), newline="")]
    require(top_rows(lines, ",", 1), f"{name} is empty.")
    delimiter = find_delimiter(lines, lambda rows: _score(rows, fields), _TOP_ROWS)
    if delimiter is None:
        raise _no_header(name, fields)
    rows = _all_rows(lines, delimiter)
    at = next((index for index, row in enumerate(rows[:_TOP_ROWS]) if has_fields(row.cells, fields)), None)
    columns: Sequence[int | None]
    if at is None:
        header = []
        rows, first_column = _without_header(rows, len(fields))
        width = first_column + len(fields)
        columns = range(first_column, width)
        _check_first_row_is_data(rows, columns, name, fields)
    else:
        header = rows[at].cells
        _warn_of_data_above(rows[:at], rows[at], name)
        rows = rows[at + 1 :]
        # R writes no name above its row numbers.
        if _is_numbered(rows) and all(len(row.cells) == len(header) + 1 and row.cells[-1].strip() for row in rows):
            header = ["", *header]
        width = len(header)
        columns = find_columns(header, fields)

    while rows and _is_note(rows[-1].cells, columns, width):
        say(f"Line {rows.pop().line} of {name} is taken for a footer, and left out.")
    labels = _sorted_labels(header)
    for line, cells, fault in rows:
        if fault:
            yield Record("Line", line, fault)
        elif _is_comment_or_rule(cells, columns, width):
            continue
        elif any(cell.strip() for cell in cells[width:]):
            cause = f"has more than {width} cells. Put quotes around a cell with {delimiter!r} in it."
            yield Record("Line", line, Fault(cause))
        elif header and plain_label(cells[0]) in (*labels, "") and _sorted_labels(cells) == labels:
            # Files that were concatenated repeat their header, each in its own order.
            columns = find_columns(cells, fields)
        else:
            yield Record("Line", line, pick(cells, columns))


def _all_rows(lines: list[str], delimiter: str) -> list[_Row]:
    rows: list[_Row] = []
    start = 0
    while True:
        done = start
        try:
            # Without strict, a quote that is never closed would swallow the rows after it.
            for number, cells in read_rows(islice(lines, start, None), delimiter, strict=True):
                done = start + number
                rows.append(_Row(done, cells))
        except csv.Error as error:
            if delimiter == "\t":
                # Between tabs, people leave quotes unescaped.
                return [_Row(*row) for row in read_rows(lines, delimiter, quoting=csv.QUOTE_NONE)]
            start = next(at + 1 for at in range(done, len(lines)) if _is_more_than_blanks(lines[at], delimiter))
            cause = f"has a stray quote ({error}). Put quotes around such a cell, and double those inside it."
            rows.append(_Row(start, [""], Fault(cause)))
        else:
            return rows


def _is_more_than_blanks(line: str, delimiter: str) -> bool:
    try:
        return any(read_rows([line], delimiter, strict=True))
    except csv.Error:
        return True


def _score(rows: list[list[str]], fields: Fields) -> int:
    """Ranks a header first, then one cell a field in every row, then the share of such rows, if it is half or more."""
    if any(has_fields(row, fields) for row in rows):
        return 102
    if {len(row) for row in rows} == {len(fields)}:
        return 101
    data, first = _without_header([_Row(0, cells) for cells in rows], len(fields))
    width = first + len(fields)
    whole = sum(_is_whole(row.cells, range(first, width), width) for row in data)
    return 100 * whole // len(data) if data and 2 * whole >= len(data) else 0


def _without_header(rows: list[_Row], count: int) -> tuple[list[_Row], int]:
    """Returns the rows below any titles, and the first of the data's ``count`` columns."""
    rows = list(dropwhile(lambda row: not row.fault and _is_title(row.cells, count), rows))
    # Only the rows below tell whether 0, 1, 2 are the names of columns or a triple of ids.
    has_words = any(not cell.isdigit() for row in rows[1:2] for cell in _filled(row.cells))
    if has_words and _UNNAMED.fullmatch(",".join(map(plain_label, _filled(rows[0].cells)))):
        rows = rows[1:]
    has_margin = all(not row.cells[0].strip() for row in rows) or _is_numbered(rows)
    return rows, int(has_margin and all("".join(row.cells[count:]).strip() for row in rows[:2]))


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _sorted_labels(cells: list[str]) -> list[str]:
    return sorted(map(plain_label, _filled(cells)))


def _is_numbered(rows: list[_Row]) -> bool:
    """Returns whether the first column counts the rows, from 0 or 1."""
    numbers = [row.cells[0].strip() for row in rows[:_TOP_ROWS]]
    return len(numbers) > 1 and any(numbers == [str(first + n) for n in range(len(numbers))] for first in (0, 1))


def _is_whole(cells: list[str], columns: Sequence[int | None], width: int) -> bool:
    return all(value and str(value).strip() for value in pick(cells, columns)) and not _filled(cells[width:])


def _is_title(cells: list[str], count: int) -> bool:
    return (
        len(_filled(cells)) == 1
        or _is_note(cells, range(count), count)
        or _is_comment_or_rule(cells, range(count), count)
    )


def _is_note(cells: list[str], columns: Sequence[int | None], width: int) -> bool:
    return len(_filled(cells)) <= 2 and bool(_NOTE.match(cells[0])) and not _is_whole(cells, columns, width)


def _is_comment_or_rule(cells: list[str], columns: Sequence[int | None], width: int) -> bool:
    """A whole row is never a comment, since a hashtag or a line of code begins like one."""
    if not cells[0].startswith(("#", "//", "```")):
        return all(_RULE.fullmatch(cell.strip()) for cell in cells if cell.strip())
    is_marked = len(_filled(cells)) == 1 or cells[0].startswith(("# ", "// "))
    return is_marked and "\n" not in cells[0] and not _is_whole(cells, columns, width)


def _warn_of_data_above(above: list[_Row], header: _Row, name: str) -> None:
    if full := sum(len(_filled(row.cells)) == len(_filled(header.cells)) for row in above):
        warn(
            f"Line {header.line} of {name} is taken for the header, which leaves out {counted(full, 'full row')} "
            "above it. If that is data, put a header on the first line."
        )


def _check_first_row_is_data(rows: list[_Row], columns: range, name: str, fields: Fields) -> None:
    """Refuses a header that names only some of the fields. Otherwise it shows the user how the row is read."""
    if not rows:
        raise _no_header(name, fields)
    first = rows[0].cells
    # A single letter or "sub" may well be data, and so is a word that comes again in its column, as "type" does.
    names = {word for field in fields for word in field if len(word) > 1 and word != "sub"}
    others = [row.cells for row in rows if row.cells != first]
    for column, cell in enumerate(first):
        if plain_label(cell) in names and not any(cells[column : column + 1] == [cell] for cells in others):
            raise _no_header(name, fields)
    values = zip(fields, first[columns.start :], strict=False)
    reading = ", ".join(f"{field[0]} {cell[:40]!r}" for field, cell in values)
    row = "its first row" if rows[0].line == 1 else f"its data begins on line {rows[0].line}, which"
    say(f"{name} has no header that litrig knows, so {row} is read as {reading}.")


def _no_header(name: str, fields: Fields) -> UserError:
    return UserError(
        f"{name} has no header with {field_names(fields)}, nor just those columns in that order. "
        "Add or mend the header row."
    )
