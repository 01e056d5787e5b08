"""One start of all the ranks: passes a stop on to them, ends those that will not end, and names a failure."""

import contextlib
import signal
import time
from dataclasses import dataclass
from typing import Any

import psutil

from ...core import stop
from ...core.files import read_json
from ...core.messages import duration
from ...core.run.folder import RunFolder
from .rank import Rank

#: After a failure, rank 0 has this long to save and to write its last heartbeat.
_SAVE_SECONDS = 60
#: The other ranks have nothing to save, and this long to print their own error.
_PRINT_SECONDS = 2
#: A request to stop waits this long for a process that no longer beats.
_SILENT_STOP_SECONDS = 30
_LOOK_SECONDS = 1
#: A machine that wakes up, or a job that `fg` resumes, needs a moment to beat again.
_LOOKS_UNTIL_FROZEN = 3
_MISSED_BEATS = 3
_HINTS = {signal.SIGKILL: ", which is how the system ends a process when memory runs out"}


@dataclass(frozen=True)
class Outcome:
    #: The exit status that the command would have without the agent, but 1 for any crash.
    status: int
    step: int | None = None
    #: Why it failed, if the status is 1.
    cause: str = ""


class Attempt:
    def __init__(self, run: RunFolder, ranks: list[Rank]) -> None:
        self.run = run
        self.ranks = ranks
        self._has_passed_stop = False
        self._looked_at = time.monotonic()
        self._frozen_looks = 0
        self._failed_at: float | None = None
        self._descendants: set[psutil.Process] = set()

    def heartbeat(self) -> dict[str, Any]:
        """Returns the run's heartbeat if this attempt wrote it, and else {}."""
        with contextlib.suppress(OSError):
            beat = read_json(self.run.heartbeat)
            if beat.get("process", {}).get("pid") == self.ranks[0].pid:
                return beat
        return {}

    def poll(self) -> Outcome | None:
        """Returns how the attempt has ended, or None while it goes on. Ranks may remain: call :meth:`kill`."""
        self._pass_on_stop()
        statuses = [rank.status for rank in self.ranks]
        if None not in statuses:
            return self._outcome()
        if any(status and not _is_stop(status) for status in statuses) or statuses[0]:
            self._failed_at = self._failed_at or time.monotonic()
        if time.monotonic() - self._looked_at >= _LOOK_SECONDS and (frozen := self._look()):
            return Outcome(128 + stop.received) if stop.received else Outcome(1, self.ranks[0].step, frozen)
        if self._failed_at and time.monotonic() - self._failed_at > self._patience():
            return self._outcome()
        return None

    def kill(self) -> None:
        """Leaves no process of this attempt, not even a loader worker that is frozen."""
        self._note_descendants()
        for rank in self.ranks:
            rank.send(signal.SIGKILL)
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        # Until they are gone they hold the folder's lock and the GPU's memory.
        deadline = time.monotonic() + _SAVE_SECONDS
        while any(rank.status is None for rank in self.ranks) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _pass_on_stop(self) -> None:
        if stop.received and not self._has_passed_stop:
            self._has_passed_stop = True
            for rank in self.ranks:
                # The ranks have had a Ctrl-C from the terminal already, and a second one would end them unsaved.
                rank.send(signal.SIGTERM if stop.received == signal.SIGINT else stop.received)

    def _patience(self) -> float:
        """Returns how long the ranks that are left may outlive one that has failed."""
        first = self.ranks[0]
        if first.status is not None:
            return _PRINT_SECONDS
        # Before training, rank 0 may be waiting for the lost rank to join. A mistake, however, it will soon report.
        is_mistake = any(rank.status == 2 for rank in self.ranks)
        return _SAVE_SECONDS if first.step is not None or is_mistake else _PRINT_SECONDS

    def _look(self) -> str | None:
        """Returns a cause if rank 0 is frozen. A rank that hangs and still beats is ended by its own watchdog."""
        self._looked_at = time.monotonic()
        self._note_descendants()
        beat = self.heartbeat()
        if beat.get("state") == "failed":
            self._failed_at = self._failed_at or time.monotonic()
        if beat.get("state") not in ("starting", "running"):
            return None
        silence = time.time() - beat["time"]
        is_overdue = time.time() - beat["last_progress"] > beat["stuck_after"]
        keeps_a_stop_waiting = stop.received and silence > _SILENT_STOP_SECONDS
        is_frozen = silence > _MISSED_BEATS * beat["interval"] and (is_overdue or keeps_a_stop_waiting)
        self._frozen_looks = self._frozen_looks + 1 if is_frozen else 0
        if self._frozen_looks < _LOOKS_UNTIL_FROZEN:
            return None
        return f"{self._name(0)} was frozen, with no heartbeat for {duration(silence)}"

    def _note_descendants(self) -> None:
        """Once a rank has ended, nothing tells which processes were its own."""
        self._descendants = {process for process in self._descendants if process.is_running()}
        for rank in self.ranks:
            with contextlib.suppress(psutil.Error):
                if rank.status is None:
                    self._descendants.update(psutil.Process(rank.pid).children(recursive=True))

    def _outcome(self) -> Outcome:
        statuses = [rank.status for rank in self.ranks]
        if all(status == 0 for status in statuses):
            return Outcome(0)
        if 2 in statuses:
            return Outcome(2)
        stops = [status for status in statuses if status and _is_stop(status)]
        # One is enough: if it hung and was ended, the others fail on a closed connection. A failed save fails them all.
        if stops:
            return Outcome(128 + (stop.received or abs(stops[0]) % 128))
        return Outcome(1, self.ranks[0].step, self._cause())

    def _cause(self) -> str:
        """Names the first failure. The other ranks then fail too, with a closed connection."""
        for number, rank in enumerate(self.ranks):
            if rank.status is not None and rank.status < 0 and not rank.error:
                signum = -rank.status
                name = signal.Signals(signum).name if signum in list(signal.Signals) else f"signal {signum}"
                return f"{self._name(number)} was killed by {name}{_HINTS.get(signum, '')}"  # type: ignore[call-overload]
            if rank.status is not None and rank.status > 2 and not rank.error and not _is_stop(rank.status):
                return f"{self._name(number)} exited with status {rank.status}"
        if error := self.heartbeat().get("error"):
            return error
        number, rank = min(enumerate(self.ranks), key=lambda pair: pair[1].error_time)
        if rank.error:
            return f"Rank {number}: {rank.error}" if len(self.ranks) > 1 else rank.error
        return "A process exited with status 1"

    def _name(self, number: int) -> str:
        return f"Rank {number}" if len(self.ranks) > 1 else "The process"


def _is_stop(status: int) -> bool:
    """Returns whether a rank ended on request: after its save, or by the signal itself before it had a handler."""
    return status - 128 in stop.STOP_SIGNALS or -status in stop.STOP_SIGNALS
