"""Completes a command's options from the models that it names, and prepares its raw files."""

import pkgutil
from functools import cached_property
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from ...core.errors import require
from ...core.run.folder import RunFolder
from ...core.run.reading import read_checkpoint
from ...datamodules import ChainGraphs, MarketShards, TokenFiles
from ...lit_models import MusicTransformer
from ..training.init_from import require_same_model, take_shape
from ..weights.foreign_weights import open_source
from ..weights.trained import Trained, find_checkpoint, saved_tokenizer
from .preparation import is_gone, is_prepared, portable_path, prepare_once, trained_on

#: What the raw files of our DataModules are prepared as.
_RAW_KINDS = {TokenFiles: "text", MarketShards: "market", ChainGraphs: "graphs"}


class Resolution:
    """Changes ``options`` in place. ``trained`` is the model of validate, test and predict, and None for fit."""

    def __init__(self, options: Namespace, run: RunFolder | None, trained: Trained | None) -> None:
        self.options, self.run, self.trained = options, run, trained
        self.model_class = pkgutil.resolve_name(options.model.class_path)
        self.model = options.model.get("init_args", Namespace())
        data = options.get("data")
        data_class = pkgutil.resolve_name(data.class_path) if data else object
        self.kind = next((kind for ours, kind in _RAW_KINDS.items() if issubclass(data_class, ours)), None)
        if self.kind == "text" and issubclass(self.model_class, MusicTransformer):
            self.kind = "midi"
        self.data = data.init_args if self.kind else Namespace()
        #: What --init_from names, if it had to be read here.
        self.opened_source: Trained | None = None

    @cached_property
    def _own(self) -> dict[str, Any]:
        """A checkpoint of the run, if it has begun."""
        if self.trained:
            return self.trained.checkpoint
        return read_checkpoint(find_checkpoint(self.run.root)) if self.run and self.run.all_checkpoints() else {}

    @cached_property
    def _origin(self) -> dict[str, Any]:
        """The trained model that the data has to suit, if there is one. A run that has begun needs no other."""
        init_from = self.options.get("init_from")
        if self.trained or not init_from or self._own:
            return self._own if self.trained or init_from else {}
        self.opened_source = open_source(init_from)
        require_same_model(self.opened_source, self.model_class)
        return self.opened_source.checkpoint

    @cached_property
    def is_prepared(self) -> bool:
        """Whether --data.path names what one of our DataModules reads as it is."""
        return self.kind is not None and is_prepared(self.kind, self.data.path)

    def fill_in(self) -> None:
        """What belongs in the recorded config."""
        for name in ("path", "triples"):
            if self.data.get(name):
                self.data[name] = portable_path(self.data[name])
        if self.options.get("shape_from_init"):
            require(
                self.options.init_from, "This config takes its shape from --init_from. Give the model to start from."
            )
            take_shape(self.model, self.model_class, self._origin.get("hyper_parameters", {}))
            if self.data.get("context") and self.model.get("context"):
                self.data.context = min(self.data.context, self.model.context)
        if self.model.get("pretrained") and self.kind == "graphs":
            self.data.tokenizer = self.data.tokenizer or self.model.pretrained
            # So that a run that has begun needs no network.
            saved = self._own.get("hyper_parameters", {})
            if saved.get("pretrained") == self.model.pretrained:
                self.model.pretrained_shape = saved["pretrained_shape"]
            elif not self._own:
                self.model.pretrained_shape = None  # from another run's config, it would skip the weights

    def prepare_data(self, store: Path) -> None:
        """Raw files for a model that has been trained are prepared the way that its own were."""
        if self.kind is None or self.is_prepared:
            return
        data = self.data.as_dict()
        if (self.trained or is_gone(data["path"])) and (own := trained_on(self.kind, data, store, self._own)):
            self.data.path = own
            return
        origin = self._origin if "tokenizer" in data else {}
        tokenizer = saved_tokenizer(origin)
        require(
            tokenizer or not origin or "global_step" in origin or data["tokenizer"] not in (None, "bpe"),
            f"{self.options.get('init_from')} comes with no tokenizer. Give the one that it was trained with, such as "
            "--data.tokenizer openai-community/gpt2, or give --data.path its token files.",
        )
        relations = origin.get("hyper_parameters", {}).get("relations")
        self.data.path = prepare_once(self.kind, data, store, tokenizer, relations)
