"""An n-gram count model with interpolated Kneser-Ney smoothing: the baseline that a small language model must beat."""

import numpy as np


def _ngrams(tokens, order, base):
    """The n-gram that ends at each token, as one number. ``base - 1`` stands for what lies before the first token."""
    padded = np.concatenate([np.full(order - 1, base - 1), tokens])
    numbers = np.zeros(len(tokens), dtype=np.int64)
    for start in range(order):
        numbers = numbers * base + padded[start : start + len(tokens)]
    return numbers


def _look_up(keys, values, wanted):
    places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[places] == wanted, values[places], 0)


def _discounts(counts):
    """Chen and Goodman's (1998) three discounts, for each of these counts."""
    n1, n2, n3, n4 = (max(1, np.count_nonzero(counts == count)) for count in (1, 2, 3, 4))
    y = n1 / (n1 + 2 * n2)
    by_count = np.array([1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3]).clip(0.1, [1, 2, 3])
    return by_count[np.minimum(counts, 3) - 1]


def probabilities(train, held_out, order, vocab_size):
    """The probability of each held-out token, given the ``order - 1`` before it."""
    base = vocab_size + 1
    assert base**order < 2**63
    ngrams = [_ngrams(np.asarray(tokens, dtype=np.int64), order, base) for tokens in (train, held_out)]
    return _smoothed(*ngrams, order, vocab_size)


def probabilities_of_rows(train, held_out, vocab_size):
    """The same for n-grams (count, order) whose contexts the caller chose. The token itself comes last."""
    order = train.shape[1]
    digits = (vocab_size + 1) ** np.arange(order - 1, -1, -1)
    return _smoothed(train @ digits, held_out @ digits, order, vocab_size)


def _smoothed(train, held_out, order, vocab_size):
    base = vocab_size + 1
    tables = [np.unique(train, return_counts=True)]
    for length in range(order - 1, 0, -1):
        # A shorter n-gram counts once for each token that it has followed.
        tables.insert(0, np.unique(tables[0][0] % base**length, return_counts=True))
    found = np.full(len(held_out), 1 / vocab_size)
    for length, (ngrams, counts) in enumerate(tables, start=1):
        discounts = _discounts(counts)
        contexts, firsts = np.unique(ngrams // base, return_index=True)
        wanted = held_out % base**length
        totals = _look_up(contexts, np.add.reduceat(counts, firsts), wanted // base)
        set_aside = _look_up(contexts, np.add.reduceat(discounts, firsts), wanted // base)
        mixed = (_look_up(ngrams, counts - discounts, wanted) + set_aside * found) / np.maximum(totals, 1)
        found = np.where(totals > 0, mixed, found)
    return found


def loss(train, held_out, order, vocab_size):
    """Nats a token, over every held-out token but the first, as litrig scores a split."""
    return float(-np.log(probabilities(train, held_out, order, vocab_size)[1:]).mean())
