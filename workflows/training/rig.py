"""Builds a stock Lightning Trainer with the rig attached."""

import inspect
import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from ...callbacks import (
    EMA,
    AtomicCheckpointIO,
    BackupSync,
    Checkpointing,
    EarlyStop,
    Heartbeat,
    HubSync,
    Progress,
    Reseed,
    Samples,
    Signals,
    StepValidation,
    Telemetry,
    WandbRun,
)
from ...callbacks.faults.rescue import Rescue
from ...callbacks.faults.watchdog import Watchdog
from ...callbacks.hub_sync import REPO_VARIABLE
from ...callbacks.resume.run_lock import RunLock, RunUnlock
from ...callbacks.sharding.strategy import adopt_sharding
from ...callbacks.state.project import is_foreign
from ...callbacks.watch.loggers import RunTensorBoard
from ...callbacks.watch.restart_log import RestartLog
from ...callbacks.watch.run_log import RunLog
from ...core import lightning_internals as internals
from ...core import stop
from ...core.errors import UserError, require
from ...core.run.folder import RunFolder, StrPath
from ...core.stores.addresses import require_local_run
from ..checking.rehearsal import is_rehearsal, rehearse
from ..weights.trained import Trained
from .ddp import tie_ranks_together
from .determinism import DeterministicKernels
from .habits import RunCheckpoints, StockHabits
from .init_from import InitFrom
from .package import native, package_in_use
from .precision import best_precision
from .run_config import RunConfig
from .spawned import relay_stops

Options = Mapping[str, Any] | None


