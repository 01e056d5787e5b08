"""Writes files and folders atomically, so that a kill leaves the old content or the new, and hashes files."""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL = ".partial"
_MAX_HASHED_BYTES = 1 << 30
_HASH_BLOCK_BYTES = 1 << 20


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


@contextlib.contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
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
        partial.replace(path)
        if durable:
            sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder that becomes ``path`` if all goes well. ``path`` must be absent or empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_sibling(path)
    partial.mkdir()
    try:
        yield partial
        if path.exists():
            path.rmdir()
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Deletes the temporary files that killed writers left in a folder. The caller must hold the folder's lock."""
    for partial in folder.glob(f".*{PARTIAL}"):
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)


def atomic_copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_file(target) as copy:
        shutil.copyfileobj(original, copy, 1 << 22)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-links ``source`` to ``target``, or copies it. Replacing ``source`` later leaves ``target`` as it is."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        atomic_copy(source, target)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with atomic_file(path, durable) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n", durable)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in one of litrig's own JSON files, or {} when the file is absent or truncated."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def natural_key(name: object) -> list[str | int]:
    """Returns a sort key that compares digits as numbers, so that shard_2 comes before shard_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def digest(content: bytes) -> str:
    """Returns a short hash. Stored names and fingerprints are made from it, so it must never change."""
    return hashlib.sha256(content).hexdigest()[:16]


def content_digest(paths: Sequence[Path]) -> str:
    """Hashes the files' sizes and content, but not their names. Past 1 GiB in all, it reads evenly spaced blocks."""
    sizes = [path.stat().st_size for path in paths]
    stride = _HASH_BLOCK_BYTES * max(1, math.ceil(sum(sizes) / _MAX_HASHED_BYTES))
    hasher = hashlib.sha256(repr(sizes).encode())
    for path, size in zip(paths, sizes, strict=True):
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                hasher.update(file.read(_HASH_BLOCK_BYTES))
    return hasher.hexdigest()[:16]
