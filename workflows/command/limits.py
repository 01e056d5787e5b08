"""Refuses numbers that cannot work, before they end in a traceback or in the kernel's killing the process."""

import contextlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from jsonargparse import Namespace
from lightning import LightningModule
from lightning.pytorch.accelerators import CUDAAccelerator

from ...core.errors import UserError, require
from ...core.run.checkpoint import class_path, is_our_model
from ...core.run.config import flattened

_MAX_COUNT = 2**53
# The product of two such sizes still fits the 64 bits in which torch counts a tensor's bytes.
_MAX_SIZE = 2**28
_MAX_PROCESSES = 1024
_MAX_DEPTH = 2048

#: The smallest and the largest value of the options whose own class does not check them.
_RANGES = {
    "seed_everything": (0, 2**32 - 1),
    "trainer.num_nodes": (1, 2**16),
    "trainer.max_steps": (-1, _MAX_COUNT),
    "trainer.max_epochs": (-1, _MAX_COUNT),
    "trainer.check_val_every_n_epoch": (1, _MAX_COUNT),
    "trainer.num_sanity_val_steps": (-1, _MAX_COUNT),
    "trainer.log_every_n_steps": (0, _MAX_COUNT),
    "trainer.accumulate_grad_batches": (1, _MAX_SIZE),
    "trainer.min_steps": (-1, _MAX_COUNT),
    "trainer.min_epochs": (-1, _MAX_COUNT),
    "heartbeat.every_seconds": (0, 86_400),
}
#: These hold only for litrig's own models and DataModules. Any other size of theirs is at most _MAX_SIZE.
_OWN_MAXIMA = {
    "data.num_workers": _MAX_PROCESSES,
    **dict.fromkeys(("model.layers", "model.cycles", "model.latent_steps", "model.supervision_steps"), _MAX_DEPTH),
    **dict.fromkeys(("model.ngram_order", "model.recent_tokens"), _MAX_DEPTH),
}
#: The beginnings of the names of counts, for which a huge number only means "all" or "never".
_COUNTS = ("model.warmup_steps", "model.schedule_steps", "data.fit_val_", "data.tokens_per_step", "data.mix_shards")
_MAY_BE_INFINITE = ("model.grad_clip", "model.max_move")
_DATES = ("data.start", "data.end", "data.val_start", "data.test_start")

#: A process holds at least this much once it has imported torch.
_PROCESS_BYTES = 200e6
#: No single GPU has this much.
_MAX_GPU_BYTES = 1e12
#: A weight, its gradient, and at least half as much for the optimizer.
_TRAINING_COPIES = 2.5
#: A block keeps at least this many vectors of the model's width for the backward pass, for each token.
_VECTORS_IN_A_BLOCK = 8
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_ranges(options: Namespace) -> None:
    """Refuses a number that is outside its option's range."""
    values = dict(flattened(options.as_dict()))
    for name, value in values.items():
        low, high = _range_of(name, values)
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, int | float) and not isinstance(number, bool) and high is not None:
                require(low is None or number >= low, f"--{name} must be at least {low}, not {number}.")
                require(number <= high, f"--{name} must be at most {high:,.0f}, not {number}.")
    _check_devices(options.trainer)


def _range_of(name: str, values: Mapping[str, object]) -> tuple[float | None, float | None]:
    """Returns the bounds that are checked here. None leaves one to the option's class."""
    if name in _RANGES:
        return _RANGES[name]
    section, _, argument = name.partition(".")
    if "." in argument or name in _DATES:
        return None, None
    if section == "trainer":
        return (None, None) if argument in ("devices", "gradient_clip_val") else (0, _MAX_COUNT)
    is_own_class = str(values.get(f"{section}.class_path")).startswith("litrig.")
    if not is_own_class or name in _MAY_BE_INFINITE:
        return None, None
    if isinstance(values[name], float):
        return None, _MAX_COUNT if section == "model" else None
    return None, _MAX_COUNT if name.startswith(_COUNTS) else _OWN_MAXIMA.get(name, _MAX_SIZE)


