"""Makes a twin of a user's DataLoader that differs only in its sampler or its workers' set-up.

The twin has the user's own dataset, so ``get_worker_info().dataset`` is what their ``worker_init_fn`` expects. Seeds
reach the workers inside the indices.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...core.parallel.workers import obey_only, signals_blocked
from ...core.run.plain import is_generator
from ..state.structure import iterators_in
from ..state.survey import survey
from ..state.unsurveyed import outer_generators
from .seeds import seed_for, seed_generator, seed_globals

Undo = Callable[[], object]
#: The worker's copy of its loader's collate_fn, which ``get_worker_info`` does not show.
_in_this_worker: dict[str, object] = {}


def iterates_like_torch(loader: object) -> bool:
    """Returns whether a loader makes its batches in torch's way, so that a twin gives the same ones."""
    kind: Any = type(loader)
    is_torchs = kind.__iter__ is DataLoader.__iter__ if isinstance(loader, DataLoader) else False
    return is_torchs and kind._get_iterator is DataLoader._get_iterator


def is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Returns what gives the indices of each batch: the batch sampler, if there is one."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def twin_of(loader: DataLoader[Any], indices: Any, **changes: Any) -> DataLoader[Any]:
    """Returns a plain DataLoader that takes the indices of each batch from ``indices``."""
    twin = DataLoader.__new__(DataLoader)
    own = {"sampler" if loader.batch_sampler is None else "batch_sampler": indices, "_iterator": None}
    # With its own generator, starting it draws nothing from the user's or the global one.
    vars(twin).update(vars(loader), **own, generator=torch.Generator(), in_order=True)
    vars(twin).update(changes)
    vars(twin).pop("_get_iterator", None)
    return twin


class Indices:
    """A sampler that is told, before each pass, what to give."""

    def __init__(self) -> None:
        self.pending: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        yield from self.pending


@dataclass
class Seeded:
    """Indices that seed a worker's generators as they are unpickled there, just before their samples are read."""

    indices: Any
    seed: int

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _arrive, (self.indices, self.seed)


def _arrive(indices: Any, seed: int) -> Any:
    seed_globals(seed)
    for number, generator in enumerate(_own_generators()):
        seed_generator(generator, seed_for(seed, number))
    return indices


@cache
def _own_generators() -> list[Any]:
    """Finds them in a worker, whose copies no checkpoint could reach."""
    worker = get_worker_info()
    found = survey({"dataset": worker and worker.dataset, **_in_this_worker})
    held = [attribute.value for attribute in found.values.values() if is_generator(attribute.value)]
    return [*held, *outer_generators(found).values()]


def holds_iterator(part: object) -> bool:
    """Returns whether a loader or a sampler keeps an iterator, which goes on from one pass to the next."""
    return bool(iterators_in(survey({"part": part})))


def shield_workers(loader: object, make_twin: Callable[[Any], DataLoader[Any]] | None = None) -> Undo | None:
    """Lets a DataLoader's workers outlive a signal to the whole process group. Returns what undoes this, if needed."""
    if not isinstance(loader, DataLoader) or not loader.num_workers or "_get_iterator" in vars(loader):
        return None
    vars(loader)["_get_iterator"] = partial(_start_shielded, loader, make_twin)
    return partial(vars(loader).pop, "_get_iterator", None)


def _start_shielded(loader: Any, make_twin: Callable[[Any], DataLoader[Any]] | None) -> Any:
    loader = make_twin(loader) if make_twin else loader
    own_set_up = loader.worker_init_fn
    context = loader.multiprocessing_context
    loader.worker_init_fn = partial(_set_up_worker, os.getpid(), own_set_up, loader.collate_fn)
    try:
        with signals_blocked(context and context.get_start_method()):
            return type(loader)._get_iterator(loader)
    finally:
        loader.worker_init_fn = own_set_up


def _set_up_worker(parent: int, own_set_up: Callable[[int], None] | None, collate: object, worker_id: int) -> None:
    obey_only(parent, worker_id)
    _in_this_worker["collate_fn"] = collate
    if own_set_up is not None:
        own_set_up(worker_id)


def adopt_val_loader(loader: Any) -> Undo | None:
    """Shields its workers, and keeps persistent ones from carrying random state along. Returns what undoes this."""
    if iterates_like_torch(loader) and loader.persistent_workers and not is_stream(loader):
        return shield_workers(loader, lambda own: twin_of(own, _SeededPasses(index_sampler(own))))
    return shield_workers(loader)


@dataclass
class _SeededPasses:
    """Takes a seed for each pass from torch's generator, which Reseed has set for this validation."""

    sampler: Any

    def __iter__(self) -> Iterator[Seeded]:
        seed = torch.initial_seed()
        for number, indices in enumerate(self.sampler):
            yield Seeded(indices, seed_for(seed, number))
