"""What Lightning's checkpoint lacks about weights and optimizers that training has rearranged."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils import prune

from ...core.parallel.shards import is_sharded, own_part
from .survey import Survey
from .values import is_ordinary_tensor

_PRUNED = "_orig"


def gradients(trainer: Trainer) -> dict[str, Tensor]:
    """Returns the gradients that have been accumulated and not yet applied, by their parameters' names."""
    parameters = trainer.lightning_module.named_parameters()
    return {name: own_part(weight.grad.detach()) for name, weight in parameters if weight.grad is not None}


def restore_gradients(trainer: Trainer, saved: Mapping[str, Tensor]) -> None:
    for name, weight in trainer.lightning_module.named_parameters():
        if name in saved and is_sharded(weight):
            weight.grad = torch.zeros_like(weight)
            own_part(weight.grad).copy_(saved[name])
        else:
            weight.grad = saved[name].to(weight.device, copy=True) if name in saved else None


def own_buffers(module: LightningModule) -> dict[str, Tensor]:
    """Returns the saved buffers, such as BatchNorm's statistics, as this rank has them."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved and is_ordinary_tensor(buffer)}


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


class FirstWeights:
    """Remembers the entries of a module's state dict, to tell later which of them training has rearranged."""

    def __init__(self, module: LightningModule) -> None:
        state = module.state_dict(keep_vars=True)
        self._names = set(state)
        self._shapes = {name: value.shape for name, value in state.items() if is_ordinary_tensor(value)}
        self._parameters = {name: weakref.ref(value) for name, value in state.items() if type(value) is Parameter}

    def late(self, module: LightningModule) -> dict[str, Tensor]:
        """Returns the entries that are new, replaced or of another shape, such as a teacher's or pruning masks."""
        state = module.state_dict(keep_vars=True)
        late = {name: value for name, value in state.items() if self._is_late(name, value)}
        return {name: own_part(value.detach()) if isinstance(value, Tensor) else value for name, value in late.items()}

    def _is_late(self, name: str, value: Any) -> bool:
        if name not in self._shapes or not is_ordinary_tensor(value):
            return name not in self._names
        is_replaced = name in self._parameters and type(value) is Parameter and self._parameters[name]() is not value
        return is_replaced or value.shape != self._shapes[name]

    def dropped(self, module: LightningModule) -> list[str]:
        return sorted(self._names - set(module.state_dict()))


def hide_late_weights(state: dict[str, Any], module: LightningModule, names: Collection[str]) -> None:
    """Makes a saved state dict fit the module as it is before training. ``names`` are the late and dropped entries."""
    fresh = module.state_dict()
    for name in names:
        if name in fresh:
            state[name] = fresh[name]
        else:
            state.pop(name, None)


def restore_late_weights(module: LightningModule, late: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of those for which the module still has no place."""
    present = module.state_dict()
    for name in late:
        if name.endswith(_PRUNED) and name not in present and name.removesuffix(_PRUNED) in present:
            layer, _, weight = name.removesuffix(_PRUNED).rpartition(".")
            prune.identity(module.get_submodule(layer), weight)
    for name, value in module.state_dict(keep_vars=True).items():
        if name in late and is_ordinary_tensor(value) and value.shape != late[name].shape:
            value.data = value.new_empty(late[name].shape)
    return load_in_place(module, late)


def shared_memory(found: Survey) -> dict[str, str]:
    """Finds the effect of ``one.data = other.data``, after which training one parameter changes both."""
    owners: dict[tuple[object, ...], str] = {}
    shared = {}
    for path, weight in _parameters(found).items():
        owner = owners.setdefault(_memory(weight), path)
        if owner != path:
            shared[path] = owner
    return shared


def share_memory(found: Survey, shared: Mapping[str, str]) -> None:
    weights = _parameters(found)
    for path, owner in shared.items():
        if path in weights and owner in weights:
            weights[path].data = weights[owner].data


def _parameters(found: Survey) -> dict[str, Tensor]:
    values = {path: attribute.value for path, attribute in found.objects.items()}
    return {path: value for path, value in values.items() if isinstance(value, Parameter) and value.data_ptr()}


def _memory(weight: Tensor) -> tuple[object, ...]:
    return weight.device, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def copy_weights(module: LightningModule) -> dict[str, Tensor]:
    state = {name: own_part(value) for name, value in module.state_dict().items()}
    return {name: value.to("cpu", copy=True) for name, value in state.items() if is_ordinary_tensor(value)}


@torch.no_grad()
def load_in_place(module: LightningModule, weights: Mapping[str, Any]) -> list[str]:
    """Is ``load_state_dict`` without the module's hooks, which have run once. Returns the names that did not fit."""
    if not weights:
        return []
    present = {name: own_part(value) for name, value in module.state_dict().items()}
    fitting = [name for name, value in weights.items() if isinstance(value, Tensor) and name in present]
    for name in fitting:
        if present[name].shape == weights[name].shape:
            present[name].copy_(weights[name])
    return [name for name in weights if name not in present]
