"""Follows each step's loss and gradient, and keeps weights that are no longer finite out of the checkpoints."""

import math
from collections.abc import Collection
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn

from ...core.errors import RunError
from ...core.messages import warn
from ...core.parallel.ranks import from_every_rank, on_any_rank
from ...core.parallel.shards import own_part
from ...core.run.folder import RunFolder, shown
from ...core.steps import closes_step, is_logged, steps_done
from ..state.values import is_ordinary_tensor
from ..watch.fit_tracker import loss_of

_LONGEST_UNREAD_STEPS = 100
_LARGEST_READ_TABLE = 1 << 18
#: A scaler begins at 65,536 and halves at each overflow. One that has come down to this has stopped training.
_COLLAPSED_SCALE = 1e-6


def scaler_of(trainer: Trainer) -> Any:
    """Returns the fp16 gradient scaler, which skips an update that overflowed, or None."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def gradient_norm(optimizer: torch.optim.Optimizer, without: Collection[int] = ()) -> Tensor:
    """In a sharded run it is of this rank's part. The weights whose ids are ``without`` count only if no other does."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    gradients = [own_part(weight.grad) for weight in [one for one in weights if id(one) not in without] or weights]
    dense = [one.coalesce().values() if one.is_sparse else one for one in gradients if one is not None]
    return torch.nn.utils.get_total_norm([one for one in dense if is_ordinary_tensor(one)])


def _large_tables(module: nn.Module) -> set[int]:
    """Their gradients are most of what there is to read, and come through layers whose own would show a fault."""
    tables = [layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)]
    return {id(weight) for weight in tables if weight.numel() > _LARGEST_READ_TABLE}


class DivergenceCheck:
    """Collects the values on the device, and reads them back only at logged steps and before a save."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._losses: list[tuple[int, Tensor]] = []
        self._gradient_norms: list[tuple[int, Tensor]] = []
        #: The first step, since the weights were last found finite, that had such a value which was not.
        self._first_bad: tuple[int, str] | None = None
        self._has_warned = False
        self._unread: set[int] | None = None

    def add_loss(self, trainer: Trainer, outputs: Any, batch_idx: int) -> None:
        if (loss := loss_of(outputs)) is not None:
            self._losses.append((steps_done(trainer) + (not closes_step(trainer, batch_idx)), loss))

    def add_gradient(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> None:
        """A finite loss may have a gradient that is not, and the loss would then show it a step late."""
        if self._unread is None:
            self._unread = _large_tables(trainer.lightning_module)
        if scaler_of(trainer) is None:
            self._gradient_norms.append((steps_done(trainer) + 1, gradient_norm(optimizer, self._unread)))

    def is_due(self, trainer: Trainer) -> bool:
        step = steps_done(trainer)
        return is_logged(trainer, step) or step % _LONGEST_UNREAD_STEPS == 0

    def read(self, trainer: Trainer) -> dict[int, float]:
        """Returns, on every rank, the mean loss of each step since the last call. Raises if the run has diverged."""
        own = _by_step(self._losses, steps_done(trainer)), _by_step(self._gradient_norms, steps_done(trainer))
        self._losses = []
        self._gradient_norms = []
        losses, norms = map(_mean_over_ranks, zip(*from_every_rank(trainer, own), strict=True))
        bad = [(step, "The loss") for step, value in losses.items() if not math.isfinite(value)]
        bad += [(step, "The gradient") for step, value in norms.items() if not math.isfinite(value)]
        self._first_bad = min(bad, key=lambda one: one[0], default=None)
        if self._first_bad:
            self.require_finite_weights(trainer)
            self._require_useful_scale(trainer, self._first_bad[0])
        self._first_bad = None
        return losses

    def require_finite_weights(self, trainer: Trainer) -> None:
        """A bad loss alone is no divergence: an fp16 scaler, or the user's own hook, may have skipped its update."""
        parameters = trainer.lightning_module.parameters()
        trained = [
            own_part(one.detach()) for one in parameters if one.requires_grad and not torch.nn.parameter.is_lazy(one)
        ]
        largest = torch.nn.utils.get_total_norm([weight for weight in trained if weight.numel()], math.inf)
        if not on_any_rank(trainer, not math.isfinite(largest)):
            return
        if self._first_bad is None:
            opening = f"The weights are not finite after step {steps_done(trainer)}. Nothing since was saved."
            raise RunError(f"{opening} {self._lower_the_rate()}")
        step, what = self._first_bad
        raise RunError(
            f"{what} of step {step} was not finite, and the weights have not been since. They were not saved. If one "
            f"batch is at fault, add --checkpoint.skip_nan_updates 10. {self._lower_the_rate()}"
        )

    def _require_useful_scale(self, trainer: Trainer, step: int) -> None:
        if (scaler := scaler_of(trainer)) is None:
            return
        if scaler.get_scale() < _COLLAPSED_SCALE:
            raise RunError(
                f"By step {steps_done(trainer)} every update overflows in fp16, so nothing is being trained. Give "
                f"--trainer.precision 32-true. {self._lower_the_rate()}"
            )
        if trainer.is_global_zero and not self._has_warned:
            warn(f"The loss of step {step} was not finite in fp16. The scaler skips such updates; training goes on.")
        self._has_warned = True

    def _lower_the_rate(self) -> str:
        if not self._run.all_checkpoints():
            return "If the run has diverged, run it again with a lower learning rate (--model.lr)."
        return (
            "If the run has diverged, add --allow_changes and a lower --model.lr. To go further back than last.ckpt, "
            f"also give --ckpt_path one of the others in {shown(self._run.checkpoints)}."
        )


def _by_step(values: list[tuple[int, Tensor]], last_step: int) -> dict[int, float]:
    """Sums the values of each finished step. They come back from the device in one read."""
    finished = [(step, value) for step, value in values if step <= last_step]
    if not finished:
        return {}
    device = finished[0][1].device
    numbers = torch.stack([value.to(device).float().reshape(()) for _, value in finished]).tolist()
    sums: dict[int, float] = {}
    for (step, _), number in zip(finished, numbers, strict=True):
        sums[step] = sums.get(step, 0.0) + number
    return sums


def _mean_over_ranks(ranks: tuple[dict[int, float], ...]) -> dict[int, float]:
    values = {step: [rank[step] for rank in ranks if step in rank] for step in sorted(set().union(*ranks))}
    return {step: sum(numbers) / len(numbers) for step, numbers in values.items()}
