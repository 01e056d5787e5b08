"""One fit at a time in a run folder."""

from filelock import BaseFileLock, FileLock, Timeout
from lightning import Callback, LightningModule, Trainer

from ...core.errors import UserError, first_line
from ...core.files import remove_partials
from ...core.messages import end_log, start_log
from ...core.parallel.ranks import on_rank_zero
from ...core.run.folder import RunFolder


class RunLock(Callback):
    """Takes the folder's lock, and with it its log. The system frees the lock if the process is killed."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._lock: BaseFileLock | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            on_rank_zero(trainer, self._acquire)

    def _acquire(self) -> None:
        try:
            self.run.root.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.run.lock, thread_local=False)
            # A moment's patience, for a process that was killed just now and is still being taken down.
            lock.acquire(timeout=1)
        except Timeout as error:
            raise UserError(
                f"Another fit is running in {self.run}. Stop it first (a file named STOP in that folder does), "
                "or give another --run_dir."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot write in {self.run}: {first_line(error)}. Give another --run_dir.") from error
        self._lock = lock
        remove_partials(self.run.root)
        start_log(self.run.log)

    def release(self) -> None:
        if self._lock:
            end_log(self.run.log)
            self._lock.release()
            self._lock = None


class RunUnlock(Callback):
    """Frees a :class:`RunLock`; goes last, so that the others have finished with the folder."""

    def __init__(self, lock: RunLock) -> None:
        self.lock = lock

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.lock.release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.lock.release()