def trainer(
    run_dir: StrPath,
    *,
    checkpoint: Options = None,
    backup: Options = None,
    hub: Options = None,
    wandb: Options = None,
    heartbeat: Options = None,
    ema: Options = None,
    early_stopping: Options = None,
    samples: Options = None,
    allow_changes: bool = False,
    init_from: StrPath | Trained | None = None,
    ckpt_path: StrPath | None = None,
    config: Options = None,
    litrig_defaults: bool = False,
    trainer_class: type[Any] | None = None,
    **kwargs: Any,
) -> Trainer:
    """Returns a ``lightning.Trainer`` whose ``fit`` starts the run in ``run_dir``, or resumes it exactly.

    Args:
        run_dir: The run folder.
        checkpoint: Arguments of :class:`~litrig.callbacks.Checkpointing`, such as ``{"every_n_steps": 100}``.
        backup: Arguments of :class:`~litrig.callbacks.BackupSync`, which is on when there is a url.
        hub: Arguments of :class:`~litrig.callbacks.HubSync`, which is on when there is a repo_id or HF_REPO_ID.
        wandb: Arguments of :class:`~litrig.callbacks.WandbRun`, which is on when there is a project.
        heartbeat: Arguments of :class:`~litrig.callbacks.Heartbeat`.
        ema: Arguments of :class:`~litrig.callbacks.EMA`, which is on when there is a decay.
        early_stopping: Arguments of :class:`~litrig.callbacks.EarlyStop`, which is on when there is a patience.
        samples: Arguments of :class:`~litrig.callbacks.Samples`, which is on when there are prompts or held_out ones.
        allow_changes: Go on with other optimizer settings, or another division of the same global batch.
        init_from: A run, checkpoint, export or GPT-2 whose weights a new run starts from.
        ckpt_path: Go back to this checkpoint instead of going on from the last.
        config: What to record as config.yaml; by default the module's and the DataModule's hyperparameters.
        litrig_defaults: Treat your own module and loaders as litrig's: mixed precision on a GPU, and a
            val_check_interval in optimizer steps. By default they train as under a stock Trainer.
        trainer_class: The Trainer's class; by default that of the Lightning package which the project imports.
        **kwargs: Arguments of ``lightning.Trainer``.
    """
    if is_rehearsal():
        run_dir, checkpoint, kwargs = rehearse(run_dir, checkpoint, kwargs)
        backup, hub, wandb, ckpt_path = None, {"repo_id": ""}, None, None
    require_local_run(run_dir)
    run = RunFolder(run_dir)
    require(not run.root.is_file(), f"--run_dir {run} is a file. Give a folder.")
    for name in ("val_check_interval", "accumulate_grad_batches"):
        require(kwargs.get(name) != 0, f"--trainer.{name} must not be 0.")
    for name in ("limit_train_batches", "max_steps", "max_epochs") if litrig_defaults else ():
        require(kwargs.get(name) != 0, f"--trainer.{name} must not be 0.")
    require((kwargs.get("accumulate_grad_batches") or 1) > 0, "--trainer.accumulate_grad_batches must be above 0.")
    kwargs = {name: _as_builtin(value) for name, value in kwargs.items()}
    package: Any = (trainer_class and internals.package_of(trainer_class)) or package_in_use(kwargs.values())
    if kwargs.get("fast_dev_run"):
        # A trial must leave nothing that a real run would resume from.
        _fill(kwargs, precision=None if litrig_defaults or _has(kwargs.get("plugins"), "Precision") else "32-true")
        return plain_trainer(package, trainer_class, **kwargs)

    saver = Checkpointing(run_dir, allow_changes=allow_changes, start_from=ckpt_path, **(checkpoint or {}))
    sync = backup_sync(run_dir, backup or {}, hub or {})
    lock = RunLock(run)
    is_default_precision = kwargs.get("precision") is None and not _has(kwargs.get("plugins"), "Precision")
    has_length = kwargs.get("max_epochs") is not None
    is_mixed = is_default_precision and best_precision(kwargs.get("accelerator", "auto")) != "32-true"
    habits = StockHabits(run, is_mixed and not litrig_defaults, has_length)
    pulse = Heartbeat(run_dir, **(heartbeat or {}))
    watchdog = Watchdog(pulse, saver)
    # The order matters. The folder is locked, then pulled, then checked, and only then written to.
    rig: list[Callback | None] = [
        *(lock, watchdog, Rescue(saver), Signals(), RunLog(run), StepValidation(always=litrig_defaults)),
        *(sync, habits, saver, Reseed()),
        DeterministicKernels(kwargs.get("benchmark")) if kwargs.get("deterministic") is None else None,
        InitFrom(init_from) if init_from else None,
        EMA(**ema) if ema and ema.get("decay") is not None else None,
        EarlyStop(**early_stopping) if early_stopping and early_stopping.get("patience") is not None else None,
        RestartLog(run),
        *(RunConfig(run, dict(config or {})), Telemetry(run_dir), pulse),
        Samples(**samples) if samples and (samples.get("prompts") or samples.get("held_out")) else None,
        WandbRun(run_dir, config=config, **wandb) if wandb and wandb.get("project") else None,
    ]
    theirs = _as_list(kwargs.get("callbacks"))
    is_barebones = kwargs.get("barebones")
    if kwargs.get("enable_checkpointing") is None and not _has(theirs, "Checkpoint") and not is_barebones:
        theirs.append(native(RunCheckpoints(saver), package.callbacks.Checkpoint))
    kwargs["callbacks"] = [*filter(None, rig), *theirs, watchdog.off, RunUnlock(lock)]
    if not is_barebones:
        if kwargs.get("logger") in (None, True):
            kwargs["logger"] = native(RunTensorBoard(run), package.loggers.TensorBoardLogger)
        _fill(kwargs, log_every_n_steps=10)
    _fill(kwargs, default_root_dir=run.root)
    made = plain_trainer(package, trainer_class, **kwargs)
    internals.add_loop_hooks(made)
    for callback in internals.callbacks_of(made):
        if not is_foreign(callback):
            internals.skip_empty_step_hooks(callback)
    relay_stops(made, saver)

    if made.world_size > 1:
        tie_ranks_together(made)
        if stop.command_started:
            stop.listen()
    saver.default_path = made.ckpt_path = saver.resume_path() or (sync.resume_path() if sync else None)
    return made


