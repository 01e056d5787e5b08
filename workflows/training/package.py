"""Finds out which of Lightning's two packages a project uses. Neither's Trainer takes the other's modules."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

import lightning.pytorch

from ...core.lightning_internals import is_lightnings, package_of
from ...core.run.classes import loaded_subclasses

T = TypeVar("T")
_PACKAGES = {
    "lightning": "lightning.pytorch",
    "lightning.pytorch": "lightning.pytorch",
    "pytorch_lightning": "pytorch_lightning",
}


def package_in_use(arguments: Iterable[Any]) -> ModuleType:
    """Returns ``lightning.pytorch`` or ``pytorch_lightning``.

    The evidence, strongest first: the Trainer's arguments; the callers' variables; the modules that have been defined.
    """
    old = sys.modules.get("pytorch_lightning")
    if old is None:
        return lightning.pytorch
    defined = [*loaded_subclasses(old.LightningModule), *loaded_subclasses(lightning.pytorch.LightningModule)]
    given = [item for value in arguments for item in (value if isinstance(value, list | tuple) else [value])]
    users = [kind for kind in defined if not is_lightnings(kind) and not kind.__module__.startswith("litrig.")]
    for values in (given, *_callers_variables(), users):
        packages = set(filter(None, map(_package_behind, values)))
        if len(packages) == 1:
            return packages.pop()
    return lightning.pytorch if any(package_of(kind) is lightning.pytorch for kind in users) else old


def _callers_variables() -> Iterator[list[Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("litrig."):
            yield list(frame.f_locals.values())
            yield list(frame.f_globals.values())


def _package_behind(value: object) -> ModuleType | None:
    if type(value) is ModuleType:
        name = vars(value).get("__name__")
        return sys.modules[_PACKAGES[name]] if name in _PACKAGES else None
    kind = value if issubclass(type(value), type) else type(value)
    assert isinstance(kind, type)
    is_ours = kind.__module__.startswith("litrig.") and not issubclass(kind, lightning.pytorch.LightningModule)
    return None if is_ours else package_of(kind)


def native(callback: T, base: type) -> T:
    """Makes one of litrig's callbacks an instance of a package's own base class too, by which its Trainer finds it."""
    if not isinstance(callback, base):
        kind: type = type(callback)
        callback.__class__ = _with_base(kind, base)
    return callback


@cache
def _with_base(kind: type, base: type) -> Any:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """ddp_spawn pickles the Trainer, and pickle would look for this class by its name."""
        return _new_with_base, (kind, base), *object.__reduce_ex__(self, 2)[2:]

    return type(kind.__name__, (kind, base), {"__module__": kind.__module__, "__reduce_ex__": reduce})


def _new_with_base(kind: type, base: type) -> object:
    return object.__new__(_with_base(kind, base))
