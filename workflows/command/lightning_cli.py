"""LightningCLI, with presets, run folders and the rig."""

import inspect
import tempfile
import warnings
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace
from lightning import LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from ...callbacks import EMA, AtomicCheckpointIO, Checkpointing, EarlyStop, Heartbeat, HubSync, WandbRun
from ...callbacks.resume.settings import check_shapes
from ...core.errors import UserError, require
from ...core.messages import figure, say, warn
from ...core.run.folder import RunFolder
from ..inference.predictions import ParquetPredictions, may_replace
from ..training import rig
from ..weights.export_folder import is_export
from ..weights.measurements import record
from ..weights.trained import Trained, open_trained
from .help_text import TITLES
from .idle_options import idle_options
from .parse_errors import explain, user_errors_unwrapped
from .resolution import Resolution

_RIG_SECTIONS = {"checkpoint": Checkpointing, "hub": HubSync, "wandb": WandbRun, "heartbeat": Heartbeat}
_RIG_SECTIONS |= {"ema": EMA, "early_stopping": EarlyStop}
_NOT_PARQUET = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx", ".npy")
_NOT_OPTIONS = {"run_dir", "allow_changes", "start_from", "config"}
_FIXED_OPTIONS = {"config", "run_dir", "init_from", "allow_changes", "seed_everything", "ckpt_path"} | {
    f"{section}.{name}"
    for section, kind in {"trainer": Trainer, **_RIG_SECTIONS}.items()
    for name in inspect.signature(kind).parameters
    if name not in _NOT_OPTIONS
}


class Metrics(dict[str, float]):
    """What validate and test return: a dict that prints as a table."""

    text: str | None = None

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return self.text or "\n".join(f"{name:<{width}}  {figure(value)}" for name, value in self.items())


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # jsonargparse is trying alternatives, and catches its own class
            super().error(message, ex)
        raise UserError(explain(message, _FIXED_OPTIONS)) from ex


