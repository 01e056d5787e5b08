"""Loaders that cannot skip by index: they are restored from their own state, or else read again up to the stop."""

import copy
import time
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

from torch.utils.data import DataLoader

from ...core import stop
from ...core.errors import Stopped, first_line
from ...core.messages import say, warn
from ...core.run.health import note_activity
from ...core.run.plain import unreadable_in
from ..state.values import fingerprint
from .seeds import seed_globals
from .source import END, Position, Seeds, Source
from .stream_state import FirstIndices, PickledStates, WorkerStates, forget_loaded_state, is_hugging_faces, is_stateful
from .twins import Indices, holds_iterator, index_sampler, iterates_like_torch, shield_workers, twin_of

_PROGRESS_SECONDS = 5.0


class ReplayedSource(Source):
    """Any iterable. A resume reads its pass again from the start, under the same seeds, and drops the batches."""

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        super().__init__(loader, seeds)
        self._worker_count = loader.num_workers if isinstance(loader, DataLoader) else 0
        self._is_persistent = bool(self._worker_count and loader.persistent_workers)
        self._indices = Indices()
        self._twin = twin_of(loader, self._indices) if iterates_like_torch(loader) and self._worker_count else None
        shield_workers(self._twin)
        #: The epoch, the cycle and the number of reads of each pass, where earlier passes matter.
        self._passes: list[list[int]] = []
        # An iterator does not begin again, and a persistent worker's dataset may count the passes to shuffle them.
        goes_on = isinstance(loader, Iterator) or (not is_stateful(loader) and holds_iterator(loader))
        self._remembers_passes = goes_on or (self._is_persistent and not is_hugging_faces(loader))

    def open_pass(self) -> Iterator[Any]:
        self.seed_pass()
        return self._counted(self._start(), 0)

    def _start(self) -> Iterator[Any]:
        if self._twin is None:
            return iter(self.loader)
        indices = iter(index_sampler(self.loader))
        if self._is_persistent:
            # Only each worker's first batch: a stream may count on one sequence of draws to share out its samples.
            seed = self.seeds.shared(self.epoch, self.cycle)
            indices = chain([FirstIndices(next(indices), seed + n) for n in range(self._worker_count)], indices)
        return self._start_twin(indices)

    def _start_twin(self, indices: Iterator[Any]) -> Iterator[Any]:
        assert self._twin is not None
        self._indices.pending = indices
        place = () if self._is_persistent else (self.epoch, self.cycle)
        vars(self._twin)["generator"].manual_seed(self.seeds.shared("workers", *place))
        return iter(self._twin)

    def _counted(self, batches: Iterator[Any], first: int) -> Iterator[Any]:
        """Counts the reads of a pass, and seeds what the stream draws in this process."""
        this_pass = [self.epoch, self.cycle, first]
        if self._remembers_passes:
            self._passes.append(this_pass)
        seed = self.seeds.shared(self.epoch, self.cycle, "batches")
        for number in count(first):
            if self._twin is None:
                seed_globals(seed + number)
            this_pass[2] += 1
            if (batch := next(batches, END)) is END:
                return
            yield batch

    def position(self, may_read: bool) -> Position:
        checks: Position = {}
        if self.has_begun and may_read:
            # Workers have read this far in any case, and it covers each of them twice.
            checks["next_batches"] = list(map(_fingerprint, self.look_ahead(max(1, 2 * self._worker_count))))
        return super().position(may_read) | checks

    def mark(self) -> Position:
        # Only the last pass still changes.
        return super().mark() | {"passes": [*self._passes[:-1], *map(list, self._passes[-1:])]}

    def catch_up(self, saved: Position, is_in_pass: bool) -> None:
        passes = saved.get("passes", [])
        place = self.epoch, self.cycle
        self._passes = []
        for self.epoch, self.cycle, reads in passes[:-1] if is_in_pass else passes:
            self._skip(self.open_pass(), reads, f"through epoch {self.epoch}")
        self.epoch, self.cycle = place

    def enter_pass(self, saved: Position) -> None:
        self.set_batches(batches := self.open_pass())
        self._skip(batches, self.taken, "up to where the run stopped")
        if not self._goes_on_as_saved(saved):
            warn(
                f"Read again, the {self._name()} gives other batches than before the stop, so this run will differ "
                "from an unbroken one. Its data has changed, or it draws from a generator that has no seed."
            )

    def _goes_on_as_saved(self, saved: Position) -> bool:
        expected = saved.get("next_batches", [])
        return list(map(_fingerprint, self.look_ahead(len(expected)))) == expected

    def _name(self) -> str:
        return type(self.loader.dataset if isinstance(self.loader, DataLoader) else self.loader).__name__

    def _skip(self, batches: Iterator[Any], wanted: int, how_far: str) -> None:
        shown_at = -_PROGRESS_SECONDS
        for done in range(wanted):
            if self.seeds.rank == 0 and time.monotonic() - shown_at >= _PROGRESS_SECONDS:
                say(f"Replaying the {self._name()} {how_far}: batch {done:,} of {wanted:,}.")
                shown_at = time.monotonic()
            note_activity()
            if stop.received and self.seeds.is_only_rank:
                raise Stopped(128 + stop.received)  # nothing has happened since the checkpoint
            if next(batches, END) is END:
                return

    def close(self) -> None:
        super().close()
        self._end_workers()

    def _end_workers(self) -> None:
        for loader in (self._twin, self.loader):
            if isinstance(loader, DataLoader):
                loader._iterator = None


