"""Progress in optimizer steps: a bar on a terminal or in a notebook, plain lines elsewhere and in the log."""

import contextlib
import math
import sys
import time
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from ..core.messages import figure, log, say
from ..core.run.health import progress_text
from ..core.steps import steps_done
from .watch.fit_tracker import FitTracker
from .watch.fresh_metrics import FreshMetrics

_METRICS_SHOWN = 6


def has_screen() -> bool:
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
        self._pass_bar: tqdm | None = None
        self._line_at = 0.0
        self._validation: FreshMetrics | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), file=kwargs.get("file"), end=kwargs.get("end", "\n"))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._line_at = time.monotonic()
        if self._enabled and has_screen():
            # It does not stay, so that the last line is the one that says how the run ended.
            look: dict[str, Any] = {"unit": "step", "leave": False, "dynamic_ncols": True, "smoothing": 0.1}
            self._bar = tqdm(total=self.total_steps, initial=self.step, **look)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        before = self.step
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self.step == before or not self._enabled:
            return
        if self._bar is not None:
            self._bar.set_postfix_str("" if self.loss is None else f"loss {figure(self.loss)}", refresh=False)
            self._bar.update(self.step - before)
        if time.monotonic() - self._line_at >= self.line_seconds or self.step == self.total_steps:
            self._line_at = time.monotonic()
            (say if self._bar is None else log)(progress_text(self.snapshot()))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation = FreshMetrics(trainer)
        self._begin_pass("Validating", sum(trainer.num_val_batches))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        super().on_validation_batch_end(*args, **kwargs)
        self._advance_pass()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_pass()
        if self._enabled and self._validation and trainer.state.fn == "fit" and not trainer.sanity_checking:
            shown = list(self._validation.since(trainer).items())[:_METRICS_SHOWN]
            say("  ".join([f"step {steps_done(trainer)}", *(f"{name} {figure(value)}" for name, value in shown)]))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_pass("Testing", sum(trainer.num_test_batches))

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._advance_pass()

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_pass()

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_pass("Predicting", sum(trainer.num_predict_batches))

    def on_predict_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._advance_pass()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_pass()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._close()

    def _begin_pass(self, label: str, batches: float) -> None:
        if self._enabled and has_screen():
            self._pass_bar = tqdm(
                desc=label,
                total=batches if batches < math.inf else None,
                unit="batch",
                leave=False,
                delay=2,
                dynamic_ncols=True,
            )

    def _advance_pass(self) -> None:
        if self._pass_bar is not None:
            self._pass_bar.update()

    def _end_pass(self) -> None:
        if self._pass_bar is not None:
            self._pass_bar.close()
            self._pass_bar = None

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            self._end_pass()
            if self._bar is not None:
                self._bar.close()
        self._bar = None
