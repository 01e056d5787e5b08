"""Uploads a run in the background: its newest checkpoint from one thread, and its status from another."""

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ...core import stop
from ...core.errors import require
from ...core.files import write_json
from ...core.messages import log, say, warn
from ...core.run.folder import FORMAT, RunFolder
from ...core.run.health import ENDED
from ...core.run.owner import is_lost
from ...core.run.reading import read_checkpoint
from ...core.stores.errors import is_refusal, reason
from ...core.stores.store import BEST, LAST, NO_GENERATION, Generation, Manifest, Store, generations
from ...core.stores.transfer import sha256_of
from .lease import holder_is_alive, second_writer, writers_here
from .pull import open_store, position, require_same_run
from .snapshot import Identity, Snapshot, identity
from .status_page import status_page

_POLL_SECONDS = 0.2
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60
_LONGEST_PAUSE_AT_THE_END = 2


@dataclass
class Options:
    """The callbacks' arguments that the uploader goes by."""

    allow_public: bool
    grace_seconds: float
    min_interval_seconds: float
    status_minutes: float


class _NotYet(Exception):
    """Nothing may be written now, as when an earlier writer may still be alive."""


class Uploader:
    """Watches last.ckpt rather than queueing saves, so the newest always wins and any saver will do."""

    def __init__(self, store: Store, run: RunFolder, heartbeat: Callable[[], dict[str, Any]], options: Options) -> None:
        self.store = store
        self.run = run
        self.heartbeat = heartbeat
        self.options = options
        self.writer = uuid.uuid4().hex
        #: The content of the run folder's own backup.json.
        self.backup: dict[str, Any] = {"address": str(store), "step": None, "time": None, "error": None}
        self._started = time.time()
        self._remote: Manifest | None = None
        self._handled: dict[str, Identity] = {}
        self._pending: Snapshot | None = None
        #: Held from reading the manifest to acting on it.
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._closed = threading.Event()
        self._committed_at = -float("inf")
        self._failing_since: float | None = None
        self._is_open = False
        self._is_tidy = False
        self._is_outrun = False
        self._said_goodbye = False
        self._backups = threading.Thread(target=self._back_up_until_closed, name="backup", daemon=True)

    def start(self, remote: Manifest | None, is_open: bool) -> None:
        self._is_open = is_open
        self._note(remote)
        writers_here.add(self.writer)
        self._backups.start()
        threading.Thread(target=self._report_until_closed, name="backup-status", daemon=True).start()

    def close(self, hurried: bool) -> None:
        """Waits for the last upload: for the grace time once ``hurried``, signalled or failing, else to its end."""
        grace = self.options.grace_seconds
        started = time.monotonic()
        if self._is_behind():
            say(f"Uploading the last checkpoint to {self.store}" + (f", for up to {grace:g} s." if hurried else "."))
        self._closing.set()
        hurried_at = started if hurried else None
        while self._backups.is_alive():
            self._backups.join(0.05)
            now = time.monotonic()
            if hurried_at is None and (stop.received or not self._is_behind()):
                hurried_at = now
            since = hurried_at or self._failing_since
            if since is not None and now - max(since, started) > grace:
                break
        self.abandon()
        if is_lost(self.run):
            return
        if self._is_behind():
            self.backup |= {"error": self.backup["error"] or f"the last upload did not finish within {grace:g} s"}
            self._write_record()
            held = "no checkpoint" if self.backup["step"] is None else f"step {self.backup['step']}"
            warn(
                f"BACKUP FAILED: {self.backup['error']}. {self.store} has {held}; the newest checkpoint is only in "
                f"{self.run}. Running the same command here uploads it."
            )
        elif self.backup["step"] is not None:
            say(f"{self.store} has step {self.backup['step']}.")

    def abandon(self) -> None:
        """Makes no further commit.

        An upload in flight is left to its daemon thread, which from now on says and records nothing: the log and the
        run folder may be the next fit's by the time it ends.
        """
        self._closed.set()
        self._closing.set()
        writers_here.discard(self.writer)

    def _is_behind(self) -> bool:
        return identity(self.run.last) not in (None, self._handled.get(LAST))

    # The two threads.

    def _back_up_until_closed(self) -> None:
        next_try = 0.0
        pause = _FIRST_PAUSE_SECONDS
        while not self._closed.is_set():
            closing = self._closing.is_set()
            if not closing and (time.monotonic() < next_try or not self._is_behind()):
                self._closing.wait(_POLL_SECONDS)
                continue
            outcome = self._attempt(self._back_up if self._is_behind() else self._say_goodbye)
            if closing and outcome == "refused":
                self._attempt(lambda: self._commit(None, with_records=False), is_backup=False)
            if closing and (outcome == "refused" or (self._said_goodbye and not self._is_behind())):
                break
            if outcome == "outage":
                next_try = time.monotonic() + pause
                self._closed.wait(min(pause, _LONGEST_PAUSE_AT_THE_END) if closing else 0)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                next_try = time.monotonic() + self.options.min_interval_seconds
                pause = _FIRST_PAUSE_SECONDS
        self._drop_pending()

    def _report_until_closed(self) -> None:
        interval = 60 * self.options.status_minutes
        next_try = 0.0
        # Also during the last upload, which may outlast the lease.
        while not self._closed.wait(max(_POLL_SECONDS, self._committed_at + interval - time.monotonic())):
            if time.monotonic() >= max(next_try, self._committed_at + interval):
                outcome = self._attempt(self._report, is_backup=False)
                next_try = time.monotonic() + (interval / 6 if outcome == "outage" else interval)

    def _attempt(self, work: Callable[[], None], is_backup: bool = True) -> Literal["done", "outage", "refused"]:
        try:
            work()
        except _NotYet:
            if is_backup and self._closing.is_set() and not self._closed.is_set():
                self._record(error="another machine wrote there a moment ago, and may still be running")
            return "outage"
        except Exception as error:
            if self._closed.is_set():
                return "outage"
            refused = is_refusal(error)
            problem = reason(error)
            if refused and (is_backup or problem != self.backup["error"]):
                self._record(error=problem)
                warn(f"BACKUP FAILED: {self.store} was refused ({problem}). Training goes on, but only here.")
            elif not refused and is_backup:
                if self._failing_since is None:
                    self._failing_since = time.monotonic()
                    warn(f"{self.store} cannot be reached ({problem}). Training goes on; the upload will be retried.")
                self._record(error=f"{self.store.title} cannot be reached ({problem})")
            if refused and is_backup:
                self._drop_pending()
            return "refused" if refused else "outage"
        if is_backup:
            self._failing_since = None
        return "done"

    # What they do.

    def _report(self) -> None:
        self._commit(None, with_records=False, may_end=False)

    def _prepare_upload(self) -> None:
        with self._lock:
            self._claim()
        if self._remote is None and not self.store.is_atomic:
            self._report()  # or a kill would leave files without a manifest, which look like someone else's
        if self._closed.is_set():
            raise _NotYet

    def _say_goodbye(self) -> None:
        self._prepare_upload()
        self._commit(None, with_records=True)
        self._free_space()

    def _back_up(self) -> None:
        self._prepare_upload()
        snapshot = self._snapshot()
        if self._is_older(snapshot.position):
            if not self._is_outrun:
                self._record(
                    error=f"{self.store.title} has a later or a changed state of this run, which is left alone"
                )
                warn(f"BACKUP FAILED: {self.backup['error']}. Starting the run again pulls it from {self.store}.")
            self._is_outrun = True
            self._handled[LAST] = snapshot.identities[LAST]
            self._drop_pending()
            return
        # Also before an upload, since a store that is full would refuse it, and then stay full.
        if not self._is_tidy and not snapshot.staged:
            self._free_space()
        self._is_tidy = False
        snapshot.stage(self.store)
        self._commit(snapshot, with_records=True)
        log(f"Backed up step {snapshot.position[1]} to {self.store}.")
        self._handled |= snapshot.identities
        self._drop_pending()
        self._free_space()

    def _snapshot(self) -> Snapshot:
        """Returns that of the last try if nothing has been saved since, so that its uploads are not repeated."""
        if not self._remote or BEST not in self._remote["files"]:
            self._handled.pop(BEST, None)
        # last.ckpt first: a best.ckpt newer than it does no harm, and an older one would never be replaced.
        identities = {LAST: identity(self.run.last)}
        if (best := identity(self.run.best)) not in (None, self._handled.get(BEST)):
            identities[BEST] = best
        if self._pending is None or self._pending.identities != identities:
            self._drop_pending()
            self._pending = Snapshot(self.run, self.writer, identities)
        return self._pending

    def _drop_pending(self) -> None:
        if self._pending:
            self._pending.release()
        self._pending = None

    def _is_older(self, at: list[int]) -> bool:
        return bool(self._remote and self._remote["position"] and at < self._remote["position"])

    def _free_space(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            try:
                self._claim()  # another machine may have taken over, and its files must stay
                self.store.free_space(self._remote)
                self._is_tidy = True
            except Exception as error:  # an outage is told by the upload, and the next one tries again
                if not self._closed.is_set():
                    tell = warn if is_refusal(error) else log
                    tell(f"Cannot delete the old files in {self.store} ({reason(error)}).")

    def _claim(self) -> None:
        """Reads the manifest, and raises unless the backup is this process's to write."""
        if is_lost(self.run):
            self.abandon()  # what is in that folder now may be another fit's
            raise _NotYet
        remote = self.store.manifest() if self._is_open else open_store(self.store, self.options.allow_public)
        self._is_open = True
        if remote and remote["writer"] != self.writer:
            require_same_run(self.store, self.run, remote)
            alive = holder_is_alive(remote)
            wrote_since_we_began = remote["heartbeat"]["time"] > self._started and alive is None
            require(not (alive or wrote_since_we_began), second_writer(self.store))
            if alive is None:
                raise _NotYet
        known = self._remote
        if known and not remote:
            # The backup was deleted, or a mount hides it for a moment. Either way its checkpoints go up again.
            self._handled = {}
            remote = None if self.store.is_atomic else known
        if remote and known and known["writer"] == self.writer == remote["writer"] and not self.store.is_atomic:
            # A cache in front of the store may still serve an earlier manifest of ours, whose files are gone.
            remote = max(remote, known, key=lambda manifest: manifest["heartbeat"]["time"])
        self._note(remote)

    def _commit(self, snapshot: Snapshot | None, with_records: bool, may_end: bool = True) -> None:
        records = self._records() if with_records else {}
        hashes = {name: sha256_of(content) for name, content in records.items()}
        staged = [self.store.stage(name, content, hashes[name]) for name, content in records.items()]
        with self._lock:
            self._claim()
            if self._closed.is_set() or (self._said_goodbye and not may_end):
                return
            if staged or snapshot:
                at = snapshot.position if snapshot else self._local_position()
                if self._is_older(at):
                    snapshot, staged, hashes = None, [], {}
            beat = {**self.heartbeat(), "interval": 60 * self.options.status_minutes}
            if beat["state"] in ENDED and not may_end:
                beat |= {"state": "running", "phase": "finishing"}
            manifest = {
                "format": FORMAT,
                "run_id": self.run.run_id(),
                "writer": self.writer,
                **self._generations(snapshot, hashes),
                "backup_error": None if snapshot else self.backup["error"],
                "heartbeat": beat,
            }
            summary = f"checkpoint of step {snapshot.position[1]}" if snapshot else f"status at step {beat['step']}"
            staged += snapshot.staged.values() if snapshot else []
            self.store.commit(staged, manifest, status_page(manifest), summary)
            self._committed_at = time.monotonic()
            self._said_goodbye = beat["state"] in ENDED
            self._note(manifest)
            if snapshot:
                self._record(error=None)

    def _records(self) -> dict[str, bytes]:
        """Returns the config, the log and the telemetry, up to the last whole line: they are being appended to."""
        paths = [path for path in (self.run.config, self.run.log, self.run.telemetry) if path.is_file()]
        contents = {path.name: path.read_bytes() for path in paths}
        return {name: data[: data.rfind(b"\n") + 1] for name, data in contents.items() if b"\n" in data}

    def _generations(self, snapshot: Snapshot | None, record_hashes: dict[str, str]) -> Manifest:
        """Returns the next manifest's own generation, with the one before as ``previous``."""
        remote = self._remote or NO_GENERATION
        current: Generation = {key: remote.get(key) for key in NO_GENERATION}
        previous = remote.get("previous")
        files = current["files"] | record_hashes
        if snapshot is None:
            return current | {"files": files, "previous": previous}
        files |= snapshot.hashes
        if not self.run.best.exists():
            files.pop(BEST, None)  # of a stretch that the run has gone back on
        if current["files"].get(LAST) not in (None, files[LAST]) and not self.store.is_atomic:
            previous = current
        if previous and previous["files"].get(BEST) != files.get(BEST):
            # A run that falls back comes to the new best again, so the one before it need not be kept.
            previous = previous | {"files": {name: sha for name, sha in previous["files"].items() if name != BEST}}
        return {
            "position": snapshot.position,
            "epoch": snapshot.epoch,
            "settings": snapshot.settings,
            "backup_time": time.time(),
            "files": files,
            "previous": previous,
        }

    def _local_position(self) -> list[int]:
        return position(read_checkpoint(self.run.last)) if self.run.last.exists() else [0, 0]

    def _note(self, remote: Manifest | None) -> None:
        if remote and remote.get("previous") and self._is_given_up(remote):
            remote = remote | generations(remote)[-1] | {"previous": None}
        self._remote = remote
        if remote and remote["position"]:
            self._record(step=remote["position"][1], time=remote["backup_time"])
        else:
            self._record()

    def _is_given_up(self, remote: Manifest) -> bool:
        """Returns whether the pull fell back from this generation, which must then not push out the whole one."""
        return remote["writer"] != self.writer and remote["files"].get(LAST) in self.store.damaged

    def _record(self, **changes: Any) -> None:
        self.backup = self.backup | changes
        if not self._closed.is_set() and not is_lost(self.run):
            self._write_record()

    def _write_record(self) -> None:
        try:
            write_json(self.run.backup, self.backup, durable=False)
        except OSError as error:
            log(f"Cannot write {self.run.backup.name}: {error}")
