"""Turns the Trainer of a command that ``litrig check`` has started away from the real run."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...callbacks import BackupSync, HubSync, WandbRun
from ...core.errors import require
from ...core.run.folder import StrPath
from .detour import Detour
from .plan import PLAN_VARIABLE, Plan
from .probe import CheckProbe


def is_rehearsal() -> bool:
    return PLAN_VARIABLE in os.environ


def detour_from(run_dir: StrPath) -> Detour:
    return Detour(run_dir, Path(Plan.read(Path(os.environ[PLAN_VARIABLE])).scratch))


def rehearse(
    run_dir: StrPath, checkpoint: Mapping[str, Any] | None, arguments: dict[str, Any]
) -> tuple[StrPath, Mapping[str, Any] | None, dict[str, Any]]:
    """Returns the run folder, the arguments of Checkpointing and those of the Trainer to use instead."""
    require(not arguments.get("fast_dev_run"), "--trainer.fast_dev_run saves nothing to resume from. Check without it.")
    detour = detour_from(run_dir)
    uploaders = (BackupSync, HubSync, WandbRun)
    callbacks = [one for one in _listed(arguments.get("callbacks")) if not isinstance(one, uploaders)]
    detour.move_checkpoints(callbacks)
    changed: dict[str, Any] = {
        "callbacks": [*callbacks, CheckProbe(Path(os.environ[PLAN_VARIABLE]), detour)],
        "profiler": None,
    }
    if root := arguments.get("default_root_dir"):
        changed["default_root_dir"] = detour.instead_of(root, "root")
    if arguments.get("logger") not in (None, True, False):
        changed["logger"] = [detour.harmless(logger) for logger in _listed(arguments["logger"])]
    # A save by the clock would come at another step in every start.
    return detour.run_dir, {**(checkpoint or {}), "every_minutes": None}, arguments | changed


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, Iterable) else [value]
