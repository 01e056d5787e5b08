"""Writes RUN/telemetry.jsonl."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import psutil
import torch
from lightning import Callback, LightningModule, Trainer

from ..core.lightning_internals import datamodule_of
from ..core.parallel.shards import total_norm
from ..core.protocols import CountsBatches
from ..core.run.folder import RunFolder, StrPath
from ..core.run.history import append_row, cut_after
from ..core.steps import closes_step, is_logged, steps_done
from .sharding.strategy import is_sharding
from .watch.fit_tracker import StepLoss, current_shard
from .watch.fresh_metrics import FreshMetrics
from .watch.optional_file import OptionalFile


class Telemetry(Callback):
    """Writes a row for each logged or validated step: the module's metrics, lr, gradient norm, rates and memory.

    A row is held, in checkpoints too, until its step's validation is over. A resume cuts the file back to the
    checkpoint, so after any number of kills it is one history. What this callback measures also goes to the loggers.

    Args:
        run_dir: The run folder.
    """

    def __init__(self, run_dir: StrPath) -> None:
        self.run = RunFolder(run_dir)
        #: The row of the latest step, which its validation may still add to.
        self._held: dict[str, Any] = {}
        self._measured: dict[str, float] = {}
        self._fresh: FreshMetrics | None = None
        self._before_epoch_end: FreshMetrics | None = None
        self._step_loss = StepLoss()
        self._step_names: set[str] = set()
        self._resumed_at: list[int] = []
        self._file = OptionalFile(self.run, self.run.telemetry)
        self._is_writing = False
        self._count: Callable[[Any], tuple[int, int]] = _count_batch
        self._start_interval()

    def state_dict(self) -> dict[str, Any]:
        return {"held": dict(self._held), "resumed_at": list(self._resumed_at)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._held = dict(state_dict["held"])
        self._resumed_at = list(state_dict["resumed_at"])

    def _start_interval(self) -> None:
        self._samples = self._tokens = 0
        self._busy_seconds = self._wait_seconds = 0.0
        self._batch_ended: float | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_writing = trainer.is_global_zero
        self._step_loss = StepLoss()
        datamodule = datamodule_of(trainer)
        self._count = datamodule.count_batch if isinstance(datamodule, CountsBatches) else _count_batch
        self._start_interval()
        step = steps_done(trainer)
        if step:
            self._resumed_at.append(step)
        if self._is_writing:
            self._file.write(lambda path: cut_after(path, self._held.get("step", step + 1) - 1))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._batch_ended = None  # a save is no wait for data

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self._is_writing:
            return
        if self._batch_ended is not None:
            self._wait_seconds += time.perf_counter() - self._batch_ended
        self._flush()
        self._fresh = FreshMetrics(trainer) if is_logged(trainer, steps_done(trainer) + 1) else None
        self._batch_started = time.perf_counter()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        # The norm of a sharded gradient takes all ranks.
        if self._fresh or (is_sharding(trainer) and is_logged(trainer, steps_done(trainer) + 1)):
            # Unscaled by now, and not yet clipped.
            gradients = [p.grad.detach() for p in pl_module.parameters() if p.grad is not None and not p.grad.is_sparse]
            norm = total_norm(gradients)
            self._measured = {"lr": float(optimizer.param_groups[0].get("lr") or 0), "grad_norm": float(norm)}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._is_writing:
            return
        samples, tokens = self._count(batch)
        self._samples += samples * trainer.world_size
        self._tokens += tokens * trainer.world_size
        self._busy_seconds += time.perf_counter() - self._batch_started
        if self._fresh:
            self._step_loss.add(outputs)
            if closes_step(trainer, batch_idx):
                self._record_step(trainer, self._fresh.since(trainer))
        if trainer.is_last_batch:
            self._before_epoch_end = FreshMetrics(trainer)
        self._batch_ended = time.perf_counter()

    def _record_step(self, trainer: Trainer, logged: dict[str, float]) -> None:
        seconds = self._busy_seconds + self._wait_seconds
        counts = {"samples_per_second": self._samples, "tokens_per_second": self._tokens}
        measured = self._measured | {name: count / seconds for name, count in counts.items() if count}
        measured["data_wait_fraction"] = self._wait_seconds / seconds
        measured["memory_gb"] = psutil.Process().memory_info().rss / 1e9
        if trainer.strategy.root_device.type == "cuda":
            measured["gpu_peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        if (loss := self._step_loss.take()) is not None and "train/loss" not in logged:
            measured["train/loss"] = loss
        self._measured = {}
        self._start_interval()
        self._step_names.update(logged)
        self._add(trainer, logged | measured)
        for logger in trainer.loggers:
            logger.log_metrics(measured, step=steps_done(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fresh_validation = FreshMetrics(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_writing and not trainer.sanity_checking:
            self._add(trainer, self._fresh_validation.since(trainer))
            self._batch_ended = None
            self._before_epoch_end = FreshMetrics(trainer) if trainer.is_last_batch else None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now are the last epoch's metrics all there: the module's own on_train_epoch_end runs after ours.
        if before := self._before_epoch_end:
            # Lightning hands out the last logged step's values anew, and they are not this step's.
            stale = self._step_names.difference(before.changed(trainer))
            if values := {name: value for name, value in before.since(trainer).items() if name not in stale}:
                self._add(trainer, values, trainer.current_epoch - 1)
        self._before_epoch_end = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, pl_module)
        self._flush()
        self._is_writing = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def mark(self, trainer: Trainer, name: str, step: int) -> None:
        """Lists a step under ``name`` in the row of the current one."""
        if self._is_writing:
            self._add(trainer, {})
            self._held[name] = [*self._held.get(name, []), step]

    def note(self, trainer: Trainer, name: str, value: object) -> None:
        """Puts any JSON value into the row of the current step."""
        if self._is_writing:
            self._add(trainer, {})
            self._held[name] = value

    def _add(self, trainer: Trainer, values: dict[str, float], epoch: int | None = None) -> None:
        if self._held.get("step") != steps_done(trainer):
            self._flush()
            epoch = trainer.current_epoch if epoch is None else epoch
            self._held = {"step": steps_done(trainer), "time": round(time.time(), 3), "epoch": epoch}
            if self._resumed_at:
                self._held["resumed_at"] = self._resumed_at
                self._resumed_at = []
            if shard := current_shard(trainer):
                self._held["shard"] = shard
        # JSON has no NaN.
        self._held |= {name: value if math.isfinite(value) else None for name, value in values.items()}

    def _flush(self) -> None:
        if self._held and self._is_writing:
            row = self._held
            self._held = {}
            self._file.write(lambda path: append_row(path, row))


def _count_batch(batch: Any) -> tuple[int, int]:
    """Returns the samples and tokens in a batch, and 0 for what cannot be told."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if isinstance(ids, torch.Tensor):
        return len(ids), ids.numel()
    return _first_length(batch), 0


def _first_length(batch: Any) -> int:
    """Looks only into containers: iterating over anything else could use the batch up."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 1
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(_first_length, parts)), 0)
