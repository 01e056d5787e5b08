"""The learning rate as a function of the step."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class WarmupDecay(LRScheduler):
    """Warms up linearly, then decays along a cosine or a line to ``floor``, a fraction of the peak rate.

    The first step has a rate above zero, and steps past ``length`` hold the floor.
    """

    def __init__(self, optimizer: Optimizer, length: int, warmup: int, shape: str, floor: float) -> None:
        self.length = length
        self.warmup = warmup
        self.shape = shape
        self.floor = floor
        super().__init__(optimizer)

    def factor(self, finished_steps: int) -> float:
        """Returns the next step's learning rate as a fraction of the peak."""
        if finished_steps >= self.length:
            return self.floor
        if finished_steps < self.warmup:
            return (finished_steps + 1) / self.warmup
        progress = (finished_steps - self.warmup) / max(1, self.length - 1 - self.warmup)
        remaining = 0.5 * (1 + math.cos(math.pi * progress)) if self.shape == "cosine" else 1 - progress
        return self.floor + (1 - self.floor) * remaining

    def get_lr(self) -> list[Any]:
        return [peak * self.factor(self.last_epoch) for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores only the step, so that the rates follow the module's settings even if those have changed."""
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr
