"""Writes a checkpoint whole or not at all, and reads one without running code from it."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

from ..core.errors import RunError, first_line
from ..core.files import atomic_file
from ..core.run.checkpoint import Checkpoint
from ..core.run.folder import shown
from ..core.run.reading import load_safely, read_checkpoint, restore_types
from .sharding.staging import save_joined

#: ddp_spawn hands its weights back to the main process in this file, which holds a bare state dict.
_SPAWN_RESULT = ".temp.ckpt"


def _is_url(path: object) -> bool:
    return "://" in str(path)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Streams a checkpoint to a sibling file and swaps it in.

    Lightning's own stages it in memory and then in TMPDIR, from where the last move may be a copy over the old file.
    A URL, which only a user's own ModelCheckpoint can have, is left to Lightning.
    """

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        if _is_url(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        path = Path(path)
        if path.name.startswith("hpc_ckpt_"):
            return  # Lightning's SLURM handler would repeat the save that litrig has just made
        try:
            with atomic_file(path) as file:
                save_joined(checkpoint, file)
        except (OSError, RuntimeError) as error:
            raise write_failure(path.parent, error) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        """Only a caller's own ``weights_only=False`` lets a file run code, as it does under a stock Trainer."""
        if Path(path).name == _SPAWN_RESULT:
            return load_safely(Path(path))
        if _is_url(path) or weights_only is False:
            options: dict[str, Any] = {} if weights_only is None else {"weights_only": weights_only}
            return restore_types(super().load_checkpoint(path, **options))
        return read_checkpoint(Path(path), lazily=False)


def write_failure(folder: Path, error: BaseException) -> RunError:
    # torch reports a failed write as a RuntimeError about file positions, raised while it handles the real one.
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return RunError(
        f"Cannot write a checkpoint in {shown(folder)}: {first_line(cause)}. The earlier ones are whole. "
        "Free some space or mend the permissions, then run the same command again."
    )
