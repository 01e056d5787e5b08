"""A file that only shows the run, and so is not worth ending it for."""

from collections.abc import Callable
from pathlib import Path

from ...core.errors import first_line
from ...core.messages import warn
from ...core.run.folder import RunFolder, shown
from ...core.run.owner import is_lost


class OptionalFile:
    """Gives one warning when writing fails, however often it does."""

    def __init__(self, run: RunFolder, path: Path) -> None:
        self.run = run
        self.path = path
        self._has_warned = False

    def write(self, write_to: Callable[[Path], object]) -> bool:
        """Returns whether ``write_to`` succeeded. It is not called in a folder that is no longer this fit's."""
        if is_lost(self.run):
            return False
        try:
            write_to(self.path)
        except OSError as error:
            if not self._has_warned:
                warn(f"Cannot write {shown(self.path)}: {first_line(error)}. Training goes on.")
            self._has_warned = True
            return False
        return True
