"""Brings about a run's faults from inside its processes."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import torch
from lightning import Callback

from benchmarks.faults.launchers import session_members
from benchmarks.faults.plan import KINDS, STEPS, faults_met, note, read_faults
from litrig.callbacks import Heartbeat
from litrig.core.lightning_internals import find_callback
from litrig.core.steps import closes_step, steps_done

#: A signal comes up to this long after its hook, and so at any line of the code.
_LONGEST_DELAY = 0.02
#: In place of ten minutes and one. A false alarm on a busy machine would need a step that takes this long.
_PATIENCE_SECONDS = 8
_HOOKS_OF_FULL_DISK = 4


def send(fault, leader):
    signum = KINDS[fault.kind].signum
    if fault.to == "rank":
        os.kill(os.getpid(), signum)
    elif fault.to == "leader" and signum != signal.SIGKILL and "TWO_NODES" in os.environ:
        os.killpg(leader, signum)  # to both of torchrun's agents
    elif signum == signal.SIGKILL and (fault.to == "group" or "TWO_NODES" in os.environ):
        for pid in sorted(session_members(leader), key=lambda pid: pid == os.getpid()):
            kill(pid)
    elif fault.to == "group":
        # From a process of its own, since a loader worker obeys its parent's SIGTERM.
        subprocess.run(f"kill -{signum:d} -{leader}", shell=True, start_new_session=True, check=False)
    else:
        os.kill(leader, signum)


def kill(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4 * 2] ^= 1
    with path.open("r+b") as file:
        file.write(content)


def _limit_file_size(size=resource.RLIM_INFINITY):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


class _Striker:
    """The state of one start. It is no attribute of the callback, which a resume would restore."""

    def __init__(self):
        self.faults = read_faults()
        self.met_before = faults_met()
        self.index = None
        self.hooks = 0
        self.has_struck = False
        self.full_disk_hooks = 0

    def reach(self, trainer, phase):
        self.full_disk_hooks -= 1
        if self.full_disk_hooks == 0:
            _limit_file_size()
        met = faults_met()
        is_ending = any(fault.effect != "none" for fault in self.faults[self.met_before : met])
        # If one node fails when the other has finished, torchrun waits for five minutes.
        is_too_late = trainer.num_nodes > 1 and steps_done(trainer) >= STEPS - 1
        if is_ending or is_too_late or met == len(self.faults):
            return
        if met != self.index:
            self.index, self.hooks, self.has_struck = met, 0, False
        fault = self.faults[met]
        self.hooks += 1
        if fault.kind.startswith("hang"):
            heartbeat = find_callback(trainer, Heartbeat)
            heartbeat.grace_seconds = _PATIENCE_SECONDS
            heartbeat.stuck_minutes = _PATIENCE_SECONDS / 60 if fault.kind == "hang" else 1
        is_due = self.hooks > fault.after_hooks and (phase, trainer.global_rank) == (fault.phase, fault.rank)
        has_target = fault.kind != "dead loader worker" or multiprocessing.active_children()
        if is_due and has_target and not self.has_struck and self.full_disk_hooks <= 0:
            self.has_struck = True
            self.strike(fault, met)

    def strike(self, fault, index):
        if fault.kind.startswith("SIG") or fault.kind == "segfault":
            timer = threading.Timer(
                fault.chance * _LONGEST_DELAY, lambda: (note("fault", index), send(fault, os.getsid(0)))
            )
            timer.daemon = True
            timer.start()
            return
        note("fault", index)
        match fault.kind:
            case "stop file":
                Path("run/STOP").touch()
            case "exception":
                raise ValueError(f"synthetic fault {index}")
            case "out of memory":
                torch.empty(2**58, dtype=torch.uint8)
            case "dead loader worker":
                multiprocessing.active_children()[0].kill()
            case "hang" | "hang, then SIGTERM":
                if fault.kind != "hang":
                    send(fault, os.getsid(0))
                time.sleep(3600)
            case "full disk":
                # Every write to a file now fails. A loader worker would inherit that, and lose its shared memory.
                os.register_at_fork(after_in_child=_limit_file_size)
                _limit_file_size(0)
                self.full_disk_hooks = _HOOKS_OF_FULL_DISK
            case "tensorboard removed":
                shutil.rmtree("run/tensorboard", ignore_errors=True)
            case "token file changed":
                flip_a_bit(Path("data/train.bin")) if fault.chance < 0.5 else os.truncate("data/train.bin", 0)
            case "run folder deleted":
                shutil.rmtree("run", ignore_errors=True)


_striker = None


class Saboteur(Callback):
    def setup(self, trainer, *_, **__):
        global _striker
        _striker = _Striker()

    def on_train_start(self, trainer, *_):
        if trainer.is_global_zero:
            note("began", steps_done(trainer))
        for optimizer in trainer.optimizers:
            # The weights have changed, and neither the scheduler nor the step count has.
            optimizer.register_step_post_hook(lambda *_: _striker.reach(trainer, "update"))

    def on_train_batch_start(self, trainer, *_):
        _striker.reach(trainer, "step")

    def on_after_backward(self, trainer, *_):
        _striker.reach(trainer, "step")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.is_global_zero and closes_step(trainer, batch_idx):
            note("finished", steps_done(trainer))

    def on_validation_batch_start(self, trainer, *_, **__):
        if not trainer.sanity_checking:
            _striker.reach(trainer, "validation")

    def on_save_checkpoint(self, trainer, *_):
        _striker.reach(trainer, "save")

    def on_train_epoch_end(self, trainer, *_):
        _striker.reach(trainer, "epoch boundary")

    def on_exception(self, *_, **__):
        _limit_file_size()  # so that the last message reaches the output

    teardown = on_exception
