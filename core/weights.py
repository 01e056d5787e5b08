"""Which of a checkpoint's weights are the trained model."""

from typing import Any

#: The key of the averaged parameters, beside Lightning's ``state_dict``.
AVERAGED = "ema_state_dict"


def use_averaged(checkpoint: dict[str, Any]) -> None:
    """Put the averaged weights, if the run kept any, in place of the raw ones. For all but going on with the run."""
    checkpoint["state_dict"].update(checkpoint.get(AVERAGED, {}))
