"""Lightning counts micro-batches; litrig counts optimizer steps."""

import math
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning import Trainer


def run_seed() -> int:
    """The seed given to ``seed_everything``, else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def is_fitting(trainer: "Trainer | None") -> bool:
    return trainer is not None and trainer.state.fn == "fit"


def opens_step(trainer: "Trainer", batch_idx: int) -> bool:
    return batch_idx % trainer.accumulate_grad_batches == 0


def closes_step(trainer: "Trainer", batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


def total_steps(trainer: "Trainer") -> int | None:
    """The step at which this fit ends, or None when it has no end. Needs the training loader to be set up."""
    limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
    if trainer.max_epochs is not None and trainer.max_epochs >= 0 and math.isfinite(trainer.num_training_batches):
        limits.append(trainer.max_epochs * math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
    return min(limits, default=None)


def is_logged(trainer: "Trainer", step: int) -> bool:
    """Whether this step's values are read back from the device. No other step may wait for it."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and (step % every == 0 or step == total_steps(trainer))
