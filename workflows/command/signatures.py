"""What the classes that a command can name take as arguments."""

import contextlib
import inspect
from types import ModuleType, NoneType, UnionType
from typing import Union, get_args, get_origin, get_type_hints

from jsonargparse import ArgumentParser
from lightning import LightningDataModule, LightningModule

from ... import datamodules, lit_models

#: The sections of a config that name a class, and what that class must be.
BASE_CLASSES: dict[str, type] = {"model": LightningModule, "data": LightningDataModule}
_PACKAGES: dict[str, ModuleType] = {"model": lit_models, "data": datamodules}


def our_classes(section: str) -> list[type]:
    """Returns the models, or the DataModules, that litrig exports."""
    package = _PACKAGES[section]
    exported = [getattr(package, name) for name in package.__all__]
    return [one for one in exported if isinstance(one, type) and issubclass(one, BASE_CLASSES[section])]


def accepted_options(cls: type) -> set[str]:
    """Returns the options that the parser takes for a class, which include those that its ``**kwargs`` pass on."""
    parser = ArgumentParser(exit_on_error=False)
    return {option.partition(".")[0] for option in parser.add_class_arguments(cls, fail_untyped=False)}


def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """Returns the named parameters of a class's constructor and of its bases' constructors. A subclass's win."""
    parameters = {}
    for base in reversed(cls.__mro__[:-1]):
        constructor = vars(base).get("__init__")
        if not inspect.isfunction(constructor):
            continue
        hints = {}
        with contextlib.suppress(NameError, TypeError):  # an annotation that only a type checker can resolve
            hints = get_type_hints(constructor)
        for parameter in list(inspect.signature(constructor).parameters.values())[1:]:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                annotation = hints.get(parameter.name, parameter.annotation)
                parameters[parameter.name] = parameter.replace(annotation=annotation)
    return parameters


def alternatives(annotation: object) -> list[object]:
    """Returns the members of a union, other than None. Any other annotation is its own only member."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return [member for member in members if member is not NoneType]
