"""Says, before the first step, that a run resumes exactly, or what will keep it from that."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning import Trainer

from ...core import lightning_internals as internals
from ...core.messages import say, warn
from ..reseed import Reseed
from ..sharding.strategy import is_sharding
from ..state.project import foreign_parts


def say_if_exact(trainer: Trainer) -> None:
    if found := list(obstacles(trainer)):
        warn(f"A resume of this run will not be exact. {' '.join(found)}")
    elif foreign_parts(trainer):
        say("This run resumes exactly, as far as litrig can see into your code. `litrig check` puts that to the test.")
    else:
        say("This run resumes exactly.")


def obstacles(trainer: Trainer) -> Iterator[str]:
    """Yields each cause, with its cure."""
    strategy = trainer.strategy
    reseed = internals.find_callback(trainer, Reseed)
    if reseed is None:
        yield "The Trainer has no Reseed callback, so dropout and other random draws differ after a resume."
    elif not reseed.has_users_seed and trainer.lightning_module in foreign_parts(trainer):
        yield (
            "No seed is set, so what is drawn before training, such as the first weights or a random split, differs on "
            "each start. Call lightning.seed_everything first."
        )
    if internals.validates_by_clock(trainer):
        yield "--trainer.val_check_interval is a time, so validations, and whatever they steer, come at other steps."
    callbacks: list[Any] = internals.callbacks_of(trainer)
    if any(internals.is_a(one, "Timer") and one.time_remaining() is not None for one in callbacks):
        yield "A time limit may end it at another step. For equal weights end it by --trainer.max_steps."
    # Its state_key is the only public place that has the interval.
    if any(internals.is_a(one, "ModelCheckpoint") and "timedelta" in one.state_key for one in callbacks):
        yield (
            "A ModelCheckpoint has a train_time_interval, which each start counts anew. Training is the same, but its "
            "files are of other steps. For equal files give it every_n_train_steps."
        )
    is_strict = (
        torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    if strategy.root_device.type not in ("cpu", "cuda"):
        yield f"litrig knows of no way to fix the order of sums on {strategy.root_device.type}."
    elif strategy.root_device.type == "cuda" and not is_strict:
        yield "Some CUDA kernels add in no fixed order. For equal weights give --trainer.deterministic true."
    elif strategy.root_device.type == "cuda" and torch.backends.cudnn.benchmark:
        yield "cuDNN picks its kernels by timing them. For equal weights give --trainer.benchmark false."
    if trainer.world_size > 2 and not (internals.has_fixed_gradient_buckets(trainer) or is_sharding(trainer)):
        yield (
            f"With this {type(strategy).__name__} a resumed run may add the ranks' gradients in another order. "
            "For equal weights give --trainer.strategy ddp."
        )
