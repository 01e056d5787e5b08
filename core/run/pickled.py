"""Reads a checkpoint that Lightning pickled with objects in it, as a user's own ModelCheckpoint does.

Nothing that the file names is imported or called. NumPy's values and a Namespace are rebuilt, and any other object
becomes an inert stand-in, which is tolerated among the hyperparameters alone.
"""

import argparse
import pickle
from pathlib import Path, PosixPath, WindowsPath
from typing import Any

import numpy as np

from .plain import Unreadable, unreadable_in

_DICTS = ("collections.defaultdict", "AttributeDict")


def _stand_in(name: str) -> Any:
    if name.endswith(_DICTS):
        return type("Items", (), {"__new__": lambda *_: {}})

    def new(kind: type, *_: object) -> Unreadable:
        made: Any = object.__new__(kind)
        Unreadable.__init__(made, name, {})
        return made

    def ignore(*_: object) -> None:
        pass

    return type(name, (Unreadable,), {"__new__": new, "__init__": ignore, "__setstate__": ignore})


def load_without_objects(path: Path, mmap: bool) -> Any:
    """Raises ``pickle.UnpicklingError`` where the weights or the training state would need such an object."""
    import torch

    numbers = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    numpy = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0], np.ndarray, np.dtype, *numbers]
    known: list[Any] = [*numpy, argparse.Namespace, PosixPath, WindowsPath]
    with torch.serialization.safe_globals(known):
        try:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        except ValueError as error:
            raise pickle.UnpicklingError from error
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    if not isinstance(checkpoint, dict) or any(
        unreadable_in(value) for key, value in checkpoint.items() if "hyper_parameters" not in str(key)
    ):
        raise pickle.UnpicklingError
    return checkpoint
