"""Reads and writes telemetry.jsonl, which has one JSON object for each logged step, in order."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields each row and the byte offset of its end. It skips a line that a kill or a full disk cut short."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        end = 0
        for line in file:
            end += len(line)
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and "step" in row:
                yield row, end


def cut_after(path: Path, step: int) -> None:
    """Truncates the file after the row of ``step``, since a resumed run logs the later steps again."""
    if path.is_file():
        size = max((end for row, end in read_rows(path) if row["step"] <= step), default=0)
        with path.open("r+b") as file:
            file.truncate(size)


def append_row(path: Path, row: dict[str, Any]) -> None:
    """Appends one row. A failed write leaves the file as it was."""
    line = json.dumps(row, allow_nan=False).encode() + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        start = file.tell()
        if file.write(line) != len(line):
            file.truncate(start)
            raise OSError("the disk took only part of a line")
