"""A stock Lightning Trainer with the rig attached."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from ...callbacks import (
    EMA,
    AtomicCheckpointIO,
    Checkpointing,
    EarlyStop,
    Heartbeat,
    HubSync,
    Progress,
    Reseed,
    Signals,
    StepValidation,
    Telemetry,
    WandbRun,
)
from ...callbacks.hub_sync import REPO_VARIABLE
from ...callbacks.resume.run_lock import RunLock, RunUnlock
from ...callbacks.watch.run_log import RunLog
from ...core import stop
from ...core.errors import UserError, require
from ...core.messages import warn
from ...core.run.folder import RunFolder, StrPath
from ..weights.trained import Trained
from .ddp import SteadyDDP, tie_ranks_together
from .init_from import InitFrom
from .run_config import RunConfig

Options = Mapping[str, Any] | None
_PLAIN_DDP = ("ddp", "ddp_find_unused_parameters_true")


def trainer(
    run_dir: StrPath,
    *,
    checkpoint: Options = None,
    hub: Options = None,
    wandb: Options = None,
    heartbeat: Options = None,
    ema: Options = None,
    early_stopping: Options = None,
    allow_changes: bool = False,
    init_from: StrPath | Trained | None = None,
    ckpt_path: StrPath | None = None,
    config: Options = None,
    **kwargs: Any,
) -> Trainer:
    """A ``lightning.Trainer`` whose ``fit`` starts the run in ``run_dir``, or goes on with it exactly.

    Args:
        run_dir: The run folder.
        checkpoint: Arguments of :class:`~litrig.callbacks.Checkpointing`, such as ``{"every_n_steps": 100}``.
        hub: Arguments of :class:`~litrig.callbacks.HubSync`, which is on when there is a repo_id or HF_REPO_ID.
        wandb: Arguments of :class:`~litrig.callbacks.WandbRun`, which is on when there is a project.
        heartbeat: Arguments of :class:`~litrig.callbacks.Heartbeat`.
        ema: Arguments of :class:`~litrig.callbacks.EMA`, which is on when there is a decay.
        early_stopping: Arguments of :class:`~litrig.callbacks.EarlyStop`, which is on when there is a patience.
        allow_changes: Go on with other optimizer settings, or another division of the same global batch.
        init_from: A run, checkpoint, export or GPT-2 whose weights a new run starts from.
        ckpt_path: Go back to this checkpoint instead of going on from the last.
        config: What to record as config.yaml; by default the module's and the DataModule's hyperparameters.
        **kwargs: Arguments of ``lightning.Trainer``. A whole ``val_check_interval`` counts optimizer steps.
    """
    run = RunFolder(run_dir)
    require(not run.root.is_file(), f"--run_dir {run} is a file. Give a folder.")
    for name in ("val_check_interval", "accumulate_grad_batches", "limit_train_batches", "max_steps", "max_epochs"):
        require(kwargs.get(name) != 0, f"--trainer.{name} must not be 0.")
    require((kwargs.get("accumulate_grad_batches") or 1) > 0, "--trainer.accumulate_grad_batches must be above 0.")
    if kwargs.get("fast_dev_run"):
        return plain_trainer(**kwargs)  # a trial must leave nothing that a real run would resume from

    saver = Checkpointing(run_dir, allow_changes=allow_changes, start_from=ckpt_path, **(checkpoint or {}))
    repo_id = (hub or {}).get("repo_id")
    sync = HubSync(run_dir, **(hub or {})) if (os.environ.get(REPO_VARIABLE) if repo_id is None else repo_id) else None
    lock = RunLock(run)
    # The order matters. The folder is locked, then pulled, then checked, and only then written to. A save comes
    # before the user's hooks for the next batch, which a resume will run.
    rig: list[Callback | None] = [
        *(lock, Signals(), RunLog(run), StepValidation(), sync, saver, Reseed()),
        InitFrom(init_from) if init_from else None,
        EMA(**ema) if ema and ema.get("decay") is not None else None,
        EarlyStop(**early_stopping) if early_stopping and early_stopping.get("patience") is not None else None,
        *(RunConfig(run, dict(config or {})), Telemetry(run_dir), Heartbeat(run_dir, **(heartbeat or {}))),
        WandbRun(run_dir, config=config, **wandb) if wandb and wandb.get("project") else None,
    ]
    kwargs["callbacks"] = [*filter(None, rig), *_as_list(kwargs.get("callbacks")), RunUnlock(lock)]
    if kwargs.get("logger") in (None, True):
        kwargs["logger"] = TensorBoardLogger(run.root, name="tensorboard", version="", default_hp_metric=False)
    _fill(kwargs, default_root_dir=run.root, log_every_n_steps=10)
    made = plain_trainer(**kwargs)

    if made.world_size > 1:
        tie_ranks_together(made)
        if stop.command_started:
            stop.listen()
        if made.world_size > 2 and made.is_global_zero and not isinstance(made.strategy, SteadyDDP):
            warn(
                f"With {type(made.strategy).__name__} a resumed run may round differently from an unbroken one. "
                'For exact resume use strategy="ddp".'
            )
    made.ckpt_path = saver.resume_path() or (sync.resume_path() if sync else None)
    return made


def plain_trainer(**kwargs: Any) -> Trainer:
    """A Trainer with litrig's defaults for precision, strategy and progress, that writes no files of its own."""
    callbacks, plugins = _as_list(kwargs.get("callbacks")), _as_list(kwargs.get("plugins"))
    if kwargs.get("enable_progress_bar") is not False and not _has(callbacks, ProgressBar):
        callbacks.append(Progress())
    strategy = kwargs.get("strategy") or "auto"
    kwargs |= _from_torchrun(kwargs)
    if isinstance(strategy, str) and not _has(plugins, CheckpointIO):
        plugins.append(AtomicCheckpointIO())
    if not _has(plugins, Precision):
        _fill(kwargs, precision=best_precision(kwargs.get("accelerator", "auto")))
    _fill(kwargs, logger=False, enable_model_summary=False, enable_checkpointing=_has(callbacks, Checkpoint))
    kwargs.update(callbacks=callbacks, plugins=plugins)
    try:
        if strategy == "auto" and _picks_plain_ddp(kwargs):
            strategy = "ddp"
        return Trainer(**{**kwargs, "strategy": SteadyDDP() if strategy in _PLAIN_DDP else strategy})
    except ValueError as error:
        raise UserError(f"The Trainer refuses its options: {error}") from error


