"""Reads checkpoints without running code from them, and tells an intact one from a damaged one."""

import pickle
import sys
import time
import zipfile
from collections import deque
from pathlib import Path, PosixPath, WindowsPath
from typing import IO, Any

from ..errors import UserError, require
from ..messages import warn
from ..secrets import without_secrets
from .checkpoint import CONVERSIONS, HYPERPARAMETERS, Checkpoint, model_info
from .folder import FORMAT, RunFolder, check_format, shown
from .pickled import load_without_objects
from .plain import from_plain, to_plain

#: What ``torch.load`` raises for a file that is damaged, or that torch did not write.
UNREADABLE = (pickle.UnpicklingError, RuntimeError, OSError, EOFError, ValueError, KeyError, IndexError)
_COARSEST_TIME_STAMP_SECONDS = 2
#: The files that this process has found whole. A start asks several times, and each check reads the whole file.
_verified: deque[tuple[int, ...]] = deque(maxlen=8)
#: Windows does not let a live run replace a checkpoint that another process has mapped.
CAN_MAP = sys.platform != "win32"


def load_safely(source: Path | IO[bytes], mmap: bool = False) -> Any:
    """Is ``torch.load`` with ``weights_only``, onto the CPU."""
    import torch

    # Paths are common among other people's hyperparameters, and making one runs nothing.
    with torch.serialization.safe_globals([PosixPath, WindowsPath]):
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)


def with_plain_values(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a copy that ``torch.load(weights_only=True)`` reads, whatever the user's objects have put into it.

    Credentials among the hyperparameters are hidden, since the file may be uploaded.
    """
    plain, conversions = to_plain(checkpoint)
    plain |= {key: without_secrets(plain[key]) for key in HYPERPARAMETERS if key in plain}
    return plain | {CONVERSIONS: conversions} if conversions else plain


def restore_types(checkpoint: Checkpoint) -> Checkpoint:
    """Undoes :func:`with_plain_values`, in place."""
    return from_plain(checkpoint, checkpoint.pop(CONVERSIONS, []))


def read_checkpoint(path: Path, lazily: bool = True) -> Checkpoint:
    """Opens a checkpoint. Read ``lazily``, its tensors stay on disk until they are used."""
    require(path.is_file(), f"There is no checkpoint at {shown(path)}.")
    mmap = lazily and CAN_MAP
    try:
        try:
            checkpoint = load_safely(path, mmap)
        except pickle.UnpicklingError:
            checkpoint = load_without_objects(path, mmap)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{shown(path)} holds more than tensors and plain values, and litrig runs no code from a file. "
            "Keep only plain values in the state of callbacks and schedulers."
        ) from error
    except UNREADABLE as error:
        raise UserError(f"{shown(path)} is damaged, or is no checkpoint. Use another of the run's.") from error
    require(isinstance(checkpoint, dict) and "state_dict" in checkpoint, f"{shown(path)} is no Lightning checkpoint.")
    check_format(model_info(checkpoint).get("format", FORMAT), shown(path))
    return restore_types(checkpoint)


def step_of(path: Path) -> int:
    return read_checkpoint(path)["global_step"]


def is_intact(path: Path) -> bool:
    """Verifies every record's checksum. torch.load verifies none, and would load a flipped bit as a weight."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return False
    identity = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    if identity in _verified:
        return True
    # A file that has only just been written could be changed again under the same time stamps.
    is_settled = time.time() - max(stat.st_mtime, stat.st_ctime) > _COARSEST_TIME_STAMP_SECONDS
    is_whole = _has_right_checksums(path)
    if is_whole and is_settled:
        _verified.append(identity)
    return is_whole


def _has_right_checksums(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (PermissionError, MemoryError):
        raise
    except Exception:  # damage shows as whatever the parser trips over
        return False


def newest_intact(run: RunFolder) -> Path | None:
    """Returns last.ckpt or, with a warning, the newest checkpoint that is not damaged. None if the run has none."""
    present = run.all_checkpoints()
    if not present:
        return None
    if run.last.exists() and is_intact(run.last):
        return run.last
    candidates = [run.best] if run.best.exists() and is_intact(run.best) else []
    if older := next(filter(is_intact, reversed(run.older_checkpoints())), None):
        candidates.insert(0, older)
    require(
        candidates,
        f"None of the checkpoints in {shown(run.checkpoints)} opens: {', '.join(path.name for path in present)}. "
        "litrig will not start afresh over them. Restore one from a backup, or give a new --run_dir.",
    )
    newest = max(candidates, key=step_of)
    problem = "damaged" if run.last.exists() else "missing"
    warn(f"{shown(run.last)} is {problem}. Falling back to {newest.name}, of step {step_of(newest)}.")
    return newest
