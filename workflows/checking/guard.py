"""Keeps a stock Trainer from training, and W&B from starting a run, in a command that ``litrig check`` has started.

This file is copied to the front of PYTHONPATH as sitecustomize.py, so it runs in any Python, with or without litrig.
"""

import functools
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

#: The file that says that a stock Trainer was about to fit.
STOCK_FIT = "stock-fit"
_TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_TUNER_MODULES = ("lightning.pytorch.tuner.tuning", "pytorch_lightning.tuner.tuning")
_WANDB_MODULE = "wandb.sdk.wandb_init"
_SECONDS_UNTIL_KILLED = 60


def _guarded(fit: Any) -> Any:
    @functools.wraps(fit)
    def guarded_fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_litrigs = any(type(callback).__name__ == "CheckProbe" for callback in self.callbacks)
        # A Tuner may have a Trainer of its own, and so may a callback of the fit that is being checked.
        callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(inspect.currentframe())}
        if not is_litrigs and not callers & {*_TRAINER_MODULES, *_TUNER_MODULES}:
            Path(os.environ["LITRIG_CHECK"], STOCK_FIT).touch()
            time.sleep(_SECONDS_UNTIL_KILLED)
            os._exit(1)
        return fit(self, *args, **kwargs)

    return guarded_fit


def _disabled(init: Any) -> Any:
    """WANDB_MODE is not enough: the script may set that itself, load it from a .env file, or pass a mode."""

    @functools.wraps(init)
    def disabled_init(*args: Any, **kwargs: Any) -> Any:
        return init(*args, **kwargs | {"mode": "disabled"})

    return disabled_init


class _GuardingFinder:
    """Guards each library when it is imported. Importing them here would cost every process seconds."""

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        if name not in (*_TRAINER_MODULES, _WANDB_MODULE):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_guard(module: Any) -> None:
                execute(module)
                if name == _WANDB_MODULE:
                    module.init = _disabled(module.init)
                else:
                    module.Trainer.fit = _guarded(module.Trainer.fit)

            spec.loader.exec_module = execute_and_guard
        return spec


def _run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _GuardingFinder())
    _run_the_hidden_sitecustomize()
