"""Divides whole files or pieces, or the length of a text, among train, val and test."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...core.errors import require

#: Files are taken together until they make a tenth of their corpus, within these lengths.
_STRETCH_LENGTHS = (1000, 20_000)


class Part(NamedTuple):
    """A part of the joined text, which begins where the one before it ends."""

    corpus: str
    split: str
    end: int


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


def held_out_ends(sizes: Mapping[str, Sequence[int]], val_fraction: float, test_fraction: float) -> list[Part]:
    """Holds out the end of each file, given the files' lengths by corpus. A part of no length is left out."""
    fractions = {"train": 1 - val_fraction - test_fraction, "val": val_fraction, "test": test_fraction}
    parts: list[Part] = []
    start = 0
    for corpus, lengths in sizes.items():
        for length in _stretches(lengths):
            cumulative = 0.0
            for split, fraction in fractions.items():
                cumulative += fraction
                # Rounding lets the fractions add up to exactly 1.
                end = start + int(round(cumulative, 9) * length)
                if end > (parts[-1].end if parts else 0):
                    parts.append(Part(corpus, split, end))
            start += length
    return parts


def _stretches(lengths: Sequence[int]) -> list[int]:
    """Joins short files, whose ends alone would be scraps."""
    shortest, longest = _STRETCH_LENGTHS
    least = min(max(sum(lengths) // 10, shortest), longest)
    joined = [0]
    for length in lengths:
        if joined[-1] >= least:
            joined.append(0)
        joined[-1] += length
    return [*joined[:-2], sum(joined[-2:])] if joined[-1] < least else joined
