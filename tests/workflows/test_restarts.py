"""`litrig fit --restarts`, and torchrun's own restarts."""

import ctypes
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import lightning
import pytest
import yaml

from litrig import workflows
from litrig.core import UserError
from tests.processes import ROOT, Command, wait_for
from tests.projects import assert_same_weights, gpt_args, last_checkpoint

QUICK_TO_NOTICE = ("--heartbeat.every_seconds=0.2", "--heartbeat.stuck_minutes=0.1")


def raise_error():
    raise ValueError("a bad batch")


def wait_for_a_stop():
    from litrig.core import stop

    Path("waiting").touch()
    wait_for(lambda: stop.received)


def hold_the_interpreter():
    Path("waiting").touch()
    while True:
        ctypes.PyDLL(None).sleep(600)


ACTIONS = {
    "raise": raise_error,
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: time.sleep(600),
    "stop and hang": lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(600)),
    "freeze": hold_the_interpreter,
    "wait": wait_for_a_stop,
    "stop file": lambda: Path("run/STOP").touch(),
    "remove": lambda: (shutil.rmtree("run"), os.kill(os.getpid(), signal.SIGKILL)),
}


class Faults(lightning.Callback):
    """Start N of the command meets fault N of the list, which is written ACTION@STEP or ACTION@STEP@RANK."""

    def __init__(self, faults: list[str]):
        self.faults = tuple(faults)

    def on_train_batch_start(self, trainer, *_):
        for fault in self.faults[int(os.environ["TORCHELASTIC_RESTART_COUNT"]) :][:1]:
            action, step, rank = f"{fault}@0".split("@")[:3]
            if (trainer.global_step, trainer.global_rank) == (int(step), int(rank)):
                ACTIONS[action]()


def faults(*planned):
    return "--trainer.callbacks+=" + json.dumps({"class_path": f"{__name__}.Faults", "init_args": {"faults": planned}})


def start(tokens, *extra, run_dir="run"):
    return Command(gpt_args(tokens, run_dir, "--checkpoint.every_n_steps=2", *extra), f"{run_dir}.txt")


def ended(command, status):
    assert command.wait(300) == status, command.text
    wait_for(lambda: not command.group(), 30, pause=0.1)
    return command.text


def restarts(run_dir="run"):
    return [(restart["step"], restart["cause"]) for restart in workflows.status(run_dir)["restarts"]]


@pytest.mark.slow
def test_crashes_end_in_the_unbroken_weights_and_are_shown(litrig, tokens):
    litrig(*gpt_args(tokens, "whole"))
    printed = ended(start(tokens, "--restarts=3", faults("raise@3", "segfault@5", "kill@9")), 0)
    assert_same_weights("whole", "run")
    assert [step for step, _ in restarts()] == [3, 5, 9]
    assert "Failed at step 5: The process was killed by SIGSEGV. Restart 2 of 3." in printed
    assert "in on_train_batch_start" in printed.partition("Segmentation fault")[2]
    litrig("report", "run")
    for shown in (litrig("status", "run"), Path("report.html").read_text(), Path("run/train.log").read_text()):
        assert re.search("at step 3: .*a bad batch.*at step 5: .*SIGSEGV.*at step 9: .*SIGKILL", shown, re.DOTALL)
    assert "restarts" not in yaml.safe_load(Path("run/config.yaml").read_text())
    assert "already finished" in litrig(*gpt_args(tokens, "run", faults("raise@3", "segfault@5", "kill@9")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planned", "done", "reason"),
    [
        (["segfault@3", "segfault@3"], 1, "in the same way before"),
        (["kill@2", "kill@3", "segfault@3"], 2, "used up its 2 restarts"),
    ],
)
def test_it_gives_up(litrig, tokens, planned, done, reason):
    assert reason in ended(start(tokens, "--restarts=2", faults(*planned)), 1)
    assert len(restarts()) == done
    assert re.search(r"failed.*\nerror +The process was killed by SIGSEGV\nstep +3 ", litrig("status", "run", status=1))


@pytest.mark.slow
def test_a_removed_run_is_not_started_afresh(tokens):
    assert "was removed" in ended(start(tokens, "--restarts=2", faults("remove@3")), 1)
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_mistake_is_told_once_and_not_restarted(tokens, devices):
    printed = ended(start(tokens, "--restarts=2", "--model.lr=-1", f"--trainer.devices={devices}"), 2)
    assert len(printed.splitlines()) == 1 and "--model.lr" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signum", "group", "devices"), [(signal.SIGTERM, False, 2), (signal.SIGINT, True, 1), (signal.SIGINT, False, 1)]
)
def test_a_signal_to_the_agent_stops_the_run_with_no_step_lost(tokens, signum, group, devices):
    command = start(tokens, "--restarts=2", faults("wait@2"), f"--trainer.devices={devices}")
    wait_for(Path("waiting").exists, 200)
    command.send(signum, group)
    ended(command, 128 + signum)
    assert last_checkpoint("run")["global_step"] == 3
    assert (workflows.status("run")["state"], restarts()) == ("stopped", [])


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "devices"), [("stop file@2", 1), ("stop and hang@2@1", 2)])
def test_a_stop_that_bypasses_the_agent_is_no_failure(tokens, fault, devices):
    options = (f"--trainer.devices={devices}", "--heartbeat.grace_seconds=2")
    ended(start(tokens, "--restarts=2", faults(fault), *options), 143)
    assert restarts() == []


