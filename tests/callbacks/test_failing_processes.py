"""Hangs, dead workers, failed ranks, closed terminals and spawned ranks, in real processes."""

import ctypes
import json
import multiprocessing
import os
import pty
import signal
import sys
import time
from pathlib import Path

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from litrig import workflows
from litrig.callbacks.faults import watchdog
from litrig.core.errors import Stopped, require
from tests.processes import Command, wait_for
from tests.projects import assert_same_weights, gpt_args, last_checkpoint
from tests.stock import QUIET, Net, Noisy

pytestmark = pytest.mark.slow


def hang():
    Path("hanging").touch()
    if Path("deaf").exists():
        _wait_for_a_held_mutex()
    time.sleep(600)


def _wait_for_a_held_mutex():
    """Unlike a sleep, this does not return to Python at a signal."""
    libc = ctypes.CDLL(None)
    mutex = ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def raise_an_error():
    raise KeyError("the label of row 7")


def kill_a_worker():
    multiprocessing.active_children()[0].kill()
    time.sleep(0.3)


def close_the_terminal():
    master, slave = pty.openpty()
    os.dup2(slave, 1)
    os.dup2(slave, 2)
    os.close(master)
    os.kill(os.getpid(), signal.SIGHUP)
    print("A project's own output must not get in the way of the save.", flush=True)


FAULTS = {
    "hang": hang,
    "error": raise_an_error,
    "worker": kill_a_worker,
    "terminal": close_the_terminal,
    "mistake": lambda: require(False, "The data has changed."),
    "stop the parent": lambda: (os.kill(os.getppid(), signal.SIGTERM), time.sleep(1)),
}


class Fault(lightning.Callback):
    """Does what $FAULT names, as ``NAME:RANK``, before the backward pass of step 3."""

    def on_before_backward(self, trainer, *_):
        name, _, rank = os.environ.get("FAULT", ":").partition(":")
        if name and trainer.global_step == 2 and trainer.global_rank == int(rank):
            FAULTS[name]()


class Augmented(Net):
    def __init__(self, workers):
        super().__init__()
        self.workers = workers

    def train_dataloader(self):
        return DataLoader(Noisy(), 2, shuffle=True, num_workers=self.workers)


def script(args):
    """Trains a plain Lightning project. The argument is JSON, with the Trainer's options."""
    options = json.loads(args[0])
    watchdog._LAST_SECONDS = 2
    sys.argv = [__file__, *args]  # what Lightning's launcher runs for the other ranks
    lightning.seed_everything(0)
    module = Augmented(options.pop("workers", 0))
    trainer = workflows.trainer(max_epochs=2, callbacks=[Fault()], **QUIET | options)
    if "IS_CELL" in os.environ:
        with pytest.raises(Stopped):
            trainer.fit(module)
        del os.environ["FAULT"]
    trainer.fit(module)
    if trainer.is_global_zero:
        torch.testing.assert_close(module.state_dict(), last_checkpoint(options["run_dir"])["state_dict"])
        assert Path(trainer.checkpoint_callback.best_model_path).name == "best.ckpt"


def start(run_dir, fault=None, env=None, **options):
    env = (env or {}) | ({"FAULT": fault} if fault else {})
    return Command([json.dumps(options | {"run_dir": run_dir})], "output.txt", env, f"{__name__}:script")


def finish(command, status=0):
    assert command.wait(180) == status, command.text
    wait_for(lambda: not command.group(), 30, pause=0.1)
    return command.text


def assert_goes_on_exactly(**options):
    finish(start("run", **options))
    finish(start("whole", **options))
    assert_same_weights("whole", "run")


def heartbeat():
    return json.loads(Path("run/heartbeat.json").read_text())


def log():
    return Path("run/train.log").read_text()


def test_a_closed_terminal_saves():
    finish(start("run", "terminal:0"), 128 + signal.SIGHUP)
    assert last_checkpoint("run")["global_step"] == 3


def test_a_dead_worker_loses_no_step():
    finish(start("run", "worker:0", workers=2), 1)
    assert last_checkpoint("run")["global_step"] == 3
    assert heartbeat()["state"] == "failed"
    assert "DataLoader worker" in heartbeat()["error"]
    assert_goes_on_exactly(workers=2)


def test_a_hang_dumps_the_stacks_and_a_stop_then_ends_it_with_a_save():
    command = start("run", "hang:0", heartbeat={"stuck_minutes": 0.03, "grace_seconds": 1})
    wait_for(Path("hanging").exists)
    wait_for(lambda: "in hang" in log(), pause=0.1)
    assert "Hung: no progress" in log()
    assert command.is_running()
    command.send(signal.SIGTERM)
    assert "has not answered SIGTERM" in finish(command, 143)
    assert last_checkpoint("run")["global_step"] == 2
    assert_goes_on_exactly()


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_hang_that_nothing_interrupts_ends_the_process(is_restarted):
    Path("deaf").touch()
    env = {"TORCHELASTIC_MAX_RESTARTS": "3"} if is_restarted else {}
    command = start("run", "hang:0", env, workers=1, heartbeat={"stuck_minutes": 0.05, "grace_seconds": 1})
    wait_for(Path("hanging").exists)
    if not is_restarted:
        command.send(signal.SIGTERM)
    finish(command, 1 if is_restarted else 143)
    assert "in _wait_for_a_held_mutex" in log()
    assert heartbeat()["state"] == ("failed" if is_restarted else "stopped")


def test_the_error_of_another_rank_is_the_one_shown_and_no_step_is_lost():
    finish(start("run", "error:1", devices=2), 1)
    assert heartbeat()["error"] == "Rank 1: KeyError: 'the label of row 7'"
    assert "in raise_an_error" in log()
    assert last_checkpoint("run")["global_step"] == 2
    assert_goes_on_exactly(devices=2)


def test_a_killed_rank_is_named_and_our_own_models_lose_no_step(tokens):
    def fit(run_dir, *extra):
        return Command(gpt_args(tokens, run_dir, "--trainer.limit_val_batches=0", *extra, steps=40), "output.txt")

    command = fit("run", "--trainer.devices=2")
    wait_for(Path("run/telemetry.jsonl").exists, 180)
    (rank_1,) = (process for process in command.group() if process.pid != command.pid)
    rank_1.kill()
    finish(command, 1)
    assert "Rank 1 was killed by SIGKILL" in heartbeat()["error"]
    assert last_checkpoint("run")["global_step"] == heartbeat()["step"]
    finish(fit("run", "--trainer.devices=2"))
    finish(fit("whole", "--trainer.devices=2"))
    assert_same_weights("whole", "run")


def test_a_known_error_of_one_forked_rank_is_raised_as_itself():
    printed = finish(start("run", "mistake:1", devices=2, strategy="ddp_fork"), 1)
    assert printed.splitlines()[-1] == "litrig.core.errors.UserError: The data has changed."


@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_spawned_ranks_train_stop_and_resume(strategy):
    options = {"devices": 2, "strategy": strategy, "logger": True}
    finish(start("run", "stop the parent:0", **options), 143)
    assert last_checkpoint("run")["global_step"] == 3
    assert heartbeat()["state"] == "stopped"
    assert_goes_on_exactly(**options)


def test_a_notebooks_cell_can_be_run_again_on_the_same_trainer():
    options = {"devices": 2, "strategy": "ddp_notebook"}
    assert "Resuming at step 3" in finish(start("run", "stop the parent:0", {"IS_CELL": "1"}, **options))
    finish(start("whole", **options))
    assert_same_weights("whole", "run")


if __name__ == "__main__":
    script(sys.argv[1:])
