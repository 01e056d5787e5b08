"""The loggers that litrig attaches. A run is worth more than its curves, so none of them may end it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment

from ...core.errors import first_line
from ...core.messages import warn
from ...core.run.folder import RunFolder
from ...core.secrets import redact
from .optional_file import OptionalFile


class RunTensorBoard(TensorBoardLogger):
    """Writes RUN/tensorboard."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__(run.root, name="tensorboard", version="", default_hp_metric=False)
        self._folder = OptionalFile(run, run.root / "tensorboard")

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        from .event_file import ForgivingWriter

        if self._experiment is None:
            self._experiment = ForgivingWriter(self._folder)
        return self._experiment

    def save(self) -> None:
        self._folder.write(self._save_in)

    def _save_in(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        super().save()


class RunWandb(WandbLogger):
    """Gives one warning when W&B fails, as when its service process has died or cannot write."""

    _has_warned = False

    def attempt(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:  # W&B raises its own errors, asyncio's and the socket's
            if not self._has_warned:
                warn(f"Cannot log to W&B: {first_line(error)}. Training goes on.")
            self._has_warned = True

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        log = super().log_metrics
        self.attempt(lambda: log(metrics, step))

    def log_samples(self, samples: Sequence[tuple[str, str]], step: int) -> None:
        rows: list[list[Any]] = [[step, redact(prompt), redact(text)] for prompt, text in samples]
        self.attempt(lambda: self.log_text("samples", ["step", "prompt", "text"], rows, step=step))
