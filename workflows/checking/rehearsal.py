"""Turns the Trainer of a command that ``litrig check`` has started away from the real run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core.run.folder import StrPath

PLAN_VARIABLE = "LITRIG_CHECK"


def is_rehearsal() -> bool:
    return PLAN_VARIABLE in os.environ


def rehearse(
    run_dir: StrPath, checkpoint: Mapping[str, Any] | None, arguments: dict[str, Any]
) -> tuple[StrPath, Mapping[str, Any] | None, dict[str, Any]]:
    """Returns the run folder, the arguments of Checkpointing and those of the Trainer to use instead."""
    return Path(os.environ[PLAN_VARIABLE], "run"), checkpoint, arguments
