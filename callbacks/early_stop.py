"""Early stopping, counted in validations."""

from typing import Any

from lightning.pytorch.callbacks import EarlyStopping

from ..core.errors import require, require_positive


class EarlyStop(EarlyStopping):
    """Ends a run when ``patience`` validations in a row have not improved on the best.

    Args:
        patience: That number of validations; null never stops.
        min_delta: A gain of this much or less is no improvement.
        monitor: The metric.
        mode: min or max.
    """

    def __init__(
        self, patience: int | None = None, min_delta: float = 0.0, monitor: str = "val/loss", mode: str = "min"
    ) -> None:
        require_positive("early_stopping.", patience=patience)
        require(min_delta >= 0, f"--early_stopping.min_delta must not be negative, not {min_delta}.")
        super().__init__(monitor, min_delta, patience or 2**62, mode=mode, check_on_train_epoch_end=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Lightning's would put the saved patience over the one that was just given.
        super().load_state_dict({**state_dict, "patience": self.patience})
