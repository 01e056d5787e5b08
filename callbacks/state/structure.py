"""Notices when a hook has made an object that no checkpoint can hold: a layer, a transform, an optimizer."""

import inspect
import io
from collections.abc import Iterator
from typing import Any

from lightning import Trainer
from torch import nn

from ...core import lightning_internals as internals
from .survey import Survey
from .unsurveyed import closure_of
from .values import CONTAINERS, fingerprint, is_data


class Structure:
    """The objects of a project that are no data, at one moment."""

    def __init__(self, trainer: Trainer, found: Survey) -> None:
        self.found = found
        objects = {path: attribute.value for path, attribute in found.objects.items() if "." in path}
        self.objects = {path: value for path, value in objects.items() if _needs_code(value)}
        self.closures = {path: _closure_data(value) for path, value in objects.items() if inspect.isfunction(value)}
        self.outside = {
            "optimizers": list(trainer.optimizers),
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            "layer hooks": _hook_count(trainer.lightning_module),
            "loop": internals.loop_shape(trainer),
        }

    def built_since(self, before: "Structure") -> set[str]:
        """Returns the paths of what is new, gone, moved or of another kind, and of new parameters."""
        earlier = set(map(id, before.objects.values()))
        built = {name for name, value in self.outside.items() if before.outside[name] != value}
        for path, value in self.objects.items():
            is_other = before.objects.get(path) is not value
            is_moved_layer = isinstance(value, nn.Module) and id(value) in earlier
            is_rearranged = is_other and (is_moved_layer or isinstance(value, nn.Parameter))
            if before.found.kinds.get(path) != self.found.kinds.get(path) or is_rearranged:
                built.add(path)
        for path in before.objects.keys() - self.found.objects.keys() - self.found.values.keys():
            gone = before.found.objects[path]
            if gone.owner_path in self.found.objects and self.found.objects[gone.owner_path].value is gone.owner:
                built.add(path)
        return built

    def replaced_since(self, before: "Structure") -> set[str]:
        """Returns the paths of objects that took the place of one of their kind, and whose insides are hidden."""
        opened = {attribute.owner_path for attribute in (*self.found.values.values(), *self.found.objects.values())}
        replaced = set()
        for path, value in self.objects.items():
            if before.objects.get(path) is value or path in opened or isinstance(value, CONTAINERS):
                continue
            if not inspect.isroutine(value) or before.closures.get(path) != self.closures.get(path):
                replaced.add(path)
        return replaced

    def callables(self) -> dict[str, str]:
        """Returns the kind of each function, transform and the like, by path."""
        return {path: kind for path, kind in self.found.kinds.items() if callable(self.found.objects[path].value)}


def iterators_in(found: Survey) -> set[str]:
    """Returns the paths of the iterators that may have more to give. An open file does not count."""

    def is_live(value: object) -> bool:
        is_spent = inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CLOSED
        return isinstance(value, Iterator) and not (is_spent or isinstance(value, io.IOBase))

    return {path for path, attribute in found.objects.items() if is_live(attribute.value)}


def _needs_code(value: object) -> bool:
    return isinstance(value, nn.Parameter) or not is_data(value, with_records=True)


def _closure_data(function: Any) -> list[Any]:
    return [fingerprint(value) for value in (*closure_of(function).values(), *(function.__defaults__ or ()))]


def _hook_count(module: nn.Module) -> int:
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    parts = (*module.modules(), *module.parameters())
    return sum(len(getattr(part, name, None) or ()) for part in parts for name in names)
