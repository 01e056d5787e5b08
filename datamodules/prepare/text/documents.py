"""Streams the documents of a text, JSON Lines or Parquet file, in pieces of bounded size."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.core import url_to_fs

from ....core.errors import UserError, first_line, require
from ..sources import is_gzipped, suffix_of, text_encoding

KINDS = ".txt, .md, .jsonl or .parquet"
PIECE_CHARACTERS = 1 << 16
_JSON_LINES = (".jsonl", ".ndjson", ".json")
# Matches up to the whitespace before the last word. Tokenizers join that to the word, so a cut there changes no token.
_LAST_WORD_START = re.compile(r".*\S(?=[ \n]\S)", re.DOTALL)

#: A document is streamed as pieces of text.
Document = Iterator[str]


class Piece(NamedTuple):
    text: str
    begins_document: bool
    #: The line of its JSON record or the number of its Parquet row, from 1. It is 1 throughout a plain text file.
    record: int


def is_text_file(name: str) -> bool:
    """Returns whether to take a file that is found in a folder. A plain .json there is usually metadata."""
    known = suffix_of(name) in (".txt", ".md", ".parquet", *_JSON_LINES)
    return known and not name.lower().endswith(".json")


def has_records(name: str) -> bool:
    return suffix_of(name) in (".parquet", *_JSON_LINES)


def read_pieces(name: str, encoding: str, text_field: str) -> Iterator[tuple[str, bool]]:
    """Yields each piece of a file's text, and whether it begins a document. A plain text file is one document."""
    for piece in numbered_pieces(name, encoding, [text_field], "--encoding in prepare or --data.encoding in fit"):
        yield piece.text, piece.begins_document


def numbered_pieces(name: str, encoding: str, text_fields: Sequence[str], encoding_option: str) -> Iterator[Piece]:
    """Yields each piece of a file's text. A record's text is in the first of ``text_fields`` that it has."""
    try:
        for record, document in _documents(name, encoding, text_fields):
            for number, piece in enumerate(document):
                # NUL is valid UTF-8, so this is the only sign of UTF-16 with no byte order mark, or of a binary file.
                if "\0" in piece and not has_records(name):
                    raise UnicodeError("it has NUL characters")
                yield Piece(piece, number == 0, record)
    except UnicodeError as error:
        cause = error.reason if isinstance(error, UnicodeDecodeError) else error
        raise UserError(
            f"{name} is not {encoding} text ({cause}). Give its encoding, such as cp1252 or utf-16, with "
            f"{encoding_option}."
        ) from error
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"Cannot read {name}: {first_line(error)}.") from error


def _documents(name: str, encoding: str, text_fields: Sequence[str]) -> Iterator[tuple[int, Document]]:
    system, path = url_to_fs(name)
    with contextlib.ExitStack() as stack:
        binary = stack.enter_context(system.open(path, "rb"))
        if is_gzipped(name):
            binary = stack.enter_context(gzip.open(binary))
        if suffix_of(name) == ".parquet":
            texts = _parquet_texts(binary, name, text_fields)
        else:
            file = io.TextIOWrapper(binary, text_encoding(encoding))
            if suffix_of(name) not in _JSON_LINES:
                yield 1, _pieces(file)
                return
            texts = _json_texts(file, name, text_fields)
        for record, text in texts:
            yield record, _pieces(io.StringIO(text, newline=None))


def _pieces(file: IO[str]) -> Document:
    """Yields a text in pieces of about PIECE_CHARACTERS, cut between words."""
    rest = ""
    while chunk := file.read(PIECE_CHARACTERS):
        rest += chunk
        if len(rest) >= PIECE_CHARACTERS:
            match = _LAST_WORD_START.match(rest)
            cut = match.end() if match else len(rest)
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest


def _find_field(names: Iterable[str], text_fields: Sequence[str], where: str) -> str:
    """Returns the first of ``text_fields`` that is among ``names``, if need be in another letter case."""
    names = list(names)
    for text_field in text_fields:
        if text_field in names:
            return text_field
        alike = [name for name in names if name.strip().lower() == text_field.lower()]
        if len(alike) == 1:
            return alike[0]
    raise UserError(
        f"{where} has no field {text_fields[0]!r}, only {', '.join(map(repr, names)) or 'none'}. "
        "Name the one with the text with --text_field."
    )


def _json_texts(file: IO[str], name: str, text_fields: Sequence[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file, start=1):
        if not line.strip():
            continue
        where = f"Line {number} of {name}"
        try:
            record = json.loads(line)
        except ValueError as error:
            raise UserError(f"{where} is not JSON ({first_line(error)}). Give one JSON object a line.") from error
        require(isinstance(record, dict), f"{where} is not a JSON object. Give one JSON object a line.")
        field = _find_field(record, text_fields, where)
        text = record[field]
        require(isinstance(text, str | None), f"{where}: {field!r} is not text. Name another with --text_field.")
        if text:
            # Scraped JSON has halves of surrogate pairs, which no encoding can store.
            yield number, text.encode(errors="replace").decode()


def _parquet_texts(file: IO[bytes], name: str, text_fields: Sequence[str]) -> Iterator[tuple[int, str]]:
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    column = _find_field(table.schema_arrow.names, text_fields, name)
    texts = (text for batch in table.iter_batches(256, columns=[column]) for text in batch.column(0).to_pylist())
    for number, text in enumerate(texts, start=1):
        require(isinstance(text, str | None), f"{name}: {column!r} is not text. Name another with --text_field.")
        if text:
            yield number, text
