"""Validation intervals in optimizer steps."""

import math
import sys
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..core.lightning_internals import force_validation
from ..core.steps import closes_step, total_steps

_NEVER = sys.maxsize


class StepValidation(Callback):
    """Counts the Trainer's ``val_check_interval`` in optimizer steps, and also validates after the last step.

    A whole number runs across epochs. A fraction is of an epoch's steps. Lightning counts micro-batches, and so may
    validate in the middle of a step. Without a validation at the end, best.ckpt could never be the final weights.
    """

    def __init__(self) -> None:
        self._in_charge = False
        self._undo: Callable[[], None] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch == 1:
            trainer.check_val_every_n_epoch = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Intervals in time, and epochs of unknown length, are left to Lightning.
        self._in_charge = trainer.val_check_batch not in (None, math.inf)
        if self._in_charge:
            trainer.val_check_batch = _NEVER

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._in_charge:
            closes = closes_step(trainer, batch_idx)
            trainer.val_check_batch = 1 if closes and self._is_due(trainer, batch_idx) else _NEVER
            if closes and trainer.global_step == total_steps(trainer):
                self._undo = force_validation(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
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
