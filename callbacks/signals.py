"""Turns SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2 and the stop file into a save and an exit."""

import contextlib
import math
import signal
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..core import lightning_internals as internals
from ..core import stop
from ..core.errors import UserError
from ..core.lightning_internals import LoopHooks
from ..core.messages import say
from ..core.parallel.ranks import largest_over_ranks, on_any_rank, stopped
from ..core.run.checkpoint import LoopPhase
from ..core.steps import closes_step, opens_step, steps_done
from .checkpointing import Checkpointing
from .faults.requeue import Requeue
from .state.project import with_own_hook

#: The hooks in which a callback may swap other weights into the module for a validation.
_SWAPPING_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_model_eval")


class Signals(Callback, LoopHooks):
    """On a request to stop: finish the step, have :class:`Checkpointing` save, and raise ``Stopped(128 + signal)``.

    A validation in progress is given up, and done again on resume. A file named STOP in the run folder counts as
    SIGTERM. ``Stopped`` is a ``SystemExit``: it ends a script, and in a notebook only the cell.
    """

    def __init__(self) -> None:
        self._command_started = stop.command_started or time.time()
        self._first_handlers: dict[int, Any] = {}
        #: The signal with which SLURM announces the time limit.
        self._requeue_signal: int | None = None
        self._finishes_validation = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        checkpointing = internals.find_callback(trainer, Checkpointing)
        if checkpointing is None:
            raise UserError("Signals only asks for a save: add litrig.callbacks.Checkpointing to the Trainer too.")
        self._checkpointing = checkpointing
        self._stop_file = checkpointing.run.stop_file
        if stop.command_started:
            stop.listen()
        else:
            stop.clear()
        self._first_handlers = {signum: signal.getsignal(signum) for signum in stop.STOP_SIGNALS}
        with contextlib.suppress(FileNotFoundError):
            if trainer.is_global_zero and self._stop_file.stat().st_mtime < self._command_started:
                self._stop_file.unlink()  # meant for a process that is gone

    def on_signal_handlers_set(self, trainer: Trainer) -> None:
        """Replaces Lightning's handlers at once: they broadcast, which hangs a rank that is in another collective."""
        stop.listen()
        signum = internals.requeue_signal(trainer)
        handler = signum and signal.getsignal(signum)
        if signum and (handler is stop.note or internals.is_lightnings(type(handler))):
            self._requeue_signal = signum
            stop.listen(signum)

    def before_batch(self, trainer: Trainer) -> None:
        if opens_step(trainer, internals.current_batch(trainer) + 1) and (signum := self._requested(trainer)):
            self._stop(trainer, "step", signum)

    def before_validation(self, trainer: Trainer) -> None:
        is_in_step = not closes_step(trainer, internals.current_batch(trainer))
        may_swap_weights = bool(with_own_hook(trainer, *_SWAPPING_HOOKS))
        is_unsafe = not trainer.sanity_checking and (is_in_step or may_swap_weights or trainer.should_stop)
        self._finishes_validation = not _ranks_validate_in_step(trainer) or is_unsafe

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.state.fn != "fit" or self._finishes_validation or not (signum := self._requested(trainer)):
            return
        project = None if trainer.sanity_checking else self._checkpointing.state.project
        if on_any_rank(trainer, project is not None and not project.can_undo_validation()):
            self._finishes_validation = True
            return
        phase: LoopPhase = "step" if trainer.sanity_checking else "validation"
        if project:
            project.undo_validation()
        internals.abandon_validation(trainer)
        self._stop(trainer, phase, signum)

    def _requested(self, trainer: Trainer) -> int:
        """Returns the signal that any rank has received, or 0."""
        by_file = signal.SIGTERM if trainer.is_global_zero and self._stop_file.exists() else 0
        return largest_over_ranks(trainer, stop.received or by_file)[0]

    def _stop(self, trainer: Trainer, phase: LoopPhase, signum: int) -> None:
        self._checkpointing.save(trainer, phase)
        if trainer.is_global_zero:
            cause = "the stop file" if self._stop_file.exists() else signal.Signals(signum).name
            self._stop_file.unlink(missing_ok=True)
            say(f"Stopped by {cause} at step {steps_done(trainer)}, with no step lost. Run it again to go on.")
        if signum == self._requeue_signal:
            internals.set_callbacks(trainer, [*internals.callbacks_of(trainer), Requeue()])
        stop.received = 0  # this process may train again, as in a notebook
        raise stopped(trainer, 128 + signum)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has put the first handlers back, but a last upload may follow.
        stop.listen()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        stop.clear()
        if stage == "fit":
            stop.restore(self._first_handlers)


def _ranks_validate_in_step(trainer: Trainer) -> bool:
    """Returns whether all ranks have equally many validation batches, so that they can agree before each one."""
    if trainer.world_size == 1:
        return True
    count = sum(trainer.num_val_batches)
    known = int(count) if math.isfinite(count) else -1
    most, negated_least = largest_over_ranks(trainer, known, -known)
    return most == -negated_least != -1
