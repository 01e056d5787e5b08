"""Keeps an exponential moving average of any model's parameters."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ..core.errors import require
from ..core.parallel.shards import is_sharded, own_part, reshard, sharded_like
from ..core.run.checkpoint import AVERAGED


class EMA(Callback):
    """Averages the trained parameters after each optimizer step, and evaluates with the average.

    A checkpoint has the raw weights as its ``state_dict`` and the average as its ``ema_state_dict``. Buffers, such as
    BatchNorm's statistics, are not averaged.

    Args:
        decay: The share of the old average that a step keeps, such as 0.999; null keeps no average.
        warmup: At step n the share is at most (1 + n) / (warmup + n), so that the random start fades quickly.
    """

    def __init__(self, decay: float | None = 0.999, warmup: float = 10.0) -> None:
        require(decay is None or 0 < decay < 1, f"--ema.decay must be above 0 and below 1, not {decay}.")
        require(warmup >= 1, f"--ema.warmup must be at least 1, not {warmup}.")
        self.decay = decay
        self.warmup = warmup
        self.average: dict[str, Tensor] = {}
        #: The raw weights, while the module holds the average.
        self._raw: dict[str, Tensor] = {}
        self._step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self.average = {}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.average = dict(checkpoint.get(AVERAGED, {})) if self.decay else {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        reshard(pl_module)
        restored = self.average
        self.average = {}
        for name, weight in pl_module.named_parameters():
            if self.decay and (weight.requires_grad or name in restored):
                # At least fp32, since in half precision a small update rounds to nothing.
                dtype = torch.promote_types(weight.dtype, torch.float32)
                start = sharded_like(restored.get(name, weight.detach()), weight)
                self.average[name] = start.to(weight.device, dtype, copy=True)

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.decay and trainer.global_step != self._step:
            self._step = trainer.global_step
            decay = min(self.decay, (1 + self._step) / (self.warmup + self._step))
            averages, weights = _pairs(self.average, pl_module)
            if averages:
                torch._foreach_lerp_(
                    averages, [new.to(old.dtype) for old, new in zip(averages, weights, strict=True)], 1 - decay
                )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.average:
            checkpoint[AVERAGED] = _under_every_name(self.average, pl_module)
            # A signal may ask for a save in the middle of a validation.
            checkpoint["state_dict"].update(_under_every_name(self._raw, pl_module))

    def _swap_in(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Puts the average into the module for an evaluation."""
        reshard(pl_module)
        parameters = pl_module.named_parameters()
        self._raw = {name: weight.detach().clone() for name, weight in parameters if name in self.average}
        _copy_into(pl_module, self.average)

    def swap_out(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Gives the module its raw weights back."""
        _copy_into(pl_module, self._raw)
        self._raw = {}

    on_validation_start = on_test_start = on_predict_start = _swap_in
    on_validation_end = on_test_end = on_predict_end = swap_out

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.swap_out(trainer, pl_module)


@torch.no_grad()
def _copy_into(module: LightningModule, weights: dict[str, Tensor]) -> None:
    sources, targets = _pairs(weights, module)
    if targets:
        torch._foreach_copy_(targets, sources)


def _pairs(values: dict[str, Tensor], module: LightningModule) -> tuple[list[Tensor], list[Tensor]]:
    """Returns this rank's part of each value, and of the parameter of its name, as lists for the foreach kernels."""
    if any(map(is_sharded, values.values())):
        reshard(module)  # a callback may have run the model
    named = {name: weight for name, weight in module.named_parameters() if name in values}
    parts = [own_part(sharded_like(values[name], weight)) for name, weight in named.items()]
    return parts, list(map(own_part, named.values()))


def _under_every_name(weights: dict[str, Tensor], module: LightningModule) -> dict[str, Tensor]:
    """Repeats a tied parameter under each of its names, as ``state_dict`` does and ``named_parameters`` does not."""
    by_parameter = {parameter: weights[name] for name, parameter in module.named_parameters() if name in weights}
    all_names = module.named_parameters(remove_duplicate=False)
    return {name: by_parameter[parameter] for name, parameter in all_names if parameter in by_parameter}
