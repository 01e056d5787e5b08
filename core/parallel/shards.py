"""Works with tensors that may be sharded over the ranks, as ``fully_shard`` leaves weights and gradients.

Such a tensor is a DTensor. It has the whole tensor's shape, and holds only this rank's part. Every function here takes
an ordinary tensor too.
"""

import copy
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


def is_sharded(value: object) -> bool:
    # Importing DTensor takes most of a second, and where nothing has imported it there is none.
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(value, tensors.DTensor)


def own_part(tensor: Any) -> "Tensor":
    """Returns the values that this rank holds, as an ordinary tensor that shares their memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def gathered(tensor: Any) -> "Tensor":
    """Returns the whole tensor. All ranks must call it together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(whole: "Tensor", template: Any) -> "Tensor":
    """Cuts this rank's part out of a tensor that every rank has, if ``template`` is sharded. It may share memory."""
    if is_sharded(whole) or not is_sharded(template):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, template.device_mesh, template.placements, src_data_rank=None)


def reshard(module: "nn.Module") -> None:
    """After a forward pass the outermost layer keeps a gathered copy, and shows that as its parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for layer in module.modules() if fsdp else ():
        if fsdp and isinstance(layer, fsdp.FSDPModule):
            layer.reshard()


def total_norm(tensors: Iterable["Tensor"]) -> "Tensor":
    """Returns the 2-norm of the whole tensors together. If any is sharded, all ranks must call it together."""
    import torch

    by_layout: dict[object, list[Any]] = {}
    for tensor in tensors:
        by_layout.setdefault(getattr(tensor, "placements", None), []).append(tensor)
    norms = [gathered(torch.nn.utils.get_total_norm(alike)) for alike in by_layout.values()]
    return norms[0] if len(norms) == 1 else torch.nn.utils.get_total_norm(norms)


def load_whole_weights(module: "nn.Module", weights: Mapping[str, Any], strict: bool) -> None:
    """Is ``load_state_dict`` for a module that may be sharded. Each rank takes only its part of each weight."""
    present = module.state_dict()
    parts: Any = copy.copy(weights)  # with the layers' versions, which are an attribute
    parts.update({name: sharded_like(weight, present.get(name)) for name, weight in weights.items()})
    module.load_state_dict(parts, strict=strict)


def average_gradients_over(group: Any, weights: Iterable["nn.Parameter"]) -> None:
    """Keeps weights that are not sharded the same on all ranks of a process group, which ``fully_shard`` does not."""
    import torch.distributed as dist

    def averaged(gradient: "Tensor") -> "Tensor":
        share = gradient / group.size()
        dist.all_reduce(share, group=group)
        return share

    for weight in weights:
        if weight.is_floating_point() and not vars(weight).get("is_averaged_over_ranks"):
            is_trained = weight.requires_grad
            weight.requires_grad_(True).register_hook(averaged)  # a frozen one may be trained later
            weight.requires_grad_(is_trained)
            vars(weight)["is_averaged_over_ranks"] = True


def class_before_sharding(module: object) -> type:
    """``fully_shard`` gives a module a new class, made on the spot from its own and FSDPModule."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed.fsdp"))
