"""RUN/restarts.jsonl: when the run started again by itself, and why."""

import contextlib
import os
import time
from typing import Any, TypedDict, cast

from ..secrets import redact
from .folder import RunFolder
from .history import append_row, read_rows

#: The TORCHELASTIC_RUN_ID that ``litrig fit --restarts`` gives its ranks.
AGENT_RUN_ID = "litrig-fit"
#: In a rank of that agent, an integer in shared memory. The agent can still read the step there after a segfault.
shared_step: Any = None


class Restart(TypedDict):
    time: float
    #: How many steps were done at the failure; None if training had not begun.
    step: int | None
    cause: str


def is_under_own_agent() -> bool:
    return os.environ.get("TORCHELASTIC_RUN_ID") == AGENT_RUN_ID


def record_restart(run: RunFolder, step: int | None, cause: str) -> None:
    """Appends a row, if it can. A full disk may be the very cause, and must not prevent the restart."""
    with contextlib.suppress(OSError):
        if run.root.is_dir():
            append_row(run.restarts, dict(Restart(time=time.time(), step=step, cause=redact(cause))))


def read_restarts(run: RunFolder) -> list[Restart]:
    return [cast(Restart, row) for row, _ in read_rows(run.restarts)]


def at_step(step: int | None) -> str:
    return "at start-up" if step is None else f"at step {step:,}"


def restart_text(restart: Restart) -> str:
    """Returns one line, such as: 2026-03-01 02:14, at step 120: Rank 1 was killed by SIGSEGV."""
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(restart["time"]))
    return f"{when}, {at_step(restart['step'])}: {restart['cause']}"
