"""Tokenizes text into a folder of token files.

The text is first spooled to disk. Its length then fixes where the splits begin, so that a tokenizer can be trained on
the training split alone, in constant memory and with one download.
"""

import struct
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ....core.errors import require, require_positive
from ....core.files import atomic_folder
from ....core.messages import say, warn
from ....core.run.folder import StrPath
from ....core.tokenizer import Tokenizer
from ...tokens.layouts import KIND
from ..sources import list_files, new_folder, text_encoding
from ..splits import check_fractions
from ..token_folder import id_type, write_description
from .documents import KINDS, is_text_file, read_pieces

# BPE is trained on the start of the training split, up to both limits: one document may be of any size.
BPE_DOCUMENTS = 100_000
BPE_CHARACTERS = 256_000_000
DEFAULT_BPE_SIZE = 4096
_BATCH_CHARACTERS = 1 << 19
_BATCH_PIECES = 4096
#: Comes before each piece in the spool: its size in bytes, and whether it begins a document.
_PIECE_HEADER = struct.Struct("<I?")


class _Piece(NamedTuple):
    split: str
    text: str
    begins_document: bool


class _Spool:
    """Keeps the corpus in a temporary file, and counts its documents and characters."""

    def __init__(self, file: IO[bytes], track_alphabet: bool) -> None:
        self._file = file
        self.documents = 0
        self.characters = 0
        self.alphabet: set[str] | None = set() if track_alphabet else None

    def add(self, text: str, begins_document: bool) -> None:
        data = text.encode()
        self._file.write(_PIECE_HEADER.pack(len(data), begins_document) + data)
        self.documents += begins_document
        self.characters += len(text)
        if self.alphabet is not None:
            self.alphabet.update(text)

    def pieces(self, split_ends: dict[str, int]) -> Iterator[_Piece]:
        """Reads the corpus from its start. A piece that crosses the end of a split is cut there."""
        self._file.seek(0)
        position = 0
        while header := self._file.read(_PIECE_HEADER.size):
            size, begins_document = _PIECE_HEADER.unpack(header)
            rest = self._file.read(size).decode()
            for split, end in split_ends.items():
                if rest and position < end:
                    text, rest = rest[: end - position], rest[end - position :]
                    yield _Piece(split, text, begins_document)
                    position += len(text)
                    begins_document = False


def prepare_text(
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    tokenizer: str | Tokenizer = "bpe",
    vocab_size: int | None = None,
    val_fraction: float = 0.1,
    test_fraction: float = 0.0,
    max_documents: int | None = None,
    encoding: str = "utf-8",
    text_field: str = "text",
) -> dict[str, Any]:
    """Tokenizes text into a new folder that :class:`~litrig.datamodules.TokenFiles` reads. Returns its meta.json.

    Args:
        inputs: Files, folders, globs or URLs such as hf://datasets/allenai/c4/en/c4-train.0000*.json.gz.
        out: The folder to make. It appears whole or not at all.
        tokenizer: char, bpe (trained on the training split), a tokenizer file or a Hub name.
        vocab_size: The most tokens that bpe may have; 4096 by default.
        val_fraction: The share of the characters that is held out for validation, just before the test split.
        test_fraction: The share of the characters that is held out for testing, at the very end.
        max_documents: Stop after this many documents: text files, JSON lines or Parquet rows.
        encoding: The encoding of text and JSON Lines files.
        text_field: The JSON field or Parquet column that has the text.
    """
    folder = new_folder(out)
    check_fractions(val_fraction, test_fraction)
    require_positive("", max_documents=max_documents)
    if vocab_size is not None:
        require(tokenizer == "bpe", "--vocab_size applies only to --tokenizer bpe. Leave it out.")
        require(vocab_size > 256, "--vocab_size must be at least 257: the 256 bytes and a separator.")
    text_encoding(encoding)  # refuses an unknown one
    files = list_files(inputs, is_text_file, KINDS)
    if isinstance(tokenizer, str) and tokenizer not in ("char", "bpe"):
        tokenizer = Tokenizer.find(tokenizer)

    with atomic_folder(folder) as partial, tempfile.TemporaryFile(dir=partial) as spool_file:
        spool = _Spool(spool_file, track_alphabet=tokenizer == "char")
        _fill(spool, files, encoding, text_field, max_documents)
        split_ends = _split_ends(spool.characters, val_fraction, test_fraction)
        if spool.alphabet is not None:
            ids = {character: index for index, character in enumerate(sorted(spool.alphabet))}
            tokenizer = Tokenizer.of_characters(ids, separator=spool.documents > 1)
        elif not isinstance(tokenizer, Tokenizer):
            say("Training the BPE tokenizer.")
            tokenizer = Tokenizer.train_bpe(_bpe_sample(spool, split_ends), vocab_size or DEFAULT_BPE_SIZE)
        tokens = _write_tokens(spool, split_ends, tokenizer, partial)
        return write_description(
            partial, KIND, tokenizer, documents=spool.documents, characters=spool.characters, tokens=tokens
        )


