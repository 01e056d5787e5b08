"""fit, validate, test and predict: from a command line or from Python, to :class:`RigCLI`."""

import argparse
import contextlib
import inspect
import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...core.errors import UserError, require
from ...core.messages import show
from ...core.options import spelled_as
from ...core.run.checkpoint import class_path, is_our_model, own_settings
from ...core.run.folder import RunFolder, StrPath
from ...core.run.reading import newest_intact
from ...datamodules import ChainGraphs, MarketShards, TokenFiles
from ..weights.trained import open_trained
from .help_text import summary
from .lightning_cli import RigCLI
from .preset_files import find_config, read_flat

_CONFIG_FLAGS = ("--config", "-c")
_NOISE = (".*LeafSpec.*", "The number of training batches", "Couldn't infer the batch indices")


@contextlib.contextmanager
def _lightning_quietened() -> Iterator[None]:
    """Its notes on hardware and restored states say again what litrig does."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for noise in _NOISE:
            warnings.filterwarnings("ignore", noise)
        warnings.filterwarnings("once", "This DataLoader will create")
        try:
            for logger in loggers:
                logger.setLevel(max(logger.level, logging.WARNING))
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@_lightning_quietened()
@spelled_as("sections")
def run_verb(verb: str, args: list[str]) -> Any:
    """Run a verb on LightningCLI arguments, among which ``--config`` may name a preset."""
    split = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    if verb != "fit" and split and not split[0].startswith("-"):
        split = ["--run_dir", *split]
    configs = []
    for place in [place + 1 for place, arg in enumerate(split[:-1]) if arg in _CONFIG_FLAGS]:
        if not split[place].lstrip().startswith("{"):  # LightningCLI also takes a config written out in place
            split[place] = str(find_config(split[place]))
        configs.append(split[place])
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--run_dir", nargs="?")
    peek.add_argument("--ckpt_path", nargs="?")
    named = peek.parse_known_args(split)[0]
    if any(arg == "-h" or arg.endswith(("--help", ".help")) for arg in split):
        return _help(verb, split, configs)
    if verb == "fit":
        return RigCLI(verb, _with_its_run(split, configs, named.run_dir)).result
    require(named.run_dir or named.ckpt_path, f"Give --run_dir, the run to {verb}.")
    trained = open_trained(_chosen_checkpoint(named.run_dir, named.ckpt_path))
    return RigCLI(verb, [*_own_config(trained.checkpoint), *split], trained).result


def _help(verb: str, args: list[str], configs: list[str]) -> Any:
    """Ends in SystemExit, as argparse's help does."""
    if args[-1] in ("--model.help", "--data.help"):
        key = args[-1][2:].replace("help", "class_path")
        args = [*args, *[flat[key] for flat in map(read_flat, configs) if key in flat][-1:]]
    try:
        return RigCLI(verb, args).result
    except SystemExit:
        if {"-h", "--help"}.intersection(args):
            show(summary(verb))
        raise


def _with_its_run(args: list[str], configs: list[str], run_dir: str | None) -> list[str]:
    """A fit's arguments, with the run folder that its config implies, or the config that its run folder has."""
    if configs:
        first = Path(configs[0])
        is_a_runs = first.name == "config.yaml" and RunFolder(first.parent).identity.exists()
        args = ["--run_dir", str(first.parent if is_a_runs else Path("runs", first.stem)), *args]
    elif run_dir and not any(arg.partition("=")[0] == "--model" for arg in args):
        own = RunFolder(run_dir).config
        if own.exists():
            args = ["--config", str(own), *args]
        elif not any(arg.startswith(("--model", "--print_config")) for arg in args):
            raise UserError(f"{run_dir} has no run to go on with. Give --config, or --model, to start one there.")
    # Last, so that no config file can send the run to another folder.
    return [*args, *([f"--run_dir={run_dir}"] if run_dir else [])]


def _chosen_checkpoint(run_dir: str | None, ckpt_path: str | None) -> StrPath:
    if run_dir and ckpt_path == "last":
        return newest_intact(RunFolder(run_dir)) or run_dir
    return str(run_dir if run_dir and ckpt_path in (None, "best") else ckpt_path)


def _own_config(checkpoint: dict[str, Any]) -> list[str]:
    """The model and data that a checkpoint was trained with. Its Trainer's settings were for training."""
    config = checkpoint.get("litrig", {}).get("config", {})
    own = {name: config[name] for name in ("seed_everything", "model", "data") if config.get(name) is not None}
    if "model" in own:
        # What the training data decided stays, whatever data is given now.
        saved, arguments = checkpoint.get("hyper_parameters", {}), own["model"].get("init_args", {})
        arguments.update({name: saved.get(name) for name, value in arguments.items() if value is None})
    own = own or _from_hyperparameters(checkpoint)
    return ["--config", json.dumps(own, default=str)] if own else []


def _from_hyperparameters(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """For one of our models under a stock Trainer, which records no config."""
    model_class = checkpoint.get("litrig", {}).get("model_class", "")
    if not is_our_model(model_class):
        return {}
    config = {"model": {"class_path": model_class, "init_args": own_settings(checkpoint["hyper_parameters"])}}
    data = own_settings(checkpoint.get("datamodule_hyper_parameters", {}))
    for kind in (TokenFiles, MarketShards, ChainGraphs):
        if data.keys() == inspect.signature(kind).parameters.keys():
            config["data"] = {"class_path": class_path(kind), "init_args": data}
    return config


def _flags(options: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping) and "class_path" not in value:
            yield from _flags(value, f"{prefix}{name}.")
        else:
            text = os.fspath(value) if isinstance(value, str | os.PathLike) else json.dumps(value, default=os.fspath)
            yield f"--{prefix}{name}={text}"


def fit(config: StrPath | None = None, run_dir: StrPath | None = None, **options: Any) -> Any:
    """Start or resume a run, as ``litrig fit`` does; returns the module.

    Args:
        config: A preset's name or a YAML file. Without it, the run folder's own config.
        run_dir: The run folder.
        **options: The command line's sections and options, such as ``data={"path": "x"}`` or ``allow_changes=True``.
    """
    given = {name: value for name, value in {"config": config, "run_dir": run_dir}.items() if value is not None}
    return run_verb("fit", list(_flags(given | options)))


def validate(run_dir: StrPath, **options: Any) -> dict[str, float]:
    """A run's metrics on the whole validation split. Options are as for :func:`fit`."""
    return run_verb("validate", list(_flags({"run_dir": run_dir} | options)))


def test(run_dir: StrPath, **options: Any) -> dict[str, float]:
    """A run's metrics on the whole test split. Options are as for :func:`fit`."""
    return run_verb("test", list(_flags({"run_dir": run_dir} | options)))


def predict(run_dir: StrPath, **options: Any) -> Path:
    """Write a run's predictions as Parquet, to ``out`` or into the run folder; returns the file's path."""
    return run_verb("predict", list(_flags({"run_dir": run_dir} | options)))
