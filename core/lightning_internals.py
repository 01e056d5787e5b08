"""The one file that touches Lightning's private state. tests/core/test_lightning_internals.py checks each assumption.

It has three parts: accessors for what Lightning leaves untyped; :class:`LoopHooks`, the hooks that an exact resume
needs and Lightning lacks; and the loop's counters and running means.

Lightning ships twice, as ``lightning.pytorch`` and as ``pytorch_lightning``, with separate classes. Nothing here
imports either, so all of it serves both.
"""

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from unittest import mock

from .run.checkpoint import Checkpoint, LoopPhase

if TYPE_CHECKING:
    from lightning import Callback, LightningModule, Trainer

T = TypeVar("T")
Split = Literal["train", "val"]
PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_PREFIXES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
#: What Lightning keeps on a module, a DataModule or a callback for its own bookkeeping.
BOOKKEEPING = frozenset(
    {"trainer", "_trainer", "log", "log_dict", "_current_fx_name", "_device", "_dtype", "_hparams_initial"}
    | {"_metric_attributes", "_param_requires_grad_state", "_compiler_ctx", "_last_time_checked"}
)
_STEP_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
)
#: The attribute behind ``hparams``.
HYPERPARAMETERS = "_hparams"


# Accessors


def datamodule_of(trainer: "Trainer | None") -> object:
    """Returns the DataModule of the Trainer's current call, or None. Test it against ``core.protocols``."""
    return None if trainer is None else trainer.datamodule  # type: ignore[attr-defined]


def callbacks_of(trainer: "Trainer") -> list["Callback"]:
    """Returns the Trainer's own list of callbacks, in the order in which it calls them."""
    return trainer.callbacks  # type: ignore[attr-defined]


def set_callbacks(trainer: "Trainer", callbacks: list["Callback"]) -> None:
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def find_callback(trainer: "Trainer", kind: type[T]) -> T | None:
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, kind)), None)


def trainer_of(module: "LightningModule") -> "Trainer | None":
    """Returns the Trainer that the module is attached to. ``module.trainer`` raises where there is none."""
    return module._trainer


def change_logged_hyperparameters(owner: object, change: Callable[[str, Any], Any]) -> None:
    """Changes the copy of a module's or DataModule's hyperparameters that loggers get. Its ``hparams`` stay."""
    logged = getattr(owner, "_hparams_initial", {})
    if isinstance(logged, MutableMapping):
        logged.update({name: new for name, old in logged.items() if (new := change(name, old)) is not old})


def log_interval(trainer: "Trainer") -> int:
    return trainer.log_every_n_steps  # type: ignore[attr-defined]


def overfits(trainer: "Trainer") -> bool:
    return trainer.overfit_batches > 0  # type: ignore[attr-defined]


def current_batch(trainer: "Trainer") -> int:
    """Returns the index, in its epoch, of the training batch that began last; -1 before the first."""
    return trainer.fit_loop.batch_idx


def batches_done(trainer: "Trainer") -> int:
    """Returns how many training batches the whole run has finished."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def is_lightnings(kind: type) -> bool:
    return kind.__module__.startswith(_PREFIXES)


def is_a(value: object, *class_names: str) -> bool:
    """Is ``isinstance`` for Lightning's classes, from either of its packages."""
    return any(kind.__name__ in class_names and is_lightnings(kind) for kind in type(value).__mro__)


def package_of(kind: type) -> ModuleType | None:
    """Returns the one of Lightning's packages that a class comes from or derives from."""
    homes = [base.__module__ for base in kind.__mro__]
    return next((import_module(name) for home in homes for name in PACKAGES if home.startswith(name)), None)


def is_tuning(trainer: "Trainer") -> bool:
    """Returns whether this call of ``fit`` is the Tuner's, which trains nothing that is kept."""
    return any(getattr(finder, "_early_exit", False) for finder in finders_of(trainer))


def finders_of(trainer: "Trainer") -> list["Callback"]:
    return [one for one in callbacks_of(trainer) if is_a(one, "LearningRateFinder", "BatchSizeFinder")]


def lottery_tickets(trainer: "Trainer") -> list[object]:
    """Returns the copies of layers to which ModelPruning sets the weights back."""
    pruners: list[Any] = [one for one in callbacks_of(trainer) if is_a(one, "ModelPruning")]
    return [layer["data"] for pruner in pruners for layer in (pruner._original_layers or {}).values()]


