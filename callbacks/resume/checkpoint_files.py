"""The files in RUN/checkpoints: how a new one comes in, which are kept, and which to trust."""

import os
from pathlib import Path

from ...core.files import atomic_copy, sync_folder
from ...core.messages import warn
from ...core.run.folder import RunFolder, shown
from ...core.run.reading import is_intact, newest_intact, step_of


def _unused(path: Path) -> Path:
    number = 1
    while (candidate := path.with_name(f"{path.name}-{number}")).exists():
        number += 1
    return candidate


def install(run: RunFolder, incoming: Path, previous_step: int | None, is_best: bool = False) -> None:
    """Make a whole file the run's last.ckpt; its predecessor, of ``previous_step``, is kept under that step's name."""
    if is_best:
        # First, because the new last.ckpt records this best as saved. A copy, so that damage to one spares the other.
        atomic_copy(incoming, run.best)
    if previous_step is not None and run.last.exists():
        kept = run.kept(previous_step)
        kept.unlink(missing_ok=True)
        try:
            os.link(run.last, kept)
        except OSError:
            run.last.replace(kept)
    incoming.replace(run.last)
    sync_folder(run.checkpoints)


def prune(run: RunFolder, keep_last: int) -> None:
    if keep_last > 0:
        older = run.older_checkpoints()
        for path in older[: max(0, len(older) - (keep_last - 1))]:
            path.unlink()


def set_damaged_aside(run: RunFolder) -> None:
    if run.last.exists():
        run.last.replace(_unused(run.checkpoints / "last.ckpt.damaged"))


def repair_last(run: RunFolder) -> None:
    newest = newest_intact(run)
    if newest not in (None, run.last):
        set_damaged_aside(run)
        atomic_copy(newest, run.last)


def abandon_after(run: RunFolder, step: int) -> None:
    """When a run goes back to ``step``, move its later checkpoints where no fallback will find them."""
    later = [path for path in run.all_checkpoints() if not is_intact(path) or step_of(path) > step]
    if later:
        folder = _unused(run.checkpoints / "abandoned")
        folder.mkdir()
        for path in later:
            path.replace(folder / path.name)
        if run.telemetry.is_file():
            atomic_copy(run.telemetry, folder / run.telemetry.name)
        warn(f"The checkpoints after step {step} were moved to {shown(folder)}; delete it when you like.")
