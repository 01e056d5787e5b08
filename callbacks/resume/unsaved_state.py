"""Finds what a user's module and callbacks change in themselves while training, and no checkpoint would hold."""

import dis
import inspect
from itertools import pairwise

from lightning import Callback, LightningModule, Trainer

_LIBRARIES = ("lightning.", "litrig.", "torch.")
_TRAINING_HOOKS = (
    "training_step",
    "on_train_batch",
    "on_train_epoch_end",
    "on_validation_end",
    "on_before",
    "on_after",
)


def _assigned(owner: object) -> set[str]:
    """The attributes of self that the owner's own training hooks assign to."""
    names = set()
    for name in dir(type(owner)):
        hook = inspect.unwrap(getattr(type(owner), name)) if name.startswith(_TRAINING_HOOKS) else None
        if inspect.isfunction(hook) and not hook.__module__.startswith(_LIBRARIES):
            steps = list(dis.get_instructions(hook))
            names |= {step.argval for step in steps if step.opname == "STORE_ATTR"} & {
                step.argval
                for before, step in pairwise(steps)
                if "self" in str(before.argval) or before.opname == "COPY"
            }
    return names


def unsaved_state(trainer: Trainer, module: LightningModule) -> list[str]:
    """Such as ``Noise.scale``. An owner that saves any state of its own is trusted to save all of it."""
    found = []
    for owner in (module, *trainer.callbacks):  # type: ignore[attr-defined]
        is_module = isinstance(owner, LightningModule)
        base, saver = (LightningModule, "get_extra_state") if is_module else (Callback, "state_dict")
        if all(getattr(type(owner), name) is getattr(base, name) for name in (saver, "on_save_checkpoint")):
            saved = {name for name, _ in module.named_buffers(recurse=False)} if is_module else set()
            found += [f"{type(owner).__name__}.{name}" for name in sorted(_assigned(owner) - saved)]
    return found
