"""Defines a row of the results, and streams rows as JSON Lines or CSV."""

import codecs
import csv
import json
import re
from collections.abc import Iterable
from typing import BinaryIO, TypedDict

from ..outputs import as_text_cell

_NUMBER = re.compile(r"[-+]?[0-9][0-9.,]*")
#: JSON allows these unescaped, but a terminal obeys some, and str.splitlines breaks at others.
_BETTER_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029]")


class Row(TypedDict):
    """One statement of a triple."""

    source: str
    line: int
    head: str
    relation: str
    tail: str
    probability: float
    evidence: str


def as_json(row: Row) -> str:
    return _BETTER_ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(row, ensure_ascii=False))


def write_json_lines(rows: Iterable[Row], file: BinaryIO) -> None:
    for row in rows:
        file.write(f"{as_json(row)}\n".encode())


def write_csv(rows: Iterable[Row], file: BinaryIO) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(file), lineterminator="\n")
    writer.writerow(Row.__annotations__)
    for row in rows:
        writer.writerow(map(_cell, row.values()))


def _cell(value: object) -> object:
    # A signed number begins like a formula, and runs nothing.
    return as_text_cell(value) if isinstance(value, str) and not _NUMBER.fullmatch(value) else value
