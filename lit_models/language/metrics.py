"""Metrics that are sums over tokens, so that neither batch size nor the number of ranks changes them."""

import math

import torch
from torch import Tensor
from torchmetrics import Metric

from ...core.tokenizer import IGNORE


class TokenMetrics(Metric):
    """Loss in nats a token, perplexity, accuracy and, where byte counts are given, bits per byte."""

    full_state_update = False
    not_finite: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Integers, because fp32 stops counting at 2**24 tokens and MPS has no fp64. A sum that is not finite is
        # kept apart, since an integer cannot hold it.
        self.add_state("counts", torch.zeros(4, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("not_finite", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, losses: Tensor, logits: Tensor, targets: Tensor, text_bytes: Tensor | None = None) -> None:
        """``losses`` and ``targets`` are (batch, time), ``logits`` (batch, time, vocabulary), bytes (batch,)."""
        per_window = losses.sum(-1)
        self.not_finite += (per_window - per_window).sum()
        micronats = (per_window.nan_to_num(0, 0, 0) * 1e6).round().long().sum()
        correct = (logits.argmax(-1) == targets).sum()
        n_bytes = torch.zeros_like(correct) if text_bytes is None else text_bytes.sum()
        self.counts += torch.stack([micronats, (targets != IGNORE).sum(), correct, n_bytes])

    def compute(self) -> dict[str, Tensor]:
        micronats, tokens, correct, n_bytes = self.counts.unbind()
        nats = micronats / 1e6 + self.not_finite
        values = {"loss": nats / tokens, "perplexity": (nats / tokens).exp(), "accuracy": correct / tokens}
        if n_bytes:
            values["bits_per_byte"] = nats / n_bytes / math.log(2)
        return values
