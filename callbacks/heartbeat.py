"""Writes RUN/heartbeat.json."""

import threading

from lightning import LightningModule, Trainer

from ..core.errors import require_positive
from ..core.files import write_json
from ..core.run.folder import RunFolder, StrPath
from .watch.fit_tracker import FitTracker
from .watch.optional_file import OptionalFile


class Heartbeat(FitTracker):
    """Writes the run's state from a thread of its own, so that ``litrig status`` can tell slow from stuck from dead.

    Args:
        run_dir: The run folder.
        every_seconds: Time between beats. Three missed beats mean that the process is dead.
        stuck_minutes: With no batch done for this long, and for five times the longest wait so far, a run is stuck.
        grace_seconds: A run that is asked to stop, and finishes no batch for this long nor for five times its longest
            wait so far, is ended.
    """

    def __init__(
        self, run_dir: StrPath, every_seconds: float = 5.0, stuck_minutes: float = 10.0, grace_seconds: float = 60.0
    ) -> None:
        super().__init__(stuck_minutes)
        require_positive("heartbeat.", every_seconds=every_seconds, stuck_minutes=stuck_minutes)
        require_positive("heartbeat.", grace_seconds=grace_seconds)
        self.run = RunFolder(run_dir)
        self.every_seconds = every_seconds
        self.grace_seconds = grace_seconds
        self._running: tuple[threading.Thread, threading.Event] | None = None
        self._file = OptionalFile(self.run, self.run.heartbeat)

    @property
    def grace(self) -> float:
        return max(self.grace_seconds, self.unusual_wait)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        if trainer.is_global_zero:
            self._beat()
            ended = threading.Event()
            thread = threading.Thread(target=self._beat_until, args=(ended,), name="heartbeat", daemon=True)
            self._running = thread, ended
            thread.start()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        self._end()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end()

    def record_end(self, exception: BaseException) -> None:
        super().record_end(exception)
        self._end()

    def _beat_until(self, ended: threading.Event) -> None:
        while not ended.wait(self.every_seconds):
            self._beat()

    def _end(self) -> None:
        if self._running:
            thread, ended = self._running
            self._running = None
            ended.set()
            thread.join()
            self._beat()

    def _beat(self) -> None:
        beat = {**self.snapshot(), "interval": self.every_seconds}
        self._file.write(lambda path: write_json(path, beat, durable=False))