@pytest.mark.slow
def test_killing_the_agent_leaves_no_process_even_if_one_is_frozen(tokens):
    command = start(tokens, "--restarts=2", faults("freeze@2"), "--trainer.devices=2", "--data.num_workers=1")
    wait_for(Path("waiting").exists, 200)
    assert len(command.group()) >= 5
    command.send(signal.SIGKILL)
    ended(command, 137)


@pytest.mark.slow
def test_a_frozen_or_hung_process_is_replaced(litrig, tokens):
    litrig(*gpt_args(tokens, "whole"))
    ended(start(tokens, "--restarts=2", faults("freeze@3", "hang@5"), *QUICK_TO_NOTICE), 0)
    assert_same_weights("whole", "run")
    assert restarts()[0][0] == 3 and re.match("The process was frozen|Hung", restarts()[0][1])
    assert restarts()[1][0] == 5 and restarts()[1][1].startswith("Hung")


@pytest.mark.slow
def test_lost_ranks_end_in_the_weights_of_a_run_without_the_agent(tokens):
    ended(start(tokens, "--trainer.devices=3", run_dir="whole"), 0)
    ended(start(tokens, "--trainer.devices=3", "--restarts=3", faults("kill@3@2", "segfault@7@0")), 0)
    assert_same_weights("whole", "run")
    assert [cause[:28] for _, cause in restarts()] == ["Rank 2 was killed by SIGKILL", "Rank 0 was killed by SIGSEGV"]


@pytest.mark.parametrize(
    ("extra", "env", "message"),
    [
        (["--restarts=-1"], {}, "must be 0 or more"),
        (["--restarts=many"], {}, "invalid int value"),
        (["--restarts=1", "--trainer.num_nodes=2"], {}, "torchrun --max-restarts"),
        (["--restarts=1", "--trainer.strategy=ddp_spawn"], {}, "Give ddp instead"),
        (["--restarts=1"], {"TORCHELASTIC_RUN_ID": "x"}, "torchrun --max-restarts"),
        (["--restarts=1"], {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}, "one task"),
        (["--config", '{"restarts": 1}'], {}, "only the command line"),
    ],
)
def test_what_cannot_be_restarted_is_refused(litrig, tokens, extra, env, message):
    os.environ.update(env)
    assert message in litrig(*gpt_args(tokens, "run", *extra), status=2)
    assert not Path("run").exists()


def test_python_is_told_how_to_get_restarts():
    with pytest.raises(UserError, match="torchrun --max-restarts N"):
        workflows.fit("gpt-demo", "run", restarts=2)


SCRIPT = """
import sys
from tests.projects import fit_theirs
from tests.workflows.test_restarts import Faults
fit_theirs(sys.argv[1], Faults(sys.argv[2:]), checkpoint={"every_n_steps": 2})
"""


@pytest.mark.slow
def test_the_manuals_torchrun_recipe_restarts_a_script_of_your_own():
    Path("train.py").write_text(SCRIPT)
    manual = (ROOT / "docs/restarts.md").read_text()
    variable, value, recipe = re.search(r"export (\w+)=(\w+)\n +torchrun (--standalone.*)", manual).groups()
    # Forked ranks are spared the imports.
    torchrun = ["--local-addr=127.0.0.1", "--start-method=fork", "--run-path", *recipe.split()]
    for args in (["whole"], ["run", "segfault@3@0", "raise@5@0"]):
        ended(Command([*torchrun, *args], "output.txt", {variable: value}, "torch.distributed.run:main"), 0)
    assert_same_weights("whole", "run")
    (_, silent), (step, raised) = restarts()
    assert "without a word" in silent and step == 5 and "a bad batch" in raised
