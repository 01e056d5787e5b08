"""The lines of RUN/train.log that no other callback writes."""

import math
import os
import platform
import traceback

import psutil
import torch
from lightning import Callback, LightningModule, Trainer

from ...core.errors import RunError, Stopped, UserError
from ...core.messages import log, say
from ...core.run.environment import environment
from ...core.run.folder import RunFolder


class RunLog(Callback):
    """Logs the model's size and the hardware at the start of a fit, and any traceback at its end."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        facts = environment(trainer)
        weights = [one for one in pl_module.parameters() if not torch.nn.parameter.is_lazy(one)]
        # bitsandbytes stores two weights in a byte, and keeps their shape apart.
        parameters = sum(math.prod((getattr(one, "quant_state", None) or one).shape) for one in weights)
        trained = sum(one.numel() for one in weights if one.requires_grad)
        share = "" if trained == parameters else f"{trained:,} of "
        ranks = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
        say(
            f"Training {type(pl_module).__name__} ({share}{parameters:,} parameters) on {ranks}{facts['device']}, "
            f"precision {facts['precision']}, in {self.run}."
        )
        memory = psutil.virtual_memory().total / 2**30
        details = ", ".join(f"{name} {value}" for name, value in facts.items())
        log(f"Hardware: {platform.platform()}, {os.cpu_count()} cores, {memory:.0f} GiB; {details}.")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, UserError | RunError):
            log(f"Error: {exception}")
        elif not isinstance(exception, Stopped):
            log("".join(traceback.format_exception(exception)))
