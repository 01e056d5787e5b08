"""Checks on the metric that a callback is told to follow."""

import re

from lightning import Trainer

from ...core.errors import require

_SMALLER_IS_BETTER = re.compile("loss|perplexity|bits_per_byte|mae/")


def best_mode(section: str, monitor: str | None, mode: str | None) -> str:
    mode = mode or ("min" if monitor is None or _SMALLER_IS_BETTER.search(monitor) else None)
    require(mode in ("min", "max"), f"Give --{section}.mode min or max, to say which {monitor} is the best.")
    return str(mode)


def require_logged(section: str, monitor: str | None, trainer: Trainer) -> None:
    """After a validation. The sanity check already shows a wrong name of a validation metric."""
    metrics = trainer.callback_metrics
    require(
        monitor in (None, *metrics) or (trainer.sanity_checking and not str(monitor).startswith("val")),
        f"--{section}.monitor {monitor} is not logged. Choose one of: {', '.join(sorted(metrics))}.",
    )
