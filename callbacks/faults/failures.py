"""Says why a fit failed, and carries what a failed rank knows to rank 0.

Once a rank has failed the ranks cannot talk, so they leave files in the run folder, which they all share.
"""

import contextlib
import shutil
import signal
import time
import traceback
from pathlib import Path
from typing import Any, TypedDict

import torch
from lightning import Trainer

from ...core import lightning_internals as internals
from ...core.errors import first_line
from ...core.files import atomic_file, read_json, write_json
from ...core.options import respell
from ...core.run.folder import RunFolder
from ...core.run.reading import load_safely
from ...core.secrets import redact

_WAIT_FOR_RANKS_SECONDS = 10


class Failure(TypedDict):
    #: One line, which names the rank.
    summary: str
    traceback: str


def memory_cure(is_our_model: bool) -> str:
    if not is_our_model:
        return respell(
            "Out of memory. Halve the batch size, double --trainer.accumulate_grad_batches, and add --allow_changes."
        )
    return respell(
        "Out of memory. Add --model.activation_checkpointing true; or halve --data.batch_size, double "
        "--trainer.accumulate_grad_batches, and add --allow_changes."
    )


class FailureFiles:
    """Keeps RUN/.failures."""

    def __init__(self, run: RunFolder) -> None:
        self._folder = run.root / ".failures"

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def first(self, trainer: Trainer) -> Failure | None:
        """Returns the failure of another rank that brought the run down, if one is known."""
        for rank, status in internals.launched_statuses(trainer).items():
            if status is not None and status < 0:
                hint = ", as when the machine runs out of memory" if status == -signal.SIGKILL else ""
                return Failure(summary=f"Rank {rank} was killed by {signal.Signals(-status).name}{hint}", traceback="")
        found: list[Any] = list(filter(None, map(read_json, sorted(self._folder.glob("rank-*.json")))))
        return next(iter(found), None)

    def report(self, trainer: Trainer, error: BaseException, summary: str) -> None:
        """Records this rank's error, unless it follows from another's, as a closed connection does."""
        if self.first(trainer) is None:
            rank = trainer.global_rank
            text = "".join(traceback.format_exception(error))
            failure = Failure(summary=redact(f"Rank {rank}: {summary}"), traceback=redact(text))
            with contextlib.suppress(OSError):
                write_json(self._folder / f"rank-{rank}.json", failure, durable=False)

    def _state_file(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.pt"

    def leave_state(self, rank: int, place: list[Any], state: Any) -> None:
        """``state`` is None if this rank could not be put back to a finished step."""
        with atomic_file(self._state_file(rank), durable=False) as file:
            torch.save({"place": place, "state": state}, file)

    def other_states(self, ranks: int, place: list[Any]) -> list[Any] | None:
        """Returns the states of the ranks from 1, if they all come in time and are of this place."""
        files = [self._state_file(rank) for rank in range(1, ranks)]
        deadline = time.monotonic() + _WAIT_FOR_RANKS_SECONDS
        while not all(file.exists() for file in files):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.05)
        left = list(map(load_safely, files))
        is_usable = all(one["place"] == place and one["state"] is not None for one in left)
        return [one["state"] for one in left] if is_usable else None


def summary_of(error: BaseException) -> str:
    """Returns one line with the error's type. For a loader worker's, that is the last line of the text it carries."""
    lines = str(error).strip().splitlines()
    if any(line.endswith("Traceback (most recent call last):") for line in lines):
        return f"{first_line(error)}: {lines[-1]}"
    return f"{type(error).__name__}: {first_line(error)}"
