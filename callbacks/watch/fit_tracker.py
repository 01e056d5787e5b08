"""Tracks where a run is and how fast it moves, for the callbacks that show it."""

import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ...core.errors import Stopped, summary
from ...core.lightning_internals import datamodule_of
from ...core.run import health
from ...core.secrets import redact
from ...core.steps import closes_step, is_logged, is_out_of_time, steps_done, total_steps

_RATE_WINDOW_STEPS = 200
_STUCK_FACTOR = 5


def loss_of(outputs: Any) -> Tensor | None:
    """Returns a training step's loss as callbacks get it: divided by the accumulation window."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss.detach() if isinstance(loss, Tensor) and loss.numel() == 1 else None


class StepLoss:
    """Sums a step's loss over its micro-batches on the device."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None

    def add(self, outputs: Any) -> None:
        if (loss := loss_of(outputs)) is not None:
            self._sum = loss if self._sum is None else self._sum + loss

    def take(self) -> float | None:
        """Reads the sum back from the device, and starts the next. Returns None if no loss was added."""
        total = self._sum
        self._sum = None
        return None if total is None else float(total)


def current_shard(trainer: Trainer) -> str | None:
    """Returns what a streaming DataModule is reading."""
    # Testing against the Protocol StreamsShards is slow, and this is called at every step.
    return getattr(datamodule_of(trainer), "current_shard", None)


class FitTracker(Callback):
    """Follows a fit's state, step, loss and throughput. :meth:`snapshot` may be called from any thread."""

    def __init__(self, stuck_minutes: float = 10.0) -> None:
        super().__init__()
        self.stuck_minutes = stuck_minutes
        self.state = "starting"
        self.phase = "starting"
        self.step = 0
        self.total_steps: int | None = None
        self.loss: float | None = None
        self._error: str | None = None
        self._shard: str | None = None
        self._step_loss = StepLoss()
        self._step_times: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW_STEPS)
        self._rate: float | None = None
        self._last_progress = time.time()
        self._longest_wait = 0.0
        #: The watchdog's count of the current wait, which leaves out the time for which the process was suspended.
        self.wait_at_most = math.inf
        #: Why a run has stopped, where that was no signal.
        self._reason: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss, "longest_wait": self._longest_wait, "total_steps": self.total_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loss = state_dict["loss"]
        self._longest_wait = state_dict["longest_wait"]
        self.total_steps = state_dict["total_steps"]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.step = checkpoint["global_step"]

    @property
    def last_progress(self) -> float:
        return max(self._last_progress, health.last_activity)

    @property
    def unusual_wait(self) -> float:
        return _STUCK_FACTOR * self._longest_wait

    @property
    def stuck_after(self) -> float:
        return max(60 * self.stuck_minutes, self.unusual_wait)

    def snapshot(self) -> dict[str, Any]:
        steps_left = self.total_steps - self.step if self.total_steps and self.state == "running" else 0
        return {
            "time": time.time(),
            "state": self.state,
            "phase": self.phase,
            "step": self.step,
            "total_steps": self.total_steps,
            "shard": self._shard,
            "loss": self.loss,
            "steps_per_second": self._rate,
            "seconds_left": steps_left / self._rate if steps_left and self._rate else None,
            "last_progress": self.last_progress,
            "stuck_after": self.stuck_after,
            "error": self._error,
            "reason": self._reason,
            "process": health.this_process(),
        }

    def _note_position(self, trainer: Trainer) -> None:
        self.step = steps_done(trainer)
        total = total_steps(trainer)
        # A changing accumulation or changing data makes the total an estimate.
        self.total_steps = total and max(total, self.step)

    def progressed(self, phase: str) -> None:
        now = time.time()
        if self.phase != "starting":
            self._longest_wait = max(self._longest_wait, min(now - self._last_progress, self.wait_at_most))
        self._last_progress = now
        self.phase = phase

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state = self.phase = "starting"
        self._error = self._reason = None
        self._last_progress = time.time()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state = "running"
        self._note_position(trainer)
        self._step_times.clear()
        self._step_loss = StepLoss()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._leave_save("training")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._leave_save("validating")

    def _leave_save(self, phase: str) -> None:
        """A stop request waits far longer for a save than for a batch, so the next batch must not pass for one."""
        if self.phase == "saving":
            self.progressed(phase)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.progressed("training")
        closes = closes_step(trainer, batch_idx)
        if is_logged(trainer, steps_done(trainer) + (not closes)):
            self._step_loss.add(outputs)
        if not closes:
            return
        self._note_position(trainer)
        self._shard = current_shard(trainer)
        if (loss := self._step_loss.take()) is not None:
            self.loss = loss if math.isfinite(loss) else None
        now = time.perf_counter()
        if self._step_times:
            then, step_then = self._step_times[0]
            self._rate = (self.step - step_then) / (now - then)
        self._step_times.append((now, self.step))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self.progressed("starting" if trainer.sanity_checking else "validating")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.progressed("saving")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_position(trainer)
        self.progressed("finishing")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = steps_done(trainer)
        self.phase = "finishing"
        is_cut_short = is_out_of_time(trainer) and self.step != self.total_steps
        self.state = "stopped" if is_cut_short else "finished"
        self._reason = "out of time: max_time is used up" if is_cut_short else None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.record_end(exception)

    def record_end(self, exception: BaseException) -> None:
        if isinstance(exception, Stopped | KeyboardInterrupt):
            self.state = "stopped"
        else:
            self.state = "failed"
            self._error = redact(summary(exception))
