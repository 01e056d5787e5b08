"""A language model's metrics. They are sums over tokens, so neither batch size nor the number of ranks changes them."""

import math
from collections.abc import Sequence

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


class CorpusLosses(Metric):
    """Computes the loss of each of several corpora, as ``loss/NAME``."""

    full_state_update = False
    #: For each corpus: the summed loss in millionths of a nat, the tokens, and the losses that were not finite.
    counts: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = list(names)
        self.add_state("counts", torch.zeros(3, len(names), dtype=torch.long), dist_reduce_fx="sum")

    def update(self, losses: Tensor, is_scored: Tensor, corpus: Tensor) -> None:
        """Adds a batch. The first two are (batch, time), and ``corpus`` is that or (batch, 1)."""
        micronats = (losses.nan_to_num(0, 0, 0) * 1e6).round().long()
        values = torch.stack([micronats, is_scored.long(), (~losses.isfinite()).long()]).flatten(1)
        self.counts += torch.zeros_like(self.counts).index_add_(1, corpus.expand_as(losses).flatten(), values)

    def compute(self) -> dict[str, Tensor]:
        micronats, tokens, not_finite = self.counts.unbind()
        losses = (micronats / 1e6 / tokens).masked_fill(not_finite > 0, math.nan)
        return {f"loss/{name}": loss for name, loss, count in zip(self.names, losses, tokens, strict=True) if count}
