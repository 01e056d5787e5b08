"""Cross-entropy over a vocabulary, without an fp32 copy of all the logits, which is a step's largest tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ...core.tokenizer import IGNORE

#: How many logits are worked on at once: on a CPU what stays in its cache, on a GPU enough to keep it busy.
_LOGITS_AT_ONCE_ON_CPU = 1 << 20
_LOGITS_AT_ONCE = 1 << 26
#: With fewer rows, a slice would spend its time on reading the head's weights.
_FEWEST_ROWS = 256


def _rows_at_once(vocab_size: int, device: torch.device) -> int:
    return max(_FEWEST_ROWS, (_LOGITS_AT_ONCE_ON_CPU if device.type == "cpu" else _LOGITS_AT_ONCE) // vocab_size)


def _cross_entropy(logits: Tensor, targets: Tensor, reduction: str = "none") -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction=reduction)


def token_losses(logits: Tensor, targets: Tensor, reduction: str = "none") -> Tensor:
    """Returns the cross-entropy (batch x time,) of logits (batch, time, vocab_size) and targets (batch, time).

    The mean over no targets is 0, since the other micro-batches of the step may have some.
    """
    logits = logits.flatten(0, 1)
    targets = targets.flatten()
    if reduction == "mean":
        return token_losses(logits[None], targets, "sum") / (targets != IGNORE).sum().clamp_min(1)
    # The compiler fuses the copy away by itself.
    if logits.itemsize >= 4 or torch.compiler.is_compiling():
        return _cross_entropy(logits, targets, reduction)
    rows = _rows_at_once(logits.size(1), logits.device)
    slices = zip(logits.split(rows), targets.split(rows), strict=True)
    losses = torch.cat(
        [checkpoint(_cross_entropy, *one, use_reentrant=False, preserve_rng_state=False) for one in slices]
    )
    return losses if reduction == "none" else losses.sum()


def head_loss(states: Tensor, head_weight: Tensor, targets: Tensor, with_accuracy: bool) -> tuple[Tensor, Tensor]:
    """Returns the mean cross-entropy of the logits ``states @ head_weight.T``, which never exist all at once.

    ``states`` is (batch, time, width), ``head_weight`` (vocab_size, width) and ``targets`` (batch, time). The second
    result is the fraction of targets that are the likeliest token, or 0 if that is not asked for.
    """
    device_type = states.device.type
    is_mixed = torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if is_mixed else states.dtype
    with torch.autocast(device_type, enabled=False):
        return _HeadLoss.apply(states.flatten(0, 1), head_weight, targets.flatten(), dtype, with_accuracy)


class _HeadLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, a slice of rows at a time, while that slice's logits are at hand.

    torch's own ``linear_cross_entropy`` is newer than the oldest torch that litrig supports, and gives no accuracy.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype, with_accuracy: bool
    ) -> tuple[Tensor, Tensor]:
        exact = torch.promote_types(dtype, torch.float32)
        head = weight.to(dtype)
        total, correct = torch.zeros(2, dtype=exact, device=states.device)
        states_gradients = []
        weight_gradient = torch.zeros_like(weight, dtype=exact)
        rows = _rows_at_once(len(weight), states.device)
        for inputs, wanted in zip(states.to(dtype).split(rows), targets[:, None].split(rows), strict=True):
            is_scored = wanted != IGNORE
            places = wanted.clamp_min(0)
            logits = inputs @ head.T
            probabilities = logits.softmax(-1, dtype=exact)
            # A target's probability may round to 0, and the largest cannot. Their logits differ as their logarithms do.
            log_total = logits.amax(-1, keepdim=True) - probabilities.amax(-1, keepdim=True).log()
            total += ((log_total - logits.gather(1, places)) * is_scored).sum()
            if with_accuracy:
                correct += (logits.argmax(-1, keepdim=True) == wanted).sum()
            # The gradient of a row's loss by its logits is its probabilities, less 1 at the target.
            by_logits = probabilities.scatter_(1, places, probabilities.gather(1, places) - 1).to(dtype)
            states_gradients.append((by_logits @ head) * is_scored)
            if dtype == exact:
                weight_gradient.addmm_(by_logits.T, inputs * is_scored)
            else:
                weight_gradient += by_logits.T @ (inputs * is_scored)
        count = (targets != IGNORE).sum().clamp_min(1)
        ctx.save_for_backward(torch.cat(states_gradients), weight_gradient, count)
        accuracy = correct / count
        ctx.mark_non_differentiable(accuracy)
        return total / count, accuracy

    @staticmethod
    def backward(ctx: Any, by_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        states_gradient, weight_gradient, count = ctx.saved_tensors
        scale = by_loss / count
        # In fp32, where neither a loss scaler's factor nor the count takes a value out of range.
        return states_gradient.to(scale.dtype) * scale, weight_gradient * scale, None, None, None
