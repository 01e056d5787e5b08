"""Kills a run at random moments, types the same command again, and counts what went wrong."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from lightning import Callback

from tests.processes import ROOT, Command, wait_for

PHASES = ("start-up", "step", "validation", "save", "epoch boundary")
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGKILL)
HANG_SECONDS = 90
_PAUSE = 0.02


def mark(phase, step):
    """Tell the killer where this process is, and linger, so that a signal can land in even the shortest phase."""
    with Path(os.environ["PHASE_FILE"]).open("a") as file:
        file.write(f"{phase},{step}\n")
    time.sleep(_PAUSE)


class PhaseProbe(Callback):
    def _mark(self, trainer, phase):
        if trainer.is_global_zero and not trainer.sanity_checking:
            mark(phase, trainer.global_step)

    def on_train_batch_start(self, trainer, *_):
        self._mark(trainer, "step")

    def on_train_batch_end(self, trainer, *_):
        self._mark(trainer, "step")

    def on_validation_batch_start(self, trainer, *_):
        self._mark(trainer, "validation")

    def on_save_checkpoint(self, trainer, *_):
        self._mark(trainer, "save")

    def on_train_epoch_end(self, trainer, *_):
        self._mark(trainer, "epoch boundary")


def weights_of(path):
    return torch.load(path, weights_only=True)["state_dict"]


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def fit_args(data, run_dir, steps, *extra):
    """A tiny GPT with dropout, accumulation, a loader worker, validation in mid-epoch and early stopping."""
    options = {
        **{"model.layers": 1, "model.width": 64, "model.inner": 64, "model.ngram_order": 1, "model.dropout": 0.1},
        **{"data.path": data, "data.context": 16, "data.batch_size": 2, "data.num_workers": 1},
        **{"data.fit_val_tokens": 16 * 12, "trainer.accumulate_grad_batches": 2, "trainer.val_check_interval": 4},
        **{"trainer.max_steps": steps, "trainer.log_every_n_steps": 1, "checkpoint.every_n_steps": 3},
        **{"trainer.accelerator": "cpu", "run_dir": run_dir},
    }
    callbacks = [
        *("--trainer.callbacks+=tests.kills.PhaseProbe", "--trainer.callbacks+=EarlyStopping"),
        *("--trainer.callbacks.monitor=val/loss", "--trainer.callbacks.patience=1000"),
    ]
    return [
        "fit",
        "--config",
        "gpt-demo",
        *(f"--{name}={value}" for name, value in options.items()),
        *callbacks,
        *extra,
    ]


class TwoNodes:
    """Two torchrun agents on loopback, with one rank each, behind the interface of a Command."""

    def __init__(self, args, output, env):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.output = Path(output)
        env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", **env}
        launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
        launch += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        command = [str(ROOT / "cli.py"), *map(str, args)]
        with self.output.open("w") as file:
            self._agents = [
                subprocess.Popen([*launch, f"--node-rank={node}", *command], env=env, stdout=file, stderr=file)
                for node in range(2)
            ]
        self._seen = {psutil.Process(agent.pid) for agent in self._agents}

    @property
    def text(self):
        return self.output.read_text()

    def is_running(self):
        return any(agent.poll() is None for agent in self._agents)

    def group(self):
        for process in list(self._seen):
            with contextlib.suppress(psutil.Error):
                self._seen |= set(process.children(recursive=True))
        alive = []
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def send(self, signum, group=False):
        """To one node's agent or to both. SIGKILL is the loss of the machines, with all that runs on them."""
        members = self.group()
        for target in members if signum == signal.SIGKILL else self._agents if group else self._agents[1:]:
            with contextlib.suppress(psutil.Error):
                target.send_signal(signum)

    def wait(self, timeout):
        try:
            wait_for(lambda: not self.is_running(), timeout)
        except TimeoutError:
            self.send(signal.SIGKILL)
            raise
        return max(abs(agent.returncode) for agent in self._agents)


@dataclass
class Tally:
    runs: int = 0
    different: int = 0
    hangs: int = 0
    left_behind: int = 0
    steps_lost: int = 0
    failed_restarts: int = 0
    wrong_status: int = 0
    phases: Counter = field(default_factory=Counter)

    @property
    def faults(self):
        names = ("different", "hangs", "left_behind", "steps_lost", "failed_restarts", "wrong_status")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


