"""The notebook and the stranger's project in examples/ run as they stand."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT
from tests.projects import assert_same_weights, last_checkpoint, telemetry

PROJECT = ROOT / "examples" / "their_project"
THE_IMPORT = "from litrig import workflows\n"
THE_LINE = 'workflows.trainer("runs/digits", **options)'


@pytest.mark.slow
def test_the_notebook(tmp_path):
    import nbclient
    import nbformat

    os.environ.update(OMP_NUM_THREADS="1", IPYTHONDIR=str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert all(text in printed for text in ("Interrupted, and saved", "Pulling step 200", "The return statement"))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [row["step"] for row in telemetry("runs/notebook")] == list(range(10, 401, 10))


@pytest.mark.slow
def test_their_project_moves_to_another_machine_and_runs_from_our_command_line(hub):
    def start(folder, *args, **env):
        shutil.copytree(PROJECT, folder)
        env = {**os.environ, "OMP_NUM_THREADS": "1", **env}
        return subprocess.Popen([sys.executable, *args], cwd=folder, env=env, stdout=subprocess.PIPE, text=True)

    with start("first", "train.py", HF_REPO_ID="me/digits") as first:
        next(line for line in first.stdout if "Epoch 1" in line)
        first.send_signal(signal.SIGTERM)
        assert first.wait(120) == 143
    with start("second", "train.py", HF_REPO_ID="me/digits") as second:
        assert "Epoch 0" not in second.communicate(timeout=120)[0] and second.returncode == 0
    command = (PROJECT / "train.py").read_text().splitlines()[3].split()
    with start("third", "-m", "litrig.cli", *command[1:]) as third:
        assert third.wait(120) == 0
    assert_same_weights("second/runs/digits", "third/runs/cli")
    assert hub.backed_up_step("me/digits", "digits") == last_checkpoint("third/runs/cli")["global_step"] == 120
    for pattern in (
        "runs/digits/heartbeat.json",
        "runs/digits/telemetry.jsonl",
        "models/*.ckpt",
        "logs/*/*/metrics.csv",
    ):
        assert list(Path("second").glob(pattern))


def run_their_script(name, change=lambda script: script):
    """Runs train.py in a copy of the project. Returns the exit status and what it printed."""
    if not Path(name).exists():
        shutil.copytree(PROJECT, name)
    Path(name, "train.py").write_text(change((PROJECT / "train.py").read_text()))
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "train.py"], cwd=name, env=env, stdout=subprocess.PIPE, text=True)
    return done.returncode, done.stdout


def as_stock(script):
    """Undoes the one line and its import, and makes litrig impossible to import."""
    assert script.count(THE_IMPORT) == script.count(THE_LINE) == 1
    stock = script.replace(THE_IMPORT, "").replace(THE_LINE, "lightning.Trainer(**options)")
    return "import sys; sys.modules['litrig'] = None\n" + stock


@pytest.mark.slow
def test_without_the_one_line_their_project_is_a_stock_one():
    status, printed = run_their_script("stock", as_stock)
    assert status == 0
    assert re.findall(r"Epoch (\d) begins", printed) == list("012345")
    assert not Path("stock/runs").exists()


@pytest.mark.slow
def test_with_the_one_line_their_project_resumes_in_the_middle_of_an_epoch():
    def stopped_at_step_27(script):
        stop = "Module.on_train_batch_end = lambda self, *_: self.global_step == 27 and signal.raise_signal(15)"
        return script.replace("    trainer.fit(", f"    import signal; {stop}\n    trainer.fit(")

    assert run_their_script("unbroken")[0] == 0
    assert run_their_script("stopped", stopped_at_step_27)[0] == 143
    assert last_checkpoint("stopped/runs/digits")["global_step"] == 27
    status, printed = run_their_script("stopped")
    assert status == 0
    assert re.findall(r"Epoch (\d) begins", printed) == list("2345")
    assert_same_weights("unbroken/runs/digits", "stopped/runs/digits")
