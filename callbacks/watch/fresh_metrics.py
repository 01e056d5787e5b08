"""Tells the metrics that were just logged from the old ones that ``trainer.callback_metrics`` also keeps."""

from typing import Any

from lightning import Trainer


class FreshMetrics:
    """Made at one moment; :meth:`since` gives what has been logged after it."""

    def __init__(self, trainer: Trainer) -> None:
        self._before: dict[str, Any] = dict(trainer.callback_metrics)

    def changed(self, trainer: Trainer) -> list[str]:
        """Of those, the ones that are new or have another value. Lightning may hand out an old value anew."""
        return [name for name, value in self.since(trainer).items() if float(self._before.get(name, "nan")) != value]

    def since(self, trainer: Trainer) -> dict[str, float]:
        logged = trainer.callback_metrics.items()
        return {name: float(value) for name, value in logged if value is not self._before.get(name) and name != "step"}
