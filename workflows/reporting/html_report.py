"""The report verb, which writes runs' curves and configs as one HTML page with no script and nothing to fetch."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template

import yaml

from ...core.errors import RunError, UserError, require
from ...core.files import read_json, write_text
from ...core.messages import counted, warn
from ...core.run.config import flattened
from ...core.run.folder import RunFolder, StrPath
from ...core.run.health import verdict
from ...core.run.history import read_rows
from ...core.run.restarts import read_restarts, restart_text
from ...core.secrets import redact
from ...core.stores.addresses import is_remote
from ...core.stores.cache import fetch_records
from .charts import Curve, Point, chart_html, color_of

#: These keys of a telemetry row say when it was written.
_NOT_METRICS = ("step", "time", "epoch")
#: Matches the standard errors, sample counts and details that come with some metrics.
_NOT_DRAWN = re.compile(r"(_se|/days|/moves|/below_[\d.]+)/")
#: Matches what a baseline adds to its metric's name, as in val/mae_zero/5 or val/copy/tail_mrr.
_BASELINE = re.compile(r"_(majority|reverse|zero|linear)(?=/\d+$)|(?<=/)(frequent|copy)/")
#: The template has this near its top, and only a file that has it is overwritten.
_REPORT_MARKER = b'content="litrig report"'
_LEGEND = (
    "Curves are by optimizer step, and the figure above each is its latest value. "
    "A dashed line is a restart, and a dotted one a baseline."
)
_RESULTS_SHOWN = 4
_SAMPLES_SHOWN = 6


def report(runs: StrPath | Sequence[StrPath], out: StrPath = "report.html") -> Path:
    """Writes a self-contained page of the runs' curves, restarts and configs, and returns its path."""
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    paths = [fetch_records(path) if is_remote(path) else path for path in paths]
    found = [_Run(path) for path in _started_runs(paths)]
    target = Path(out)
    require(
        not target.exists() or _is_report(target),
        f"{out} exists and is no litrig report. Remove it, or give another --out.",
    )
    names = [run.folder.root.name for run in found]
    if len(set(names)) < len(names):
        names = [str(run.folder) for run in found]
    body = (
        f'<div class="runs">{_cards_html(names, found)}</div>\n<p>{_LEGEND}</p>\n'
        f"{_charts_html(found)}{_music_html(names, found)}{_samples_html(names, found)}\n"
        f"<h2>Config</h2>\n{_differences_html(names, found)}{_configs_html(names, found)}"
    )
    write_text(target, page("report", ", ".join(names), body))
    return target


def page(verb: str, title: str, body: str) -> str:
    """Returns a whole page that a verb writes. ``title`` is text, and ``body`` is HTML."""
    template = Template((Path(__file__).parent / "report.html").read_text(encoding="utf-8"))
    return template.substitute(verb=verb, title=escape(title), body=body)


class _Run:
    """Reads what the report shows of one run folder."""

    def __init__(self, path: StrPath) -> None:
        self.folder = RunFolder(path)
        require(self.folder.telemetry.is_file(), f"{path} has no telemetry.jsonl. Give the folder of a run.")
        self.metrics: dict[str, list[Point]] = defaultdict(list)
        self.restarts: list[int] = []
        self.spikes: list[int] = []
        self.skipped: list[int] = []
        #: What the model wrote at each validation, by step.
        self.samples: dict[int, list[dict[str, str]]] = {}
        self.last_step = 0
        for row, _ in read_rows(self.folder.telemetry):
            self.last_step = row["step"]
            self.restarts += row.get("resumed_at", [])
            self.spikes += row.get("spike_at", [])
            self.skipped += row.get("skipped_at", [])
            if isinstance(row.get("samples"), list):
                self.samples[row["step"]] = row["samples"]
            for name, value in row.items():
                if name not in _NOT_METRICS and not _NOT_DRAWN.search(name) and isinstance(value, int | float):
                    self.metrics[name].append(Point(row["step"], value))
        # An earlier release left the tokens of URLs in the config.
        self.config_text = redact(self.folder.config.read_text(encoding="utf-8")) if self.folder.config.exists() else ""

    def may_write_music(self) -> bool:
        """Tells from the config and the data's description, so that no other run's weights are read."""
        config = dict(flattened(yaml.safe_load(self.config_text) or {}))
        model_class = str(config.get("model.class_path"))
        # A class that is not litrig's would have to be imported, and a report runs no code of the user's.
        if not model_class.startswith("litrig."):
            return False
        folders = [Path(str(config.get("data.init_args.path"))), *self.folder.data.glob("*/")]
        return model_class.endswith(".MusicTransformer") or any(
            "pieces" in read_json(one / "meta.json") for one in folders
        )

    def summary(self) -> list[str]:
        """Returns lines of text: the run's state, why it restarted, and the first results of validate and of test."""
        heartbeat = read_json(self.folder.heartbeat)
        state = f"{verdict(heartbeat)} at " if "stuck_after" in heartbeat else ""
        # Telemetry has every resume, by hand too, but loses one that was killed before its first save.
        automatic = read_restarts(self.folder)
        restarts = counted(max(len(self.restarts), len(automatic)), "restart")
        lines = [f"{state}step {heartbeat.get('step', self.last_step):,}, {restarts}"]
        lines += [f"Restarted {restart_text(restart)}" for restart in automatic]
        for event, steps in (("▼ The loss jumped", self.spikes), ("An update was skipped", self.skipped)):
            if steps:
                more = " and later" if len(steps) > _RESULTS_SHOWN else ""
                lines.append(f"{event} at step {', '.join(map(str, steps[:_RESULTS_SHOWN]))}{more}")
        for verb in ("validate", "test"):
            results = read_json(self.folder.metrics / f"{verb}.json")
            if texts := [f"{name} {value:.4g}" for name, value in results.items() if value is not None]:
                lines.append(f"Whole split: {', '.join(texts[:_RESULTS_SHOWN])}")
        return lines


