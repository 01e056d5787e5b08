"""Files that are whole or absent, on any file system."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL = ".partial"
_DIGEST_BUDGET = 1 << 30
_DIGEST_BLOCK = 1 << 20


def partial_sibling(path: Path) -> Path:
    """A hidden name beside ``path``: a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, where the file system can (Windows and some mounts cannot)."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Write a sibling of ``path`` and swap it in; on any failure ``path`` stays as it was."""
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
    """Fill a sibling folder that becomes ``path``, which must be absent or empty, only if all goes well."""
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
    """Delete what killed writers left in a folder. The caller must hold that folder's lock."""
    for partial in folder.glob(f".*{PARTIAL}"):
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)


def atomic_copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_file(target) as copy:
        shutil.copyfileobj(original, copy, 1 << 22)


def link_or_copy(source: Path, target: Path) -> None:
    """Give ``target`` the present content of ``source``, which a later swap of ``source`` will not change."""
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
    """The object in one of our own JSON files, or {} when the file is absent or was cut short."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def natural_key(name: object) -> list[str | int]:
    """Sorts shard 10 after shard 2."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def content_digest(paths: Sequence[Path]) -> str:
    """Identify files by content, not by name or place. Past 1 GiB in all, evenly spaced blocks stand for them."""
    sizes = [path.stat().st_size for path in paths]
    stride = _DIGEST_BLOCK * max(1, -(-sum(sizes) // _DIGEST_BUDGET))
    running = hashlib.sha256(repr(sizes).encode())
    for path, size in zip(paths, sizes, strict=True):
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                running.update(file.read(_DIGEST_BLOCK))
    return running.hexdigest()[:16]
