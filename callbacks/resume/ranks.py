"""Keeps ranks of one mind: they must all save, stop or fail at the same place, or the rest wait forever."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from ...core.errors import RunError, Stopped, UserError

T = TypeVar("T")


@lru_cache(1)
def _cpu_group(_world: Any) -> Any:
    # Reading a flag back from NCCL would make every step wait for the device.
    return dist.new_group(backend="gloo")


def largest_over_ranks(trainer: Trainer, *values: int) -> list[int]:
    if trainer.world_size == 1:
        return list(values)
    shared = torch.tensor(values, dtype=torch.long)
    group = None if dist.get_backend() == "gloo" else _cpu_group(dist.group.WORLD)
    dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    return shared.tolist()


def on_rank_zero(trainer: Trainer, work: Callable[[], T]) -> T:
    """Run ``work`` on rank 0; every rank gets its result, or its error."""
    if trainer.world_size == 1:
        return work()
    outcome: Any = None
    if trainer.is_global_zero:
        try:
            outcome = work()
        except (UserError, RunError, Stopped) as error:
            outcome = error
    outcome = trainer.strategy.broadcast(outcome)
    if isinstance(outcome, Stopped):
        raise stopped(trainer, int(outcome.code or 0))
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def is_launched_child(trainer: Trainer) -> bool:
    """Whether Lightning's own launcher started this process from rank 0's."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return isinstance(environment, LightningEnvironment) and trainer.local_rank > 0


def stopped(trainer: Trainer, status: int) -> Stopped:
    # Lightning kills rank 0 when a child exits with any other status than 0, and it is rank 0's that the shell sees.
    return Stopped(0 if is_launched_child(trainer) else status)
