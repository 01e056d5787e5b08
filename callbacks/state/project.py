"""Saves what training has changed in the user's module, DataModule and callbacks, and restores it on resume.

A resume in mid-epoch cannot call ``on_train_epoch_start`` again, since some hooks must not run twice. So the effects
of all hooks are saved instead: every attribute that differs from what it was when the fit began, the layers' modes and
``requires_grad`` among them. The exception is a hook that made something which is no data, such as a new transform or
optimizer. Only running it again can make that, and the saved values are then laid over whatever else it did.
"""

from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any, NotRequired, TypedDict
from weakref import WeakValueDictionary

from lightning import Trainer

from ...core import lightning_internals as internals
from ...core.messages import warn
from .structure import Structure, iterators_in
from .survey import Survey, survey
from .tracker import Change, Changes, Tracker
from .unsurveyed import held_states, outer_generators, restore_held_states
from .values import SMALL, size_of
from .weights import share_memory, shared_memory

#: The classes in which Lightning defines its hooks.
_DEFAULT_HOOKS = ("Callback.", "ModelHooks.", "DataHooks.", "CheckpointHooks.", "LightningModule.")
#: Those of Lightning's callbacks that keep state outside their ``state_dict``.
_LIGHTNINGS_TRACKED = ("ModelCheckpoint", "StochasticWeightAveraging", "WeightAveraging", "SpikeDetection")
#: What Lightning's own callbacks replace at the start of an epoch, besides their attributes.
_REPLACED_BY = {
    "StochasticWeightAveraging": ("schedulers", "loop"),
    "LearningRateFinder": ("optimizers", "schedulers", "loop"),
    "BatchSizeFinder": ("loop",),
}
#: A larger value in a DataModule or a dataset is taken for a cache.
LARGEST_DATA_VALUE = 64 * SMALL
#: How the paths into the training loaders begin, and those into any of the data.
_TRAIN = "train_loader"
_DATA = ("datamodule.", "val_loader", _TRAIN)
_UNSAVABLE = "and no checkpoint can hold that, so a resume may differ"


class SavedProject(TypedDict):
    #: What changed since the first epoch began.
    changes: Changes
    #: What the hooks before the first epoch set. These hooks run again, and may set it otherwise.
    start_changes: Changes
    #: What no checkpoint can hold, by path, with its kind.
    unsavable: dict[str, str]
    #: The epochs whose start hooks made such things, and the paths of what they made.
    building_epochs: list[int]
    built: list[str]
    #: The whole numbers that the callbacks were made with, at the run's first start.
    first_counters: dict[str, int]
    #: Parameters that share their memory with another, by path, each with the other's path.
    shared_memory: NotRequired[dict[str, str]]
    #: Objects that start hooks make anew, by path, each with the last epoch in which they did.
    replaced_in: NotRequired[dict[str, int]]
    #: The state_dict of each library's object that the project holds, by path.
    held_states: NotRequired[dict[str, Any]]


def epochs_to_rebuild(saved: SavedProject) -> list[int]:
    return sorted({*saved["building_epochs"], *saved.get("replaced_in", {}).values()})


def is_foreign(part: object) -> bool:
    return part is not None and not type(part).__module__.startswith("litrig.")


def foreign_callbacks(trainer: Trainer) -> list[Any]:
    """Returns the callbacks that may steer training and are not litrig's."""

    def may_steer(callback: object) -> bool:
        if internals.is_a(callback, "ProgressBar", "Timer", "ModelSummary", "ThroughputMonitor", "DeviceStatsMonitor"):
            return False
        return is_foreign(callback) and not internals.is_a(callback, "LearningRateMonitor")

    return list(filter(may_steer, internals.callbacks_of(trainer)))


def foreign_parts(trainer: Trainer) -> list[Any]:
    parts = [trainer.lightning_module, internals.datamodule_of(trainer)]
    return [*foreign_callbacks(trainer), *filter(is_foreign, parts)]


