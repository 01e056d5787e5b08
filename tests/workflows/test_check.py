import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from litrig import cli, workflows
from litrig.core.errors import UserError
from litrig.workflows.checking import starts
from litrig.workflows.checking.breaks import choose_breaks
from litrig.workflows.checking.comparison import differences, explanation, first_missing
from litrig.workflows.checking.digests import digest
from litrig.workflows.checking.plan import Record
from tests.processes import ROOT, Command, wait_for

SCRIPT = ROOT / "tests" / "workflows" / "checked_project.py"


def batches(count, per_epoch=100, accumulation=1):
    return [
        Record(0, n + 1, "after", n // accumulation + 1, n // per_epoch, (n + 1) % accumulation == 0, {})
        for n in range(count)
    ]


def before(step, **seen):
    return Record(0, step, "before", step, 0, False, {kind.replace("_", " "): one for kind, one in seen.items()})


def test_breaks_of_every_kind():
    validation = Record(0, 8, "validation", 4, 0, False, {})
    assert list(map(str, choose_breaks([*batches(24, per_epoch=8, accumulation=2), validation]))) == [
        "a stop at step 3",
        "a kill in step 10, in mid-accumulation",
        "a stop in the validation after step 4",
        "a stop at the epoch's end after step 8",
    ]
    assert [one.kind for one in choose_breaks(batches(2))] == ["stop", "kill"]
    assert choose_breaks(batches(1)) == []


def test_the_cause_is_named_before_its_effect():
    reference = [before(step, learning_rate={"group": "0.1"}, weights={"w": "#1"}) for step in (1, 2, 3)]
    resumed = [reference[1], before(3, learning_rate={"group": "0.2"}, weights={"w": "#2"})]
    first, also, cure = explanation(differences(reference, resumed), is_resumed=True)
    assert first == "First difference, at the start of step 3: learning rate: group (0.2 instead of 0.1)."
    assert also == "Also there: weights: w."
    assert "scheduler" in cure


def test_an_attribute_explains_a_difference_but_is_none():
    reference = [before(step, attribute={"clock": "1", "p": "0.5"}, weights={"w": "#1"}) for step in (1, 2)]
    resumed = [before(step, attribute={"clock": "2", "p": "0.1"}, weights={"w": f"#{step}"}) for step in (1, 2)]
    assert explanation(differences(reference, resumed[:1]), is_resumed=True) == []
    lines = explanation(differences(reference, resumed, {("attribute", "clock")}), is_resumed=True)
    assert lines[:2] == [
        "First difference, at the start of step 1: attribute: p (0.1 instead of 0.5).",
        "Then, at the start of step 2: weights: w.",
    ]


def test_an_attribute_that_a_resume_adds_is_no_difference():
    fewer, more = [before(1, attribute={"a": "1"})], [before(1, attribute={"a": "1", "b": "2"})]
    assert not differences(fewer, more)
    assert differences(more, fewer)


def test_missing_and_extra_steps_are_differences():
    assert "step 1" in explanation(first_missing(batches(3), []), is_resumed=True)[0]
    assert "step 4" in explanation(differences(batches(3), batches(4)), is_resumed=True)[0]


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: x.bfloat16(), lambda x: x.to_sparse(), lambda x: {"a": [np.asarray(x)]}, torch.t]
)
def test_a_digest_sees_one_changed_number(wrap):
    one, other = torch.zeros(600, 600), torch.zeros(600, 600)
    other[301, 7] = 1e-30
    assert digest(wrap(one)) == digest(wrap(one.clone())) != digest(wrap(other))


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert not list(folder.glob("litrig-check-*"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Give the command"),
        (["python", "train.py", "--lr", "1"], "Put -- before the command"),
        (["--", "python 'train.py"], "Check its quotes"),
        (["--", f"'{sys.executable}' -c 1/0"], "ZeroDivisionError"),
        (["--steps", "1", "--", "x"], "--steps must be at least 2"),
        (["--", "./no-such-program"], "Cannot start ./no-such-program"),
        (["--", sys.executable, "-c", "pass", "--run_dir", "x"], "nothing was compared"),
        (["--", sys.executable, "-c", "1 / 0"], "ZeroDivisionError"),
        (["--timeout", "0.3", "--", sys.executable, "-c", "import time; time.sleep(60)"], "no batch for 0.3 s"),
    ],
)
def test_mistakes_exit_with_2(args, message, scratch, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert cli.main(["check", *args]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_check_leaves_nothing(signum, scratch):
    sleeper = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(60)"
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {sleeper!r}], start_new_session=True)"
    main = "import signal, litrig.cli; signal.signal(2, signal.default_int_handler); exit(litrig.cli.main())"
    checker = subprocess.Popen([sys.executable, "-c", main, "check", "--", sys.executable, "-c", launcher])
    child = psutil.Process(int(wait_for(lambda: Path("pid").exists() and Path("pid").read_text())))
    checker.send_signal(signum)
    assert checker.wait(30) == 128 + signum
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


