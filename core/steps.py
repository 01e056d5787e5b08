"""Counts steps. Lightning counts micro-batches; litrig counts optimizer steps.

Under manual optimization Lightning's ``global_step`` may advance by several in a batch, or never. There a step is
one batch, as it is for Lightning's own loggers.
"""

import math
import os
from typing import TYPE_CHECKING, Any

from .lightning_internals import batches_done, callbacks_of, is_a, log_interval

if TYPE_CHECKING:
    from lightning import Trainer

SEED_VARIABLE = "PL_GLOBAL_SEED"


def run_seed() -> int:
    """Returns the seed given to ``seed_everything``, else 0."""
    return int(os.environ.get(SEED_VARIABLE, 0))


def is_fitting(trainer: "Trainer | None") -> bool:
    return trainer is not None and trainer.state.fn == "fit"


def steps_done(trainer: "Trainer") -> int:
    return trainer.global_step if trainer.lightning_module.automatic_optimization else batches_done(trainer)


def opens_step(trainer: "Trainer", batch_idx: int) -> bool:
    """Returns whether a micro-batch is the first of its optimizer step."""
    return batch_idx % trainer.accumulate_grad_batches == 0


def closes_step(trainer: "Trainer", batch_idx: int) -> bool:
    """Returns whether a micro-batch is the last of its optimizer step."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


def is_final_step(trainer: "Trainer") -> bool:
    """Returns whether the step that has just closed is the last of the fit."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch)


def total_steps(trainer: "Trainer") -> int | None:
    """Returns the step at which this fit ends, or None when that is not known. Needs the training loader."""
    limits = []
    if trainer.max_steps >= 0:
        if not trainer.lightning_module.automatic_optimization:
            return None
        limits.append(trainer.max_steps)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0 and math.isfinite(trainer.num_training_batches):
        limits.append(trainer.max_epochs * math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
    return min(limits, default=None)


def is_out_of_time(trainer: "Trainer") -> bool:
    """Returns whether the run has used up ``max_time``."""
    timers: list[Any] = [callback for callback in callbacks_of(trainer) if is_a(callback, "Timer")]
    return any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers)


def is_logged(trainer: "Trainer", step: int) -> bool:
    """Returns whether this step's values are read back from the device. No other step may wait for it."""
    every = log_interval(trainer)
    return every > 0 and (step % every == 0 or step == total_steps(trainer))
