"""Finds the attributes that have changed since a moment, and makes the same changes in another process."""

import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from ...core.run.plain import is_generator
from ...core.secrets import without_secrets
from .survey import Attribute, Survey, assign, remove, survey
from .values import SMALL, copy_of, fingerprint, is_data, map_tensors, overwrite, size_of


class Change(TypedDict):
    """The new value of one attribute."""

    owner: str
    name: Any
    value: Any
    #: Whether the old object was changed, rather than replaced. Others may refer to it.
    in_place: bool
    #: For each tensor in the value, whether it was on the accelerator.
    on_device: list[bool]


Changes = dict[str, Change]
_NO_COPY = object()


@dataclass
class _Mark:
    """What an attribute was when tracking began."""

    fingerprint: Any
    original: Callable[[], Any]
    #: A large tensor's count of in-place operations, which shows a change that its sample misses.
    version: int | None
    copy: Any

    @classmethod
    def of(cls, value: Any) -> "_Mark":
        is_small = size_of(value) <= SMALL
        is_array = isinstance(value, Tensor | np.ndarray)
        original = weakref.ref(value) if is_array and not is_small else lambda: value
        version = value._version if isinstance(value, Tensor) and not (is_small or value.is_inference()) else None
        can_copy = is_small and is_data(value, with_records=True)
        return cls(fingerprint(value), original, version, copy_of(value) if can_copy else _NO_COPY)

    def matches(self, value: Any) -> bool:
        was_written = self.version is not None and self.original() is value and value._version != self.version
        return not was_written and fingerprint(value) == self.fingerprint


class Tracker:
    """Remembers the attributes under some roots as they are when it is made.

    Args:
        roots: Returns the objects to follow, by name.
        weights: The ids of parameters whose values are saved elsewhere.
    """

    def __init__(self, roots: Callable[[], Mapping[str, object]], weights: Collection[int] = ()) -> None:
        self._roots = roots
        self._weights = weights
        found = self.survey()
        self._marks = {path: _Mark.of(attribute.value) for path, attribute in found.values.items()}
        self._kinds = found.kinds

    def survey(self) -> Survey:
        return survey(self._roots(), self._weights)

    def changes(self, largest: float = math.inf, copy: bool = False, also: Collection[str] = ()) -> Changes:
        """Returns the values that differ, up to ``largest`` bytes each, and the state of every random generator.

        ``also`` names paths to return in any case. Without ``copy`` the values share tensors with the live objects,
        and must be used before training goes on.
        """
        found = self.survey()
        rebuilt = {path: found.objects[path] for path in self._new_kinds(found)}
        changed = {
            path: attribute
            for path, attribute in found.values.items()
            if path in also or is_generator(attribute.value) or self._differs(path, attribute)
        }
        return {
            path: self._change(path, attribute, copy)
            for path, attribute in (rebuilt | changed).items()
            if is_data(attribute.value, with_records=True)
            and size_of(attribute.value) <= largest
            and not _is_secret(attribute)
        }

    def unsavable(self) -> dict[str, str]:
        """Returns, with its kind, each changed attribute that is no data. Only code can make that again."""
        found = self.survey()
        objects = {path: kind for path, kind in self._new_kinds(found).items() if "." in path}
        return {path: kind for path, kind in objects.items() if not is_data(found.objects[path].value, True)}

    def restore(self, changes: Changes, device: torch.device, keep: Callable[[str, Any], bool] | None = None) -> bool:
        """Applies the changes, and puts every other value back as it was when tracking began.

        ``keep(path, value)`` picks values that stay as they are. Returns whether all the others could be put back.
        """
        is_complete = True
        for path, attribute in self.survey().values.items():
            if path not in changes and self._differs(path, attribute) and not (keep and keep(path, attribute.value)):
                is_complete &= self._put_back(path, attribute)
        self.apply(changes, device)
        return is_complete

    def can_undo(self) -> bool:
        """Returns whether ``restore`` could put everything back."""
        found = self.survey()
        changed = [path for path, attribute in found.values.items() if self._differs(path, attribute)]
        marks = [self._marks[path] for path in changed if path in self._marks]
        return not self._new_kinds(found) and all(mark.copy is not _NO_COPY for mark in marks)

    def apply(self, changes: Changes, device: torch.device) -> None:
        found = self.survey()
        for path, change in changes.items():
            if change["owner"] not in found.objects:
                continue
            value = _on_their_devices(change["value"], change["on_device"], device)
            live = found.values.get(path)
            if not (live and change["in_place"] and overwrite(live.value, value)):
                assign(found.objects[change["owner"]].value, change["name"], value)
                if path in found.objects or not is_data(value):
                    found = self.survey()  # what lies under this path is other objects now

    def _differs(self, path: str, attribute: Attribute) -> bool:
        return path not in self._marks or not self._marks[path].matches(attribute.value)

    def _new_kinds(self, found: Survey) -> dict[str, str]:
        return {path: kind for path, kind in found.kinds.items() if self._kinds.get(path) != kind}

    def _change(self, path: str, attribute: Attribute, copy: bool) -> Change:
        on_device: list[bool] = []

        def saved(tensor: Tensor) -> Tensor:
            on_device.append(not tensor.is_cpu)
            # A view would take its whole storage into the file.
            is_view = tensor.untyped_storage().nbytes() > tensor.nbytes
            return tensor.detach().clone() if copy or is_view else tensor.detach()

        value = attribute.value
        mark = self._marks.get(path)
        is_same_object = mark is not None and mark.original() is value
        in_place = is_same_object or isinstance(value, torch.nn.Parameter) or (mark is None and is_generator(value))
        return Change(
            owner=attribute.owner_path,
            name=attribute.name,
            value=map_tensors(value, saved),
            in_place=in_place,
            on_device=on_device if any(on_device) else [],
        )

    def _put_back(self, path: str, attribute: Attribute) -> bool:
        mark = self._marks.get(path)
        if mark is None:
            # Under an object that is new, there is nothing to go back to.
            if attribute.owner_path in self._kinds and path not in self._kinds:
                remove(attribute.owner, attribute.name)
            return True
        if mark.copy is _NO_COPY:
            return False
        original = mark.original()
        if isinstance(original, Tensor) and isinstance(attribute.value, Tensor):
            original = original if original.device == attribute.value.device else original.to(attribute.value.device)
        if fingerprint(original) != mark.fingerprint and not overwrite(original, copy_of(mark.copy)):
            original = copy_of(mark.copy)
        assign(attribute.owner, attribute.name, original)
        return True


def _is_secret(attribute: Attribute) -> bool:
    is_text = isinstance(attribute.value, str)
    return is_text and without_secrets(attribute.value, attribute.name) != attribute.value


def _on_their_devices(value: Any, on_device: Iterable[bool], device: torch.device) -> Any:
    flags = iter(on_device)
    return map_tensors(value, lambda tensor: tensor.to(device if next(flags, False) else "cpu", copy=True))
