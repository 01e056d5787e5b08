"""A file that only shows the run, and so is not worth ending it for."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import first_line
from ...core.messages import warn
from ...core.run.folder import shown


class OptionalFile:
    def __init__(self, path: Path) -> None:
        self.path, self._has_warned = path, False

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """A failure inside gives one warning, however often it comes."""
        try:
            yield self.path
        except OSError as error:
            if not self._has_warned:
                warn(f"Cannot write {shown(self.path)}: {first_line(error)}. Training goes on.")
            self._has_warned = True
