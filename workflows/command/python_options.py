"""Turns the keyword arguments of ``workflows.fit`` and its siblings into a command line."""

import inspect
import json
import math
import os
from collections.abc import Mapping
from datetime import date, timedelta
from enum import Enum
from typing import Any

import numpy as np

from ...core.errors import UserError, require
from ...core.options import spell
from ...core.run.classes import known_object


class _NoTextFormError(TypeError):
    """The value is an object that no config can hold."""


class PythonOptions:
    """Holds options as command-line ``args``, and apart from them the Trainer's objects, which have no text form."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.args: list[str] = []
        self._trainer_objects: dict[str, Any] = {}
        for name, value in options.items():
            self._add(name, value)

    def _add(self, name: str, value: object) -> None:
        if isinstance(value, Mapping) and not _is_class_spec(value):
            # The class comes first, since it decides which other options there are.
            for key in sorted(value, key=lambda key: key != "class_path"):
                self._add(name if key == "class_path" else f"{name}.{key}", value[key])
        elif _has_text_form(value):
            self.args.append(f"--{name}={_as_text(value)}")
        elif name.startswith("trainer.") and name.count(".") == 1:
            self._trainer_objects[name.removeprefix("trainer.").removesuffix("+")] = value
            # The parser still checks the option's name, and makes the list's other items.
            if isinstance(value, list | tuple):
                self.args.append(f"--{name}={_as_text([item for item in value if _has_text_form(item)])}")
        else:
            raise UserError(
                f"{spell(name)} holds an object, and a run's config can hold only plain values and what can be "
                'imported. Give its class, or {"class_path": CLASS, "init_args": {...}}. To train objects that you '
                "have made, use workflows.trainer."
            )

    def with_objects(self, trainer_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the Trainer's parsed arguments with the caller's objects put back, each in its place."""
        arguments = dict(trainer_arguments)
        for name, value in self._trainer_objects.items():
            require(name in arguments, f"There is no --trainer.{name}.")
            if isinstance(value, list | tuple):
                parsed = list(arguments[name] or [])
                merged = [parsed.pop() if _has_text_form(item) else item for item in reversed(value)]
                # What is left comes from the config, to which "callbacks+" appends.
                arguments[name] = parsed + merged[::-1]
            else:
                arguments[name] = value
        return arguments


def _is_class_spec(value: Mapping[str, Any]) -> bool:
    return "class_path" in value and value.keys() <= {"class_path", "init_args", "dict_kwargs"}


def _has_text_form(value: object) -> bool:
    try:
        _as_text(value)
    except _NoTextFormError:
        return False
    return True


def _as_text(value: object) -> str:
    text = json.dumps(value, default=_plain_value)
    return json.loads(text) if text.startswith('"') else text


def _plain_value(value: object) -> object:
    """Returns what stands in a config for a value that JSON has no form for."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        minutes, seconds = divmod(math.ceil(value.total_seconds()), 60)
        hours, minutes = divmod(minutes, 60)
        days, hours = divmod(hours, 24)
        return f"{days:02d}:{hours:02d}:{minutes:02d}:{seconds:02d}"
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        path = f"{value.__module__}.{value.__name__}"
        if known_object(path) is not value:
            raise UserError(
                f"{value.__qualname__} cannot be imported, so a run's config cannot name it. Define it at the top "
                "level of a file, or use workflows.trainer."
            )
        return path
    raise _NoTextFormError
