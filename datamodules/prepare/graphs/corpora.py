"""The three kinds of text that become graphs: Python source, text with a table of triples, and annotated sentences."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from ....core.errors import require
from ....core.triples import Triple
from ..sources import Skipped, is_url, plain_name, read_bytes
from ..text import documents
from .chunks import Chunk, Chunker, Fact
from .mentions import MentionFinder, located
from .python_facts import RELATIONS, parse, python_facts, source_text
from .sentences import read_sentences
from .text_facts import RelationNames, Triples, tail_as_text
from .writer import GraphWriter

MAX_SOURCE_BYTES = 5_000_000


class Piece(NamedTuple):
    """A text that is cut into graphs on its own."""

    text: str
    #: The line of its file at which it begins.
    line: int
    #: Those that it brings along, as head, relation and tail.
    triples: Sequence[tuple[str, str, str]] = ()


class Corpus(ABC):
    """Checks every file when it is constructed, and then writes their graphs."""

    is_code = False

    def __init__(self, files: list[str], relations: RelationNames) -> None:
        self.relations = relations
        #: The content digest of each file that is usable and not blank.
        self.digests: dict[str, str] = {}
        self.skipped = Skipped()
        self.counts: Counter[str] = Counter()
        for name in files:
            self._check_file(name)
        self.skipped.report(len(files))
        require(self.digests, "The files are empty.")
        parents = [Path(name).parent for name in files]
        self._common_folder = "" if is_url(files[0]) else os.path.commonpath(parents) + os.sep

    @abstractmethod
    def pieces(self, name: str) -> Iterator[Piece]:
        """Yields a file's text in pieces of bounded size."""

    @abstractmethod
    def _graphs(self, piece: Piece, chunker: Chunker) -> Iterator[tuple[Chunk, list[Triple]]]:
        """Yields each chunk with the triples that its own text states, and adds to ``counts``."""

    def _check_piece(self, name: str, piece: Piece) -> None:
        """Raises a UserError if the piece cannot be used."""
        return

    def _check_file(self, name: str) -> None:
        hasher = hashlib.sha256()
        is_blank = True
        for piece in self.pieces(name):
            self._check_piece(name, piece)
            hasher.update(piece.text.encode())
            is_blank &= not piece.text.strip()
        if not is_blank:
            self.digests[name] = hasher.hexdigest()[:16]

    def write(self, writer: GraphWriter) -> dict[str, Any]:
        """Writes the graphs of every file. Returns the keys that they add to meta.json."""
        chunker = Chunker(writer.tokenizer)
        for name, file_digest in tqdm(self.digests.items(), "Tying", unit=" files", leave=False, delay=1, disable=None):
            source = plain_name(name).removeprefix(self._common_folder)
            for piece in self.pieces(name):
                for chunk, triples in self._graphs(piece, chunker):
                    writer.add(chunk, source, file_digest)
                    writer.add_passage(chunk, piece.text, triples)
        return {"relations": self.relations.names, "triples": self._report(), "skipped": self.skipped}

    def _report(self) -> dict[str, int]:
        counts = self.counts
        did_not_fit = counts["all"] - counts["tied"] - counts["no_head"]
        return {"tied": counts["tied"], "no_head": counts["no_head"], "did_not_fit": did_not_fit} | {
            name: counts[name] for name in ("long_tail", "no_tail", "unknown_relation") if counts[name]
        }


class PythonCorpus(Corpus):
    """Its triples come from the syntax tree."""

    is_code = True

    def __init__(self, files: list[str], relations: list[str] | None) -> None:
        unlisted = set(RELATIONS) - set(relations or RELATIONS)
        require(
            not unlisted,
            f"Python source has the unknown relations {', '.join(sorted(unlisted))}. --relations checks, and does not "
            "filter: list them all, or leave it out.",
        )
        super().__init__(files, RelationNames(relations or RELATIONS))

    def pieces(self, name: str) -> Iterator[Piece]:
        yield Piece(source_text(read_bytes(name, MAX_SOURCE_BYTES)), line=1)

    def _check_piece(self, name: str, piece: Piece) -> None:
        parse(piece.text)

    def _check_file(self, name: str) -> None:
        # Unlike a text in the wrong encoding, this is nothing that the user can mend with an option.
        with self.skipped.on_error(name):
            super()._check_file(name)

    def _graphs(self, piece: Piece, chunker: Chunker) -> Iterator[tuple[Chunk, list[Triple]]]:
        facts = python_facts(piece.text, self.relations.names)
        attached: set[Hashable] = set()
        for chunk in chunker.chunks(piece.text, facts, attached):
            yield chunk, [self._triple(fact, piece.text, *chunk.span) for fact in chunk.stated]
        self.counts.update(all=len(facts), tied=len(attached))

    @staticmethod
    def _triple(fact: Fact, text: str, start: int, end: int) -> Triple:
        """A name recurs in code, so only the mention that follows the start of the statement counts as the tail."""
        head = [(fact.start - start, fact.end - start)] if fact.start >= start else []
        own_text = text[start:end]
        mentions = []
        position = own_text.find(fact.tail)
        while position >= 0:
            stop = position + len(fact.tail)
            is_word = not re.search(r"\w", own_text[max(0, position - 1) : position] + own_text[stop : stop + 1])
            if is_word and (position, stop) not in head:
                mentions.append((position, stop))
            position = own_text.find(fact.tail, stop)
        following = [mention for mention in mentions if mention[0] + start >= fact.stated_at]
        return Triple(text[fact.start : fact.end], fact.relation, fact.tail, head, following[:1] or mentions[-1:])


