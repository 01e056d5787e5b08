"""Reads a heartbeat: is the run alive, slow, stuck or dead?"""

import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from ..messages import duration, figure

ENDED = ("finished", "stopped", "failed")
UNHEALTHY = ("dead", "stuck", "failed")
_MISSED_BEATS = 3
_SLOW_FACTOR = 3
_SLOW_AFTER_SECONDS = 5
#: When this process last did work that is no training batch and still shows that it is not hung.
last_activity = 0.0


def note_activity() -> None:
    global last_activity
    last_activity = time.time()


def _machine() -> str:
    # Containers may share a host name and still number their processes apart.
    link = Path("/proc/self/ns/pid")
    namespace = link.stat().st_ino if link.exists() else 0
    return f"{socket.gethostname()}/{namespace}"


def this_process() -> dict[str, Any]:
    return {"machine": _machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}


def is_alive(process: dict[str, Any]) -> bool | None:
    """Whether a process still runs; None when it is on another machine."""
    if process["machine"] != _machine():
        return None
    try:
        found = psutil.Process(process["pid"])
        return abs(found.create_time() - process["started"]) < 2 and found.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def verdict(beat: dict[str, Any]) -> str:
    """starting, running, slow, stuck, dead, or how the run ended.

    The heartbeat's thread beats whatever training does. So no beat means dead, and beats without progress mean slow
    or, past the run's own limit, stuck.
    """
    if beat["state"] in ENDED:
        return beat["state"]
    alive = is_alive(beat["process"])
    silent = time.time() - beat["time"] > _MISSED_BEATS * beat["interval"]
    if alive is False or (silent and not alive):
        return "dead"
    if beat["phase"] == "finishing" and not silent:
        return "running"
    waited = (time.time() if silent else beat["time"]) - beat["last_progress"]
    if waited > beat["stuck_after"]:
        return "stuck"
    usual = 1 / beat["steps_per_second"] if beat["steps_per_second"] else None
    if usual and waited > max(_SLOW_FACTOR * usual, _SLOW_AFTER_SECONDS):
        return "slow"
    return beat["state"]


def progress_text(beat: dict[str, Any]) -> str:
    """One line, such as: step 120/500  loss 2.3012  8.1 steps/s  47 s left."""
    parts = [f"step {beat['step']}" + (f"/{beat['total_steps']}" if beat["total_steps"] else "")]
    if beat["loss"] is not None:
        parts.append(f"loss {figure(beat['loss'])}")
    if beat["steps_per_second"]:
        parts.append(f"{beat['steps_per_second']:.3g} steps/s")
    if (beat["seconds_left"] or 0) >= 1:
        parts.append(f"{duration(beat['seconds_left'])} left")
    return "  ".join(parts)
