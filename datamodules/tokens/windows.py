"""Cuts token shards into windows, and collates the windows into batches."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch

from ...core.errors import UserError
from ...core.tokenizer import IGNORE
from ..loading.data_files import DataFiles, Span
from ..loading.order import Draw, mix
from .shards import Shard

_MAX_SCANNED_TOKENS = 1 << 29
_SCAN_BLOCK_TOKENS = 1 << 20


class TokenWindows:
    """Joins the shards of one split end to end, and cuts them into windows of ``context`` targets that do not overlap.

    In evaluation the last, short window is padded, so that every token but the first is scored once. In training it is
    dropped, and each epoch after the first shifts the cuts.

    Args:
        token_bytes: The UTF-8 length of each token (vocab_size,). With it, evaluation batches count their bytes.
    """

    def __init__(
        self, shards: list[Shard], context: int, vocab_size: int, training: bool, token_bytes: np.ndarray | None = None
    ) -> None:
        self.shards = shards
        self.context = context
        self.vocab_size = vocab_size
        self.training = training
        self.token_bytes = token_bytes
        self.tokens = sum(shard.count for shard in shards)
        self._shard_starts = [0, *accumulate(shard.count for shard in shards)]
        self._types = [np.dtype(shard.dtype) for shard in shards]
        self._has_one_type = len(set(self._types)) == 1
        self._files = DataFiles([shard.path for shard in shards])

    def __len__(self) -> int:
        targets = self.tokens - 1
        return targets // self.context if self.training else math.ceil(targets / self.context)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the data. Checkpoints store this text and a resume compares it, so its wording is fixed."""
        return f"{self.tokens} tokens in windows of {self.context}, content {self._files.digest}"

    def require_unchanged(self) -> None:
        """Raises a UserError if a shard no longer has the content that the fingerprint names."""
        self._files.require_unchanged()

    def check_ids(self) -> None:
        """Refuses ids outside the vocabulary. A very large split is only sampled: :meth:`make_batch` checks too."""
        stride = _SCAN_BLOCK_TOKENS * math.ceil(self.tokens / _MAX_SCANNED_TOKENS)
        for index, shard in enumerate(self.shards):
            for _, ids in self._scan(index, stride):
                self._require_in_vocabulary(ids, shard.path)

    def _scan(self, index: int, stride: int = _SCAN_BLOCK_TOKENS) -> Iterator[tuple[int, np.ndarray]]:
        """Yields a block of a shard's ids at every ``stride`` tokens, with its position in the shard."""
        shard = self.shards[index]
        for start in range(0, shard.count, stride):
            [content] = self._files.read([self._span(index, start, _SCAN_BLOCK_TOKENS)])
            yield start, np.frombuffer(content, shard.dtype)

    def _require_in_vocabulary(self, ids: np.ndarray, source: Path) -> None:
        low, high = int(ids.min()), int(ids.max())
        if low < 0 or high >= self.vocab_size:
            raise UserError(
                f"{source} has the id {low if low < 0 else high}, outside the vocabulary of {self.vocab_size}. "
                "Give the --data.vocab_size or --data.tokenizer that these files were made with, or move away any "
                "that is not meant as tokens."
            )

    def make_batch(self, draw: Draw) -> dict[str, torch.Tensor]:
        """Returns ``input_ids`` and ``targets`` (batch, context); in evaluation also ``index``, ``bytes`` (batch,)."""
        return self.batch_at(draw.indices * self.context, np.full(len(draw.indices), self.tokens), draw)

    def batch_at(self, starts: np.ndarray, ends: np.ndarray, draw: Draw) -> dict[str, torch.Tensor]:
        """Returns the windows that begin at these tokens in the first epoch, each before one of the ``ends``."""
        if draw.epoch:
            shift = int(mix(np.array([draw.epoch]), 0)[0]) % self.context
            starts = np.minimum(starts + shift, ends - 1 - self.context)
        ids = self._read(starts.tolist(), self.context + 1)
        self._require_in_vocabulary(ids, self.shards[0].path.parent)
        is_scored = np.arange(1, self.context + 1) < (ends - starts)[:, None]
        batch = {"input_ids": ids[:, :-1].copy(), "targets": np.where(is_scored, ids[:, 1:], IGNORE)}
        if not self.training:
            batch["index"] = draw.indices
            if self.token_bytes is not None:
                batch["bytes"] = (self.token_bytes[ids[:, 1:]] * is_scored).sum(1)
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _read(self, starts: list[int], length: int) -> np.ndarray:
        """Returns ``length`` ids from each start, as int64 (starts, length). Past the end, the last id repeats."""
        if max(starts) + length > self.tokens:
            ids = np.empty((len(starts), length), np.int64)
            for row, start in zip(ids, starts, strict=True):
                [present] = self._read([start], min(length, self.tokens - start))
                row[: len(present)] = present
                row[len(present) :] = present[-1]
            return ids
        if len(self.shards) == 1:
            header = self.shards[0].offset
            width = self._types[0].itemsize
            size = length * width
            spans = [(0, header + start * width, size) for start in starts]
        else:
            spans = [span for start in starts for span in self._spans(start, length)]
        parts = self._files.read(spans)
        if self._has_one_type:
            ids = np.frombuffer(b"".join(parts), self._types[0]).astype(np.int64)
        else:
            arrays = [np.frombuffer(part, self._types[span[0]]) for span, part in zip(spans, parts, strict=True)]
            ids = np.concatenate([array.astype(np.int64) for array in arrays])
        return ids.reshape(len(starts), length)

    def _spans(self, start: int, length: int) -> Iterator[Span]:
        """Yields the parts of the files that hold a window of the joined shards."""
        end = start + length
        while start < end:
            index = bisect_right(self._shard_starts, start) - 1
            yield self._span(index, start - self._shard_starts[index], end - start)
            start = self._shard_starts[index + 1]

    def _span(self, index: int, start: int, length: int) -> Span:
        """Returns the part of a shard's file that holds up to ``length`` ids from ``start``."""
        shard = self.shards[index]
        width = self._types[index].itemsize
        return index, shard.offset + start * width, min(length, shard.count - start) * width
