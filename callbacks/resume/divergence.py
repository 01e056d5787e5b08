"""Keeps weights that are no longer finite out of the checkpoints."""

import math
from typing import Any

import torch
from lightning import Trainer

from ...core.errors import RunError
from ...core.parallel.ranks import on_any_rank
from ...core.run.folder import RunFolder, shown
from ...core.steps import steps_done
from ..watch.fit_tracker import loss_of


class DivergenceCheck:
    """Sums the losses on the device, and reads the sum back only at logged steps."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._loss_sum: Any = 0.0

    def add(self, outputs: Any) -> None:
        if (loss := loss_of(outputs)) is not None:
            self._loss_sum = self._loss_sum + loss

    def has_bad_loss(self) -> bool:
        return not math.isfinite(self._loss_sum)

    def require_finite_weights(self, trainer: Trainer) -> None:
        """A bad loss alone is no divergence: an fp16 scaler, or the user's own hook, may have skipped its update."""
        self._loss_sum = 0.0
        parameters = trainer.lightning_module.parameters()
        trained = [one.detach() for one in parameters if one.requires_grad and not torch.nn.parameter.is_lazy(one)]
        largest = torch.nn.utils.get_total_norm([weight for weight in trained if weight.numel()], math.inf)
        if not on_any_rank(trainer, not math.isfinite(largest)):
            return
        opening = (
            f"The loss and the weights stopped being finite by step {steps_done(trainer)}. Nothing since was saved."
        )
        if not self._run.all_checkpoints():
            raise RunError(f"{opening} Run again with a lower learning rate (--model.lr).")
        raise RunError(
            f"{opening} To go on, add --allow_changes and a lower --model.lr. To go further back than last.ckpt, "
            f"also give --ckpt_path one of the others in {shown(self._run.checkpoints)}."
        )
