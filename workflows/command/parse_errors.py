"""Says what is wrong with a command that the parser has refused.

jsonargparse's own message lists every alternative that it tried. So the command is checked again here, against the
parser's options and the classes' signatures, to find the one mistake that matters.
"""

import contextlib
import difflib
import pkgutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from ...core.errors import UserError, first_line
from ...core.options import spell
from ...core.run.checkpoint import class_path
from ...core.run.classes import import_class
from .command_line import Option
from .preset_files import preset_names
from .signatures import BASE_CLASSES, accepted_options, alternatives, our_classes, parameters_of

#: What hand-written loops call our options.
_ALIASES = {
    "learning_rate": "lr",
    "block_size": "context",
    "epochs": "max_epochs",
    "steps": "max_steps",
    "max_iters": "max_steps",
    "output_dir": "run_dir",
    "seed": "seed_everything",
}
_TYPE_NAMES: dict[object, str] = {int: "a whole number", float: "a number", bool: "true or false"}
#: LightningCLI's own options, which hold no value or take that of any class.
_NOT_CHECKED = ("print_config", "optimizer", "lr_scheduler")
#: Left out where the parser's own message is quoted. Nothing but that message's length depends on this wording.
_BOILERPLATE = ("Does not validate against", "Subtypes:", "Errors:", "Expected a <class 'NoneType'>", "Given value")


@contextlib.contextmanager
def user_errors_unwrapped() -> Iterator[None]:
    """Raises a constructor's own error, which jsonargparse buries in one about types."""
    try:
        yield
    except ValueError as error:
        if isinstance(error.__cause__, UserError | OSError) and not isinstance(error, UserError):
            raise UserError(str(error.__cause__)) from error
        raise


class MistakeFinder:
    """Goes through a refused command, and finds its first mistake.

    Args:
        verb: fit, validate, test or predict.
        fixed_options: The parser's options that depend on no choice of class, such as trainer.max_steps.
        fixed_classes: The class behind each section of those options.
    """

    def __init__(self, verb: str, fixed_options: Collection[str], fixed_classes: Mapping[str, type]) -> None:
        self._verb = verb
        self._fixed_options = {"config", *fixed_options} - set(BASE_CLASSES)
        self._classes = dict(fixed_classes)

    def explain(self, options: Sequence[Option], error: ArgumentError) -> str:
        """Returns the message for the user, which is the parser's own if none of our checks finds the cause."""
        for option in options:
            if mistake := self._check(option):
                return mistake
        lines = dict.fromkeys(line.strip(" -") for line in str(error).splitlines())
        parsers_own = " ".join(line for line in lines if line and not line.startswith(_BOILERPLATE))
        return self._missing(options) or f"{parsers_own} (`litrig {self._verb} --help` lists the options.)"

    def _check(self, option: Option) -> str | None:
        section, _, name = option.name.removesuffix("+").partition(".")
        if not option.name:
            is_preset = option.value in preset_names()
            return f"Give the preset as --config {option.value}." if is_preset else f"{option.value} follows no option."
        if section in BASE_CLASSES and name == "class_path":
            return self._choose_class(section, option)
        if section in BASE_CLASSES:
            return self._check_class_option(section, name, option)
        if section in _NOT_CHECKED:
            return None
        if section in self._classes and not name:
            return None  # a whole section, as JSON or as a file
        return self._check_fixed_option(section, name, option)

    def _choose_class(self, section: str, option: Option) -> str | None:
        path = str(option.value)
        if option.value is None:
            return None if option.config else f"--{section} needs a class, as MODULE.CLASS."
        try:
            self._classes[section] = import_class(path, BASE_CLASSES[section])
        except UserError as error:
            is_import_path = "." in path and all(part.isidentifier() for part in path.split("."))
            if section == "data" and (not is_import_path or Path(path).exists()):
                return f"--data names a class. For files, give --data.path {path}."
            return str(error)
        return None

    def _check_class_option(self, section: str, name: str, option: Option) -> str | None:
        cls = self._classes.get(section)
        flag = spell(option.name)
        if cls is None:
            return self._no_class() or f"{flag} comes before anything that names the {section}. Put --config first."
        argument = name.partition(".")[0]
        if argument != "dict_kwargs" and argument not in accepted_options(cls):
            return (
                f"{cls.__name__} has no {flag}.{self._suggestion(argument, section)} "
                f"See: litrig fit --{section}.help {class_path(cls)}"
            )
        return _wrong_value(cls, name, option)

    def _check_fixed_option(self, section: str, name: str, option: Option) -> str | None:
        typed = option.name.removesuffix("+")
        is_known = any(typed == known or typed.startswith(f"{known}.") for known in self._fixed_options)
        if is_known:
            return _wrong_value(self._classes[section], name, option) if section in self._classes else None
        if typed == "resume":
            return f"There is no {spell(typed)}: the same command goes on with the run."
        advice = self._suggestion(typed, section) or f" See: litrig {self._verb} --help"
        return f"There is no {spell(typed)}.{advice}"

    def _suggestion(self, typed: str, section: str) -> str:
        """Names the options that are spelled most like this one, in its own section if that has any."""
        known = set(self._fixed_options)
        for part in BASE_CLASSES:
            if part in self._classes:
                known |= {f"{part}.{name}" for name in accepted_options(self._classes[part])}
            else:
                known |= {f"{part}.{name}" for cls in our_classes(part) for name in parameters_of(cls)}
        name = _last_part(typed.replace("-", "_"))
        closest = difflib.get_close_matches(_ALIASES.get(name, name), set(map(_last_part, known)), n=1, cutoff=0.8)
        meant = sorted(option for option in known if _last_part(option) in closest)
        meant = [option for option in meant if option.startswith(f"{section}.")] or meant
        return f" Did you mean {' or '.join(map(spell, meant))}?" if meant else ""

    def _no_class(self) -> str | None:
        if self._verb == "fit":
            return None
        return "This checkpoint records no config. Give the --model and --data that it was trained with."

    def _missing(self, options: Sequence[Option]) -> str | None:
        if "model" not in self._classes:
            presets = "Give --config with a preset (`litrig presets` lists them) or a YAML file, or give --model."
            return self._no_class() or presets
        given = {".".join(option.name.split(".")[:2]) for option in options if option.value is not None}
        for section in [section for section in BASE_CLASSES if section in self._classes]:
            accepted = accepted_options(self._classes[section])
            for name, parameter in parameters_of(self._classes[section]).items():
                if parameter.default is not parameter.empty or name not in accepted or f"{section}.{name}" in given:
                    continue
                if (section, name) == ("data", "path"):
                    return "Give --data.path: a folder that `litrig prepare` made, or the raw files."
                return f"Give --{section}.{name}, which {self._classes[section].__name__} needs."
        return None


