"""Remembers a project's attributes before each step, cheaply enough for every step, so that a failed one can be undone.

A survey, which is slow, lists where the attributes are, and is repeated only now and then. A snapshot copies what is
small and never waits for the device. Of what is large it keeps a sign, and if that has changed it admits that it
cannot undo the step.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core.lightning_internals import is_a
from ...core.run.plain import generator_state, is_generator, set_generator_state
from .survey import Attribute, survey
from .values import SCALARS, fingerprint, is_ordinary_tensor

_LARGEST_COPIED_BYTES = 1 << 16
_LONGEST_COPIED = 64
_IMMUTABLE = frozenset(SCALARS)
_MISSING = object()


class Layout:
    """Lists where the attributes under some roots are stored.

    Args:
        roots: Returns the objects to follow, by name.
        weights: The parameters whose values are watched elsewhere.
    """

    def __init__(self, roots: Callable[[], Mapping[str, object]], weights: Sequence[Tensor]) -> None:
        self.weights = weights
        self._survey = lambda: survey(roots(), set(map(id, weights)))
        found = self._survey()
        self._paths = set(found.values)
        self._objects = {path: attribute.value for path, attribute in found.objects.items()}
        #: Each attribute's dict and key: first those that hold data, then those that hold other objects.
        self.data_slots = _slots(found.values)
        self.object_slots = _slots(found.objects)
        #: The dicts that may get new keys, and the lists that may get new items.
        holders = [one for one in self._objects.values() if not is_a(one, "Trainer") and not isinstance(one, Tensor)]
        dicts = [one if isinstance(one, dict) else getattr(one, "__dict__", None) for one in holders]
        self.dicts = [one for one in dicts if isinstance(one, dict)]
        self.lists = [one for one in holders if isinstance(one, list)]
        self.list_items = [one.value for one in found.values.values() if isinstance(one.owner, list | tuple)]
        self.parameters = [one for one in self._objects.values() if isinstance(one, nn.Parameter)]
        #: By id: a value that is too large to copy, with its length and its fingerprint when it was first seen.
        self.large: dict[int, tuple[Any, int | None, Any]] = {}

    def is_current(self) -> bool:
        """Returns whether no attribute has come that the snapshots would have missed."""
        found = self._survey()
        has_same_objects = all(self._objects.get(path) is one.value for path, one in found.objects.items())
        return has_same_objects and self._paths.issuperset(found.values)


class Snapshot:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._slots = layout.data_slots + layout.object_slots
        self._values = [holder.get(key, _MISSING) for holder, key in self._slots]
        self._dict_sizes = list(map(len, layout.dicts))
        self._requires_grad = [weight.requires_grad for weight in layout.parameters]
        self._undo: list[Callable[[], object]] = [partial(_refill, items, list(items)) for items in layout.lists]
        self._checks: list[Callable[[], bool]] = []
        self._tensors: list[Tensor] = []
        self._large: dict[int, tuple[Any, int | None, Any]] = {}
        for value in (*self._values[: len(layout.data_slots)], *layout.list_items):
            if type(value) not in _IMMUTABLE:
                self._keep(value)
        layout.large = self._large  # so that values which are gone are let go
        self._copies = [torch.empty_like(tensor) for tensor in self._tensors]
        if self._tensors:
            torch._foreach_copy_(self._copies, self._tensors)

    def _keep(self, value: Any) -> None:
        """Prepares to undo what may be done to the value in place."""
        if isinstance(value, Tensor):
            if is_ordinary_tensor(value) and value.nbytes <= _LARGEST_COPIED_BYTES:
                self._tensors.append(value.detach())
                self._undo.append(partial(setattr, value, "data", self._tensors[-1]))
            elif is_ordinary_tensor(value):
                self._watch(value)
        elif isinstance(value, np.ndarray):
            if value.nbytes > _LARGEST_COPIED_BYTES:
                self._watch(value)
            elif value.flags.writeable:
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, list | tuple | dict | set | deque):
            self._keep_container(value)
        elif is_generator(value):
            self._undo.append(partial(set_generator_state, value, generator_state(value)))
        elif isinstance(getattr(value, "__dict__", None), dict) and not callable(value):
            self._undo.append(partial(_refill, vars(value), dict(vars(value))))

    def _keep_container(self, container: Any) -> None:
        if len(container) > _LONGEST_COPIED:
            self._watch(container)
            return
        is_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            self._undo.append(partial(_refill, container, dict(container) if is_dict else list(container)))
        for item in container.values() if is_dict else container:
            if type(item) not in _IMMUTABLE:
                self._keep(item)

    def _watch(self, value: Any) -> None:
        """A large value must be as it was when it was first seen. A long list may have grown, and is cut back."""
        length = len(value) if isinstance(value, list) else None
        known = self._layout.large.get(id(value)) or (value, length, _sign(value, length))
        self._large[id(value)] = known
        self._checks.append(lambda: _sign(value, known[1]) == known[2] and (length is None or len(value) >= length))
        if length is not None:
            self._undo.append(partial(value.__delitem__, slice(length, None)))

    @torch.no_grad()
    def put_back(self) -> bool:
        """Returns whether everything is now as it was."""
        layout = self._layout
        if not all(check() for check in self._checks):
            return False
        for holder, size in zip(layout.dicts, self._dict_sizes, strict=True):
            for added in list(holder)[size:]:
                del holder[added]
        for (holder, key), value in zip(self._slots, self._values, strict=True):
            if value is _MISSING:
                holder.pop(key, None)
            else:
                holder[key] = value
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            if not torch.equal(tensor, copy) and 0 not in tensor.stride():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(copy)
        for undo in self._undo:
            undo()
        for weight, requires_grad in zip(layout.parameters, self._requires_grad, strict=True):
            weight.requires_grad = requires_grad
        return layout.is_current()


def _slots(attributes: Mapping[str, Attribute]) -> list[tuple[dict[Any, Any], Any]]:
    slots = []
    for attribute in attributes.values():
        owner = attribute.owner
        holders = [owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})]
        if isinstance(owner, nn.Module):
            holders += [owner._buffers, owner._parameters, owner._modules]
        slots += [(holder, attribute.name) for holder in holders if attribute.name in holder][:1]
    return slots


def _sign(value: Any, length: int | None) -> Any:
    version = value._version if isinstance(value, Tensor) and not value.is_inference() else None
    return version, fingerprint(value if length is None else value[:length])


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in content.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)
