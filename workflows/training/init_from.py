"""Starts a new run from the weights of another model."""

import inspect
import os
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ...callbacks.resume.settings import check_shapes
from ...core.errors import require
from ...core.messages import counted, say
from ...core.parallel.shards import load_whole_weights
from ...core.protocols import (
    HasArchitectureSettings,
    HasOptionalWeights,
    HasShapelessSettings,
    HasTokenizer,
    HasTunableSettings,
)
from ...core.run.checkpoint import Origin, class_name, class_path, default_settings, is_our_model, model_info, stamp
from ...core.run.folder import StrPath
from ...core.tokenizer import Tokenizer
from ...lit_models import BaseModule
from ..weights.foreign_weights import open_source
from ..weights.trained import Trained, saved_tokenizer


def take_shape(arguments: MutableMapping[str, Any], model_class: type, saved: Mapping[str, Any]) -> None:
    """Gives a model the saved settings that make it the same network, wherever it was left at its default."""
    tunable = model_class.tunable_settings if isinstance(model_class, HasTunableSettings) else ()
    about_training = {*inspect.signature(BaseModule).parameters, *tunable}
    parameters = inspect.signature(model_class).parameters
    for name, value in saved.items():
        default = parameters[name].default if name in parameters else None
        if name in arguments and name not in about_training and arguments[name] == default:
            arguments[name] = value


def require_same_model(source: Trained, model_class: type) -> None:
    """Refuses one of litrig's models for another. For a user's module, the weights' names and shapes decide."""
    theirs = model_info(source.checkpoint).get("model_class", "")
    lineage = map(class_path, model_class.__mro__)
    are_ours = is_our_model(theirs) and is_our_model(class_path(model_class))
    require(
        not are_ours or theirs in lineage,
        f"{source.name} is a {class_name(theirs)}, and its weights do not fit a {model_class.__name__}. "
        "Give a --config of the same model.",
    )


def _origin(source: str) -> Origin:
    """Returns what a model card says of the source. Of a path or a bucket it keeps only the name."""
    path = Path(source).expanduser()
    name = source.removeprefix("hf://")
    if "://" in name or source.startswith("hf://buckets/"):
        return {"name": path.name, "is_hub_model": False}
    if not path.exists():
        return {"name": name, "is_hub_model": name.count("/") < 2}
    path = path.absolute()
    return {"name": (path.parents[1] if path.parent.name == "checkpoints" else path).name, "is_hub_model": False}


def _architecture_settings(module: LightningModule) -> Sequence[str]:
    if isinstance(module, HasArchitectureSettings):
        return module.architecture_settings
    return module.shapeless_settings if isinstance(module, HasShapelessSettings) else ()


def _new_weights(module: LightningModule, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the module's weights that the source lacks, and may."""
    if not isinstance(module, HasOptionalWeights):
        return {}
    weights = module.state_dict().items()
    return {name: value for name, value in weights if name.startswith(module.optional_weights) and name not in saved}


class InitFrom(Callback):
    """Loads the source's weights into a new run. A run that has a checkpoint of its own resumes instead."""

    def __init__(self, source: StrPath | Trained) -> None:
        self._opened = source if isinstance(source, Trained) else None
        self.source: StrPath = source.name if isinstance(source, Trained) else source
        self._origin: Origin | None = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, pl_module)["started_from"] = self._origin

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._origin = model_info(checkpoint).get("started_from")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        opened = self._opened
        self._opened = None
        if trainer.global_step:
            return  # a second fit on this Trainer goes on from the weights in memory
        if trainer.ckpt_path:
            if trainer.is_global_zero:
                say(f"--init_from {self.source} is not used: this run has a checkpoint of its own.")
            return
        source = opened or open_source(os.fspath(self.source))
        require_same_model(source, type(pl_module))
        theirs = saved_tokenizer(source.checkpoint)
        ours = pl_module.tokenizer if isinstance(pl_module, HasTokenizer) else None
        require(
            not (theirs and isinstance(ours, Tokenizer)) or theirs.vocabulary == ours.vocabulary,
            f"The data has another vocabulary than {source.name} was trained on. Give --data.path raw files of the "
            "kind that it learnt from, which are then tokenized to match.",
        )
        weights = source.checkpoint["state_dict"]
        new = _new_weights(pl_module, weights)
        check_shapes({**weights, **new}, pl_module, source.name, " --shape_from_init true takes them.")
        saved = source.checkpoint.get("hyper_parameters", {})
        if "format" in model_info(source.checkpoint):  # of weights from elsewhere, a setting may be unknown
            saved = {**default_settings(type(pl_module)), **saved}
        for name in _architecture_settings(pl_module):
            require(
                name != "fingerprint" or saved.get(name) in (None, pl_module.hparams[name]),
                f"{source.name} needs its own base, {saved.get('pretrained')}; this one has another fingerprint.",
            )
            require(
                saved.get(name, pl_module.hparams[name]) == pl_module.hparams[name],
                f"{source.name} was trained with --model.{name} {saved.get(name)}, not {pl_module.hparams[name]}. "
                "Its weights would fit and mean something else, so give the same value.",
            )
        load_whole_weights(pl_module, weights, pl_module.strict_loading and not new)
        self._origin = _origin(source.name)
        if trainer.is_global_zero:
            notes = [*source.notes, *([f"It lacks {counted(len(new), 'tensor')}, which start anew."] if new else [])]
            say(" ".join([f"Starting from the weights of {source}.", *notes]))
