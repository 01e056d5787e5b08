"""Remembers a project's attributes before each step, cheaply enough for every step, so that a failed one can be undone.

A survey, which is slow, lists where the attributes are, and is repeated only now and then. A snapshot copies what is
small. Of what is large it keeps a sign, and if that has changed it admits that it
cannot undo the step.
"""

import inspect
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ...core.lightning_internals import is_a, is_lightnings
from ...core.run.plain import generator_state, is_generator, set_generator_state
from .signs import Sign, WeightSigns, is_same, sampled_sign_of, sign_of, version_of
from .survey import Attribute, survey
from .values import SCALARS, is_ordinary_tensor

_LARGEST_COPIED_BYTES = 1 << 16
_LONGEST_COPIED = 64
_IMMUTABLE = frozenset(SCALARS)
_MISSING = object()
_DATA_ROOTS = ("loader", "val_loader", "datamodule.")
#: The packages whose objects show a run and do not steer it.
_ONLY_SHOW = ("litrig", "_io", "logging", "tqdm", "rich", "wandb")


class Layout:
    """Lists where the attributes under some roots are stored.

    Args:
        roots: Returns the objects to follow, by name.
        module: The module, whose parameters are watched and not copied.
    """

    def __init__(self, roots: Callable[[], Mapping[str, object]], module: nn.Module) -> None:
        self.weights = WeightSigns(module)
        self._survey = lambda: survey(roots(), set(map(id, self.weights.weights)))
        found = self._survey()
        self._paths = set(found.values)
        self._objects = {path: attribute.value for path, attribute in found.objects.items()}
        attributes = [*found.values.items(), *found.objects.items()]
        #: The dict and key of each attribute that is stored in a dict, and the owner and name of each in ``__slots__``.
        self.entries = [(holder, one.name) for _, one in attributes if (holder := _holder(one)) is not None]
        self.slots = [(one.owner, one.name) for _, one in attributes if _is_in_slot(one)]
        #: For each attribute that holds data: a function that gets it, and whether it is part of a dataset.
        self.data = [
            (getter, path.startswith(_DATA_ROOTS) or isinstance(one.owner, Dataset))
            for path, one in found.values.items()
            if (getter := _getter(one))
        ]
        #: The dicts that may get new keys, and the lists that may get new items.
        holders = [one for one in self._objects.values() if not is_a(one, "Trainer") and not isinstance(one, Tensor)]
        dicts = [one if isinstance(one, dict) else getattr(one, "__dict__", None) for one in holders]
        self.dicts = [one for one in dicts if isinstance(one, dict)]
        self.lists = [one for one in holders if isinstance(one, list)]
        self.parameters = [one for one in self._objects.values() if isinstance(one, nn.Parameter)]
        opened = {id(one.owner) for _, one in attributes}
        #: Libraries' objects that the survey does not look into, and whose state a user's hook may save.
        self.closed = [
            one
            for path, one in self._objects.items()
            if id(one) not in opened and not path.startswith(_DATA_ROOTS) and _may_hold_state(one)
        ]
        #: By id: a value that is too large to copy, with its length and its sign when it was first seen.
        self.large: dict[int, tuple[Any, int | None, Sign]] = {}

    def is_current(self) -> bool:
        """Returns whether no attribute has come that the snapshots would have missed."""
        found = self._survey()
        has_same_objects = all(self._objects.get(path) is one.value for path, one in found.objects.items())
        return has_same_objects and self._paths.issuperset(found.values)


