"""Stands in for the heartbeat while a fit prepares raw files, which it does before it has a Trainer."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..files import read_json, write_json
from .folder import RunFolder
from .health import ENDED, is_alive, this_process

#: Three of these also have to cover the making of the model, after which the real heartbeat begins.
_BEAT_SECONDS = 60.0


class PreparingMarker:
    """Says that this process prepares the run's data. Only a kill leaves the file behind."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._new_folders: list[Path] = []
        self._is_written = False

    @contextlib.contextmanager
    def renewed(self) -> Iterator[None]:
        """Writes the marker, and renews it from a thread until the block ends."""
        self._new_folders = [folder for folder in (self._run.data, *self._run.data.parents) if not folder.exists()]
        self._write()
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(_BEAT_SECONDS):
                self._write()

        thread = threading.Thread(target=renew, name="preparing", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            write_json(self._run.preparing, {"time": time.time(), "process": this_process()}, durable=False)
            self._is_written = True

    def remove(self) -> None:
        """Also removes the folders that were made for it alone, so that a mistyped command leaves none."""
        if self._is_written:
            with contextlib.suppress(OSError):
                self._run.preparing.unlink()
                for folder in self._new_folders:
                    folder.rmdir()


def latest_heartbeat(run: RunFolder) -> dict[str, Any]:
    """Returns the run's heartbeat, or one that says that a later fit is preparing its data. It is {} with neither."""
    beat = read_json(run.heartbeat)
    marker = read_json(run.preparing)
    if not marker:
        return beat
    if "stuck_after" in beat:
        is_training = beat["state"] not in ENDED and is_alive(beat["process"])
        if is_training or beat["time"] >= marker["time"]:
            return beat
    return {
        **dict.fromkeys(("shard", "loss", "steps_per_second", "seconds_left", "error")),
        "step": beat.get("step", 0),
        "total_steps": beat.get("total_steps"),
        **marker,
        "state": "starting",
        "phase": "preparing",
        "reason": "preparing the raw files",
        "last_progress": marker["time"],
        "interval": _BEAT_SECONDS,
        "stuck_after": float("inf"),
    }
