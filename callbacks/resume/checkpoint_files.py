"""Installs a new checkpoint in RUN/checkpoints, prunes the old ones, and sets damaged or abandoned ones aside."""

import os
import sys
from pathlib import Path

from ...core.files import atomic_copy, replace, sync_folder
from ...core.messages import warn
from ...core.run.folder import RunFolder, shown
from ...core.run.reading import is_intact, newest_intact, step_of

#: On Windows a save waits this long for a reader, such as a validate, to close the checkpoint that it replaces.
_WAIT_FOR_READERS_SECONDS = 120.0


def _numbered_name(path: Path) -> Path:
    """Returns the first of PATH-1, PATH-2 and so on that does not exist."""
    number = 1
    while (candidate := path.with_name(f"{path.name}-{number}")).exists():
        number += 1
    return candidate


def install(run: RunFolder, incoming: Path, previous_step: int | None, is_best: bool = False) -> None:
    """Makes a complete file the run's last.ckpt, and keeps the one before it as step-``previous_step``.ckpt."""
    if is_best:
        # First, because the new last.ckpt records this best as saved. A copy, so that damage to one spares the other.
        atomic_copy(incoming, run.best, _WAIT_FOR_READERS_SECONDS)
    if previous_step is not None and run.last.exists():
        kept = run.kept(previous_step)
        kept.unlink(missing_ok=True)
        try:
            os.link(run.last, kept)
        except OSError:
            replace(run.last, kept, _WAIT_FOR_READERS_SECONDS)
    replace(incoming, run.last, _WAIT_FOR_READERS_SECONDS)
    sync_folder(run.checkpoints)


def prune(run: RunFolder, keep_last: int) -> None:
    """Deletes all but the newest ``keep_last`` checkpoints, of which last.ckpt is one. -1 keeps all."""
    if keep_last > 0:
        older = run.older_checkpoints()
        for path in older[: max(0, len(older) - (keep_last - 1))]:
            try:
                path.unlink()
            except PermissionError:
                # Windows deletes no open file. The next save tries again.
                if sys.platform != "win32":
                    raise


def set_damaged_aside(run: RunFolder) -> None:
    """Renames last.ckpt, so that it is neither used nor lost."""
    if run.last.exists():
        replace(run.last, _numbered_name(run.checkpoints / "last.ckpt.damaged"), _WAIT_FOR_READERS_SECONDS)


def repair_last(run: RunFolder) -> None:
    """Puts the newest intact checkpoint in the place of a last.ckpt that is damaged or missing."""
    newest = newest_intact(run)
    if newest not in (None, run.last):
        set_damaged_aside(run)
        atomic_copy(newest, run.last)


def abandon_after(run: RunFolder, step: int) -> None:
    """Moves the checkpoints after ``step`` to a sub-folder, so that a rolled-back run never resumes from one."""
    later = [path for path in run.all_checkpoints() if not is_intact(path) or step_of(path) > step]
    if later:
        folder = _numbered_name(run.checkpoints / "abandoned")
        folder.mkdir()
        for path in later:
            replace(path, folder / path.name, _WAIT_FOR_READERS_SECONDS)
        if run.telemetry.is_file():
            atomic_copy(run.telemetry, folder / run.telemetry.name)
        warn(f"The checkpoints after step {step} were moved to {shown(folder)}; delete it when you like.")
