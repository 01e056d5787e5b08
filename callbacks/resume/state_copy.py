"""Copies a checkpoint into main memory, so that training can go on while it is written."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...core.run.checkpoint import Checkpoint


class StateCopier:
    """Keeps its buffers from one save to the next: the first touch of new memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    @property
    def held_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def release(self) -> None:
        self._buffers = []

    def copy(self, checkpoint: Checkpoint) -> Checkpoint:
        """The result is valid until the next call. Tensors that share memory, as tied weights do, still share it."""
        spare: dict[int, list[Tensor]] = {}
        for buffer in self._buffers:
            spare.setdefault(buffer.nbytes, []).append(buffer)
        copies: dict[tuple[torch.device, int], Tensor] = {}
        memo: dict[int, Any] = {}
        for tensor in _tensors(checkpoint):
            if _is_plain(tensor):
                if (key := _storage_key(tensor)) not in copies:
                    source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                    fitting = spare.get(source.nbytes)
                    copies[key] = (fitting.pop() if fitting else torch.empty_like(source, device="cpu")).copy_(source)
                place = tensor.storage_offset(), tensor.shape, tensor.stride()
                memo[id(tensor)] = torch.empty(0, dtype=tensor.dtype).set_(copies[key].untyped_storage(), *place)
            elif not tensor.is_leaf:
                memo[id(tensor)] = tensor.detach().clone()
        self._buffers = list(copies.values())
        return copy.deepcopy(checkpoint, memo)


def size_in_bytes(checkpoint: Checkpoint) -> int:
    plain = filter(_is_plain, _tensors(checkpoint))
    return sum({_storage_key(tensor): tensor.untyped_storage().nbytes() for tensor in plain}.values())


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _is_plain(tensor: Tensor) -> bool:
    """Returns whether a tensor is no more than a view of its bytes."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not is_special
    return is_dense and tensor.numel() > 0 and not tensor.requires_grad and not vars(tensor)


def _storage_key(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()
