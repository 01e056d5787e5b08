"""What the backup asks of a store, and the manifest that says what a backup holds."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import require
from ..run.folder import check_format
from . import transfer
from .errors import Damaged

MANIFEST = "backup.json"
STATUS_PAGE = "status.md"
LAST = "checkpoints/last.ckpt"
BEST = "checkpoints/best.ckpt"

#: The content of backup.json, which docs/formats.md describes.
Manifest = dict[str, Any]
#: The part of a manifest that is about one checkpoint and the files that went up with it.
Generation = dict[str, Any]
NO_GENERATION: Generation = {"position": None, "backup_time": None, "files": {}, "settings": None, "epoch": None}


def generations(manifest: Manifest) -> list[Generation]:
    """Returns the generations that have a checkpoint, the newest first."""
    parts = (manifest, manifest.get("previous") or NO_GENERATION)
    return [{key: part.get(key) for key in NO_GENERATION} for part in parts if LAST in part["files"]]


class Store(ABC):
    """One run's folder in a store. Making this object reaches no network.

    Args:
        home: The URL or path under which the runs' folders lie.
        name: The run's name.
        timeout: A connection that is silent for this many seconds is given up.
    """

    #: What messages call the store, and the option that names it.
    title = "the store"
    option = "--backup.url"
    #: What to check when the store refuses a backup, and when it refuses to be read.
    advice: str
    read_advice: str
    #: Whether a commit is all or nothing. Where it is not, the backup keeps the generation before.
    is_atomic = False
    #: How many checkpoints stay in the store; None if all do.
    checkpoints_kept: int | None = 3
    #: The private storage of a free account, in bytes, if the store has such a thing.
    free_quota: float | None = None

    def __init__(self, home: str, name: str, timeout: float) -> None:
        self.home = home
        self.name = name
        self.timeout = timeout
        #: The hashes of files that a pull has found missing or damaged.
        self.damaged: set[str] = set()

    def __str__(self) -> str:
        return f"{self.home.rstrip('/')}/{self.name}"

    @abstractmethod
    def open(self, allow_public: bool) -> None:
        """Makes the repository, bucket or folder if need be, and checks that it may be written to."""

    @abstractmethod
    def manifest(self) -> Manifest | None:
        """Reads the manifest anew. Returns None only when the store itself says that there is none."""

    @abstractmethod
    def is_empty(self) -> bool:
        """Returns whether the run's folder holds no file."""

    @abstractmethod
    def read(self, name: str, sha256: str, offset: int) -> Generator[bytes, None, None]:
        """Yields a file of the manifest last read, from ``offset`` on, or raises FileNotFoundError."""

    @abstractmethod
    def stage(self, name: str, content: Path | bytes, sha256: str) -> Any:
        """Uploads a file, without changing the backup. The result is for :meth:`commit`, and may be tried again."""

    @abstractmethod
    def commit(self, staged: Sequence[Any], manifest: Manifest, page: str, summary: str) -> None:
        """Makes ``manifest`` the backup's, and ``page`` its status page. It follows a call of :meth:`manifest`."""

    @abstractmethod
    def free_space(self, manifest: Manifest | None) -> None:
        """Deletes what the backup no longer needs, and with it any file that is staged and not committed."""

    def download(self, name: str, sha256: str, target: Path) -> None:
        """Completes ``target`` to a file of the manifest last read, or raises Damaged."""
        transfer.download(partial(self.read, name, sha256), sha256, target, f"{self}/{name}")

    def require_private(self, is_private: bool, allow_public: bool) -> None:
        section = self.option.partition(".")[0]
        require(
            is_private or allow_public,
            f"{self.home} is public, so anyone could read this run's weights, config and log. "
            f"Give {section}.allow_public true if you mean that, or name a private or a new one.",
        )

    def parse(self, content: bytes | None) -> Manifest | None:
        """Returns the manifest in a backup.json, or None if that is absent or some other program's."""
        if content is None:
            return None
        try:
            manifest = json.loads(content)
        except ValueError as error:
            raise Damaged(f"{self}/{MANIFEST} arrived damaged") from error
        if not isinstance(manifest, dict) or "run_id" not in manifest:
            return None
        check_format(manifest["format"], self)
        # Paths are made from the hashes, both in the store and on this machine.
        hashes = [sha256 for part in (manifest, *generations(manifest)) for sha256 in part["files"].values()]
        if not all(re.fullmatch("[0-9a-f]{64}", str(sha256)) for sha256 in hashes):
            raise Damaged(f"{self}/{MANIFEST} is damaged")
        return manifest
