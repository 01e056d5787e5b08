"""Lists the options that a command gives, without importing any class that they name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .preset_files import is_inline, read_flat

CONFIG_FLAGS = ("--config", "-c")
_CLASS_SECTIONS = ("model", "data")


@dataclass(frozen=True)
class Option:
    """One value of a command."""

    #: Such as model.lr. ``--model CLASS`` is model.class_path, and a word that follows no flag has no name.
    name: str
    #: The text that was typed, or a config's value. It is None where a flag has none.
    value: object
    #: The config that has the value, or None if it was typed.
    config: str | None = None


def read_options(args: Sequence[str]) -> list[Option]:
    """Returns the options in the order in which they apply, with each config's values in its place."""
    options = []
    for name, value in _flags_and_values(args):
        if value is not None and name == "config":
            options += _from_config(value, "")
        elif value is not None and name in _CLASS_SECTIONS and _is_config(value):
            options += _from_config(value, f"{name}.")
        else:
            options.append(Option(_plain_name(name), value))
    return options


def last_value(options: Sequence[Option], name: str) -> str | None:
    """Returns the value that is in force for an option that takes text."""
    values = [option.value for option in options if option.name == name and option.value is not None]
    return str(values[-1]) if values else None


def _flags_and_values(args: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    waiting = ["--config" if arg in CONFIG_FLAGS else arg for arg in args]
    while waiting:
        arg = waiting.pop(0)
        name, equals, value = arg.removeprefix("--").partition("=")
        if not arg.startswith("--"):
            yield "", arg
        elif equals:
            yield name, value
        else:
            yield name, waiting.pop(0) if waiting and not waiting[0].startswith("--") else None


def _is_config(value: str) -> bool:
    return is_inline(value) or (value.endswith((".yaml", ".yml", ".json")) and Path(value).is_file())


def _from_config(config: str, prefix: str) -> list[Option]:
    options = [Option(_plain_name(prefix + name), value, config) for name, value in read_flat(config).items()]
    # A file may name a class below that class's arguments.
    return sorted(options, key=lambda option: not option.name.endswith(".class_path"))


def _plain_name(name: str) -> str:
    return f"{name}.class_path" if name in _CLASS_SECTIONS else name.replace("init_args.", "")
