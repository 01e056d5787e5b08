"""The learning rate as a function of the step."""

import math
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class _Schedule(LRScheduler):
    #: What a resume compares. It is one for all of them, because the module's own setting says which it has.
    recorded_name = "WarmupDecay"

    def factor(self, finished_steps: int) -> float:
        """Returns the next step's learning rate as a fraction of the peak."""
        raise NotImplementedError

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


class WarmupDecay(_Schedule):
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
        if finished_steps >= self.length:
            return self.floor
        if finished_steps < self.warmup:
            return (finished_steps + 1) / self.warmup
        progress = (finished_steps - self.warmup) / max(1, self.length - 1 - self.warmup)
        remaining = 0.5 * (1 + math.cos(math.pi * progress)) if self.shape == "cosine" else 1 - progress
        return self.floor + (1 - self.floor) * remaining


class _Start(NamedTuple):
    """Where a plan takes over: after this many steps, the last of which had this fraction of the peak rate."""

    steps: int
    factor: float


class WarmupHoldDecay(_Schedule):
    """Warms up, holds the peak rate, and decays along a line over the last ``decay_ratio`` of ``length`` steps.

    A resume may give another length. If the steps so far fit the new plan, the run goes on as if that had always been
    its plan. If the plan's rate is higher than the present one, it climbs there at the pace of the warm-up. If it is
    lower, the decay begins now. With no length it holds for ever.
    """

    def __init__(self, optimizer: Optimizer, length: int | None, warmup: int, decay_ratio: float, floor: float) -> None:
        self.length = length
        self.warmup = warmup
        self.decay_ratio = decay_ratio
        self.floor = floor
        self._start = _Start(0, 0.0)
        super().__init__(optimizer)

    def factor(self, finished_steps: int) -> float:
        climbing = self._start.factor + (finished_steps + 1 - self._start.steps) / max(1, self.warmup)
        if self.length is None:
            return min(1.0, climbing)
        top = _Start(self.length - round(self.decay_ratio * self.length), 1.0)
        if self._start.factor > self._decayed(top, self._start.steps - 1, self.length):
            top = self._start
        return min(climbing, self._decayed(top, finished_steps, self.length))

    def _decayed(self, top: _Start, finished_steps: int, length: int) -> float:
        """Returns the factor on the line from ``top`` to the floor, which it reaches when the run has ended."""
        if finished_steps <= top.steps:
            return top.factor
        if finished_steps >= length:
            return self.floor
        return self.floor + (top.factor - self.floor) * (length - finished_steps) / (length - top.steps)

    def state_dict(self) -> dict[str, Any]:
        last_factor = self.factor(self.last_epoch - 1) if self.last_epoch else 0.0
        return super().state_dict() | {"start": list(self._start), "last_factor": last_factor}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        steps = state_dict["last_epoch"]
        self._start = _Start(*state_dict.get("start", (0, 0.0)))
        # Of a run that had another schedule so far, only the optimizer knows the rate.
        rate = max(group["lr"] for group in self.optimizer.param_groups)
        last_factor = state_dict.get("last_factor", rate / max(self.base_lrs))
        if steps and last_factor != self.factor(steps - 1):
            self._start = _Start(steps, last_factor)
        super().load_state_dict(state_dict)
