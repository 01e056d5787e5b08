"""RUN/config.yaml, and the copy of it that every checkpoint carries."""

import json
import time
from typing import Any

import yaml
from lightning import Callback, LightningModule, Trainer

from ...core.files import write_text
from ...core.messages import log, warn
from ...core.run.checkpoint import class_path, own_settings
from ...core.run.folder import RunFolder, shown
from ...core.secrets import without_secrets
from ...core.steps import run_seed

_HEADER = "# litrig writes this file at every fit.\n"


def _describe(part: Any) -> dict[str, Any]:
    plain = json.loads(json.dumps(own_settings(part.hparams), default=str))
    return {"class_path": class_path(type(part)), "init_args": plain}


class RunConfig(Callback):
    """Records the configuration once a fit has been accepted. A run made in Python is described by its objects."""

    def __init__(self, run: RunFolder, config: dict[str, Any] | None) -> None:
        self.run, self._given = run, config
        self._config: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._config = without_secrets(self._given or self._from_objects(trainer, pl_module))
        if trainer.is_global_zero:
            self.run.ensure_run_id()
            if self.run.config.exists() and not self.run.config.read_bytes().startswith(_HEADER.encode()):
                kept = self.run.config.replace(self.run.root / f"config-{time.strftime('%Y%m%d-%H%M%S')}.yaml")
                warn(f"A run keeps its resolved configuration in config.yaml. Your own file is now {shown(kept)}.")
            write_text(self.run.config, _HEADER + yaml.safe_dump(self._config, sort_keys=False))
            log(f"Config: {json.dumps(self._config)}")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault("litrig", {})["config"] = self._config

    @staticmethod
    def _from_objects(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        config = {"seed_everything": run_seed(), "model": _describe(module)}
        if (datamodule := getattr(trainer, "datamodule", None)) is not None:
            config["data"] = _describe(datamodule)
        names = ("max_steps", "max_epochs", "accumulate_grad_batches", "precision")
        return {**config, "trainer": {name: getattr(trainer, name) for name in names}}
