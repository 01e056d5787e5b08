"""Completes a command's options from the models that it names, and prepares its raw files."""

import copy
import pkgutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from ...core.errors import UserError, require
from ...core.messages import warn
from ...core.protocols import CompletesArguments, NamesRawData
from ...core.raw_data import Options, RawFormat, ReadsRawFiles
from ...core.run.checkpoint import Checkpoint, model_info
from ...core.run.config import flattened
from ...core.run.folder import RunFolder
from ...core.run.reading import read_checkpoint
from ...core.secrets import HIDDEN
from ...datamodules.prepare.sources import is_url
from ..training.init_from import require_same_model, take_shape
from ..weights.foreign_weights import open_source
from ..weights.trained import Trained, find_checkpoint, saved_tokenizer
from .preparation import is_missing, is_prepared, portable_path, prepare_once, training_folder
from .safe_arguments import require_safe


def _missing_credentials(name: str, url: object) -> UserError:
    return UserError(
        f"--{name} is stored without its credentials, as {url}, and they are needed now. "
        f"Give --{name} again, with the whole URL."
    )


class Resolution:
    """Changes a command's parsed ``options`` in place.

    Args:
        options: The verb's options, with ``model`` and perhaps ``data``.
        run: The run folder, if the command has one.
        trained: The model of validate, test and predict; None for fit.
        backed_up_config: Returns the config in the run's backup, which is empty if that has no checkpoint.
    """

    def __init__(
        self,
        options: Namespace,
        run: RunFolder | None,
        trained: Trained | None,
        backed_up_config: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self._backed_up_config = backed_up_config
        self.options = options
        self.run = run
        self.trained = trained
        self.model_class = pkgutil.resolve_name(options.model.class_path)
        self.model = options.model.get("init_args", Namespace())
        data = options.get("data")
        data_class = pkgutil.resolve_name(data.class_path) if data else None
        self.data = data.get("init_args", Namespace()) if data else Namespace()
        # A DataModule that takes no path finds its files by itself.
        reads_raw_files = isinstance(data_class, ReadsRawFiles) and self.data.get("path") is not None
        self._raw_formats: list[RawFormat] = list(data_class.raw_formats) if data_class and reads_raw_files else []
        #: What --init_from names, if it had to be read here.
        self.opened_source: Trained | None = None

    @cached_property
    def _raw_format(self) -> RawFormat | None:
        """The DataModule's format that the model asks for, else its first."""
        wanted = self.model_class.raw_data if isinstance(self.model_class, NamesRawData) else None
        named = [raw_format for raw_format in self._raw_formats if raw_format.name == wanted]
        return next(iter(named or self._raw_formats), None)

    @cached_property
    def _own_checkpoint(self) -> Checkpoint:
        """A checkpoint of the run. It is empty for a run that has not begun."""
        if self.trained:
            return self.trained.checkpoint
        if self.run and self.run.all_checkpoints():
            return read_checkpoint(find_checkpoint(self.run.root))
        return {}

    @cached_property
    def _trained_checkpoint(self) -> Checkpoint:
        """The trained model that the data has to suit. It is empty for a model that trains from scratch."""
        init_from = self.options.get("init_from")
        if not (self.trained or init_from):
            return {}
        # A run that has begun no longer needs the model that it started from.
        if self._own_checkpoint:
            return self._own_checkpoint
        self.opened_source = open_source(init_from)
        require_same_model(self.opened_source, self.model_class)
        return self.opened_source.checkpoint

    @cached_property
    def _is_prepared(self) -> bool:
        # A URL whose credentials are hidden cannot be listed.
        if self._raw_format is None or HIDDEN in str(self.data.path):
            return False
        return is_prepared(self._raw_format, self.data.path)

    @property
    def has_raw_files(self) -> bool:
        return self._raw_format is not None and not self._is_prepared

    def unused_data_options(self) -> set[str]:
        """Returns the DataModule's arguments that are only for raw files, if the data is prepared already."""
        if not self._is_prepared:
            return set()
        return {name for raw_format in self._raw_formats for name in raw_format.unused_options(self.data.path)}

    def fill_in(self) -> None:
        """Makes the changes that belong in the recorded config."""
        for name in ("path", *self._raw_format.file_options) if self._raw_format else ():
            if self.data.get(name):
                self.data[name] = portable_path(self.data[name])
        if self._raw_format and self._raw_format.kept_options and self.has_raw_files:
            self._keep_options(self._raw_format)
        as_typed = copy.deepcopy(self.model.as_dict())
        if self.options.get("shape_from_init"):
            self._take_shape()
        if isinstance(self.model_class, CompletesArguments):
            self._let_model_complete()
        # Both take values from a checkpoint, and the parser would construct any class that these name.
        taken = {name: value for name, value in self.model.as_dict().items() if value != as_typed.get(name)}
        require_safe("model", self.model_class, taken, "The checkpoint")

    def _keep_options(self, raw_format: RawFormat) -> None:
        """Has raw files prepared the way that they were when the run began, on this machine or another."""
        checkpoint = self._own_checkpoint
        config = model_info(checkpoint).get("config", {}) if checkpoint else self._backed_up_config()
        began_with = (config.get("data") or {}).get("init_args") or checkpoint.get("datamodule_hyper_parameters", {})
        if any(name in began_with for name in raw_format.options):
            for name, earlier in raw_format.kept_options.items():
                if name in self.data and self.data[name] is None:
                    self.data[name] = began_with.get(name, earlier)

    def _take_shape(self) -> None:
        require(self.options.init_from, "This config takes its shape from --init_from. Give the model to start from.")
        take_shape(self.model, self.model_class, self._trained_checkpoint.get("hyper_parameters", {}))
        if self.data.get("context") and self.model.get("context"):
            self.data.context = min(self.data.context, self.model.context)

    def _let_model_complete(self) -> None:
        model, data = dict(vars(self.model)), dict(vars(self.data))
        self.model_class.complete_arguments(model, data, self._own_checkpoint.get("hyper_parameters", {}))
        vars(self.model).update(model)
        vars(self.data).update(data)

    def prepare_data(self, store: Path) -> None:
        """Prepares raw files under ``store``, and points the DataModule's ``path`` at the result."""
        raw_format = self._raw_format
        if raw_format is None or self._is_prepared:
            return
        data = self.data.as_dict()
        folder = None
        inputs = {name: str(data[name]) for name in ("path", *raw_format.file_options) if data.get(name)}
        # Local files are read again, since they may have changed.
        if self.trained or is_missing(data["path"]) or all(map(is_url, inputs.values())):
            folder = training_folder(raw_format, data, store, self._own_checkpoint)
        if folder is None:
            for name, source in inputs.items():
                if HIDDEN in source:
                    raise _missing_credentials(f"data.{name}", source)
            options = {name: data[name] for name in raw_format.options if name in data}
            folder = prepare_once(raw_format, data["path"], options | self._options_from_model(raw_format), store)
        self.data.path = str(folder)

    def check_credentials(self) -> None:
        """Refuses a URL from a stored config, whose credentials are hidden. Raw files that are prepared need none.

        Of a hidden key it only warns, since the class may not use it.
        """
        unused = [f"data.{name}" for name in self._raw_format.file_options] if self._raw_format else []
        for name, value in flattened(self.options.as_dict()):
            if name in unused or not isinstance(value, str | list) or HIDDEN not in str(value):
                continue
            if is_url(str(value)):
                raise _missing_credentials(name, value)
            warn(f"The credential in --{name} is not stored with the run. If it is needed, give --{name} again.")

    def _options_from_model(self, raw_format: RawFormat) -> Options:
        """Returns what a trained model decides, so that raw files are prepared the way that its own were."""
        decided: dict[str, Any] = {}
        for name in raw_format.model_options:
            if name == "tokenizer":
                decided[name] = saved_tokenizer(self._trained_checkpoint)
            else:
                decided[name] = self._trained_checkpoint.get("hyper_parameters", {}).get(name)
        if "tokenizer" in decided and not decided["tokenizer"]:
            are_foreign_weights = self._trained_checkpoint and "global_step" not in self._trained_checkpoint
            require(
                not are_foreign_weights or self.data.get("tokenizer") not in (None, "bpe"),
                f"{self.options.get('init_from')} comes with no tokenizer. Give the one that it was trained with, "
                "such as --data.tokenizer openai-community/gpt2, or give --data.path its token files.",
            )
        return {name: value for name, value in decided.items() if value}
