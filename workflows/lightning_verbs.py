"""fit, validate, test and predict: from a command line or from Python, to :class:`RigCLI`."""

import argparse
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..callbacks.checkpoint_files import newest_whole
from ..core.errors import require
from ..core.run_folder import RunFolder, StrPath
from .lightning_cli import RigCLI
from .preset_files import find_config
from .trained import open_trained

_CONFIG_FLAGS = ("--config", "-c")


def run_verb(verb: str, args: list[str]) -> Any:
    """Run a verb on LightningCLI arguments, among which ``--config`` may name a preset."""
    split = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    configs = [place + 1 for place, arg in enumerate(split[:-1]) if arg in _CONFIG_FLAGS]
    for place in configs:
        if not split[place].lstrip().startswith("{"):  # LightningCLI also takes a config written out in place
            split[place] = str(find_config(split[place]))
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--run_dir", nargs="?")
    peek.add_argument("--ckpt_path", nargs="?")
    named = peek.parse_known_args(split)[0]
    if any(arg == "-h" or arg.endswith(("--help", ".help")) for arg in split):
        return RigCLI(verb, split).result

    if verb == "fit":
        names_model = any(arg.partition("=")[0] == "--model" for arg in split)
        if configs:
            first = Path(split[configs[0]])
            is_a_runs = first.name == "config.yaml" and RunFolder(first.parent).identity.exists()
            split = ["--run_dir", str(first.parent if is_a_runs else Path("runs", first.stem)), *split]
        elif named.run_dir and RunFolder(named.run_dir).config.exists() and not names_model:
            split = ["--config", str(RunFolder(named.run_dir).config), *split]
        # Last, so that no config file can send the run to another folder.
        return RigCLI(verb, [*split, *([f"--run_dir={named.run_dir}"] if named.run_dir else [])]).result

    require(named.run_dir or named.ckpt_path, f"Give --run_dir, the run to {verb}.")
    trained = open_trained(_chosen_checkpoint(named.run_dir, named.ckpt_path))
    return RigCLI(verb, [*_own_config(trained.checkpoint), *split], trained).result


def _chosen_checkpoint(run_dir: str | None, ckpt_path: str | None) -> StrPath:
    if run_dir and ckpt_path == "last":
        return newest_whole(RunFolder(run_dir)) or run_dir
    return str(run_dir if run_dir and ckpt_path in (None, "best") else ckpt_path)


def _own_config(checkpoint: dict[str, Any]) -> list[str]:
    """The model and data that a checkpoint was trained with. Its Trainer's settings were for training."""
    config = checkpoint.get("litrig", {}).get("config", {})
    own = {name: config[name] for name in ("seed_everything", "model", "data") if config.get(name) is not None}
    if "model" in own:
        # What the training data decided stays, whatever data is given now.
        saved, arguments = checkpoint.get("hyper_parameters", {}), own["model"].get("init_args", {})
        arguments.update({name: saved.get(name) for name, value in arguments.items() if value is None})
    return ["--config", json.dumps(own, default=str)] if own else []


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
