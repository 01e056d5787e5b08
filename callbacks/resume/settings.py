"""What must stay the same for a run to go on, and what to say when it has not."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from lightning import LightningModule, Trainer

from ...core.errors import UserError, require
from ...core.run.checkpoint import own_settings
from ...core.run.reading import load_safely
from ...core.secrets import without_secrets
from ...core.steps import run_seed
from ..ema import EMA

Settings = dict[str, Any]
Differences = dict[str, list[Any]]

_TUNABLE = (
    *("batch.micro", "batch.accumulation", "batch.ranks", "data.probed_samples"),
    *("trainer.gradient_clip_val", "optimizer.group", "ema"),
)
_GLOBAL_BATCH = (
    " batch.global is --data.batch_size x --trainer.accumulate_grad_batches x ranks: with that product kept, "
    "--allow_changes admits other factors."
)


def _plain(value: Any) -> Any:
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if isinstance(value, torch.Tensor) else type(value).__name__


def model_settings(trainer: Trainer, module: LightningModule) -> Settings:
    free = getattr(module, "free_settings", ())
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    hyperparameters = without_secrets(_plain(own_settings(module.hparams)))
    return {
        "model": type(module).__name__,
        **{f"model.{name}": value for name, value in hyperparameters.items() if name not in free},
        "seed_everything": run_seed(),
        "batch.accumulation": trainer.accumulate_grad_batches,
        "batch.ranks": trainer.world_size,
        "trainer.gradient_clip_val": trainer.gradient_clip_val,
        "trainer.limit_train_batches": trainer.limit_train_batches,
        "ema": next(([c.decay, c.warmup] for c in callbacks if isinstance(c, EMA) and c.decay), None),
    }


def loader_settings(trainer: Trainer, loader: Any) -> Settings:
    if hasattr(loader, "resume_settings"):
        return loader.resume_settings()
    size = getattr(loader, "batch_size", None)
    return {"batch.global": size * trainer.accumulate_grad_batches * trainer.world_size} if size else {}


def optimizer_settings(trainer: Trainer, module: LightningModule) -> Settings:
    """Of optimizers and schedulers as they were just built, before any state is restored."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    settings: Settings = {"optimizer": [type(part).__name__ for part in (*trainer.optimizers, *schedulers)]}
    if not hasattr(module, "tunable_settings"):  # litrig's modules have all this among their hyperparameters
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        for number, group in enumerate(groups):
            values = {name: _plain(value) for name, value in _group_settings(group).items()}
            values["lr"] = values.pop("initial_lr", values.get("lr"))
            settings |= {f"optimizer.group{number}.{name}": value for name, value in values.items()}
    return settings


def _group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names", "fused", "foreach")}


def apply_optimizer_settings(trainer: Trainer, checkpoint: dict[str, Any], changed: bool) -> None:
    """Put the settings of the optimizers just built into a checkpoint, whose own would otherwise replace them."""
    for optimizer, saved in zip(trainer.optimizers, checkpoint["optimizer_states"], strict=True):
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            # Whether a step can be fused depends on this machine, not on the one that saved.
            saved_group.update({name: group[name] for name in ("fused", "foreach") if name in group})
            if changed:
                settings = _group_settings(group)
                if saved_group.get("initial_lr"):
                    settings["lr"] = saved_group["lr"] * group["initial_lr"] / saved_group["initial_lr"]
                saved_group.update(settings)
    for config, saved in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
        if changed and "base_lrs" in saved:
            saved["base_lrs"] = config.scheduler.base_lrs


def environment(trainer: Trainer, module: LightningModule) -> Settings:
    """What may change, at the price of other rounding."""
    device = trainer.strategy.root_device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "precision": str(trainer.precision),
        "torch": str(torch.__version__),
        "lightning": lightning.__version__,
        **{name: _plain(module.hparams[name]) for name in ("compile", "tf32") if name in module.hparams},
    }


def differences(saved: Settings, now: Settings) -> Differences:
    return {name: [saved[name], value] for name, value in now.items() if name in saved and saved[name] != value}


def listed(changes: Differences) -> str:
    return "".join(f"\n  {name}: {old} -> {new}" for name, (old, new) in changes.items())


def check_changes(changes: Differences, module: LightningModule, allow_changes: bool, run: object) -> None:
    """Refuse differences that make another run, and any difference that the user has not allowed."""
    declared = getattr(module, "tunable_settings", None)

    def tunable(name: str) -> bool:
        if name.startswith("model."):
            return declared is None or name.removeprefix("model.") in declared
        return name.startswith(_TUNABLE)

    if "model" in changes:
        old, new = changes["model"]
        raise UserError(f"The run in {run} is of a {old}, and this command trains a {new}. Give another --run_dir.")
    fixed = [name for name in changes if not tunable(name)]
    opening = f"This command differs from the one that began the run in {run}:{listed(changes)}\n"
    require(
        not fixed,
        f"{opening}A run cannot go on with another {' or '.join(fixed[:3])}, even with --allow_changes. Undo the "
        f"change to resume, or give a new --run_dir, with --init_from {run} to start from this run's weights."
        + (_GLOBAL_BATCH if fixed == ["batch.global"] else ""),
    )
    require(
        allow_changes or not changes,
        f"{opening}Undo the change to resume exactly, add --allow_changes to go on with the new settings, "
        "or give a new --run_dir.",
    )


def check_shapes(saved: Mapping[str, Any], module: LightningModule, source: object, hint: str = "") -> None:
    """Name the weights that do not fit, where load_state_dict would end in a traceback."""
    if not module.strict_loading or type(module).configure_model is not LightningModule.configure_model:
        return

    def shapes(state: Mapping[str, Any]) -> Settings:
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        return {name: "lazy" if torch.nn.parameter.is_lazy(t) else tuple(t.shape) for name, t in tensors.items()}

    theirs, ours = shapes(saved), shapes(module.state_dict())
    misfits = [
        (name, [theirs.get(name, "absent"), ours.get(name, "absent")])
        for name in theirs | ours
        if ours.get(name) not in (theirs.get(name), "lazy")
    ]
    more = f"\n  and {len(misfits) - 5} more" if len(misfits) > 5 else ""
    require(
        not misfits,
        f"The weights in {source} do not fit this model (saved -> needed):{listed(dict(misfits[:5]))}{more}\n"
        f"Give the model the settings that those weights were trained with.{hint}",
    )


def check_reloadable(owner: Any) -> None:
    """Refuse, before the first step, hyperparameters that would save and then fail to load."""
    for name, value in getattr(owner, "hparams", {}).items():
        buffer = io.BytesIO()
        try:
            torch.save(value, buffer)
            load_safely(io.BytesIO(buffer.getvalue()))
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise UserError(
                f"The hyperparameter {name} of {type(owner).__name__} is a {type(value).__name__}, which a checkpoint "
                f"cannot reload without running code. Pass plain values, or save_hyperparameters(ignore=[{name!r}])."
            ) from error