def _last_part(option: str) -> str:
    return option.rpartition(".")[2]


def _wrong_value(cls: type, name: str, option: Option) -> str | None:
    """Checks a value against the annotation of the class's argument ``name``."""
    flag = spell(option.name)
    if option.value is None:
        return None if option.config else f"{flag} needs a value; a switch takes true or false."
    parameter = parameters_of(cls).get(name)
    if parameter is None or parameter.annotation is parameter.empty or _accepts(parameter.annotation, option.value):
        return None
    wanted = _in_words(parameter.annotation)
    if wanted is None:
        return _import_failure(flag, option.value)
    return (
        f"{flag} must be {wanted}." if wanted.startswith("one of") else f"{flag} must be {wanted}, not {option.value}."
    )


def _accepts(annotation: object, value: object) -> bool:
    parser = ArgumentParser(exit_on_error=False)
    try:
        parser.add_argument("value", type=annotation)
    except ValueError:  # a type that the parser does not check
        return True
    try:
        parser.parse_object({"value": value})
    except ArgumentError:
        return False
    return True


def _in_words(annotation: object) -> str | None:
    """Describes a choice, a number, a switch or a list of those; returns None for any other type."""
    members = alternatives(annotation)
    if all(get_origin(member) is Literal for member in members):
        return "one of " + ", ".join(dict.fromkeys(str(choice) for member in members for choice in get_args(member)))
    if all(member in _TYPE_NAMES for member in members):
        return _TYPE_NAMES[float] if float in members else " or ".join(_TYPE_NAMES[member] for member in members)
    if (
        len(members) == 1
        and get_origin(members[0]) in (list, Sequence)
        and get_args(members[0])[0] in (int, float, str)
    ):
        return "a list in brackets, such as " + ("[A,B]" if get_args(members[0])[0] is str else "[1,2]")
    return None


def _import_failure(flag: str, value: object) -> str | None:
    if not (isinstance(value, str) and all(part.isidentifier() for part in value.split(".")) and "." in value):
        return None
    try:
        pkgutil.resolve_name(value)
    except (ImportError, AttributeError) as error:
        return f"Cannot import {value} for {flag}: {first_line(error)}."
    return None
