"""Keeps the ranks in step: they must all save, stop or fail at the same place, or the rest wait forever."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import RunError, Stopped, UserError
from ..lightning_internals import is_a

if TYPE_CHECKING:
    from lightning import Trainer

T = TypeVar("T")
_is_alone = False


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Makes this file's functions ask no other rank. It is for after a failure, when the others may be gone."""
    global _is_alone
    _is_alone = True
    try:
        yield
    finally:
        _is_alone = False


class _Channel:
    """Is the process group, and the device, over which the ranks agree on small things.

    Gloo is best for that, since reading a flag back from NCCL waits for the GPU. But Gloo finds the other ranks by the
    host's name, which across machines may lead nowhere though NCCL works. There it is used only if every rank has been
    told its network interface.
    """

    def __init__(self, device: Any, is_one_machine: bool) -> None:
        import torch
        import torch.distributed as dist

        self.backend: str = dist.get_backend()
        self.device = device
        #: None is the group that training uses.
        self.group = None
        self._patient_group: Any = None
        if self.backend != "gloo":
            has_gloo = torch.tensor(int(is_one_machine or "GLOO_SOCKET_IFNAME" in os.environ), device=device)
            dist.all_reduce(has_gloo, dist.ReduceOp.MIN)
            if has_gloo:
                self.backend = "gloo"
                self.group = dist.new_group(backend="gloo")
        if self.backend == "gloo":
            self.device = torch.device("cpu")

    @property
    def patient_group(self) -> Any:
        import torch.distributed as dist

        if self._patient_group is None:
            self._patient_group = dist.new_group(backend=self.backend, timeout=timedelta(days=7))
        return self._patient_group


def _channel(trainer: "Trainer") -> _Channel:
    import torch.distributed as dist

    return _channel_of(dist.group.WORLD, trainer.strategy.root_device, trainer.num_nodes == 1)


@lru_cache(1)
def _channel_of(_world: object, device: Any, is_one_machine: bool) -> _Channel:
    return _Channel(device, is_one_machine)


def wait_for_rank_zero(trainer: "Trainer") -> None:
    """Is a barrier without DDP's timeout, for a long transfer. It still fails at once if a rank dies.

    The ranks must reach its first call together.
    """
    if not _is_alone and trainer.world_size > 1:
        import torch
        import torch.distributed as dist

        channel = _channel(trainer)
        arrived = torch.zeros(1, device=channel.device)
        dist.all_reduce(arrived, group=channel.patient_group)
        arrived.item()  # on a GPU the call above only queues the wait


def largest_over_ranks(trainer: "Trainer", *values: int) -> list[int]:
    """Returns, for each of the values, the largest that any rank gave."""
    if _is_alone or trainer.world_size == 1:
        return list(values)
    import torch

    channel = _channel(trainer)
    shared = torch.tensor(values, dtype=torch.long, device=channel.device)
    torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX, channel.group)
    return shared.tolist()


def on_any_rank(trainer: "Trainer", condition: bool) -> bool:
    return bool(largest_over_ranks(trainer, condition)[0])


def from_every_rank(trainer: "Trainer", value: T) -> list[T]:
    """Returns the value of each rank, in their order. Tensors in it must be on the CPU."""
    if _is_alone or trainer.world_size == 1:
        return [value]
    import torch.distributed as dist

    values = [value] * trainer.world_size
    dist.all_gather_object(values, value, _channel(trainer).group)
    return values


def gather_on_rank_zero(trainer: "Trainer", value: Any) -> list[Any]:
    """Is :func:`from_every_rank` for a large value. The other ranks get an empty list."""
    import torch.distributed as dist

    values = [value] * trainer.world_size if trainer.is_global_zero else None
    dist.gather_object(value, values, group=_channel(trainer).group)
    return values or []


def on_rank_zero(trainer: "Trainer", work: Callable[[], T], may_be_long: bool = False) -> T:
    """Runs ``work`` on rank 0. Every rank gets its result, or its error."""
    if _is_alone or trainer.world_size == 1:
        return work()
    if may_be_long:
        wait_for_rank_zero(trainer)
    outcome: Any = None
    if trainer.is_global_zero:
        try:
            outcome = work()
        except (UserError, RunError, Stopped) as error:
            outcome = error
    if may_be_long:
        wait_for_rank_zero(trainer)
    outcome = trainer.strategy.broadcast(outcome)
    if isinstance(outcome, Stopped):
        raise stopped(trainer, int(outcome.code or 0))
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def is_launched_child(trainer: "Trainer") -> bool:
    """Returns whether Lightning's own launcher started this process from rank 0's."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return is_a(environment, "LightningEnvironment") and trainer.local_rank > 0


def stopped(trainer: "Trainer", status: int) -> Stopped:
    """Returns the exception with which this rank leaves a run that was stopped."""
    # Lightning kills rank 0 when a child exits with any other status than 0, and it is rank 0's that the shell sees.
    return Stopped(0 if is_launched_child(trainer) else status)
