"""Describes the public surface of the litrig that is installed: its names, arguments, flags and presets."""

import argparse
import contextlib
import inspect
import io
import json
from importlib import import_module
from unittest import mock

import yaml

from litrig import workflows
from tests.released.recording import run_command

PACKAGES = ("core", "callbacks", "datamodules", "datamodules.prepare", "lit_models", "workflows")
MODELS = ("GPT", "TRNTR", "MusicTransformer", "Conformer", "GraphMERT")
DATAMODULES = ("TokenFiles", "MarketShards", "ChainGraphs")
#: What the docs and the examples name, besides the exports.
DOCUMENTED = (
    "litrig.cli.main",
    "litrig.callbacks.Checkpointing.resume_path",
    "litrig.callbacks.HubSync.resume_path",
    *(f"litrig.datamodules.{name}.model_settings" for name in DATAMODULES),
    "litrig.datamodules.prepare.demo.write_demo_text",
    "litrig.lit_models.BaseModule.output_heads",
    "litrig.lit_models.GPT.shapeless_settings",
    "litrig.lit_models.BaseModule.training_values",
    "litrig.lit_models.BaseModule.tunable_settings",
    "litrig.lit_models.CausalLM.generate",
    "litrig.lit_models.CausalLM.generate_ids",
    "litrig.lit_models.TRNTR.set_depth",
    *(f"litrig.lit_models.{name}.forward" for name in MODELS),
    "litrig.lit_models.nets.layers.KVCache",
    "litrig.lit_models.nets.layers.run_block",
)
_READING = ("ticker", "timezone", "date_order", "decimal", "price_scale", "columns", "encoding")
_SAMPLING = ("temperature", "top_k", "top_p", "seed", "use_cache")
#: The options that a function takes through ``**``, where there is a fixed set of them.
FORWARDED = {
    "litrig.datamodules.prepare.prepare_market": _READING,
    "litrig.workflows.forecast": _READING,
    "litrig.lit_models.CausalLM.generate": _SAMPLING,
    "litrig.workflows.generate": ("max_new_tokens", *_SAMPLING, "cycles", "latent_steps", "supervision_steps"),
}
REQUIRED = "<required>"


def plain(value):
    """Returns a value as JSON would give it back."""
    return json.loads(json.dumps(value, default=repr))


def exports():
    """Returns the full name of everything that the packages export."""
    return [f"litrig.{package}.{name}" for package in PACKAGES for name in import_module(f"litrig.{package}").__all__]


def _find(name):
    """Returns what a dotted name means. An attribute comes first: ``workflows.presets`` is also a folder."""
    found = import_module("litrig")
    for part in name.split(".")[1:]:
        found = getattr(found, part) if hasattr(found, part) else import_module(f"{found.__name__}.{part}")
    return found


def _parameters(target):
    """Returns a callable's parameters. A class that passes ``**kwargs`` up also has its base classes', by keyword."""
    if not inspect.isclass(target):
        return list(inspect.signature(target).parameters.values())
    found = {}
    bases = [base for base in target.__mro__ if inspect.isfunction(vars(base).get("__init__"))]
    for base in bases:
        own = list(inspect.signature(base.__init__).parameters.values())[1:]
        for parameter in own:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                kind = parameter.kind if base is bases[0] else parameter.KEYWORD_ONLY
                found.setdefault(parameter.name, parameter.replace(kind=kind))
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in own):
            break
    return list(found.values())


def describe(name):
    """Returns what a caller may rely on: arguments and defaults, and for a class its module and its public bases."""
    target = _find(name)
    if not callable(target):
        return {}
    parameters = _parameters(target)
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    description = {
        "positional": [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)],
        "defaults": {one.name: REQUIRED if one.default is one.empty else plain(one.default) for one in named},
        "takes_any_keyword": any(one.kind == one.VAR_KEYWORD for one in parameters),
    }
    if name in FORWARDED:
        description["forwarded"] = list(FORWARDED[name])
    if inspect.isclass(target):
        exported = {full_name.rpartition(".")[2] for full_name in exports()}
        public = [base for base in target.__mro__[1:] if base.__name__ in exported or _is_foreign(base)]
        description["bases"] = [base.__name__ for base in public]
        description["stored_as"] = f"{target.__module__}.{target.__name__}"
    return description


def _is_foreign(base):
    is_detail = base.__name__.startswith("_") or base.__name__.endswith(("Mixin", "Hooks", "ABC", "object"))
    return not is_detail and not base.__module__.startswith("litrig.")


def _parser(command):
    """Returns the parser that answers a request for help, which also knows the flags that the help leaves out."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        assert run_command(*command.split()) == 0, f"`litrig {command}` fails."
    return print_help.call_args.args[0]


def flags(command):
    """Returns the flags and the positional arguments, by number, that a request for help is about."""
    found = {}
    actions = _parser(command)._actions
    positional = [action for action in actions if not action.option_strings]
    for action in actions:
        description = {"nargs": action.nargs, "required": action.required, "choices": list(action.choices or [])}
        if action.default is not argparse.SUPPRESS:
            description["default"] = plain(action.default)
        for flag in action.option_strings or [f"argument {positional.index(action) + 1}"]:
            if ":" not in flag:  # --model:keep and its like come and go with jsonargparse's versions
                found[flag] = description
    return found


def preset(name):
    """Returns a preset's values under their dotted names."""

    def flatten(value, prefix):
        if not isinstance(value, dict):
            return {prefix[:-1]: plain(value)}
        return {name: leaf for key, item in value.items() for name, leaf in flatten(item, f"{prefix}{key}.").items()}

    return flatten(yaml.safe_load(workflows.presets(name)), "")


def whole_surface():
    verbs = flags("--help")["argument 1"]["choices"]
    kinds = flags("prepare --help")["argument 1"]["choices"]
    commands = [
        "--help",
        *(f"{verb} --help" for verb in verbs),
        *(f"prepare {kind} --help" for kind in kinds),
        *(f"fit --model.help litrig.lit_models.{name}" for name in MODELS),
        *(f"fit --data.help litrig.datamodules.{name}" for name in DATAMODULES),
    ]
    presets = [line.split()[0] for line in workflows.presets().splitlines()]
    return {
        "exports": exports(),
        "names": {name: describe(name) for name in (*exports(), *DOCUMENTED)},
        "flags": {command: flags(command) for command in commands},
        "presets": {name: preset(name) for name in presets},
    }
