"""Lays examples of any lengths side by side in the rows of a batch."""

import heapq
from collections.abc import Sequence

#: The share of a batch that may be padding.
MAX_PADDING = 0.05


def pack(lengths: Sequence[int]) -> list[list[int]]:
    """Returns the examples of each row. It makes the rows as short as it can, since attention costs their square."""
    longest_first = sorted(range(len(lengths)), key=lambda example: -lengths[example])
    total = sum(lengths)
    count = min(len(lengths), int(total / (1 - MAX_PADDING) / max(lengths)))
    while True:
        rows: list[list[int]] = [[] for _ in range(count)]
        emptiest = [(0, row) for row in range(count)]
        for example in longest_first:
            filled, row = emptiest[0]
            rows[row].append(example)
            heapq.heapreplace(emptiest, (filled + lengths[example], row))
        # One row has no padding at all.
        if total >= (1 - MAX_PADDING) * count * max(emptiest)[0]:
            return rows
        count -= max(1, count // 8)
