"""Moves large files over a line that may break or fall silent."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TypeVar

from .. import stop
from ..errors import Stopped, first_line
from ..run.folder import shown
from .errors import CannotKeep, Damaged, is_refusal

T = TypeVar("T")
#: Yields a file's content from the given offset on. Raises FileNotFoundError if the store has no such file.
Reader = Callable[[int], Generator[bytes, None, None]]


def sha256_of(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size_of(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def download(read: Reader, sha256: str, partial: Path, what: str) -> None:
    """Completes the file ``partial``, and checks its hash. It goes on after each break before which something came.

    After an outage ``partial`` keeps what has arrived, so that a later call, also of another process, goes on from it.
    """
    with _writing(partial):
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    while True:
        before = size_of(partial)
        try:
            _append(read, partial)
            break
        except FileNotFoundError as error:
            partial.unlink()
            raise Damaged(f"{what} is missing") from error
        except Exception as error:
            if isinstance(error, CannotKeep) or is_refusal(error) or size_of(partial) == before:
                raise
    if sha256_of(partial) != sha256:
        partial.unlink()
        raise Damaged(f"{what} does not have the hash that was recorded when it was uploaded")


def _append(read: Reader, partial: Path) -> None:
    with contextlib.closing(read(size_of(partial))) as chunks, partial.open("ab", buffering=0) as file:
        for chunk in chunks:
            if stop.received:
                raise Stopped(128 + stop.received)
            with _writing(partial):
                written = 0
                while written < len(chunk):
                    written += file.write(chunk[written:])


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotKeep(
            f"Cannot write a download in {shown(path.parent)}: {first_line(error)}. Free some space or mend the "
            "permissions, then run the same command again."
        ) from error


def watched(work: Callable[[], T], progress: Callable[[], object], seconds: float) -> T:
    """Returns ``work()``, or raises TimeoutError once ``progress()`` has stayed the same for ``seconds``.

    The work runs in a daemon thread, which is left behind after a timeout.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="backup-transfer", daemon=True)
    thread.start()
    seen = progress()
    moved_at = time.monotonic()
    while thread.is_alive():
        if (now := progress()) != seen:
            seen = now
            moved_at = time.monotonic()
        elif time.monotonic() - moved_at > seconds:
            raise TimeoutError(f"the upload has not moved for {seconds:.0f} s")
        thread.join(0.1)
    if errors:
        raise errors[0]
    return results[0]
