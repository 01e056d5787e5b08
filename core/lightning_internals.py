"""The one place that knows Lightning's loop state.

Lightning infers where a checkpoint was saved from the differences between its counters, and gets several of our
places wrong. So we record the place, and on resume write the counters that lead Lightning back to it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .run.checkpoint import LoopPhase

if TYPE_CHECKING:
    from lightning import Callback, LightningModule, Trainer


def _tracker(completed: int, **others: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), completed) | others


def rewrite_counters(
    checkpoint: dict[str, Any], place: LoopPhase, epoch: int, old_window: int, new_window: int
) -> None:
    """Point a checkpoint's fit loop at ``place``, in micro-batches of a possibly different accumulation window."""
    loop = checkpoint["loops"]["fit_loop"]
    batches = loop["epoch_loop.batch_progress"]
    total = batches["total"]["completed"] * new_window // old_window
    current = 0 if place == "epoch" else batches["current"]["completed"] * new_window // old_window
    owed = place == "validation"

    epochs = _tracker(epoch, ready=epoch + 1, started=epoch if place == "epoch" else epoch + 1)
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    # With all totals equal Lightning goes straight to the validation check; otherwise to the next batch.
    batches["total"] = _tracker(total) if owed else _tracker(total, started=total + 1)
    batches["current"] = _tracker(current)
    batches["is_last_batch"] = owed and batches["is_last_batch"]
    loop["epoch_loop.val_loop.batch_progress"] = {
        "total": _tracker(0, ready=1, started=1) if owed else _tracker(0),
        "current": _tracker(0),
        "is_last_batch": False,
    }
    if not owed:
        # The loggers' step, to which a restart adds one.
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] -= 1


def force_validation(trainer: "Trainer") -> Callable[[], None]:
    """Make Lightning's next validation check succeed; returns the function that undoes this."""
    before = trainer.val_check_batch, trainer.check_val_every_n_epoch
    trainer.val_check_batch, trainer.check_val_every_n_epoch = 1, None

    def undo() -> None:
        trainer.val_check_batch, trainer.check_val_every_n_epoch = before

    return undo


def keep_loop_open(trainer: "Trainer") -> Callable[[], None]:
    """Let Lightning enter a loop that has reached max_steps but owes a validation; returns the undoing function."""
    before = trainer.max_steps
    trainer.fit_loop.epoch_loop.max_steps += 1

    def undo() -> None:
        trainer.fit_loop.epoch_loop.max_steps = before

    return undo


def forget_validation(trainer: "Trainer") -> None:
    """Or another fit on this same Trainer would take a validation that was given up for done."""
    trainer.fit_loop.epoch_loop.val_loop.reset()


def step_plateau_schedulers(trainer: "Trainer") -> None:
    """At the end of the epoch in which it resumed, Lightning skips the schedulers that watch a metric."""
    module = trainer.lightning_module
    for config in trainer.lr_scheduler_configs if module.automatic_optimization else []:
        due = config.interval == "epoch" and (trainer.current_epoch + 1) % config.frequency == 0
        if due and config.reduce_on_plateau and config.monitor in trainer.callback_metrics:
            module.lr_scheduler_step(config.scheduler, trainer.callback_metrics[config.monitor])


def datamodule_of(trainer: "Trainer | None") -> object:
    """Returns the DataModule of the Trainer's current call, or None. Test it against ``core.protocols``."""
    return None if trainer is None else trainer.datamodule  # type: ignore[attr-defined]


def callbacks_of(trainer: "Trainer") -> list["Callback"]:
    """Returns the Trainer's own list of callbacks, in the order in which it calls them."""
    return trainer.callbacks  # type: ignore[attr-defined]


def trainer_of(module: "LightningModule") -> "Trainer | None":
    """Returns the Trainer that the module is attached to. ``module.trainer`` raises where there is none."""
    return module._trainer


def current_batch(trainer: "Trainer") -> int:
    """Returns the index, in its epoch, of the training batch that began last; -1 before the first."""
    return trainer.fit_loop.batch_idx
