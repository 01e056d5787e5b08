"""Validation intervals in optimizer steps."""

import math
import sys
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..core.lightning_internals import LoopHooks, force_validation, train_loaders, validates_by_clock
from ..core.protocols import ResumesItself
from ..core.run.checkpoint import Checkpoint, run_state
from ..core.steps import closes_step, is_final_step

_NEVER = sys.maxsize


class StepValidation(Callback, LoopHooks):
    """Counts the Trainer's ``val_check_interval`` in optimizer steps, and also validates after the last step.

    A whole number runs across epochs. A fraction is of an epoch's steps. Lightning counts micro-batches, and so may
    validate in the middle of a step. Without a validation at the end, best.ckpt could never be the final weights.
    Intervals in time, epochs of unknown length and manual optimization are left to Lightning.

    Args:
        always: When false, a run on the user's own loaders keeps Lightning's schedule, if Lightning accepts that.
    """

    def __init__(self, always: bool = True) -> None:
        self.always = always
        self._began_in_steps = False
        self._has_lifted_epoch_limit = False
        self._counts_steps = False
        self._undo: Callable[[], None] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"counts_steps": self._counts_steps}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        # A run keeps the schedule that it began with. One whose checkpoint does not say counted steps.
        saved = checkpoint.get("callbacks", {}).get(self.state_key, {})
        self._began_in_steps = bool(run_state(checkpoint)) and saved.get("counts_steps", True)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if validates_by_clock(trainer):
            return  # the Trainer then has no val_check_interval
        interval = trainer.val_check_interval
        if stage == "fit" and isinstance(interval, int) and interval > 1 and trainer.check_val_every_n_epoch == 1:
            # Or Lightning refuses an interval that is longer than an epoch.
            trainer.check_val_every_n_epoch = None
            self._has_lifted_epoch_limit = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if validates_by_clock(trainer):
            return
        interval: Any = trainer.val_check_interval
        crosses_epochs = self._has_lifted_epoch_limit and interval > trainer.num_training_batches
        has_our_loaders = all(isinstance(loader, ResumesItself) for loader in train_loaders(trainer))
        is_wanted = self.always or self._began_in_steps or has_our_loaders or crosses_epochs
        is_possible = pl_module.automatic_optimization and trainer.val_check_batch not in (None, math.inf)
        self._counts_steps = is_wanted and is_possible
        if self._counts_steps:
            trainer.val_check_batch = _NEVER
        elif self._has_lifted_epoch_limit and not crosses_epochs:
            trainer.check_val_every_n_epoch = 1

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._counts_steps:
            closes = closes_step(trainer, batch_idx)
            trainer.val_check_batch = 1 if closes and self._is_due(trainer, batch_idx) else _NEVER
            if closes and is_final_step(trainer):
                self._undo = force_validation(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_forcing()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_forcing()

    def _stop_forcing(self) -> None:
        if self._undo:
            self._undo()
            self._undo = None

    @staticmethod
    def _is_due(trainer: Trainer, batch_idx: int) -> bool:
        interval: Any = trainer.val_check_interval
        if isinstance(interval, int):
            return trainer.global_step % interval == 0
        window = trainer.accumulate_grad_batches
        every = max(1, int(math.ceil(trainer.num_training_batches / window) * interval))
        return math.ceil((batch_idx + 1) / window) % every == 0
