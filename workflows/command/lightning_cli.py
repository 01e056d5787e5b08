"""LightningCLI, with presets, run folders and the rig."""

import contextlib
import inspect
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, Namespace
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from ...callbacks import (
    EMA,
    AtomicCheckpointIO,
    BackupSync,
    Checkpointing,
    EarlyStop,
    Heartbeat,
    HubSync,
    Samples,
    WandbRun,
)
from ...callbacks.resume.settings import builds_layers_late, check_shapes
from ...core.errors import UserError, require
from ...core.lightning_internals import callbacks_of
from ...core.messages import figure, say, warn
from ...core.protocols import DecidesModelSettings, DescribesMetrics, DetectsOverlap
from ...core.run.checkpoint import Checkpoint
from ...core.run.folder import RunFolder, StrPath
from ...core.run.preparing import PreparingMarker
from ...core.stores.addresses import is_remote, require_local_run
from ..checking.rehearsal import detour_from, is_rehearsal
from ..inference.predictions import ParquetPredictions, may_replace
from ..training import rig
from ..weights.export_folder import is_export
from ..weights.measurements import record
from ..weights.trained import Trained
from .command_line import read_options
from .help_text import TITLES
from .idle_options import idle_option_warnings
from .limits import check_batch_size, check_model_size, check_ranges
from .parse_errors import MistakeFinder, user_errors_unwrapped
from .python_options import PythonOptions
from .resolution import Resolution

#: The sections of a fit's config that are the arguments of a callback.
_CALLBACK_SECTIONS: dict[str, type] = {
    "checkpoint": Checkpointing,
    "backup": BackupSync,
    "hub": HubSync,
    "wandb": WandbRun,
    "heartbeat": Heartbeat,
    "ema": EMA,
    "early_stopping": EarlyStop,
    "samples": Samples,
}
#: The callbacks' arguments that the rig fills in.
_SET_BY_RIG = {"run_dir", "allow_changes", "start_from", "config"}
#: These are about one command, and whoever reuses its config.yaml must not inherit them.
_NOT_RECORDED = ("run_dir", "allow_changes", "ckpt_path", "restarts")
_NOT_PARQUET = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx", ".npy")


class Metrics(dict[str, float]):
    """What validate and test return: a dict that prints as a table."""

    #: The model's own table, if it has one.
    text: str | None = None

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return self.text or "\n".join(f"{name:<{width}}  {figure(value)}" for name, value in self.items())


#: The module of a fit, the metrics of validate and test (None but on rank 0), or the file of predict.
Result = LightningModule | Metrics | Path | None


class _Parser(LightningArgumentParser):
    def instantiate_classes(self, cfg: Namespace) -> Namespace:
        # LightningCLI still calls the method by this name, which jsonargparse has deprecated.
        return self.instantiate(cfg)


