"""Shards a network's weights over all ranks with ``fully_shard``, and clips gradients that may be sharded."""

from collections.abc import Sequence

import torch
from torch import nn

from ...core.parallel.shards import average_gradients_over, own_part, total_norm


def shard(net: nn.Module, blocks: Sequence[nn.Module], device_type: str) -> None:
    """Each of the ``blocks`` is gathered only while it runs. The rest is gathered for the whole of a micro-batch."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device_type, (torch.distributed.get_world_size(),))
    scalars = {weight for weight in net.parameters() if weight.ndim == 0}  # they have no rows to divide
    average_gradients_over(mesh.get_group(), scalars)
    # fully_shard wants each layer once, and those inside another before that one.
    for block in [layer for layer in reversed(list(net.modules())) if layer in blocks]:
        fully_shard(block, mesh=mesh, ignored_params=scalars)
    # A loss may use the network's heads after its forward pass has ended.
    fully_shard(net, mesh=mesh, ignored_params=scalars, reshard_after_forward=False)


def clip_gradients(weights: Sequence[nn.Parameter], limit: float, by_value: bool) -> None:
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if not gradients:
        return
    parts = list(map(own_part, gradients))
    if by_value:
        torch._foreach_clamp_min_(parts, -limit)
        torch._foreach_clamp_max_(parts, limit)
    else:
        torch._foreach_mul_(parts, (limit / (total_norm(gradients) + 1e-6)).clamp_max(1.0))