def _check_devices(trainer: Namespace) -> None:
    try:
        devices = int(trainer.devices)
    except (TypeError, ValueError):
        return  # auto, or a list, which Lightning checks
    if not _is_on_cpu(trainer):
        require(devices > 0 or devices == -1, f"--trainer.devices must be above 0, or -1 for all, not {devices}.")
        return
    require(devices > 0, f"--trainer.devices must be above 0 on a CPU, not {devices}.")
    _require_room(
        devices * _PROCESS_BYTES, host_memory(), f"--trainer.devices {devices} means as many processes", "Give fewer."
    )


def _is_on_cpu(trainer: Namespace) -> bool:
    if trainer.accelerator == "auto":
        return not (CUDAAccelerator.is_available() or torch.backends.mps.is_available())
    return trainer.accelerator == "cpu"


def host_memory() -> float:
    """Returns the bytes that this process could have at most: the machine's or its container's, with swap."""
    limits = [psutil.virtual_memory().total]
    for name in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # "max" stands for no limit
            limits.append(int(Path(name).read_text()))
    return min(limits) + psutil.swap_memory().total


def check_model_size(options: Namespace) -> None:
    """Refuses one of litrig's models if even a low estimate of its training's memory is more than there is."""
    model_class = pkgutil.resolve_name(options.model.class_path)
    arguments = options.model.get("init_args", Namespace()).as_dict()
    # Making someone else's module twice may have effects, and a pretrained one reads its weights.
    if not is_our_model(class_path(model_class)) or arguments.get("pretrained"):
        return
    weights, size = _count_weights(model_class, arguments)
    # For a GPU too, the model is first made on the CPU.
    copies = _TRAINING_COPIES if _is_on_cpu(options.trainer) else 1
    advice = "Lower --model.width, --model.layers, the length of a sample or its other sizes."
    _require_room(size * copies, host_memory(), f"This model has {weights:,} weights", advice)


def check_batch_size(model: LightningModule, data: Mapping[str, Any], trainer: Namespace) -> None:
    """Refuses a training batch whose activations cannot fit. ``data`` has the DataModule's hyperparameters."""
    if not is_our_model(class_path(type(model))) or not isinstance(data.get("batch_size"), int):
        return
    settings = model.hparams
    tokens = data["batch_size"] * (data.get("context") or data.get("lookback") or 1)
    vectors = settings.get("layers") or 1
    if not settings.get("activation_checkpointing"):
        vectors *= _VECTORS_IN_A_BLOCK
    is_on_cpu = _is_on_cpu(trainer)
    bytes_a_number = 4 if is_on_cpu and trainer.precision in (None, 32, "32", "32-true") else 2
    _require_room(
        tokens * vectors * (settings.get("width") or 1) * bytes_a_number,
        host_memory() if is_on_cpu else _MAX_GPU_BYTES,
        f"--data.batch_size {data['batch_size']} is too large for this model",
        "Lower it, and raise --trainer.accumulate_grad_batches to keep the size of a step.",
    )


def _count_weights(model_class: type[LightningModule], arguments: dict[str, Any]) -> tuple[int, int]:
    """Returns the number of the model's weights, and their bytes with the buffers', without allocating any."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        model = model_class(**arguments)
    tensors = [*model.parameters(), *model.buffers()]
    return sum(weight.numel() for weight in model.parameters()), sum(tensor.nbytes for tensor in tensors)


def _require_room(needed: float, available: float, cause: str, advice: str) -> None:
    if needed > available:
        room = "no GPU has that" if available == _MAX_GPU_BYTES else f"this machine has {available / 1e9:,.0f} GB"
        raise UserError(f"{cause}: that needs at least {needed / 1e9:,.0f} GB of memory, and {room}. {advice}")
