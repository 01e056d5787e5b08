"""The only callback that saves.

It saves as a step's first micro-batch is about to start. Only there are the step before, its validation and its
epoch's end all done, with no gradient half accumulated.
"""

import math
import os
import time
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

from ..core.errors import RunError, require, require_positive
from ..core.files import PARTIAL
from ..core.lightning_internals import step_plateau_schedulers
from ..core.messages import figure, log, say
from ..core.run.checkpoint import RUN_STATE, BestScore, LoopPhase, stamp
from ..core.run.folder import RunFolder, StrPath, shown
from ..core.steps import is_logged, opens_step
from .checkpoint_io import write_failure
from .resume import checkpoint_files as files
from .resume.ranks import largest_over_ranks, on_rank_zero
from .resume.settings import environment
from .resume.start import Resume, limits, staged_start
from .watch.fit_tracker import current_shard, loss_of
from .watch.fresh_metrics import FreshMetrics
from .watch.monitors import best_mode, require_logged


def _is_out_of_time(trainer: Trainer) -> bool:
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
    return any((timer.time_remaining() or 1) <= 0 for timer in timers)


class Checkpointing(Callback):
    """Keeps RUN/checkpoints: last.ckpt, best.ckpt and the older step-N.ckpt. A run always saves at its end.

    Args:
        run_dir: The run folder.
        every_minutes: Save when this long has passed since the last save; null turns it off.
        every_n_steps: Save at each multiple of this many optimizer steps.
        every_n_epochs: Save at each multiple of this many epochs.
        every_shard: Save whenever a streaming DataModule moves on to other shards.
        keep_last: How many of the newest checkpoints to keep, last.ckpt included; -1 keeps all.
        monitor: The metric that picks best.ckpt. By default val/loss or val_loss, if the module logs one.
        mode: Whether the best value is the smallest or the largest. A loss needs none.
        allow_changes: Go on with other optimizer settings, or another division of the same global batch.
        start_from: Go back to this checkpoint instead of going on from last.ckpt.
    """

    def __init__(
        self,
        run_dir: StrPath,
        every_minutes: float | None = 10.0,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        keep_last: int = 3,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        allow_changes: bool = False,
        start_from: StrPath | None = None,
        every_shard: bool = False,
    ) -> None:
        require_positive("checkpoint.", every_minutes=every_minutes)
        require_positive("checkpoint.", every_n_steps=every_n_steps, every_n_epochs=every_n_epochs)
        require(keep_last > 0 or keep_last == -1, "--checkpoint.keep_last must be above 0, or -1 to keep all.")
        self.run = RunFolder(run_dir)
        self.every_minutes, self.every_n_steps, self.every_n_epochs = every_minutes, every_n_steps, every_n_epochs
        self.keep_last, self.monitor, self.allow_changes = keep_last, monitor, allow_changes
        self.mode = best_mode("checkpoint", monitor, mode)
        self.every_shard = every_shard
        self.start_from = None if start_from is None else Path(start_from).expanduser()
        self._reset()

    def _reset(self) -> None:
        self._resume = Resume(self.run, self.allow_changes, self.start_from)
        self._best: BestScore | None = None
        self._best_is_unsaved = self._has_trained = self._in_resumed_epoch = False
        self._loss_sum: Any = 0.0
        self._shard: str | None = None
        self._before_epoch_end: FreshMetrics | None = None
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._state_to_save: dict[str, Any] = {}

    @property
    def state_key(self) -> str:
        return RUN_STATE

    def resume_path(self) -> str | None:
        """What to give Lightning as ``ckpt_path``."""
        if self.start_from is not None:
            return str(staged_start(self.run))
        return str(self.run.last) if self.run.all_checkpoints() else None

    def state_dict(self) -> dict[str, Any]:
        # Empty in a checkpoint that someone else saves, whose place in the loop we do not know.
        return self._state_to_save

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, pl_module)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._reset()
            self._resume.choose(trainer, pl_module)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._resume.loaded(trainer, checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resume.optimizers_built(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        resume = self._resume
        resume.training_starts(trainer, pl_module)
        self._has_trained, self._in_resumed_epoch = True, bool(resume.saved)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        self._best, self._run_id = resume.saved.get("best"), on_rank_zero(trainer, self.run.ensure_run_id)
        # Early stopping or a scheduler may read one of these before the next validation.
        trainer.callback_metrics.update({k: torch.tensor(v) for k, v in resume.saved.get("metrics", {}).items()})
        if resume.rewound_to and resume.last_step is not None:
            on_rank_zero(trainer, lambda: files.abandon_after(self.run, trainer.global_step))
        if not on_rank_zero(trainer, self.run.best.exists):
            self._best = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not opens_step(trainer, batch_idx):
            return
        step = trainer.global_step
        overdue = self.every_minutes is not None and time.monotonic() - self._saved_at >= 60 * self.every_minutes
        diverged = is_logged(trainer, step) and not math.isfinite(self._loss_sum)
        overdue, diverged = map(bool, largest_over_ranks(trainer, overdue, diverged))
        if diverged:
            raise self._divergence(step)
        by_step = self.every_n_steps and step % self.every_n_steps == 0
        by_epoch = self.every_n_epochs and batch_idx == 0 and trainer.current_epoch % self.every_n_epochs == 0
        shard = current_shard(trainer) if self.every_shard else None
        by_shard, self._shard = shard != self._shard, shard
        if overdue or by_step or by_epoch or by_shard or self._best_is_unsaved or self._resume.is_changed:
            self.save(trainer, "step")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Summed on the device, and read only at logged steps and before saves.
        if (loss := loss_of(outputs)) is not None:
            self._loss_sum = self._loss_sum + loss
        if trainer.is_last_batch:
            self._before_epoch_end = FreshMetrics(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resume.validation_starts()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        metrics = trainer.callback_metrics
        self._before_epoch_end = self._before_epoch_end and FreshMetrics(trainer)
        require_logged("checkpoint", self.monitor, trainer)
        name = self.monitor or next((name for name in ("val/loss", "val_loss") if name in metrics), None)
        if name is None or trainer.sanity_checking:
            return
        value = trainer.strategy.broadcast(float(metrics[name]))
        best = self._best["value"] if self._best and self._best["metric"] == [name, self.mode] else None
        if math.isfinite(value) and (best is None or (value < best if self.mode == "min" else value > best)):
            self._best = {"metric": [name, self.mode], "value": value, "step": trainer.global_step}
            self._best_is_unsaved = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._before_epoch_end and trainer.is_global_zero:
            self._resume.warn_of_epoch_means(trainer, self._before_epoch_end.changed(trainer))
        self._before_epoch_end = None
        if self._in_resumed_epoch and trainer.is_last_batch:
            step_plateau_schedulers(trainer)
        self._in_resumed_epoch = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        out_of_time = _is_out_of_time(trainer)
        stopped_early = trainer.should_stop and not largest_over_ranks(trainer, out_of_time)[0]
        # Lightning counts an epoch that max_steps cut short as done; an extended run has to finish it.
        whole = trainer.is_last_batch
        self._write(trainer, "epoch" if whole else "step", trainer.current_epoch - (not whole), stopped_early)
        if trainer.is_global_zero:
            how = "Stopped early" if stopped_early else "Out of time" if out_of_time else "Finished"
            best = self._best
            told = f"; best {best['metric'][0]} {figure(best['value'])} at step {best['step']}" if best else ""
            say(f"{how} at step {trainer.global_step}{told}. Checkpoints are in {shown(self.run.checkpoints)}.")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._has_trained and self._resume.loaded_step is not None:
            require(
                self.start_from is None or self._resume.last_step is not None,
                f"--ckpt_path {self.start_from} is of step {trainer.global_step}, so nothing is left to train. Raise "
                "--trainer.max_steps to go on from it, or give it as --init_from to start anew from its weights.",
            )
            if trainer.is_global_zero:
                say(f"The run in {self.run} is already finished, at step {trainer.global_step}. {self._cure(trainer)}")
        # A later test() on this Trainer is to use the weights in memory.
        trainer.ckpt_path = None

    def _cure(self, trainer: Trainer) -> str:
        if _is_out_of_time(trainer):
            return "It has used up --trainer.max_time, which counts all its starts together. To go on, raise that."
        if self._resume.saved.get("stopped_early"):
            return "It stopped early. To go on, raise both --early_stopping.patience and --trainer.max_steps."
        return "To extend it, raise --trainer.max_steps or --trainer.max_epochs."

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._has_trained and trainer.state.fn == "fit" and self.run.last.exists():
            # So that fit() on this same Trainer, as in a notebook, resumes.
            self.start_from, trainer.ckpt_path = None, str(self.run.last)

    def save(self, trainer: Trainer, place: LoopPhase) -> None:
        """Save, on all ranks at once, unless nothing has happened since the last save."""
        if trainer.global_step != self._saved_step or self._best_is_unsaved or self._resume.is_changed:
            self._write(trainer, place, trainer.current_epoch)

    def _write(self, trainer: Trainer, place: LoopPhase, epoch: int, stopped_early: bool = False) -> None:
        step, resume, started = trainer.global_step, self._resume, time.monotonic()
        trained = [weight.detach() for weight in trainer.lightning_module.parameters() if weight.requires_grad]
        finite = math.isfinite(self._loss_sum) and math.isfinite(torch.nn.utils.get_total_norm(trained, math.inf))
        if largest_over_ranks(trainer, not finite)[0]:
            raise self._divergence(step)
        self._state_to_save = {
            "run_id": self._run_id,
            "place": place,
            "epoch": epoch,
            "stopped_early": stopped_early,
            "limits": limits(trainer),
            "best": self._best,
            "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
            "settings": resume.settings,
            "environment": environment(trainer, trainer.lightning_module),
            "changes": resume.changes,
        }
        incoming = self.run.checkpoints / f".incoming{PARTIAL}"
        failure: Exception | None = None
        try:
            trainer.save_checkpoint(incoming, weights_only=False)
        except (RunError, OSError) as error:
            failure = error
            trainer.strategy.barrier()  # the one in save_checkpoint, at which the other ranks are waiting
        finally:
            self._state_to_save = {}
        on_rank_zero(trainer, lambda: self._install(incoming, step, failure))
        resume.last_step, resume.is_changed, self._best_is_unsaved = step, False, False
        self._saved_step, self._saved_at = step, time.monotonic()
        log(f"Saved step {step} in {self._saved_at - started:.2f} s.")

    def _install(self, incoming: Path, step: int, failure: Exception | None) -> None:
        previous = self._resume.last_step
        try:
            if failure:
                raise failure
            # Under a stock Trainer, Lightning's own writer neither syncs nor reports a refused write.
            with incoming.open("r+b") as file:
                os.fsync(file.fileno())
            files.install(self.run, incoming, None if previous == step else previous, self._best_is_unsaved)
            files.prune(self.run, self.keep_last)
        except OSError as error:
            raise write_failure(self.run.checkpoints, error) from error
        finally:
            incoming.unlink(missing_ok=True)

    def _divergence(self, step: int) -> RunError:
        opening = f"The loss or the weights stopped being finite by step {step}. Nothing since was saved."
        if not self.run.all_checkpoints():
            return RunError(f"{opening} Run again with a lower learning rate (--model.lr).")
        return RunError(
            f"{opening} To go on, add --allow_changes and a lower --model.lr. To go further back than last.ckpt, "
            f"also give --ckpt_path one of the others in {shown(self.run.checkpoints)}."
        )
