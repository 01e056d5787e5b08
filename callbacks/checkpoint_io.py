"""Writes a checkpoint whole or not at all, and reads one without running code from it."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO

from ..core.errors import RunError, first_line
from ..core.files import atomic_file
from ..core.run.folder import shown
from ..core.run.reading import read_checkpoint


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
