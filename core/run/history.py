"""telemetry.jsonl: one JSON object a line, one line a step, in order."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole row, and the offset at which it ends. A line that a kill or a full disk tore is passed over."""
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
    """Drop the rows after ``step``, which a resumed run is about to live through again, and any torn end."""
    if path.is_file():
        keep = max((end for row, end in read_rows(path) if row["step"] <= step), default=0)
        with path.open("r+b") as file:
            file.truncate(keep)


def append_row(path: Path, row: dict[str, Any]) -> None:
    """Add a whole line or, when the write fails, nothing."""
    line = json.dumps(row, allow_nan=False).encode() + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        start = file.tell()
        if file.write(line) != len(line):
            file.truncate(start)
            raise OSError("the disk took only part of a line")