def validates_by_clock(trainer: "Trainer") -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def fix_gradient_buckets(trainer: "Trainer") -> None:
    """Keeps DDP from rebuilding its buckets, where that is possible.

    DDP rebuilds them after a process's first step. That changes the order of the sums, so on three or more ranks the
    first step after a resume would round differently. With ``find_unused_parameters`` it never rebuilds them.
    """
    options = getattr(trainer.strategy, "_ddp_kwargs", None)
    is_other = is_a(trainer.strategy, "DeepSpeedStrategy", "XLAStrategy")
    if options is not None and not options.get("static_graph") and not is_other:
        options["find_unused_parameters"] = True


def has_fixed_gradient_buckets(trainer: "Trainer") -> bool:
    options = getattr(trainer.strategy, "_ddp_kwargs", {})
    return bool(options.get("find_unused_parameters")) and not options.get("static_graph")


def wait_for_checkpoint_writes(trainer: "Trainer") -> None:
    """A user's AsyncCheckpointIO returns before its file is there."""
    writer: Any = trainer.strategy.checkpoint_io
    if is_a(writer, "AsyncCheckpointIO") and writer._executor is not None:
        writer._executor.submit(int).result()


def saves_shards(trainer: "Trainer") -> bool:
    """Returns whether a save needs all ranks, as under FSDP and DeepSpeed, and not rank 0 alone."""
    return type(trainer.strategy).save_checkpoint.__qualname__ != "Strategy.save_checkpoint"


def shard_over_all_ranks(trainer: "Trainer") -> None:
    """Sets the size of a ModelParallelStrategy's mesh, which is known only once the Trainer has found its devices."""
    vars(trainer.strategy).update(_data_parallel_size=trainer.world_size, _tensor_parallel_size=1)


def requeue_signal(trainer: "Trainer") -> int | None:
    """Returns the signal at which Lightning would have SLURM requeue the job."""
    environment: Any = trainer._accelerator_connector.cluster_environment
    return environment.requeue_signal if is_a(environment, "SLURMEnvironment") and environment.auto_requeue else None


def launched_statuses(trainer: "Trainer") -> dict[int, int | None]:
    """Returns the exit status of each rank that this process has launched; None for one that still runs."""
    launcher: Any = trainer.strategy.launcher
    processes = launcher.procs if is_a(launcher, "_SubprocessScriptLauncher") else []
    return {trainer.global_rank + number: process.poll() for number, process in enumerate(processes, 1)}


def delay_killing_of_ranks(seconds: float) -> None:
    """When a rank has failed, a thread of Lightning's kills rank 0 within 5 s, which is too soon to save."""

    def kill_later(observer: Any) -> None:
        for process in observer._child_processes:
            atexit.register(process.kill)
        time.sleep(seconds)
        type(observer)._terminate_all(observer)

    for thread in threading.enumerate():
        if is_a(thread, "_ChildProcessObserver"):
            vars(thread)["_terminate_all"] = partial(kill_later, thread)


def wrap_spawning_launcher(trainer: "Trainer", wrapper: Callable[..., Any]) -> None:
    """Under ddp_spawn and ddp_fork, has ``wrapper(launch, function, *args, trainer=trainer)`` start the ranks."""
    launcher: Any = trainer.strategy.launcher
    if is_a(launcher, "_MultiProcessingLauncher"):
        launcher.launch = partial(wrapper, partial(type(launcher).launch, launcher))


def allow_another_fit(trainer: "Trainer") -> None:
    """Lightning refuses a second spawned fit, since the optimizers stayed in the ranks. A checkpoint has them."""
    vars(trainer.strategy.launcher)["_already_fit"] = False


def move_checkpoints(callback: Any, folder: str) -> None:
    """Makes a ModelCheckpoint save to a local folder, whichever file system it was made for."""
    callback.dirpath = folder
    callback._fs = import_module("fsspec").filesystem("file")


def move_logs(logger: Any, folder: str) -> None:
    """Makes a TensorBoard, CSV or W&B logger write to a local folder, and send nothing away."""
    logger._save_dir = folder
    logger._experiment = None
    if is_a(logger, "WandbLogger"):
        logger._log_model = False
        logger._wandb_init.update(mode="disabled", dir=folder)
    else:
        logger._root_dir = folder
        logger._fs = import_module("fsspec").filesystem("file")


