"""The report verb: runs' curves and configs as one HTML page, with no script and nothing to fetch."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template

import yaml

from ...core.errors import require
from ...core.files import read_json, write_text
from ...core.messages import counted, warn
from ...core.run.config import flattened
from ...core.run.folder import RunFolder, StrPath
from ...core.run.health import verdict
from ...core.run.history import read_rows
from .svg_chart import COLORS, Curve, chart

_NOT_CURVES = ("step", "time", "epoch")
_NOT_DRAWN = re.compile(r"(_se|/days|/moves)/")
#: A baseline's name is its metric's with one of these in it.
_BASELINE = re.compile(r"_(majority|reverse|zero)(?=/\d+$)|(?<=/)(frequent|copy)/")
_OWN_MARK = b'content="litrig report"'


class _Run:
    def __init__(self, path: StrPath) -> None:
        self.folder = RunFolder(path)
        require(self.folder.telemetry.is_file(), f"{path} has no telemetry.jsonl. Give the folder of a run.")
        self.curves: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.restarts: list[int] = []
        self.last_step = 0
        for row, _ in read_rows(self.folder.telemetry):
            self.last_step = row["step"]
            self.restarts += row.get("resumed_at", [])
            for name, value in row.items():
                if name not in _NOT_CURVES and not _NOT_DRAWN.search(name) and isinstance(value, int | float):
                    self.curves[name].append((row["step"], value))
        self.config_text = self.folder.config.read_text(encoding="utf-8") if self.folder.config.exists() else ""

    def summary(self) -> list[str]:
        beat = read_json(self.folder.heartbeat)
        restarts = counted(len(self.restarts), "restart")
        state = f"{verdict(beat)} at " if "stuck_after" in beat else ""
        lines = [f"{state}step {beat.get('step', self.last_step):,}, {restarts}"]
        for verb in ("validate", "test"):
            measured = read_json(self.folder.metrics / f"{verb}.json")
            if shown := [f"{name} {value:.4g}" for name, value in measured.items() if value is not None][:4]:
                lines.append(f"Whole split: {', '.join(shown)}")
        return lines


def _with_curves(paths: Sequence[StrPath]) -> list[StrPath]:
    """Leaves out the runs that ended before their first step, which a glob such as runs/* also names."""
    for path in paths:
        require(not str(path).startswith("hf://"), f"A report is of local folders. Download {path} first.")
    unstarted = [path for path in paths if RunFolder(path).root.is_dir() and not RunFolder(path).telemetry.is_file()]
    if not 0 < len(unstarted) < len(paths):
        return list(paths)
    warn(f"Left out, with no telemetry.jsonl: {', '.join(map(str, unstarted))}.")
    return [path for path in paths if path not in unstarted]


def report(runs: StrPath | Sequence[StrPath], out: StrPath = "report.html") -> Path:
    """Write a self-contained page of the runs' curves, restarts and configs; returns its path."""
    found = [_Run(path) for path in _with_curves([runs] if isinstance(runs, str | os.PathLike) else runs)]
    target = Path(out)
    require(
        not target.exists() or (target.is_file() and _OWN_MARK in _start_of(target)),
        f"{out} exists and is no litrig report. Remove it, or give another --out.",
    )
    names = [run.folder.root.name for run in found]
    if len(set(names)) < len(names):
        names = [str(run.folder) for run in found]
    cards = [
        f'<div class="run c{number % COLORS}"><b>{escape(name)}</b>'
        + "".join(f"<div>{escape(line)}</div>" for line in run.summary())
        + "</div>"
        for number, (name, run) in enumerate(zip(names, found, strict=True))
    ]
    page = Template((Path(__file__).parent / "report.html").read_text(encoding="utf-8"))
    parts = {"runs": "".join(cards), "charts": _charts(found), "config": _configs(names, found)}
    write_text(target, page.substitute(parts, title=escape(", ".join(names))))
    return target


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _section(metric: str) -> str:
    if "loss" in metric:
        return "Loss"
    is_rig = metric in ("lr", "grad_norm", "data_wait_fraction") or metric.endswith(("_per_second", "memory_gb"))
    return "Optimizer and machine" if is_rig else "Metrics"


def _by_chart(runs: list[_Run]) -> dict[str, list[Curve]]:
    charts = defaultdict(list)
    for number, run in enumerate(runs):
        for name, points in run.curves.items():
            metric, rule = _BASELINE.sub("", name), _BASELINE.search(name)
            if rule and metric in run.curves:
                charts[metric].append(Curve(number, points, (), rule[1] or rule[2]))
            else:
                charts[name].append(Curve(number, points, run.restarts))
    return charts


def _charts(runs: list[_Run]) -> str:
    last_step = max(1, *(run.last_step for run in runs))
    sections: dict[str, list[str]] = {"Loss": [], "Metrics": [], "Optimizer and machine": []}
    for metric, curves in _by_chart(runs).items():
        sections[_section(metric)].append(chart(metric, curves, last_step))
    return "\n".join(
        f'<h2>{title}</h2><div class="charts">{"".join(charts)}</div>' for title, charts in sections.items() if charts
    )


def _configs(names: list[str], runs: list[_Run]) -> str:
    settings = [dict(flattened(yaml.safe_load(run.config_text) or {})) for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own if key != "run_dir")
    rows = [[key, *(str(own.get(key, "")) for own in settings)] for key in keys]
    differing = ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows if len(set(row[1:])) > 1]
    header = "".join(f'<th class="c{number % COLORS}">{escape(name)}</th>' for number, name in enumerate(names))
    table = f'<div class="scroll"><table><tr><th>What differs</th>{header}<tr>{"<tr>".join(differing)}</table></div>'
    whole = [
        f"<details{' open' if len(runs) == 1 else ''}><summary>{escape(name)}/config.yaml</summary>"
        f"<pre>{escape(run.config_text)}</pre></details>"
        for name, run in zip(names, runs, strict=True)
    ]
    return (table if differing else "") + "".join(whole)