class Forked(Command):
    """Stands in for ``starts.launch``, and saves the seconds that each start would spend on imports."""

    def __init__(self, command, environment, output):
        target = "litrig.cli:main" if command[0] == "litrig" else "tests.workflows.checked_project:main"
        super().__init__(command[1:], output, environment | {"PYTHONPATH": str(ROOT)}, target)

    def poll(self):
        return None if self.is_running() else self.wait()

    def kill(self):
        self.send(signal.SIGKILL)


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr(starts, "launch", Forked)


@pytest.mark.slow
def test_an_exact_project_passes_and_its_real_run_is_untouched(forked, monkeypatch):
    monkeypatch.setenv("HF_REPO_ID", "not a repository")
    real = Path("run/checkpoints/last.ckpt")
    real.parent.mkdir(parents=True)
    real.write_text("must not be read")
    files = set(Path().rglob("*"))
    verdict = workflows.check("project accumulate ckpt_path backup", steps=14)
    assert verdict, verdict
    assert not verdict.warnings
    assert "for 14 steps" in verdict.lines[0]
    for tried in ("a stop at step", "in mid-accumulation", "in the validation after step 6", "end after step 12"):
        assert tried in verdict.lines[1]
    assert set(Path().rglob("*")) == files
    assert real.read_text() == "must not be read"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "options", "said"),
    [
        ("project manual", {"steps": 8}, "for 15 steps"),
        ("project tuner", {"steps": 4}, "Not tried: a stop at an epoch's end or in a validation"),
        ("project short wandb", {}, "for 3 steps"),
        ("project harmless", {"steps": 5}, "WARNING: A resume left a difference at the start of step 4: attribute"),
        ("project stages", {}, "If the script fits again, raise fits."),
        ("project stages", {"fits": 2}, "for 24 steps"),
        ("litrig fit --config gpt-demo --run_dir run", {"steps": 4}, "for 4 steps"),
    ],
)
def test_other_habits_pass(forked, command, options, said):
    verdict = workflows.check(command, **options)
    assert verdict, verdict
    assert said in str(verdict)
    assert not (command.startswith("litrig") and verdict.warnings)
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "outcome", "said"),
    [
        ("unseeded", "not repeatable", ["step 1: weights: net.0.weight", "seed_everything(0)", "No seed is set"]),
        ("global", "not resumable", ["after a stop at step 2", "step 4: attribute: module.scale (1.0 instead of 0.3"]),
        ("generator", "not repeatable", ["in step 1: loss (", "default_rng"]),
        ("iterator", "not resumable", ["in step 3: loss (", "the insides of module.signs (cycle)."]),
        ("rate", "not resumable", ["in step 3: learning rate: optimizer 0 group 0 (0.01 instead of 0.003333)"]),
        ("noise", "not resumable", ["at the start of step 3: batch[0].", "a counter in a global"]),
        ("dated", "not resumable", ["another run folder"]),
        ("wipe", "not resumable", ["went back to step 1"]),
        ("crash-on-resume", "not resumable", ["status 1", "cannot go on"]),
    ],
)
def test_faults_are_named(forked, fault, outcome, said):
    verdict = workflows.check(["project", fault], steps=5)
    assert not verdict
    assert verdict.outcome == outcome
    for words in said:
        assert words in str(verdict)


@pytest.mark.slow
def test_a_stock_trainer_is_ended_before_it_trains(scratch):
    with pytest.raises(UserError, match="stock Trainer"):
        workflows.check([sys.executable, SCRIPT, "stock"])
    assert not list(Path().glob("their-*"))


@pytest.mark.slow
def test_the_scripts_own_wandb_run_is_disabled(scratch):
    script = "import wandb; exit('mode: ' + wandb.init(mode='offline').settings.mode)"
    with pytest.raises(UserError, match="mode: disabled"):
        workflows.check([sys.executable, "-c", script])
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_two_ranks_from_the_command_line(scratch):
    command = [sys.executable, "-m", "litrig.cli", "check", "--steps", "2", "--", sys.executable, SCRIPT, "ddp"]
    printed = subprocess.check_output(command, text=True)
    assert "for 2 steps on 2 ranks" in printed
    assert "WARNING" not in printed
    assert not Path("uploaded").exists()