def dump_checkpoint(trainer: "Trainer") -> Checkpoint:
    """Returns what ``trainer.save_checkpoint`` would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


# Hooks


@dataclass
class Loaders:
    """The training loaders, flattened, with how Lightning would combine them."""

    flattened: list[Any]
    #: min_size, max_size or max_size_cycle.
    mode: str
    #: Turns a list of one batch from each loader into the dict, list or single batch that the module expects.
    nest: Callable[[list[Any]], Any]
    #: Batches in an epoch; None if only their end will tell.
    length: int | None
    #: Tells Lightning that the batch about to be returned is the epoch's last.
    mark_last: Callable[[], None]
    #: Tells Lightning how many batches of this epoch have been taken.
    set_position: Callable[[int], None]


class LoopHooks:
    """Hooks that a callback gets from a Trainer that :func:`add_loop_hooks` has prepared, in the order of a fit."""

    def loop_hooks(self) -> list["LoopHooks"]:
        """Returns the objects that get these hooks for this callback, in order."""
        return [self]

    def choose_checkpoint(self, trainer: "Trainer", requested: str | None) -> str | None:
        """Returns the ``ckpt_path`` to use in place of the one that ``fit`` was given. Comes before ``setup``."""
        return requested

    def checkpoint_to_read(self, trainer: "Trainer", path: str | None) -> str | None:
        """Returns the file to read in place of ``path``. Comes after ``setup``."""
        return path

    def on_checkpoint_read(self, trainer: "Trainer", checkpoint: Checkpoint) -> None:
        """Comes before anything is restored from the checkpoint, which is empty in a new run and may be changed."""

    def on_checkpoint_read_to_evaluate(self, trainer: "Trainer", checkpoint: Checkpoint) -> None:
        """Is the same for ``validate``, ``test`` and ``predict``, and the only hook that they call."""

    def on_signal_handlers_set(self, trainer: "Trainer") -> None:
        """Comes right after Lightning has set its own."""

    def position_loop(self, trainer: "Trainer") -> LoopPhase | None:
        """Places the loop of a resumed run and returns where in an epoch it stands; None leaves it to Lightning."""
        return None

    def around_dataloader(self, trainer: "Trainer", split: Split) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which ``train_dataloader`` or ``val_dataloader`` is called."""
        return contextlib.nullcontext()

    def on_loaders_made(self, trainer: "Trainer", loaders: list[Any]) -> None:
        """Comes before Lightning asks the training loaders for their lengths."""

    def take_over_loaders(self, trainer: "Trainer", loaders: Loaders) -> Iterator[Any] | None:
        """Returns what Lightning is to take training batches from. Its ``close`` is called at the end."""
        return None

    def after_train_start(self, trainer: "Trainer") -> None:
        """Comes after every ``on_train_start``, the module's too."""

    def around_epoch_start(self, trainer: "Trainer") -> contextlib.AbstractContextManager[object]:
        """Returns a context in which every ``on_train_epoch_start`` is called."""
        return contextlib.nullcontext()

    def before_batch(self, trainer: "Trainer") -> None:
        """Comes when the last batch and its validation are over, and nothing of the next has happened."""

    def before_validation(self, trainer: "Trainer") -> None:
        """Comes before a validation in a fit starts its loaders, and before any of its hooks."""

    def after_validation(self, trainer: "Trainer") -> None:
        """Comes after the last of its hooks."""

    def on_nothing_to_train(self, trainer: "Trainer") -> None:
        """Comes in place of the whole loop, in a resumed run that is finished already."""


def add_loop_hooks(trainer: "Trainer") -> None:
    """Wraps methods of this one Trainer's parts. Without a :class:`LoopHooks` callback they act as before."""
    loop = trainer.fit_loop
    val_loop = loop.epoch_loop.val_loop
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (trainer._checkpoint_connector, "_select_ckpt_path", _select_ckpt_path),
        (trainer._checkpoint_connector, "resume_start", _resume_start),
        (trainer._signal_connector, "register_signal_handlers", _register_signal_handlers),
        (loop, "run", _run_fit_loop),
        (loop, "setup_data", _setup_train_data),
        (loop, "on_run_start", _on_run_start),
        (loop, "on_advance_start", _on_epoch_start),
        (loop.epoch_loop, "advance", _advance),
        (val_loop, "setup_data", _setup_val_data),
        (val_loop, "run", _run_validation),
    ]
    for part, name, wrapper in wrappers:
        setattr(part, name, partial(wrapper, part))  # a partial, because ddp_spawn pickles the Trainer


