"""Everything that watches the training loss and the gradient for one fit."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Trainer

from ...core import lightning_internals as internals
from ...core.parallel.ranks import on_rank_zero
from ...core.run.checkpoint import RunState
from ...core.run.folder import RunFolder
from ...core.steps import closes_step, steps_done
from ..telemetry import Telemetry
from .divergence import DivergenceCheck
from .nan_updates import NanUpdates
from .spikes import Spikes, keep_and_warn


class LossWatch:
    """Ends a run that has diverged, skips bad updates if it may, and reports jumps.

    Args:
        run: The run folder.
        skip_nan_updates: How many updates the whole run may skip.
        wait_for_save: Returns when the checkpoint that is being written is on the disk.
    """

    def __init__(self, run: RunFolder, skip_nan_updates: int, wait_for_save: Callable[[], None]) -> None:
        self._run = run
        self._wait_for_save = wait_for_save
        self.divergence = DivergenceCheck(run)
        self.updates = NanUpdates(skip_nan_updates)
        self._spikes = Spikes()
        #: The step of the run's last checkpoint.
        self.saved_step = 0

    def restore(self, saved: RunState) -> None:
        self.updates.skipped = list(saved.get("skipped_updates", []))
        self._spikes = Spikes(saved.get("losses"))

    def state(self) -> RunState:
        return RunState(skipped_updates=self.updates.skipped, losses=self._spikes.history)

    def before_update(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> None:
        if not self.updates.skip_if_bad(trainer, optimizer):
            self.divergence.add_gradient(trainer, optimizer)

    def batch_ends(self, trainer: Trainer, outputs: Any, batch_idx: int) -> None:
        self.updates.allow_clipping(trainer)
        self.divergence.add_loss(trainer, outputs, batch_idx)
        if closes_step(trainer, batch_idx) and self.updates.skipped[-1:] == [steps_done(trainer)]:
            _mark(trainer, "skipped_at", steps_done(trainer))

    def read(self, trainer: Trainer) -> None:
        """Judges the steps since the last call. It is called before every save, so no checkpoint is later than they."""
        for step, usual, loss in self._spikes.find(self.divergence.read(trainer)):
            _mark(trainer, "spike_at", step)
            on_rank_zero(trainer, lambda: self._report(step, usual, loss))  # noqa: B023

    def _report(self, step: int, usual: float, loss: float) -> None:
        self._wait_for_save()
        keep_and_warn(self._run, step, usual, loss, is_last_suspect=self.saved_step == step - 1)


def _mark(trainer: Trainer, name: str, step: int) -> None:
    if telemetry := internals.find_callback(trainer, Telemetry):
        telemetry.mark(trainer, name, step)
