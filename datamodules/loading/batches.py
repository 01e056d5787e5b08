"""Turns a draw into a batch, with no randomness but the draw's own seeds."""

import contextlib
import hashlib
import random
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import Dataset, default_collate, get_worker_info

from ...core.errors import RunError, UserError
from .order import Draw

_PROBED_SAMPLES = 8


@runtime_checkable
class MakesBatches(Protocol):
    def make_batch(self, draw: Draw) -> Any:
        """Makes a whole batch in one vectorised step, with no randomness but the draw's seeds."""


@runtime_checkable
class Fingerprinted(Protocol):
    @property
    def fingerprint(self) -> Any:
        """Identifies the dataset's content, so that a resume on other data is refused."""


class Batches(Dataset):
    """Wraps a map-style dataset as one that is indexed by :class:`Draw`, and whose items are batches."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn or default_collate
        self._makes_batches = isinstance(dataset, MakesBatches)

    def __getitem__(self, draw: Draw) -> Any:
        """Returns the batch or, in a worker, an error of litrig's own, which torch would bury in a traceback."""
        try:
            return self._batch(draw)
        except (UserError, RunError) as error:
            if get_worker_info() is None:
                raise
            return error

    def _batch(self, draw: Draw) -> Any:
        if self._makes_batches:
            return self.dataset.make_batch(draw)
        with contextlib.nullcontext() if get_worker_info() else isolate_rng(include_cuda=False):
            return self.collate_fn(list(map(self._sample, draw.indices.tolist(), draw.seeds.tolist())))

    def _sample(self, index: int, seed: int) -> Any:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        return self.dataset[index]

    def probe(self) -> str:
        """Returns a digest of the arrays, numbers and text in a few samples, for a dataset with no ``fingerprint``."""
        digest = hashlib.sha256()

        def add(value: Any) -> None:
            if isinstance(value, torch.Tensor):
                value = value.detach().cpu().to_dense().tolist()
            digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())

        with isolate_rng(include_cuda=False):
            for index in np.linspace(0, len(self.dataset) - 1, _PROBED_SAMPLES, dtype=np.int64).tolist():
                apply_to_collection(self._sample(index, 0), (torch.Tensor, np.ndarray, int, float, str), add)
        return digest.hexdigest()[:16]