class TableCorpus(Corpus):
    """Text in which the heads of a table are looked for. A passage states the triples whose tail it has too."""

    def __init__(
        self, files: list[str], table: str, relations: list[str] | None, encoding: str, text_field: str, rules: int
    ) -> None:
        self.encoding = encoding
        self.text_field = text_field
        names = RelationNames(relations)
        self.table = Triples(table, encoding, names, rules)
        self._attached: set[Hashable] = set()
        self._with_long_tail: set[Hashable] = set()
        super().__init__(files, names)

    def pieces(self, name: str) -> Iterator[Piece]:
        line = 1
        for text, _ in documents.read_pieces(name, self.encoding, self.text_field):
            yield Piece(text, line)
            line += text.count("\n")

    def _graphs(self, piece: Piece, chunker: Chunker) -> Iterator[tuple[Chunk, list[Triple]]]:
        facts = self.table.facts(piece.text)
        self._with_long_tail.update(fact.key for fact in facts if chunker.is_too_long(fact.tail))
        for chunk in chunker.chunks(piece.text, facts, self._attached, piece.line):
            triples = _located_in(chunk, piece.text, loose=False)
            yield chunk, [triple for triple in triples if triple.head_mentions and triple.tail_mentions]

    def _report(self) -> dict[str, int]:
        self.counts = Counter(all=len(self.table.rows), tied=len(self._attached), no_head=self.table.unmentioned)
        self.counts["long_tail"] = len(self._with_long_tail - self._attached)
        return super()._report()


class SentenceCorpus(Corpus):
    """Sentences that bring their own triples. A triple belongs to its sentence alone.

    If all of it ``is_held_out``, a relation that is not among ``relations`` is no error, but a triple to be missed.
    """

    def __init__(
        self, files: list[str], relations: list[str] | None, encoding: str, text_field: str | None, is_held_out: bool
    ) -> None:
        self._known = set(relations) if relations and is_held_out else None
        self.encoding = encoding
        self.text_field = text_field
        super().__init__(files, RelationNames(relations))
        self._relation_ids = {name: index for index, name in enumerate(self.relations.names)}

    def pieces(self, name: str) -> Iterator[Piece]:
        for line, text, triples in read_sentences(name, self.encoding, self.text_field):
            yield Piece(text, line, triples)

    def _check_piece(self, name: str, piece: Piece) -> None:
        for _, relation, _ in piece.triples:
            if self._known is None or relation.lower() in self._known:
                self.relations.add(relation, f"Line {piece.line} of {name}")

    def _relation_id(self, relation: str) -> int:
        """Gives each unknown relation a negative id of its own."""
        return self._relation_ids.setdefault(relation.lower(), -len(self._relation_ids))

    def _graphs(self, piece: Piece, chunker: Chunker) -> Iterator[tuple[Chunk, list[Triple]]]:
        text = piece.text
        finder = MentionFinder(text, loose=True)
        numbered = [(head, self._relation_id(relation), tail) for head, relation, tail in piece.triples]
        triples = located(finder, [triple for triple in numbered if triple[1] >= 0])
        unknown = [Triple(*triple, [], []) for triple in dict.fromkeys(numbered) if triple[1] < 0]
        facts = [self._fact(triple, number, text) for number, triple in enumerate(triples) if triple.head_mentions]
        attached: set[Hashable] = set()
        headless = [
            Triple(one.head, one.relation, one.tail, [], []) for one in triples if not one.head_mentions
        ] + unknown
        for chunk in chunker.chunks(text, facts, attached):
            chunk.line = piece.line
            if chunk.span == (0, len(text)):
                yield chunk, triples + unknown
            else:
                yield chunk, _located_in(chunk, text, loose=True) + headless
                headless = []
        self.counts.update(all=len(triples), tied=len(attached), no_head=len(triples) - len(facts))
        self.counts["long_tail"] += sum(chunker.is_too_long(fact.tail) for fact in facts)
        self.counts["unknown_relation"] += len(unknown)
        self.counts["no_tail"] += sum(not triple.tail_mentions for triple in triples)

    @staticmethod
    def _fact(triple: Triple, number: int, text: str) -> Fact:
        """Ties a triple to the mention of its head that is nearest to its tail."""
        pairs = product(triple.head_mentions, triple.tail_mentions or [(0, 0)])
        (start, end), _ = min(pairs, key=lambda pair: abs(pair[0][0] - pair[1][0]))
        names = triple.head, triple.tail
        return Fact(start, end, triple.relation, tail_as_text(triple.tail, text), start, number, names)


def _located_in(chunk: Chunk, text: str, loose: bool) -> list[Triple]:
    """Returns the triples of a chunk's facts, with their mentions in its own text."""
    if not chunk.stated:
        return []
    named = [(fact.names_in(text), fact.relation) for fact in chunk.stated]
    finder = MentionFinder(text[slice(*chunk.span)], loose)
    return located(finder, [(head, relation, tail) for (head, tail), relation in named])
