"""Skips an update whose gradient is not finite."""

import torch
from lightning import Trainer
from torch import Tensor

from ...core.errors import RunError
from ...core.messages import warn
from ...core.parallel.ranks import on_any_rank
from ...core.steps import steps_done
from .divergence import gradient_norm, scaler_of


class NanUpdates:
    """Decides from the gradient alone, so all ranks and every resume skip the same steps.

    Args:
        limit: How many updates the whole run may skip. With 0 nothing is checked, and no step waits for the device.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.skipped: list[int] = []
        self._buffers: dict[str, Tensor] = {}
        self._clipping: float | None = None

    def step_begins(self, trainer: Trainer) -> None:
        """Copies the running statistics, which the forward pass of a bad batch spoils before any update."""
        if self.limit:
            module = trainer.lightning_module
            saved = module.state_dict().keys()
            buffers = {name: one for name, one in module.named_buffers() if name in saved and one.is_floating_point()}
            self._buffers = {name: one.clone() for name, one in buffers.items() if not torch.nn.parameter.is_lazy(one)}

    def skip_if_bad(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> bool:
        """Drops the gradients, so that the optimizer leaves the weights and its own state alone."""
        if not self.limit or not on_any_rank(trainer, not gradient_norm(optimizer).isfinite()):
            return False
        self._mend_buffers(trainer)
        if scaler_of(trainer):
            return False  # it skips the update itself, as a matter of course
        step = steps_done(trainer) + 1
        if step not in self.skipped:
            if len(self.skipped) >= self.limit:
                raise RunError(
                    f"The gradient of step {step} is not finite, and --checkpoint.skip_nan_updates {self.limit} is "
                    f"used up. Raise it, mend the data, or add --allow_changes and a lower --model.lr."
                )
            self.skipped.append(step)
            if trainer.is_global_zero:
                count = f"{len(self.skipped)} of {self.limit}"
                warn(f"The gradient of step {step} is not finite, so its update is skipped ({count}).")
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = None
        # torch cannot clip by value when there is no gradient at all.
        self._clipping = trainer.gradient_clip_val or self._clipping
        trainer.gradient_clip_val = None
        return True

    def allow_clipping(self, trainer: Trainer) -> None:
        if self._clipping:
            trainer.gradient_clip_val = self._clipping
            self._clipping = None

    def _mend_buffers(self, trainer: Trainer) -> None:
        for name, buffer in trainer.lightning_module.named_buffers():
            before = self._buffers.get(name)
            if before is not None and before.shape == buffer.shape and not buffer.isfinite().all():
                buffer.data.copy_(before)
