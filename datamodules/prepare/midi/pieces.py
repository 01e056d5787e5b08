"""MIDI files, or the JSB Chorales, to token files."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ....core.errors import UserError, first_line, require
from ....core.files import atomic_folder
from ....core.run.folder import StrPath
from ....core.tokenizer import Tokenizer
from ...tokens.layouts import KIND, SPLIT_WORDS
from ...tokens.music_vocabulary import END, START, VOICES
from ..sources import Skipped, list_files, new_folder, read_bytes, suffix_of
from ..splits import assign_splits, check_fractions, digest
from ..token_folder import write_description
from . import scores

KINDS = ".mid or .midi"
_MAX_JSON_BYTES = 200_000_000


def is_midi_file(name: str) -> bool:
    return suffix_of(name) in (".mid", ".midi")


def prepare_midi(
    inputs: StrPath | Sequence[StrPath], out: StrPath, val_fraction: float = 0.1, test_fraction: float = 0.0
) -> dict[str, Any]:
    """Tokenize music into a new folder that :class:`~litrig.datamodules.TokenFiles` reads; returns its meta.json.

    Args:
        inputs: MIDI files, folders, globs or URLs; or the JSB Chorales' JSON file, which has its own splits.
        out: The folder to make. It appears whole or not at all.
        val_fraction: The share of the pieces that is held out for validation.
        test_fraction: The share of the pieces that is held out for testing.
    """
    folder, skipped = new_folder(out), Skipped()
    check_fractions(val_fraction, test_fraction)
    files = list_files(inputs, is_midi_file, KINDS)
    is_chorales = len(files) == 1 and suffix_of(files[0]) == ".json"
    tokenizer = Tokenizer.of_names(scores.CHORALE_NAMES if is_chorales else scores.event_names())
    pieces: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    with atomic_folder(folder) as partial, contextlib.ExitStack() as stack:
        if is_chorales:
            encoded = _chorales(files[0], tokenizer)
        else:
            encoded = _performances(files, tokenizer, val_fraction, test_fraction, skipped, partial)
        outputs = {}
        for split, ids in encoded:
            if split not in outputs:
                outputs[split] = stack.enter_context((partial / f"{split}.bin").open("wb"))
            outputs[split].write(ids)
            pieces[split] += 1
            tokens[split] += len(ids) // 2
        order = [split for split in ("train", "val", "test") if split in pieces]
        counts = {"pieces": {s: pieces[s] for s in order}, "tokens": {s: tokens[s] for s in order}}
        return write_description(partial, KIND, tokenizer, **counts, skipped=skipped)


def _packed(names: list[str], tokenizer: Tokenizer) -> bytes:
    return np.array([tokenizer.vocabulary[name] for name in names], "<u2").tobytes()


def _performances(
    files: list[str], tokenizer: Tokenizer, val_fraction: float, test_fraction: float, skipped: Skipped, scratch: Path
) -> Iterator[tuple[str, bytes]]:
    pieces = []
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for name in tqdm(files, desc="Tokenizing", unit=" files", leave=False, delay=1, disable=None):
            with skipped.on_error(name):
                ids = _packed([START, *scores.encode_events(scores.read_score(name)), END], tokenizer)
                pieces.append((digest(ids), spool.write(ids)))
        skipped.report(len(files))
        splits = assign_splits((key for key, _ in pieces), val_fraction, test_fraction)
        if splits is None:
            raise UserError(
                f"There are too few different pieces ({len(dict(pieces))}) to hold some out. Give more files, or "
                "--val_fraction 0 and train with --trainer.limit_val_batches 0."
            )
        spool.seek(0)
        for key, size in pieces:
            yield splits[key], spool.read(size)


def _chorales(name: str, tokenizer: Tokenizer) -> Iterator[tuple[str, bytes]]:
    layout = "The JSB Chorales' JSON has train, valid and test: lists of pieces, with four pitches for each sixteenth."
    try:
        content = json.loads(read_bytes(name, _MAX_JSON_BYTES))
    except ValueError as error:
        raise UserError(f"Cannot read {name}: {first_line(error)}. {layout}") from error
    require(isinstance(content, dict) and any(content.values()), f"{name} has no splits. {layout}")
    for label, pieces in content.items():
        require(label.lower() in SPLIT_WORDS and isinstance(pieces, list), f"{name} has the key {label!r}. {layout}")
        for number, piece in enumerate(pieces, start=1):
            try:
                steps = np.array(piece, dtype=float)
                require(steps.shape[1:] == (VOICES,) and (steps % 1 == 0).all(), "its steps are not four whole numbers")
                names = scores.chorale_names(steps.astype(int))
            except (ValueError, TypeError) as error:
                cause = error if isinstance(error, UserError) else "its steps are not four whole numbers"
                raise UserError(f"Cannot use piece {number} of {label} in {name}: {cause}. {layout}") from error
            yield SPLIT_WORDS[label.lower()], _packed([START, *names], tokenizer)