def skip_empty_step_hooks(callback: "Callback") -> None:
    """Spares Lightning the calls, in every step, of hooks that the callback only inherits. It skips one that is None.

    Each call goes through the profiler, which for twenty callbacks adds up to a hundredth of a small model's step.
    """
    for name in _STEP_HOOKS:
        if getattr(getattr(callback, name), "__qualname__", "") == f"Callback.{name}":
            setattr(callback, name, None)


def _hooks(trainer: "Trainer") -> list[LoopHooks]:
    # The Tuner takes the callbacks away for its trials, which therefore run as under a stock Trainer.
    is_fit = trainer.state.fn == "fit"
    callbacks = [callback for callback in callbacks_of(trainer) if is_fit and isinstance(callback, LoopHooks)]
    return [hook for callback in callbacks for hook in callback.loop_hooks()]


def _select_ckpt_path(connector: Any, state_fn: Any, ckpt_path: Any, **options: Any) -> Any:
    trainer = connector.trainer
    if not _hooks(trainer):
        # Setting trainer.ckpt_path is meant for fit, so a path given to another call needs no warning.
        connector._user_managed = connector._user_managed and ckpt_path is None
        if ckpt_path == "last" and not is_a(trainer.checkpoint_callback, "ModelCheckpoint"):
            # Lightning asks only its own class where the last checkpoint is.
            ckpt_path = getattr(trainer.checkpoint_callback, "last_model_path", None) or ckpt_path
        return type(connector)._select_ckpt_path(connector, state_fn, ckpt_path, **options)
    if ckpt_path is None and connector._user_managed:
        ckpt_path = connector._ckpt_path
    for hook in _hooks(trainer):
        ckpt_path = hook.choose_checkpoint(trainer, ckpt_path)
    connector._user_managed = False
    connector._ckpt_path = ckpt_path and type(connector)._select_ckpt_path(connector, state_fn, ckpt_path, **options)
    return connector._ckpt_path


def _resume_start(connector: Any, path: Any = None, *args: Any, **kwargs: Any) -> None:
    trainer = connector.trainer
    hooks = [] if _is_finders_file(path) else _hooks(trainer)
    for hook in hooks:
        path = hook.checkpoint_to_read(trainer, path)
    type(connector).resume_start(connector, path, *args, **kwargs)
    for hook in hooks:
        hook.on_checkpoint_read(trainer, connector._loaded_checkpoint)
    if trainer.state.fn != "fit" and connector._loaded_checkpoint:
        for callback in callbacks_of(trainer):
            for hook in callback.loop_hooks() if isinstance(callback, LoopHooks) else ():
                hook.on_checkpoint_read_to_evaluate(trainer, connector._loaded_checkpoint)


def _is_finders_file(path: object) -> bool:
    """A finder undoes its trials by restoring a checkpoint of its own."""
    return ".lr_find_" in str(path) or ".scale_batch_size_" in str(path)


def _register_signal_handlers(connector: Any) -> None:
    type(connector).register_signal_handlers(connector)
    for hook in _hooks(connector.trainer):
        hook.on_signal_handlers_set(connector.trainer)


def _run_fit_loop(loop: Any) -> None:
    """Runs Lightning's loop, which for a resumed run is entered in the middle.

    Lightning would guess from its counters where a checkpoint was saved, and repeat or skip hooks, validations and
    scheduler steps by that guess. Here the place is known.
    """
    trainer = loop.trainer
    hooks = _hooks(trainer)
    phase = next((phase for hook in hooks if (phase := hook.position_loop(trainer))), None)
    if phase is None:
        type(loop).run(loop)
        return
    if loop.skip and (phase != "validation" or 0 <= loop.max_steps < trainer.global_step):
        for hook in hooks:
            hook.on_nothing_to_train(trainer)
        return
    loop.reset()
    loop.on_run_start()
    with contextlib.suppress(StopIteration):
        if phase != "epoch":
            _finish_epoch(loop, validates_first=phase == "validation")
        while not loop.done:
            loop.on_advance_start()
            loop.advance()
            loop.on_advance_end()
    loop.on_run_end()


