"""Where a run is and how fast it moves, for the callbacks that show it."""

import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ...core.datamodule import from_datamodule
from ...core.errors import Stopped, first_line
from ...core.run.health import this_process
from ...core.secrets import redact
from ...core.steps import closes_step, is_logged, total_steps

_RATE_WINDOW_STEPS = 200
_STUCK_FACTOR = 5


def loss_of(outputs: Any) -> Tensor | None:
    """A training step's loss as callbacks get it: divided by the accumulation window."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss.detach() if isinstance(loss, Tensor) and loss.numel() == 1 else None


class StepLoss:
    """A step's loss, summed over its micro-batches on the device."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None

    def add(self, outputs: Any) -> None:
        if (loss := loss_of(outputs)) is not None:
            self._sum = loss if self._sum is None else self._sum + loss

    def take(self) -> float | None:
        """Reads it back, and starts the next. None if no loss was added."""
        total, self._sum = self._sum, None
        return None if total is None else float(total)


def current_shard(trainer: Trainer) -> str | None:
    """What a streaming DataModule is reading, if it has a ``current_shard``."""
    return from_datamodule(trainer, "current_shard")


class Pulse(Callback):
    """Follows a fit. :meth:`snapshot` may be called from any thread."""

    def __init__(self, stuck_minutes: float = 10.0) -> None:
        super().__init__()
        self.stuck_minutes = stuck_minutes
        self.state, self.phase = "starting", "starting"
        self.step = 0
        self.total_steps: int | None = None
        self.loss: float | None = None
        self._error: str | None = None
        self._shard: str | None = None
        self._step_loss = StepLoss()
        self._step_times: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW_STEPS)
        self._rate: float | None = None
        self._last_progress, self._longest_wait = time.time(), 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss, "longest_wait": self._longest_wait, "total_steps": self.total_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loss, self._longest_wait = state_dict["loss"], state_dict["longest_wait"]
        self.total_steps = state_dict["total_steps"]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.step = checkpoint["global_step"]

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
            "last_progress": self._last_progress,
            "stuck_after": max(60 * self.stuck_minutes, _STUCK_FACTOR * self._longest_wait),
            "error": self._error,
            "process": this_process(),
        }

    def _progressed(self, phase: str) -> None:
        now = time.time()
        if self.phase != "starting":
            self._longest_wait = max(self._longest_wait, now - self._last_progress)
        self._last_progress, self.phase = now, phase

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state, self.phase, self._error, self._last_progress = "starting", "starting", None, time.time()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state, self.step, self.total_steps = "running", trainer.global_step, total_steps(trainer)
        self._step_times.clear()
        self._step_loss = StepLoss()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._progressed("training")
        closes = closes_step(trainer, batch_idx)
        if is_logged(trainer, trainer.global_step + (not closes)):
            self._step_loss.add(outputs)
        if not closes:
            return
        self.step, self.total_steps = trainer.global_step, total_steps(trainer)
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
        if not trainer.sanity_checking:
            self._progressed("validating")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._progressed("saving")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.total_steps = total_steps(trainer)
        self._progressed("finishing")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state, self.phase, self.step = "finished", "finishing", trainer.global_step

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Stopped | KeyboardInterrupt):
            self.state = "stopped"
        else:
            self.state, self._error = "failed", redact(first_line(exception))
