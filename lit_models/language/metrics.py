"""A language model's metrics. They are sums over tokens, so neither batch size nor the number of ranks changes them."""

import math

import torch
from torch import Tensor
from torchmetrics import Metric

from ...core.tokenizer import IGNORE


class TokenMetrics(Metric):
    """Computes the loss in nats per token, perplexity, accuracy and, where byte counts are given, bits per byte."""

    full_state_update = False
    #: The summed loss in millionths of a nat, and the numbers of tokens, correct tokens and bytes.
    counts: Tensor
    #: NaN once any loss was not finite, and 0 until then. An integer could not hold that.
    not_finite: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Integers, because fp32 stops counting at 2**24 tokens and MPS has no fp64.
        self.add_state("counts", torch.zeros(4, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("not_finite", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, losses: Tensor, logits: Tensor, targets: Tensor, text_bytes: Tensor | None = None) -> None:
        """Adds a batch: ``losses`` and ``targets`` (batch, time), ``logits`` (batch, time, vocab), bytes (batch,)."""
        window_losses = losses.sum(-1)
        self.not_finite += (window_losses - window_losses).sum()  # x - x is NaN for an infinite or NaN x
        micronats = (window_losses.nan_to_num(0, 0, 0) * 1e6).round().long().sum()
        tokens = (targets != IGNORE).sum()
        correct = (logits.argmax(-1) == targets).sum()
        n_bytes = torch.zeros_like(correct) if text_bytes is None else text_bytes.sum()
        self.counts += torch.stack([micronats, tokens, correct, n_bytes])

    def compute(self) -> dict[str, Tensor]:
        micronats, tokens, correct, n_bytes = self.counts.unbind()
        nats = micronats / 1e6 + self.not_finite
        loss = nats / tokens
        values = {"loss": loss, "perplexity": loss.exp(), "accuracy": correct / tokens}
        if n_bytes:
            values["bits_per_byte"] = nats / n_bytes / math.log(2)
        return values
