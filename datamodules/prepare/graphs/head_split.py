"""Holds out whole heads, so that validation asks about subjects of which training has no triple."""

from collections import defaultdict
from collections.abc import Sequence

from ..splits import assign_splits

#: Where it can, a split takes at least this many heads, so that no single one decides its figures.
_MIN_HEADS = 5


def split_by_head(
    heads: Sequence[set[int]], digests: Sequence[str], val_fraction: float, test_fraction: float
) -> list[str] | None:
    """Returns each graph's split, or None if the heads cannot be parted.

    Every graph that has a held-out head is held out with it. Its other heads may also be in training.

    Args:
        heads: The ids of each graph's heads. They are hashes, so their order serves as the shuffle.
        digests: Those of each graph's text. Copies stay together.
        val_fraction: The share of the texts to aim for.
        test_fraction: Likewise.
    """
    texts_of: dict[int, set[str]] = defaultdict(set)
    for graph_heads, digest in zip(heads, digests, strict=True):
        for head in graph_heads:
            texts_of[head].add(digest)
    training = set().union(*texts_of.values())
    # Text that states nothing is held out too, or no false alarm on it would ever be counted.
    splits = assign_splits(set(digests) - training, val_fraction, test_fraction) or {}
    total = len(training)
    for split, fraction in {"test": test_fraction, "val": val_fraction}.items():
        if fraction:
            taken = _texts_to_hold_out([texts_of[head] & training for head in sorted(texts_of)], fraction * total)
            # Where every text has most of the heads, holding out one would leave little to train on.
            if not taken or len(taken) >= len(training) or len(taken) > max(2 * fraction, 0.5) * total:
                return None
            training -= taken
            splits |= dict.fromkeys(taken, split)
    return [splits.get(digest, "train") for digest in digests]


def _texts_to_hold_out(texts_by_head: list[set[str]], wanted: float) -> set[str]:
    candidates = [texts for texts in texts_by_head if texts]
    small = [texts for texts in candidates if len(texts) <= wanted / _MIN_HEADS]
    large = sorted((texts for texts in candidates if len(texts) > wanted / _MIN_HEADS), key=len)
    taken: set[str] = set()
    for texts in small + large:
        if taken and len(taken) + len(texts - taken) / 2 > wanted:
            break
        taken |= texts
    return taken
