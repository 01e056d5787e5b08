"""Says how a run has ended, and gives it, when its command is typed again, the module that it ended with.

The last checkpoint is saved before the user's ``on_train_end`` hooks, so that a failure there loses no step. Some of
those hooks change the weights: they swap in an average, or make pruning permanent. Such hooks are run again.
"""

from collections.abc import Callable
from typing import Any

from lightning import Trainer

from ...core import lightning_internals as internals
from ...core.files import read_json, write_json
from ...core.messages import figure, say
from ...core.run.checkpoint import BestScore, RunState
from ...core.run.folder import RunFolder, shown
from ...core.steps import is_out_of_time, steps_done
from ..state.project import with_own_hook
from ..state.values import fingerprint


def _with_end_hook(trainer: Trainer) -> list[Any]:
    return [part for part in with_own_hook(trainer, "on_train_end") if not internals.is_a(part, "Checkpoint")]


def _weights_fingerprint(trainer: Trainer) -> list[Any]:
    return [(name, fingerprint(value)) for name, value in trainer.lightning_module.state_dict().items()]


def watch_end_hooks(trainer: Trainer, run: RunFolder) -> Callable[[], None]:
    """Returns a function for after the hooks. It records that they ran, if they left the weights alone."""
    if not (_with_end_hook(trainer) and trainer.is_global_zero):
        return lambda: None
    before = _weights_fingerprint(trainer)
    batches = internals.batches_done(trainer)

    def record() -> None:
        is_same = _weights_fingerprint(trainer) == before
        write_json(run.ended, {"batches": batches if is_same else None})

    return record


def owes_end_hooks(trainer: Trainer, run: RunFolder) -> bool:
    is_owed = bool(_with_end_hook(trainer)) and read_json(run.ended).get("batches") != internals.batches_done(trainer)
    return trainer.strategy.broadcast(is_owed)


def call_start_hooks(trainer: Trainer) -> None:
    for part in with_own_hook(trainer, "on_train_start"):
        internals.call_hook(trainer, part, "on_train_start")


def call_end_hooks(trainer: Trainer) -> None:
    for part in _with_end_hook(trainer):
        internals.call_hook(trainer, part, "on_train_end")


def announce(trainer: Trainer, run: RunFolder, score: BestScore | None, stopped_early: bool, out_of_time: bool) -> None:
    how = "Stopped early" if stopped_early else "Out of time" if out_of_time else "Finished"
    best = f"; best {score['metric'][0]} {figure(score['value'])} at step {score['step']}" if score else ""
    say(f"{how} at step {steps_done(trainer)}{best}. Checkpoints are in {shown(run.checkpoints)}.")


def announce_earlier_end(trainer: Trainer, run: RunFolder, saved: RunState) -> None:
    advice = "To extend it, raise --trainer.max_steps or --trainer.max_epochs."
    if is_out_of_time(trainer):
        advice = "It has used up --trainer.max_time, which counts all its starts together. To go on, raise that."
    elif saved.get("stopped_early"):
        advice = "It stopped early. To go on, raise both --early_stopping.patience and --trainer.max_steps."
    say(f"The run in {run} is already finished, at step {steps_done(trainer)}. {advice}")
