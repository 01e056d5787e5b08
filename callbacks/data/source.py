"""Wraps one training loader, so that it can go on from any batch.

A pass is one iteration over the loader. An epoch has one pass, or several ("cycles") if Lightning repeats this loader
beside a longer one.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypedDict

import torch

from ...core.protocols import ResumesItself
from ...core.run.plain import is_generator
from ..state.project import LARGEST_DATA_VALUE
from ..state.survey import survey
from ..state.tracker import Changes, Tracker
from ..state.unsurveyed import outer_generators
from ..state.values import fingerprint
from .seeds import seed_for, seed_globals
from .twins import shield_workers

#: Stands for the batch after a loader's last.
END: Any = object()


class Position(TypedDict, total=False):
    """Where one loader stands."""

    #: How often it has begun again in this epoch, because another loader is longer.
    cycle: int
    #: Batches taken in this pass; None when no pass has begun in this epoch.
    taken: int | None
    has_ended: bool
    #: The epoch, the cycle and the number of reads of each pass so far, for a loader that remembers them.
    passes: list[list[int]]
    #: What had changed in the loader, its sampler and its dataset when the pass began, and what has by now.
    at_pass_start: Changes
    now: Changes
    #: A stream's own state, and the fingerprints of the batches that must follow it.
    stream_state: Any
    next_batches: list[str]


@dataclass
class Seeds:
    """Says where one loader runs, and gives its seeds."""

    run_seed: int
    loader_number: int
    rank: int
    is_only_rank: bool
    #: Whether the user seeded all ranks alike, so that a sampler may count on their drawing one order to share out.
    are_ranks_alike: bool
    device: torch.device

    def shared(self, *place: object) -> int:
        """Returns the seed for a sampler's order, which the ranks share if the user seeded them alike."""
        return seed_for(self.run_seed, self.loader_number, 0 if self.are_ranks_alike else self.rank, *place)

    def own(self, *place: object) -> int:
        """Returns a seed that differs between ranks, as for augmentation."""
        return seed_for(self.run_seed, self.loader_number, "rank", self.rank, *place)


class Source:
    """Keeps the position. A subclass says how a pass is begun, and how it is entered in the middle."""

    enters_without_reading = False

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        self.loader = loader
        self.seeds = seeds
        self.epoch = 0
        self.cycle = 0
        self.taken = 0
        self.has_ended = False
        #: Whether each batch is read before it is needed, to find the epoch's end.
        self.reads_ahead = False
        self._batches: Iterator[Any] | None = None
        #: Batches that have been read and not yet taken, each with the stream's state before it.
        self._ahead: deque[tuple[Any, Any]] = deque()
        roots = {} if isinstance(loader, ResumesItself) else {"loader": loader}
        roots["outer"] = outer_generators(survey(roots))
        self._tracker = Tracker(lambda: roots)
        self._at_pass_start: Changes = {}
        self._unshield = shield_workers(loader)

    def open_pass(self) -> Iterator[Any]:
        """Returns the batches of this epoch and cycle, from the first."""
        raise NotImplementedError

    def enter_pass(self, saved: Position) -> None:
        """Calls :meth:`set_batches` with those of this epoch and cycle, from batch ``self.taken``."""
        raise NotImplementedError

    def catch_up(self, saved: Position, is_in_pass: bool) -> None:
        """Restores whatever earlier passes have left behind where no checkpoint reaches."""

    def stream_state(self) -> Any:
        """Returns the loader's own state, if it has one."""

    @property
    def has_begun(self) -> bool:
        return self._batches is not None

    def set_batches(self, batches: Iterator[Any] | None) -> None:
        self._batches = batches
        self._ahead.clear()

    def begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.cycle = 0
        self.taken = 0
        self.has_ended = False
        self.set_batches(None)

    def begin_again(self) -> None:
        self.cycle += 1
        self.taken = 0
        self.set_batches(None)

    def look_ahead(self, count: int, with_states: bool = True) -> list[Any]:
        """Returns the next batches, with END after the last, and keeps them for :meth:`take`."""
        if self._batches is None:
            self._at_pass_start = self._changes(copy=True)
            self._batches = self.open_pass()
        while len(self._ahead) < count and not (self._ahead and self._ahead[-1][0] is END):
            state = self.stream_state() if with_states and (self.taken or self._ahead) else None
            self._ahead.append((next(self._batches, END), state))
        return [batch for batch, _ in islice(self._ahead, count)]

    def peek(self) -> Any:
        return self._ahead[0][0] if self._ahead else self.look_ahead(1, with_states=self.reads_ahead)[0]

    def state_before_next_batch(self) -> Any:
        return self._ahead[0][1]

    def note_state_before_next_batch(self, state: Any) -> None:
        self._ahead[0] = self._ahead[0][0], state

    def take(self) -> Any:
        batch = self.peek()
        if batch is END:
            self.has_ended = True
        else:
            self._ahead.popleft()
            self.taken += 1
        return batch

    def position(self, may_read: bool) -> Position:
        """``may_read`` lets a stream read its next batch now, which it would read next in any case."""
        return self.completed(self.mark())

    def mark(self) -> Position:
        """Returns the part of the position that costs nothing to note."""
        taken = self.taken if self.has_begun else None
        return Position(cycle=self.cycle, taken=taken, has_ended=self.has_ended, at_pass_start=self._at_pass_start)

    def completed(self, mark: Position) -> Position:
        """The loader's attributes must be what they were at the mark."""
        return mark | {"now": self._changes()}

    def resume(self, saved: Position, is_in_epoch: bool) -> None:
        """Goes back to the start of the saved pass, enters it, and then makes the changes that hooks made since."""
        self.cycle = saved["cycle"]
        self.has_ended = saved["has_ended"]
        taken = saved["taken"] if is_in_epoch else None
        self.catch_up(saved, is_in_pass=taken is not None)
        if taken is None:
            self.rewind(saved["now"])
            return
        self.taken = taken
        self._at_pass_start = saved["at_pass_start"]
        self.rewind()
        before = self._fingerprints()
        self.enter_pass(saved)
        moved = {path for path, value in self._fingerprints().items() if before.get(path) != value}
        # A generator may also have served another loader or the training step.
        if self.enters_without_reading and not self.reads_ahead:
            moved -= {path for path, one in saved["now"].items() if is_generator(one["value"])}
        self._tracker.apply({path: one for path, one in saved["now"].items() if path not in moved}, self.seeds.device)

    def rewind(self, changes: Changes | None = None) -> None:
        """Sets the loader's attributes, by default to what they were when this pass began."""
        self._tracker.restore(self._at_pass_start if changes is None else changes, self.seeds.device)

    def _changes(self, copy: bool = False) -> Changes:
        return self._tracker.changes(LARGEST_DATA_VALUE, copy)

    def _fingerprints(self) -> dict[str, Any]:
        return {path: fingerprint(attribute.value) for path, attribute in self._tracker.survey().values.items()}

    def seed_pass(self) -> None:
        seed_globals(self.seeds.shared(self.epoch, self.cycle))

    def close(self) -> None:
        self.set_batches(None)
        if self._unshield:
            self._unshield()


class SelfResumingSource(Source):
    """Asks a loader such as TrainLoader, which computes its order, to begin at the saved batch."""

    loader: ResumesItself

    def open_pass(self) -> Iterator[Any]:
        return self.loader.batches_from(self.epoch, self.cycle, 0)

    def enter_pass(self, saved: Position) -> None:
        self.set_batches(self.loader.batches_from(self.epoch, self.cycle, self.taken))
