"""One training process of the agent: how it starts, and what the agent learns of its end."""

import atexit
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import psutil
import torch
from lightning.pytorch.utilities import rank_zero_only

from ...core import stop
from ...core.errors import RunError, UserError, first_line
from ...core.run import restarts
from ..command.process import exit_status_of

_PR_SET_PDEATHSIG = 1
_MOST_ERROR_BYTES = 1000


def process_context() -> Any:
    """Forks where that is safe, which spares every start the imports. CUDA, once started, does not survive a fork."""
    can_fork = sys.platform == "linux" and not torch.cuda.is_initialized()
    return multiprocessing.get_context("fork" if can_fork else "spawn")


class Rank:
    """Starts ``command`` in a child process, with ``environment`` added to this one's."""

    def __init__(self, command: Callable[[], int], environment: Mapping[str, str]) -> None:
        context = process_context()
        self._step = context.RawValue("q", -1)
        self._error = context.RawArray("c", _MOST_ERROR_BYTES)
        self._error_time = context.RawValue("d", float("inf"))
        shared = (self._step, self._error, self._error_time)
        self._process = context.Process(target=_run, args=(command, environment, stop.command_started, *shared))
        self._process.start()
        self.pid: int = self._process.pid

    @property
    def status(self) -> int | None:
        """The exit status, minus the number of the signal that killed it, or None while it runs."""
        return self._process.exitcode

    @property
    def step(self) -> int | None:
        return None if self._step.value < 0 else self._step.value

    @property
    def error(self) -> str:
        return self._error.value.decode(errors="ignore")

    @property
    def error_time(self) -> float:
        return self._error_time.value

    def send(self, signum: int) -> None:
        if self.status is None:
            os.kill(self.pid, signum)


def _run(
    command: Callable[[], int],
    environment: Mapping[str, str],
    command_started: float | None,
    step: Any,
    error_text: Any,
    error_time: Any,
) -> None:
    os.environ.update(environment)
    _end_with(int(environment[stop.LAUNCHER_VARIABLE]))
    stop.begin_command()
    # A stop file that was written between two starts is meant for this command too.
    stop.command_started = command_started
    # Lightning read this from the environment when the agent imported it.
    rank_zero_only.rank = int(environment["RANK"])  # type: ignore[attr-defined]
    restarts.shared_step = step
    faulthandler.enable(sys.__stderr__ or 2)

    def noting_any_error() -> int:
        try:
            return command()
        except Exception as error:
            kind = "" if isinstance(error, RunError | UserError) else f"{type(error).__name__}: "
            error_text.value = (kind + first_line(error)).encode(errors="replace")[: _MOST_ERROR_BYTES - 1]
            error_time.value = time.time()
            raise

    # A forked child skips the exit handlers, with which libraries flush their files. It must not run the agent's.
    atexit._clear()
    try:
        sys.exit(exit_status_of(noting_any_error))
    finally:
        atexit._run_exitfuncs()


def _end_with(agent: int) -> None:
    """Makes sure that this process does not outlive the agent."""
    if sys.platform == "linux":
        # The kernel does it, so it also works for a process that is frozen.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    else:
        threading.Thread(target=lambda: (psutil.Process(agent).wait(), os._exit(1)), daemon=True).start()
    if os.getppid() != agent:
        os._exit(1)
