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


def seed_globals(seed: int, with_accelerators: bool = False) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if with_accelerators:
        torch.manual_seed(seed)
    else:
        # torch.manual_seed would also queue a call, with a stack trace, for each accelerator not yet started.
        torch.default_generator.manual_seed(seed)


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