class _InMemoryCheckpointIO(AtomicCheckpointIO):
    """Hands Lightning a checkpoint that has been read already."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def load_checkpoint(self, path: StrPath, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        return dict(self.checkpoint)


class RigCLI(LightningCLI):
    """Runs one of fit, validate, test and predict, and keeps what it gave in ``result``.

    LightningCLI's constructor does all the work, and calls the methods below in the order in which they stand.

    Args:
        verb: Which of the four.
        args: Its command line, with any preset already turned into a path.
        trained: The model of validate, test or predict.
        python_options: What a caller in Python gave, for the objects that ``args`` cannot hold.
    """

    def __init__(
        self, verb: str, args: list[str], trained: Trained | None = None, python_options: PythonOptions | None = None
    ) -> None:
        self.verb = verb
        self.trained = trained
        self.result: Result = None
        self._args = args
        self._python_options = python_options
        with (
            tempfile.TemporaryDirectory() as self._scratch,
            warnings.catch_warnings(),
            contextlib.ExitStack() as self._until_exit,
        ):
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            if verb != "fit":
                warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")
            super().__init__(
                args=[verb, *args],
                parser_class=_Parser,
                parser_kwargs={"prog": "litrig", "exit_on_error": False},
                seed_everything_default=0,
                trainer_defaults={} if verb == "fit" else {"devices": 1},
                save_config_callback=None,
                # Its hyperparameters would lack the values that the data decides, and need jsonargparse to reload.
                load_from_checkpoint_support=False,
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Returns this verb alone, whose parser takes a third of a second to build, with the arguments to leave out."""
        return {self.verb: super().subcommands()[self.verb] | {"weights_only", "verbose", "return_predictions"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._verb_parser = parser
        parser.add_argument("--run_dir", type=str | None, help="The run folder. For fit, runs/CONFIG by default.")
        if self.verb == "predict":
            parser.add_argument("--out", type=str | None, help="The Parquet file; RUN/predictions.parquet by default.")
        if self.verb != "fit":
            return
        parser.add_argument(
            "--init_from",
            type=str | None,
            help="Start from the weights of this run, checkpoint, export, backup or GPT-2.",
        )
        parser.add_argument(
            "--shape_from_init", type=bool, default=False, help="Give the model the shape of --init_from."
        )
        parser.add_argument(
            "--allow_changes",
            type=bool,
            nargs="?",
            const=True,
            default=False,
            help="Go on with other optimizer settings, or other ranks or micro-batches at the same global batch.",
        )
        parser.add_argument(
            "--restarts", type=int, default=0, help="Start again after a crash or a hang, up to this many times."
        )
        for section, callback in _CALLBACK_SECTIONS.items():
            parser.add_class_arguments(callback, section, skip=set(_SET_BY_RIG), instantiate=False)
        parser.set_defaults({"ema.decay": None})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        for name, group in (self._verb_parser.groups or {}).items():
            group.title = TITLES.get(name, group.title)
        try:
            super().parse_arguments(parser, args)
        except ArgumentError as error:
            fixed_options = list(self._verb_parser.get_defaults().keys())
            finder = MistakeFinder(self.verb, fixed_options, {"trainer": Trainer, **_CALLBACK_SECTIONS})
            raise UserError(finder.explain(read_options(self._args), error)) from error
        self.options: Namespace = self.config[self.verb]
        # The command has taken its own --restarts out of the arguments, so this one is from a config or from Python.
        require(
            not self.options.get("restarts"),
            "A restart needs a new process, so only the command line takes `--restarts N`: give it to `litrig fit`, "
            "or start your script with torchrun --max-restarts N.",
        )
        # Taken out here, because LightningCLI would silently put the file's hyperparameters over the user's flags.
        self.ckpt_path: str | None = self.options.ckpt_path
        self.options.ckpt_path = None
        check_ranges(self.options)

    def before_instantiate_classes(self) -> None:
        """Completes and records the config, and then prepares any raw files."""
        self.run = self._run_folder()
        resolution = Resolution(self.options, self.run, self.trained, self._backed_up_config)
        resolution.fill_in()
        self._recorded_config = self._config_to_record()
        if self.verb == "fit":
            for message in idle_option_warnings(
                read_options(self._args), self.options, resolution.unused_data_options()
            ):
                rank_zero_only(warn)(message)
        self._prepare_data(resolution)
        resolution.check_credentials()
        self._init_from = resolution.opened_source or self.options.get("init_from")

    def _backed_up_config(self) -> dict[str, Any]:
        if self.verb != "fit" or is_rehearsal() or self.options.trainer.fast_dev_run:
            return {}
        sync = rig.backup_sync(self.options.run_dir, self.options.backup.as_dict(), self.options.hub.as_dict())
        return sync.backed_up_config() if sync else {}

    def _prepare_data(self, resolution: Resolution) -> None:
        is_rank_zero = getattr(rank_zero_only, "rank", 0) == 0
        if not (self.verb == "fit" and self.run and resolution.has_raw_files and is_rank_zero):
            resolution.prepare_data(self.run.data if self.run else Path(self._scratch))
            return
        marker = PreparingMarker(self.run)
        self._until_exit.callback(marker.remove)
        with marker.renewed():
            resolution.prepare_data(self.run.data)

    def _run_folder(self) -> RunFolder | None:
        """Returns the folder for results. A checkpoint file, an export and a backup have none."""
        run_dir = self.options.run_dir
        if self.verb == "fit":
            require(run_dir, "Give --run_dir, the folder for this run's checkpoints and logs.")
            require_local_run(run_dir)
            require(not RunFolder(run_dir).root.is_file(), f"--run_dir {run_dir} is a file. Give a folder.")
            folder = RunFolder(detour_from(run_dir).run_dir if is_rehearsal() else run_dir)
            folder.require_writable()
            return folder
        run = RunFolder(run_dir) if run_dir and not (is_rehearsal() or is_remote(run_dir)) else None
        return run if run and run.root.is_dir() and not is_export(run.root) else None

    def _config_to_record(self) -> dict[str, Any]:
        config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))[self.verb]
        return {name: value for name, value in config.items() if name not in _NOT_RECORDED}

    def instantiate_classes(self) -> None:
        """Makes the data first, since it fills in those arguments of the model that the user has left out."""
        datamodule = self._instantiate_data()
        if isinstance(datamodule, DecidesModelSettings):
            model_arguments = self.options.model.get("init_args", Namespace())
            for name, value in datamodule.model_settings.items():
                if name in model_arguments and model_arguments[name] is None:
                    model_arguments[name] = value
        if self.verb == "fit":
            check_model_size(self.options)
        with user_errors_unwrapped():
            super().instantiate_classes()
        self.datamodule = datamodule
        if self.verb == "fit" and datamodule is not None:
            check_batch_size(self.model, datamodule.hparams, self.options.trainer)

    def _instantiate_data(self) -> LightningDataModule | None:
        data = self.options.get("data")
        self.options.data = None  # or LightningCLI would make a second one
        if not data:
            return None
        parser = _Parser()
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
        with user_errors_unwrapped():
            return parser.instantiate(Namespace(data=data)).data

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.config_init[self.verb]
        arguments = {name: options.trainer[name] for name in inspect.signature(Trainer).parameters}
        if self._python_options:
            arguments = self._python_options.with_objects(arguments)
        if self.verb != "fit":
            may_write = self.run and not self.run.write_refusal()
            root = arguments["default_root_dir"] or (self.run.root if self.run and may_write else self._scratch)
            return rig.plain_trainer(None, None, **arguments | {"default_root_dir": root})
        init_from = self._init_from
        self._init_from = None  # so that only the callback holds the source's weights, and can let go of them
        return rig.trainer(
            options.run_dir,
            **{section: options[section].as_dict() for section in _CALLBACK_SECTIONS},
            allow_changes=options.allow_changes,
            init_from=init_from,
            ckpt_path=self._checkpoint_to_go_back_to(),
            config=self._recorded_config,
            litrig_defaults=True,
            **arguments,
        )

    def _checkpoint_to_go_back_to(self) -> StrPath | None:
        if self.ckpt_path == "best" and self.run:
            return self.run.best
        return None if self.ckpt_path == "last" else self.ckpt_path

    def fit(self, model: LightningModule, datamodule: LightningDataModule | None = None, **_: Any) -> None:
        self.trainer.fit(model, datamodule=datamodule)
        self.result = model

    def validate(self, model: LightningModule, datamodule: LightningDataModule | None = None, **_: Any) -> None:
        ckpt_path = self._offer_weights(model)
        self._report(
            self.trainer.validate(model, datamodule=datamodule, verbose=False, ckpt_path=ckpt_path, weights_only=True)
        )

    def test(self, model: LightningModule, datamodule: LightningDataModule | None = None, **_: Any) -> None:
        ckpt_path = self._offer_weights(model)
        self._report(
            self.trainer.test(model, datamodule=datamodule, verbose=False, ckpt_path=ckpt_path, weights_only=True)
        )

    def predict(self, model: LightningModule, datamodule: LightningDataModule | None = None, **_: Any) -> None:
        out = self.options.out or (self.run and self.run.root / "predictions.parquet")
        require(out, "Give --out, the Parquet file to write.")
        file = Path(str(out)).absolute()
        if file.suffix.lower() in _NOT_PARQUET:
            rank_zero_only(warn)(f"predict writes Parquet, whatever the name. Name it {file.stem}.parquet.")
        require(may_replace(file), f"{out} exists and holds no litrig predictions. Give another --out.")
        callbacks_of(self.trainer).append(ParquetPredictions(file))
        ckpt_path = self._offer_weights(model)
        self.trainer.predict(
            model, datamodule=datamodule, return_predictions=False, ckpt_path=ckpt_path, weights_only=True
        )
        self.result = file

    def _offer_weights(self, model: LightningModule) -> str:
        """Has the Trainer load the trained weights, and returns the ``ckpt_path`` that makes it do so."""
        assert self.trained
        if not builds_layers_late(model):
            check_shapes(self.trained.checkpoint["state_dict"], model, self.trained.name)
        if self.trainer.is_global_zero:
            say(f"Using {self.trained}.")
        self.trainer.strategy.checkpoint_io = _InMemoryCheckpointIO(self.trained.checkpoint)
        # Lightning asks for a path that exists, and then leaves the reading to its plugin.
        return self.trained.name if Path(self.trained.name).exists() else self._scratch

    def _report(self, results: list[Mapping[str, float]]) -> None:
        """Keeps the metrics of all loaders as the result, and records them in the run folder."""
        if not self.trainer.is_global_zero:
            return
        metrics = Metrics({name: value for result in results for name, value in result.items()})
        if isinstance(self.model, DescribesMetrics):
            metrics.text = self.model.describe_metrics(metrics)
        self.result = metrics
        if self.run and (refusal := self.run.write_refusal()):
            warn(f"The results are not stored in {self.run}: {refusal}.")
        elif self.run and self.trained:
            was_trained_on = isinstance(self.model, DetectsOverlap) and self.model.has_seen_split
            checkpoint = self.trained.checkpoint
            record(self.run, self.verb, metrics, checkpoint, self._recorded_config, self.model.hparams, was_trained_on)