def _finish_epoch(loop: Any, validates_first: bool) -> None:
    epoch_loop = loop.epoch_loop
    fetcher = loop._data_fetcher
    fetched = fetcher.fetched
    epoch_loop.on_run_start(fetcher)
    fetcher.fetched = fetched
    if validates_first:
        with mock.patch.object(epoch_loop, "_should_check_val_fx", lambda *_: loop.trainer.enable_validation):
            epoch_loop.on_advance_end(fetcher)
    with contextlib.suppress(StopIteration):
        while not epoch_loop.done:
            epoch_loop.advance(fetcher)
            epoch_loop.on_advance_end(fetcher)
    loop.on_advance_end()


@contextlib.contextmanager
def _requesting_loaders(loop: Any, split: Split) -> Iterator[None]:
    source = loop._data_source

    def request() -> Any:
        hooks = _hooks(loop.trainer)
        with contextlib.ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook.around_dataloader(loop.trainer, split))
            made = type(source).dataloader(source)
        for hook in hooks if split == "train" else []:
            combined = made if is_a(made, "CombinedLoader") else _module_of(loop).CombinedLoader(made)
            hook.on_loaders_made(loop.trainer, combined.flattened)
        return made

    source.dataloader = request
    try:
        yield
    finally:
        del source.dataloader


def _setup_train_data(loop: Any) -> None:
    if not _hooks(loop.trainer) or (loop._combined_loader is not None and not loop._should_reload_train_dl):
        type(loop).setup_data(loop)
        return
    select = _module_of(loop)._select_data_fetcher
    _close_fetcher(loop)

    def select_ours(*args: Any) -> Any:
        fetcher = select(*args)
        fetcher.setup = partial(_setup_fetcher, loop.trainer, fetcher)
        return fetcher

    with _requesting_loaders(loop, "train"), mock.patch.object(_module_of(loop), "_select_data_fetcher", select_ours):
        type(loop).setup_data(loop)


def _setup_fetcher(trainer: "Trainer", fetcher: Any, combined: Any) -> None:
    """Lets Lightning's fetcher read from a hook's batches. ``trainer.train_dataloader`` stays the user's own."""
    module = _module_of(combined)
    # It knows the combined length. Since it is never started, no loader is touched.
    combined._iterator = module._SUPPORTED_MODES[combined._mode]["iterator"](combined.flattened, combined.limits)
    loaders = Loaders(
        flattened=combined.flattened,
        mode=combined._mode,
        nest=partial(_nest, module.tree_unflatten, combined._spec),
        length=module.sized_len(combined),
        mark_last=partial(setattr, fetcher, "done", True),
        set_position=partial(setattr, fetcher, "fetched"),
    )
    offers = (hook.take_over_loaders(trainer, loaders) for hook in _hooks(trainer))
    batches = next((offer for offer in offers if offer is not None), None)
    if batches is None:
        type(fetcher).setup(fetcher, combined)
        return
    # Asking a loader that was never started for its state would start it, and so change its order.
    combined._state_dicts = list
    fetcher.prefetch_batches = 0
    type(fetcher).setup(fetcher, _FetcherInput(trainer, batches, loaders.length))


def _nest(unflatten: Callable[..., Any], spec: Any, batches: list[Any]) -> Any:
    return unflatten(batches, spec)


@dataclass
class _FetcherInput:
    """Looks to a fetcher like a CombinedLoader."""

    trainer: "Trainer"
    batches: Any
    length: int | None

    def __len__(self) -> int:
        if self.length is None:
            raise NotImplementedError
        return self.length

    def __iter__(self) -> "_FetcherInput":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        batch = next(self.batches)
        return batch, self.trainer.fit_loop._data_fetcher.fetched, 0  # type: ignore[union-attr]

    def reset(self) -> None:
        self.batches.close()


def _close_fetcher(loop: Any) -> None:
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()


def _on_run_start(loop: Any) -> None:
    type(loop).on_run_start(loop)
    for hook in _hooks(loop.trainer):
        hook.after_train_start(loop.trainer)


def _on_epoch_start(loop: Any) -> None:
    loop.setup_data()
    with contextlib.ExitStack() as stack:
        for hook in _hooks(loop.trainer):
            stack.enter_context(hook.around_epoch_start(loop.trainer))
        type(loop).on_advance_start(loop)


def _advance(epoch_loop: Any, fetcher: Any) -> None:
    for hook in _hooks(epoch_loop.trainer):
        hook.before_batch(epoch_loop.trainer)
    type(epoch_loop).advance(epoch_loop, fetcher)


