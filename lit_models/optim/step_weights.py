"""Weighs a micro-batch's mean losses, so that a step has one gradient however its batch is divided.

Lightning averages the gradients of a step's micro-batches and ranks with equal weights. That is the gradient of the
step's mean loss only if each of them scored equally many targets, which padding and masking undo. A mean over n
targets therefore gets the weight n / (the step's average n).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from ...core.lightning_internals import current_batch, datamodule_of
from ...core.messages import warn
from ...core.protocols import ReadsWholeSteps
from ...core.steps import is_logged

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class StepWeights:
    """Gives the weights for one fit.

    Args:
        trainer: The Trainer of the fit.
        count_targets: Returns, for each of the loss's means, how many targets a batch has.
    """

    def __init__(self, trainer: Trainer, count_targets: Callable[[Any], Mapping[str, Tensor]]) -> None:
        self._trainer = trainer
        self._count_targets = count_targets
        owners: list[Any] = [trainer.lightning_module, datamodule_of(trainer)]
        #: Whether a hook may change a batch after the loader, whose counts would then be of something else.
        self._may_alter_batches = any(is_overridden(hook, owner) for owner in owners for hook in _TRANSFER_HOOKS)
        self._names: list[str] = []
        #: The weights (micro-batches, means) of the step that is under way, with its epoch and first batch.
        self._weights = torch.ones(0)
        self._step: tuple[int, int] | None = None
        self._first_counts = torch.ones(0)
        self._has_warned = False

    def of(self, batch: Any) -> dict[str, Tensor]:
        """Returns the weight of each mean of the batch that is being trained on. All ranks must call it together."""
        trainer = self._trainer
        window = trainer.accumulate_grad_batches
        if window == 1 and trainer.world_size == 1:
            return {}
        place = current_batch(trainer) % window
        step = trainer.current_epoch, current_batch(trainer) - place
        loader = trainer.train_dataloader
        if window == 1 or self._may_alter_batches or not isinstance(loader, ReadsWholeSteps):
            counts = self._counts([batch])
            self._warn_if_uneven(counts, step)
            return dict(zip(self._names, self._normalized(counts, 1)[0], strict=True))
        if step != self._step:
            # limit_train_batches may cut an epoch's last step short. Lightning still divides it by the whole window.
            used = int(min(window, trainer.num_training_batches - step[1]))
            self._weights = self._normalized(self._counts(loader.step_batches[:used]), window)
            self._step = step
        return dict(zip(self._names, self._weights[place], strict=True))

    def _counts(self, batches: Sequence[Any]) -> Tensor:
        """Returns the counts (micro-batches, means) on the device, without waiting for it."""
        counts = [self._count_targets(batch) for batch in batches]
        self._names = list(counts[0])
        table = torch.stack([torch.stack(list(row.values())) for row in counts])
        return table.to(self._trainer.strategy.root_device, non_blocking=True)

    def _normalized(self, counts: Tensor, window: int) -> Tensor:
        totals = self._trainer.strategy.reduce(counts.sum(0), reduce_op="sum")
        return counts * (window * self._trainer.world_size) / totals.clamp_min(1)

    def _warn_if_uneven(self, counts: Tensor, step: tuple[int, int]) -> None:
        """Someone else's loader cannot be read ahead, so only the ranks are weighed, and not the micro-batches."""
        trainer = self._trainer
        if self._has_warned or trainer.accumulate_grad_batches == 1 or not is_logged(trainer, trainer.global_step + 1):
            return
        if step != self._step:
            self._step = step
            self._first_counts = counts
        elif trainer.is_global_zero and not torch.equal(counts, self._first_counts):
            self._has_warned = True
            warn(
                "A step's micro-batches have different numbers of targets, and count equally in its gradient. To "
                "weigh them, load with litrig.datamodules.TrainLoader, and change no batch in a transfer hook."
            )
