"""Reads data files that another program may overwrite, cut or remove in the middle of a run.

After each read the file's size and times are compared with those last seen. If they differ, the content is hashed
again: a file that was only touched or copied again is read anew, and any other ends the run. The files are not
memory-mapped, since reading a map past the end of a file that was cut kills the process with SIGBUS.
"""

import contextlib
import io
import os
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ...core.errors import UserError, first_line
from ...core.files import MAX_HASHED_BYTES, FileState, content_digest, file_state
from ...core.messages import counted, warn
from ...core.run.folder import shown

T = TypeVar("T")
#: A file's index, and the offset and the number of the bytes to read from it.
Span = tuple[int, int, int]

#: A file that differs may be in the middle of a copy. It has changed for good once it has rested this long.
SETTLE_SECONDS = 2.0
_MAX_COPY_SECONDS = 300.0
_POLL_SECONDS = 0.05
# macOS allows a process 256 file descriptors.
_MAX_OPEN_FILES = 64


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


# Forked workers share a file's position, which pread leaves alone. Windows has neither pread nor fork.
_read_at = getattr(os, "pread", _seek_and_read)


class DataFiles:
    """Hands out only data that is as it was when this object was made, and otherwise raises a UserError.

    Args:
        paths: The files.
        max_hashed_bytes: Of files that are larger in all, evenly spaced blocks are hashed.
    """

    def __init__(self, paths: Sequence[Path], max_hashed_bytes: int = MAX_HASHED_BYTES) -> None:
        self.paths = [path.absolute() for path in paths]
        self._max_hashed_bytes = max_hashed_bytes
        self._open_files: dict[int, io.FileIO] = {}
        self._accepted = self._states()
        self._refused: list[FileState | None] = []
        self._sizes = _sizes(self._accepted)
        try:
            #: The :func:`~litrig.core.files.content_digest` of the files.
            self.digest = content_digest(self.paths, max_hashed_bytes)
        except OSError as error:
            raise UserError(f"Cannot read the data: {first_line(error)}.") from error

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open_files": {}}

    def __del__(self) -> None:
        self._close()

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        """Returns the bytes of each span."""
        return self.guarded(lambda: self._read(spans), {span[0] for span in spans})

    def guarded(self, work: Callable[[], T], indices: Collection[int]) -> T:
        """Runs ``work``, which reads the files with these indices. It runs again if one was written meanwhile."""
        deadline = time.monotonic() + _MAX_COPY_SECONDS
        while True:
            accepted = self._accepted
            try:
                result = work()
            except Exception:
                # A changed file may cause any error.
                if self._are_in_state(accepted, indices):
                    raise
            else:
                if self._are_in_state(accepted, indices):
                    return result
            self._verify(deadline)

    def require_unchanged(self) -> None:
        """Raises a UserError unless all files have their first content."""
        for path in self.paths:
            # NFS answers stat from a cache, which opening the file refreshes.
            with contextlib.suppress(OSError):
                path.open("rb").close()
        self._verify(time.monotonic() + _MAX_COPY_SECONDS)

    def _read(self, spans: Sequence[Span]) -> list[bytes]:
        parts = []
        current = None
        for index, offset, size in spans:
            if index != current:
                current = index
                descriptor = (self._open_files.get(index) or self._open(index)).fileno()
            part = _read_at(descriptor, size, offset)
            if len(part) != size:
                self._refuse([self.paths[index]], "was cut")
            parts.append(part)
        return parts

    def _open(self, index: int) -> io.FileIO:
        if len(self._open_files) >= _MAX_OPEN_FILES:
            self._open_files.pop(next(iter(self._open_files))).close()
        self._open_files[index] = io.FileIO(self.paths[index])
        return self._open_files[index]

    def _close(self) -> None:
        while self._open_files:
            self._open_files.popitem()[1].close()

    def _states(self) -> list[FileState | None]:
        return [file_state(path) for path in self.paths]

    def _are_in_state(self, states: list[FileState | None], indices: Collection[int]) -> bool:
        return all(file_state(self.paths[index]) == states[index] for index in indices)

    def _verify(self, deadline: float) -> None:
        """Accepts the files' present state if their content is the same. It waits for a copy that is under way."""
        while (states := self._states()) != self._accepted:
            changed = [path for path, now, then in zip(self.paths, states, self._accepted, strict=True) if now != then]
            if time.monotonic() > deadline:
                self._refuse(changed, "kept changing")
            self._close()  # a name may now stand for another file
            if self._has_first_content(states):
                if self._states() == states:
                    self._accept(states, changed)
            elif states == self._refused or self._stays(states):
                self._refused = states
                self._refuse(changed, self._describe_change(states, self.paths.index(changed[0])))

    def _has_first_content(self, states: list[FileState | None]) -> bool:
        try:
            return _sizes(states) == self._sizes and content_digest(self.paths, self._max_hashed_bytes) == self.digest
        except OSError:
            return False

    def _accept(self, states: list[FileState | None], changed: list[Path]) -> None:
        self._accepted = states
        if sum(self._sizes) > self._max_hashed_bytes:
            warn(
                f"{shown(changed[0])} was touched or written to. The data is too large to compare in full; its size "
                "and a sample of its content are the same, so it is taken to be unchanged."
            )

    def _stays(self, states: list[FileState | None]) -> bool:
        until = time.monotonic() + SETTLE_SECONDS
        while time.monotonic() < until:
            time.sleep(_POLL_SECONDS)
            if self._states() != states:
                return False
        return True

    def _describe_change(self, states: list[FileState | None], index: int) -> str:
        if states[index] is None:
            return "was removed"
        return "was cut" if _sizes(states)[index] < self._sizes[index] else "was overwritten"

    @staticmethod
    def _refuse(changed: list[Path], what_happened: str) -> NoReturn:
        others = f", and {counted(len(changed) - 1, 'other file')} changed too" if len(changed) > 1 else ""
        raise UserError(
            f"{shown(changed[0])} {what_happened} while it was in use{others}. No checkpoint has been trained on the "
            "changed data. Put the data back as it was and run the same command again, or give a new --run_dir."
        )


def _sizes(states: list[FileState | None]) -> list[int]:
    return [state.size if state else -1 for state in states]
