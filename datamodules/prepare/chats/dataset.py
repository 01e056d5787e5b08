"""Writes chats and texts as a folder of examples."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from ....core.errors import UserError, require
from ....core.files import atomic_folder
from ....core.language.chat import ChatTemplate, Message, is_answer
from ....core.messages import counted, say, warn
from ....core.run.folder import StrPath
from ...examples.store import EXAMPLE, KIND, SCORED, SPLITS, TABLE, TOKENS
from ..corpora import find_split_corpora, note_marker
from ..sources import new_folder, plain_name, suffix_of, text_encoding
from ..splits import check_fractions
from ..text.documents import read_pieces
from ..token_folder import id_type, write_description
from .division import chat_keys, divide
from .records import KINDS, TEXT_SUFFIXES, Record, is_chat_file, read_records
from .shapes import understand

_PLACES_SHOWN = 5


def prepare_chats(
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    tokenizer: str | ChatTemplate,
    revision: str | None = None,
    val_fraction: float = 0.1,
    test_fraction: float = 0.0,
    encoding: str = "utf-8",
    markers: bool = False,
) -> dict[str, Any]:
    """Tokenizes chats and texts into a new folder for :class:`~litrig.datamodules.ExampleFiles`. Returns its meta.json.

    Args:
        inputs: Files, folders, globs or URLs.
        out: The folder to make. It appears whole or not at all.
        tokenizer: The pretrained model whose tokenizer and chat template to use: a Hub name or a folder.
        revision: That model's branch, tag or commit on the Hub.
        val_fraction: The share of each corpus that is held out for validation, unless files are named as that split.
            With 1, all of the data is that split.
        test_fraction: The same for testing.
        encoding: The encoding of text, JSON and CSV files.
        markers: Read a control token's name in the data, such as <|im_end|>, as that token.
    """
    folder = new_folder(out)
    text_encoding(encoding)  # refuses an unknown one
    corpora, named_splits = find_split_corpora(inputs, is_chat_file, KINDS)
    named_splits, fractions = _settle_splits(corpora, named_splits, {"val": val_fraction, "test": test_fraction})
    template = tokenizer if isinstance(tokenizer, ChatTemplate) else ChatTemplate.load(str(tokenizer), revision)
    with atomic_folder(folder) as partial:
        with ExitStack() as stack:
            tokens, scored = (stack.enter_context((partial / name).open("wb")) for name in (TOKENS, SCORED))
            bar = stack.enter_context(tqdm(desc="Tokenizing", unit=" examples", leave=False, delay=1, disable=None))
            writer = _Writer(template, markers, tokens, scored, bar)
            for corpus, names in enumerate(corpora.values()):
                for name in names:
                    writer.add_file(name, corpus, named_splits.get(name, "train"), encoding)
        writer.report()
        table = divide(np.frombuffer(writer.table, EXAMPLE).copy(), np.array(writer.keys).reshape(-1, 2), fractions)
        table.tofile(partial / TABLE)
        by_split = {split: rows for number, split in enumerate(SPLITS) if len(rows := table[table["split"] == number])}
        has_chats = not table["is_text"].all()
        if has_chats and not template.is_own:
            say("The model has no chat template. Its turns are written as lines that begin with User: and Assistant:.")
        return write_description(
            partial,
            KIND,
            template.tokenizer,
            separator=template.tokenizer.separator,
            markers=markers,
            start_ids=template.start_ids,
            chat_template=template.text if has_chats else None,
            corpora=list(corpora),
            sources=writer.sources,
            examples={split: len(rows) for split, rows in by_split.items()},
            tokens={split: int(rows["length"].sum()) for split, rows in by_split.items()},
        )


def _settle_splits(
    corpora: dict[str, list[str]], named: dict[str, str], fractions: dict[str, float]
) -> tuple[dict[str, str], dict[str, float]]:
    """Returns the splits that whole files are in, and the shares that are still to be taken from the training files."""
    for split, share in fractions.items():
        if share == 1:
            return {file: split for files in corpora.values() for file in files}, dict.fromkeys(fractions, 0.0)
    check_fractions(fractions["val"], fractions["test"])
    if held_out := [f"{_file_name(file)} ({split})" for file, split in named.items() if split != "train"]:
        say(f"Held out, as their names or folders say: {_listed(held_out)}.")
    return named, {split: 0.0 if split in named.values() else share for split, share in fractions.items()}


def _file_name(source: str) -> str:
    return PurePosixPath(plain_name(source)).name


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _PLACES_SHOWN
    return ", ".join(names[:_PLACES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


class _Writer:
    """Appends each example's tokens to the files, and keeps its row of the table."""

    def __init__(self, template: ChatTemplate, markers: bool, tokens: IO[bytes], scored: IO[bytes], bar: tqdm) -> None:
        self._template = template
        self._markers = markers
        self._tokens = tokens
        self._scored = scored
        self._bar = bar
        self.table = bytearray()
        #: For each row, the two ``chat_keys``.
        self.keys = array("Q")
        #: For each file, its name and what its examples' numbers count.
        self.sources: list[dict[str, str]] = []
        self._written = 0
        #: The source, the corpus and the split of the file that is being read.
        self._place = (0, 0, 0)
        self._marker: str | None = None
        self._faults: list[str] = []
        self._without_answer: list[str] = []
        self._shortened: list[str] = []
        self._ignored: set[str] = set()

    def add_file(self, name: str, corpus: int, split: str, encoding: str) -> None:
        source = {"name": _file_name(name), "unit": "Line"}
        self.sources.append(source)
        self._place = (len(self.sources) - 1, corpus, SPLITS.index(split))
        rows_before = len(self.keys)
        if suffix_of(name) in TEXT_SUFFIXES:
            self._add_text((piece for piece, _ in read_pieces(name, encoding, "text")), 1)
        else:
            for record in read_records(name, encoding):
                source["unit"] = record.unit
                self._add_record(record, f"{record.unit} {record.number} of {name}")
        if len(self.keys) == rows_before and not self._faults:
            warn(f"{name} has no example.")

    def _add_record(self, record: Record, where: str) -> None:
        try:
            if isinstance(record.value, UserError):
                raise record.value
            content = understand(record.value, self._ignored)
            if isinstance(content, str) and content:
                self._add_text([content], record.number)
            elif isinstance(content, list) and any(map(is_answer, content)):
                self._add_chat(content, record.number, where)
            else:
                self._without_answer.append(where)
        except UserError as error:
            self._faults.append(f"{where}: {error}")
            require(len(self._faults) < _PLACES_SHOWN, "\n".join([*self._faults, "There may be more."]))

    def _add_chat(self, messages: list[Message], number: int, where: str) -> None:
        self._marker = self._marker or next(filter(None, map(self._template.marker_in, messages)), None)
        encoded = self._template.encode(messages, self._markers)
        self._add([(encoded.ids, encoded.scored)], number, chat_keys(messages))
        if not encoded.is_whole:
            self._shortened.append(where)

    def _add_text(self, pieces: Iterable[str], number: int) -> None:
        tokenizer = self._template.tokenizer

        def encoded() -> Iterator[np.ndarray]:
            piece = None
            for piece in pieces:
                self._marker = self._marker or tokenizer.marker_in(piece)
                yield tokenizer.encode(piece, self._markers)
            if piece is not None:
                yield np.array([tokenizer.separator])

        self._add(((ids, np.ones(len(ids), dtype=bool)) for ids in encoded()), number, None)

    def _add(self, parts: Iterable[tuple[np.ndarray, np.ndarray]], number: int, keys: tuple[int, int] | None) -> None:
        """Writes one example from its ids and their marks. A text has no ``keys``."""
        start = self._written
        for ids, scored in parts:
            self._tokens.write(ids.astype(id_type(self._template.tokenizer)).tobytes())
            self._scored.write(scored.tobytes())
            self._written += len(ids)
        if self._written > start:
            row = (start, self._written - start, number, *self._place, keys is None)
            self.table += np.array(row, EXAMPLE).tobytes()
            self.keys.extend(keys or (0, 0))
            self._bar.update()

    def report(self) -> None:
        require(not self._faults, "\n".join(self._faults))
        if places := self._without_answer:
            warn(f"Left out {counted(len(places), 'record')} with no question or no answer: {_listed(places)}.")
        if places := self._shortened:
            warn(f"The template drops or changes a message in {counted(len(places), 'chat')}: {_listed(places)}.")
        if self._ignored:
            say(f"Ignored the fields {_listed(sorted(map(repr, self._ignored)))}.")
        require(self.table, "The data has no example. Give chats that have an answer, or text.")
        if self._marker and not self._markers:
            note_marker(self._marker)
