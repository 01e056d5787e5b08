"""Turns any value into tensors and plain containers, which ``torch.load(weights_only=True)`` reads, and back.

Each value becomes its most natural plain form: a NumPy scalar a number, an enum its value, a dataclass a mapping whose
items are also attributes. Other programs can use that as it is. A list of conversions, kept beside it, says where each
stood and what it was.

Converting back imports nothing that the file names and calls no constructor of a user's. It makes only the types
listed here, and dataclasses, enums, named tuples and simple classes that the program has already loaded.
"""

import argparse
import dataclasses
import datetime
import enum
import random
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from .checkpoint import class_path

#: The keys that lead to a value, its kind, and what else is needed to rebuild it.
Conversion = tuple[list[Any], str, Any]

_SCALARS = (bool, int, float, complex, str, type(None))
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_LONG_LIST = 256  # torch's safe unpickler is written in Python, and takes a microsecond for each number
_DEEPEST = 24


@dataclasses.dataclass
class Unreadable:
    """Stands for an object that only code could rebuild. :func:`revive` takes it from a live twin."""

    class_path: str
    attributes: dict[str, Any]


@cache
def is_installed(module_name: str) -> bool:
    """Returns whether a module belongs to Python or to an installed library, rather than to the user's project."""
    if module_name.partition(".")[0] in sys.stdlib_module_names - {"__main__"} | {"litrig"}:
        return True
    file = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    return "site-packages" in file.parts or "dist-packages" in file.parts or file.is_relative_to(_STDLIB)


_STDLIB = sysconfig.get_path("stdlib")


def is_convertible(value: object) -> bool:
    """Returns whether a value that is no container comes back from a checkpoint as it was."""
    import torch

    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufcSU"
    kinds = (bytes, range, enum.Enum, PurePath, datetime.timedelta, datetime.datetime)
    return isinstance(value, (*_SCALARS, *kinds, torch.Tensor, torch.dtype, torch.device)) or is_generator(value)


def is_generator(value: object) -> bool:
    import torch

    is_seedable = not isinstance(value, random.SystemRandom)
    return is_seedable and isinstance(
        value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random
    )


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
    return generator


def to_plain(value: Any) -> tuple[Any, list[Conversion]]:
    """Returns the plain form, which shares its tensors with the value, and the conversions, innermost first."""
    conversions: list[Conversion] = []
    open_ids: set[int] = set()

    def convert(value: Any, keys: list[Any]) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in open_ids or len(keys) > _DEEPEST:
            conversions.append((keys, "object", class_path(type(value))))
            return {}
        plain, kind, detail = _one_level(value)
        open_ids.add(id(value))
        if isinstance(plain, dict):
            items = {key: convert(item, [*keys, key]) for key, item in plain.items()}
            if kind is None and isinstance(plain, OrderedDict):
                items = OrderedDict(items)
                vars(items).update(vars(plain))  # a state dict's _metadata
            plain = _with_attributes(items) if kind in _RECORDS else items
        elif type(plain) in (list, tuple):
            plain = type(plain)(convert(item, [*keys, place]) for place, item in enumerate(plain))
        open_ids.discard(id(value))
        if kind is not None:
            conversions.append((keys, kind, detail))
        return plain

    return convert(value, []), conversions


_RECORDS = ("namespace", "simple namespace", "omegaconf", "mapping", "object")


def _with_attributes(items: dict[Any, Any]) -> OrderedDict[Any, Any]:
    """So that ``config.lr`` works too, in a module that ``load_from_checkpoint`` builds from the plain form."""
    record = OrderedDict(items)
    vars(record).update({key: item for key, item in items.items() if isinstance(key, str) and not hasattr(record, key)})
    return record


def _one_level(value: Any) -> tuple[Any, str | None, Any]:
    """Returns a value's plain form, whose items may need converting too, with its kind and the detail."""
    import torch

    kind = type(value)
    if isinstance(value, torch.Tensor | torch.dtype | torch.device | torch.Size):
        return value, None, None
    if kind is list and len(value) > _LONG_LIST and (numbers := _as_tensor(value)) is not None:
        return numbers, "numbers", None
    if kind in (list, tuple):
        return value, None, None
    if isinstance(value, enum.Enum):
        return value.value, "enum", [class_path(kind), value.name]
    if isinstance(value, np.ndarray | np.generic) and is_convertible(value):
        return _numpy_to_plain(value)
    if is_generator(value):
        return _generator_to_plain(value)
    if kind.__module__.startswith("omegaconf.") and hasattr(value, "_content"):
        resolved = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True, throw_on_missing=False)
        return resolved, "omegaconf", None
    if isinstance(value, Mapping):
        return _mapping_to_plain(value)
    if isinstance(value, tuple):
        return tuple(value), "named tuple", class_path(kind)
    for base, name, plain in _SIMPLE_KINDS:
        if isinstance(value, base):
            return plain(value), name, getattr(value, "maxlen", None)
    if isinstance(value, Unreadable):
        return value.attributes, "object", value.class_path
    return _object_to_plain(value), "object", class_path(kind)


