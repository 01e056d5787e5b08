"""The files in RUN/checkpoints: how a new one comes in, which are kept, and which to trust."""

import os
from pathlib import Path

from ...core.errors import UserError
from ...core.files import atomic_copy, sync_folder
from ...core.messages import warn
from ...core.run.folder import RunFolder, shown
from ..checkpoint_io import is_whole, read_checkpoint


def step_of(path: Path) -> int:
    return read_checkpoint(path)["global_step"]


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


def newest_whole(run: RunFolder) -> Path | None:
    """last.ckpt or, loudly, the newest checkpoint that is not damaged. None when the run has none at all."""
    present = run.all_checkpoints()
    if not present or (run.last.exists() and is_whole(run.last)):
        return run.last if present else None
    older = next((path for path in reversed(run.older_checkpoints()) if is_whole(path)), None)
    whole = [path for path in (older, run.best) if path and path.exists() and (path == older or is_whole(path))]
    if not whole:
        raise UserError(
            f"None of the checkpoints in {shown(run.checkpoints)} opens: {', '.join(path.name for path in present)}. "
            "litrig will not start afresh over them. Restore one from a backup, or give a new --run_dir."
        )
    newest = max(whole, key=step_of)
    problem = "damaged" if run.last.exists() else "missing"
    warn(f"{shown(run.last)} is {problem}. Falling back to {newest.name}, of step {step_of(newest)}.")
    return newest


def set_damaged_aside(run: RunFolder) -> None:
    if run.last.exists():
        run.last.replace(_unused(run.checkpoints / "last.ckpt.damaged"))


def repair_last(run: RunFolder) -> None:
    newest = newest_whole(run)
    if newest not in (None, run.last):
        set_damaged_aside(run)
        atomic_copy(newest, run.last)


def abandon_after(run: RunFolder, step: int) -> None:
    """When a run goes back to ``step``, move its later checkpoints where no fallback will find them."""
    later = [path for path in run.all_checkpoints() if not is_whole(path) or step_of(path) > step]
    if later:
        folder = _unused(run.checkpoints / "abandoned")
        folder.mkdir()
        for path in later:
            path.replace(folder / path.name)
        if run.telemetry.is_file():
            atomic_copy(run.telemetry, folder / run.telemetry.name)
        warn(f"The checkpoints after step {step} were moved to {shown(folder)}; delete it when you like.")
