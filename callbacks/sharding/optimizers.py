"""Refuses the optimizers that cannot work on shards, and cuts a whole optimizer state into shards."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...core.errors import UserError
from ...core.parallel.shards import is_sharded, sharded_like

#: Why an optimizer cannot be sharded, by the name or the package of its class, or of a class that it derives from.
_REASONS = {
    "bitsandbytes": "its kernels need whole tensors",
    "LBFGS": "it searches along one vector of all the weights",
    "SparseAdam": "a sharded gradient is never sparse",
    "Adafactor": "its state is by row and by column",
    "ZeroRedundancyOptimizer": "it divides its state among the ranks in its own way",
}


def _refusal(optimizer: Optimizer, reason: str) -> UserError:
    return UserError(
        f"The optimizer {type(optimizer).__name__} cannot be sharded: {reason}. "
        "Use another, such as AdamW, or give --trainer.strategy ddp."
    )


def require_shardable(optimizer: Optimizer) -> None:
    for kind in type(optimizer).__mro__:
        if reason := _REASONS.get(kind.__name__) or _REASONS.get(kind.__module__.partition(".")[0]):
            raise _refusal(optimizer, reason)


def require_state_like_weights(optimizer: Optimizer) -> None:
    """A resume shards exactly those tensors of the state that have their weight's shape, and as that weight is."""
    for weight, state in optimizer.state.items():
        for name, value in state.items() if is_sharded(weight) else ():
            has_its_shape = isinstance(value, Tensor) and value.shape == weight.shape
            layout = getattr(weight, "placements", None) if has_its_shape else None
            if getattr(value, "placements", None) != layout:
                raise _refusal(optimizer, f"its {name} is not divided among the ranks as the weights are")


def own_optimizer_state(optimizer: Optimizer, whole: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a state dict with only this rank's part of each tensor, copied out of the checkpoint's memory."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    numbers = [number for group in whole["param_groups"] for number in group["params"]]
    by_number = dict(zip(numbers, weights, strict=False))  # load_state_dict says what does not match

    def own(value: Any, weight: Tensor | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        return (sharded_like(value, weight) if weight is not None and value.shape == weight.shape else value).clone()

    states = whole["state"].items()
    parts = {key: {name: own(value, by_number.get(key)) for name, value in state.items()} for key, state in states}
    return {**whole, "state": parts}
