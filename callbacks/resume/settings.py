"""What must stay the same for a run to be resumed, and what to say when it has not."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader, IterableDataset, Subset

from ...core import lightning_internals as internals
from ...core.errors import UserError, require
from ...core.files import digest
from ...core.parallel.shards import class_before_sharding
from ...core.protocols import HasFreeSettings, HasTunableSettings, ResumesItself
from ...core.run.checkpoint import Checkpoint, default_settings, own_settings
from ...core.run.plain import to_plain
from ...core.secrets import HIDDEN, without_secrets
from ...core.steps import run_seed
from ..ema import EMA
from ..sharding.strategy import is_sharding

#: Values by the names that messages show, such as model.lr.
Settings = dict[str, Any]
#: The saved and the present value of each setting that differs.
Differences = dict[str, list[Any]]

#: The beginnings of the names that allow_changes admits, besides a model's own.
_TUNABLE = (
    *("batch.micro", "batch.accumulation", "batch.ranks", "batch.sharded", "data.probed_samples"),
    *("trainer.gradient_clip_val", "optimizer.group", "ema"),
)
_GLOBAL_BATCH = (
    " batch.global is --data.batch_size x --trainer.accumulate_grad_batches x ranks: with that product kept, "
    "--allow_changes admits other factors."
)
#: A path, or a name with a date or a time in it, which many scripts make anew at each start.
_MADE_AT_START = re.compile(r"[/\\]|\d{4}\D?\d\d\D?\d\d|\d\d[-:_]\d\d[-:_]\d\d")


def _comparable(value: Any) -> Any:
    """Returns a value as numbers, text, lists and dicts. Of other objects, paths among them, only the class counts."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return _comparable(value.tolist())
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, Mapping) and not type(value).__module__.startswith("omegaconf."):
        return {str(key): _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    plain = to_plain(value)[0]
    has_no_values = isinstance(value, PurePath | set | frozenset) or plain == {} or plain is value
    return type(value).__name__ if has_no_values else _comparable(plain)


def model_settings(trainer: Trainer) -> Settings:
    module = trainer.lightning_module
    free = module.free_settings if isinstance(module, HasFreeSettings) else ()
    hyperparameters = without_secrets(_comparable(own_settings(module.hparams)))
    ema = internals.find_callback(trainer, EMA)
    return {
        "model": class_before_sharding(module).__name__,
        **{f"model.{name}": value for name, value in hyperparameters.items() if name not in free},
        "seed_everything": run_seed(),
        "batch.accumulation": trainer.accumulate_grad_batches,
        "batch.ranks": trainer.world_size,
        "batch.sharded": is_sharding(trainer),
        "trainer.gradient_clip_val": trainer.gradient_clip_val,
        "trainer.limit_train_batches": trainer.limit_train_batches,
        "ema": [ema.decay, ema.warmup] if ema and ema.decay else None,
    }


def loader_settings(trainer: Trainer, loaders: Sequence[Any]) -> Settings:
    """The settings of each loader after the first have its number after their names."""
    return {
        name + (f".{number}" if number else ""): without_secrets(value)
        for number, loader in enumerate(loaders)
        for name, value in _of_one_loader(trainer, loader).items()
    }


def _of_one_loader(trainer: Trainer, loader: Any) -> Settings:
    if isinstance(loader, ResumesItself):
        return loader.resume_settings()
    if not isinstance(loader, DataLoader):
        return {}
    # No sample is read: in this process, and before the workers start, that could open files which they would share.
    found: Settings = {}
    if loader.batch_size:
        found["batch.global"] = loader.batch_size * trainer.accumulate_grad_batches * trainer.world_size
    dataset: Any = loader.dataset
    if not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__"):
        found["data.samples"] = len(dataset)
    if isinstance(dataset, Subset):
        found["data.subset"] = digest(np.asarray(dataset.indices, dtype=np.int64).tobytes())
    if isinstance(fingerprint := getattr(dataset, "fingerprint", None), str):
        found["data.fingerprint"] = fingerprint
    return found


def optimizer_settings(trainer: Trainer) -> Settings:
    """Returns those of the optimizers and schedulers as they were just built, before any state is restored."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    parts = [*trainer.optimizers, *schedulers]
    found: Settings = {"optimizer": [getattr(part, "recorded_name", type(part).__name__) for part in parts]}
    # litrig's modules have the rest among their hyperparameters, and a finder has changed it by now.
    if isinstance(trainer.lightning_module, HasTunableSettings) or internals.finders_of(trainer):
        return found
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    for number, group in enumerate(groups):
        values = {name: _comparable(value) for name, value in _group_settings(group).items()}
        values["lr"] = values.pop("initial_lr", values.get("lr"))
        found |= {f"optimizer.group{number}.{name}": value for name, value in values.items()}
    return found


def _group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names", "fused", "foreach")}


def apply_optimizer_settings(trainer: Trainer, checkpoint: Checkpoint, is_retuned: bool) -> None:
    """Puts the settings of the optimizers just built into a checkpoint, whose own would otherwise replace them."""
    for optimizer, saved in zip(trainer.optimizers, checkpoint["optimizer_states"], strict=False):
        for group, saved_group in zip(optimizer.param_groups, saved.get("param_groups", []), strict=False):
            # Whether a step can be fused depends on this machine, not on the one that saved.
            saved_group.update({name: group[name] for name in ("fused", "foreach") if name in group})
            if is_retuned:
                new = _group_settings(group)
                if saved_group.get("initial_lr") and "initial_lr" in group:
                    new["lr"] = saved_group["lr"] * group["initial_lr"] / saved_group["initial_lr"]
                saved_group.update(new)
    for config, saved in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
        if is_retuned and "base_lrs" in saved:
            saved["base_lrs"] = config.scheduler.base_lrs


def differences(saved: Settings, now: Settings, module: LightningModule | None = None) -> Differences:
    """Compares the settings that both have. Of litrig's own, one that was not saved had its default."""
    # An earlier release hid fewer credentials.
    saved = {name: without_secrets(value) for name, value in saved.items()}
    if "seed_everything" in saved:
        defaults = {f"model.{name}": value for name, value in default_settings(type(module)).items()}
        saved = {"ema": None, "batch.sharded": False, **defaults, **saved}
    return {name: [saved[name], value] for name, value in now.items() if name in saved and _differ(saved[name], value)}


def _differ(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return any(_differ(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return any(map(_differ, old, new))
    if isinstance(old, str) and isinstance(new, str) and old == HIDDEN:
        return False
    return old != new and (old == old or new == new)  # two NaNs are the same setting


def without_run_names(found: Differences) -> Differences:
    """Leaves out a user's hyperparameters that differ only in paths and timestamps."""

    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: masked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(masked, value))
        return "" if isinstance(value, str) and _MADE_AT_START.search(value) else value

    return {name: pair for name, pair in found.items() if not name.startswith("model.") or _differ(*masked(pair))}


def listed(changes: Differences) -> str:
    return "".join(f"\n  {name}: {old} -> {new}" for name, (old, new) in changes.items())


def check_changes(changes: Differences, module: LightningModule, allow_changes: bool, run: object) -> None:
    """Refuses differences that make another run, and any difference that the user has not allowed."""

    def is_tunable(name: str) -> bool:
        if name.startswith("model.") and isinstance(module, HasTunableSettings):
            return name.removeprefix("model.") in module.tunable_settings
        return name.startswith(("model.", *_TUNABLE))

    if "model" in changes:
        old, new = changes["model"]
        raise UserError(f"The run in {run} is of a {old}, and this command trains a {new}. Give another --run_dir.")
    fixed = [name for name in changes if not is_tunable(name)]
    opening = f"This command differs from the one that began the run in {run}:{listed(changes)}\n"
    hint = _GLOBAL_BATCH if fixed == ["batch.global"] else ""
    if "data.subset" in fixed:
        hint = " A random split is the same on each start only with a seed: call seed_everything before it."
    require(
        not fixed,
        f"{opening}A run cannot go on with another {' or '.join(fixed[:3])}, even with --allow_changes. Undo the "
        f"change to resume, or give a new --run_dir, with --init_from {run} to start from this run's weights.{hint}",
    )
    require(
        allow_changes or not changes,
        f"{opening}Undo the change to resume exactly, add --allow_changes to go on with the new settings, "
        "or give a new --run_dir.",
    )


def check_shapes(saved: Mapping[str, Any], module: LightningModule, source: object, hint: str = "") -> None:
    """Names the weights that do not fit, where load_state_dict would end in a traceback."""
    if not module.strict_loading:
        return

    def shapes(state: Mapping[str, Any]) -> Settings:
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        return {name: "lazy" if torch.nn.parameter.is_lazy(t) else tuple(t.shape) for name, t in tensors.items()}

    theirs = shapes(saved)
    ours = shapes(module.state_dict())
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


def builds_layers_late(module: LightningModule) -> bool:
    """Returns whether the module may have more layers after its ``setup`` or ``configure_model`` than before."""
    hooks = (type(module).setup, type(module).configure_model)
    return any(not hook.__module__.startswith(("litrig.", *internals.PACKAGES)) for hook in hooks)
