"""Tokenizes text into a folder of token files.

The text is first spooled to disk. Its length then fixes where the splits begin, so that a tokenizer can be trained on
the training split alone, in constant memory and with one download.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ....core.errors import require, require_positive
from ....core.files import atomic_folder
from ....core.messages import say
from ....core.run.folder import StrPath
from ....core.tokenizer import Tokenizer
from ...tokens.layouts import KIND
from ..corpora import find_corpora, note_marker
from ..sources import as_names, list_files, new_folder, text_encoding
from ..splits import Part, check_fractions, held_out_ends
from ..token_folder import id_type, write_description
from .documents import KINDS, is_text_file
from .spool import Piece, Spool, progress

# BPE is trained on the start of the training split, up to both limits: one document may be of any size.
BPE_DOCUMENTS = 100_000
BPE_CHARACTERS = 256_000_000
DEFAULT_BPE_SIZE = 4096
#: A folder's files that are all shorter than this are the documents of one corpus.
_SMALLEST_CORPUS = 1000
_BATCH_CHARACTERS = 1 << 19
_BATCH_PIECES = 4096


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
    markers: bool = False,
    text_rules: Literal[1, 2] = 2,
) -> dict[str, Any]:
    """Tokenizes text into a new folder that :class:`~litrig.datamodules.TokenFiles` reads. Returns its meta.json.

    Args:
        inputs: Files, folders, globs or URLs such as hf://datasets/allenai/c4/en/c4-train.0000*.json.gz.
        out: The folder to make. It appears whole or not at all.
        tokenizer: char, bpe (trained on the training split), a tokenizer file or a Hub name.
        vocab_size: The most tokens that bpe may have; 4096 by default.
        val_fraction: The share of each file's characters that is held out for validation, just before the test split.
        test_fraction: The share of each file's characters that is held out for testing, at its very end.
        max_documents: Stop after this many documents: text files, JSON lines or Parquet rows.
        encoding: The encoding of text and JSON Lines files.
        text_field: The JSON field or Parquet column that has the text.
        markers: Read a control token's name in the text, such as <|endoftext|>, as that token.
        text_rules: 1 holds out the end of the last file alone, reads markers, and picks the separator by its name.
    """
    folder = new_folder(out)
    check_fractions(val_fraction, test_fraction)
    require_positive("", max_documents=max_documents)
    if vocab_size is not None:
        require(tokenizer == "bpe", "--vocab_size applies only to --tokenizer bpe. Leave it out.")
        require(vocab_size > 256, "--vocab_size must be at least 257: the 256 bytes and a separator.")
    text_encoding(encoding)  # refuses an unknown one
    require(text_rules in (1, 2), "--text_rules must be 1 or 2.")
    corpora = (
        find_corpora(inputs, is_text_file, KINDS) if text_rules == 2 else {"": list_files(inputs, is_text_file, KINDS)}
    )
    if isinstance(tokenizer, str) and tokenizer not in ("char", "bpe"):
        tokenizer = Tokenizer.find(tokenizer)

    with atomic_folder(folder) as partial, tempfile.TemporaryFile(dir=partial) as spool_file:
        spool = Spool(spool_file, track_alphabet=tokenizer == "char")
        sizes = spool.fill(corpora, encoding, text_field, max_documents)
        is_one_corpus = len(as_names(inputs)) == 1 and max(map(sum, sizes.values())) < _SMALLEST_CORPUS
        if text_rules == 1 or is_one_corpus:
            sizes = {"": [spool.characters]}
        parts = held_out_ends(sizes, val_fraction, test_fraction)
        for split, fraction in {"train": 1, "val": val_fraction, "test": test_fraction}.items():
            has_split = any(part.split == split for part in parts)
            require(
                has_split or not fraction, f"The text has {spool.characters} characters, too few for a {split} split."
            )
        if spool.alphabet is not None:
            ids = {character: index for index, character in enumerate(sorted(spool.alphabet))}
            tokenizer = Tokenizer.of_characters(ids, separator=spool.documents > 1 or markers)
        elif not isinstance(tokenizer, Tokenizer):
            say("Training the BPE tokenizer.")
            tokenizer = Tokenizer.train_bpe(_bpe_sample(spool, parts), vocab_size or DEFAULT_BPE_SIZE)
        usage = {} if text_rules == 1 else {"separator": tokenizer.separator, "markers": markers}
        tokenizer = Tokenizer.stored(tokenizer.definition, usage)
        counts = _write_tokens(spool, parts, tokenizer, partial)
        contents = {"documents": spool.documents, "characters": spool.characters, **tokenizer.usage}
        contents["tokens"] = dict(sum(counts.values(), Counter()))
        if (stretches := sum(part.split == "train" for part in parts)) > 1:
            contents["stretches"] = stretches
        if len(counts) > 1:
            contents["corpora"] = {name: dict(by_split) for name, by_split in counts.items()}
        return write_description(partial, KIND, tokenizer, **contents)


def _bpe_sample(spool: Spool, parts: list[Part]) -> Iterator[str]:
    """Yields the start of each corpus's training text. The corpora share the limits equally."""
    corpus_count = len({part.corpus for part in parts})
    documents: Counter[str] = Counter()
    characters: Counter[str] = Counter()
    for piece in spool.pieces(parts):
        corpus = piece.part.corpus
        documents[corpus] += piece.begins_document
        if documents[corpus] > BPE_DOCUMENTS / corpus_count or characters[corpus] >= BPE_CHARACTERS / corpus_count:
            if corpus == parts[-1].corpus:
                return
        elif piece.part.split == "train":
            characters[corpus] += len(piece.text)
            yield piece.text


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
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


def _write_tokens(spool: Spool, parts: list[Part], tokenizer: Tokenizer, folder: Path) -> dict[str, Counter[str]]:
    """Writes SPLIT.bin for each split, and returns the token counts by corpus and split."""
    counts: dict[str, Counter[str]] = {part.corpus: Counter() for part in parts}
    needs_newline = tokenizer.separator is None and spool.documents > 1
    separator_ids = tokenizer.encode("\n") if needs_newline else [tokenizer.separator]
    latest_parts: dict[str, Part] = {}
    marker = None
    with progress("Tokenizing", spool.characters) as bar, ExitStack() as stack:
        splits = {part.split for part in parts}
        files = {split: stack.enter_context((folder / f"{split}.bin").open("wb")) for split in splits}
        for batch in _batches(spool.pieces(parts)):
            for piece, ids in zip(batch, tokenizer.encode_all([piece.text for piece in batch]), strict=True):
                corpus, split, _ = piece.part
                follows_other_text = latest_parts.get(split, piece.part) != piece.part
                if follows_other_text or (piece.begins_document and latest_parts):
                    ids = np.concatenate([separator_ids, ids])
                latest_parts[split] = piece.part
                files[split].write(ids.astype(id_type(tokenizer)).tobytes())
                counts[corpus][split] += len(ids)
                marker = marker or tokenizer.marker_in(piece.text)
                bar.update(len(piece.text))
    if marker and not tokenizer.markers:
        note_marker(marker)
    return counts
