import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import pytest

from litrig import workflows
from litrig.workflows.reporting.charts import color_of
from tests.projects import At, crash, fit_theirs
from tests.stock import Crash


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def lines(self, run, dashed=False):
        """Returns the points, (x, y) each, of the solid or the dashed and dotted lines in a run's color."""
        return [
            [(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", attrs["d"])]
            for tag, attrs in self.elements
            if tag == "path" and "fill: none" in attrs.get("style", "") and color_of(run) in attrs["style"]
            if ("dasharray" in attrs["style"]) == dashed
        ]


def write_run(name, rows):
    Path(name).mkdir()
    Path(name, "telemetry.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_report_overlays_runs_marks_restarts_and_keeps_text_as_text(litrig):
    odd_name = "<img src=x onerror=alert(1)>$title^^$"
    fit_theirs("first", At("on_train_batch_end", 4))
    fit_theirs("first")
    fit_theirs(odd_name, model={"lr": 0.02, "scheduler": "</pre><script>"})
    with Path(odd_name, "telemetry.jsonl").open("a") as file:
        file.write(json.dumps({"step": 16, odd_name: 0.0, "train/loss": None}) + '\n{"step": 17, "to')
    litrig("report", "first", odd_name, "--out", "page.html")
    page = Page("page.html")
    assert len(page.lines(1)) == len(page.lines(0)) + 1 > 5
    assert (len(page.lines(0, dashed=True)), len(page.lines(1, dashed=True))) == (len(page.lines(0)), 0)
    assert f"{odd_name} 0" in page.text
    assert "model.lr0.010.02" in page.text
    assert not [tag for tag, attrs in page.elements if tag == "script" or "src" in attrs or "href" in attrs]
    assert all(attrs.get("xlink:href", "#").startswith("#") for _, attrs in page.elements)

    litrig("report", "first", "--out", "page.html")
    assert "is no litrig report" in litrig("report", "first", "--out", "first/config.yaml", status=2)


def test_the_report_draws_baselines_on_their_metrics_chart_and_leaves_out_unstarted_runs(litrig):
    names = ["val/mae/5", "val/mae_zero/5", "val/mae_reverse/5", "val/tail_mrr", "val/copy/tail_mrr", "val/is_zero/1"]
    write_run("run", [{"step": 1, **dict.fromkeys(names, 0.5)}])
    Path("unstarted").mkdir()
    assert "Left out, with no telemetry.jsonl: unstarted" in litrig("report", "run", "unstarted")
    assert (len(Page().lines(0)), len(Page().lines(0, dashed=True))) == (3, 3)
    assert "reverse" in Page().text


def test_a_long_run_is_thinned_and_keeps_its_spike():
    write_run("run", [{"step": step, "loss": 9 if step == 12_345 else step % 7 / 7} for step in range(1, 20_001)])
    workflows.report("run")
    (points,) = Page().lines(0)
    assert len(points) <= 602
    spike_x, _ = min(points, key=lambda point: point[1])
    assert (spike_x - points[0][0]) / (points[-1][0] - points[0][0]) == pytest.approx(12_345 / 20_000, abs=1e-3)


@pytest.mark.parametrize("values", [[0, 0], [1, 1 + 1e-6], [-3, 1e38], [20, 1e300], [1e-30, 1]])
def test_any_range_of_values_gets_distinct_labels(values):
    write_run("run", [{"step": 100 * index + 100, "loss": value} for index, value in enumerate(values)])
    workflows.report("run")
    y_axis = Path("report.html").read_text(encoding="utf-8").partition('id="matplotlib.axis_2"')[2]
    labels = re.findall(r">([^<>]+)</text>", y_axis)
    assert len(set(labels)) == len(labels) >= 2


def test_the_page_does_not_depend_on_matplotlibs_settings_or_change_them():
    write_run("run", [{"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0}])
    expected = workflows.report("run").read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        assert workflows.report("run").read_bytes() == expected
        assert matplotlib.rcParams["svg.fonttype"] == "path"


def test_only_the_report_imports_matplotlib_and_no_reporting_verb_imports_torch():
    fit_theirs("run")
    script = """
import contextlib, sys
from litrig import cli
with contextlib.suppress(SystemExit):
    cli.main(["--help"])
assert cli.main(["status", "run"]) == 0
assert not {"matplotlib", "torch"} & set(sys.modules)
assert cli.main(["report", "run"]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_status_of_several_runs_is_the_worst(litrig):
    fit_theirs("runs/a", max_steps=2)
    with pytest.raises(Crash):
        fit_theirs("runs/sweep/b", At("on_train_batch_end", 1, action=crash))
    Path("runs/notes.txt").touch()
    header, first, second = litrig("status", "runs", status=1).splitlines()
    assert header.split()[:3] == ["run", "state", "step"]
    assert first.split()[:3] == ["runs/a", "finished", "2/2"]
    assert second.split()[:2] == ["runs/sweep/b", "failed"]
    assert [run["run"] for run in json.loads(litrig("status", "runs/sweep", "--json", status=1))] == ["runs/sweep/b"]
    assert json.loads(litrig("status", "runs/a", "--json"))["state"] == "finished"
    assert len(litrig("status", "runs/a", "runs/a").splitlines()) == 3
    _, first, missing = litrig("status", "runs/a", "typo", status=2).splitlines()
    assert "finished" in first and "typo is no folder" in missing