_SIMPLE_KINDS: list[tuple[type, str | None, Callable[[Any], Any]]] = [
    (PurePath, "path", str),
    (bytes, "bytes", list),
    (set, "set", list),
    (frozenset, "frozenset", list),
    (deque, "deque", list),
    (range, "range", lambda value: [value.start, value.stop, value.step]),
    (datetime.timedelta, "timedelta", datetime.timedelta.total_seconds),
    (datetime.datetime, "datetime", datetime.datetime.isoformat),
    (argparse.Namespace, "namespace", vars),
    (SimpleNamespace, "simple namespace", vars),
    (list, None, list),
    (str, None, str.__str__),
    (int, None, int),
    (float, None, float),
]


def _as_tensor(values: list[Any]) -> Any:
    import torch

    kinds = set(map(type, values))
    if kinds == {float} or (kinds == {int} and max(map(abs, values)) < 2**63):
        return torch.from_numpy(np.array(values))
    return None


def _numpy_to_plain(value: Any) -> tuple[Any, str, str]:
    import torch

    if isinstance(value, np.generic):
        return value.item(), "numpy scalar", value.dtype.str
    is_text = value.dtype.kind in "SU"
    plain = value.tolist() if is_text else torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
    return plain, "numpy array", value.dtype.str


def _generator_to_plain(value: Any) -> tuple[Any, str, str]:
    if isinstance(value, np.random.Generator):
        return generator_state(value), "generator", "numpy"
    if isinstance(value, np.random.RandomState):
        return generator_state(value), "generator", "numpy legacy"
    return generator_state(value), "generator", "python" if isinstance(value, random.Random) else str(value.device)


def _mapping_to_plain(value: Mapping[Any, Any]) -> tuple[Any, str | None, Any]:
    def is_plain_key(key: object) -> bool:
        return type(key) in _SCALARS or (type(key) is tuple and all(map(is_plain_key, key)))

    if not all(map(is_plain_key, value)):
        return [list(item) for item in value.items()], "pairs", None
    if type(value) in (dict, OrderedDict):
        return value, None, None
    if isinstance(value, defaultdict):
        return dict(value), "defaultdict", getattr(value.default_factory, "__name__", None)
    return dict(value), "counter" if isinstance(value, Counter) else "mapping", None


def _object_to_plain(value: Any) -> dict[str, Any]:
    """Returns the attributes worth keeping. Networks, optimizers and libraries' objects keep only their class."""
    import torch

    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    is_part = isinstance(value, type | torch.nn.Module | torch.optim.Optimizer | torch.utils.data.Dataset)
    is_scheduler = isinstance(value, torch.optim.lr_scheduler.LRScheduler)
    if is_scheduler or not (is_part or is_installed(type(value).__module__)):
        return dict(getattr(value, "__dict__", {}))
    return {}


def from_plain(plain: Any, conversions: list[Conversion]) -> Any:
    """Undoes :func:`to_plain`, in place where it can."""

    def rebuilt(node: Any, keys: list[Any], kind: str, detail: Any) -> Any:
        if not keys:
            return _rebuild(node, kind, detail)
        items = list(node) if isinstance(node, tuple) else node
        items[keys[0]] = rebuilt(node[keys[0]], keys[1:], kind, detail)
        return tuple(items) if isinstance(node, tuple) else items

    for conversion in conversions:
        plain = rebuilt(plain, *conversion)
    return plain


