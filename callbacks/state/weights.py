"""What Lightning's checkpoint lacks about weights and optimizers that training has rearranged."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor
from torch.nn.utils import prune

from .values import is_ordinary_tensor

_PRUNED = "_orig"


def gradients(trainer: Trainer) -> dict[str, Tensor]:
    """Returns the gradients that have been accumulated and not yet applied, by their parameters' names."""
    parameters = trainer.lightning_module.named_parameters()
    return {name: weight.grad.detach() for name, weight in parameters if weight.grad is not None}


def restore_gradients(trainer: Trainer, saved: Mapping[str, Tensor]) -> None:
    for name, weight in trainer.lightning_module.named_parameters():
        weight.grad = saved[name].to(weight.device, copy=True) if name in saved else None


def optimizer_groups(trainer: Trainer) -> list[list[list[str | None]]]:
    """Returns the names of the parameters in each group of each optimizer; None for one outside the module."""
    names = {weight: name.removesuffix(_PRUNED) for name, weight in trainer.lightning_module.named_parameters()}
    return [
        [[names.get(weight) for weight in group["params"]] for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]


def regroup(trainer: Trainer, saved: list[list[list[str | None]]]) -> None:
    """Gives the optimizers the groups that they had, such as one that was added when a layer was unfrozen."""
    weights = {name.removesuffix(_PRUNED): weight for name, weight in trainer.lightning_module.named_parameters()}
    for optimizer, now, groups in zip(trainer.optimizers, optimizer_groups(trainer), saved, strict=False):
        if now != groups and all(name in weights for group in groups for name in group):
            settings = optimizer.param_groups[-1]  # load_state_dict replaces them
            optimizer.param_groups[:] = [{**settings, "params": [weights[str(n)] for n in group]} for group in groups]


def late_weights(module: LightningModule, first_names: Collection[str]) -> dict[str, Tensor]:
    """Returns the entries of the state dict that training has added, such as a teacher network or pruning masks."""
    return {name: value for name, value in module.state_dict().items() if name not in first_names}


def hide_late_weights(state: dict[str, Any], module: LightningModule, late: Collection[str]) -> None:
    """Makes a saved state dict fit the module as it is before training."""
    fresh = module.state_dict()
    for name in late:
        if name not in fresh:
            state.pop(name, None)
        if name.endswith(_PRUNED) and (unpruned := name.removesuffix(_PRUNED)) in fresh:
            state.setdefault(unpruned, fresh[unpruned])


def restore_late_weights(module: LightningModule, late: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of those for which the module still has no place."""
    present = module.state_dict()
    for name in late:
        if name.endswith(_PRUNED) and name not in present and name.removesuffix(_PRUNED) in present:
            layer, _, weight = name.removesuffix(_PRUNED).rpartition(".")
            prune.identity(module.get_submodule(layer), weight)
    return load_in_place(module, late)


def copy_weights(module: LightningModule) -> dict[str, Tensor]:
    state = module.state_dict()
    return {name: value.to("cpu", copy=True) for name, value in state.items() if is_ordinary_tensor(value)}


@torch.no_grad()
def load_in_place(module: LightningModule, weights: Mapping[str, Any]) -> list[str]:
    """Is ``load_state_dict`` without the module's hooks, which have run once. Returns the names that did not fit."""
    present = module.state_dict()
    fitting = [name for name, value in weights.items() if isinstance(value, Tensor) and name in present]
    for name in fitting:
        if present[name].shape == weights[name].shape:
            present[name].copy_(weights[name])
    return [name for name in weights if name not in present]
