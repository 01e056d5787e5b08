"""The part of RUN/restarts.jsonl that only the training process can supply."""

import os
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ...core.files import read_json
from ...core.messages import say
from ...core.run import restarts
from ...core.run.folder import RunFolder
from ...core.steps import steps_done

_NO_RECORD = "A process ended without a word, as after a segfault, a SIGKILL or a lost machine; see torchrun's output"


class RestartLog(Callback):
    """Tells litrig's agent the step. Under torchrun, which knows no run folder, it records each restart itself."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        # Read now, since this process will soon write a heartbeat of its own.
        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and not restarts.is_under_own_agent()
        self._last_beat = read_json(run.heartbeat) if is_restart else {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        beat = self._last_beat
        self._last_beat = {}
        if stage != "fit" or not trainer.is_global_zero or beat.get("state") in (None, "finished"):
            return
        cause = "It had stopped on request" if beat["state"] == "stopped" else beat["error"] or _NO_RECORD
        restarts.record_restart(self.run, beat["step"], cause)
        say(f"torchrun has restarted the run. Last heard {restarts.at_step(beat['step'])}: {cause.rstrip('.')}.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _share_step(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        _share_step(trainer)


def _share_step(trainer: Trainer) -> None:
    if restarts.shared_step is not None:
        restarts.shared_step.value = steps_done(trainer)
