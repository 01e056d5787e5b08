"""Starts the user's command once, waits until it has done what the plan says, and ends all its processes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ...core.errors import UserError
from ...core.secrets import redact
from . import guard
from .plan import PLAN_VARIABLE, Halt, Plan, Record, read_records

_POLL_SECONDS = 0.1
_TAIL_LINES = 25


@dataclass
class Start:
    """What came of one start."""

    records: list[Record]
    #: None if the command ended by itself, or had to be ended.
    halt: Halt | None
    #: None unless the command ended by itself.
    exit_status: int | None
    is_stock_fit: bool
    #: The end of what it printed.
    tail: str


def start(command: Sequence[str], plan: Plan, folder: Path, timeout: float) -> Start:
    """``timeout`` is the longest time without a batch, in seconds."""
    folder.mkdir()
    plan.write(folder)
    output = folder.with_suffix(".log")
    process = launch(command, _environment(folder), output)
    family: set[psutil.Process] = set()
    try:
        while (status := process.poll()) is None:
            family |= _descendants(process.pid)
            if Halt.of_all_ranks(folder) or (folder / guard.STOCK_FIT).exists() or _idle_seconds(folder) > timeout:
                break
            time.sleep(_POLL_SECONDS)
    finally:
        _kill(process, family)
    lines = output.read_text(encoding="utf-8", errors="replace").splitlines()
    tail = "\n".join(f"    {line}" for line in [line for line in lines if line.strip()][-_TAIL_LINES:])
    is_stock_fit = (folder / guard.STOCK_FIT).exists()
    return Start(read_records(folder), Halt.of_all_ranks(folder), status, is_stock_fit, redact(tail))


def launch(command: Sequence[str], environment: Mapping[str, str], output: Path) -> "subprocess.Popen[bytes]":
    with output.open("wb") as file:
        try:
            return subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
            )
        except OSError as error:
            raise UserError(
                f"Cannot start {command[0]}: {error.strerror}. Give a whole command, such as: python train.py"
            ) from error


def _environment(folder: Path) -> dict[str, str]:
    startup = folder.parent / "startup"
    startup.mkdir(exist_ok=True)
    shutil.copyfile(guard.__file__, startup / "sitecustomize.py")
    return {
        **os.environ,
        PLAN_VARIABLE: str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")])),
        # So that `litrig` is found in an environment that has not been activated.
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
        "PYTHONUNBUFFERED": "1",
        "HF_REPO_ID": "",
        "WANDB_MODE": "disabled",
    }


def _idle_seconds(folder: Path) -> float:
    return time.time() - max(path.stat().st_mtime for path in (folder, *folder.glob("records-*.jsonl")))


def _descendants(pid: int) -> set[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return set(psutil.Process(pid).children(recursive=True))
    return set()


def _kill(process: "subprocess.Popen[bytes]", family: set[psutil.Process]) -> None:
    """The process group is not enough: torchrun gives each rank a session of its own."""
    family = family | (_descendants(process.pid) if process.poll() is None else set())
    if os.name == "posix":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    # The next start needs their locks, ports and GPU memory.
    deadline = time.monotonic() + 10
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
