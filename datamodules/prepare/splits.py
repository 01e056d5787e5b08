"""Divides whole files or pieces among train, val and test."""

from collections.abc import Iterable

from ...core.errors import require
from ...core.files import digest

__all__ = ["assign_splits", "check_fractions", "digest"]


def check_fractions(val_fraction: float, test_fraction: float) -> None:
    require(
        val_fraction >= 0 and test_fraction >= 0 and val_fraction + test_fraction < 1,
        f"--val_fraction {val_fraction} and --test_fraction {test_fraction} must not be negative, "
        "and must add up to less than 1.",
    )


def assign_splits(digests: Iterable[str], val_fraction: float, test_fraction: float) -> dict[str, str] | None:
    """Each digest's split, or None if there are too few for one in each. Copies share a digest, and so a split."""
    ordered = sorted(set(digests))
    shares = {"val": val_fraction, "test": test_fraction}
    held_out = [name for name, share in shares.items() if share for _ in range(max(1, round(share * len(ordered))))]
    if len(held_out) >= len(ordered):
        return None
    return dict.fromkeys(ordered, "train") | dict(zip(ordered, held_out, strict=False))
