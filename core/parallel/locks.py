"""Locks between processes that a killed holder does not keep, on file systems with and without ``flock``."""

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

#: What a file system without flock answers. Lustre and some NFS and FUSE mounts are such.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
#: A marker that is not touched for this long is taken for a killed holder's. NFS may show a change a minute late.
_ABANDONED_AFTER_SECONDS = 90.0
_TOUCH_EVERY_SECONDS = 1.0


def can_lock(lock_file: Path) -> bool:
    """Returns whether the system can lock this file, which it creates.

    Older versions of filelock cannot tell: they report a missing flock as a lock that someone holds.
    """
    if sys.platform == "win32":
        return True
    import fcntl

    with lock_file.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_FLOCK
    return True


def one_at_a_time(lock_file: Path) -> contextlib.AbstractContextManager[object]:
    """Returns a context that only one thread or process, on any machine that shares the file, is in at a time."""
    return FileLock(lock_file) if can_lock(lock_file) else _holding_marker(Path(f"{lock_file}-holder"))


@contextlib.contextmanager
def _holding_marker(marker: Path) -> Iterator[None]:
    """Holds a lock that is only a file's existence, and keeps touching that file to show that its holder lives."""
    lock = SoftFileLock(marker)
    _acquire_or_take_over(lock, marker)
    is_done = threading.Event()

    def keep_touching() -> None:
        while not is_done.wait(_TOUCH_EVERY_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(marker)

    threading.Thread(target=keep_touching, name="hold-lock", daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
        lock.release()


def _acquire_or_take_over(lock: SoftFileLock, marker: Path) -> None:
    # The wait is timed here, and not from the file's own time, because the machines' clocks may differ.
    last_touch, seen_at = None, time.monotonic()
    while True:
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=_TOUCH_EVERY_SECONDS)
            return
        with contextlib.suppress(FileNotFoundError):
            if (touch := marker.stat().st_mtime_ns) != last_touch:
                last_touch, seen_at = touch, time.monotonic()
            elif time.monotonic() - seen_at > _ABANDONED_AFTER_SECONDS:
                marker.unlink()
