"""Shows progress in optimizer steps: as a bar on a terminal or in a notebook, and else as plain lines."""

import contextlib
import math
import sys
import time
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from ..core.lightning_internals import callbacks_of
from ..core.messages import figure, log, say
from ..core.run.health import progress_text
from ..core.steps import steps_done
from .watch.fit_tracker import FitTracker
from .watch.fresh_metrics import FreshMetrics

_METRICS_SHOWN = 6


def has_screen() -> bool:
    """Returns whether a progress bar can redraw itself."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


class Progress(FitTracker, ProgressBar):
    """Shows a fit's progress, from where a resumed run stands. It replaces Lightning's bar.

    Args:
        line_seconds: Time between plain lines.
    """

    def __init__(self, line_seconds: float = 10.0) -> None:
        super().__init__()
        self.line_seconds = line_seconds
        self._enabled = True
        self._bar: tqdm | None = None
        #: Counts the batches of a validation, a test or a prediction.
        self._eval_bar: tqdm | None = None
        self._last_line_time = 0.0
        self._validation_metrics: FreshMetrics | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), file=kwargs.get("file"), end=kwargs.get("end", "\n"))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._last_line_time = time.monotonic()
        if self._enabled and has_screen():
            # The bar is erased at the end, so that the last line is the one that says how the run ended.
            self._bar = tqdm(
                total=self.total_steps, initial=self.step, unit="step", leave=False, dynamic_ncols=True, smoothing=0.1
            )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        previous_step = self.step
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self.step == previous_step or not self._enabled:
            return
        if self._bar is not None:
            self._bar.set_postfix_str("" if self.loss is None else f"loss {figure(self.loss)}", refresh=False)
            self._bar.update(self.step - previous_step)
        if time.monotonic() - self._last_line_time >= self.line_seconds or self.step == self.total_steps:
            self._last_line_time = time.monotonic()
            line = progress_text(self.snapshot())
            if self._bar is None:
                say(line)
            else:
                log(line)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_metrics = FreshMetrics(trainer)
        self._open_eval_bar("Validating", sum(trainer.num_val_batches))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        super().on_validation_batch_end(*args, **kwargs)
        self._advance_eval_bar()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_eval_bar()
        if self._enabled and self._validation_metrics and trainer.state.fn == "fit" and not trainer.sanity_checking:
            metrics = self._validation_metrics.since(trainer)
            monitored = [getattr(callback, "monitor", None) for callback in callbacks_of(trainer)]
            shown = [name for number, name in enumerate(metrics) if number < _METRICS_SHOWN or name in monitored]
            say("  ".join([f"step {steps_done(trainer)}", *(f"{name} {figure(metrics[name])}" for name in shown)]))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open_eval_bar("Testing", sum(trainer.num_test_batches))

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._advance_eval_bar()

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_eval_bar()

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open_eval_bar("Predicting", sum(trainer.num_predict_batches))

    def on_predict_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._advance_eval_bar()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_eval_bar()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._close_bars()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._close_bars()

    def _open_eval_bar(self, label: str, batches: float) -> None:
        if self._enabled and has_screen():
            self._eval_bar = tqdm(
                desc=label,
                total=batches if batches < math.inf else None,
                unit="batch",
                leave=False,
                delay=2,
                dynamic_ncols=True,
            )

    def _advance_eval_bar(self) -> None:
        if self._eval_bar is not None:
            self._eval_bar.update()

    def _close_eval_bar(self) -> None:
        if self._eval_bar is not None:
            self._eval_bar.close()
            self._eval_bar = None

    def _close_bars(self) -> None:
        with contextlib.suppress(OSError):
            self._close_eval_bar()
            if self._bar is not None:
                self._bar.close()
        self._bar = None
