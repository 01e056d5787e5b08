"""Signs of values that are too large to copy. A sign changes when its value does, and never waits for the device."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .values import CONTAINERS, SCALARS, fingerprint, is_ordinary_tensor

Sign = list[Any]
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: Smaller weights are joined before they are summed, since a call for each would cost more than the copy.
_LARGEST_JOINED_BYTES = 1 << 18
_LONGEST_READ = 100_000
_DEEPEST = 6


def is_same(first: Sign, second: Sign) -> bool:
    return len(first) == len(second) and all(a is b or bool(a == b) for a, b in zip(first, second, strict=True))


def version_of(tensor: Tensor) -> int | None:
    """Counts the changes in place, but for those made through ``.data`` or in inference mode."""
    return None if tensor.is_inference() else tensor._version


def sign_of(value: Any) -> Sign:
    return list(_parts(value, 0))


def sampled_sign_of(value: Any) -> Sign:
    """Is for datasets, which may be larger than memory."""
    return [version_of(value) if isinstance(value, Tensor) else None, fingerprint(value)]


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if type(value) in SCALARS:
        yield value
    elif is_ordinary_tensor(value):
        yield from (version_of(value), _sum_of_bits(value))
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.dtype.kind in "biufc":
        yield zlib.crc32(np.ascontiguousarray(value).data)
    elif isinstance(value, CONTAINERS) and len(value) <= _LONGEST_READ and depth < _DEEPEST:
        for item in value.items() if isinstance(value, dict) else value:
            yield from _parts(item, depth + 1)
    else:
        yield fingerprint(value)


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Sums whole numbers, which unlike a norm shows a change in the last bit."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    per_word = max(1, 4 // tensor.itemsize)
    has_whole_words = tensor.is_contiguous() and not (tensor.numel() % per_word or tensor.storage_offset() % per_word)
    is_packed = per_word > 1 and has_whole_words and tensor.numel() > 0
    bits = tensor.view(-1).view(torch.int32) if is_packed else tensor.view(_INTEGERS[tensor.itemsize])
    return bits.sum(dtype=bits.dtype)


class WeightSigns:
    """Shows whether a module's weights have changed, at a cost that is small beside the optimizer's."""

    def __init__(self, module: nn.Module) -> None:
        self.weights: list[Tensor] = list(filter(is_ordinary_tensor, module.parameters()))
        # A step touches few rows of a sparse table, so only its version is looked at.
        tables = [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        sparse = {id(table.weight) for table in tables if table.sparse}
        trained = [weight for weight in self.weights if weight.requires_grad and id(weight) not in sparse]
        frozen = [weight for weight in self.weights if not weight.requires_grad]
        # A teacher that moves between steps is read at each. A large frozen base must stay as it is now.
        is_base = _size(frozen) > 2 * _size(trained) + _LARGEST_JOINED_BYTES
        self._moving = trained if is_base else trained + frozen
        self._base = frozen if is_base else []
        self._base_sign = _sums(self._base)

    def versions(self) -> list[int | None]:
        return list(map(version_of, self.weights))

    def sign(self) -> Sign:
        return _sums(self._moving)

    def are_as(self, sign: Sign) -> bool:
        return is_same(sign, self.sign()) and is_same(self._base_sign, _sums(self._base))


def _size(weights: Sequence[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


@torch.no_grad()
def _sums(weights: Sequence[Tensor]) -> Sign:
    small: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    large: list[Tensor] = []
    for weight in weights:
        (small[weight.device, weight.dtype] if weight.nbytes <= _LARGEST_JOINED_BYTES else large).append(weight)
    return list(map(_sum_of_bits, [*large, *map(torch._utils._flatten_dense_tensors, small.values())]))