_REBUILDERS: dict[str, Callable[[Any, Any], Any]] = {
    "numbers": lambda plain, _: plain.tolist(),
    "numpy scalar": lambda plain, dtype: np.dtype(dtype).type(plain),
    "numpy array": lambda plain, dtype: np.array(plain if isinstance(plain, list | str) else plain.numpy(), dtype),
    "pairs": lambda plain, _: dict(plain),
    "defaultdict": lambda plain, factory: defaultdict(_FACTORIES.get(factory), plain),
    "counter": lambda plain, _: Counter(plain),
    "mapping": lambda plain, _: _with_attributes(plain),
    "path": lambda plain, _: Path(plain),
    "bytes": lambda plain, _: bytes(plain),
    "set": lambda plain, _: set(plain),
    "frozenset": lambda plain, _: frozenset(plain),
    "deque": deque,
    "range": lambda plain, _: range(*plain),
    "timedelta": lambda plain, _: datetime.timedelta(seconds=plain),
    "datetime": lambda plain, _: datetime.datetime.fromisoformat(plain),
    "namespace": lambda plain, _: argparse.Namespace(**plain),
    "simple namespace": lambda plain, _: SimpleNamespace(**plain),
}


def _rebuild(plain: Any, kind: str, detail: Any) -> Any:
    if kind in _REBUILDERS:
        return _REBUILDERS[kind](plain, detail)
    if kind == "generator":
        return set_generator_state(_new_generator(plain, detail), plain)
    if kind == "omegaconf":
        return _to_omegaconf(plain)
    loaded: Any = loaded_class(detail[0] if kind == "enum" else detail)
    if kind == "enum":
        return loaded.__members__.get(detail[1], plain) if isinstance(loaded, enum.EnumType) else plain
    if kind == "named tuple":
        return tuple.__new__(loaded, plain) if hasattr(loaded, "_fields") and issubclass(loaded, tuple) else plain
    if loaded is None or not is_record(loaded):
        return Unreadable(detail, dict(plain))
    made = object.__new__(loaded)
    for name, item in plain.items():
        object.__setattr__(made, name, item)
    return made


def _new_generator(state: Any, library: str) -> Any:
    import torch

    if library.startswith("numpy"):
        bits = getattr(np.random, next(name for name in _BIT_GENERATORS if name == state["bit_generator"]))()
        return np.random.Generator(bits) if library == "numpy" else np.random.RandomState(bits)
    return random.Random() if library == "python" else torch.Generator(library)


def _to_omegaconf(plain: Any) -> Any:
    def bare(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: bare(item) for key, item in node.items()}
        # An interpolation could call a resolver. The saved values are resolved already, so any "${" is text.
        text = node.replace("${", "\\${") if isinstance(node, str) else node
        return [bare(item) for item in node] if isinstance(node, list) else text

    if "omegaconf" not in sys.modules:
        return plain
    return sys.modules["omegaconf"].OmegaConf.create(bare(plain), flags={"allow_objects": True})


def loaded_class(path: str) -> type | None:
    """Finds a class by its path among the modules that are loaded, and never imports one."""
    parts = path.split(".")
    for split in range(len(parts) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(parts[:split]))
        for name in parts[split:]:
            found = getattr(found, "__dict__", {}).get(name)
        if isinstance(found, type) and class_path(found) == path:
            return found
    return None


def is_record(kind: type) -> bool:
    """Returns whether an instance is nothing but its attributes, so that making or dropping one runs no code."""
    is_simple = dataclasses.is_dataclass(kind) or not any(is_installed(base.__module__) for base in kind.__mro__[:-1])
    has_setters = any(isinstance(member, property) and member.fset for member in vars(kind).values())
    return is_simple and kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and not has_setters


def revive(saved: Any, live: Any) -> Any:
    """Returns ``saved`` with each :class:`Unreadable` replaced by the object at the same place in ``live``.

    That object gets the saved attributes. This is how a scheduler keeps its function, or the scheduler inside it.
    """
    if isinstance(saved, Unreadable) and live is not None:
        attributes = getattr(live, "__dict__", {})
        for name, item in saved.attributes.items():
            attributes[name] = revive(item, attributes.get(name))
        return live
    if type(saved) in (dict, OrderedDict):
        for key, item in saved.items():
            saved[key] = revive(item, live.get(key) if isinstance(live, Mapping) else None)
    elif type(saved) in (list, tuple) and isinstance(live, list | tuple) and len(live) == len(saved):
        return type(saved)(map(revive, saved, live))
    elif type(saved) is type(live) and hasattr(saved, "__dict__") and is_record(type(saved)):
        revive(vars(saved), vars(live))
    return saved


def unreadable_in(value: Any) -> list[str]:
    """Returns the classes of the :class:`Unreadable` values in nested containers."""
    if isinstance(value, Unreadable):
        return [value.class_path]
    if isinstance(value, type) and issubclass(value, Unreadable):  # it stands in for a class or a function
        return [value.__name__]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [name for item in items for name in unreadable_in(item)]