class Subject:
    """A litrig run. The benchmark's baselines override how it starts and where its checkpoint is."""

    promises_status = True

    def __init__(self, data, steps, *extra, two_nodes=False):
        self.data, self.steps, self.extra, self.two_nodes = data, steps, extra, two_nodes
        self.promises_status = not two_nodes  # torchrun reports any stop as 1

    def start(self, run_dir, output, env):
        args = fit_args(self.data, run_dir, self.steps, *self.extra)
        return (TwoNodes if self.two_nodes else Command)(args, output, env)

    def saved_step(self, run_dir):
        last = run_dir / "checkpoints" / "last.ckpt"
        return torch.load(last, weights_only=True)["global_step"] if last.exists() else 0

    def final_weights(self, run_dir):
        return weights_of(run_dir / "checkpoints" / "last.ckpt")


class Attempt:
    """One typing of the command."""

    def __init__(self, subject, run_dir):
        self.phase_file = run_dir.with_suffix(".phases")
        self.phase_file.write_text("")
        self.started = time.monotonic()
        self.command = subject.start(run_dir, run_dir.with_suffix(".out"), {"PHASE_FILE": str(self.phase_file)})

    def marks(self):
        lines = self.phase_file.read_text().split("\n")[:-1]
        return [(phase, int(step)) for phase, step in (line.split(",") for line in lines)]

    def phase(self):
        return (self.marks() or [("start-up", 0)])[-1][0]

    def wait_until(self, condition):
        wait_for(lambda: condition() or not self.command.is_running(), HANG_SECONDS, pause=0.002)

    def signal(self, signum, random):
        """To the whole group, to its leader, or to another rank."""
        others = (
            [p for p in self.command.group() if _is_other_rank(p, self.command)] if signum != signal.SIGKILL else []
        )
        if others and isinstance(self.command, Command) and self.marks() and random.random() < 0.33:
            random.choice(others).send_signal(signum)
        else:
            self.command.send(signum, group=random.random() < 0.5)


def _is_other_rank(process, command):
    with contextlib.suppress(psutil.Error):
        return process.ppid() == getattr(command, "pid", None) and process.environ().get("LOCAL_RANK", "0") != "0"
    return False


def unbroken_run(subject, run_dir):
    """The weights of a run that nothing stops, and how long its start-up takes."""
    attempt = Attempt(subject, run_dir)
    attempt.wait_until(attempt.marks)
    start_up = time.monotonic() - attempt.started
    assert attempt.command.wait(10 * HANG_SECONDS) == 0, attempt.command.text
    return subject.final_weights(run_dir), start_up


def broken_run(subject, run_dir, reference, kills, random, tally):
    """Signal a run up to ``kills`` times, each in the phase that has had the fewest, then let it finish."""
    weights, start_up = reference
    tally.runs += 1
    for _ in range(kills):
        target = min(PHASES, key=lambda phase: (tally.phases[phase], random.random()))
        attempt = Attempt(subject, run_dir)
        if target == "start-up":
            time.sleep(random.uniform(0, start_up))
        else:
            skipped = random.randrange(1, 12)
            attempt.wait_until(lambda: len(attempt.marks()) >= skipped and attempt.phase() == target)  # noqa: B023
            time.sleep(random.uniform(0, _PAUSE * 1.5))
        if not attempt.command.is_running():
            break
        signum, phase = random.choice(SIGNALS), attempt.phase()
        attempt.signal(signum, random)
        tally.phases[phase] += 1
        _judge(subject, run_dir, attempt, signum, tally)
    final = Attempt(subject, run_dir)
    if final.command.wait(10 * HANG_SECONDS) != 0:
        tally.failed_restarts += 1
        print(final.command.text[-1500:])
    elif not same_weights(subject.final_weights(run_dir), weights):
        tally.different += 1


def _judge(subject, run_dir, attempt, signum, tally):
    command, before = attempt.command, tally.faults
    try:
        status = command.wait(HANG_SECONDS)
    except TimeoutError:
        tally.hangs += 1
        status = None
    try:
        wait_for(lambda: not command.group(), 20, pause=0.1)
    except TimeoutError:
        tally.left_behind += 1
        for process in command.group():
            process.kill()
    finished = max((step for _, step in attempt.marks()), default=0)
    if signum != signal.SIGKILL:
        tally.steps_lost += max(0, finished - subject.saved_step(run_dir))
    if subject.promises_status and status != 128 + signum and not (status == 0 and finished == subject.steps):
        tally.wrong_status += 1
    if subject.promises_status and tally.faults != before:
        print(f"After {signum.name} at {attempt.marks()[-1:]}: status {status}, {tally.faults}\n{command.text[-1500:]}")
