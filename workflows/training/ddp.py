"""DDP that resumes exactly and leaves no rank behind."""

import os
import threading
import time
from typing import Any

import psutil
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy

from ...callbacks.resume.ranks import is_launched_child
from ...core import stop


class SteadyDDP(DDPStrategy):
    """DDP with fixed gradient buckets.

    By default DDP rebuilds its buckets after a process's first step. That changes the order of the sums, so on three
    or more ranks the first step after a resume would round differently. ``find_unused_parameters`` keeps them fixed.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"find_unused_parameters": True, **kwargs})

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # Lightning sets its SIGTERM handler just before this barrier, and no callback runs until the loaders are
        # built. That handler broadcasts, which hangs the ranks that are in another collective.
        if args == ("run-stage",) and self.lightning_module and self.lightning_module.trainer.state.fn == "fit":
            stop.listen()
        super().barrier(*args, **kwargs)


def tie_ranks_together(trainer: Trainer) -> None:
    """End a rank that Lightning launched when rank 0 is killed; during start-up it would wait half an hour for it."""
    if trainer.local_rank == 0:
        os.environ[stop.LAUNCHER_VARIABLE] = str(os.getpid())
    elif is_launched_child(trainer) and stop.LAUNCHER_VARIABLE in os.environ:
        threading.Thread(target=_exit_with, args=(int(os.environ[stop.LAUNCHER_VARIABLE]),), daemon=True).start()


def _exit_with(launcher: int) -> None:
    while any(parent.pid == launcher for parent in psutil.Process().parents()):
        time.sleep(0.2)
    os._exit(1)
