"""Seeds the global random generators of torch, NumPy and Python from a place in the run."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def seed_for(*place: object) -> int:
    """Returns 56 bits that depend on the place alone. Stored runs depend on this hash."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Also seeds the accelerators of the ``device``'s kind."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device is not None and device.type not in ("cpu", "cuda"):
        torch.manual_seed(seed)
        return
    # torch.manual_seed would also queue a call, with a stack trace, for each kind of accelerator that is not in use.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


def global_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_global_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Undoes whatever is drawn or seeded inside."""
    before = global_states()
    try:
        yield
    finally:
        set_global_states(before)
