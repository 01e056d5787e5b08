"""Gets the state of a stream out of loader workers and back in, with no batch lost to their prefetching."""

import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from ..state.survey import survey
from .seeds import seed_for, seed_globals


def is_stateful(part: object) -> bool:
    return callable(getattr(part, "state_dict", None)) and callable(getattr(part, "load_state_dict", None))


def _hugging_face_streams(part: object) -> list[Any]:
    library = sys.modules.get("datasets")
    found = survey({"part": part}).objects.values() if library else ()
    return [attribute.value for attribute in found if library and isinstance(attribute.value, library.IterableDataset)]


def is_hugging_faces(loader: Any) -> bool:
    return any(stream is loader.dataset for stream in _hugging_face_streams(loader))


def forget_loaded_state(part: Any) -> None:
    """Some libraries would start each later pass of a loader or a dataset from the state that was loaded once."""
    if type(part).__module__.startswith("litdata.") and isinstance(part, DataLoader):
        vars(part)["restore"] = False
    for stream in _hugging_face_streams(part):
        stream.load_state_dict(None)


@dataclass
class FirstIndices:
    """Prepares a persistent worker for a new pass, as it is unpickled there."""

    indices: Any
    seed: int

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _begin_pass, (self.indices, self.seed)


def _begin_pass(indices: Any, seed: int) -> Any:
    worker = get_worker_info()
    forget_loaded_state(worker and worker.dataset)
    seed_globals(seed)
    return indices


class _Tagged(NamedTuple):
    """A batch, with its worker and that worker's state just after it, pickled so that pinning leaves it alone."""

    batch: Any
    worker: int
    state: bytes


class WorkerStates:
    """Follows one pass of a twin. Its state is that of the batches handed on, however far the workers have read."""

    def __init__(self, twin: DataLoader[Any], loader: DataLoader[Any], saved: dict[str, Any] | None = None) -> None:
        states = saved["states"] if saved else {}
        self._pickled = {worker: pickle.dumps(state) for worker, state in states.items()}
        self._next_worker: int = saved["next_worker"] if saved else 0
        # Such a worker's dataset has been through the end of its __iter__, and its state is that of a new pass.
        self._ended = {worker for worker, state in states.items() if state["has_ended"]}
        twin.collate_fn = partial(_collate_with_state, loader.collate_fn, loader.batch_size)
        twin.worker_init_fn = partial(_load_state, loader.worker_init_fn, states)

    def state_dict(self) -> "PickledStates":
        return PickledStates(dict(self._pickled), self._next_worker)

    def batches(self, tagged: Iterator[_Tagged]) -> Iterator[Any]:
        for batch, worker, state in _starting_with(self._next_worker, tagged):
            if worker not in self._ended:
                self._pickled[worker] = state
                self._next_worker = worker + 1
                yield batch


class PickledStates(NamedTuple):
    """What this process's own workers have sent. It is taken at each batch, and unpickled only for a save."""

    by_worker: dict[int, bytes]
    next_worker: int

    def unpickled(self) -> dict[str, Any]:
        states = {worker: pickle.loads(state) for worker, state in self.by_worker.items()}
        return {"states": states, "next_worker": self.next_worker}


def _starting_with(first_worker: int, tagged: Iterator[_Tagged]) -> Iterator[_Tagged]:
    """torch asks its workers in turn from worker 0. Turns each such round so that it starts with another."""
    held: list[_Tagged] = []
    previous = -1
    for one in tagged:
        if one.worker <= previous:
            yield from held
            held = []
        previous = one.worker
        if one.worker < first_worker:
            held.append(one)
        else:
            yield one
    yield from held


def _collate_with_state(collate: Callable[[Any], Any], batch_size: int | None, samples: Any) -> _Tagged:
    worker: Any = get_worker_info()
    has_ended = batch_size is not None and len(samples) < batch_size
    batch = collate(samples)
    # The next batch's draws follow from this one's, through a seed that is small enough to save.
    seed = seed_for(torch.initial_seed(), worker.id)
    seed_globals(seed)
    state = {"dataset": worker.dataset.state_dict(), "seed": seed, "has_ended": has_ended}
    return _Tagged(batch, worker.id, pickle.dumps(state))


def _load_state(own_set_up: Callable[[int], None] | None, states: dict[int, Any], worker_id: int) -> None:
    worker: Any = get_worker_info()
    if own_set_up is not None:
        own_set_up(worker_id)
    if worker_id in states:
        worker.dataset.load_state_dict(states[worker_id]["dataset"])
        seed_globals(states[worker_id]["seed"])
