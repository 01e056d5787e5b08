"""Holds a run's checkpoints still while they are uploaded."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core.files import PARTIAL, link_or_copy
from ...core.run.checkpoint import run_state
from ...core.run.folder import RunFolder
from ...core.run.reading import is_intact, read_checkpoint
from ...core.stores.store import LAST, Store
from ...core.stores.transfer import sha256_of
from .pull import position

#: A file's inode, time and size, one of which changes when it is saved again; None if there is no file.
Identity = tuple[int, int, int] | None


def identity(path: Path) -> Identity:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


class Snapshot:
    """Links to the checkpoints in ``identities``, and what has been staged of them, which a retry does not repeat."""

    def __init__(self, run: RunFolder, writer: str, identities: Mapping[str, Identity]) -> None:
        self.identities = dict(identities)
        self.staged: dict[str, Any] = {}
        self._paths = {name: run.checkpoints / f".{writer}-{Path(name).name}{PARTIAL}" for name in identities}
        try:
            for name, path in self._paths.items():
                link_or_copy(run.root / name, path)
                if not is_intact(path):
                    raise OSError(f"{name} is damaged, or still being written")
            checkpoint = read_checkpoint(self._paths[LAST])
            self.hashes = {name: sha256_of(path) for name, path in self._paths.items()}
        except BaseException:
            self.release()
            raise
        self.position = position(checkpoint)
        self.epoch = checkpoint.get("epoch")
        self.settings = as_json(run_state(checkpoint).get("settings"))

    def stage(self, store: Store) -> None:
        for name, path in self._paths.items():
            if name not in self.staged:
                self.staged[name] = store.stage(name, path, self.hashes[name])

    def release(self) -> None:
        for path in self._paths.values():
            path.unlink(missing_ok=True)
