"""Writes RUN/config.yaml, and the copy of it that every checkpoint carries."""

import json
import time
from typing import Any

import yaml
from lightning import Callback, LightningModule, Trainer

from ...core.files import write_text
from ...core.lightning_internals import change_logged_hyperparameters, datamodule_of
from ...core.messages import log, warn
from ...core.run.checkpoint import Checkpoint, class_path, own_arguments, stamp
from ...core.run.folder import RunFolder, shown
from ...core.run.plain import to_plain
from ...core.secrets import without_secrets
from ...core.steps import run_seed

_HEADER = "# litrig writes this file at every fit.\n"
_TRAINER_ARGUMENTS = ("max_steps", "max_epochs", "accumulate_grad_batches", "precision")


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(to_plain(value)[0], default=str, skipkeys=True))


def _hide_credentials(name: str, value: Any) -> Any:
    plain = to_plain(value)[0]
    hidden = without_secrets(plain, name)
    return value if hidden is plain else hidden


def _describe(part: Any) -> dict[str, Any]:
    """Returns a module or a DataModule as LightningCLI would record it."""
    return {"class_path": class_path(type(part)), "init_args": _as_json(own_arguments(type(part), part.hparams))}


class RunConfig(Callback):
    """Records the configuration once a fit has been accepted. A run made in Python is described by its objects."""

    def __init__(self, run: RunFolder, config: dict[str, Any] | None) -> None:
        self.run = run
        self._given = config
        self._config: dict[str, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for owner in (pl_module, datamodule_of(trainer)):
            change_logged_hyperparameters(owner, _hide_credentials)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._config = without_secrets(_as_json(self._given) if self._given else _from_objects(trainer))
        if not trainer.is_global_zero:
            return
        self.run.ensure_run_id()
        if self.run.config.exists() and not self.run.config.read_bytes().startswith(_HEADER.encode()):
            kept = self.run.config.replace(self.run.root / f"config-{time.strftime('%Y%m%d-%H%M%S')}.yaml")
            warn(f"A run keeps its resolved configuration in config.yaml. Your own file is now {shown(kept)}.")
        write_text(self.run.config, _HEADER + yaml.safe_dump(self._config, sort_keys=False))
        log(f"Config: {json.dumps(self._config)}")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.run.config.exists():  # a finished run that has just been pulled from its backup
            self.on_train_start(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        stamp(checkpoint, pl_module)["config"] = self._config


def _from_objects(trainer: Trainer) -> dict[str, Any]:
    config = {"seed_everything": run_seed(), "model": _describe(trainer.lightning_module)}
    if (datamodule := datamodule_of(trainer)) is not None:
        config["data"] = _describe(datamodule)
    return config | {"trainer": {name: getattr(trainer, name) for name in _TRAINER_ARGUMENTS}}
