"""fit, validate, test and predict: from a command line or from Python, to :class:`RigCLI`."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from lightning import LightningModule

from ...core.errors import UserError, require
from ...core.messages import show
from ...core.options import spelled_as
from ...core.run.classes import import_class, local_config, search_working_folder
from ...core.run.folder import RunFolder, StrPath
from ...core.run.reading import newest_intact
from ...core.stores.addresses import is_hub_export, is_remote, require_local_run
from ...core.stores.cache import fetch_checkpoint
from ..weights.trained import open_trained
from .command_line import CONFIG_FLAGS, Option, last_value, read_options
from .help_text import summary
from .lightning_cli import Metrics, Result, RigCLI
from .preset_files import find_config, is_inline
from .python_options import PythonOptions
from .saved_config import saved_config
from .signatures import our_classes

_NEEDLESS_WARNINGS = (".*LeafSpec.*", "The number of training batches", "Couldn't infer the batch indices")


def fit(config: StrPath | None = None, run_dir: StrPath | None = None, **options: Any) -> LightningModule:
    """Starts or resumes a run, as ``litrig fit`` does, and returns the module.

    Args:
        config: A preset's name or a YAML file. Without it, the run folder's own config.
        run_dir: The run folder.
        **options: The command line's sections and options, such as ``data={"path": "x"}`` or ``allow_changes=True``.
            ``model`` and ``data`` may be a class, or have one as their ``class_path``. ``trainer`` may hold objects,
            such as callbacks or a logger. config.yaml cannot record those, so give them again to resume.
    """
    named = {name: value for name, value in {"config": config, "run_dir": run_dir}.items() if value is not None}
    return cast(LightningModule, _call("fit", named | options))


def validate(run_dir: StrPath, **options: Any) -> dict[str, float]:
    """Returns a run's metrics on the whole validation split. Options are as for :func:`fit`."""
    return cast(Metrics, _call("validate", {"run_dir": run_dir} | options))


def test(run_dir: StrPath, **options: Any) -> dict[str, float]:
    """Returns a run's metrics on the whole test split. Options are as for :func:`fit`."""
    return cast(Metrics, _call("test", {"run_dir": run_dir} | options))


def predict(run_dir: StrPath, **options: Any) -> Path:
    """Writes a run's predictions as Parquet, to ``out`` or into the run folder, and returns the file's path."""
    return cast(Path, _call("predict", {"run_dir": run_dir} | options))


@spelled_as("sections")
def _call(verb: str, options: Mapping[str, Any]) -> Result:
    python_options = PythonOptions(options)
    return run_verb(verb, python_options.args, python_options)


@contextlib.contextmanager
def lightning_quietened() -> Iterator[None]:
    """Hides Lightning's notes on hardware and restored states, which repeat what litrig says."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        warnings.filterwarnings("once", "This DataLoader will create")
        try:
            for logger in loggers:
                logger.setLevel(max(logger.level, logging.WARNING))
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def run_verb(verb: str, args: list[str], python_options: PythonOptions | None = None) -> Result:
    """Runs a verb on LightningCLI's arguments, among which ``--config`` may name a preset."""
    return _run_cli(verb, args, python_options, RigCLI).result


def opened_for(verb: str, options: Mapping[str, Any], cli_class: type[RigCLI]) -> RigCLI:
    """Runs a subclass's own version of a verb, for a caller that needs the run's model and data."""
    python_options = PythonOptions(options)
    return _run_cli(verb, python_options.args, python_options, cli_class)


@lightning_quietened()
def _run_cli(verb: str, args: list[str], python_options: PythonOptions | None, cli_class: type[RigCLI]) -> RigCLI:
    search_working_folder()
    our_classes("data")  # imports them, so that a bare name such as TokenFiles is found
    if verb != "fit" and args and not args[0].startswith("-"):
        args = ["--run_dir", *args]
    args = _with_presets_as_files(args)
    if any(arg == "-h" or (arg.startswith("--") and arg.endswith(("--help", ".help"))) for arg in args):
        return _show_help(verb, args)

    options = read_options(args)
    typed = [option for option in options if option.config is None]
    run_dir = last_value(typed, "run_dir")
    trained = None
    if verb == "fit":
        args = _with_run_and_config(args, run_dir)
    else:
        ckpt_path = last_value(typed, "ckpt_path")
        require(run_dir or ckpt_path, f"Give --run_dir, the run to {verb}.")
        if model_path := last_value(options, "model.class_path"):
            # An export may need its class to be read. If this fails, the parser says why.
            with contextlib.suppress(UserError):
                import_class(model_path, LightningModule)
        trained = open_trained(_chosen_checkpoint(run_dir, ckpt_path))
        if saved := saved_config(trained, options, local_config(run_dir) if run_dir else {}):
            args = ["--config", json.dumps(saved), *args]
    return cli_class(verb, args, trained, python_options)


def fit_options(args: list[str]) -> list[Option]:
    """Returns the options that a fit would get, with its config's and its run folder, and runs nothing."""
    args = _with_presets_as_files(args)
    typed = [option for option in read_options(args) if option.config is None]
    return read_options(_with_run_and_config(args, last_value(typed, "run_dir")))


def _config_positions(args: list[str]) -> list[int]:
    return [position + 1 for position, arg in enumerate(args[:-1]) if arg in CONFIG_FLAGS]


def _with_presets_as_files(args: list[str]) -> list[str]:
    """Returns the arguments with each config as ``--config`` and then its file."""
    args = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    for position in _config_positions(args):
        if not is_inline(args[position]):
            args[position] = str(find_config(args[position]))
    return args


def _show_help(verb: str, args: list[str]) -> RigCLI:
    """Prints the help and raises SystemExit, as argparse does."""
    if args[-1] in ("--model.help", "--data.help"):
        section = args[-1].removeprefix("--").removesuffix(".help")
        if named_class := last_value(read_options(args), f"{section}.class_path"):
            args = [*args, named_class]
    try:
        return RigCLI(verb, args)
    except SystemExit:
        if "-h" in args or "--help" in args:
            show(summary(verb))
        raise


def _with_run_and_config(args: list[str], run_dir: str | None) -> list[str]:
    """Adds to a fit's arguments the run folder that its config implies, or the config that its run folder has."""
    if positions := _config_positions(args):
        config = Path(args[positions[0]])
        belongs_to_run = config.name == "config.yaml" and RunFolder(config.parent).identity.exists()
        args = ["--run_dir", str(config.parent if belongs_to_run else Path("runs", config.stem)), *args]
    elif run_dir and not any(arg.partition("=")[0] == "--model" for arg in args):
        require_local_run(run_dir)
        config = RunFolder(run_dir).config
        if config.exists():
            args = ["--config", str(config), *args]
        elif not any(arg.startswith(("--model", "--print_config")) for arg in args):
            raise UserError(f"{run_dir} has no run to go on with. Give --config, or --model, to start one there.")
    # Last, so that no config file can send the run to another folder.
    return [*args, f"--run_dir={run_dir}"] if run_dir else args


def _chosen_checkpoint(run_dir: str | None, ckpt_path: str | None) -> StrPath:
    """Returns the file that ``--ckpt_path`` means, or else the run, which stands for its best checkpoint."""
    if run_dir and ckpt_path == "last":
        if is_remote(run_dir) and not is_hub_export(run_dir):
            return fetch_checkpoint(run_dir, prefer_best=False)
        return newest_intact(RunFolder(run_dir)) or run_dir
    if run_dir and ckpt_path in (None, "best"):
        return run_dir
    return str(ckpt_path)
