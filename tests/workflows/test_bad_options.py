"""Numbers that cannot work, folders that cannot be written, and what Windows does otherwise."""

import errno
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from litrig import cli, workflows
from litrig.core import files
from litrig.core.run import preparing
from litrig.core.run.folder import RunFolder
from litrig.datamodules.prepare import formats
from litrig.workflows.reporting.run_table import find_runs
from tests.inputs import synthetic_code, synthetic_text
from tests.projects import fit_theirs, gpt_args, last_checkpoint


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--seed_everything=-1", "--seed_everything must be at least 0"),
        ("--seed_everything=99999999999", "--seed_everything must be at most 4,294,967,295"),
        ("--trainer.check_val_every_n_epoch=0", "--trainer.check_val_every_n_epoch must be at least 1"),
        ("--trainer.devices=-2", "--trainer.devices must be above 0"),
        ("--trainer.devices=99999999", "means as many processes"),
        ("--model.lr=.inf", "--model.lr must be at most"),
        ("--model.width=99999999999", "--model.width must be at most"),
        ("--model.width=4194304", "GB of memory, and this machine has"),
        ("--data.batch_size=200000000", "--data.batch_size 200000000 is too large"),
    ],
)
def test_a_number_that_cannot_work_gets_one_line(litrig, tokens, option, message):
    printed = litrig(*gpt_args(tokens, "run", option), status=2)
    (line,) = [line for line in printed.splitlines() if not line.startswith("Seed set")]
    assert message in line
    assert not Path("run").exists()


@pytest.mark.parametrize("kind", ["text", "graphs"])
def test_a_vocabulary_beyond_any_memory_is_refused(litrig, kind):
    source = "demo:text" if kind == "text" else synthetic_code(Path("code"))[0]
    printed = litrig("prepare", kind, source, "--vocab_size=99999999999", "--out=out/data", status=2)
    assert "--vocab_size must be at most" in printed
    assert list(Path().glob("out/*")) + list(Path().glob("out/.*")) == []


@pytest.mark.slow
def test_the_next_prepare_removes_a_killed_ones_folder_and_no_live_ones(litrig):
    writer = "with atomic_folder(Path('data', sys.argv[1])): print(flush=True); sys.stdin.read()"
    script = f"import sys; from pathlib import Path; from litrig.core.files import atomic_folder\n{writer}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, "live"], **pipes) as live:
        live.stdout.readline()
        with subprocess.Popen([sys.executable, "-c", script, "killed"], **pipes) as killed:
            killed.stdout.readline()
            killed.send_signal(signal.SIGKILL)
        assert list(Path("data").glob(".killed.*"))
        litrig("prepare", "text", "demo:text", "--tokenizer=char", "--out=data/text")
    assert sorted(path.name for path in Path("data").iterdir()) == ["live", "text"]


def make_read_only(monkeypatch, folder):
    """Stands in for a read-only mount, since permissions do not bind root."""
    real_open = os.open

    def refusing_open(path, flags, *args, **kwargs):
        if flags & (os.O_WRONLY | os.O_RDWR) and Path(path).absolute().is_relative_to(Path(folder).absolute()):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return real_open(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", refusing_open)


def test_a_read_only_run_is_measured_and_not_sent_to_start_afresh(litrig, tokens, monkeypatch):
    litrig(*gpt_args(tokens, "mount/run", steps=1))
    make_read_only(monkeypatch, "mount")
    printed = litrig(*gpt_args(tokens, "mount/run", steps=2), status=2)
    assert "read-only file system. To go on with its run" in printed and "--run_dir" not in printed
    assert "give another --run_dir" in litrig(*gpt_args("demo:text", "mount/new"), status=2)
    printed = litrig("validate", "mount/run")
    assert "val/loss" in printed and "The results are not stored" in printed


def test_status_while_raw_files_are_prepared(litrig, monkeypatch):
    seen = []

    def prepare(*args, **options):
        first = workflows.status("run")
        while workflows.status("run")["heartbeat_time"] == first["heartbeat_time"]:
            time.sleep(0.01)
        assert find_runs(["."]) == ["run"]
        seen.append(first)
        seen.append(RunFolder("run").preparing.read_text())
        return formats.prepare_text(*args, **options)

    monkeypatch.setattr(formats.TEXT, "prepare", prepare)
    monkeypatch.setattr(preparing, "_BEAT_SECONDS", 0.05)
    assert "does not exist" in litrig(*gpt_args("a.txt", "run"), status=2)
    assert not Path("run").exists()
    Path("a.txt").write_text(synthetic_text(3000))
    litrig(*gpt_args("a.txt", "run", steps=1))
    status, marker = seen[0], json.loads(seen[1])
    assert (status["state"], status["phase"], status["healthy"]) == ("starting", "preparing", True)
    assert workflows.status("run")["state"] == "finished"

    marker["time"] = time.time()
    marker["process"]["started"] -= 100  # a process that is gone
    RunFolder("run").preparing.write_text(json.dumps(marker))
    printed = litrig("status", "run", status=1)
    assert "dead" in printed and "preparing the raw files" in printed


class Windows:
    """Is ``sys`` as the given modules see it on Windows."""

    platform = "win32"

    def __init__(self, monkeypatch, *modules):
        for module in modules:
            monkeypatch.setattr(f"litrig.{module}.sys", self)

    def __getattr__(self, name):
        return getattr(sys, name)


@pytest.mark.parametrize(("is_windows", "expected"), [(True, "日本".encode()), (False, rb"\u65e5\u672c")])
def test_status_prints_to_a_pipe_whose_encoding_lacks_its_text(monkeypatch, is_windows, expected):
    fit_theirs("run", max_steps=1)
    beat = json.loads(Path("run/heartbeat.json").read_text())
    Path("run/heartbeat.json").write_text(json.dumps(beat | {"error": "日本"}))
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    if is_windows:
        Windows(monkeypatch, "core.messages")
    assert cli.main(["status", "run"]) == 0
    assert expected in pipe.buffer.getvalue()


def test_a_save_on_windows_waits_for_a_reader_and_prunes_later(monkeypatch):
    """Windows refuses to replace or delete a file that is open."""
    Windows(monkeypatch, "core.files", "callbacks.resume.checkpoint_files")
    refusals = {"last.ckpt": 3, "best.ckpt": 3, "step-00000001.ckpt": 2}

    def unless_open(operation, position):
        def call(*args, **kwargs):
            path = Path(args[position])
            if path.exists() and refusals.get(path.name):
                refusals[path.name] -= 1
                raise PermissionError(errno.EACCES, "The file is in use")
            return operation(*args, **kwargs)

        return call

    monkeypatch.setattr(Path, "replace", unless_open(Path.replace, 1))
    monkeypatch.setattr(Path, "unlink", unless_open(Path.unlink, 0))
    fit_theirs("run", checkpoint={"every_n_steps": 1, "keep_last": 2})
    assert not any(refusals.values())
    assert last_checkpoint("run")["global_step"] == 15
    assert [path.name for path in RunFolder("run").older_checkpoints()] == ["step-00000014.ckpt"]

    files.link_or_copy(Path("run/checkpoints/last.ckpt"), Path("upload"))
    assert not Path("upload").samefile("run/checkpoints/last.ckpt")
