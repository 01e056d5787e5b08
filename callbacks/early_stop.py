"""Stops a run whose validation metric no longer improves."""

import math
from typing import Any, Literal

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from ..core.errors import require, require_positive
from .watch.monitors import best_mode, require_logged

_ENDLESS_PATIENCE = 2**62


class EarlyStop(EarlyStopping):
    """Ends a run when ``patience`` validations in a row have not improved on the best.

    Args:
        patience: That number of validations; null never stops.
        min_delta: A gain of this much or less is no improvement.
        monitor: The metric.
        mode: Whether the best value is the smallest or the largest. A loss needs none.
    """

    def __init__(
        self,
        patience: int | None = None,
        min_delta: float = 0.0,
        monitor: str = "val/loss",
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        require_positive("early_stopping.", patience=patience)
        require(min_delta >= 0, f"--early_stopping.min_delta must not be negative, not {min_delta}.")
        super().__init__(
            monitor=monitor,
            min_delta=min_delta,
            patience=patience or _ENDLESS_PATIENCE,
            mode=best_mode("early_stopping", monitor, mode),
            check_on_train_epoch_end=False,
        )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            require_logged("early_stopping", self.monitor, trainer)
        super().on_validation_end(trainer, pl_module)

    def forget_best(self) -> None:
        """Starts counting anew, for scores that do not compare with the earlier ones."""
        self.best_score = torch.tensor(math.inf if self.mode == "min" else -math.inf)
        self.wait_count = 0

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Lightning would restore the saved patience, and ignore the one that this command gives.
        super().load_state_dict({**state_dict, "patience": self.patience})
