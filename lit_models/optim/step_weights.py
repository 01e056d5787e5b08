"""Weighs a micro-batch's mean losses, so that a step has one gradient however its batch is divided.

Lightning averages the gradients of a step's micro-batches and ranks with equal weights. That is the gradient of the
step's mean loss only if each of them scored equally many targets, which padding and masking undo. A mean over n
targets therefore gets the weight n / (the step's average n).
"""

from collections.abc import Sequence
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
    """Gives the weights for a module that has ``count_targets``. It holds no Trainer, so the module can be copied."""

    def __init__(self) -> None:
        self._names: list[str] = []
        #: The epoch and the first batch of the step that is under way.
        self._step: tuple[int, int] | None = None
        #: Its counts and weights (micro-batches, means). There are no weights if its batches cannot be read ahead.
        self._counts = torch.ones(0, device="cpu")
        self._weights: Tensor | None = None
        self._has_warned = False

    def of(self, trainer: Trainer, batch: Any) -> dict[str, Tensor]:
        """Returns the weight of each mean of the batch that is being trained on. All ranks must call it together."""
        window = trainer.accumulate_grad_batches
        if window == 1 and trainer.world_size == 1:
            return {}
        place = current_batch(trainer) % window
        step = trainer.current_epoch, current_batch(trainer) - place
        if place == 0 or step != self._step:
            self._step = step
            self._begin_step(trainer, batch)
        if self._weights is None:
            counts = self._count(trainer, [batch]) if place else self._counts
            self._warn_if_unforeseen(trainer, batch, self._counts[0])
            return dict(zip(self._names, _normalized(trainer, counts, 1)[0], strict=True))
        self._warn_if_unforeseen(trainer, batch, self._counts[place])
        return dict(zip(self._names, self._weights[place], strict=True))

    def _begin_step(self, trainer: Trainer, batch: Any) -> None:
        window = trainer.accumulate_grad_batches
        loader = trainer.train_dataloader
        if window == 1 or not isinstance(loader, ReadsWholeSteps) or _may_alter_batches(trainer):
            self._counts = self._count(trainer, [batch])
            self._weights = None
            return
        # limit_train_batches may cut an epoch's last step short. Lightning still divides it by the whole window.
        used = int(min(window, trainer.num_training_batches - current_batch(trainer) // window * window))
        self._counts = self._count(trainer, loader.step_batches[:used])
        self._weights = _normalized(trainer, self._counts, window)

    def _count(self, trainer: Trainer, batches: Sequence[Any]) -> Tensor:
        """Returns the counts (micro-batches, means) on the device, without waiting for it."""
        module: Any = trainer.lightning_module
        counts = [module.count_targets(batch) for batch in batches]
        self._names = list(counts[0])
        table = torch.stack([torch.stack(list(row.values())) for row in counts])
        return table.to(trainer.strategy.root_device, non_blocking=True)

    def _warn_if_unforeseen(self, trainer: Trainer, batch: Any, expected: Tensor) -> None:
        """Without reading ahead only the ranks are weighed, which is right if each micro-batch is like the first."""
        is_due = trainer.is_global_zero and is_logged(trainer, trainer.global_step + 1) and not self._has_warned
        if is_due and not torch.equal(self._count(trainer, [batch])[0], expected):
            self._has_warned = True
            warn(
                "A step's micro-batches have numbers of targets that litrig could not foresee, so its gradient depends "
                "on how it is divided. Load with litrig.datamodules.TrainLoader, change no batch in a hook, and where "
                "you override training_values also override count_targets."
            )


def _normalized(trainer: Trainer, counts: Tensor, window: int) -> Tensor:
    totals = trainer.strategy.reduce(counts.sum(0), reduce_op="sum")
    return counts * (window * trainer.world_size) / totals.clamp_min(1)


def _may_alter_batches(trainer: Trainer) -> bool:
    """Returns whether the user's code may change a batch after the loader, whose counts are then of something else."""
    module = trainer.lightning_module
    for kind in type(module).__mro__:
        if "count_targets" in vars(kind) or kind.__module__.startswith("litrig."):
            break
        if "training_values" in vars(kind) or "training_step" in vars(kind):
            return True
    owners: list[Any] = [module, datamodule_of(trainer)]
    return any(is_overridden(hook, owner) for owner in owners for hook in _TRANSFER_HOOKS)
