"""The model and data that a checkpoint was trained with, as a config that is safe to parse.

The parser imports every class that a config names, so each is checked here first. ``core.run.classes`` has the rule.
"""

import contextlib
import inspect
import json
from collections.abc import Sequence
from typing import Any

from ...core.errors import UserError
from ...core.run.checkpoint import Checkpoint, class_name, class_path, is_our_model, model_info, own_settings
from ...core.run.classes import class_in_config, import_class, known_class, path_in_config, why_not_imported
from ..weights.trained import Trained
from .command_line import Option, last_value
from .safe_arguments import require_safe
from .signatures import BASE_CLASSES, accepted_options, our_classes, parameters_of

Config = dict[str, Any]


def saved_config(trained: Trained, command: Sequence[Option], run_config: Config) -> Config:
    """Returns the seed, model and data of a checkpoint. Its Trainer's settings were for training, and are left out.

    Args:
        trained: The checkpoint.
        command: The user's options, which the parser applies after this config.
        run_config: The config.yaml of the local run folder that the user named, or nothing.
    """
    # Through JSON, so that what is checked is exactly what the parser gets.
    recorded = json.loads(json.dumps(_recorded_config(trained.checkpoint), default=str))
    config = {}
    if isinstance(recorded.get("seed_everything"), int):
        config["seed_everything"] = recorded["seed_everything"]
    for section in BASE_CLASSES:
        if recorded.get(section) is not None:
            config |= _checked_section(section, recorded, command, run_config, trained.name)
    return config


def _recorded_config(checkpoint: Checkpoint) -> Config:
    config = dict(model_info(checkpoint).get("config") or _from_hyperparameters(checkpoint))
    if arguments := _arguments(config, "model"):
        # What the training data decided stays, whatever data is given now.
        saved = checkpoint.get("hyper_parameters", {})
        filled = {name: saved.get(name) if value is None else value for name, value in arguments.items()}
        config["model"] = config["model"] | {"init_args": filled}
    return config


def _from_hyperparameters(checkpoint: Checkpoint) -> Config:
    """Describes one of our models that was trained under a stock Trainer, which records no config."""
    model_class = model_info(checkpoint).get("model_class", "")
    if not is_our_model(model_class):
        return {}
    config = {"model": {"class_path": model_class, "init_args": own_settings(checkpoint["hyper_parameters"])}}
    data = own_settings(checkpoint.get("datamodule_hyper_parameters", {}))
    for cls in our_classes("data"):
        # A class may have gained arguments since.
        if len(data) > 1 and "data" not in config and data.keys() <= inspect.signature(cls).parameters.keys():
            config["data"] = {"class_path": class_path(cls), "init_args": data}
    return config


def _arguments(config: Config, section: str, key: str = "init_args") -> dict[str, Any]:
    spec = config.get(section)
    arguments = spec.get(key) if isinstance(spec, dict) else None
    return arguments if isinstance(arguments, dict) else {}


def _checked_section(
    section: str, recorded: Config, command: Sequence[Option], run_config: Config, source: str
) -> Config:
    """Returns ``{section: its class and arguments}``, or nothing where the command replaces the whole section."""
    saved_path = class_in_config(recorded, section) or ""
    in_command = last_value(command, f"{section}.class_path")
    path = _allowed_path(section, saved_path, in_command, run_config)
    if path is None and in_command:
        return {}
    if path is None:
        raise UserError(
            f"{source} names {saved_path!r} as its {section}, which is no {BASE_CLASSES[section].__name__} of "
            f"litrig's. {why_not_imported(saved_path)} If you trust it, give it yourself as --{section} MODULE.CLASS."
        )
    saved_class: type = import_class(path, BASE_CLASSES[section])
    # The parser hands on the saved arguments to a class that the command names instead, if it takes them.
    used_class = saved_class
    with contextlib.suppress(UserError):  # the parser will say what is wrong with it
        used_class = import_class(in_command or path, BASE_CLASSES[section])
    handed_on = accepted_options(used_class)
    # A subclass's hyperparameters include what it passes to its base, which is no argument of its own.
    fixed_by_subclass = parameters_of(saved_class).keys() - accepted_options(saved_class)

    spec: Config = {"class_path": path}
    for key in ("init_args", "dict_kwargs"):
        users_own = _arguments(run_config, section, key)
        for name, value in _arguments(recorded, section, key).items():
            if name in fixed_by_subclass or _is_replaced(f"{section}.{name}", value, command):
                continue
            if value != users_own.get(name):
                require_safe(section, saved_class, {name: value}, source)
                if name in handed_on:
                    require_safe(section, used_class, {name: value}, source)
            spec.setdefault(key, {})[name] = value
    return {section: spec}


def _is_replaced(name: str, saved: object, command: Sequence[Option]) -> bool:
    """Returns whether the command gives an argument anew. Naming the saved class again keeps that class's arguments."""
    given = last_value(command, f"{name}.class_path") or last_value(command, name)
    saved_path = saved.get("class_path") if isinstance(saved, dict) else None
    return given is not None and given != saved_path


def _allowed_path(section: str, saved_path: str, in_command: str | None, run_config: Config) -> str | None:
    """Returns the path by which to import the checkpoint's class, or None if nothing allows that."""
    # The user's path may differ from the saved one, since a class can move, such as out of a script.
    if in_command and class_name(in_command) == class_name(saved_path):
        return in_command
    known: type | None = known_class(saved_path, BASE_CLASSES[section])
    return class_path(known) if known else path_in_config(run_config, section, saved_path)