def _setup_val_data(val_loop: Any) -> None:
    with _requesting_loaders(val_loop, "val"):
        type(val_loop).setup_data(val_loop)


def _run_validation(val_loop: Any) -> Any:
    val_loop.setup_data()
    for hook in _hooks(val_loop.trainer):
        hook.before_validation(val_loop.trainer)
    results = type(val_loop).run(val_loop)
    for hook in _hooks(val_loop.trainer):
        hook.after_validation(val_loop.trainer)
    return results


def _module_of(part: object) -> Any:
    home = next(kind.__module__ for kind in type(part).__mro__ if is_lightnings(kind))
    return sys.modules[home]


# The loop's state


def place_loop(trainer: "Trainer", phase: LoopPhase, epoch: int, window_change: float = 1.0) -> None:
    """Sets the counters that Lightning has just restored to what they were in the unbroken run.

    ``window_change`` is the new accumulation window over the old, since the counters are in micro-batches.
    """
    loop = trainer.fit_loop
    epoch_loop = loop.epoch_loop
    for part in (loop, epoch_loop, epoch_loop.val_loop):
        part._restarting = part._loaded_from_state_dict = part._resuming_from_checkpoint = False
    loop._combined_loader_states_to_load = []
    begun = epoch + (phase != "epoch")
    for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
        tracker.load_state_dict({"ready": begun, "started": begun, "processed": epoch, "completed": epoch})
    batches = epoch_loop.batch_progress
    for tracker in (batches.total, batches.current):
        tracker.load_state_dict(dict.fromkeys(asdict(tracker), round(tracker.completed * window_change)))
    batches.is_last_batch = batches.is_last_batch and phase == "validation"
    epoch_loop.val_loop.batch_progress.reset()
    if phase != "epoch" and batches.current.completed:
        # Or Lightning would take the next batch for the epoch's first, and reset the running means.
        trainer._logger_connector._first_loop_iter = False


def mark_loop(trainer: "Trainer") -> Callable[[], None]:
    """Returns a function that puts the loop's counters and the logged values back to what they are now."""
    loop: Any = trainer.fit_loop.epoch_loop
    connector = trainer._logger_connector
    optimizer = loop.automatic_optimization.optim_progress.optimizer
    progresses = [loop.batch_progress, loop.scheduler_progress, optimizer.step, optimizer.zero_grad]
    progresses.append(loop.manual_optimization.optim_step_progress)
    counters = [part for progress in progresses for part in (progress, progress.total, progress.current)]
    # A running mean's tensors are replaced at each update, and never changed in place.
    dicts: list[Any] = [loop._results, connector._callback_metrics]
    dicts += map(vars, [*counters, *loop._results.values()])
    copies = [dict(one) for one in dicts]
    others = loop._batches_that_stepped, connector._first_loop_iter, trainer.should_stop

    def put_back() -> None:
        for live, copy in zip(dicts, copies, strict=True):
            live.clear()
            live.update(copy)
        loop._batches_that_stepped, connector._first_loop_iter, trainer.should_stop = others

    return put_back


def hide_later_epochs(checkpoint: Checkpoint, max_epochs: int | None) -> None:
    """Lightning refuses a checkpoint from beyond ``max_epochs``, which for a rerun only means that it is finished."""
    if "loops" in checkpoint and max_epochs is not None and max_epochs >= 0:
        for tracker in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
            tracker.update({name: min(count, max_epochs) for name, count in tracker.items()})


@contextlib.contextmanager
def in_epoch(trainer: "Trainer", epoch: int) -> Iterator[None]:
    """Makes ``current_epoch`` another for a while."""
    with mock.patch.multiple(trainer.fit_loop.epoch_progress.current, processed=epoch, completed=epoch):
        yield


def make_loaders(trainer: "Trainer", split: Split, anew: bool) -> None:
    """Calls ``train_dataloader`` or ``val_dataloader``, unless that has been done and ``anew`` is false."""
    loop: Any = trainer.fit_loop if split == "train" else trainer.fit_loop.epoch_loop.val_loop
    if anew:
        loop._combined_loader = None
    stage = trainer.state.stage
    if split == "val":
        trainer.validating = True
    loop.setup_data()
    trainer.state.stage = stage


def reload_epochs(trainer: "Trainer") -> list[float]:
    """Returns the epochs from which Lightning counts ``reload_dataloaders_every_n_epochs``, for train and val."""
    loop = trainer.fit_loop
    return [loop._last_train_dl_reload_epoch, loop.epoch_loop.val_loop._last_val_dl_reload_epoch]


