"""Tells data from other objects, and measures, fingerprints, copies and overwrites it.

Data means what a checkpoint can hold: numbers, text, tensors, arrays, random generators, and containers of those.
Large values are judged by a sample, so that the cost does not grow with a dataset.
"""

import copy
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core.run.checkpoint import class_path
from ...core.run.plain import (
    generator_state,
    is_convertible,
    is_generator,
    is_record,
    loaded_class,
    set_generator_state,
    to_plain,
)

SCALARS = (bool, int, float, str, type(None))
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
#: A value up to this many bytes is compared and copied whole.
SMALL = 1 << 20
_SAMPLED_ITEMS = 32
_SAMPLED_NUMBERS = 512
_DEEPEST = 6


def _sample(container: Any) -> list[Any]:
    """Returns all items of a short container and some of a long one. A dict's are its (key, value) pairs."""
    items = container.items() if isinstance(container, dict) else container
    if len(items) <= 2 * _SAMPLED_ITEMS:
        return list(items)
    if isinstance(items, list | tuple):
        return [*items[:: len(items) // _SAMPLED_ITEMS], items[-1]]
    last = () if isinstance(items, set | frozenset) else islice(reversed(items), _SAMPLED_ITEMS)
    return [*islice(items, _SAMPLED_ITEMS), *last]


def _is_rebuildable_record(value: object) -> bool:
    kind = type(value)
    return hasattr(value, "__dict__") and is_record(kind) and loaded_class(class_path(kind)) is kind


def is_ordinary_tensor(value: object) -> bool:
    """Returns whether this is a dense tensor with values, and not a sharded, sparse or lazy one."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)


def is_data(value: Any, with_records: bool = False, depth: int = 0) -> bool:
    """``with_records`` also admits instances of dataclasses and of the user's simple classes."""
    if type(value) in SCALARS:
        return True
    if isinstance(value, Tensor):
        # In a container, a parameter is a reference to part of a network.
        return is_ordinary_tensor(value) and not (depth and isinstance(value, nn.Parameter))
    if depth > _DEEPEST:
        return False
    if isinstance(value, CONTAINERS):
        return all(is_data(item, with_records, depth + 1) for item in _sample(value))
    if is_convertible(value):
        return with_records or not (depth and is_generator(value))
    return with_records and _is_rebuildable_record(value) and is_data(vars(value), True, depth + 1)


def size_of(value: Any, depth: int = 0) -> int:
    """Estimates the bytes of a value."""
    if isinstance(value, Tensor):
        return value.nbytes if is_ordinary_tensor(value) else 0
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, CONTAINERS) and len(value) and depth <= _DEEPEST:
        sample = _sample(value)
        return sum(size_of(item, depth + 1) for item in sample) * len(value) // len(sample)
    return len(value) if isinstance(value, str | bytes) else 8


def fingerprint(value: Any, depth: int = 0) -> Any:
    """Returns something small that is equal for equal values."""
    if type(value) in SCALARS:
        return repr(value)
    if isinstance(value, Tensor) and is_data(value, depth=depth):
        return _tensor_fingerprint(value.detach())
    if isinstance(value, np.ndarray) and is_convertible(value):
        return _array_fingerprint(value)
    if is_generator(value):
        return fingerprint(to_plain(generator_state(value))[0])
    if depth <= _DEEPEST and isinstance(value, CONTAINERS):
        sample = _sample(value)
        scalars = chain.from_iterable(sample) if isinstance(value, dict) else sample
        is_flat = not isinstance(value, set | frozenset) and all(type(item) in SCALARS for item in scalars)
        whole = zlib.crc32(repr(value).encode()) if is_flat and len(sample) < len(value) <= 1 << 14 else None
        return type(value).__name__, len(value), whole, *(fingerprint(item, depth + 1) for item in sample)
    if depth <= _DEEPEST and _is_rebuildable_record(value):
        return fingerprint(vars(value), depth + 1)
    return repr(value) if is_convertible(value) and not isinstance(value, Tensor) else type(value).__name__


def _tensor_fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.nbytes > SMALL:
        places = torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLED_NUMBERS | 1, device=tensor.device)
        sample = tensor[torch.unravel_index(places, tensor.shape)]
    else:
        sample = tensor.flatten()
    content = sample.resolve_conj().to("cpu", copy=True, memory_format=torch.contiguous_format)
    checksum = zlib.crc32(content.view(torch.uint8).numpy().data) if content.numel() else 0
    return tuple(tensor.shape), str(tensor.dtype), checksum


def _array_fingerprint(array: np.ndarray) -> tuple[Any, ...]:
    if array.nbytes <= SMALL:
        return array.shape, zlib.crc32(array.tobytes())
    if not array.flags.writeable:
        return (array.shape,)  # such as a memory map, which would have to be read from the disk
    return array.shape, zlib.crc32(array.flat[:: array.size // _SAMPLED_NUMBERS | 1].tobytes())


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Returns a copy of some data in which each tensor has gone through ``change``."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = map_tensors(item, change)
        return copied
    if isinstance(value, list | deque | tuple):
        items = [item if type(item) in SCALARS else map_tensors(item, change) for item in value]
        if isinstance(value, tuple):
            return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
        return deque(items, value.maxlen) if isinstance(value, deque) else items
    if _is_rebuildable_record(value):
        copied = copy.copy(value)
        vars(copied).update(map_tensors(vars(value), change))
        return copied
    if isinstance(value, np.random.Generator):
        return np.random.Generator(copy.deepcopy(value.bit_generator))  # Gym's subclass cannot be copied under NumPy 2
    return copy.deepcopy(value) if is_convertible(value) or isinstance(value, set) else value


def copy_of(value: Any) -> Any:
    return map_tensors(value, lambda tensor: tensor.detach().clone())


def overwrite(target: Any, value: Any) -> bool:
    """Gives ``target`` the content of ``value`` in place, so that all references to it see that. False if it cannot."""
    if isinstance(target, Tensor) and isinstance(value, Tensor):
        if target.shape == value.shape and target.dtype == value.dtype and 0 not in target.stride():
            target.data.copy_(value)
        else:
            target.data = value.to(target.device, copy=True)
    elif isinstance(target, np.ndarray) and isinstance(value, np.ndarray):
        if target.shape != value.shape or not target.flags.writeable:
            return False
        target[...] = value
    elif is_generator(target) and is_generator(value):
        set_generator_state(target, generator_state(value))
    elif isinstance(target, dict) and isinstance(value, Mapping):
        target.clear()
        for key, item in value.items():
            target[key] = item
    elif isinstance(target, list | deque | set) and isinstance(value, CONTAINERS):
        target.clear()
        target.update(value) if isinstance(target, set) else target.extend(value)
    else:
        return False
    return True
