"""Starts a new run from the weights of another model."""

import inspect
import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ...callbacks.resume.settings import check_shapes
from ...core.errors import require
from ...core.messages import say
from ...core.run.checkpoint import class_name, class_path, is_our_model
from ...core.run.folder import StrPath
from ...core.tokenizer import Tokenizer
from ...lit_models import BaseModule
from ..weights.foreign_weights import open_source
from ..weights.trained import Trained, saved_tokenizer


def take_shape(arguments: MutableMapping[str, Any], model_class: type, saved: Mapping[str, Any]) -> None:
    """Give a model the saved settings that make it the same network, wherever it was left at its default."""
    about_training = {*inspect.signature(BaseModule).parameters, *getattr(model_class, "tunable_settings", ())}
    parameters = inspect.signature(model_class).parameters
    for name, value in saved.items():
        default = parameters[name].default if name in parameters else None
        if name in arguments and name not in about_training and arguments[name] == default:
            arguments[name] = value


def require_same_model(source: Trained, model_class: type) -> None:
    """Between litrig's own models. A user's module may hold any net, so its weights' names and shapes decide."""
    theirs, lineage = source.checkpoint.get("litrig", {}).get("model_class", ""), map(class_path, model_class.__mro__)
    are_ours = is_our_model(theirs) and is_our_model(class_path(model_class))
    require(
        not are_ours or theirs in lineage,
        f"{source.name} is a {class_name(theirs)}, and its weights do not fit a {model_class.__name__}. "
        "Give a --config of the same model.",
    )


def _credit(source: str) -> dict[str, Any]:
    """What a model card says of the source. Of a path it keeps only the name."""
    path, name = Path(source).expanduser(), source.removeprefix("hf://")
    if not path.exists():
        return {"name": name, "is_hub_model": name.count("/") < 2}
    path = path.absolute()
    return {"name": (path.parents[1] if path.parent.name == "checkpoints" else path).name, "is_hub_model": False}


class InitFrom(Callback):
    """A run that has a checkpoint of its own resumes instead."""

    def __init__(self, source: StrPath | Trained) -> None:
        self._opened = source if isinstance(source, Trained) else None
        self.source: StrPath = source.name if isinstance(source, Trained) else source
        self._credit: dict[str, Any] | None = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault("litrig", {})["started_from"] = self._credit

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._credit = checkpoint.get("litrig", {}).get("started_from")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        opened, self._opened = self._opened, None
        if trainer.ckpt_path:
            if trainer.is_global_zero:
                say(f"--init_from {self.source} is not used: this run has a checkpoint of its own.")
            return
        source = opened or open_source(os.fspath(self.source))
        require_same_model(source, type(pl_module))
        theirs, ours = saved_tokenizer(source.checkpoint), getattr(pl_module, "tokenizer", None)
        require(
            not (theirs and isinstance(ours, Tokenizer)) or theirs.vocabulary == ours.vocabulary,
            f"The data has another vocabulary than {source.name} was trained on. Give --data.path raw files of the "
            "kind that it learnt from, which are then tokenized to match.",
        )
        check_shapes(source.checkpoint["state_dict"], pl_module, source.name, " --shape_from_init true takes them.")
        saved = source.checkpoint.get("hyper_parameters", {})
        for name in getattr(pl_module, "architecture_settings", ()):
            require(
                saved.get(name, pl_module.hparams[name]) == pl_module.hparams[name],
                f"{source.name} was trained with --model.{name} {saved.get(name)}, not {pl_module.hparams[name]}. "
                "Its weights would fit and mean something else, so give the same value.",
            )
        pl_module.load_state_dict(source.checkpoint["state_dict"], strict=pl_module.strict_loading)
        self._credit = _credit(source.name)
        if trainer.is_global_zero:
            say(" ".join([f"Starting from the weights of {source}.", *source.notes]))
