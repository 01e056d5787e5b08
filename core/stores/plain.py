"""A backup in a store that can only put, list and delete single files.

Each file is named by its hash, so an upload overwrites nothing that a manifest names. The files go up first, then the
manifest, and only then is anything deleted: a kill at any moment leaves a whole backup.
"""

import errno
import json
import re
import uuid
from abc import abstractmethod
from collections.abc import Generator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ..files import PARTIAL
from .store import MANIFEST, STATUS_PAGE, Manifest, Store, generations
from .transfer import size_of

#: A manifest with this item is of such a backup, and not of a Hub repository's, where files have their own names.
NAMED_BY_HASH = {"named_by": "hash"}
_HASH_DIGITS = 16
_STORED = re.compile(rf"(checkpoints/|records/\w+-)[0-9a-f]{{{_HASH_DIGITS}}}\.\w+")
_TEMPORARY = re.compile(rf"(checkpoints/|records/)?\.[^/]+{re.escape(PARTIAL)}")


def stored_path(name: str, sha256: str) -> str:
    """Returns where a file lies in the run's folder. A checkpoint that is both last and best lies there once."""
    path = PurePosixPath(name)
    start = "checkpoints/" if path.suffix == ".ckpt" else f"records/{path.stem}-"
    return f"{start}{sha256[:_HASH_DIGITS]}{path.suffix}"


def is_named_by_hash(manifest: Any) -> bool:
    return isinstance(manifest, dict) and NAMED_BY_HASH.items() <= manifest.items()


class PlainStore(Store):
    """A subclass gives the four operations on files. Their paths are relative to the run's folder."""

    @abstractmethod
    def get(self, path: str, offset: int = 0) -> Generator[bytes, None, None]:
        """Yields a file's content from ``offset`` on, or raises FileNotFoundError."""

    @abstractmethod
    def put(self, path: str, content: Path | bytes) -> None:
        """Writes a file whole or not at all."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Returns the size of every file, by its path."""

    @abstractmethod
    def delete(self, path: str) -> None: ...

    def is_full(self, error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)

    def try_writing(self) -> None:
        """Raises if the store may not be written to. One that is only full can still be pulled from."""
        probe = f".probe-{uuid.uuid4().hex[:8]}{PARTIAL}"
        try:
            self.put(probe, b"litrig checks that it may write here.\n")
        except Exception as error:
            if not self.is_full(error):
                raise
        self.delete(probe)

    def manifest(self) -> Manifest | None:
        try:
            manifest = self.parse(b"".join(self.get(MANIFEST)))
        except FileNotFoundError:
            return None
        return manifest if is_named_by_hash(manifest) else None

    def is_empty(self) -> bool:
        return all(map(_TEMPORARY.fullmatch, self.sizes()))

    def read(self, name: str, sha256: str, offset: int) -> Generator[bytes, None, None]:
        return self.get(stored_path(name, sha256), offset)

    def stage(self, name: str, content: Path | bytes, sha256: str) -> None:
        path = stored_path(name, sha256)
        if sha256 in self.damaged or self.sizes().get(path) != size_of(content):
            self.put(path, content)
            self.damaged.discard(sha256)

    def commit(self, staged: Sequence[Any], manifest: Manifest, page: str, summary: str) -> None:
        self.put(MANIFEST, json.dumps(manifest | NAMED_BY_HASH, indent=1).encode())
        index = "".join(f"    {name}: {stored_path(name, sha256)}\n" for name, sha256 in manifest["files"].items())
        self.put(STATUS_PAGE, (page + (f"\n# Files\n\n{index}" if index else "")).encode())

    def free_space(self, manifest: Manifest | None) -> None:
        parts = [manifest, *generations(manifest)] if manifest else []
        needed = {stored_path(name, sha256) for part in parts for name, sha256 in part["files"].items()}
        for path in self.sizes().keys() - needed:
            if _STORED.fullmatch(path) or _TEMPORARY.fullmatch(path):
                self.delete(path)
