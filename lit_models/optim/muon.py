"""Muon (Jordan et al. 2024) for hidden matrices and AdamW for the rest, as one optimizer.

torch.optim.Muon always computes in bf16, which is many times slower than fp32 on most CPUs, and a second
optimizer beside it would force Lightning's manual mode.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ...core.parallel.shards import gathered, is_sharded, own_part, sharded_like

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
# Brings an orthogonal update to the size of an AdamW update, so that one learning rate serves both (Liu et al. 2025).
_ADAMW_RMS = 0.2


def orthogonalize(matrices: Tensor) -> Tensor:
    """Pushes the singular values of matrices (count, rows, columns) towards 1. Rows must not outnumber columns."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    fast_bf16 = matrices.is_cuda and torch.cuda.get_device_capability(matrices.device)[0] >= 8
    x = matrices.to(torch.bfloat16 if fast_bf16 else torch.float32)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _is_tall(matrix: Tensor) -> bool:
    return matrix.size(0) > matrix.size(1)


def _batches_of_one_shape(parameters: list[Tensor]) -> list[list[Any]]:
    """Groups the matrices that go through the iteration together: for small ones the calls cost more than the work.

    The iteration needs a whole matrix, so sharded ones go singly, and no rank gathers more than one.
    """
    batches = defaultdict(list)
    for number, parameter in enumerate(parameters):
        batches[number if is_sharded(parameter) else tuple(sorted(parameter.shape))].append(parameter)
    return list(batches.values())


class MuonWithAdamW(torch.optim.Optimizer):
    """Parameter groups marked ``muon=True`` take Muon's step; the others take AdamW's."""

    def __init__(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float, momentum: float, fused: bool
    ) -> None:
        super().__init__(groups, {"betas": betas, "eps": eps, "momentum": momentum, "fused": fused, "muon": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            if group["muon"]:
                self._muon_step(group, parameters)
            else:
                self._adamw_step(group, parameters)
        return loss

    def _muon_step(self, group: dict[str, Any], parameters: list[Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        if group["weight_decay"]:
            torch._foreach_mul_(list(map(own_part, parameters)), 1 - group["lr"] * group["weight_decay"])
        for alike in _batches_of_one_shape(parameters):
            gradients = [parameter.grad for parameter in alike]
            momenta = [self.state[parameter]["momentum"] for parameter in alike]
            torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
            updates = map(gathered, torch._foreach_lerp(gradients, momenta, group["momentum"]))  # Nesterov's look-ahead
            orthogonal = orthogonalize(torch.stack([one.T if _is_tall(one) else one for one in updates]))
            # The foreach kernels need each step to be laid out in memory as its parameter is.
            wide = orthogonal.contiguous()
            tall = orthogonal.mT.contiguous() if any(map(_is_tall, alike)) else wide
            steps = [own_part(sharded_like((tall if _is_tall(one) else wide)[n], one)) for n, one in enumerate(alike)]
            rate = group["lr"] * _ADAMW_RMS * orthogonal.size(2) ** 0.5
            torch._foreach_add_(list(map(own_part, alike)), steps, alpha=-rate)

    def _adamw_step(self, group: dict[str, Any], parameters: list[Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=parameter.device if group["fused"] else "cpu")
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            params=parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=group["fused"],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
