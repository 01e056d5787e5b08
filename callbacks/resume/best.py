"""Follows the metric that picks best.ckpt."""

import math
from typing import Any

from lightning import Trainer

from ...core import lightning_internals as internals
from ...core.messages import say, warn
from ...core.run.checkpoint import BestScore, Checkpoint, run_state
from ..early_stop import EarlyStop
from ..watch.fresh_metrics import FreshMetrics
from ..watch.monitors import require_logged

_USUAL_LOSSES = ("val/loss", "val_loss")
_FIRST_LOADER = "/dataloader_idx_0"


def validation_sample(trainer: Trainer) -> dict[str, Any]:
    """Returns the settings that say how much of the validation split a fit scores."""
    return _sample_sizes(getattr(internals.datamodule_of(trainer), "hparams", {})) | {
        "trainer.limit_val_batches": trainer.limit_val_batches
    }


def _sample_sizes(hyperparameters: Any) -> dict[str, Any]:
    return {f"data.{name}": value for name, value in hyperparameters.items() if str(name).startswith("fit_val_")}


class Best:
    """Knows the best score so far, and whether the weights that got it have been saved.

    Args:
        monitor: The metric. By default the validation loss, or else what the user's own callbacks monitor.
        mode: min or max.
    """

    def __init__(self, monitor: str | None, mode: str) -> None:
        self._monitor = monitor
        self._mode = mode
        self.score: BestScore | None = None
        self.is_unsaved = False
        self.sample: dict[str, Any] = {}
        self._changed: list[str] = []
        self._fresh: FreshMetrics | None = None
        self._has_explained = False

    def load(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        saved = run_state(checkpoint)
        before = saved.get("validation_sample") or _sample_sizes(checkpoint.get("datamodule_hyper_parameters", {}))
        self.sample = validation_sample(trainer)
        self.score = saved.get("best")
        self._changed = [name for name, value in self.sample.items() if before.get(name, value) != value]

    def forget_if_incomparable(self, trainer: Trainer) -> None:
        if not (self._changed and self.score):
            return
        self.score = None
        if stopping := internals.find_callback(trainer, EarlyStop):
            stopping.forget_best()
        if trainer.is_global_zero:
            warn(
                f"--{self._changed[0]} has changed, so the best score so far does not compare with those to come. "
                "The next validation replaces best.ckpt."
            )

    def validation_starts(self, trainer: Trainer) -> None:
        self._fresh = FreshMetrics(trainer)

    def validation_ends(self, trainer: Trainer) -> None:
        require_logged("checkpoint", self._monitor, trainer)
        if trainer.sanity_checking or (metric := self._choose_metric(trainer)) is None:
            return
        name, mode = metric
        value = trainer.strategy.broadcast(float(trainer.callback_metrics[name]))
        best = self.score["value"] if self.score and self.score["metric"] == metric else None
        if math.isfinite(value) and (best is None or (value < best if mode == "min" else value > best)):
            self.score = BestScore(metric=metric, value=value, step=trainer.global_step)
            self.is_unsaved = True

    def _choose_metric(self, trainer: Trainer) -> list[str] | None:
        """Returns the metric's name and its mode."""
        logged = trainer.callback_metrics
        if name := self._monitor or next((name for name in _USUAL_LOSSES if name in logged), None):
            return [name, self._mode]
        callbacks: list[Any] = internals.callbacks_of(trainer)
        watchers = [one for one in callbacks if internals.is_a(one, "ModelCheckpoint", "EarlyStopping")]
        candidates = [[watcher.monitor, watcher.mode] for watcher in watchers]
        candidates += [[name + _FIRST_LOADER, self._mode] for name in _USUAL_LOSSES]
        fresh = self._fresh.since(trainer) if self._fresh else {}
        metric = next((candidate for candidate in candidates if candidate[0] in fresh), None)
        if not self._has_explained and trainer.is_global_zero:
            outcome = f"best.ckpt follows {metric[0]}" if metric else "there will be no best.ckpt"
            say(f"Validation logs no val_loss, so {outcome}. --checkpoint.monitor chooses a metric.")
        self._has_explained = True
        return metric
