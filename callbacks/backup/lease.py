"""Tells whether another process is still writing to a backup."""

import os
import time

from ...core.run.health import ENDED, is_alive
from ...core.stores.store import Manifest, Store

#: A writer that has missed its status by half an interval is taken for dead.
_LEASE_INTERVALS = 1.5
#: The ids of this process's uploaders.
writers_here: set[str] = set()


def holder_is_alive(manifest: Manifest) -> bool | None:
    """Returns whether the process that last wrote the backup still runs; None when only time can tell."""
    beat = manifest["heartbeat"]
    if beat["state"] in ENDED:
        return False
    alive = is_alive(beat["process"])
    if alive and beat["process"]["pid"] == os.getpid():
        return manifest["writer"] in writers_here
    if alive is None and time.time() - beat["time"] > _LEASE_INTERVALS * beat["interval"]:
        return False
    return alive


def second_writer(store: Store) -> str:
    return f"Another process is backing up to {store}. Stop one of the two, or give this one another --run_dir name."
