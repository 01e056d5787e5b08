"""A mark of where a fit stands after a finished step, to which it can be put back until the next update begins."""

import weakref
from collections.abc import Callable, Sequence

from lightning import Trainer
from torch import Tensor

from ...core import lightning_internals as internals
from ...core.run.checkpoint import LoopPhase
from ..data.feed import FeedPosition
from ..state.snapshot import Layout, Snapshot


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
        self._optimization = _optimization(trainer)
        self._put_loop_back = internals.mark_loop(trainer)
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._dicts = [(one, one.copy()) for one in (*groups, *map(vars, bookkeepers))]
        self._snapshot = Snapshot(layout) if layout else None
        # litrig's own modules change their weights in the optimizer alone. A user's code may do so anywhere.
        self._weights = layout.weights if layout else None
        self._versions = self._weights.versions() if self._weights else []
        self._sign = self._weights.sign() if self._weights else []
        #: Each weight with its gradient and that one's version; None where the step begins without a gradient.
        self._gradients: list[tuple[Tensor, Callable[[], Tensor | None] | None, int]] = []

    def watch_gradients(self) -> None:
        """Is for a module that carries gradients from one step to the next. Holding them would double their memory."""
        self._gradients = [
            (weight, None, 0) if weight.grad is None else (weight, weakref.ref(weight.grad), weight.grad._version)
            for weight in (self._weights.weights if self._weights else [])
        ]

    def note_zeroed_gradients(self) -> None:
        """A step that has thrown a gradient away will do so again, and so does not need it."""
        self._gradients = [
            (weight, None if gradient and gradient() is None and weight.grad is None else gradient, version)
            for weight, gradient, version in self._gradients
        ]

    def put_back(self, were_weights_swapped: bool) -> bool:
        """Returns whether the fit's state is now that of the mark. If not, it must not be saved."""
        trainer = self._trainer
        if self._optimization != _optimization(trainer):
            return False
        if weights := self._weights:
            # A write through .data, as to a momentum encoder, counts no version.
            has_same_versions = were_weights_swapped or self._versions == weights.versions()
            if not (has_same_versions and weights.are_as(self._sign)):
                return False
        self.note_zeroed_gradients()
        for weight, gradient, version in self._gradients:
            if gradient is None:
                weight.grad = None
            elif weight.grad is None or weight.grad is not gradient() or weight.grad._version != version:
                return False
        if self.phase == "validation":
            internals.abandon_validation(trainer)
        self._put_loop_back()
        for live, copy in self._dicts:
            live.update(copy)
        return self._snapshot is None or self._snapshot.put_back()


def _optimization(trainer: Trainer) -> list[object]:
    """Returns what changes when an optimizer or a scheduler steps, is replaced or gets other parameters."""
    optimizers = [(id(one), [len(group["params"]) for group in one.param_groups]) for one in trainer.optimizers]
    schedulers = [getattr(config.scheduler, "last_epoch", None) for config in trainer.lr_scheduler_configs]
    return [trainer.global_step, optimizers, schedulers]
