"""Finds the classes that a checkpoint names, without letting the checkpoint choose what is imported.

Importing a module runs its code. So a checkpoint may name a class of litrig's or Lightning's, or one that is already
loaded. Any other is imported only if the user names it: in the command, or in the config.yaml of a local run folder,
which is the record of their own command.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import yaml

from ..errors import UserError, first_line, require
from .checkpoint import class_name, class_path
from .folder import RunFolder, StrPath, shown

if TYPE_CHECKING:
    from lightning import LightningModule

T = TypeVar("T")

_SAFE_TO_IMPORT = ("litrig.lit_models.", "litrig.datamodules.", "litrig.callbacks.", "lightning.pytorch.")
_model_in_command: ContextVar[str | None] = ContextVar("model_in_command", default=None)


def known_object(path: str) -> object:
    """Returns what a dotted path names in litrig, in Lightning or in a module that is already loaded; else None."""
    module_name, _, name = path.rpartition(".")
    if path.startswith(_SAFE_TO_IMPORT) and "._" not in path:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(import_module(module_name), name)
    module = sys.modules.get(module_name)
    # Not getattr, which a package may answer by importing.
    return vars(module).get(name) if module else None


def loaded_subclasses(base: type[T]) -> Iterator[type[T]]:
    """Yields the class and all its descendants, the latest defined first, as a notebook that redefines one needs."""
    for child in reversed(base.__subclasses__()):
        yield from loaded_subclasses(child)
    yield base


def known_class(path: str, base: type[T]) -> type[T] | None:
    """Returns the subclass of ``base`` that a checkpoint may name by this path, or None if there is none."""
    found = known_object(path)
    if isinstance(found, type) and issubclass(found, base):
        return found
    return next((loaded for loaded in loaded_subclasses(base) if class_path(loaded) == path), None)


def search_working_folder() -> None:
    """Lets imports find the user's own files, as ``python -m`` does. Installed packages still come first."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_class(path: str, base: type[T]) -> type[T]:
    """Imports a subclass of ``base`` that the user has named. A bare name means one that is already loaded."""
    found: object = known_class(path, base)
    if "." not in path:
        found = next((loaded for loaded in loaded_subclasses(base) if loaded.__name__ == path), None)
    elif found is None:
        search_working_folder()
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f"Cannot import {path}: {first_line(error)}. Work in the folder that has its file, or install it."
            ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{path} names no {base.__name__}. Give one as MODULE.CLASS.")
    return found


def local_config(run: StrPath) -> dict[str, Any]:
    """Returns the config.yaml of a run folder on this machine; nothing for a file, an export or a backup."""
    folder = RunFolder(run)
    if "://" in str(run) or not (folder.identity.is_file() and folder.config.is_file()):
        return {}
    try:
        config = yaml.safe_load(folder.config.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{shown(folder.config)} is no YAML file: {first_line(error)}.") from error
    return config if isinstance(config, dict) else {}


def class_in_config(config: dict[str, Any], section: str) -> str | None:
    """Returns the class path of a config's model or data."""
    spec = config.get(section)
    path = spec.get("class_path") if isinstance(spec, dict) else spec
    return path if isinstance(path, str) else None


def path_in_config(config: dict[str, Any], section: str, saved_path: str) -> str | None:
    """Returns the path by which a run's config.yaml imports the class that its checkpoint names, if it has one.

    The two paths differ where a package exports the class, or where the class has moved out of a script.
    """
    path = class_in_config(config, section)
    return path if path and class_name(path) == class_name(saved_path) and not path.startswith("__main__.") else None


@contextlib.contextmanager
def model_named(path: str | None) -> Iterator[None]:
    """Imports the class that a command gives as ``--model``, and has :func:`find_model_class` return it."""
    if path:
        from lightning import LightningModule

        import_class(path, LightningModule)
    token = _model_in_command.set(path)
    try:
        yield
    finally:
        _model_in_command.reset(token)


def find_model_class(saved_path: str, run: StrPath | None = None) -> "type[LightningModule] | None":
    """Returns the class that a checkpoint of ``run`` names as ``saved_path``; None if nothing allows its import."""
    from lightning import LightningModule

    if in_command := _model_in_command.get():
        require(
            not saved_path or class_name(in_command) == class_name(saved_path),
            f"This model is a {saved_path}, and --model names {in_command}. Give the class that it was trained with.",
        )
        return import_class(in_command, LightningModule)
    if known := known_class(saved_path, LightningModule):
        return known
    in_config = path_in_config(local_config(run), "model", saved_path) if run else None
    return import_class(in_config, LightningModule) if in_config else None


def why_not_imported(saved_path: str) -> str:
    if saved_path.startswith("__main__."):
        return "It was defined in a script or a notebook, so put the class in a file that can be imported."
    return "litrig imports nothing that only a checkpoint names."
