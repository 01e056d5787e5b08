"""Writes files and folders atomically, so that a kill leaves the old content or the new, and hashes files."""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

PARTIAL = ".partial"
MAX_HASHED_BYTES = 1 << 30
_HASH_BLOCK_BYTES = 1 << 20
_PARTIAL_NAME = re.compile(rf"\.(?P<target>.+)\.[0-9a-f]{{8}}{re.escape(PARTIAL)}")
_WAIT_SECONDS = 2.0
_RETRY_PAUSE_SECONDS = 0.05

T = TypeVar("T")


class FileState(NamedTuple):
    """Shows whether a file was written to. A program can reset a file's mtime, but not its ctime."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int


def file_state(path: Path) -> FileState | None:
    """Returns the file's state, or None if it is absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return FileState(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def partial_sibling(path: Path) -> Path:
    """Returns a hidden temporary name beside ``path``, since a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut, where the file system can (Windows and some mounts cannot)."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _once_not_in_use(action: Callable[[], T], seconds: float) -> T:
    """Runs a file operation. Windows refuses one while another program has the file open, so there it tries again."""
    deadline = time.monotonic() + seconds
    while sys.platform == "win32" and time.monotonic() < deadline:
        try:
            return action()
        except PermissionError:
            time.sleep(_RETRY_PAUSE_SECONDS)
    return action()


def replace(source: Path, target: Path, wait_seconds: float = _WAIT_SECONDS) -> None:
    """Renames ``source`` over ``target``. On Windows it waits that long for other programs to close them."""
    _once_not_in_use(lambda: source.replace(target), wait_seconds)


@contextlib.contextmanager
def atomic_file(path: Path, durable: bool = True, wait_seconds: float = _WAIT_SECONDS) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces ``path`` at the end. On any failure ``path`` stays as it was.

    A ``durable`` file is also flushed to the disk, so that it survives a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_sibling(path)
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        replace(partial, path, wait_seconds)
        if durable:
            sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder that becomes ``path`` if all goes well. ``path`` must be absent or empty.

    The files reach the disk before they get their name. Folders that killed writers left beside it are removed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_folders(path)
    partial = partial_sibling(path)
    with _claimed(partial):
        partial.mkdir()
        try:
            yield partial
            _sync_tree(partial)
            if path.exists():
                path.rmdir()
            replace(partial, path)
            sync_folder(path.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _sync_tree(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_symlink():
            continue
        if path.is_dir():
            _sync_tree(path)
        else:
            # Windows syncs only a file that is open for writing.
            with contextlib.suppress(PermissionError), path.open("r+b") as file:
                os.fsync(file.fileno())
    sync_folder(folder)


def _lock_file(partial: Path) -> Path:
    return partial.with_suffix(f".lock{PARTIAL}")


@contextlib.contextmanager
def _claimed(partial: Path) -> Iterator[bool]:
    """Holds the lock that marks a temporary folder as in use, and yields whether it got it. A kill frees the lock."""
    from filelock import FileLock

    lock = FileLock(_lock_file(partial))
    is_taken = False
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        is_taken = True
    except (OSError, NotImplementedError):
        pass  # the file system has no locks, or the folder is read-only
    try:
        yield lock.is_locked
    finally:
        lock.release()
        if not is_taken:
            with contextlib.suppress(OSError):
                _lock_file(partial).unlink()


def _remove_abandoned_folders(path: Path) -> None:
    """Deletes the temporary folders beside ``path`` whose writer is gone."""
    for partial in list(path.parent.glob(f".*{PARTIAL}")):
        name = _PARTIAL_NAME.fullmatch(partial.name)
        # One with neither a lock file nor this target's name may be another program's.
        if name and partial.is_dir() and (name["target"] == path.name or _lock_file(partial).exists()):
            with _claimed(partial) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(partial, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Deletes the temporary files that killed writers left in a folder. The caller must hold the folder's lock."""
    for partial in folder.glob(f".*{PARTIAL}"):
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)


def atomic_copy(source: Path, target: Path, wait_seconds: float = _WAIT_SECONDS) -> None:
    """Copies a file, so that ``target`` is at all times either the old file or the complete copy."""
    with source.open("rb") as original, atomic_file(target, wait_seconds=wait_seconds) as copy:
        shutil.copyfileobj(original, copy, 1 << 22)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-links ``source`` to ``target``, or copies it. Replacing ``source`` later leaves ``target`` as it is."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    # On Windows, reading the link would keep ``source`` from being replaced.
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.link(source, target)
            return
    atomic_copy(source, target)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with atomic_file(path, durable) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n", durable)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in one of litrig's own JSON files, or {} when the file is absent or truncated."""
    try:
        return json.loads(_once_not_in_use(path.read_bytes, _WAIT_SECONDS))
    except (FileNotFoundError, ValueError):
        return {}


def natural_key(name: object) -> list[str | int]:
    """Returns a sort key that compares digits as numbers, so that shard_2 comes before shard_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def digest(content: bytes) -> str:
    """Returns a short hash. Stored names and fingerprints are made from it, so it must never change."""
    return hashlib.sha256(content).hexdigest()[:16]


def content_digest(paths: Sequence[Path], max_bytes: int = MAX_HASHED_BYTES) -> str:
    """Hashes the files' sizes and content, but not their names. Past ``max_bytes``, it reads evenly spaced blocks."""
    sizes = [path.stat().st_size for path in paths]
    stride = _HASH_BLOCK_BYTES * max(1, math.ceil(sum(sizes) / max_bytes))
    hasher = hashlib.sha256(repr(sizes).encode())
    for path, size in zip(paths, sizes, strict=True):
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                hasher.update(file.read(_HASH_BLOCK_BYTES))
    return hasher.hexdigest()[:16]
