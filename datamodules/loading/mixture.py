"""Draws the samples of several corpora in given proportions, as a function of the position alone."""

import math
from collections.abc import Mapping

import numpy as np

from ...core.errors import require
from .order import permuted


class Mixture:
    """Divides an epoch, which keeps its length, among corpora whose samples follow each other.

    A corpus whose share is smaller than its size goes on in the next epoch where it left off, and one whose share is
    larger begins again, so each of its samples is used equally often.

    Args:
        sizes: The number of samples of each corpus, by name.
        weights: What each corpus's share is proportional to.
    """

    def __init__(self, sizes: Mapping[str, int], weights: Mapping[str, float]) -> None:
        require(len(sizes) > 1, "--data.weights is for several corpora, and this data is one. Leave it out.")
        require(
            weights.keys() == sizes.keys(),
            f"--data.weights must name each corpus: {', '.join(sizes)}. It has {', '.join(map(str, weights))}.",
        )
        values = np.array([weights[name] for name in sizes], dtype=np.float64)
        require(
            (values >= 0).all() and 0 < values.sum() < math.inf,
            "--data.weights must be finite and not negative, and one must be above 0.",
        )
        self._sizes = np.array(list(sizes.values()))
        self._ends = np.rint(values.cumsum() / values.sum() * self._sizes.sum()).astype(np.int64)
        #: The samples that each corpus has in an epoch.
        self.quotas = dict(zip(sizes, np.diff(self._ends, prepend=0).tolist(), strict=True))
        for name, quota in self.quotas.items():
            require(
                not weights[name] or (quota and sizes[name]),
                f"The corpus {name} has {sizes[name]:,} training samples, and its weight gives it {quota:,} in an "
                "epoch. Give it a weight of 0, more weight or more data.",
            )

    def samples(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        """Returns the sample that stands at each of these positions of an epoch."""
        corpora = np.searchsorted(self._ends, positions, side="right")
        samples = np.empty_like(positions)
        for corpus in np.unique(corpora).tolist():
            size = int(self._sizes[corpus])
            first = int(self._ends[corpus - 1]) if corpus else 0
            used = epoch * (int(self._ends[corpus]) - first) % size
            is_own = corpora == corpus
            own = permuted((used + positions[is_own] - first) % size, size, corpus)
            samples[is_own] = self._sizes[:corpus].sum() + own
        return samples


def spread_sample(sizes: list[int], limit: int) -> np.ndarray:
    """Returns about ``limit`` evenly spaced samples of corpora that follow each other, with at least one of each."""
    share = min(1.0, limit / sum(sizes))
    counts = [math.ceil(size * share) for size in sizes]
    starts = np.cumsum([0, *sizes[:-1]])
    parts = zip(starts, sizes, counts, strict=True)
    return np.concatenate([start + np.arange(count) * size // max(count, 1) for start, size, count in parts])
