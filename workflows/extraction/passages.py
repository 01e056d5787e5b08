"""Lists the input files, and reads them as passages that fit the model and know where they are from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import require
from ...core.run.folder import StrPath, shown
from ...core.tokenizer import Tokenizer
from ...core.triples import Extracted
from ...datamodules.prepare.graphs.chunks import passage_spans
from ...datamodules.prepare.graphs.corpora import MAX_SOURCE_BYTES
from ...datamodules.prepare.graphs.python_facts import source_text
from ...datamodules.prepare.sources import Skipped, is_url, list_files, plain_name, read_bytes, suffix_of
from ...datamodules.prepare.text.documents import KINDS, Piece, has_records, is_text_file, numbered_pieces
from .prose import paragraphs, sentences_around

_TEXT_FIELDS = ("text", "sent", "sentence")
#: How far a line of code is followed beyond its passage. A generated file may be one line.
_MAX_OVERHANG_CHARACTERS = 200


@dataclass(frozen=True)
class Passage:
    """A text that fits the model. This base class is for a whole record."""

    source: str
    line: int
    text: str

    def evidence(self, triple: Extracted) -> tuple[int, str]:
        """Returns the number of the line that states a triple of this passage, and the words that do."""
        return self.line, self.text.strip()

    def _sentences_of(self, triple: Extracted) -> tuple[int, int]:
        positions = (*triple.head_span, *triple.tail_span)
        return sentences_around(self.text, min(positions), max(positions))


class _PartOfRecord(Passage):
    def evidence(self, triple: Extracted) -> tuple[int, str]:
        start, end = self._sentences_of(triple)
        return self.line, self.text[start:end]


@dataclass(frozen=True)
class _Prose(Passage):
    #: The text before its line ends became blanks.
    wrapped: str

    def evidence(self, triple: Extracted) -> tuple[int, str]:
        start, end = self._sentences_of(triple)
        return self.line + self.wrapped.count("\n", 0, start), self.text[start:end]


@dataclass(frozen=True)
class _Code(Passage):
    #: What the passage lacks of its first line and of its last.
    before: str
    after: str

    def evidence(self, triple: Extracted) -> tuple[int, str]:
        index = self.text.count("\n", 0, triple.tail_span[0])
        return self.line + index, (self.before + self.text + self.after).split("\n")[index].strip()


def _is_python(name: str) -> bool:
    return suffix_of(name) == ".py"


def check_inputs(inputs: StrPath | Sequence[StrPath]) -> None:
    """Refuses inputs that no model could read."""
    files = list_files(inputs, lambda name: _is_python(name) or is_text_file(name), f".py, {KINDS}")
    require(files, "Give the files to read.")


def _source_names(files: Sequence[str]) -> Iterator[str]:
    """Yields the name by which a user knows each file."""
    seen: Counter[str] = Counter()
    for file in files:
        name = plain_name(file) if is_url(file) else shown(Path(file))
        name = name.encode(errors="backslashreplace").decode()  # a file's name need not be valid UTF-8
        seen[name] += 1
        # Two URLs may differ only in the query, which is left out since it may hold credentials.
        yield name if seen[name] == 1 else f"{name} ({seen[name]})"


class Reader:
    """Reads text files, or Python source for a model that ``reads_code``, one passage at a time."""

    def __init__(
        self,
        inputs: StrPath | Sequence[StrPath],
        tokenizer: Tokenizer,
        reads_code: bool,
        text_field: str | None,
        encoding: str,
    ) -> None:
        self._tokenizer = tokenizer
        self._reads_code = reads_code
        self._text_fields = (text_field,) if text_field else _TEXT_FIELDS
        self._encoding = encoding
        self.skipped = Skipped()
        trained_on = f"The model was trained on {'Python source' if reads_code else 'text'}, and reads only that."
        wanted, kinds = (_is_python, ".py") if reads_code else (is_text_file, KINDS)
        files = list_files(inputs, wanted, kinds, f" {trained_on}")
        #: Each file by its name in the results.
        self.files = dict(zip(_source_names(files), files, strict=True))
        for source, file in self.files.items():
            is_code = suffix_of(file) in (".py", ".pyi")
            require(is_code == reads_code, f"{source} is {'' if is_code else 'not '}Python source. {trained_on}")

    def passages(self, source: str) -> Iterator[Passage]:
        if self._reads_code:
            return self._code(source)
        return self._records(source) if has_records(self.files[source]) else self._prose(source)

    def _pieces(self, source: str) -> Iterator[Piece]:
        return numbered_pieces(self.files[source], self._encoding, self._text_fields, "--encoding")

    def _records(self, source: str) -> Iterator[Passage]:
        for text, begins_record, line in self._pieces(source):
            spans = self._spans(text)
            kind = Passage if begins_record and len(spans) == 1 else _PartOfRecord
            yield from (kind(source, line, text[start:end]) for start, end in spans)

    def _prose(self, source: str) -> Iterator[Passage]:
        texts = (piece.text for piece in self._pieces(source))
        for first_line, wrapped in paragraphs(texts, is_markdown=suffix_of(self.files[source]) == ".md"):
            text = wrapped.replace("\n", " ")
            for start, end in self._spans(text):
                yield _Prose(source, first_line + wrapped.count("\n", 0, start), text[start:end], wrapped[start:end])

    def _spans(self, text: str) -> list[tuple[int, int]]:
        """Returns the ranges of the passages that are not blank."""
        return [(start, end) for start, end in passage_spans(text, self._tokenizer) if text[start:end].strip()]

    def _code(self, source: str) -> Iterator[Passage]:
        text = ""
        with self.skipped.on_error(source):
            text = source_text(read_bytes(self.files[source], MAX_SOURCE_BYTES))
        line, counted_to = 1, 0
        for start, end in self._spans(text):
            line += text.count("\n", counted_to, start)
            counted_to = start
            before = text[max(0, start - _MAX_OVERHANG_CHARACTERS) : start].rpartition("\n")[2]
            after = text[end : end + _MAX_OVERHANG_CHARACTERS].partition("\n")[0]
            yield _Code(source, line, text[start:end], before, after)
