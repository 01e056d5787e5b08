"""Uploads a run in the background: its newest checkpoint from one thread, and its status from another."""

import json
import os
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...core import stop
from ...core.errors import require
from ...core.files import PARTIAL, link_or_copy, write_json
from ...core.hub import BEST, LAST, MANIFEST, HubFolder, is_refusal, reason
from ...core.messages import log, say, warn
from ...core.run.folder import FORMAT, RunFolder
from ...core.run.health import ENDED, is_alive, progress_text
from ...core.run.reading import is_intact, read_checkpoint
from ...core.secrets import redact
from .pull import open_repository, position, require_same_run

_POLL_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 60
# A writer that has missed its status by half an interval is taken for dead.
_LEASE_INTERVALS = 1.5
_writers_here: set[str] = set()


class _NotYet(Exception):
    """An earlier writer may still be alive."""


def holder_is_alive(manifest: dict[str, Any]) -> bool | None:
    """Whether the process that last wrote the remote folder still runs; None when only time can tell."""
    beat = manifest["heartbeat"]
    if beat["state"] in ENDED:
        return False
    alive = is_alive(beat["process"])
    if alive and beat["process"]["pid"] == os.getpid():
        return manifest["writer"] in _writers_here
    if alive is None and time.time() - beat["time"] > _LEASE_INTERVALS * beat["interval"]:
        return False
    return alive


def second_writer(hub: HubFolder) -> str:
    return f"Another process is backing up to {hub}. Stop one of the two, or give this one another --run_dir name."


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size


