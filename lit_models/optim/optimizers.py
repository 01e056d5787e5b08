"""Sorts a network's parameters into groups, and builds the optimizer for them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from ...core.errors import first_line
from ...core.messages import warn
from .muon import MuonWithAdamW


def parameters_by_role(net: nn.Module, heads: Collection[nn.Module]) -> dict[str, list[nn.Parameter]]:
    """Sorts the trainable parameters into hidden matrices, embeddings, heads, other kernels, and norms and biases."""
    roles: dict[str, list[nn.Parameter]] = {"matrix": [], "embedding": [], "head": [], "kernel": [], "vector": []}
    seen = set()
    for module in net.modules():
        for parameter in module.parameters(recurse=False):
            if parameter in seen or not parameter.requires_grad:
                continue
            seen.add(parameter)
            if parameter.ndim < 2:
                role = "vector"
            elif isinstance(module, nn.Embedding):
                role = "embedding"
            elif module in heads:
                role = "head"
            else:
                role = "matrix" if isinstance(module, nn.Linear) else "kernel"
            roles[role].append(parameter)
    return {role: parameters for role, parameters in roles.items() if parameters}


def build_optimizer(
    roles: dict[str, list[nn.Parameter]], settings: Mapping[str, Any], fused: bool
) -> torch.optim.Optimizer:
    """Returns the optimizer that a :class:`~..base.BaseModule`'s settings describe, with a group for each role."""
    lr_scales = {"embedding": settings["embedding_lr_scale"], "head": settings["head_lr_scale"]}
    groups = [
        {
            "params": parameters,
            "name": role,
            "lr": settings["lr"] * lr_scales.get(role, 1.0),
            "weight_decay": 0.0 if role == "vector" else settings["weight_decay"],
        }
        for role, parameters in roles.items()
    ]
    betas = (settings["beta1"], settings["beta2"])
    eps = settings["eps"]
    if settings["optimizer"] == "muon":
        groups = [{**group, "muon": group["name"] == "matrix"} for group in groups]
        return MuonWithAdamW(groups, betas, eps, settings["muon_momentum"], fused)
    if settings["optimizer"] == "adamw8bit":
        try:
            return _adamw_8bit(groups, settings["lr"], betas, eps)
        except Exception as error:  # a missing native library shows as almost any class
            warn(
                f"bitsandbytes' 8-bit AdamW cannot run here ({first_line(error)}). "
                "Using plain AdamW, whose state takes four times the memory."
            )
    return torch.optim.AdamW(groups, lr=settings["lr"], betas=betas, eps=eps, fused=fused or None)


def _adamw_8bit(
    groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float
) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    from . import eight_bit

    # The import succeeds even without kernels for this device. A step on a tensor large enough for 8 bits does not.
    probe = nn.Parameter(torch.zeros(4096, device=groups[0]["params"][0].device))
    probe.grad = torch.ones_like(probe)
    AdamW8bit([probe]).step()
    return eight_bit.AdamW8bit(groups, lr=lr, betas=betas, eps=eps)
