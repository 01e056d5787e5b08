"""A mark of where a fit stands after a finished step, to which it can be put back until the next update begins."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from lightning import Trainer
from torch import Tensor

from ...core import lightning_internals as internals
from ...core.run.checkpoint import LoopPhase
from ..data.feed import FeedPosition
from ..state.snapshot import Layout, Snapshot
from ..state.values import is_ordinary_tensor


class Mark:
    """Holds all that a step's forward and backward passes, or a validation, change.

    Args:
        trainer: The Trainer of the fit.
        phase: Whether a step or a validation is about to begin.
        bookkeepers: Objects of litrig's or Lightning's whose attributes are only ever replaced, never changed in place.
        layout: Where the attributes of the user's objects are, if the project has any.
        feed: Where the loaders stand.
    """

    def __init__(
        self,
        trainer: Trainer,
        phase: LoopPhase,
        bookkeepers: Sequence[object],
        layout: Layout | None,
        feed: FeedPosition | None,
    ) -> None:
        self.phase = phase
        self.feed = feed
        self._trainer = trainer
        self._step = trainer.global_step
        self._scheduler_steps = _scheduler_steps(trainer)
        self._put_loop_back = internals.mark_loop(trainer)
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._dicts = [(one, one.copy()) for one in (*groups, *map(vars, bookkeepers))]
        self._snapshot = Snapshot(layout) if layout else None
        # litrig's own modules change their weights in the optimizer alone. A user's code may do so anywhere.
        self._weights = list(filter(is_ordinary_tensor, layout.weights)) if layout else []
        self._versions = [weight._version for weight in self._weights]
        self._norms = _norms(self._weights)
        self._gradients: list[tuple[Tensor, Callable[[], Tensor | None] | None, int]] = []

    def watch_gradients(self) -> None:
        """Is for a module that carries gradients from one step to the next. Holding them would double their memory."""
        self._gradients = [
            (weight, None, 0) if weight.grad is None else (weight, weakref.ref(weight.grad), weight.grad._version)
            for weight in self._weights
        ]

    def put_back(self, were_weights_swapped: bool) -> bool:
        """Returns whether the fit's state is now that of the mark. If not, it must not be saved."""
        trainer = self._trainer
        if trainer.global_step != self._step or _scheduler_steps(trainer) != self._scheduler_steps:
            return False
        if not were_weights_swapped and self._versions != [weight._version for weight in self._weights]:
            return False
        # A write through .data, as to a momentum encoder, counts no version.
        if not all(map(torch.equal, self._norms, _norms(self._weights))):
            return False
        for weight, gradient, version in self._gradients:
            if gradient is None or gradient() is None or gradient() is not weight.grad:
                weight.grad = None  # the step began without one, or zeroed it and will do so again
            elif weight.grad is not None and weight.grad._version != version:
                return False
        if self.phase == "validation":
            internals.abandon_validation(trainer)
        self._put_loop_back()
        for live, copy in self._dicts:
            live.update(copy)
        return self._snapshot is None or self._snapshot.put_back()


def _scheduler_steps(trainer: Trainer) -> list[object]:
    return [getattr(config.scheduler, "last_epoch", None) for config in trainer.lr_scheduler_configs]


@torch.no_grad()
def _norms(weights: list[Tensor]) -> list[Tensor]:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for weight in weights:
        if weight.is_floating_point():
            groups[weight.device, weight.dtype].append(weight)
    return [
        norm
        for (_, dtype), group in groups.items()
        for norm in torch._foreach_norm(group, 2, torch.promote_types(dtype, torch.float32))
    ]