class Uploader:
    """Watches last.ckpt rather than queueing saves, so the newest always wins and any saver will do."""

    def __init__(self, hub: HubFolder, run: RunFolder, snapshot: Callable[[], dict[str, Any]], options: Any) -> None:
        self.hub, self.run, self.snapshot, self.options = hub, run, snapshot, options
        self.writer, self._started = uuid.uuid4().hex, time.time()
        self.backup: dict[str, Any] = {"address": str(hub), "step": None, "time": None, "error": None}
        self._remote: dict[str, Any] | None = None
        self._handled: dict[str, Any] = {}
        self._commit_lock = threading.Lock()
        self._closing, self._closed = threading.Event(), threading.Event()
        self._committed_at = -float("inf")
        self._failing_since: float | None = None
        self._said_goodbye = self._is_outrun = False
        self._backups = threading.Thread(target=self._back_up_until_closed, name="hub-backup", daemon=True)

    def start(self, remote: dict[str, Any] | None, checked: bool) -> None:
        self._checked = checked
        self._note(remote)
        _writers_here.add(self.writer)
        self._backups.start()
        threading.Thread(target=self._report_until_closed, name="hub-status", daemon=True).start()

    def close(self, hurried: bool) -> None:
        """Wait for the last upload: for the grace time once ``hurried``, signalled or failing, else to its end."""
        grace, started = self.options.grace_seconds, time.monotonic()
        if self._is_behind():
            say(f"Uploading the last checkpoint to {self.hub}" + (f", for up to {grace:g} s." if hurried else "."))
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
        if self._is_behind():
            self._record(error=self.backup["error"] or f"the last upload did not finish within {grace:g} s")
            held = "no checkpoint" if self.backup["step"] is None else f"step {self.backup['step']}"
            warn(
                f"BACKUP FAILED: {self.backup['error']}. {self.hub} has {held}; the newest checkpoint is only in "
                f"{self.run}. Running the same command here uploads it."
            )
        elif self.backup["step"] is not None:
            say(f"{self.hub} has step {self.backup['step']}.")

    def abandon(self) -> None:
        """Make no further commit. An upload in flight is left to its daemon thread."""
        self._closed.set()
        self._closing.set()
        _writers_here.discard(self.writer)

    def _is_behind(self) -> bool:
        return _identity(self.run.last) not in (None, self._handled.get(LAST))

    def _back_up_until_closed(self) -> None:
        next_try, pause = 0.0, 0.5
        while not self._closed.is_set():
            closing = self._closing.is_set()
            if not closing and (time.monotonic() < next_try or not self._is_behind()):
                self._closing.wait(_POLL_SECONDS)
                continue
            outcome = self._attempt(self._back_up if self._is_behind() else self._say_goodbye)
            if closing and outcome == "refused":
                self._attempt(self._say_goodbye, is_backup=False)
            if closing and (outcome == "refused" or (self._said_goodbye and not self._is_behind())):
                return
            if outcome == "outage":
                next_try, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE_SECONDS)
                self._closed.wait(0.5 if closing else 0)
            else:
                next_try, pause = time.monotonic() + self.options.min_commit_seconds, 0.5

    def _report_until_closed(self) -> None:
        interval, next_try = 60 * self.options.status_minutes, 0.0
        # Also during the last upload, which may outlast the lease.
        while not self._closed.wait(_POLL_SECONDS):
            if time.monotonic() >= max(next_try, self._committed_at + interval):
                outcome = self._attempt(self._report, is_backup=False)
                next_try = time.monotonic() + (interval / 6 if outcome == "outage" else interval)

    def _attempt(self, work: Callable[[], None], is_backup: bool = True) -> str:
        try:
            work()
        except _NotYet:
            if is_backup and self._closing.is_set():
                self._record(error="another machine wrote there a moment ago, and may still be running")
            return "outage"
        except Exception as error:
            refused, problem = is_refusal(error), redact(reason(error))
            if refused and (is_backup or problem != self.backup["error"]):
                self._record(error=problem)
                warn(f"BACKUP FAILED: {self.hub} was refused ({problem}). Training goes on, but only here.")
            elif not refused and is_backup:
                if self._failing_since is None:
                    self._failing_since = time.monotonic()
                    warn(f"The Hub cannot be reached ({problem}). Training goes on, and the upload will be retried.")
                self._record(error=f"the Hub cannot be reached ({problem})")
            return "refused" if refused else "outage"
        if is_backup:
            self._failing_since = None
        return "done"

    def _report(self) -> None:
        self._commit({}, None, may_end=False)

    def _say_goodbye(self) -> None:
        self._commit(self._stage_records(), None)

    def _back_up(self) -> None:
        self._claimable()
        # last.ckpt first: a best.ckpt newer than it does no harm, and an older one would never be replaced.
        identities = {name: _identity(self.run.root / name) for name in (LAST, BEST)}
        new = [name for name, identity in identities.items() if identity not in (None, self._handled.get(name))]
        frozen = {name: self.run.checkpoints / f".{self.writer}-{Path(name).name}{PARTIAL}" for name in new}
        try:
            for name, path in frozen.items():
                link_or_copy(self.run.root / name, path)
                if not is_intact(path):
                    raise OSError(f"{name} is damaged, or still being written")
            at = position(read_checkpoint(frozen[LAST]))
            if not (self._remote and self._remote["position"] and at < self._remote["position"]):
                staged = {name: self.hub.stage(name, path) for name, path in frozen.items()}
                self._commit(staged | self._stage_records(), at)
                log(f"Backed up step {at[1]} to {self.hub}.")
            else:
                identities.pop(BEST)
                if not self._is_outrun:
                    self._record(error="the Hub has a later or a changed state of this run, which is left alone")
                    warn(f"BACKUP FAILED: {self.backup['error']}. Starting the run again pulls it from {self.hub}.")
                self._is_outrun = True
            self._handled |= identities
        finally:
            for path in frozen.values():
                path.unlink(missing_ok=True)
        if self.options.delete_superseded:
            try:
                self.hub.delete_superseded_checkpoints()
            except Exception as error:
                warn(f"Cannot delete the superseded checkpoints in {self.hub} ({reason(error)}).")

    def _stage_records(self) -> dict[str, Any]:
        records = [path for path in (self.run.config, self.run.log, self.run.telemetry) if path.is_file()]
        contents = {path.name: path.read_bytes() for path in records}
        # Up to the last whole line: these files are being appended to.
        return {name: self.hub.stage(name, data[: data.rfind(b"\n") + 1]) for name, data in contents.items()}

    def _claimable(self) -> str:
        """The commit to build on, if the remote folder is ours to write."""
        if self._checked:
            revision = self.hub.head().sha
            remote = self.hub.manifest(revision)
        else:
            revision, remote = open_repository(self.hub, self.options.allow_public)
            self._checked = True
        if remote and remote["writer"] != self.writer:
            require_same_run(self.hub, self.run, remote)
            alive = holder_is_alive(remote)
            wrote_since_we_began = remote["heartbeat"]["time"] > self._started and alive is None
            require(not (alive or wrote_since_we_began), second_writer(self.hub))
            if alive is None:
                raise _NotYet
        self._note(remote)
        return revision

    def _commit(self, staged: dict[str, Any], at: list[int] | None, may_end: bool = True) -> None:
        with self._commit_lock:
            parent = self._claimable()
            if self._closed.is_set() or (self._said_goodbye and not may_end):
                return
            remote = self._remote or {"files": {}, "position": None, "backup_time": None}
            if remote["position"] and (at or self._local_position()) < remote["position"]:
                staged, at = {}, None  # the Hub's files are of a later step than ours
            beat = {**self.snapshot(), "interval": 60 * self.options.status_minutes}
            if beat["state"] in ENDED and not may_end:
                beat |= {"state": "running", "phase": "finishing"}
            hashes = remote["files"] | {name: op.upload_info.sha256.hex() for name, op in staged.items()}
            if at and not self.run.best.exists():
                hashes.pop(BEST, None)  # of a stretch that the run has gone back on
            manifest = {
                "format": FORMAT,
                "run_id": self.run.run_id(),
                "writer": self.writer,
                "position": at or remote["position"],
                "backup_time": time.time() if at else remote["backup_time"],
                "backup_error": None if at else self.backup["error"],
                "files": hashes,
                "heartbeat": beat,
            }
            pages = {MANIFEST: json.dumps(manifest, indent=1), "status.md": status_page(manifest)}
            operations = [*staged.values(), *(self.hub.stage(name, text.encode()) for name, text in pages.items())]
            what = f"checkpoint of step {at[1]}" if at else f"status at step {beat['step']}"
            self.hub.commit(operations, f"{self.hub.name}: {what}", parent)
            self._committed_at = time.monotonic()
            self._said_goodbye = beat["state"] in ENDED
            self._note(manifest)
            if at:
                self._record(error=None)

    def _local_position(self) -> list[int]:
        return position(read_checkpoint(self.run.last)) if self.run.last.exists() else [0, 0]

    def _note(self, remote: dict[str, Any] | None) -> None:
        self._remote = remote
        known = remote and remote["position"]
        self._record(**({"step": remote["position"][1], "time": remote["backup_time"]} if remote and known else {}))

    def _record(self, **changes: Any) -> None:
        self.backup = self.backup | changes
        try:
            write_json(self.run.backup, self.backup, durable=False)
        except OSError as error:
            log(f"Cannot write {self.run.backup.name}: {error}")


def status_page(manifest: dict[str, Any]) -> str:
    def at(seconds: float) -> str:
        return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))

    beat, backed_up = manifest["heartbeat"], manifest["position"]
    lines = [beat["state"], *progress_text(beat).split("  "), f"as of {at(beat['time'])}"]
    lines.append(f"backed up: step {backed_up[1]}, {at(manifest['backup_time'])}" if backed_up else "no backup yet")
    errors = {"BACKUP FAILED": manifest["backup_error"], "error": beat["error"]}
    lines += [f"{label}: {' '.join(text.split())}" for label, text in errors.items() if text]
    # Indented, so that Markdown shows whatever an error quotes as text.
    return "# Status\n\n" + "".join(f"    {line}\n" for line in lines)
