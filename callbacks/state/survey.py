"""Lists the attributes that can be reached from some objects, each under a path such as ``module.drop.p``."""

import dataclasses
import inspect
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from ...core.lightning_internals import BOOKKEEPING, HYPERPARAMETERS, is_a
from ...core.run.plain import is_installed
from .values import CONTAINERS, is_data, is_ordinary_tensor

#: A longer container is one value, and is not looked into item by item.
_LONGEST_OPENED = 64
_DEEPEST = 32
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_OPTIMIZER_INTERNALS = frozenset({"state", "param_groups", "defaults"})
_LOADER_INTERNALS = frozenset({"_iterator", "_get_iterator", "_IterableDataset_len_called", "worker_init_fn"})
#: Of a library's stream, whose own state_dict has the rest, only what ``set_epoch`` sets.
_STREAM_ATTRIBUTES = ("epoch", "_epoch")
_TRAINER_ATTRIBUTES = (
    *("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches", "limit_val_batches"),
    *("val_check_interval", "val_check_batch", "check_val_every_n_epoch"),
)


@dataclass
class Attribute:
    """One attribute of an object, or one item of a container."""

    owner: Any
    owner_path: str
    name: Any
    value: Any


@dataclass
class Survey:
    #: The attributes that hold data.
    values: dict[str, Attribute] = field(default_factory=dict)
    #: Those that hold another object: a layer, a transform, a function.
    objects: dict[str, Attribute] = field(default_factory=dict)
    #: What kind of object each of those is. A change here is a change of structure.
    kinds: dict[str, str] = field(default_factory=dict)


def survey(roots: Mapping[str, object], weights: Collection[int] = ()) -> Survey:
    """Walks breadth first from the roots. ``weights`` are the ids of parameters whose values are saved elsewhere."""
    found = Survey()
    # A project that is installed like a library is still the user's.
    own_packages = {_package(root) for root in roots.values() if isinstance(root, nn.Module)} - {"torch", "litrig"}
    seen: set[int] = set()
    queue = deque((Attribute(None, "", name, root), name, 0) for name, root in roots.items())
    while queue:
        attribute, path, depth = queue.popleft()
        value = attribute.value
        if isinstance(value, nn.Parameter):
            if id(value) not in seen and is_ordinary_tensor(value):
                found.objects[path] = attribute
                found.values[f"{path}.requires_grad"] = Attribute(value, path, "requires_grad", value.requires_grad)
                if id(value) not in weights:
                    found.values[path] = attribute
            seen.add(id(value))
        elif depth and _is_value(attribute):
            found.values[path] = attribute
        else:
            found.objects[path] = attribute
            found.kinds[path] = _kind(value)
            if id(value) not in seen and depth < _DEEPEST:
                seen.add(id(value))
                for name, part in _parts(value, own_packages, is_root=depth == 0):
                    queue.append((Attribute(value, path, name, part), f"{path}.{name}", depth + 1))
    return found


def assign(owner: Any, name: Any, value: Any) -> None:
    """Sets an attribute that :func:`survey` found, without running the owner's ``__setattr__``."""
    if isinstance(owner, dict | list):
        owner[name] = value
    elif isinstance(owner, nn.Module) and name in owner._buffers:
        owner._buffers[name] = value
    elif isinstance(owner, nn.Module) and name in owner._parameters:
        owner._parameters[name] = value
    elif isinstance(owner, nn.Module) and name in owner._modules:
        owner._modules[name] = value
    elif not isinstance(owner, tuple):
        object.__setattr__(owner, name, value)


def remove(owner: Any, name: Any) -> None:
    if isinstance(owner, dict) or name in getattr(owner, "__dict__", ()):
        del (owner if isinstance(owner, dict) else vars(owner))[name]


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _slots(kind: type) -> list[str]:
    bases = [vars(base) for base in kind.__mro__ if vars(base).get("__slots__")]
    return [name for members in bases for name, member in members.items() if inspect.ismemberdescriptor(member)]


def _is_value(attribute: Attribute) -> bool:
    if attribute.name == HYPERPARAMETERS:
        return False  # one by one, so that a hyperparameter that training changes does not bring back the others
    value = attribute.value
    return (isinstance(value, CONTAINERS) and len(value) > _LONGEST_OPENED) or is_data(value)


def _kind(value: Any) -> str:
    if isinstance(value, partial):
        return f"{_kind(value.func)}{[item for item in (*value.args, *value.keywords.items()) if is_data(item)]}"
    if inspect.isroutine(value) or isinstance(value, type):
        code = getattr(value, "__code__", None)
        # Every lambda has the same name.
        return getattr(value, "__qualname__", "function") + (f" at line {code.co_firstlineno}" if code else "")
    return type(value).__name__ + (f" of {len(value)}" if isinstance(value, CONTAINERS) else "")


def _parts(value: Any, own_packages: Collection[str], is_root: bool) -> Iterable[tuple[Any, Any]]:
    """Returns the attributes to look at. Most objects of libraries, such as files and loggers, have none."""
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, dict):
        return [(key, item) for key, item in value.items() if isinstance(key, str | int)]
    if is_a(value, "Trainer"):
        return [(name, vars(value)[name]) for name in _TRAINER_ATTRIBUTES if is_root and name in vars(value)]
    if inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type):
        return []
    is_users = not is_installed(type(value).__module__) or _package(value) in own_packages
    attributes = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in BOOKKEEPING}
    if is_users:
        attributes |= {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}
    if isinstance(value, nn.Module):
        own = {name: item for name, item in attributes.items() if name not in _MODULE_INTERNALS}
        # DDP's first step leaves the class's own forward behind as an attribute, which changes nothing.
        forward = own.get("forward")
        if inspect.ismethod(forward) and forward.__func__ is inspect.getattr_static(type(value), "forward"):
            del own["forward"]
        return [*value._modules.items(), *value._parameters.items(), *value._buffers.items(), *own.items()]
    if isinstance(value, torch.optim.Optimizer):
        return [(name, item) for name, item in attributes.items() if name not in _OPTIMIZER_INTERNALS and is_data(item)]
    if isinstance(value, DataLoader):
        # Lightning notes a loader's arguments under names such as __dataset.
        return [one for one in attributes.items() if one[0] not in _LOADER_INTERNALS and not one[0].startswith("__")]
    if isinstance(value, Dataset) and not is_users and hasattr(value, "state_dict"):
        return [(name, attributes[name]) for name in _STREAM_ATTRIBUTES if name in attributes]
    if is_a(value, "Logger", "ProgressBar") or (_package(value) == "litrig" and not is_root):
        return []
    # A library's callable object is a transform or a collator.
    is_part = isinstance(value, Dataset | Sampler | LRScheduler) or callable(value) or dataclasses.is_dataclass(value)
    is_settings = type(value).__name__ in ("Namespace", "SimpleNamespace") or hasattr(value, "to_diff_dict")
    # An environment, a wrapper or an action space of Gym or Gymnasium.
    is_gyms = hasattr(type(value), "np_random")
    return attributes.items() if is_root or is_users or is_part or is_settings or is_gyms else []
