"""Writes a checkpoint whole or not at all, and reads one without running code from it."""

import pickle
import sys
import zipfile
from pathlib import Path, PosixPath, WindowsPath
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO

from ..core.errors import RunError, UserError, first_line, require
from ..core.files import atomic_file
from ..core.run.checkpoint import UNREADABLE
from ..core.run.folder import FORMAT, check_format, shown


def load_safely(source: Any, mmap: bool = False) -> Any:
    # Paths are common among other people's hyperparameters, and making one runs nothing.
    with torch.serialization.safe_globals([PosixPath, WindowsPath]):
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)


def read_checkpoint(path: Path, lazily: bool = True) -> dict[str, Any]:
    """Open a checkpoint. Read ``lazily``, its tensors stay on disk until they are used."""
    require(path.is_file(), f"There is no checkpoint at {shown(path)}.")
    try:
        # Windows will not replace a file that is mapped.
        checkpoint = load_safely(path, mmap=lazily and sys.platform != "win32")
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{shown(path)} holds more than tensors and plain values, and litrig runs no code from a file. "
            "Keep only plain values in hyperparameters and callback state."
        ) from error
    except UNREADABLE as error:
        raise UserError(f"{shown(path)} is damaged, or is no checkpoint. Use another of the run's.") from error
    require(isinstance(checkpoint, dict) and "state_dict" in checkpoint, f"{shown(path)} is no Lightning checkpoint.")
    check_format(checkpoint.get("litrig", {}).get("format", FORMAT), shown(path))
    return checkpoint


def is_whole(path: Path) -> bool:
    """Whether every record has its checksum. torch.load checks none, and would load a flipped bit as a weight."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (PermissionError, MemoryError):
        raise
    except Exception:  # damage shows as whatever the parser trips over
        return False


class AtomicCheckpointIO(CheckpointIO):
    """Streams a checkpoint to a sibling file and swaps it in.

    Lightning's own stages it in memory and then in TMPDIR, from where the last move may be a copy over the old file.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        if path.name.startswith("hpc_ckpt_"):
            return  # Lightning's SLURM handler would repeat the save that litrig has just made
        try:
            with atomic_file(path) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            raise write_failure(path.parent, error) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path), lazily=False)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


def write_failure(folder: Path, error: BaseException) -> RunError:
    # torch reports a failed write as a RuntimeError about file positions, raised while it handles the real one.
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return RunError(
        f"Cannot write a checkpoint in {shown(folder)}: {first_line(cause)}. The earlier ones are whole. "
        "Free some space or mend the permissions, then run the same command again."
    )
