"""Decides which sample comes when, from the seed and the position alone. Stored runs depend on every number here."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_FEISTEL_ROUNDS = 6
_POSITIONS_AT_ONCE = 8192


def mix(values: np.ndarray, *keys: int) -> np.ndarray:
    """Scrambles integers into uint64 with SplitMix64, under any number of keys."""
    mixed = values.astype(np.uint64)
    for key in keys:
        mixed = mixed + np.uint64((key + 1) * 0x9E3779B97F4A7C15 % 2**64)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mixed = mixed ^ (mixed >> np.uint64(31))
    return mixed


def permuted(positions: np.ndarray, size: int, *keys: int) -> np.ndarray:
    """Returns the entries at ``positions`` of a keyed permutation of ``range(size)``, which is never built.

    A Feistel network permutes the next power of four; values that land outside the range go through it again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    round_keys = mix(np.arange(_FEISTEL_ROUNDS), *keys).tolist()
    values = positions.astype(np.uint64)
    outside = np.ones(values.shape, dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & low_bits
        for key in round_keys:
            left, right = right, left ^ (mix(right, key) & low_bits)
        values[outside] = (left << half) | right
        outside = values >= size
    return values.astype(np.int64)


@dataclass(frozen=True)
class Draw:
    """One batch to make: the samples, a seed for each, and the epoch (None outside training)."""

    indices: np.ndarray
    seeds: np.ndarray
    epoch: int | None = None


@dataclass(frozen=True)
class TrainOrder:
    """An epoch is ceil(samples / global batch) whole steps; the last is topped up from the epoch's start.

    A step's samples depend on the global batch alone, not on how ranks and micro-batches divide it.
    """

    samples: int
    batch_size: int
    accumulation: int = 1
    world_size: int = 1
    seed: int = 0
    shuffle: bool = True

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulation * self.world_size

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.samples // self.global_batch) * self.accumulation

    def draws(self, epoch: int, first_batch: int, rank: int) -> Iterator[Draw]:
        """Yields one rank's micro-batches, from ``first_batch`` to the end of the epoch."""
        stride = max(1, _POSITIONS_AT_ONCE // self.batch_size)
        for start in range(first_batch, self.batches_per_epoch, stride):
            batches = np.arange(start, min(start + stride, self.batches_per_epoch))
            positions = ((batches * self.world_size + rank) * self.batch_size)[:, None] + np.arange(self.batch_size)
            indices = positions % self.samples
            if self.shuffle:
                indices = permuted(indices, self.samples, self.seed, epoch)
            for row, seeds in zip(indices, mix(positions, self.seed, epoch), strict=True):
                yield Draw(row, seeds, epoch)


@dataclass(frozen=True)
class EvalOrder:
    """Gives every sample once, or ``limit`` evenly spaced ones, in equally many unpadded batches on each rank.

    The last round of batches is shared out evenly. If it has fewer samples than there are ranks, it joins the
    round before. If the whole split has, every rank takes all of it, which leaves every mean as it is.
    """

    samples: int
    batch_size: int
    world_size: int = 1
    limit: int | None = None

    @property
    def used(self) -> int:
        return min(self.samples, self.limit or self.samples)

    @property
    def batches(self) -> int:
        rounds, rest = divmod(self.used, self.batch_size * self.world_size)
        return max(1, rounds + (rest >= self.world_size))

    def draws(self, rank: int) -> Iterator[Draw]:
        per_round = self.batch_size * self.world_size
        for batch in range(self.batches):
            end = self.used if batch == self.batches - 1 else (batch + 1) * per_round
            positions = np.arange(batch * per_round, end)
            if len(positions) >= self.world_size:
                positions = np.array_split(positions, self.world_size)[rank]
            indices = positions * self.samples // self.used
            yield Draw(indices, mix(indices, 0))
