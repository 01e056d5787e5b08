"""Keeps the habits of a project that was written for a stock Trainer working under the rig."""

from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from ...callbacks import Checkpointing
from ...callbacks.state.project import is_foreign
from ...core import lightning_internals as internals
from ...core.errors import require
from ...core.messages import say, warn
from ...core.run.checkpoint import run_state
from ...core.run.folder import RunFolder, shown
from ...core.run.plain import from_plain, to_plain, unreadable_in
from ...core.run.reading import newest_intact, read_checkpoint
from ...lit_models import BaseModule

_DEFAULT_EPOCHS = 1000


class RunCheckpoints(Checkpoint):
    """Is ``trainer.checkpoint_callback`` in a project that has no ModelCheckpoint, and answers for the run folder."""

    def __init__(self, saver: Checkpointing) -> None:
        self._saver = saver
        self.dirpath = str(saver.run.checkpoints)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if len(trainer.checkpoint_callbacks) > 1:  # the module's configure_callbacks has brought its own
            internals.set_callbacks(trainer, [one for one in internals.callbacks_of(trainer) if one is not self])
        elif stage == "fit" and trainer.is_global_zero and is_foreign(pl_module):
            stored = from_plain(*to_plain(dict(pl_module.hparams)))
            if objects := [str(name) for name, value in stored.items() if unreadable_in(value)]:
                say(
                    f"The run's checkpoints leave out the objects among the hyperparameters: {', '.join(objects)}. "
                    "For load_from_checkpoint, pass them to it, or give the Trainer a ModelCheckpoint."
                )

    @property
    def last_model_path(self) -> str:
        return str(self._saver.run.last) if self._saver.run.last.exists() else ""

    @property
    def best_model_path(self) -> str:
        """With no metric to follow it is the last checkpoint, as for Lightning's default ModelCheckpoint."""
        return str(self._saver.run.best) if self._saver.run.best.exists() else self.last_model_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """After ddp_spawn, Lightning hands back rank 0's path, which the run folder already gives."""

    @property
    def best_model_score(self) -> torch.Tensor | None:
        score = self._saver.best.score
        return None if score is None else torch.tensor(score["value"])

    @property
    def monitor(self) -> str | None:
        score = self._saver.best.score
        return self._saver.monitor if score is None else score["metric"][0]


class StockHabits(Callback):
    """Adjusts, at the start of a call, what depends on the module or on the user's callbacks.

    Args:
        run: The run folder.
        is_default_precision: Whether the Trainer's mixed precision is litrig's default, and not the user's choice.
        has_length: Whether the user gave max_epochs.
    """

    def __init__(self, run: RunFolder, is_default_precision: bool, has_length: bool) -> None:
        self._run = run
        self._is_default_precision = is_default_precision
        self._has_length = has_length

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._is_default_precision and not isinstance(pl_module, BaseModule) and not self._began_mixed():
            # Someone else's module has trained in full precision so far.
            package: Any = internals.package_of(type(trainer))
            trainer.strategy.precision_plugin = package.plugins.Precision()
        self._is_default_precision = False
        if stage != "fit":
            return
        for callback in filter(is_foreign, internals.callbacks_of(trainer)):
            if internals.is_a(callback, "SaveConfigCallback"):
                self._let_it_rerun(trainer, callback)
            elif internals.is_a(callback, "ModelCheckpoint"):
                self._keep_it_apart(trainer, callback)
        if not self._has_length and trainer.max_epochs == _DEFAULT_EPOCHS and trainer.is_global_zero:
            warn(
                f"The run has no length, so Lightning will end it after {_DEFAULT_EPOCHS:,} epochs. Give "
                "--trainer.max_steps or --trainer.max_epochs; a max_epochs of -1 never ends."
            )

    def _began_mixed(self) -> bool:
        last = newest_intact(self._run)
        saved = run_state(read_checkpoint(last)) if last else {}
        return saved.get("environment", {}).get("precision", "").endswith("mixed")

    def _let_it_rerun(self, trainer: Trainer, callback: Any) -> None:
        """A LightningCLI refuses to write its config twice into one folder, and a resumed run has one folder."""
        callback.overwrite = True
        if Path(trainer.log_dir or "", callback.config_filename).absolute() == self._run.config:
            callback.config_filename = "cli-config.yaml"

    def _keep_it_apart(self, trainer: Trainer, callback: Any) -> None:
        if callback.dirpath is None and not trainer.loggers:
            is_ours = Path(trainer.default_root_dir, "checkpoints").absolute() == self._run.checkpoints
            callback.dirpath = str(self._run.root / "model_checkpoints") if is_ours else None
        is_in_ours = (
            callback.dirpath is not None and Path(callback.dirpath).resolve() == self._run.checkpoints.resolve()
        )
        require(
            not (is_in_ours and (callback.save_last or callback.filename in ("best", "last"))),
            f"The ModelCheckpoint would write over the run's own files in {shown(self._run.checkpoints)}. "
            "Give it another dirpath, or give another --run_dir.",
        )