def set_reload_epochs(trainer: "Trainer", epochs: list[float]) -> None:
    loop = trainer.fit_loop
    loop._last_train_dl_reload_epoch, loop.epoch_loop.val_loop._last_val_dl_reload_epoch = epochs


def train_loaders(trainer: "Trainer") -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def val_loaders(trainer: "Trainer") -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else combined.flattened


def set_sampler_epoch(trainer: "Trainer", loader: object) -> None:
    """Calls ``set_epoch`` on the loader's sampler, as Lightning does at the start of an epoch."""
    _module_of(trainer.fit_loop)._set_sampler_epoch(loader, trainer.current_epoch)


def call_hook(trainer: "Trainer", owner: object, name: str) -> None:
    """Calls a hook of the module, or of one callback, in such a way that it may use ``self.log``."""
    module = trainer.lightning_module
    with mock.patch.object(module, "_current_fx_name", name):
        getattr(owner, name)(*(() if owner is module else (trainer, module)))


def loop_shape(trainer: "Trainer") -> list[Any]:
    """Returns what StochasticWeightAveraging changes in the loop for its last epoch."""
    return [trainer.fit_loop._skip_backward, trainer.fit_loop.max_batches]


def force_validation(trainer: "Trainer") -> Callable[[], None]:
    """Makes Lightning's next validation check succeed, and returns the function that undoes this."""
    interval = trainer.val_check_batch
    epochs = trainer.check_val_every_n_epoch
    trainer.val_check_batch = 1
    trainer.check_val_every_n_epoch = None

    def undo() -> None:
        trainer.val_check_batch = interval
        trainer.check_val_every_n_epoch = epochs

    return undo


def abandon_validation(trainer: "Trainer") -> None:
    """Leaves a validation in the middle: the layers get back their modes, and the Trainer is training again."""
    val_loop = trainer.fit_loop.epoch_loop.val_loop
    val_loop._module_mode.restore(trainer.lightning_module)
    val_loop._results.reset(metrics=False)
    val_loop.batch_progress.reset()
    if not trainer.sanity_checking:
        trainer.training = True


def running_means(trainer: "Trainer") -> list[dict[str, Any]]:
    """Returns what ``self.log`` has accumulated in this training epoch, as tensors and plain values."""
    means = []
    for result in trainer.fit_loop.epoch_loop._results.values():
        meta = result.meta
        if not result.has_reset and meta.sync.group is None:
            options = {name: value for name, value in vars(meta).items() if name != "_sync"}
            options |= {"reduce_fx": meta.reduce_fx.__name__}
            options |= {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
            names = ["_forward_cache", *(result._defaults if result.is_tensor else ())]
            means.append({"options": options, "state": {name: getattr(result, name) for name in names}})
    return means


def restore_running_means(trainer: "Trainer", means: Sequence[Mapping[str, Any]]) -> None:
    results = trainer.fit_loop.epoch_loop._results
    classes = _module_of(results)
    results.clear()
    for mean in means:
        options = dict(mean["options"])
        sync = classes._Sync(trainer.strategy.reduce, options.pop("sync_dist"), options.pop("rank_zero_only"))
        meta = classes._Metadata(**options)
        meta.sync = sync
        result = classes._ResultMetric(meta, is_tensor=meta.metric_attribute is None)
        if not result.is_tensor:
            result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
        vars(result).update(mean["state"], _update_count=1)
        results[f"{meta.fx}.{meta.name}"] = result


def latest_metrics(trainer: "Trainer") -> dict[str, Any]:
    """Returns the dict behind ``trainer.callback_metrics``, whose getter also computes means, over all ranks."""
    return trainer._logger_connector._callback_metrics


def weigh_uneven_batches(trainer: "Trainer") -> None:
    """Makes ``self.log(sync_dist=True)`` right when the ranks have different numbers of samples.

    Lightning divides the ranks' mean sum by their mean count, and rounds that count down to a whole number.
    """
    results = trainer._results
    if results is not None:
        results.update_metrics = partial(_update_with_fractional_count, results)


def _update_with_fractional_count(results: Any, key: str, value: Any, batch_size: int) -> None:
    type(results).update_metrics(results, key, value, batch_size)
    result = results[key]
    if result.is_tensor and result.meta.is_mean_reduction:
        result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)
