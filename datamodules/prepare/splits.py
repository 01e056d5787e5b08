"""Divides whole files or pieces among train, val and test."""

from collections.abc import Iterable

from ...core.errors import require


def check_fractions(val_fraction: float, test_fraction: float) -> None:
    require(
        val_fraction >= 0 and test_fraction >= 0 and val_fraction + test_fraction < 1,
        f"--val_fraction {val_fraction} and --test_fraction {test_fraction} must not be negative, "
        "and must add up to less than 1.",
    )


def assign_splits(digests: Iterable[str], val_fraction: float, test_fraction: float) -> dict[str, str] | None:
    """Returns the split of each content digest, or None if there are too few for one in each split.

    Copies share a digest, so they cannot leak from train into val. Sorting by digest serves as the shuffle.
    """
    ordered = sorted(set(digests))
    held_out: list[str] = []
    for split, fraction in {"val": val_fraction, "test": test_fraction}.items():
        if fraction:
            held_out += [split] * max(1, round(fraction * len(ordered)))
    if len(held_out) >= len(ordered):
        return None
    return dict.fromkeys(ordered, "train") | dict(zip(ordered, held_out, strict=False))
