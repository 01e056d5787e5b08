"""Tokenizes MIDI files, or the JSB Chorales, into a folder of token files."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from ....core.errors import UserError, first_line, require
from ....core.files import atomic_folder, digest
from ....core.run.folder import StrPath
from ....core.tokenizer import Tokenizer
from ...tokens.layouts import KIND, SPLIT_WORDS
from ...tokens.music_vocabulary import END, START, VOICES
from ..sources import Skipped, list_files, new_folder, read_bytes, suffix_of
from ..splits import assign_splits, check_fractions
from ..token_folder import write_description
from . import scores
from .changes import Changes, lost_in_tokens
from .reading import read_music

KINDS = ".mid or .midi"
_MAX_JSON_BYTES = 200_000_000
_ID_TYPE = np.dtype("<u2")
_CHORALE_LAYOUT = (
    "The JSB Chorales' JSON has train, valid and test: lists of pieces, with four pitches for each sixteenth."
)


def is_midi_file(name: str) -> bool:
    return suffix_of(name) in (".mid", ".midi")


def prepare_midi(
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    val_fraction: float = 0.1,
    test_fraction: float = 0.0,
    tokenization: Literal["tsd", "remi"] = "tsd",
    midi_rules: Literal[1, 2] = 2,
) -> dict[str, Any]:
    """Tokenizes music into a new folder that :class:`~litrig.datamodules.TokenFiles` reads. Returns its meta.json.

    Args:
        inputs: MIDI files, folders, globs or URLs; or the JSB Chorales' JSON file, which has its own splits.
        out: The folder to make. It appears whole or not at all.
        val_fraction: The share of the pieces that is held out for validation.
        test_fraction: The share of the pieces that is held out for testing.
        tokenization: For MIDI files: tsd tells the time between events; remi, for sequenced music, tells bars, time
            signatures and each event's place in its bar.
        midi_rules: The version of the rules. Under 1 each track is read by itself, and changes are not counted.
    """
    require(tokenization in ("tsd", "remi"), "--tokenization must be tsd or remi.")
    require(midi_rules in (1, 2), "--midi_rules must be 1 or 2.")
    folder = new_folder(out)
    check_fractions(val_fraction, test_fraction)
    files = list_files(inputs, is_midi_file, KINDS)
    is_chorales = len(files) == 1 and suffix_of(files[0]) == ".json"
    tokenizer = Tokenizer.of_names(scores.CHORALE_NAMES if is_chorales else scores.event_names(tokenization))
    skipped = Skipped()
    changes = Changes()

    def encode(name: str) -> bytes:
        if midi_rules == 1:
            score = scores.read_score(name)
        else:
            music = read_music(name)
            score = music.score
            changes.add(name, music.changes + lost_in_tokens(score, tokenization))
        return _id_bytes([START, *scores.encode_events(score, tokenization), END], tokenizer)

    with atomic_folder(folder) as partial:
        if is_chorales:
            pieces = _chorale_pieces(files[0], tokenizer)
        else:
            pieces = _midi_pieces(files, encode, val_fraction, test_fraction, skipped, partial)
        counts = _write_pieces(pieces, partial)
        changes.report()
        counted_changes = {"changes": changes.by_kind} if changes.by_kind else {}
        return write_description(partial, KIND, tokenizer, **counts, skipped=skipped, **counted_changes)


def _write_pieces(pieces: Iterator[tuple[str, bytes]], folder: Path) -> dict[str, dict[str, int]]:
    """Appends each piece to its split's file. Returns the counts of ``pieces`` and of ``tokens``, by split."""
    piece_counts: Counter[str] = Counter()
    token_counts: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        files = {}
        for split, ids in pieces:
            if split not in files:
                files[split] = stack.enter_context((folder / f"{split}.bin").open("wb"))
            files[split].write(ids)
            piece_counts[split] += 1
            token_counts[split] += len(ids) // _ID_TYPE.itemsize
    splits = [split for split in ("train", "val", "test") if split in files]
    return {
        "pieces": {split: piece_counts[split] for split in splits},
        "tokens": {split: token_counts[split] for split in splits},
    }


def _id_bytes(names: list[str], tokenizer: Tokenizer) -> bytes:
    return np.array([tokenizer.vocabulary[name] for name in names], _ID_TYPE).tobytes()


def _midi_pieces(
    files: list[str],
    encode: Callable[[str], bytes],
    val_fraction: float,
    test_fraction: float,
    skipped: Skipped,
    scratch: Path,
) -> Iterator[tuple[str, bytes]]:
    """Yields each file's split and ids. The splits depend on all pieces, so the ids first wait in a temporary file."""
    digests, sizes = [], []
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for name in tqdm(files, desc="Tokenizing", unit=" files", leave=False, delay=1, disable=None):
            with skipped.on_error(name):
                ids = encode(name)
                spool.write(ids)
                digests.append(digest(ids))
                sizes.append(len(ids))
        skipped.report(len(files))
        splits = assign_splits(digests, val_fraction, test_fraction)
        if splits is None:
            raise UserError(
                f"There are too few different pieces ({len(set(digests))}) to hold some out. Give more files, or "
                "--val_fraction 0 and train with --trainer.limit_val_batches 0."
            )
        spool.seek(0)
        for piece_digest, size in zip(digests, sizes, strict=True):
            yield splits[piece_digest], spool.read(size)


def _chorale_pieces(name: str, tokenizer: Tokenizer) -> Iterator[tuple[str, bytes]]:
    """Yields each chorale's split, which the file gives, and its ids."""
    try:
        content = json.loads(read_bytes(name, _MAX_JSON_BYTES))
    except ValueError as error:
        raise UserError(f"Cannot read {name}: {first_line(error)}. {_CHORALE_LAYOUT}") from error
    require(isinstance(content, dict) and any(content.values()), f"{name} has no splits. {_CHORALE_LAYOUT}")
    for label, pieces in content.items():
        require(
            label.lower() in SPLIT_WORDS and isinstance(pieces, list),
            f"{name} has the key {label!r}. {_CHORALE_LAYOUT}",
        )
        for number, piece in enumerate(pieces, start=1):
            try:
                names = scores.chorale_names(_chorale_pitches(piece))
            except UserError as error:
                raise UserError(
                    f"Cannot use piece {number} of {label} in {name}: {error}. {_CHORALE_LAYOUT}"
                ) from error
            yield SPLIT_WORDS[label.lower()], _id_bytes([START, *names], tokenizer)


def _chorale_pitches(piece: object) -> np.ndarray:
    """Converts one piece of the JSON file to integers (sixteenths, 4)."""
    with contextlib.suppress(ValueError, TypeError):
        pitches = np.array(piece, dtype=float)
        if pitches.shape[1:] == (VOICES,) and (pitches % 1 == 0).all():
            return pitches.astype(int)
    raise UserError("its steps are not four whole numbers")
