"""``--trainer.strategy fsdp2``: Lightning's ModelParallelStrategy, with the checkpoints of any other strategy."""

import contextlib
from abc import ABC
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.optim import Optimizer

from ...core import lightning_internals as internals
from ...core.errors import require
from ...core.memory import return_large_blocks_when_freed
from ...core.parallel.shards import (
    average_gradients_over,
    class_before_sharding,
    is_sharded,
    load_whole_weights,
    reshard,
)
from ...core.run.checkpoint import Checkpoint
from ...core.run.reading import read_checkpoint
from ..checkpoint_io import AtomicCheckpointIO, write_failure
from .optimizers import own_optimizer_state, require_shardable, require_state_like_weights
from .staging import ShardFolder

if TYPE_CHECKING:
    from lightning.pytorch.strategies import ModelParallelStrategy as _Base
else:
    _Base = ABC  # Lightning's strategies derive from it, in whichever of its packages the project uses


class Sharding(_Base):
    """Changes how a ModelParallelStrategy saves and loads. The module's ``configure_model`` does the sharding.

    Lightning's own checkpoints are either folders of pickles, which are not written atomically, or are gathered in the
    memory of rank 0. It also restores them later in a fit than it does under DDP, when the hooks have already run.
    """

    #: The weights of a module that was built on the meta device, until it has memory to load them into.
    _waiting_weights: tuple[Mapping[str, Any], bool] | None = None
    _has_whole_weights = False

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def setup_environment(self) -> None:
        # Gathered weights and the tensors of a checkpoint come and go, and their holes would double a rank's memory.
        return_large_blocks_when_freed()
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        require(
            any(map(is_sharded, self._module.parameters())),
            f"{class_before_sharding(self._module).__name__} has sharded none of its weights. Call fully_shard on its "
            "layers in configure_model, with mesh=self.device_mesh['data_parallel'], or give --trainer.strategy ddp.",
        )
        super().setup(trainer)
        self._make_ranks_agree()
        if self._waiting_weights:
            load_whole_weights(self._module, *self._waiting_weights)
            self._waiting_weights = None
        for optimizer in self.optimizers:
            require_shardable(optimizer)

    def _make_ranks_agree(self) -> None:
        """Does for what is not sharded what DDP would: it starts as rank 0's, and its gradients are averaged."""
        group = self.device_mesh["data_parallel"].get_group()
        weights = [weight for weight in self._module.parameters() if not is_sharded(weight)]
        for tensor in (*weights, *self._module.buffers()):
            if not is_sharded(tensor):
                same = tensor.detach().contiguous()
                torch.distributed.broadcast(same, group=group, group_src=0)
                tensor.data = same
        average_gradients_over(group, weights)
        self._has_whole_weights = any(weight.ndim for weight in weights)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        # Clipping and the optimizers take lists of tensors, in which torch lets only scalars stand beside shards.
        with implicit_replication() if self._has_whole_weights else contextlib.nullcontext():
            is_first = not optimizer.state
            result = super().optimizer_step(optimizer, *args, **kwargs)
        if is_first:
            require_state_like_weights(optimizer)
        return result

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._then_reshard(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._then_reshard(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._then_reshard(super().predict_step(*args, **kwargs))

    def _then_reshard(self, result: Any) -> Any:
        reshard(self._module)
        return result

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = self._module.state_dict(keep_vars=True)
        detached = {id(value): value.detach() for value in state.values() if isinstance(value, Tensor)}
        state.update({name: detached.get(id(value), value) for name, value in state.items()})  # tied ones stay one
        return state

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        require_state_like_weights(optimizer)
        return optimizer.state_dict()

    def stage(self, checkpoint: Checkpoint, path: Path) -> Checkpoint:
        """Is the first half of a save, which all ranks do together. ``AtomicCheckpointIO`` writes what it returns."""
        try:
            return ShardFolder(path).stage(checkpoint)
        except (OSError, RuntimeError) as error:
            raise write_failure(path.parent, error) from error

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: Any, storage_options: Any = None) -> None:
        path = self.broadcast(filepath)
        require("://" not in str(path), f"A sharded run saves to a folder that all ranks see, and not to {path}.")
        checkpoint = self.stage(checkpoint, Path(path))
        if self.is_global_zero:
            AtomicCheckpointIO().save_checkpoint(checkpoint, path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Checkpoint:
        if type(self.checkpoint_io) is AtomicCheckpointIO and weights_only is not False:
            return read_checkpoint(Path(checkpoint_path))  # mapped, so each rank reads only its own part
        return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if any(tensor.is_meta for tensor in (*self._module.parameters(), *self._module.buffers())):
            self._waiting_weights = checkpoint["state_dict"], strict
        else:
            load_whole_weights(self._module, checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, whole in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(own_optimizer_state(optimizer, whole))


def adopt_sharding(trainer: Trainer) -> None:
    """Gives the Trainer's strategy the methods of :class:`Sharding`, if it is a ModelParallelStrategy."""
    strategy = trainer.strategy
    if internals.is_a(strategy, "ModelParallelStrategy") and not isinstance(strategy, Sharding):
        kind: type = type(strategy)
        strategy.__class__ = _with_sharding(kind)


@cache
def _with_sharding(kind: type) -> Any:
    return type(kind.__name__, (Sharding, kind), {"__module__": kind.__module__})


def is_sharding(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, Sharding)
