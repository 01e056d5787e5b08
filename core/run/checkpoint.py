"""What a checkpoint says about itself, beside Lightning's own keys."""

import pickle
from collections.abc import Mapping
from typing import Any

from .folder import FORMAT

#: What ``torch.load`` raises for a file that is damaged, or is none of its own.
UNREADABLE = (pickle.UnpicklingError, RuntimeError, OSError, EOFError, ValueError, KeyError, IndexError)


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def class_name(path: str) -> str:
    return path.rpartition(".")[2]


def is_our_model(path: str) -> bool:
    return path.startswith("litrig.lit_models.")


def stamp(checkpoint: dict[str, Any], module: object) -> None:
    checkpoint.setdefault("litrig", {}).update(format=FORMAT, model_class=class_path(type(module)))


def own_settings(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that LightningCLI adds, which are no arguments of the class."""
    return {name: value for name, value in hyperparameters.items() if not name.startswith("_")}
