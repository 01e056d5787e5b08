"""The callback that records a checked command's training, breaks it where the plan says, and ends it."""

import contextlib
import math
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import psutil
from lightning import Callback, LightningModule, Trainer

from ...callbacks import Checkpointing
from ...core import lightning_internals as internals
from ...core.errors import Stopped
from ...core.lightning_internals import LoopHooks
from ...core.steps import closes_step, opens_step, steps_done
from . import digests
from .detour import Detour
from .plan import CLOSED_OBJECTS, Break, BreakKind, Halt, HaltReason, Moment, Place, Plan, Record, read_records

#: How far to train past an epoch's end or a validation, so that a resume there has steps to be judged by.
_STEPS_PAST = 3


class CheckProbe(Callback, LoopHooks):
    """Has no ``state_dict``, and as one of litrig's own callbacks is neither saved nor restored.

    Args:
        folder: The folder of this start of the command.
        detour: Leads this Trainer's files to the scratch folder.
    """

    def __init__(self, folder: Path, detour: Detour) -> None:
        self._folder = folder
        self._detour = detour
        self._plan = Plan.read(folder)
        self._break: Break | None = None
        self._has_trained = False
        self._has_listed_closed = False
        self._step = 0
        self._steps_left = 0

    def choose_checkpoint(self, trainer: Trainer, requested: str | None) -> str | None:
        """A script may hand ``fit`` the real run's last checkpoint."""
        return self._saver(trainer).default_path if requested and self._detour.is_real(requested) else requested

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detour.move_checkpoints(internals.callbacks_of(trainer))  # configure_callbacks may have brought more
        self._has_trained = False

    def after_train_start(self, trainer: Trainer) -> None:
        self._has_trained = True
        self._step = steps_done(trainer)
        # Counted from the file, because under ddp_spawn each fit has processes of its own.
        earlier = read_records(self._folder, trainer.global_rank)
        steps = self._plan.steps
        self._steps_left = steps - sum(record.moment == "after" and record.closes_step for record in earlier)
        for batches in (trainer.num_training_batches, trainer.val_check_batch if trainer.enable_validation else None):
            if batches and (due := batches / trainer.accumulate_grad_batches) <= 2 * steps:
                self._steps_left = max(self._steps_left, math.ceil(due) + _STEPS_PAST)

    def before_batch(self, trainer: Trainer) -> None:
        place = self._place(trainer)
        if self._plan.end is None:
            is_done = self._steps_left <= 0 and opens_step(trainer, internals.current_batch(trainer) + 1)
        else:
            is_done = place >= self._plan.end
        if is_done:
            self._record(trainer, "end", self._state(trainer))
            self._halt(trainer, "done")
        for kill in self._plan.breaks:
            if self._break is None and kill.kind == "kill" and place == (kill.place[0], kill.saved_at):
                self._break = kill
                self._saver(trainer).save(trainer, "step")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = steps_done(trainer) + 1
        seen = {
            "place": {"epoch": str(trainer.current_epoch), "batch_idx": str(batch_idx), "step": str(self._step)},
            "batch": digests.of_batch(batch),
            "random state": digests.of_random_state(trainer),
        }
        if not self._has_listed_closed:
            self._has_listed_closed = True
            seen[CLOSED_OBJECTS] = digests.closed_objects(trainer)
        self._record(trainer, "before", seen | self._state(trainer))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        seen = {
            "random state": digests.of_random_state(trainer),
            "learning rate": digests.of_learning_rates(trainer),  # the step itself may have set it
            "loss": digests.of_loss(outputs),
            "weights": digests.of_weights(trainer),
        }
        self._record(trainer, "after", seen)
        self._steps_left -= closes_step(trainer, batch_idx)
        if self._break and self._break.kind == "kill" and self._place(trainer) >= self._break.place:
            self._halt(trainer, "broken")
        self._stop_if_planned(trainer, "stop")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_training(trainer) and sum(trainer.num_val_batches) == 1:
            self._stop_if_planned(trainer, "validation")

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        os.utime(self._folder)  # a sign of life
        if self._is_training(trainer):
            self._stop_if_planned(trainer, "validation")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_training(trainer):
            self._record(trainer, "validation", {"metric": digests.of_metrics(trainer)})

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_planned(trainer, "epoch")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if internals.is_tuning(trainer):
            return
        with (self._folder / f"fits-{trainer.global_rank}").open("ab") as tally:
            tally.write(b".")
            is_last_fit = tally.tell() >= self._plan.fits
        if self._has_trained or is_last_fit:
            self._record(trainer, "end", {"weights": digests.of_weights(trainer)})
        if is_last_fit:
            self._halt(trainer, "finished")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Stopped) and self._break:
            self._halt(trainer, "broken")

    def _is_training(self, trainer: Trainer) -> bool:
        return self._has_trained and not trainer.sanity_checking

    def _saver(self, trainer: Trainer) -> Checkpointing:
        saver = internals.find_callback(trainer, Checkpointing)
        assert saver
        return saver

    def _place(self, trainer: Trainer) -> Place:
        return self._detour.number, internals.batches_done(trainer)

    def _state(self, trainer: Trainer) -> dict[str, digests.Digests]:
        return {
            "learning rate": digests.of_learning_rates(trainer),
            "attribute": digests.of_attributes(trainer),
            "weights": digests.of_weights(trainer) | digests.of_averaged_weights(trainer),
            "optimizer state": digests.of_optimizers(trainer),
        }

    def _record(self, trainer: Trainer, moment: Moment, seen: dict[str, digests.Digests]) -> None:
        run, batches = self._place(trainer)
        batch = batches + (moment == "before")
        closes = moment == "after" and closes_step(trainer, internals.current_batch(trainer))
        record = Record(run, batch, moment, self._step, trainer.current_epoch, closes, seen, trainer.global_rank)
        record.append_to(self._folder)

    def _stop_if_planned(self, trainer: Trainer, kind: BreakKind) -> None:
        for planned in self._plan.breaks:
            if self._break is None and (planned.kind, planned.place) == (kind, self._place(trainer)):
                self._break = planned
                if trainer.is_global_zero:
                    signal.raise_signal(signal.SIGTERM)

    def _halt(self, trainer: Trainer, reason: HaltReason) -> NoReturn:
        """Waits for the check's SIGKILL, so that no ``finally`` and no code after ``fit`` runs."""
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        number = self._plan.breaks.index(self._break) if self._break and reason == "broken" else None
        Halt(reason, trainer.world_size, number, self._detour.run_dirs).write(self._folder, trainer.global_rank)
        while psutil.pid_exists(self._plan.checker_pid) and self._folder.exists():
            time.sleep(0.2)
        os._exit(1)
