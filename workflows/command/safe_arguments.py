"""Checks that the arguments which a checkpoint has for a class choose no code to run.

The parser imports and constructs what a value names: a ``class_path`` at any depth, also inside a string of YAML; and,
for an argument that takes an object, a string that is an import path or the name of a config file.
"""

import inspect
import os
import sys
from collections import abc
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from types import ModuleType, NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from jsonargparse import get_loader
from torch import nn, optim

from ...core.errors import UserError
from ...core.run.classes import known_object
from .signatures import parameters_of

_SCALARS = (str, int, float, bool, NoneType, PurePath, Enum)
_CONTAINERS = (list, tuple, set, dict, abc.Sequence, abc.Iterable, abc.Mapping)
#: What any argument may name, whatever its annotation. A loaded class such as subprocess.Popen is none of these.
_MODEL_PARTS = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler)
#: Stands for an argument whose annotation is not known, and which may therefore take any object.
_UNKNOWN = inspect.Parameter("unknown", inspect.Parameter.KEYWORD_ONLY, annotation=abc.Callable)


def require_safe(section: str, cls: type, arguments: Mapping[str, Any], source: str) -> None:
    """Refuses arguments from the checkpoint ``source`` that would make the parser run code of the file's choosing."""
    for name, value in arguments.items():
        for refused in _refused_names(cls, name, value):
            raise UserError(
                f"{source} names {refused!r} for --{section}.{name}. litrig imports nothing that only a checkpoint "
                f"names. If you trust it, give --{section}.{name} yourself."
            )


def _refused_names(cls: type, name: str, value: object) -> Iterator[str]:
    """Yields what one argument of a class names and may not."""
    yield from _refused_in(value, parameters_of(cls).get(name, _UNKNOWN))


def _refused_in(value: object, parameter: inspect.Parameter) -> Iterator[str]:
    if isinstance(value, str) and _takes_objects(parameter):
        if not _is_harmless_word(value, parameter) and not _is_allowed(known_object(value), parameter):
            yield value
    elif isinstance(value, str):
        yield from _refused_in_yaml(value, parameter)
    elif isinstance(value, Mapping) and "class_path" in value:
        yield from _refused_in_spec(value, parameter)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            # The parser reads a key such as "a.class_path" as two levels.
            yield from [str(item)] if "class_path" in str(key) else _refused_in(item, parameter)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _refused_in(item, parameter)


def _is_harmless_word(text: str, parameter: inspect.Parameter) -> bool:
    """A word with no dot is a choice among strings or among loaded subclasses, unless it names a file or a module."""
    takes_modules = ModuleType in _parts_of(parameter.annotation)
    return text.isidentifier() and not takes_modules and not os.path.exists(text)  # noqa: PTH110 (never raises)


def _refused_in_yaml(text: str, parameter: inspect.Parameter) -> Iterator[str]:
    try:
        content = get_loader("yaml")(text)
    except (yaml.YAMLError, ValueError):
        return
    if isinstance(content, dict | list):
        yield from _refused_in(content, parameter)


def _refused_in_spec(spec: Mapping[str, Any], parameter: inspect.Parameter) -> Iterator[str]:
    path = str(spec["class_path"])
    cls = known_object(path)
    if not (isinstance(cls, type) and _is_allowed(cls, parameter)):
        yield path
        return
    for key, content in spec.items():
        if key in ("init_args", "dict_kwargs") and isinstance(content, Mapping):
            for name, value in content.items():
                yield from _refused_names(cls, name, value)
        elif key != "class_path" and content is not None:
            yield str(content)


def _is_allowed(found: object, parameter: inspect.Parameter) -> bool:
    """Allows a subclass of the argument's own type, a part of a model, and a function of ``torch.nn.functional``."""
    if isinstance(found, type):
        # Python's own classes, such as object, say nothing about what an argument is for.
        bases = [base for base in found.__mro__ if base.__module__.partition(".")[0] not in sys.stdlib_module_names]
        return issubclass(found, _MODEL_PARTS) or any(part in bases for part in _parts_of(parameter.annotation))
    name = getattr(found, "__name__", "_")
    return inspect.isroutine(found) and not name.startswith("_") and vars(nn.functional).get(name) is found


def _parts_of(annotation: object) -> Iterator[object]:
    """Yields an annotation and every type inside it."""
    yield annotation
    for argument in get_args(annotation):
        yield from _parts_of(argument)


def _takes_objects(parameter: inspect.Parameter) -> bool:
    """Returns whether the parser may read a string for this argument as an import path or a config file."""
    if parameter.annotation is not parameter.empty:
        return not _is_plain(parameter.annotation)
    # The parser then goes by the type of the default.
    return parameter.default is not parameter.empty and not _is_plain(type(parameter.default))


def _is_plain(annotation: object) -> bool:
    origin = get_origin(annotation) or annotation
    if origin in (Any, Literal, Ellipsis, os.PathLike):
        return True
    if origin in _CONTAINERS or get_origin(annotation) in (Union, UnionType):
        return all(map(_is_plain, get_args(annotation)))
    return isinstance(origin, type) and issubclass(origin, _SCALARS)
