"""Leads the files of a checked command's Trainer into the scratch folder, and cuts its ties to any service."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...core import lightning_internals as internals
from ...core.run.folder import RunFolder, StrPath

#: The run folders that this process has asked for, in order.
_run_dirs: list[str] = []


class Detour:
    """Stands between one Trainer and the real run.

    Args:
        run_dir: The real run folder.
        scratch: The folder that takes all files instead.
    """

    def __init__(self, run_dir: StrPath, scratch: Path) -> None:
        self._real_run = RunFolder(run_dir).root.resolve()
        if str(self._real_run) not in _run_dirs:
            _run_dirs.append(str(self._real_run))
        self.run_dirs = list(_run_dirs)
        self.number = _run_dirs.index(str(self._real_run))
        self.run_dir = scratch / f"run-{self.number}"
        self._scratch = scratch
        self._real_folders = [self._real_run]

    def is_real(self, checkpoint: StrPath) -> bool:
        """Returns whether a checkpoint lies in a folder to which the real run saves."""
        return any(Path(checkpoint).resolve().is_relative_to(folder) for folder in self._real_folders)

    def instead_of(self, folder: StrPath, name: str) -> str:
        """Returns a folder's stand-in. One inside the run folder keeps its place there."""
        real = Path(folder).expanduser().resolve()
        if real.is_relative_to(self._scratch):
            return str(real)
        if real.is_relative_to(self._real_run):
            return str(self.run_dir / real.relative_to(self._real_run))
        return str(self._scratch / f"{name}-{self.number}")

    def move_checkpoints(self, callbacks: Iterable[Any]) -> None:
        """Changes the user's own callbacks, to which the script may still refer."""
        savers = [one for one in callbacks if internals.is_a(one, "ModelCheckpoint", "OnExceptionCheckpoint")]
        for number, saver in enumerate(savers):
            if saver.dirpath is not None and not Path(saver.dirpath).is_relative_to(self._scratch):
                self._real_folders.append(Path(saver.dirpath).resolve())
                internals.move_checkpoints(saver, self.instead_of(saver.dirpath, f"checkpoints-{number}"))

    def harmless(self, logger: Any) -> Any:
        """Returns a logger that sends nothing away. Where it can it is the same one, since a module may use its API."""
        if internals.is_a(logger, "TensorBoardLogger", "CSVLogger"):
            internals.move_logs(logger, self.instead_of(logger.save_dir, "logs"))
            return logger
        if internals.is_a(logger, "WandbLogger"):
            internals.move_logs(logger, str(self._scratch))
            return logger
        package: Any = internals.package_of(type(logger))
        return package.loggers.logger.DummyLogger() if package else logger
