"""Keeps a corpus in a temporary file, so that it can be read more than once with one download."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from tqdm import tqdm

from ....core.errors import require
from ....core.messages import warn
from ..splits import Part
from .documents import read_pieces

#: Comes before each piece in the spool: its size in bytes, and whether it begins a document.
_PIECE_HEADER = struct.Struct("<I?")


class Piece(NamedTuple):
    part: Part
    text: str
    begins_document: bool


def progress(label: str, total: int | None = None) -> tqdm:
    return tqdm(desc=label, total=total, unit=" chars", unit_scale=True, leave=False, delay=1, disable=None)


class Spool:
    """Counts the documents and the characters that it is given."""

    def __init__(self, file: IO[bytes], track_alphabet: bool) -> None:
        self._file = file
        self.documents = 0
        self.characters = 0
        self.alphabet: set[str] | None = set() if track_alphabet else None

    def fill(
        self, corpora: Mapping[str, Sequence[str]], encoding: str, text_field: str, max_documents: int | None
    ) -> dict[str, list[int]]:
        """Reads each corpus's files, and returns their lengths in characters. It warns about the empty ones."""
        files = [(corpus, name) for corpus, names in corpora.items() for name in names]
        sizes: dict[str, list[int]] = {}
        empty = []
        with progress("Reading") as bar:
            for number, (corpus, name) in enumerate(files, start=1):
                if self.documents == max_documents:
                    break
                bar.set_postfix_str(f"file {number} of {len(files)}", refresh=False)
                before = self.characters
                for piece, begins_document in read_pieces(name, encoding, text_field):
                    if begins_document and self.documents == max_documents:
                        break
                    self._add(piece, begins_document)
                    bar.update(len(piece))
                if self.characters == before:
                    empty.append(name)
                else:
                    sizes.setdefault(corpus, []).append(self.characters - before)
        names = ", ".join(empty[:5]) + (f" and {len(empty) - 5} more" if len(empty) > 5 else "")
        require(self.characters, f"{names} {'is' if len(empty) == 1 else 'are'} empty. Give a file with text in it.")
        if empty:
            warn(f"Skipped, because empty: {names}.")
        return sizes

    def _add(self, text: str, begins_document: bool) -> None:
        data = text.encode()
        self._file.write(_PIECE_HEADER.pack(len(data), begins_document) + data)
        self.documents += begins_document
        self.characters += len(text)
        if self.alphabet is not None:
            self.alphabet.update(text)

    def pieces(self, parts: Sequence[Part]) -> Iterator[Piece]:
        """Reads the corpus from its start. A piece that crosses the end of a part is cut there."""
        self._file.seek(0)
        position = 0
        number = 0
        while header := self._file.read(_PIECE_HEADER.size):
            size, begins_document = _PIECE_HEADER.unpack(header)
            rest = self._file.read(size).decode()
            while rest:
                room = parts[number].end - position
                text, rest = rest[:room], rest[room:]
                yield Piece(parts[number], text, begins_document)
                position += len(text)
                number += position == parts[number].end
                begins_document = False