def with_own_hook(trainer: Trainer, *names: str) -> list[Any]:
    """Returns those of the foreign callbacks and the module that define one of these hooks, in calling order."""

    def defines(part: object, name: str) -> bool:
        hook = getattr(part, name, None)
        is_default = getattr(hook, "__qualname__", "").startswith(_DEFAULT_HOOKS)
        return hook is not None and not is_default and not getattr(hook, "__module__", "").startswith("litrig.")

    parts = [*foreign_callbacks(trainer), trainer.lightning_module]
    return [part for part in parts if any(defines(part, name) for name in names)]


def carries_gradients(trainer: Trainer) -> bool:
    """Returns whether the module may keep gradients from one step to the next."""
    return not trainer.lightning_module.automatic_optimization or bool(with_own_hook(trainer, "optimizer_zero_grad"))


def _tracked_callbacks(trainer: Trainer) -> dict[str, object]:
    tracked: dict[str, object] = {}
    for callback in foreign_callbacks(trainer):
        if not internals.is_lightnings(type(callback)) or internals.is_a(callback, *_LIGHTNINGS_TRACKED):
            name = type(callback).__name__
            while name in tracked:
                name += "'"
            tracked[name] = callback
    return tracked


def callback_counters(trainer: Trainer) -> dict[str, int]:
    """Returns the callbacks' whole-number attributes, by path."""
    return {
        f"{owner}.{name}": value
        for owner, callback in _tracked_callbacks(trainer).items()
        for name, value in vars(callback).items()
        if type(value) is int
    }


