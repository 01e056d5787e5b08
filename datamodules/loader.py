"""Loaders that take their position from the Trainer, and so have none of their own to save or lose."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from torch.utils.data import DataLoader

from ..core.errors import require, require_positive
from ..core.steps import run_seed
from .loading.batches import Batches
from .loading.order import Draw, EvalOrder, TrainOrder
from .loading.workers import obey_only, signals_blocked


def _unchanged(batch: Any) -> Any:
    return batch


class _Loader:
    def __init__(
        self,
        dataset: Any,
        trainer: Trainer | None,
        batch_size: int,
        num_workers: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        start_method: str | None,
    ) -> None:
        require(hasattr(dataset, "__len__"), "litrig's loaders need a map-style dataset: one with len() and [index].")
        require(len(dataset), f"The dataset {type(dataset).__name__} is empty.")
        require_positive("data.", batch_size=batch_size)
        require(num_workers >= 0, "--data.num_workers must not be negative.")
        self.dataset, self.trainer = dataset, trainer
        self.batch_size, self.num_workers, self.start_method = batch_size, num_workers, start_method
        self._batches = Batches(dataset, collate_fn)

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def _world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def _draws(self) -> Iterator[Draw]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        # A generator, so nothing happens before the first batch is asked for: Lightning may call iter() before it
        # has restored its counters.
        pin_memory = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        if not (self.num_workers or pin_memory):
            yield from map(self._batches.__getitem__, self._draws())
            return
        loader = DataLoader(
            self._batches,
            batch_size=None,
            sampler=self._draws(),
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            pin_memory=pin_memory,
            worker_init_fn=partial(obey_only, os.getpid()),
            multiprocessing_context=self.start_method if self.num_workers else None,
            generator=torch.Generator(),  # or starting workers would draw from the global one
        )
        with signals_blocked(self.start_method):
            batches = iter(loader)
        yield from batches


class TrainLoader(_Loader):
    """Shuffled batches that go on exactly where a resumed Trainer stands, on any number of ranks.

    Args:
        dataset: Any map-style dataset. torch's, NumPy's and Python's global generators are seeded before each
            sample is read, so random augmentation resumes too. A ``fingerprint`` attribute, if it has one,
            identifies its content on resume.
        trainer: The Trainer that will read this loader; ``self.trainer`` in a DataModule or LightningModule.
        batch_size: Samples in a micro-batch on one rank.
        num_workers: Worker processes. The batches do not depend on it.
        collate_fn: Makes a batch of a list of samples.
        shuffle: Give each epoch its own order.
        seed: Seed of the order and the augmentation; by default the one given to ``seed_everything``.
        start_method: fork, spawn or forkserver; by default the platform's.
    """

    def __init__(
        self,
        dataset: Any,
        trainer: Trainer | None,
        batch_size: int = 1,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        start_method: str | None = None,
    ) -> None:
        super().__init__(dataset, trainer, batch_size, num_workers, collate_fn, start_method)
        self.shuffle = shuffle
        self.seed = run_seed() if seed is None else seed

    @property
    def order(self) -> TrainOrder:
        accumulation = self.trainer.accumulate_grad_batches if self.trainer else 1
        return TrainOrder(len(self.dataset), self.batch_size, accumulation, self._world_size, self.seed, self.shuffle)

    def __len__(self) -> int:
        return self.order.batches_per_epoch

    def _draws(self) -> Iterator[Draw]:
        if self.trainer is None:
            return self.order.draws(0, 0, 0)
        return self.order.draws(self.trainer.current_epoch, self.trainer.fit_loop.batch_idx + 1, self._rank)

    def resume_settings(self) -> dict[str, Any]:
        """What decides the batches, for comparison with a checkpoint."""
        settings = {
            "data.samples": len(self.dataset),
            "data.seed": self.seed,
            "data.shuffle": self.shuffle,
            "batch.global": self.order.global_batch,
            "batch.micro": self.batch_size,
        }
        if hasattr(self.dataset, "fingerprint"):
            return {**settings, "data.fingerprint": self.dataset.fingerprint}
        return {**settings, "data.probed_samples": self._batches.probe()}

    # Lightning warns on resume about any loader that lacks these two.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class EvalLoader(_Loader):
    """Batches in order, with each sample on exactly one rank and no padding, so ranks do not change a metric.

    Args:
        dataset: Any map-style dataset. Its random draws are the same at every pass.
        trainer: The Trainer that will read this loader.
        batch_size: Samples in a batch on one rank. With several ranks the last batch may have one more.
        num_workers: Worker processes.
        collate_fn: Makes a batch of a list of samples.
        limit: Use only this many samples, evenly spaced.
        start_method: fork, spawn or forkserver; by default the platform's.
    """

    def __init__(
        self,
        dataset: Any,
        trainer: Trainer | None,
        batch_size: int = 1,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        limit: int | None = None,
        start_method: str | None = None,
    ) -> None:
        super().__init__(dataset, trainer, batch_size, num_workers, collate_fn, start_method)
        self.limit = limit

    @property
    def order(self) -> EvalOrder:
        return EvalOrder(len(self.dataset), self.batch_size, self._world_size, self.limit)

    def __len__(self) -> int:
        return self.order.batches

    def _draws(self) -> Iterator[Draw]:
        return self.order.draws(self._rank)
