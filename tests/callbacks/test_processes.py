"""What only real processes can show: kills, ranks, SLURM and notebooks."""

import json
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.inputs import prepared_text
from tests.kills import PHASES, Subject, Tally, broken_run, unbroken_run
from tests.processes import ROOT, Command, wait_for
from tests.projects import (
    At,
    assert_same_weights,
    fit_theirs,
    gpt_args,
    history,
    last_checkpoint,
    signal_at,
)

pytestmark = pytest.mark.slow
HANG = "--trainer.callbacks+=tests.callbacks.test_processes.Hang"


class Hang(At):
    def __init__(self):
        super().__init__("on_train_batch_end", 3, action=lambda _: (Path("hanging").touch(), time.sleep(600)))


def run(args, status=0, env=None):
    command = Command(args, "output.txt", env)
    assert command.wait(240) == status, command.text
    wait_for(lambda: not command.group(), 30, pause=0.1)
    return command.text


@pytest.mark.parametrize(
    ("characters", "extra", "two_nodes", "signals"),
    [(500, [], False, 10), (1400, ["--trainer.devices=3"], False, 5), (1400, [], True, 2)],
    ids=["one process", "three ranks", "two nodes"],
)
def test_random_kills_end_in_the_same_weights(tmp_path, characters, extra, two_nodes, signals):
    subject = Subject(prepared_text(tmp_path / "data", characters), 6 * signals + 10, *extra, two_nodes=two_nodes)
    reference, tally = unbroken_run(subject, tmp_path / "whole"), Tally()
    broken_run(subject, tmp_path / "broken", reference, signals, random.Random(0), tally)
    assert tally.faults == {}
    assert not two_nodes or "on 2 x cpu" in Path("whole/train.log").read_text()
    assert len(tally.phases) >= min(signals, len(PHASES)) - 1
    assert history("broken", "train/loss", "val/loss") == history("whole", "train/loss", "val/loss")


def test_other_ranks_at_the_same_global_batch_and_validation_on_any_number(tokens):
    plain = ["--model.dropout=0", "--model.optimizer=adamw", "--model.eps=1e-3"]
    one, three = ["--data.batch_size=6"], ["--data.batch_size=4", "--trainer.accumulate_grad_batches=1"]
    run(gpt_args(tokens, "whole", *plain, *one))
    run(gpt_args(tokens, "run", *plain, *one, signal_at("on_train_batch_end", 4)), 143)
    args = gpt_args(tokens, "run", *plain, *three, "--trainer.devices=3")
    refusal = run(args, 2)
    assert refusal.count("batch.ranks: 1 -> 3") == 1
    assert "Traceback" not in refusal
    run([*args, "--allow_changes"])
    torch.testing.assert_close(last_checkpoint("run")["state_dict"], last_checkpoint("whole")["state_dict"])

    measured = []
    for devices in (1, 3):
        run(["validate", "--run_dir=run", "--trainer.accelerator=cpu", f"--trainer.devices={devices}"])
        measured.append(json.loads(Path("run/metrics/validate.json").read_text()))
    assert measured[1] == pytest.approx(measured[0], rel=1e-6)


def test_the_last_upload_gets_its_grace_on_several_ranks(hub, tokens):
    hub.fault = lambda route: 7.0 if route == "put" else None
    stop = signal_at("on_after_backward", 2, rank=1)
    run(gpt_args(tokens, "run", "--trainer.devices=2", "--hub.repo_id=me/runs", stop), 143)
    assert hub.backed_up_step("me/runs", "run") == 3


def test_a_folder_in_use_is_refused_and_a_kill_frees_it(litrig, tokens):
    args = gpt_args(tokens, "run", "--data.num_workers=2")
    first = Command([*args, HANG], "first.txt")
    wait_for(Path("hanging").exists)
    assert "Another fit is running" in run(args, 2)
    assert "running" in litrig("status", "run") or "starting" in litrig("status", "run")
    workers = [process for process in first.group() if process.pid != first.pid]
    for worker in workers:
        worker.suspend()  # still holding whatever it inherited
    first.send(signal.SIGKILL)
    first.wait()
    assert "dead" in litrig("status", "run", status=1)
    run(args)
    for worker in workers:
        worker.resume()
    wait_for(lambda: not first.group())


def test_a_second_ctrl_c_leaves_at_once(tokens):
    command = Command([*gpt_args(tokens, "run"), HANG], "output.txt")
    wait_for(Path("hanging").exists)
    command.send(signal.SIGINT, group=True)
    time.sleep(0.5)
    assert command.is_running()
    command.send(signal.SIGINT, group=True)
    assert command.wait(20) == 130


def test_slurm_requeues_after_the_save(tokens, tmp_path):
    scontrol = tmp_path / "bin" / "scontrol"
    scontrol.parent.mkdir()
    scontrol.write_text('#!/bin/sh\necho "$@" $(ls run/checkpoints) >> requeued\n')
    scontrol.chmod(0o755)
    slurm = {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "42", "SLURM_JOB_NAME": "train", "SLURM_NODELIST": "localhost"}
    slurm |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    slurm["PATH"] = f"{scontrol.parent}{os.pathsep}{os.environ['PATH']}"
    run(gpt_args(tokens, "whole"))
    run(gpt_args(tokens, "run", signal_at("on_after_backward", 2, signal.SIGUSR1)), 128 + signal.SIGUSR1, slurm)
    assert Path("requeued").read_text() == "requeue 42 last.ckpt\n"
    assert last_checkpoint("run")["global_step"] == 3
    assert not list(Path("run").glob("hpc_ckpt*"))
    run(gpt_args(tokens, "run"), env=slurm)
    assert_same_weights("whole", "run")


def test_an_interrupt_in_a_notebook_saves_and_the_kernel_lives(tmp_path):
    from jupyter_client.manager import start_new_kernel

    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "IPYTHONDIR": str(tmp_path / "ipython")}
    manager, client = start_new_kernel(env=env, cwd=tmp_path)
    first_cell = """
from litrig.core import stop
from tests.processes import wait_for
from tests.projects import *
pause = At("on_train_batch_end", 7, action=lambda _: (print("waiting", flush=True), wait_for(lambda: stop.received)))
"""
    cell = """
lightning.seed_everything(0)
workflows.trainer("run", max_epochs=3, accumulate_grad_batches=2, callbacks=[pause]).fit(TheirModule(), TheirData())
"""

    def interrupt_when_waiting(message):
        if "waiting" in message["content"].get("text", ""):
            manager.interrupt_kernel()

    try:
        # A kernel that starts slowly leaves other replies on the channel; these calls pick their cell's own.
        assert client.execute(first_cell, reply=True, timeout=120)["content"]["status"] == "ok"
        reply = client.execute_interactive(cell, output_hook=interrupt_when_waiting, stop_on_error=False, timeout=120)
        assert reply["content"]["ename"] == "Stopped"
        assert last_checkpoint("run")["global_step"] == 7
        assert client.execute(cell, reply=True, timeout=120)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    fit_theirs("whole")
    assert_same_weights("whole", "run")
