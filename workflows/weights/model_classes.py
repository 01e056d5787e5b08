"""Finds the class that a checkpoint names, without letting the file choose what is imported."""

import contextlib
import sys
from importlib import import_module

from lightning import LightningModule

from ...core.run.checkpoint import is_our_model


def find_model_class(class_path: str) -> type[LightningModule] | None:
    """Returns the class if it is one of litrig's or has been imported already, and otherwise None."""
    module_name, _, name = class_path.rpartition(".")
    if is_our_model(class_path):
        with contextlib.suppress(ModuleNotFoundError):
            import_module(module_name)
    module = sys.modules.get(module_name)
    # Not getattr, which makes a lazy package import things.
    found = vars(module).get(name) if module else None
    return found if isinstance(found, type) and issubclass(found, LightningModule) else None
