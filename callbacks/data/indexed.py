"""Resumes a DataLoader over a map-style dataset by skipping its sampler's indices, and reads no earlier sample.

The batches are read by the loader's twin: a copy of it that takes its indices from here.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils import data

from .seeds import global_states, seed_globals, set_global_states
from .source import Position, Seeds, Source
from .twins import Indices, Seeded, index_sampler, shield_workers, twin_of

#: These draw all that they need from the global generators before they give their first index.
_DRAW_AT_ONCE = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler),
)


class IndexedSource(Source):
    """Runs the user's sampler under a seed for the pass, and reads each batch under a seed for its place."""

    enters_without_reading = True

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        super().__init__(loader, seeds)
        self._indices = Indices()
        self._twin = twin_of(loader, self._indices)
        shield_workers(self._twin)
        if loader.persistent_workers:
            # Now, as Lightning does, so that they copy the dataset as it is before any hook or resume changes it.
            self._start_twin(iter(()))

    def open_pass(self) -> Iterator[Any]:
        return self._batches_from(0)

    def enter_pass(self, saved: Position) -> None:
        self.set_batches(self._batches_from(self.taken))

    def _batches_from(self, first: int) -> Iterator[Any]:
        self.seed_pass()
        sampler = index_sampler(self.loader)
        indices = iter(sampler)
        deque(islice(indices, first), maxlen=0)
        if not (first and _draws_at_once(sampler)):
            indices = _with_own_random_state(indices, global_states(), _draws_at_once(sampler))
        # Hooks may have replaced these since the twin was made.
        vars(self._twin).update(collate_fn=self.loader.collate_fn, worker_init_fn=self.loader.worker_init_fn)
        return self._start_twin(self._seeded(indices, first, self.seeds.own(self.epoch, self.cycle)))

    def _start_twin(self, indices: Iterator[Any]) -> Iterator[Any]:
        self._indices.pending = indices
        place = () if self.loader.persistent_workers else (self.epoch, self.cycle)
        vars(self._twin)["generator"].manual_seed(self.seeds.own("workers", *place))
        return iter(self._twin)

    def _seeded(self, indices: Iterator[Any], first: int, pass_seed: int) -> Iterator[Any]:
        has_workers = self.loader.num_workers > 0
        if not has_workers and _draws_nothing(self.loader):
            yield from indices
            return
        for number, batch in enumerate(indices, start=first):
            if has_workers:
                yield Seeded(batch, pass_seed + number)
            else:
                seed_globals(pass_seed + number)
                yield batch

    def close(self) -> None:
        super().close()
        self._twin._iterator = None


def _draws_at_once(sampler: Any) -> bool:
    return type(sampler.sampler if type(sampler) is data.BatchSampler else sampler) in _DRAW_AT_ONCE


def _with_own_random_state(indices: Iterator[Any], states: tuple[Any, ...], first_only: bool) -> Iterator[Any]:
    """Keeps a sampler's draws from the global generators apart from those that training makes in between."""
    while True:
        set_global_states(states)
        try:
            batch = next(indices)
        except StopIteration:
            return
        states = global_states()
        yield batch
        if first_only:
            yield from indices
            return


def _draws_nothing(loader: Any) -> bool:
    """Returns whether batches are mere lookups, beside which even seeding would take a noticeable time."""
    dataset = loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    is_lookup = type(dataset) in (data.TensorDataset, list) or type(dataset).__name__ in ("Tensor", "ndarray")
    return is_lookup and loader.collate_fn is data.default_collate
