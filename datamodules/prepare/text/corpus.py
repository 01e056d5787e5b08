"""Text to token files.

The text is first spooled to disk. Its length then fixes where the splits begin, so that a tokenizer can be trained on
the training split alone, in constant memory and with one download.
"""

import struct
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import IO, Any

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

BPE_DOCUMENTS = 100_000
# One file may be one document of any size.
BPE_CHARACTERS = 256_000_000
DEFAULT_BPE_SIZE = 4096
_BATCH_CHARACTERS = 1 << 19
_BATCH_PIECES = 4096
_RECORD = struct.Struct("<I?")


class _Spool:
    """The corpus as a file of pieces, with the counts that only a whole pass can give."""

    def __init__(self, file: IO[bytes], track_alphabet: bool) -> None:
        self._file = file
        self.documents = self.characters = 0
        self.alphabet: set[str] | None = set() if track_alphabet else None

    def add(self, piece: str, begins_document: bool) -> None:
        data = piece.encode()
        self._file.write(_RECORD.pack(len(data), begins_document) + data)
        self.documents += begins_document
        self.characters += len(piece)
        if self.alphabet is not None:
            self.alphabet.update(piece)

    def pieces(self, ends: dict[str, int]) -> Iterator[tuple[str, str, bool]]:
        """(split, piece, begins a document), given the character at which each split ends."""
        self._file.seek(0)
        position = 0
        while header := self._file.read(_RECORD.size):
            size, begins_document = _RECORD.unpack(header)
            piece = self._file.read(size).decode()
            for split, end in ends.items():
                if piece and position < end:
                    part, piece = piece[: end - position], piece[end - position :]
                    yield split, part, begins_document
                    position, begins_document = position + len(part), False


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
    """Tokenize text into a new folder that :class:`~litrig.datamodules.TokenFiles` reads; returns its meta.json.

    Args:
        inputs: Files, folders, globs or URLs such as hf://datasets/allenai/c4/en/c4-train.0000*.json.gz.
        out: The folder to make. It appears whole or not at all.
        tokenizer: char, bpe (trained on the training split), a tokenizer file or a Hub name.
        vocab_size: The most tokens that bpe may have; 4096 by default.
        val_fraction: The share of the characters that is held out for validation, just before the test split.
        test_fraction: The share of the characters that is held out for testing, at the very end.
        max_documents: Stop after this many documents: text files, JSON lines or Parquet rows.
        encoding: Encoding of text and JSON Lines files.
        text_field: The JSON field or Parquet column that has the text.
    """
    folder = new_folder(out)
    _check_options(tokenizer, vocab_size, val_fraction, test_fraction, max_documents, encoding)
    files = list_files(inputs, is_text_file, KINDS)
    if isinstance(tokenizer, str) and tokenizer not in ("char", "bpe"):
        tokenizer = Tokenizer.find(tokenizer)

    with atomic_folder(folder) as partial, tempfile.TemporaryFile(dir=partial) as spool_file:
        spool = _Spool(spool_file, track_alphabet=tokenizer == "char")
        _fill(spool, files, encoding, text_field, max_documents)
        ends = _split_ends(spool.characters, val_fraction, test_fraction)
        if spool.alphabet is not None:
            ids = {character: index for index, character in enumerate(sorted(spool.alphabet))}
            tokenizer = Tokenizer.of_characters(ids, separator=spool.documents > 1)
        elif not isinstance(tokenizer, Tokenizer):
            say("Training the BPE tokenizer.")
            tokenizer = Tokenizer.train_bpe(_bpe_sample(spool, ends), vocab_size or DEFAULT_BPE_SIZE)
        counts = {"documents": spool.documents, "characters": spool.characters}
        tokens = _write_tokens(spool, ends, tokenizer, partial)
        return write_description(partial, KIND, tokenizer, **counts, tokens=tokens)


def _check_options(
    tokenizer: object, vocab_size: int | None, val: float, test: float, max_documents: int | None, encoding: str
) -> None:
    check_fractions(val, test)
    require_positive("", max_documents=max_documents)
    if vocab_size is not None:
        require(tokenizer == "bpe", "--vocab_size applies only to --tokenizer bpe. Leave it out.")
        require(vocab_size > 256, "--vocab_size must be at least 257: the 256 bytes and a separator.")
    text_encoding(encoding)


def _progress(label: str, total: int | None = None) -> tqdm:
    return tqdm(desc=label, total=total, unit=" chars", unit_scale=True, leave=False, delay=1, disable=None)


def _fill(spool: _Spool, files: list[str], encoding: str, text_field: str, max_documents: int | None) -> None:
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
    shares = {"train": 1 - val_fraction - test_fraction, "val": val_fraction, "test": test_fraction}
    ends, start, total = {}, 0, 0.0
    for split, share in shares.items():
        if share:
            total += share
            ends[split] = int(round(total, 9) * characters)
            require(ends[split] > start, f"The text has {characters} characters, too few for a {split} split.")
            start = ends[split]
    return ends


def _bpe_sample(spool: _Spool, ends: dict[str, int]) -> Iterator[str]:
    documents = characters = 0
    for split, piece, begins_document in spool.pieces(ends):
        documents += begins_document
        if split != "train" or documents > BPE_DOCUMENTS or characters >= BPE_CHARACTERS:
            return
        characters += len(piece)
        yield piece


def _batches(pieces: Iterator[tuple[str, str, bool]]) -> Iterator[list[tuple[str, str, bool]]]:
    batch, characters = [], 0
    for item in pieces:
        batch.append(item)
        characters += len(item[1])
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _write_tokens(spool: _Spool, ends: dict[str, int], tokenizer: Tokenizer, folder: Path) -> dict[str, int]:
    counts: Counter[str] = Counter()
    between = tokenizer.encode("\n") if tokenizer.separator is None and spool.documents > 1 else [tokenizer.separator]
    with _progress("Tokenizing", spool.characters) as bar:
        for split, pieces in groupby(spool.pieces(ends), key=lambda item: item[0]):
            with (folder / f"{split}.bin").open("wb") as file:
                for batch in _batches(pieces):
                    encoded = tokenizer.encode_all([piece for _, piece, _ in batch])
                    for (_, piece, begins_document), ids in zip(batch, encoded, strict=True):
                        if begins_document and counts:
                            ids = np.concatenate([between, ids])
                        file.write(ids.astype(id_type(tokenizer)).tobytes())
                        counts[split] += len(ids)
                        bar.update(len(piece))
    return dict(counts)
