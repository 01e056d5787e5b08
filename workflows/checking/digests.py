"""Reduces what decides a training step to short texts that can be compared between processes."""

import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor

from ...callbacks import EMA
from ...callbacks.state.project import foreign_callbacks, is_foreign
from ...callbacks.state.survey import survey
from ...callbacks.state.values import fingerprint
from ...core import lightning_internals as internals
from ...core.parallel.shards import own_part

Digests = dict[str, str]
_DEEPEST = 8
_ABSENT = object()


def digest(value: Any, depth: int = 0) -> str:
    """Returns a number as it is, and a checksum of all of anything else. A checksum starts with #."""
    if value is None or isinstance(value, bool | int | float):
        return repr(value)
    if isinstance(value, Tensor):
        return _tensor_digest(value)
    if isinstance(value, np.ndarray | np.generic):
        return digest(value.tolist(), depth) if value.dtype == object else _checksum(value.tobytes())
    if isinstance(value, str | bytes):
        return _checksum(value if isinstance(value, bytes) else value.encode(errors="replace"))
    if depth < _DEEPEST and (parts := _parts(value)):
        return digest(repr([(name, digest(part, depth + 1)) for name, part in parts]))
    return type(value).__name__


def _checksum(content: Any) -> str:
    return f"#{zlib.crc32(content):08x}"


def _tensor_digest(tensor: Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "not made yet"
    tensor = tensor.detach()
    if tensor.is_nested:
        return digest(tensor.unbind())
    tensor = own_part(tensor)
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.numel() <= 1:
        return repr(tensor.item()) if tensor.numel() else "empty"
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).flatten()
    return _checksum(flat.view(torch.uint8).numpy().data)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(str(name), part) for name, part in value.items()]
    if isinstance(value, list | tuple):
        return [(str(number), part) for number, part in enumerate(value)]
    return list(getattr(value, "__dict__", {}).items())


def of_batch(batch: Any) -> Digests:
    return {f"batch[{name}]": digest(part) for name, part in _parts(batch)} or {"batch": digest(batch)}


def of_loss(outputs: Any) -> Digests:
    return {"loss": digest(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)}


def of_random_state(trainer: Trainer) -> Digests:
    states = {"torch": torch.get_rng_state(), "NumPy": np.random.get_state(), "random": repr(random.getstate())}
    if trainer.strategy.root_device.type == "cuda":
        states["CUDA"] = torch.cuda.get_rng_state(trainer.strategy.root_device)
    return {name: digest(state) for name, state in states.items()}


def _groups(trainer: Trainer) -> Iterator[tuple[str, torch.optim.Optimizer, dict[str, Any]]]:
    for number, optimizer in enumerate(trainer.optimizers):
        for group_number, group in enumerate(optimizer.param_groups):
            yield f"optimizer {number} group {group_number}", optimizer, group


def of_learning_rates(trainer: Trainer) -> Digests:
    return {name: repr(float(group["lr"])) for name, _, group in _groups(trainer) if group.get("lr") is not None}


def of_optimizers(trainer: Trainer) -> Digests:
    names = {id(weight): name for name, weight in trainer.lightning_module.named_parameters()}
    found = {}
    for group_name, optimizer, group in _groups(trainer):
        for setting in ("momentum", "betas", "weight_decay"):
            found[f"{setting} of {group_name}"] = digest(group.get(setting))
        for number, weight in enumerate(group["params"]):
            for name, value in optimizer.state.get(weight, {}).items():
                found[f"{name} of {names.get(id(weight), number)} in {group_name}"] = digest(value)
    return found


def _saved_tensors(trainer: Trainer) -> dict[str, Tensor]:
    """Is the state dict without its hooks, which for a sharded model would gather all ranks' weights."""
    module = trainer.lightning_module
    tensors: dict[str, Tensor] = dict(module.named_parameters())
    for prefix, layer in module.named_modules():
        for name, buffer in layer.named_buffers(recurse=False):
            if name not in layer._non_persistent_buffers_set:
                tensors[f"{prefix}.{name}".lstrip(".")] = buffer
    return tensors


def of_weights(trainer: Trainer) -> Digests:
    return {name: digest(tensor) for name, tensor in _saved_tensors(trainer).items()}


def of_averaged_weights(trainer: Trainer) -> Digests:
    ema = internals.find_callback(trainer, EMA)
    return {f"the average of {name}": digest(tensor) for name, tensor in ema.average.items()} if ema else {}


def _users_objects(trainer: Trainer) -> dict[str, object]:
    roots: dict[str, object] = {"module": trainer.lightning_module}
    if is_foreign(datamodule := internals.datamodule_of(trainer)):
        roots["datamodule"] = datamodule
    for callback in foreign_callbacks(trainer):
        if not internals.is_lightnings(type(callback)):
            name = type(callback).__name__
            while name in roots:
                name += "'"
            roots[name] = callback
    return roots


def closed_objects(trainer: Trainer) -> dict[str, str]:
    """Returns the class of each iterator and library object in the user's objects, by path."""
    found = survey(_users_objects(trainer))
    opened = {attribute.owner_path for attribute in (found.values | found.objects).values()}

    def may_have_state(value: object) -> bool:
        package = type(value).__module__.partition(".")[0]
        is_known = package in ("builtins", "torch", "litrig") or internals.is_lightnings(type(value))
        return isinstance(value, Iterator) or not (is_known or callable(value))

    return {
        path: type(attribute.value).__name__
        for path, attribute in found.objects.items()
        if attribute.owner_path and path not in opened and may_have_state(attribute.value)
    }


def of_attributes(trainer: Trainer) -> Digests:
    """Covers the module, the DataModule and the user's callbacks, with layers' modes and ``requires_grad``."""
    weights = {id(tensor) for tensor in _saved_tensors(trainer).values()}
    found = {"trainer.accumulate_grad_batches": repr(trainer.accumulate_grad_batches)}
    for path, attribute in survey(_users_objects(trainer), weights).values.items():
        value = attribute.value
        # The sanity check, which a resume skips, may have set an attribute to its class's default.
        is_default = getattr(type(attribute.owner), str(attribute.name), _ABSENT) is value
        if id(value) not in weights and not is_default:
            is_number = (
                value is None or isinstance(value, int | float) or (isinstance(value, Tensor) and not value.ndim)
            )
            # A fingerprint reads only a sample of something as large as a dataset.
            found[path] = digest(value if is_number else repr(fingerprint(value)))
    return found


def of_metrics(trainer: Trainer) -> Digests:
    return {name: digest(value) for name, value in internals.latest_metrics(trainer).items()}
