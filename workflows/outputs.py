"""Checks the inference verbs' output paths, and writes their plots and CSV files."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import require
from ..core.files import atomic_file
from ..core.run.folder import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def check_new(*paths: StrPath | None) -> None:
    """Refuses any path that exists, so that no verb overwrites a file."""
    for path in filter(None, paths):
        require(not Path(path).exists(), f"{path} already exists. Remove it, or give another name.")


def check_plot_path(path: StrPath | None) -> None:
    is_drawable = not path or Path(path).suffix.lower() in _PLOT_FORMATS
    require(is_drawable, f"--plot {path} must end in {', '.join(_PLOT_FORMATS)}.")


def save_figure(figure: "Figure", path: Path) -> None:
    with atomic_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def as_text_cell(text: str) -> str:
    """Keeps a spreadsheet from running a cell such as =CMD() as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _format_cell(value: Any, spec: str) -> str:
    return as_text_cell(value) if spec == "s" else format(value, spec)


def csv_text(rows: Iterable[Mapping[str, Any]], formats: Mapping[str, str]) -> str:
    """Returns the rows as CSV. ``formats`` has each column's format spec, which is "s" for text that a user gave."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(formats)
    for row in rows:
        writer.writerow(_format_cell(row[column], spec) for column, spec in formats.items())
    return text.getvalue()