def backup_sync(run_dir: StrPath, backup: Mapping[str, Any], hub: Mapping[str, Any]) -> BackupSync | HubSync | None:
    """A url, or an empty repo_id, turns the repository off, whatever the environment says."""
    repo_id = hub.get("repo_id")
    if backup.get("url"):
        require(not repo_id, "A run has one backup. Give --backup.url or --hub.repo_id, and leave the other empty.")
        return BackupSync(run_dir, **backup)
    is_wanted = os.environ.get(REPO_VARIABLE) if repo_id is None else repo_id
    return HubSync(run_dir, **hub) if is_wanted else None


def plain_trainer(package: ModuleType | None = None, trainer_class: type[Any] | None = None, **kwargs: Any) -> Trainer:
    """Returns a Trainer with litrig's defaults for precision, DDP and progress, which writes no files of its own."""
    library: Any = package or internals.package_of(Trainer)
    callbacks = _as_list(kwargs.get("callbacks"))
    wants_progress = kwargs.get("enable_progress_bar") is not False and not kwargs.get("barebones")
    if wants_progress and not _has(callbacks, "ProgressBar"):
        callbacks.append(native(Progress(), library.callbacks.ProgressBar))
    kwargs |= _from_torchrun(kwargs)
    shards_over_all = kwargs.get("strategy") == "fsdp2"
    if shards_over_all:
        kwargs["strategy"] = library.strategies.ModelParallelStrategy()
    if not _has(kwargs.get("plugins"), "Precision"):
        _fill(kwargs, precision=_default_precision(kwargs))
    _fill(kwargs, logger=False, enable_model_summary=False, enable_checkpointing=_has(callbacks, "Checkpoint"))
    _fill(kwargs, strategy="auto")
    try:
        made = (trainer_class or library.Trainer)(**kwargs | {"callbacks": callbacks})
    except (ValueError, TypeError) as error:
        raise UserError(f"The Trainer refuses its options: {error}") from error
    if type(made.strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
        made.strategy.checkpoint_io = AtomicCheckpointIO()
    internals.fix_gradient_buckets(made)
    if shards_over_all:
        internals.shard_over_all_ranks(made)
    adopt_sharding(made)
    return made


def _default_precision(kwargs: Mapping[str, Any]) -> str:
    """Lightning has no fp16 scaler for a sharded run."""
    best = best_precision(kwargs.get("accelerator", "auto"))
    return "32-true" if best == "16-mixed" and _has(kwargs.get("strategy"), "ModelParallelStrategy") else best


def _from_torchrun(kwargs: Mapping[str, Any]) -> dict[str, int]:
    """On a CPU "auto" is one device, and each of torchrun's processes would start a run of its own."""
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    if not (here and TorchElasticEnvironment.detect()) or kwargs.get("devices", "auto") != "auto":
        return {}
    return {"devices": here, "num_nodes": int(os.environ["WORLD_SIZE"]) // here}


def _as_builtin(value: Any) -> Any:
    """Hydra hands over its own kind of list."""
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | list | tuple) else value


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _has(items: Any, class_name: str) -> bool:
    return any(internals.is_a(item, class_name) for item in _as_list(items))


def _fill(kwargs: dict[str, Any], **defaults: Any) -> None:
    # LightningCLI passes None for whatever was not given.
    kwargs.update({name: value for name, value in defaults.items() if kwargs.get(name) is None})


def _with_trainer_arguments(signature: inspect.Signature) -> inspect.Signature:
    """Spells out ``**kwargs``, so that ``help`` and a user's LightningCLI see the Trainer's arguments."""
    *own, others = signature.parameters.values()  # a trainer_class may take more
    return signature.replace(parameters=[*own, *inspect.signature(Trainer).parameters.values(), others])


trainer.__signature__ = _with_trainer_arguments(inspect.signature(trainer))  # type: ignore[attr-defined]
