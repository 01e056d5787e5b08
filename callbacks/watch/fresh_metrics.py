"""Tells the metrics that were just logged from the old ones that ``trainer.callback_metrics`` also keeps."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from lightning import Trainer
from torch import Tensor


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Returns those of the metrics that are one number each."""
    return {
        name: float(value)
        for name, value in metrics.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


class FreshMetrics:
    """Remembers the Trainer's metrics at the moment when it is made."""

    def __init__(self, trainer: Trainer) -> None:
        self._before: dict[str, Any] = dict(trainer.callback_metrics)

    def since(self, trainer: Trainer) -> dict[str, float]:
        """Returns the metrics that have been logged since then."""
        logged = trainer.callback_metrics.items()
        return as_numbers({name: one for name, one in logged if one is not self._before.get(name) and name != "step"})

    def changed(self, trainer: Trainer) -> list[str]:
        """Names those of them that are new or have another value. Lightning may hand out an old value anew."""
        before = as_numbers(self._before)
        return [name for name, value in self.since(trainer).items() if before.get(name) != value]