class StatefulSource(ReplayedSource):
    """A loader, or a DataLoader's dataset, with ``state_dict`` and ``load_state_dict``.

    Not every such state is whole: a shuffle buffer or a worker's random draws may be missing from it. So the restored
    stream's first batches are compared with those that were to come, and on a difference the pass is replayed instead.
    """

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        super().__init__(loader, seeds)
        self._holder = loader if is_stateful(loader) else loader.dataset
        if is_stateful(loader):
            self._twin = None
        self._workers: WorkerStates | None = None
        self._has_caught_up = False

    def _start(self) -> Iterator[Any]:
        if self._twin is None:
            return iter(self.loader)
        self._workers = WorkerStates(self._twin, self.loader)
        return self._workers.batches(super()._start())

    def stream_state(self) -> Any:
        if self._workers is not None:
            return self._workers.state_dict()
        # torchdata's and Hugging Face's are copies already, and a second copy would be the larger cost.
        is_copy = type(self._holder).__module__.startswith(("torchdata.", "datasets."))
        return self._holder.state_dict() if is_copy else copy.deepcopy(self._holder.state_dict())

    def position(self, may_read: bool) -> Position:
        position = super().position(may_read)
        if self.taken and "next_batches" in position and (state := self.state_before_next_batch()) is not None:
            position["stream_state"] = state.unpickled() if isinstance(state, PickledStates) else state
        return position

    def catch_up(self, saved: Position, is_in_pass: bool) -> None:
        self._has_caught_up = not (is_in_pass and "stream_state" in saved)
        if self._has_caught_up:
            super().catch_up(saved, is_in_pass)

    def enter_pass(self, saved: Position) -> None:
        if not self._has_caught_up:
            if (problem := self._restore(saved)) is None:
                return
            if self.seeds.rank == 0:
                say(f"The saved state of the {self._name()} {problem}, so it is not used.")
            self.set_batches(iter(()))
            self._end_workers()
            self.rewind({})
            super().catch_up(saved, is_in_pass=True)
            self.rewind()
        super().enter_pass(saved)

    def _restore(self, saved: Position) -> str | None:
        """Returns what kept the stream's own state from serving, if anything."""
        state = copy.deepcopy(saved["stream_state"])
        if unreadable_in(state):
            return "holds objects that only code could rebuild"
        self._passes = saved.get("passes", [])[:-1]
        self.seed_pass()
        try:
            self.set_batches(self._counted(self._start_from(state), self.taken))
            self.look_ahead(1, with_states=False)
            self.note_state_before_next_batch(saved["stream_state"])
            forget_loaded_state(self.loader)
            return None if self._goes_on_as_saved(saved) else "does not lead to the same batches"
        except Exception as error:  # any library's; a fault of the data itself comes again in the replay
            forget_loaded_state(self.loader)
            return f"does not load ({first_line(error)})"

    def _start_from(self, state: Any) -> Iterator[Any]:
        if self._twin is None:
            self._holder.load_state_dict(state)
            return iter(self.loader)
        self._workers = WorkerStates(self._twin, self.loader, state)
        return self._workers.batches(self._start_twin(iter(index_sampler(self.loader))))


def _fingerprint(batch: Any) -> str:
    return "end" if batch is END else repr(fingerprint(batch))