def _started_runs(paths: Sequence[StrPath]) -> list[StrPath]:
    """Leaves out the runs that ended before their first step, which a glob such as runs/* also names."""
    unstarted = [path for path in paths if RunFolder(path).root.is_dir() and not RunFolder(path).telemetry.is_file()]
    # If no run has started, all are kept, so that reading the first raises the error.
    if not unstarted or len(unstarted) == len(paths):
        return list(paths)
    warn(f"Left out, with no telemetry.jsonl: {', '.join(map(str, unstarted))}.")
    return [path for path in paths if path not in unstarted]


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _REPORT_MARKER in file.read(512)


def _cards_html(names: list[str], runs: list[_Run]) -> str:
    cards = []
    for index, (name, run) in enumerate(zip(names, runs, strict=True)):
        lines = "".join(f"<div>{escape(line)}</div>" for line in run.summary())
        cards.append(f'<div class="run" style="color: {color_of(index)}"><b>{escape(name)}</b>{lines}</div>')
    return "".join(cards)


def _section_of(metric: str) -> str:
    if "loss" in metric:
        return "Loss"
    if metric in ("lr", "grad_norm", "data_wait_fraction") or metric.endswith(("_per_second", "memory_gb")):
        return "Optimizer and machine"
    return "Metrics"


def _curves_by_metric(runs: list[_Run]) -> dict[str, list[Curve]]:
    """Groups all runs' curves into charts. A baseline goes on the chart of its metric."""
    curves = defaultdict(list)
    for index, run in enumerate(runs):
        for name, points in run.metrics.items():
            baseline = _BASELINE.search(name)
            metric = _BASELINE.sub("", name)
            if baseline and metric in run.metrics:
                curves[metric].append(Curve(index, points, baseline=baseline[1] or baseline[2]))
            else:
                curves[name].append(
                    Curve(index, points, restarts=run.restarts, spikes=run.spikes if "loss" in name else ())
                )
    return curves


def _charts_html(runs: list[_Run]) -> str:
    last_step = max(1, *(run.last_step for run in runs))
    sections: dict[str, list[str]] = {"Loss": [], "Metrics": [], "Optimizer and machine": []}
    for metric, curves in _curves_by_metric(runs).items():
        sections[_section_of(metric)].append(chart_html(metric, curves, last_step))
    return "\n".join(
        f'<h2>{title}</h2><div class="charts">{"".join(charts)}</div>' for title, charts in sections.items() if charts
    )


def _music_html(names: list[str], runs: list[_Run]) -> str:
    """Returns a sample to see and hear for each run of music, or "" if there is none."""
    blocks = []
    for index, (name, run) in enumerate(zip(names, runs, strict=True)):
        if run.may_write_music():
            from .music_sample import sample_html  # imports torch

            try:
                sample = sample_html(run.folder.root)
            except (UserError, RunError) as error:
                sample = f"<p>No sample: {escape(str(error))}</p>"
            label = f'<b style="color: {color_of(index)}">{escape(name)}</b>' if len(runs) > 1 else ""
            blocks += [f'<div class="sample">{label}{sample}</div>'] if sample else []
    return f"<h2>Music</h2>{''.join(blocks)}" if blocks else ""


def _samples_html(names: list[str], runs: list[_Run]) -> str:
    """Returns, for each prompt of each run, what was written for it, the latest first. It is "" if nothing was."""
    blocks = []
    for index, (name, run) in enumerate(zip(names, runs, strict=True)):
        steps = list(run.samples)[::-1]
        by_prompt: dict[str, list[str]] = defaultdict(list)
        for step in steps[:: max(1, math.ceil(len(steps) / _SAMPLES_SHOWN))]:
            for sample in run.samples[step]:
                by_prompt[sample["prompt"]].append(f"<tr><th>step {step:,}<td><pre>{escape(sample['text'])}</pre>")
        label = f'<b style="color: {color_of(index)}">{escape(name)}</b>' if len(runs) > 1 else ""
        blocks += [
            f'<div class="sample">{label}<pre>{escape(prompt)}</pre><table>{"".join(rows)}</table></div>'
            for prompt, rows in by_prompt.items()
        ]
    return f"<h2>Samples</h2>{''.join(blocks)}" if blocks else ""


def _differences_html(names: list[str], runs: list[_Run]) -> str:
    """Returns a table of the settings in which the runs differ, or "" if there are none."""
    configs = [dict(flattened(yaml.safe_load(run.config_text) or {})) for run in runs]
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config if key != "run_dir"):
        values = [str(config.get(key, "")) for config in configs]
        if len(set(values)) > 1:
            rows.append("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in (key, *values)))
    if not rows:
        return ""
    header = "".join(f'<th style="color: {color_of(index)}">{escape(name)}</th>' for index, name in enumerate(names))
    return f'<div class="scroll"><table><tr><th>What differs</th>{header}{"".join(rows)}</table></div>'


def _configs_html(names: list[str], runs: list[_Run]) -> str:
    return "".join(
        f"<details{' open' if len(runs) == 1 else ''}><summary>{escape(name)}/config.yaml</summary>"
        f"<pre>{escape(run.config_text)}</pre></details>"
        for name, run in zip(names, runs, strict=True)
    )
