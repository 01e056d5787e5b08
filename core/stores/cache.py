"""Fetches what the verbs read of a backup or an export, and keeps it in the Hub client's cache."""

import hashlib
from functools import partial
from pathlib import Path

from ..errors import UserError, require
from ..files import PARTIAL, write_json
from ..messages import say, warn
from ..parallel.locks import one_at_a_time
from ..run.folder import RunFolder, StrPath
from .addresses import store_at
from .errors import Damaged, explained
from .store import BEST, LAST, Manifest, Store, generations
from .transfer import Reader, download


def cache_folder(key: bytes) -> Path:
    from huggingface_hub import cached_assets_path

    return cached_assets_path("litrig", subfolder=hashlib.sha256(key).hexdigest())


def keep(read: Reader, sha256: str, folder: Path, name: str, source: object) -> Path:
    """Downloads ``folder / name`` unless it is there. What an earlier call got of it is not fetched again."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    # The ranks of one machine all come here at once.
    with one_at_a_time(folder.with_name(f"{folder.name}.lock")):
        if not path.exists():
            say(f"Downloading {name} from {source}.")
            incoming = path.with_name(f".{path.name}{PARTIAL}")
            download(read, sha256, incoming, f"{source}/{name}")
            incoming.replace(path)
    return path


def read_backup(address: StrPath, timeout: float = 60.0) -> tuple[Store, Manifest]:
    store = store_at(address, timeout)
    with explained(f"read {store}", store.read_advice):
        manifest = store.manifest()
    if manifest is None:
        raise UserError(f"{store.home} has no run named {store.name}. {store.read_advice}")
    return store, manifest


def fetch_checkpoint(address: StrPath, prefer_best: bool = True) -> Path:
    """Returns a backup's best checkpoint, else its last, else the one before."""
    store, manifest = read_backup(address)
    offered = [(LAST, generation["files"][LAST]) for generation in generations(manifest)]
    if prefer_best and BEST in manifest["files"]:
        offered.insert(0, (BEST, manifest["files"][BEST]))
    require(offered, f"{store.home} has no checkpoint of a run named {store.name}.")

    def fetch(name: str, sha256: str) -> Path:
        folder = cache_folder(repr({name: sha256}).encode())
        return keep(partial(store.read, name, sha256), sha256, folder, name, store)

    with explained(f"read {store}", store.read_advice):
        # A store that commits is never late, so there the damage happened on the way.
        for name, sha256 in [] if store.is_atomic else offered[:-1]:
            try:
                return fetch(name, sha256)
            except Damaged as error:
                warn(f"{error}. Falling back to another of the backup's checkpoints.")
        return fetch(*offered[0 if store.is_atomic else -1])


def fetch_records(address: StrPath) -> Path:
    """Returns a folder of the run's name with its telemetry, config and heartbeat.

    It has no run.json, so that its config never counts as the user's own, which may name classes to import.
    """
    store, manifest = read_backup(address)
    run = RunFolder(store.name)
    hashes = {name: sha for name, sha in manifest["files"].items() if name in (run.telemetry.name, run.config.name)}
    require(run.telemetry.name in hashes, f"{store} has no telemetry yet: that goes up with the first checkpoint.")
    folder = cache_folder(repr(hashes).encode()) / store.name
    with explained(f"read {store}", store.read_advice):
        for name, sha256 in hashes.items():
            keep(partial(store.read, name, sha256), sha256, folder, name, store)
    write_json(RunFolder(folder).heartbeat, manifest["heartbeat"], durable=False)
    return folder
