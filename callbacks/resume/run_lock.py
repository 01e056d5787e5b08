"""Keeps to one fit at a time in a run folder."""

import contextlib
import time

from filelock import BaseFileLock, FileLock, Timeout
from lightning import Callback, LightningModule, Trainer

from ...core.errors import UserError, first_line, require
from ...core.files import read_json, remove_partials
from ...core.messages import end_log, say, start_log
from ...core.parallel.locks import can_lock
from ...core.parallel.ranks import on_rank_zero
from ...core.run import owner
from ...core.run.folder import RunFolder
from ...core.run.health import ENDED, is_alive, verdict


class RunLock(Callback):
    """Takes the folder's lock, and with it its log. The system frees the lock if the process is killed."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._lock: BaseFileLock | None = None
        self._is_held = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            on_rank_zero(trainer, self._acquire)

    def _acquire(self) -> None:
        self.run.require_writable()
        try:
            self.run.root.mkdir(parents=True, exist_ok=True)
            require(
                self._is_free(),
                f"Another fit is running in {self.run}. Stop it first (a file named STOP in that folder does), "
                "or give another --run_dir.",
            )
            owner.claim(self.run)
        except OSError as error:
            raise UserError(f"Cannot write in {self.run}: {first_line(error)}. Give another --run_dir.") from error
        self._is_held = True
        remove_partials(self.run.root)
        start_log(self.run.log)

    def _is_free(self) -> bool:
        """Takes the lock if the file system has locks. If it has none, asks whether the last owner is alive."""
        if not can_lock(self.run.lock):
            alive = {is_alive(process) for process in owner.owners(self.run)}
            return True not in alive and not (None in alive and self._heart_beats())
        lock = FileLock(self.run.lock, thread_local=False)
        try:
            # A moment's patience, for a process that was killed just now and is still being taken down.
            lock.acquire(timeout=1)
        except Timeout:
            # A killed fit's loader workers may still hold the lock that they inherited.
            return {is_alive(process) for process in owner.owners(self.run)} == {False}
        self._lock = lock
        # A fit that took the folder from such workers has no lock.
        return not any(map(is_alive, owner.owners(self.run)))

    def _heart_beats(self) -> bool:
        """Watches the heartbeat of a fit on another machine, until it beats again or has missed too many."""
        first = read_json(self.run.heartbeat)
        if "stuck_after" not in first or verdict(first) in (*ENDED, "dead"):
            return False
        say(f"A fit on another machine wrote to {self.run} a moment ago. Waiting to see whether it is alive.")
        while (beat := read_json(self.run.heartbeat)).get("time") == first["time"] and verdict(beat) != "dead":
            time.sleep(0.2)
        return beat.get("time", first["time"]) != first["time"] and beat["state"] not in ENDED

    def release(self) -> None:
        if self._is_held:
            end_log(self.run.log)
            with contextlib.suppress(OSError):
                owner.give_up(self.run)
        if self._lock:
            self._lock.release()
        self._lock = None
        self._is_held = False


class RunUnlock(Callback):
    """Frees a :class:`RunLock`; goes last, so that the others have finished with the folder."""

    def __init__(self, lock: RunLock) -> None:
        self.lock = lock

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.lock.release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.lock.release()