class Snapshot:
    """Holds what a layout's attributes are at one moment."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._values = [holder.get(key, _MISSING) for holder, key in layout.entries]
        self._dict_sizes = list(map(len, layout.dicts))
        self._requires_grad = [weight.requires_grad for weight in layout.parameters]
        self._closed = list(map(_surface, layout.closed))
        self._undo: list[Callable[[], object]] = [partial(_refill, items, list(items)) for items in layout.lists]
        for owner, name in layout.slots:
            self._undo.append(partial(object.__setattr__, owner, name, getattr(owner, name, None)))
        self._checks: list[Callable[[], bool]] = []
        self._tensors: list[Tensor] = []
        self._large: dict[int, tuple[Any, int | None, Sign]] = {}
        for get, is_dataset in layout.data:
            if type(value := get()) not in _IMMUTABLE:
                self._keep(value, is_dataset)
        layout.large = self._large  # so that values which are gone are let go
        self._copies = [torch.empty_like(tensor) for tensor in self._tensors]
        if self._tensors:
            torch._foreach_copy_(self._copies, self._tensors)

    def _keep(self, value: Any, is_dataset: bool) -> None:
        """Prepares to undo what may be done to the value in place."""
        if isinstance(value, Tensor):
            if is_ordinary_tensor(value) and value.nbytes <= _LARGEST_COPIED_BYTES:
                self._tensors.append(value.detach())
                self._undo.append(partial(setattr, value, "data", self._tensors[-1]))
            elif is_ordinary_tensor(value):
                self._watch(value, is_dataset)
        elif isinstance(value, np.ndarray):
            if value.nbytes > _LARGEST_COPIED_BYTES:
                self._watch(value, is_dataset)
            elif value.flags.writeable:
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, list | tuple | dict | set | deque):
            self._keep_container(value, is_dataset)
        elif is_generator(value):
            self._undo.append(partial(set_generator_state, value, generator_state(value)))
        elif isinstance(getattr(value, "__dict__", None), dict) and not callable(value):
            self._undo.append(partial(_refill, vars(value), dict(vars(value))))

    def _keep_container(self, container: Any, is_dataset: bool) -> None:
        if len(container) > _LONGEST_COPIED:
            self._watch(container, is_dataset)
            return
        is_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            self._undo.append(partial(_refill, container, dict(container) if is_dict else list(container)))
        for item in container.values() if is_dict else container:
            if type(item) not in _IMMUTABLE:
                self._keep(item, is_dataset)

    def _watch(self, value: Any, is_dataset: bool) -> None:
        """A large value must be as it was when it was first seen. A long list may have grown, and is cut back."""
        length = len(value) if isinstance(value, list) else None

        def sign(length: int | None) -> Sign:
            return (sampled_sign_of if is_dataset else sign_of)(value if length is None else value[:length])

        self._large[id(value)] = self._layout.large.get(id(value)) or (value, length, sign(length))
        _, first_length, first_sign = self._large[id(value)]
        self._checks.append(lambda: is_same(first_sign, sign(first_length)))
        if length is not None:
            self._checks.append(lambda: len(value) >= length)
            tail = slice(length - _LONGEST_COPIED, None)
            self._undo.append(partial(value.__setitem__, tail, value[tail]))

    @torch.no_grad()
    def put_back(self) -> bool:
        """Returns whether everything is now as it was."""
        layout = self._layout
        if self._closed != list(map(_surface, layout.closed)) or not all(check() for check in self._checks):
            return False
        for holder, size in zip(layout.dicts, self._dict_sizes, strict=True):
            for added in list(holder)[size:]:
                del holder[added]
        for (holder, key), value in zip(layout.entries, self._values, strict=True):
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


def _holder(attribute: Attribute) -> dict[Any, Any] | None:
    owner = attribute.owner
    holders = [owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})]
    if isinstance(owner, nn.Module):
        holders += [owner._buffers, owner._parameters, owner._modules]
    return next((holder for holder in holders if attribute.name in holder), None)


def _is_in_slot(attribute: Attribute) -> bool:
    return inspect.ismemberdescriptor(getattr(type(attribute.owner), str(attribute.name), None))


def _getter(attribute: Attribute) -> Callable[[], Any] | None:
    if (holder := _holder(attribute)) is not None:
        return partial(holder.get, attribute.name)
    if isinstance(attribute.owner, list | tuple):
        return lambda: next(iter(attribute.owner[attribute.name : attribute.name + 1]), None)
    return partial(getattr, attribute.owner, attribute.name, None) if _is_in_slot(attribute) else None


def _may_hold_state(value: Any) -> bool:
    is_output = type(value).__module__.partition(".")[0] in _ONLY_SHOW or is_lightnings(type(value))
    is_followed_elsewhere = isinstance(value, Tensor | Dataset | DataLoader | torch.optim.Optimizer)
    is_code = inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type)
    return isinstance(getattr(value, "__dict__", None), dict) and not (is_output or is_followed_elsewhere or is_code)


def _surface(value: Any) -> list[Any]:
    """Returns what shows whether an object's own attributes, or the items of its lists, have changed."""
    parts = list(vars(value).values())
    parts += [item for part in parts if isinstance(part, list) for item in (len(part), *part[:_LONGEST_COPIED])]
    return [
        part if type(part) in _IMMUTABLE else (id(part), isinstance(part, Tensor) and version_of(part))
        for part in parts
    ]


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in content.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)
