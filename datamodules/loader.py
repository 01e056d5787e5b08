"""Loaders whose batches are a function of their place in the run, so that they have no state to save or lose."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning import Trainer
from torch.utils.data import DataLoader

from ..core.errors import RunError, UserError, require, require_positive
from ..core.lightning_internals import current_batch, overfits, weigh_uneven_batches
from ..core.parallel.workers import obey_only, signals_blocked
from ..core.protocols import CountsTargets
from ..core.steps import run_seed
from .loading.batches import Batches, Fingerprinted
from .loading.order import Draw, EvalOrder, TrainOrder

#: Sets the passes of a loader that begins again within an epoch apart from those of every epoch.
_EPOCHS_PER_CYCLE = 2**32


def _unchanged(batch: Any) -> Any:
    return batch


def _raise_if_error(batch: Any) -> Any:
    if isinstance(batch, UserError | RunError):
        raise batch
    return batch


class _Loader:
    """Reads the batches that a sequence of draws names, in this process or in workers."""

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
        self.dataset = dataset
        self.trainer = trainer
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.start_method = start_method
        self._batches = Batches(dataset, collate_fn)

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def _world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def _read(self, draws: Iterator[Draw], at_once: int = 1) -> Iterator[Any]:
        """``at_once`` is how many batches will be taken together, and so how many the workers should have ready."""
        pin_memory = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        if not (self.num_workers or pin_memory):
            return map(self._batches.__getitem__, draws)
        loader = DataLoader(
            self._batches,
            batch_size=None,
            sampler=draws,
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            prefetch_factor=max(2, math.ceil(at_once / self.num_workers)) if self.num_workers else None,
            pin_memory=pin_memory,
            worker_init_fn=partial(obey_only, os.getpid()),
            multiprocessing_context=self.start_method if self.num_workers else None,
            generator=torch.Generator(),  # or starting workers would draw from the global one
        )
        with signals_blocked(self.start_method):
            return map(_raise_if_error, iter(loader))


class TrainLoader(_Loader):
    """Shuffled batches that go on exactly where a resumed Trainer stands, on any number of ranks.

    Args:
        dataset: Any map-style dataset. torch's, NumPy's and Python's global generators are seeded before each
            sample is read, so random augmentation resumes too. A ``fingerprint`` attribute, if it has one,
            identifies its content on resume.
        trainer: The Trainer that will read this loader; ``self.trainer`` in a DataModule or LightningModule. litrig's
            Trainer fills in None. With no Trainer at all, each pass over the loader is the next epoch.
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
        #: The micro-batches of the current step. They are read together only for a module that counts its targets.
        self.step_batches: list[Any] = []
        self._passes_without_trainer = 0

    @property
    def order(self) -> TrainOrder:
        accumulation = self.trainer.accumulate_grad_batches if self.trainer else 1
        return TrainOrder(len(self.dataset), self.batch_size, accumulation, self._world_size, self.seed, self.shuffle)

    def __len__(self) -> int:
        return self.order.batches_per_epoch

    def __iter__(self) -> Iterator[Any]:
        # A generator, so nothing happens before the first batch is asked for: Lightning may call iter() before it
        # has restored its counters.
        if self.trainer is None:
            self._passes_without_trainer += 1
            yield from self.batches_from(self._passes_without_trainer - 1, 0, 0)
        else:
            cycle, first_batch = divmod(current_batch(self.trainer) + 1, len(self))
            yield from self.batches_from(self.trainer.current_epoch, cycle, first_batch)

    def batches_from(self, epoch: int, cycle: int, first_batch: int) -> Iterator[Any]:
        """Returns the rest of a pass. ``cycle`` is above 0 where this loader begins again beside a longer one."""
        is_overfitting = self.trainer is not None and overfits(self.trainer)
        order_number = 0 if is_overfitting else epoch + cycle * _EPOCHS_PER_CYCLE
        order = self.order
        is_counted = self.trainer is not None and isinstance(self.trainer.lightning_module, CountsTargets)
        if order.accumulation == 1 or not is_counted:
            return self._read(order.draws(order_number, first_batch, self._rank))
        done_in_step = first_batch % order.accumulation
        batches = self._read(order.draws(order_number, first_batch - done_in_step, self._rank), order.accumulation)
        return islice(self._step_by_step(batches, order.accumulation), done_in_step, None)

    def _step_by_step(self, batches: Iterator[Any], window: int) -> Iterator[Any]:
        while step_batches := list(islice(batches, window)):
            self.step_batches = step_batches
            yield from step_batches

    def resume_settings(self) -> dict[str, Any]:
        """Returns what decides the batches, for comparison with a checkpoint."""
        settings = {
            "data.samples": len(self.dataset),
            "data.seed": self.seed,
            "data.shuffle": self.shuffle,
            "batch.global": self.order.global_batch,
            "batch.micro": self.batch_size,
        }
        if isinstance(self.dataset, Fingerprinted):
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

    def __iter__(self) -> Iterator[Any]:
        if self.trainer is not None and self._world_size > 1:
            weigh_uneven_batches(self.trainer)
        yield from self._read(self.order.draws(self._rank))
