"""Finds the longest run of a sample that also stands in the training data, in any key and at any loudness."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...core.errors import UserError
from ...core.messages import counted
from ...core.run.folder import RunFolder, StrPath
from ...core.stores.addresses import is_remote
from ...core.tokenizer import Tokenizer
from ...datamodules.tokens.layouts import read_folder
from ...datamodules.tokens.music_vocabulary import CHORALE_PERIOD
from ...datamodules.tokens.shards import Shard
from ..weights.trained import open_trained
from .takes import TICKS_PER_QUARTER, Grammar

#: The training data is searched this many tokens at a time.
_BLOCK_TOKENS = 1 << 21
#: Odd, and so it has an inverse modulo 2**64.
_HASH_BASE = 0x9E3779B97F4A7C15
_MAX_INTERVAL = 128


def training_shards(run: StrPath, tokenizer: Tokenizer) -> list[Shard]:
    """Returns the token files on which a local run or checkpoint was trained, or none if they are not at hand."""
    if is_remote(run):
        return []
    path = open_trained(run).checkpoint.get("datamodule_hyper_parameters", {}).get("path")
    # A run folder that was moved has taken its own prepared data along.
    for folder in (RunFolder(run).data / Path(path).name, Path(path)) if path else ():
        try:
            found = read_folder(folder)
        except UserError:
            continue
        if found.tokenizer and found.tokenizer.vocabulary == tokenizer.vocabulary:
            return found.splits.get("train", [])
    return []


class _Runs:
    """Hashes every run of a length in a sequence, at one subtraction and one multiplication each."""

    def __init__(self, symbols: np.ndarray) -> None:
        self.count = len(symbols)
        powers = np.full(self.count, _HASH_BASE, np.uint64).cumprod()
        self._inverse_powers = np.full(self.count, pow(_HASH_BASE, -1, 2**64), np.uint64).cumprod()
        self._sums = np.concatenate([np.zeros(1, np.uint64), (symbols.astype(np.uint64) * powers).cumsum()])

    def hashes(self, length: int, starts: np.ndarray) -> np.ndarray:
        return (self._sums[starts + length] - self._sums[starts]) * self._inverse_powers[starts]


def _longest_shared(ours: _Runs, theirs: _Runs, known: int) -> int:
    """Returns the length of the longest run that both have, or ``known`` if none is longer."""
    # A binary search. A longer run can only begin where a shorter one does, so ever fewer starts are left.
    starts = np.arange(theirs.count)
    shared, too_long = known, min(ours.count, theirs.count) + 1
    while too_long - shared > 1:
        length = shared + 1 if shared == known else (shared + too_long) // 2
        own = np.sort(ours.hashes(length, np.arange(ours.count - length + 1)))
        fitting = starts[starts <= theirs.count - length]
        hashes = theirs.hashes(length, fitting)
        is_shared = own[np.searchsorted(own, hashes).clip(max=len(own) - 1)] == hashes
        if is_shared.any():
            starts, shared = fitting[is_shared], length
        else:
            too_long = length
    return shared


def _symbols(grammar: Grammar, ids: np.ndarray) -> np.ndarray:
    """Returns a number for each note, made of its interval and its sixteenths from the note before.

    A drum counts by its key. In a chorale each token is a note. No run reaches across the start of a piece.
    """
    pieces = (grammar.kinds == "BOS")[ids].cumsum()
    is_kept = (grammar.kinds != "BOS")[ids] if grammar.is_chorale else grammar.is_note[ids]
    ticks, notes, pieces = grammar.ticks(ids)[is_kept], ids[is_kept], pieces[is_kept]
    is_pitch = (grammar.kinds == "Pitch")[notes]
    values = notes + _MAX_INTERVAL
    values[is_pitch] = np.diff(notes[is_pitch], prepend=notes[is_pitch][:1])
    sixteenths = np.rint(np.diff(ticks) / (TICKS_PER_QUARTER // 4)).astype(np.int64)
    symbols = (sixteenths << 16) + values[1:] + _MAX_INTERVAL + 1
    return np.where(np.diff(pieces) == 0, symbols, 0)


def _whole_pieces(grammar: Grammar, shards: Sequence[Shard]) -> Iterator[np.ndarray]:
    """Yields the shards' ids in blocks that end where a piece does."""
    for shard in shards:
        ids = np.zeros(0, np.int64)
        for start in range(0, shard.count, _BLOCK_TOKENS):
            ids = np.concatenate([ids, shard.map()[start : start + _BLOCK_TOKENS]])
            last_piece = max(np.flatnonzero((grammar.kinds == "BOS")[ids]), default=0)
            yield ids[:last_piece]
            ids = ids[last_piece:]
        yield ids


def longest_copies(grammar: Grammar, shards: Sequence[Shard], samples: Sequence[Sequence[int]]) -> list[int]:
    """Returns the length of each sample's longest copied run: in notes, or for a chorale in tokens."""
    ours = [_Runs(_symbols(grammar, np.asarray(ids, np.int64))) for ids in samples]
    lengths = [0] * len(samples)
    for ids in _whole_pieces(grammar, shards):
        theirs = _Runs(_symbols(grammar, ids))
        lengths = [_longest_shared(own, theirs, known) for own, known in zip(ours, lengths, strict=True)]
    # So many intervals lie between one more notes.
    return [length + 1 for length in lengths]


def describe_copy(grammar: Grammar, length: int) -> str:
    size = counted(round(length / CHORALE_PERIOD), "beat") if grammar.is_chorale else counted(length, "note")
    return f"Its longest run that the training data has too, in any key, is {size}."
