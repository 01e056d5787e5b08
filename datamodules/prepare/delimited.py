"""Splits delimited text (CSV, TSV and the like) into rows, for tables of bars, of triples and of queries."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

#: In order of preference. The comma is last because it also occurs inside numbers, dates and sentences.
DELIMITERS = "\t;|,"


def read_rows(lines: Iterable[str], delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row that is not blank. ``dialect`` goes to ``csv.reader``."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)
    return ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def top_rows(lines: Iterable[str], delimiter: str, count: int) -> list[list[str]]:
    return [cells for _, cells in islice(read_rows(lines, delimiter), count)]


def find_delimiter(lines: Sequence[str], score: Callable[[list[list[str]]], int], rows: int) -> str | None:
    """Returns the delimiter under which the first ``rows`` rows score highest, or None if they always score 0.

    The caller's ``score`` says how well rows fit the table that it expects. ``csv.Sniffer`` only counts characters, so
    a title above the table or commas in free text mislead it.
    """
    scores = {delimiter: score(top_rows(lines, delimiter, rows)) for delimiter in DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else None