class _Opened(AtomicCheckpointIO):
    """Hands Lightning a checkpoint that is already in memory."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self.checkpoint = checkpoint

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return dict(self.checkpoint)


class RigCLI(LightningCLI):
    """Runs one of fit, validate, test and predict, and keeps what it gave in ``result``.

    Args:
        verb: Which of the four.
        args: Its command line, with any preset already turned into a path.
        checkpoint: For the verbs that use a trained model: that model, or its file.
    """

    def __init__(self, verb: str, args: list[str], checkpoint: Trained | Path | None = None) -> None:
        self.verb, self.trained = verb, open_trained(checkpoint) if isinstance(checkpoint, Path) else checkpoint
        self.result: Any = None
        self._args = args
        with tempfile.TemporaryDirectory() as self._scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            if verb != "fit":
                warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")
            super().__init__(
                args=[verb, *args],
                parser_class=_Parser,
                parser_kwargs={"prog": "litrig"},
                seed_everything_default=0,
                trainer_defaults={} if verb == "fit" else {"devices": 1},
                save_config_callback=None,
                # Its hyperparameters would lack the values that the data decides, and need jsonargparse to reload.
                load_from_checkpoint_support=False,
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # Building a verb's parser takes a third of a second.
        return {self.verb: super().subcommands()[self.verb] | {"weights_only", "verbose", "return_predictions"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._verb_parser: Any = parser
        parser.add_argument("--run_dir", type=str | None, help="The run folder. For fit, runs/CONFIG by default.")
        if self.verb == "predict":
            parser.add_argument("--out", type=str | None, help="The Parquet file; RUN/predictions.parquet by default.")
        if self.verb == "fit":
            parser.add_argument(
                "--init_from",
                type=str | None,
                help="Start from the weights of this run, checkpoint, export, hf:// address or GPT-2.",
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
            for section, callback in _RIG_SECTIONS.items():
                parser.add_class_arguments(callback, section, skip=set(_NOT_OPTIONS), instantiate=False)
            parser.set_defaults({"ema.decay": None})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        for name, group in self._verb_parser.groups.items():
            group.title = TITLES.get(name, group.title)
        super().parse_arguments(parser, args)
        self.options: Namespace = self.config[self.verb]
        # Taken out here, because LightningCLI would silently put the file's hyperparameters over the user's flags.
        self.ckpt_path, self.options.ckpt_path = self.options.ckpt_path, None

    def before_instantiate_classes(self) -> None:
        run_dir = self.options.run_dir
        require(run_dir or self.verb != "fit", "Give --run_dir, the folder for this run's checkpoints and logs.")
        folder = RunFolder(run_dir or ".")
        is_run = self.verb == "fit" or (run_dir and folder.root.is_dir() and not is_export(folder.root))
        self.run = folder if is_run else None
        require(not (self.run and self.run.root.is_file()), f"--run_dir {run_dir} is a file. Give a folder.")
        resolution = Resolution(self.options, self.run, self.trained)
        resolution.fill_in()
        self._recorded = self._dump()
        if self.verb == "fit":
            for message in idle_options(self._args, self.options, resolution.is_prepared):
                rank_zero_only(warn)(message)
        resolution.prepare_data(self.run.data if self.run else Path(self._scratch))
        self._init_from = resolution.opened_source or self.options.get("init_from")

    def _dump(self) -> dict[str, Any]:
        config = yaml.safe_load(self.parser.dump(self.config, skip_none=False))[self.verb]
        # These are about one command; whoever reuses the file must not inherit them.
        return {name: value for name, value in config.items() if name not in ("run_dir", "allow_changes", "ckpt_path")}

    def instantiate_classes(self) -> None:
        """The data comes first, and fills in those arguments of the model that it decides and the user left out."""
        parser = self.parser_class()
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
        data, self.options.data = self.options.get("data"), None
        with user_errors_unwrapped():
            datamodule = parser.instantiate_classes(Namespace(data=data)).data if data else None
        model_arguments = self.options.model.get("init_args", Namespace())
        for name, value in getattr(datamodule, "model_settings", {}).items():
            if name in model_arguments and model_arguments[name] is None:
                model_arguments[name] = value
        with user_errors_unwrapped():
            super().instantiate_classes()
        self.datamodule = datamodule

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.config_init[self.verb]
        kwargs = {name: options.trainer[name] for name in inspect.signature(Trainer).parameters}
        if self.verb != "fit":
            root = kwargs["default_root_dir"] or (self.run.root if self.run else self._scratch)
            return rig.plain_trainer(**{**kwargs, "default_root_dir": root})
        # So that only the callback holds the source's weights, and can let go of them.
        init_from, self._init_from = self._init_from, None
        return rig.trainer(
            options.run_dir,
            **{section: options[section].as_dict() for section in _RIG_SECTIONS},
            allow_changes=options.allow_changes,
            init_from=init_from,
            ckpt_path=None if self.ckpt_path == "last" else self._named_checkpoint(),
            config=self._recorded,
            **kwargs,
        )

    def _named_checkpoint(self) -> Any:
        return self.run.best if self.run and self.ckpt_path == "best" else self.ckpt_path

    def fit(self, model: Any, datamodule: Any = None, **_: Any) -> None:
        self.trainer.fit(model, datamodule=datamodule)
        self.result = model

    def validate(self, model: Any, datamodule: Any = None, **_: Any) -> None:
        self._measure(self.trainer.validate(model, datamodule=datamodule, verbose=False, **self._weights(model)))

    def test(self, model: Any, datamodule: Any = None, **_: Any) -> None:
        self._measure(self.trainer.test(model, datamodule=datamodule, verbose=False, **self._weights(model)))

    def predict(self, model: Any, datamodule: Any = None, **_: Any) -> None:
        out = self.options.out or (self.run and self.run.root / "predictions.parquet")
        require(out, "Give --out, the Parquet file to write.")
        self.result = Path(str(out)).absolute()
        if self.result.suffix.lower() in _NOT_PARQUET:
            rank_zero_only(warn)(f"predict writes Parquet, whatever the name. Name it {self.result.stem}.parquet.")
        require(may_replace(self.result), f"{out} exists and holds no litrig predictions. Give another --out.")
        self.trainer.callbacks.append(ParquetPredictions(self.result))  # type: ignore[attr-defined]
        self.trainer.predict(model, datamodule=datamodule, return_predictions=False, **self._weights(model))

    def _weights(self, model: Any) -> dict[str, Any]:
        assert self.trained
        check_shapes(self.trained.checkpoint["state_dict"], model, self.trained.name)
        if self.trainer.is_global_zero:
            say(f"Using {self.trained}.")
        self.trainer.strategy.checkpoint_io = _Opened(self.trained.checkpoint)
        # Lightning asks for a path that exists, and then leaves the reading to its plugin.
        return {
            "ckpt_path": self.trained.name if Path(self.trained.name).exists() else self._scratch,
            "weights_only": True,
        }

    def _measure(self, results: list[Any]) -> None:
        if self.trainer.is_global_zero:
            self.result = Metrics({name: value for result in results for name, value in result.items()})
            if hasattr(self.model, "describe_metrics"):
                self.result.text = self.model.describe_metrics(self.result)
            if self.run and self.trained:
                record(
                    self.run,
                    self.verb,
                    self.result,
                    self.trained.checkpoint,
                    self._recorded,
                    self.model.hparams,
                    getattr(self.model, "has_seen_split", False),
                )