class ProjectState:
    """Follows one fit's objects from before their ``on_fit_start`` hooks.

    Args:
        trainer: The Trainer of the fit.
        first_counters: What :func:`callback_counters` gave before a checkpoint was loaded.
    """

    def __init__(self, trainer: Trainer, first_counters: dict[str, int]) -> None:
        self._first_counters = first_counters
        self._trainer = trainer
        #: By id. It is weak, since the id of a parameter that a hook has replaced may go to a new one.
        self._weights = WeakValueDictionary({id(weight): weight for weight in trainer.lightning_module.parameters()})
        self._generators: dict[str, Any] = {}
        self._generators = outer_generators(survey(self.roots()))
        self._at_fit_start = self._tracker()
        self._at_first_epoch = self._at_fit_start
        self._at_validation: Tracker | None = None
        self._building_epochs: list[int] = []
        self._built: set[str] = set()
        self._replaced_in: dict[str, int] = {}
        #: The kind of each callable, by path, when it was last looked at.
        self._transforms: dict[str, str] = {}
        self._warned_of: set[str] = set()
        self._length = trainer.max_steps, trainer.max_epochs
        #: Saved again even if they have not changed since: a notebook's module had them before this fit began.
        self._restored: set[str] = set()

    def _tracker(self) -> Tracker:
        return Tracker(self.roots, self._weights)

    def roots(self) -> dict[str, object]:
        trainer = self._trainer
        roots: dict[str, object] = {"module": trainer.lightning_module, "trainer": trainer, "outer": self._generators}
        if is_foreign(datamodule := internals.datamodule_of(trainer)):
            roots["datamodule"] = datamodule
        roots |= _tracked_callbacks(trainer)
        for number, layer in enumerate(internals.lottery_tickets(trainer)):
            roots[f"lottery_ticket{number}"] = layer
        for number, optimizer in enumerate(trainer.optimizers):
            roots[f"optimizer{number}"] = optimizer
        for number, loader in enumerate(internals.val_loaders(trainer)):
            if is_foreign(loader):
                roots[f"val_loader{number}"] = loader
        return roots

    def first_epoch_begins(self) -> None:
        """Marks the end of the hooks that every start of the run calls again."""
        self._weights.update({id(weight): weight for weight in self._trainer.lightning_module.parameters()})
        self._at_first_epoch = self._tracker()
        self._length = self._trainer.max_steps, self._trainer.max_epochs
        self._checked_structure()

    def train_loaders_made(self) -> None:
        """Forgets what hooks put into the loaders before these."""
        self._replaced_in = {path: epoch for path, epoch in self._replaced_in.items() if not path.startswith(_TRAIN)}
        self._transforms = {}

    def watch_epoch_start(self) -> Callable[[], None]:
        """Returns a function that notes whether the epoch's start hooks, called in between, built anything."""
        if not with_own_hook(self._trainer, "on_train_epoch_start"):
            return lambda: None
        before = self._checked_structure()
        loaders = internals.train_loaders(self._trainer)

        def note() -> None:
            after = self._structure()
            self._transforms = after.callables()
            self._warn_of_iterators(after.found)
            changed = after.built_since(before)
            replaced = after.replaced_since(before)
            if internals.train_loaders(self._trainer) is not loaders:  # a finder has made all loaders anew
                changed = _outside_data(changed)
                replaced = _outside_data(replaced)
            built = {path for path in changed if not path.startswith(_TRAIN)}
            if built:
                self._building_epochs.append(self._trainer.current_epoch)
                self._built |= built
            self._replaced_in |= dict.fromkeys((changed | replaced) - built, self._trainer.current_epoch)

        return note

    def _structure(self) -> Structure:
        numbered = enumerate(internals.train_loaders(self._trainer))
        loaders = {f"{_TRAIN}{number}": loader for number, loader in numbered if is_foreign(loader)}
        return Structure(self._trainer, survey(self.roots() | loaders, self._weights))

    def _checked_structure(self) -> Structure:
        """Also warns of a transform of the data that was replaced since the last epoch's start hooks."""
        structure = self._structure()
        now = structure.callables()
        replaced = {path for path, kind in now.items() if self._transforms.get(path, kind) != kind}
        self._transforms = now
        self._warn_of({path for path in replaced if path.startswith(_DATA)}, _UNSAVABLE)
        self._warn_of_iterators(structure.found)
        return structure

    def validation_begins(self) -> None:
        self._at_validation = self._tracker()

    def can_undo_validation(self) -> bool:
        return self._at_validation is not None and self._at_validation.can_undo()

    def undo_validation(self) -> None:
        if self._at_validation:
            self._at_validation.restore({}, self._trainer.strategy.root_device)

    def changes_so_far(self) -> Changes:
        """Returns a copy of the small changes since the fit began, on which a new loader may depend."""
        return _without_text(self._at_fit_start.changes(SMALL, copy=True), self._at_first_epoch.changes(SMALL))

    def apply(self, changes: Changes) -> None:
        self._at_fit_start.apply(changes, self._trainer.strategy.root_device)

    def undo_trainer_changes(self) -> None:
        """Gives the Trainer back its arguments, so that another ``fit`` on it is the same command."""
        device = self._trainer.strategy.root_device
        self._at_fit_start.restore({}, device, keep=lambda path, _: not path.startswith("trainer."))

    def save(self) -> SavedProject:
        self._warn_of_new_length()
        changes = self._at_first_epoch.changes(also=self._restored)
        start_changes = _without_text(self._at_fit_start.changes(), changes)
        # What a finder keeps is a record of its search.
        finders = tuple(f"{type(finder).__name__}." for finder in internals.finders_of(self._trainer))
        unsavable = {
            path: kind for path, kind in self._at_first_epoch.unsavable().items() if not path.startswith(finders)
        }
        self._warn_of(_outside_data(unsavable) - self._built, _UNSAVABLE)
        found = self._checked_structure().found
        return SavedProject(
            changes=_without_caches(changes),
            start_changes=_without_caches({path: one for path, one in start_changes.items() if path not in changes}),
            unsavable=unsavable,
            building_epochs=self._building_epochs,
            built=sorted(self._built),
            first_counters=self._first_counters,
            shared_memory=shared_memory(found),
            replaced_in=self._replaced_in,
            held_states=held_states(found, self._trainer.optimizers),
        )

    def rebuild(self, saved: SavedProject) -> None:
        """Runs again the start hooks of those epochs that built something."""
        self._building_epochs = list(saved["building_epochs"])
        self._built = set(saved["built"])
        self._replaced_in = dict(saved.get("replaced_in", {}))
        for epoch in epochs_to_rebuild(saved):
            with internals.in_epoch(self._trainer, epoch):
                for part in self._builders():
                    internals.call_hook(self._trainer, part, "on_train_epoch_start")
        self._transforms = {}

    def _builders(self) -> list[Any]:
        """Returns the parts whose start hooks run again: the user's only if Lightning's did not build it all."""
        trainer = self._trainer
        parts = with_own_hook(trainer, "on_train_epoch_start")
        lightnings = [part for part in parts if internals.is_a(part, *_REPLACED_BY)]
        explained = {type(part).__name__ for part in lightnings}
        for kind, replaced in _REPLACED_BY.items():
            explained.update(replaced if any(internals.is_a(part, kind) for part in lightnings) else ())
        is_explained = all(path.partition(".")[0] in explained for path in (*self._built, *self._replaced_in))
        # What a finder found is among the saved changes, and a new search would train.
        return [part for part in (lightnings if is_explained else parts) if part not in internals.finders_of(trainer)]

    def restore(self, saved: SavedProject, is_same_command: bool) -> None:
        """A run that is extended or changed keeps what its start hooks have just worked out, such as its length."""
        self._restored = set(saved["changes"])
        kinds = self._at_first_epoch.survey().kinds
        missing = {path for path, kind in saved["unsavable"].items() if kinds.get(path) != kind}
        self._warn_of(_outside_data(missing), "which this start of the run has not made, so the resume may differ")
        incomplete = {path.rpartition(".")[0] for path in missing}
        # A callback that is made with another count, such as the batches left until it acts, starts from that.
        recounted = {path for path, count in self._first_counters.items() if saved["first_counters"].get(path) != count}
        self._first_counters = saved["first_counters"]

        def applies(path: str, change: Change) -> bool:
            if change["owner"] == "trainer":
                return is_same_command or (change["name"] == "accumulate_grad_batches" and path in saved["changes"])
            # A flag such as is_built must not say that the missing object is there.
            is_flag = type(change["value"]) is bool and change["name"] != "training"
            return path not in recounted and not (is_flag and change["owner"] in incomplete)

        every = (saved["start_changes"] if is_same_command else {}) | saved["changes"]
        changes = {path: change for path, change in every.items() if applies(path, change)}
        device = self._trainer.strategy.root_device
        self._at_first_epoch.restore(changes, device, keep=lambda path, _: path in saved["start_changes"])
        if is_same_command:
            self._at_fit_start.restore({}, device, keep=lambda path, value: path in every or _is_text(value))
        found = self._structure().found
        share_memory(found, saved.get("shared_memory", {}))
        restore_held_states(found, self._trainer.optimizers, saved.get("held_states", {}))

    def _warn_of_new_length(self) -> None:
        length = self._trainer.max_steps, self._trainer.max_epochs
        if length != self._length and self._trainer.is_global_zero:
            warn(
                "A hook has changed the run's length, and a resume would go by the Trainer's arguments again. Give the "
                "longest length, and set trainer.should_stop to end sooner."
            )
        self._length = length

    def _warn_of_iterators(self, found: Survey) -> None:
        paths = _outside_data(iterators_in(found)) - self._warned_of
        self._warned_of |= paths
        if paths and self._trainer.is_global_zero:
            warn(
                "A resume of this run will not be exact. No checkpoint can hold the place of the iterator "
                f"{', '.join(sorted(paths)[:5])}. If it reads a loader, have train_dataloader return a dict of both."
            )

    def _warn_of(self, paths: set[str], consequence: str) -> None:
        outermost = sorted(path for path in paths - self._warned_of if path.rpartition(".")[0] not in paths)
        self._warned_of |= paths
        if outermost and self._trainer.is_global_zero:
            warn(
                f"Training has put a new object into {', '.join(outermost[:5])}, {consequence}. If it steers "
                "training, make it in __init__, setup or on_train_epoch_start."
            )


def _outside_data(paths: Iterable[str]) -> set[str]:
    """Datasets open their files on first use, and loaders are made anew; neither is a loss."""
    return {path for path in paths if not path.startswith(_DATA)}


def _is_text(value: object) -> bool:
    return isinstance(value, str | PurePath)


def _without_text(changes: Changes, unless_in: Changes) -> Changes:
    """Text that a start hook sets is usually a path or a name, which belongs to this start of the run alone."""
    return {path: change for path, change in changes.items() if path in unless_in or not _is_text(change["value"])}


def _without_caches(changes: Changes) -> Changes:
    def is_cache(path: str, value: object) -> bool:
        return path.startswith(_DATA) and size_of(value) > LARGEST_DATA_VALUE

    return {path: change for path, change in changes.items() if not is_cache(path, change["value"])}
