"""Decides which training batch comes next, after a resume too."""

from collections.abc import Callable
from typing import Any, TypedDict

from lightning import Trainer
from torch.utils.data import DataLoader

from ...core.lightning_internals import Loaders, current_batch, set_sampler_epoch
from ...core.protocols import ResumesItself
from .indexed import IndexedSource
from .source import END, Position, Seeds, SelfResumingSource, Source
from .stream_state import is_stateful
from .streams import ReplayedSource, StatefulSource
from .twins import holds_iterator, index_sampler, is_stream, iterates_like_torch


class FeedPosition(TypedDict):
    """Is what a checkpoint stores of the training loaders, for each rank."""

    #: Batches handed to Lightning in this epoch.
    taken: int
    loaders: list[Position]


def source_class(loader: Any) -> type[Source]:
    """Picks the quickest exact way to resume a loader."""
    if isinstance(loader, ResumesItself):
        return SelfResumingSource
    if isinstance(loader, DataLoader) and not is_stream(loader) and not holds_iterator(index_sampler(loader)):
        # torchdata's state has no worker's random draws, so its loader is better treated as the plain one that it is.
        is_torchdatas = type(loader).__module__.startswith("torchdata.") and not is_stateful(loader.dataset)
        if is_torchdatas or (iterates_like_torch(loader) and not is_stateful(loader)):
            return IndexedSource
    if is_stateful(loader) or (iterates_like_torch(loader) and is_stateful(loader.dataset)):
        return StatefulSource
    return ReplayedSource


class Feed:
    """Combines the user's loaders as Lightning would, and knows where each of them stands.

    It touches no loader until :meth:`open`, because Lightning may make it before a checkpoint has been loaded.
    """

    def __init__(self, trainer: Trainer, loaders: Loaders, seeds: Callable[[int], Seeds]) -> None:
        self.loaders = loaders
        self._trainer = trainer
        self._seeds = seeds
        self._sources: list[Source] = []
        self._epoch: int | None = None
        self._taken = 0
        #: Is called when a batch has been read, before the hooks that move it to the device.
        self.after_batch: Callable[[int], None] | None = None

    def open(self) -> list[Source]:
        if not self._sources:
            self._sources = [source_class(one)(one, self._seeds(n)) for n, one in enumerate(self.loaders.flattened)]
            for source in self._sources:
                source.reads_ahead = self.loaders.length is None
        return self._sources

    def _follow_epoch(self) -> list[Source]:
        """Returns the sources, after starting them anew if the Trainer has begun another epoch."""
        sources = self.open()
        if self._epoch != self._trainer.current_epoch:
            self._epoch = self._trainer.current_epoch
            self._taken = 0
            for source in sources:
                source.begin_epoch(self._epoch)
        return sources

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        sources = self._follow_epoch()
        if self._is_over():
            raise StopIteration
        batches = [self._take(source) for source in sources]
        self._taken += 1
        # Lightning has to know the last batch before it trains on it.
        if self.loaders.length is None and self._is_over():
            self.loaders.mark_last()
        if self.after_batch:
            self.after_batch(self._taken - 1)
        return self.loaders.nest(batches)

    def _is_over(self) -> bool:
        if self.loaders.mode == "min_size":
            return any(source.peek() is END for source in self._sources)
        return all(source.has_ended or source.peek() is END for source in self._sources)

    def _take(self, source: Source) -> Any:
        batch = source.take()
        if batch is END and self.loaders.mode == "max_size_cycle":
            source.begin_again()
            if (batch := source.take()) is END:
                raise StopIteration
        return None if batch is END else batch

    def position(self, is_epoch_over: bool) -> FeedPosition:
        """Returns what :meth:`resume` needs. ``is_epoch_over`` says that this epoch will ask for no further batch."""
        sources = self.open() if is_epoch_over else self._follow_epoch()
        return FeedPosition(taken=self._taken, loaders=[source.position(not is_epoch_over) for source in sources])

    def mark(self) -> FeedPosition:
        """Is :meth:`position` for every step. It reads nothing, and has no stream's own state."""
        sources = self._follow_epoch()
        return FeedPosition(taken=self._taken, loaders=[source.mark() for source in sources])

    def completed(self, mark: FeedPosition) -> FeedPosition:
        loaders = [source.completed(own) for source, own in zip(self._sources, mark["loaders"], strict=True)]
        return FeedPosition(taken=mark["taken"], loaders=loaders)

    def taken_from_stateful_streams(self) -> int:
        return sum(source.taken for source in self._sources if isinstance(source, StatefulSource))

    def resume(self, saved: FeedPosition | None, is_in_epoch: bool, is_divided_anew: bool) -> None:
        """Puts each loader where it stood, so that its next batch is the first that was not trained on.

        Args:
            saved: What :meth:`position` returned. Without it, Lightning's count of batches gives the position.
            is_in_epoch: Whether the checkpoint is from the middle of an epoch. If not, the next epoch begins.
            is_divided_anew: Whether the ranks or the accumulation have changed. The saved counts are then of other
                batches, so Lightning's count gives the position too.
        """
        sources = self._follow_epoch()
        for source in sources:
            set_sampler_epoch(self._trainer, source.loader)
        self._taken = current_batch(self._trainer) + 1 if is_in_epoch else 0
        if saved is not None and not is_divided_anew and len(saved["loaders"]) == len(sources):
            positions = saved["loaders"]
            self._taken = saved["taken"] if is_in_epoch else 0
        else:
            earlier = saved["loaders"] if saved and len(saved["loaders"]) == len(sources) else [None] * len(sources)
            positions = [self._position_by_count(source, old) for source, old in zip(sources, earlier, strict=True)]
        for source, position in zip(sources, positions, strict=True):
            source.resume(position, is_in_epoch and not self._trainer.is_last_batch)
        if not is_in_epoch:
            self._epoch = None
        self.loaders.set_position(self._taken)

    def _position_by_count(self, source: Source, earlier: Position | None) -> Position:
        """Returns a loader's position after the batches that Lightning has counted in this epoch."""
        cycle = 0
        taken = self._taken
        if len(self._sources) > 1 and self.loaders.mode == "max_size_cycle" and hasattr(source.loader, "__len__"):
            cycle, taken = divmod(taken, len(source.loader))
        position = Position(cycle=cycle, taken=taken or None, has_ended=cycle > 0)
        now = source.position(may_read=False)["now"]
        position["at_pass_start"] = earlier["at_pass_start"] if earlier else now
        position["now"] = earlier["now"] if earlier else now
        return position

    def close(self) -> None:
        for source in self._sources:
            source.close()
        self._sources = []
        self._epoch = None
