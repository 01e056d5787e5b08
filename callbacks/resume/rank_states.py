"""Brings every rank's own state into the one checkpoint, and gives each its own back."""

import hashlib
from typing import Any

import torch
from lightning import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ...core.parallel.ranks import from_every_rank, gather_on_rank_zero
from ...core.run.checkpoint import RANK_STATES, Checkpoint
from ...core.run.plain import from_plain, to_plain
from ..state.values import SMALL, is_ordinary_tensor, map_tensors

_SAME_AS_RANK_ZERO = "litrig: the tensor of rank 0 with the hash "


def plain_rank_state(state: Any) -> dict[str, Any]:
    plain, conversions = to_plain(state)
    return {"state": plain, "conversions": conversions}


def add_rank_states(trainer: Trainer, checkpoint: Checkpoint, state: Any) -> None:
    """A large tensor that equals one of rank 0's, as an averaged network's do, is stored once."""
    own = plain_rank_state(state)
    plain = own["state"]
    if trainer.world_size == 1:
        checkpoint[RANK_STATES] = [own]
        return
    large: dict[str, Tensor] = {}
    if trainer.is_global_zero:
        map_tensors(plain, lambda tensor: _is_large(tensor) and large.setdefault(_hash(tensor), tensor))
    known = from_every_rank(trainer, set(large))[0]

    def to_send(tensor: Tensor) -> Tensor | str:
        is_known = _is_large(tensor) and (digest := _hash(tensor)) in known
        return _SAME_AS_RANK_ZERO + digest if is_known else tensor.cpu()

    sent = None if trainer.is_global_zero else own | {"state": map_tensors(plain, to_send)}
    others = gather_on_rank_zero(trainer, sent)[1:]

    def received(text: str) -> Tensor | str:
        return large[text.removeprefix(_SAME_AS_RANK_ZERO)] if text.startswith(_SAME_AS_RANK_ZERO) else text

    checkpoint[RANK_STATES] = [own, *apply_to_collection(others, str, received)]


def own_rank_state(trainer: Trainer, checkpoint: Checkpoint) -> Any:
    """Takes this rank's state out of a checkpoint: rank 0's if the ranks were others, and {} if there is none."""
    states = checkpoint.pop(RANK_STATES, None)
    if not states:
        return {}
    own = states[trainer.global_rank if len(states) == trainer.world_size else 0]
    return from_plain(own["state"], own["conversions"])


def _is_large(tensor: Tensor) -> bool:
    return is_ordinary_tensor(tensor) and tensor.nbytes > SMALL


def _hash(tensor: Tensor) -> str:
    content = tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{hashlib.sha256(content.data).hexdigest()} {tuple(tensor.shape)} {tensor.dtype}"
