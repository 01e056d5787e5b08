"""Turns SIGTERM, SIGINT, SLURM's requeue signal and the stop file into a save and an exit."""

import contextlib
import signal
import threading
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from ..core import stop
from ..core.errors import require
from ..core.lightning_internals import forget_validation
from ..core.messages import say
from ..core.run.checkpoint import LoopPhase
from ..core.steps import closes_step, opens_step
from .checkpointing import Checkpointing
from .resume.ranks import largest_over_ranks, stopped


class Signals(Callback):
    """On a request to stop: finish the step, have :class:`Checkpointing` save, and raise ``Stopped(128 + signal)``.

    A validation in progress is given up, and done again on resume. A file named STOP in the run folder counts as
    SIGTERM. ``Stopped`` is a ``SystemExit``: it ends a script, and in a notebook only the cell.
    """

    def __init__(self) -> None:
        self._since = stop.command_started or time.time()
        self._before: dict[int, Any] = {}
        self._requeue: tuple[int, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        savers = [callback for callback in trainer.callbacks if isinstance(callback, Checkpointing)]  # type: ignore[attr-defined]
        require(savers, "Signals only asks for a save: add litrig.callbacks.Checkpointing to the Trainer too.")
        self._checkpointing, self._stop_file = savers[0], savers[0].run.stop_file
        if stop.command_started:
            stop.listen()
        else:
            stop.clear()
        self._before = {signum: signal.getsignal(signum) for signum in stop.STOP_SIGNALS}
        with contextlib.suppress(FileNotFoundError):
            if trainer.is_global_zero and self._stop_file.stat().st_mtime < self._since:
                self._stop_file.unlink()  # meant for a process that is gone

    def _take_over(self, trainer: Trainer) -> None:
        """Replace Lightning's handlers, which it sets after setup and puts back itself."""
        stop.listen()
        self._modes = [(part, part.training) for part in trainer.lightning_module.modules()]
        for signum in signal.valid_signals():
            # With SIGTERM ours again, any handler of Lightning's is the one that requeues a SLURM job.
            handler = signal.getsignal(signum)
            if type(handler).__module__.startswith("lightning."):
                self._requeue = signum, handler
                stop.listen(signum)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_over(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_over(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if opens_step(trainer, batch_idx):
            self._stop_if_asked(trainer, "step")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.sanity_checking:
            self._stop_if_asked(trainer, "step")
        elif trainer.state.fn == "fit" and closes_step(trainer, trainer.fit_loop.batch_idx):
            # While it validates, Lightning's weight averaging has swapped the trained weights out of the module.
            averaging = any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)  # type: ignore[attr-defined]
            if not averaging and not trainer.should_stop:
                self._stop_if_asked(trainer, "validation")

    def _stop_if_asked(self, trainer: Trainer, place: LoopPhase) -> None:
        by_file = signal.SIGTERM if trainer.is_global_zero and self._stop_file.exists() else 0
        (signum,) = largest_over_ranks(trainer, stop.received or by_file)
        if not signum:
            return
        self._checkpointing.save(trainer, place)
        if trainer.is_global_zero:
            self._stop_file.unlink(missing_ok=True)
            cause = "the stop file" if by_file else signal.Signals(signum).name
            say(f"Stopped by {cause} at step {trainer.global_step}, with no step lost. Run it again to go on.")
        if self._requeue and signum == self._requeue[0]:
            self._requeue[1](signum, None)
        # The module and this process may train again, as in a notebook. Validation has put the module in eval mode.
        for part, was_training in self._modes:
            part.training = was_training
        if place == "validation":
            forget_validation(trainer)
        stop.received = 0
        raise stopped(trainer, 128 + signum)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has put the first handlers back, but a last upload may follow.
        stop.listen()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        stop.clear()
        if stage == "fit" and threading.current_thread() is threading.main_thread():
            for signum, handler in self._before.items():
                if handler is not None:
                    signal.signal(signum, handler)
