"""All that an exact resume needs beyond Lightning's checkpoint, and the order in which it is put back."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypedDict

import torch
from lightning import Trainer

from ...core import lightning_internals as internals
from ...core.lightning_internals import Loaders, LoopHooks, Split
from ...core.messages import warn
from ...core.parallel.ranks import from_every_rank
from ...core.protocols import ResumesItself
from ...core.run.checkpoint import Checkpoint, LoopPhase, run_state
from ...core.run.plain import revive
from ...core.steps import run_seed
from ..data.feed import Feed, FeedPosition
from ..data.seeds import globals_kept, seed_for, seed_globals
from ..data.source import Seeds
from ..data.twins import adopt_val_loader
from ..reseed import Reseed
from ..sharding.strategy import is_sharding
from ..state import weights
from ..state.project import (
    ProjectState,
    SavedProject,
    callback_counters,
    carries_gradients,
    epochs_to_rebuild,
    foreign_parts,
    is_foreign,
    with_own_hook,
)
from ..state.snapshot import Layout
from ..state.tracker import Changes
from .rank_states import own_rank_state

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class RankState(TypedDict, total=False):
    """What one rank saves."""

    feed: FeedPosition
    #: The epoch in which each split's loaders were made, and what had changed in the project by then.
    loaders_made_in: dict[Split, int]
    loaders_made_with: Changes
    reload_epochs: list[float]
    running_means: list[dict[str, Any]]
    metrics: dict[str, Any]
    gradients: dict[str, torch.Tensor]
    #: Only in a sharded run. DDP gives every rank the buffers of rank 0.
    buffers: dict[str, torch.Tensor]
    project: SavedProject
    optimizer_groups: list[list[list[str | None]]]
    late_weights: dict[str, torch.Tensor]
    dropped_weights: list[str]


class FitState(LoopHooks):
    """Follows the fits of one Trainer."""

    def __init__(self) -> None:
        #: Whether a resumed fit has the settings and the length that its checkpoint was made with.
        self.is_same_command = True
        self.project: ProjectState | None = None
        self.feed: Feed | None = None
        #: Whether the user's script has seeded all ranks alike.
        self.are_ranks_alike = True
        self._counters: dict[str, int] = {}
        self._first_weights: weights.FirstWeights | None = None
        self._made_in: dict[Split, int] = {}
        self._made_with: Changes = {}
        self._undo: list[Callable[[], object]] = []
        self._forget_checkpoint()

    def _forget_checkpoint(self) -> None:
        self._saved: RankState = {}
        self._place: tuple[LoopPhase, int] | None = None
        self._window_change = 1.0
        self._is_divided_anew = False
        self._is_sharded_anew = False
        self._optimizers: Checkpoint = {}
        self._weights: dict[str, torch.Tensor] = {}

    # The start of a fit, in order.

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        self._forget_checkpoint()
        self.project = None
        self._first_weights = weights.FirstWeights(trainer.lightning_module) if foreign_parts(trainer) else None
        self._counters = callback_counters(trainer)
        seeds = from_every_rank(trainer, torch.initial_seed())
        self.are_ranks_alike = len(set(seeds)) == 1
        run = run_state(checkpoint)
        if not run:
            if internals.finders_of(trainer):  # a finder's hook comes before all others
                self.project = ProjectState(trainer, self._counters)
            return
        self._place = run["place"], run["epoch"]
        self._window_change = trainer.accumulate_grad_batches / run["settings"]["batch.accumulation"]
        self._is_divided_anew = self._window_change != 1 or run["settings"]["batch.ranks"] != trainer.world_size
        self._is_sharded_anew = run["settings"].get("batch.sharded", False) != is_sharding(trainer)
        self._saved = own_rank_state(trainer, checkpoint)
        self.are_ranks_alike = run.get("are_ranks_alike", self.are_ranks_alike)
        internals.hide_later_epochs(checkpoint, trainer.max_epochs)
        if trainer.precision == "64-true":
            trainer.lightning_module.double()  # Lightning would load the weights into float32, and convert them then
        for callback in internals.callbacks_of(trainer):
            if internals.is_a(callback, "SpikeDetection"):
                # Its load_state_dict raises an AttributeError. The project's state has all of it.
                checkpoint["callbacks"].pop(callback.state_key, None)
        if late := [*self._saved.get("late_weights", ()), *self._saved.get("dropped_weights", ())]:
            for key in ("state_dict", "current_model_state"):
                if key in checkpoint:
                    weights.hide_late_weights(checkpoint[key], trainer.lightning_module, late)
        for finder in internals.finders_of(trainer):
            # What it found is among the saved changes, and a new search would start from the trained weights.
            finder.on_fit_start = _do_nothing  # type: ignore[method-assign,assignment]
            self._undo.append(partial(delattr, finder, "on_fit_start"))

    def optimizers_built(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """Comes before the user's ``on_fit_start``, and before Lightning restores the optimizers."""
        if self.project is None and foreign_parts(trainer):
            self.project = ProjectState(trainer, self._counters)
        if "project" not in self._saved:
            _revive_optimizers(trainer, checkpoint)
            return
        rebuilds = bool(epochs_to_rebuild(self._saved["project"]))
        start_hooks = with_own_hook(trainer, "on_fit_start", "on_train_start")
        if rebuilds or any(not internals.is_lightnings(type(part)) for part in start_hooks):
            # Hooks that are about to run again may initialize weights or set a rate, as if training were beginning.
            self._weights = weights.copy_weights(trainer.lightning_module)
            self._optimizers = {key: checkpoint[key] for key in ("optimizer_states", "lr_schedulers")}
        if rebuilds:
            checkpoint.update(optimizer_states=[], lr_schedulers=[])  # they may be of optimizers not yet made
        else:
            weights.regroup(trainer, self._saved["optimizer_groups"])
            _revive_optimizers(trainer, checkpoint)

    def position_loop(self, trainer: Trainer) -> LoopPhase | None:
        if self.feed is None and trainer.train_dataloader is not None:
            internals.make_loaders(trainer, "train", anew=True)  # they were made before these hooks were added
        if self._place is None:
            return None
        phase, epoch = self._place
        internals.place_loop(trainer, phase, epoch, self._window_change)
        self._remake_loaders(trainer, epoch)
        return phase

    def _remake_loaders(self, trainer: Trainer, epoch: int) -> None:
        """Makes them in the epoch, the order and the state of the project in which the unbroken run did."""
        every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        made_in = self._saved.get("loaders_made_in", {"train": epoch - epoch % every if every else 0})

        def make(split: Split) -> None:
            anew = made_in[split] > 0 or bool(internals.finders_of(trainer))
            if anew and self.project:
                self.project.apply(self._saved.get("loaders_made_with", {}))
            with internals.in_epoch(trainer, made_in[split]):
                internals.make_loaders(trainer, split, anew)

        if made_in.get("val") == 0 and trainer.num_sanity_val_steps:
            with globals_kept():  # as the sanity check does
                make("val")
        make("train")
        if "val" in made_in and not internals.val_loaders(trainer):
            make("val")
        if "reload_epochs" in self._saved:
            internals.set_reload_epochs(trainer, self._saved["reload_epochs"])

    def after_train_start(self, trainer: Trainer) -> None:
        if self.feed:
            self.feed.open()
        if self.project:
            self.project.first_epoch_begins()
        if self._place is None:
            return
        is_in_epoch = self._place[0] != "epoch"
        self.restore_project(trainer)
        if is_in_epoch:
            internals.restore_running_means(trainer, self._saved.get("running_means", []))
        if self.feed:
            self.feed.resume(self._saved.get("feed"), is_in_epoch, self._is_divided_anew)
        self._forget_checkpoint()

    def restore_project(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        saved = self._saved
        internals.latest_metrics(trainer).update(saved.get("metrics", {}))
        if self.project and "project" in saved:
            self.project.rebuild(saved["project"])
            weights.load_in_place(module, self._weights)
            if lost := weights.restore_late_weights(module, saved["late_weights"]):
                warn(f"The module has no place for the saved {', '.join(lost[:3])}, so this resume will differ.")
            if self._optimizers:
                self._restore_optimizers(trainer)
            self.project.restore(saved["project"], self.is_same_command)
        weights.load_in_place(module, saved.get("buffers", {}) if is_sharding(trainer) else {})
        if saved.get("gradients") and not (self._is_divided_anew or self._is_sharded_anew):
            weights.restore_gradients(trainer, saved["gradients"])

    def _restore_optimizers(self, trainer: Trainer) -> None:
        weights.regroup(trainer, self._saved["optimizer_groups"])
        _revive_optimizers(trainer, self._optimizers)
        trainer.strategy.load_optimizer_state_dict(self._optimizers)
        for config, state in zip(trainer.lr_scheduler_configs, self._optimizers["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(state)

    # Loaders.

    @contextlib.contextmanager
    def around_dataloader(self, trainer: Trainer, split: Split) -> Iterator[None]:
        epoch = self._made_in[split] = trainer.current_epoch
        if split == "train" and self.project:
            self._made_with = self.project.changes_so_far()
        if epoch:
            # In the first epoch the generators are as the user's script left them, on every start.
            seed_globals(self._seeds(trainer, 0).shared(f"{split}_dataloader", epoch))
        yield

    def on_loaders_made(self, trainer: Trainer, loaders: list[Any]) -> None:
        for loader in loaders:
            if isinstance(loader, ResumesItself) and loader.trainer is None:
                loader.trainer = trainer

    def take_over_loaders(self, trainer: Trainer, loaders: Loaders) -> Feed:
        self.feed = Feed(trainer, loaders, partial(self._seeds, trainer))
        if self.project:
            self.project.train_loaders_made()
            self.feed.open()  # before an epoch's start hooks change the datasets
        datamodule = internals.datamodule_of(trainer)
        if with_own_hook(trainer, *_TRANSFER_HOOKS) or is_foreign(datamodule):
            self.feed.after_batch = partial(self._seed_transfer, trainer)
        return self.feed

    def _seeds(self, trainer: Trainer, loader_number: int) -> Seeds:
        reseed = internals.find_callback(trainer, Reseed)
        seed = reseed.seed if reseed else run_seed()
        is_only_rank = trainer.world_size == 1
        device = trainer.strategy.root_device
        return Seeds(seed, loader_number, trainer.global_rank, is_only_rank, self.are_ranks_alike, device)

    def _seed_transfer(self, trainer: Trainer, batch: int) -> None:
        """The hooks that move a batch to the device often augment it, and come before ``on_train_batch_start``."""
        seed = seed_for(self._seeds(trainer, 0).own("transfer"), trainer.current_epoch, batch)
        seed_globals(seed, trainer.strategy.root_device)

    # While it trains.

    @contextlib.contextmanager
    def around_epoch_start(self, trainer: Trainer) -> Iterator[None]:
        note_what_was_built = self.project and self.project.watch_epoch_start()
        self.seed_hooks(trainer, "epoch start")
        yield
        if note_what_was_built:
            note_what_was_built()

    def seed_hooks(self, trainer: Trainer, place: str) -> None:
        """Seeds what an epoch's hooks draw, alike on all ranks if the user's seeds were."""
        seed = self._seeds(trainer, 0).shared(place, trainer.current_epoch)
        seed_globals(seed, trainer.strategy.root_device)

    def before_validation(self, trainer: Trainer) -> None:
        for loader in internals.val_loaders(trainer):
            if undo := adopt_val_loader(loader):
                self._undo.append(undo)
        if self.project and not trainer.sanity_checking:
            self.project.validation_begins()

    def layout(self, trainer: Trainer) -> Layout | None:
        """Returns where the attributes of the user's objects are; None in a fit that has only litrig's own."""
        project = self.project
        numbered = enumerate(self.feed.loaders.flattened if self.feed else [])
        loaders = {f"loader{number}": one for number, one in numbered if not isinstance(one, ResumesItself)}
        if project is None and not loaders:
            return None
        return Layout(lambda: (project.roots() if project else {}) | loaders, trainer.lightning_module)

    def save(self, trainer: Trainer, is_epoch_over: bool, is_in_step: bool, mark: FeedPosition | None) -> RankState:
        """``mark`` is where the loaders stood before a step that has failed since."""
        module = trainer.lightning_module
        state = RankState(
            loaders_made_in=self._made_in,
            loaders_made_with=self._made_with,
            reload_epochs=internals.reload_epochs(trainer),
            running_means=internals.running_means(trainer),
            metrics=dict(internals.latest_metrics(trainer)),
        )
        if self.feed:
            state["feed"] = self.feed.completed(mark) if mark else self.feed.position(is_epoch_over)
        if is_in_step or carries_gradients(trainer):
            state["gradients"] = weights.gradients(trainer)
        if is_sharding(trainer):
            state["buffers"] = weights.own_buffers(module)
        if self.project:
            state["project"] = self.project.save()
            state["optimizer_groups"] = weights.optimizer_groups(trainer)
        if self.project and self._first_weights:
            state["late_weights"] = self._first_weights.late(module)
            state["dropped_weights"] = self._first_weights.dropped(module)
        return state

    def end_fit(self) -> None:
        while self._undo:
            self._undo.pop()()
        self.project = None
        self.feed = None
        self._first_weights = None
        self._made_in = {}
        self._made_with = {}
        self._forget_checkpoint()


def _do_nothing(*_: object) -> None:
    pass


def _revive_optimizers(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Takes from the live optimizers and schedulers those parts of their state that are code."""
    for optimizer, saved in zip(trainer.optimizers, checkpoint.get("optimizer_states", []), strict=False):
        for group, saved_group in zip(optimizer.param_groups, saved.get("param_groups", []), strict=False):
            revive(saved_group, group)
    for config, saved in zip(trainer.lr_scheduler_configs, checkpoint.get("lr_schedulers", []), strict=False):
        revive(saved, config.scheduler.state_dict())
