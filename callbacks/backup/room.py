"""Says how much room a run's backups will take, and warns when a free account does not have it."""

import math

import torch
from lightning import Trainer

from ...core.lightning_internals import find_callback
from ...core.messages import duration, say, warn
from ...core.protocols import OmitsFrozenWeights
from ...core.run.folder import RunFolder
from ...core.stores.store import Store
from ..checkpointing import Checkpointing


def amount(size: float) -> str:
    unit, scale = next((pair for pair in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if size >= pair[1]), ("kB", 1e3))
    return f"{size / scale:.{1 if size < 10 * scale else 0}f} {unit}"


def checkpoint_size(trainer: Trainer, run: RunFolder) -> int:
    """Returns the size of last.ckpt or, before the first save, that of the weights and the optimizers' state."""
    if run.last.exists():
        return run.last.stat().st_size
    module = trainer.lightning_module
    states = [
        value for optimizer in trainer.optimizers for state in optimizer.state.values() for value in state.values()
    ]
    # Not the state dict, which a sharded model's ranks may only ask for together.
    saved = [*module.parameters(), *module.buffers()]
    if isinstance(module, OmitsFrozenWeights) and module.omits_frozen_weights:
        saved = [weight for weight in saved if weight.requires_grad]
    tensors = [value for value in (*saved, *states) if isinstance(value, torch.Tensor)]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))


def seconds_between_saves(trainer: Trainer, steps_per_second: float) -> float | None:
    """Returns None where no schedule says, as with a saver that is not litrig's."""
    saver = find_callback(trainer, Checkpointing)
    if saver is None:
        return None
    steps_per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    intervals = [
        saver.every_minutes and 60 * saver.every_minutes,
        saver.every_n_steps and saver.every_n_steps / steps_per_second,
        saver.every_n_epochs and saver.every_n_epochs * steps_per_epoch / steps_per_second,
    ]
    return min((interval for interval in intervals if interval and math.isfinite(interval)), default=None)


def tell_room(store: Store, size: int, interval: float | None, seconds_left: float | None, has_quota: bool) -> None:
    """Says what checkpoints of ``size`` bytes take, with one every ``interval`` seconds until the run ends."""
    quota = store.free_quota if has_quota else None
    if store.checkpoints_kept is not None:
        room = store.checkpoints_kept * size
        kept = f"{store.checkpoints_kept} checkpoints of {amount(size)}"
        say(f"Backups will take up to {amount(room)} in {store}: {kept}.")
        if quota and room + size > quota:
            warn(f"With the next one on its way, that is more than the {amount(quota)} of a free account.")
        return
    opening = f"{store} keeps every backup, of {amount(size)} each"
    if interval is None:
        say(f"{opening}.")
        return
    total = None if seconds_left is None else size * (1 + seconds_left // interval)
    in_all = "" if total is None else f", and {amount(total)} by the run's end"
    say(f"{opening}: at this rate {amount(size * 3600 / interval)} an hour{in_all}.")
    if quota and (total is None or total > quota):
        warn(
            f"The {amount(quota)} of a free account will be full in {duration(interval * (quota // max(size, 1)))}"
            f"{'' if total is None else ', before the run ends'}. Give --hub.delete_superseded true, or back up to a "
            "bucket, which keeps no history: --backup.url hf://buckets/OWNER/NAME."
        )
