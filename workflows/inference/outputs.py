"""What the verbs that write files for people have in common."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...core.errors import require
from ...core.files import atomic_file
from ...core.run.folder import StrPath

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def check_new(*paths: StrPath | None) -> None:
    for path in filter(None, paths):
        require(not Path(path).exists(), f"{path} already exists. Remove it, or give another name.")


def check_plot_path(path: StrPath | None) -> None:
    is_drawable = not path or Path(path).suffix.lower() in _PLOT_FORMATS
    require(is_drawable, f"--plot {path} must end in {', '.join(_PLOT_FORMATS)}.")


def save_figure(figure: Any, path: Path) -> None:
    with atomic_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def as_text_cell(text: str) -> str:
    """A spreadsheet would run a cell such as =CMD() as a formula."""
    return "'" * text.startswith(_FORMULA_STARTS) + text


def csv_text(rows: Iterable[Mapping[str, Any]], formats: Mapping[str, str]) -> str:
    """``formats`` has the columns, each with a format spec; "s" is for text that users gave."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(formats)
    for row in rows:
        writer.writerow(as_text_cell(row[n]) if spec == "s" else format(row[n], spec) for n, spec in formats.items())
    return text.getvalue()
