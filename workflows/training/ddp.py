"""Keeps a rank from being left behind when rank 0 is killed."""

import os
import threading
import time

import psutil
from lightning import Trainer

from ...core import stop
from ...core.parallel.ranks import is_launched_child


def tie_ranks_together(trainer: Trainer) -> None:
    """Ends a rank that Lightning launched when rank 0 is gone; during start-up it would wait half an hour for it."""
    if trainer.local_rank == 0:
        os.environ[stop.LAUNCHER_VARIABLE] = str(os.getpid())
    elif is_launched_child(trainer) and stop.LAUNCHER_VARIABLE in os.environ:
        exit_with(int(os.environ[stop.LAUNCHER_VARIABLE]))


def exit_with(launcher: int) -> None:
    threading.Thread(target=_follow, args=(launcher,), daemon=True).start()


def _follow(launcher: int) -> None:
    while any(parent.pid == launcher for parent in psutil.Process().parents()):
        time.sleep(0.2)
    os._exit(1)
