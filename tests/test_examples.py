"""The notebook and the stranger's project in examples/ run as they stand."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT
from tests.projects import assert_same_weights, last_checkpoint, telemetry

PROJECT = ROOT / "examples" / "their_project"


@pytest.mark.slow
def test_the_notebook(tmp_path):
    import nbclient
    import nbformat

    os.environ.update(OMP_NUM_THREADS="1", IPYTHONDIR=str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert all(text in printed for text in ("Interrupted, and saved", "Resuming at step 200", "The return statement"))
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


def test_their_project_changes_five_lines_or_fewer():
    lines = [line for path in PROJECT.glob("*.py") for line in path.read_text().splitlines()]
    marked = [line for line in lines if "# added" in line or "# changed" in line]
    assert len(marked) <= 5 and all(line in marked for line in lines if "TrainLoader" in line or "workflows" in line)