def _from_torchrun(kwargs: Mapping[str, Any]) -> dict[str, int]:
    """On a CPU "auto" is one device, and each of torchrun's processes would start a run of its own."""
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    if not (here and TorchElasticEnvironment.detect()) or kwargs.get("devices", "auto") != "auto":
        return {}
    return {"devices": here, "num_nodes": int(os.environ["WORLD_SIZE"]) // here}


def _picks_plain_ddp(kwargs: Mapping[str, Any]) -> bool:
    """Ask Lightning what "auto" would mean here."""
    hardware = {name: kwargs[name] for name in ("accelerator", "devices", "num_nodes") if name in kwargs}
    devices = hardware.get("devices", "auto")
    is_one = devices in (1, "1") or (devices == "auto" and torch.cuda.device_count() <= 1)
    if is_one and hardware.get("num_nodes", 1) == 1:
        return False
    strategy = Trainer(**hardware, logger=False, enable_checkpointing=False).strategy
    return isinstance(strategy, DDPStrategy) and not strategy.launcher.is_interactive_compatible  # type: ignore[union-attr]


def best_precision(accelerator: object) -> str:
    """bf16 where the GPU has it, fp16 with a scaler on older GPUs, and fp32 on a CPU or Apple's MPS."""
    if accelerator not in ("auto", "gpu", "cuda") or not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _has(items: list[Any], kind: type) -> bool:
    return any(isinstance(item, kind) for item in items)


def _fill(kwargs: dict[str, Any], **defaults: Any) -> None:
    # LightningCLI passes None for whatever was not given.
    kwargs.update({name: value for name, value in defaults.items() if kwargs.get(name) is None})