def _progress(label: str, total: int | None = None) -> tqdm:
    return tqdm(desc=label, total=total, unit=" chars", unit_scale=True, leave=False, delay=1, disable=None)


def _fill(spool: _Spool, files: list[str], encoding: str, text_field: str, max_documents: int | None) -> None:
    """Reads the files into the spool, and warns about the empty ones."""
    empty = []
    with _progress("Reading") as bar:
        for number, name in enumerate(files, start=1):
            if spool.documents == max_documents:
                break
            bar.set_postfix_str(f"file {number} of {len(files)}", refresh=False)
            before = spool.characters
            for piece, begins_document in read_pieces(name, encoding, text_field):
                if begins_document and spool.documents == max_documents:
                    break
                spool.add(piece, begins_document)
                bar.update(len(piece))
            if spool.characters == before:
                empty.append(name)
    names = ", ".join(empty[:5]) + (f" and {len(empty) - 5} more" if len(empty) > 5 else "")
    require(spool.characters, f"{names} {'is' if len(empty) == 1 else 'are'} empty. Give a file with text in it.")
    if empty:
        warn(f"Skipped, because empty: {names}.")


def _split_ends(characters: int, val_fraction: float, test_fraction: float) -> dict[str, int]:
    """Returns the character at which each split ends. A split with a fraction of 0 is left out."""
    fractions = {"train": 1 - val_fraction - test_fraction, "val": val_fraction, "test": test_fraction}
    ends = {}
    start = 0
    cumulative = 0.0
    for split, fraction in fractions.items():
        if fraction:
            cumulative += fraction
            # Rounding lets the fractions add up to exactly 1.
            ends[split] = int(round(cumulative, 9) * characters)
            require(ends[split] > start, f"The text has {characters} characters, too few for a {split} split.")
            start = ends[split]
    return ends


def _bpe_sample(spool: _Spool, split_ends: dict[str, int]) -> Iterator[str]:
    documents = 0
    characters = 0
    for piece in spool.pieces(split_ends):
        documents += piece.begins_document
        if piece.split != "train" or documents > BPE_DOCUMENTS or characters >= BPE_CHARACTERS:
            return
        characters += len(piece.text)
        yield piece.text


def _batches(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    """Groups pieces, so that the tokenizer can work in parallel within bounded memory."""
    batch = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _write_tokens(spool: _Spool, split_ends: dict[str, int], tokenizer: Tokenizer, folder: Path) -> dict[str, int]:
    """Writes SPLIT.bin for each split, and returns their token counts."""
    counts: Counter[str] = Counter()
    needs_newline = tokenizer.separator is None and spool.documents > 1
    separator_ids = tokenizer.encode("\n") if needs_newline else [tokenizer.separator]
    with _progress("Tokenizing", spool.characters) as bar:
        for split, pieces in groupby(spool.pieces(split_ends), key=lambda piece: piece.split):
            with (folder / f"{split}.bin").open("wb") as file:
                for batch in _batches(pieces):
                    encoded = tokenizer.encode_all([piece.text for piece in batch])
                    for piece, ids in zip(batch, encoded, strict=True):
                        is_first_piece = not counts
                        if piece.begins_document and not is_first_piece:
                            ids = np.concatenate([separator_ids, ids])
                        file.write(ids.astype(id_type(tokenizer)).tobytes())
                        counts[split] += len(ids)
                        bar.update(len(piece.text))
    return dict(counts)
