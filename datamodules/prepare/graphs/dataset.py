"""Turns Python source, text with triples, or dense .pt files into a folder of chain graphs."""

import hashlib
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ....core.errors import UserError, require
from ....core.files import atomic_folder, digest
from ....core.messages import say, warn
from ....core.run.folder import StrPath
from ....core.tokenizer import Tokenizer
from ...graphs.store import marker_ids
from ..sources import Skipped, is_url, list_files, new_folder, plain_name, read_bytes, suffix_of
from ..splits import assign_splits, check_fractions
from ..text import documents
from .chunks import Chunker
from .dense import MAX_RELATIONS, DenseGraphs
from .python_facts import RELATIONS, parse, python_facts, source_text
from .text_facts import Triples
from .writer import GraphWriter

DEFAULT_BPE_SIZE = 8192
DENSE_TOKENIZER = "microsoft/codebert-base"
MAX_SOURCE_BYTES = 5_000_000


def graph_files(inputs: StrPath | Sequence[StrPath], triples: StrPath | None) -> list[str]:
    """Lists the inputs: text files if there are triples, else Python source, else .pt files."""
    if triples is not None:
        table = list_files(triples, lambda name: False, "triples")
        require(len(table) == 1, f"--triples {triples} must be one file.")
        files = [name for name in list_files(inputs, documents.is_text_file, documents.KINDS) if name not in table]
        require(files, "Give the text files too, in which the triples' heads are to be found.")
        return files
    files = list_files(inputs, lambda name: suffix_of(name) in (".py", ".pt"), ".py or .pt", " Text needs --triples.")
    for name in files:
        require(suffix_of(name) in (".py", ".pyi", ".pt"), f"{name} is no .py or .pt file. For text, give --triples.")
    code = [name for name in files if suffix_of(name) != ".pt"]
    if 0 < len(code) < len(files):
        warn("There is Python source, so the .pt files are left out. To use those, name only them.")
    return code or files


def prepare_graphs(
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    triples: StrPath | None = None,
    tokenizer: str | Tokenizer | None = None,
    vocab_size: int | None = None,
    relations: str | Sequence[str] | None = None,
    val_fraction: float = 0.1,
    test_fraction: float = 0.0,
    encoding: str = "utf-8",
) -> dict[str, Any]:
    """Makes a new folder that :class:`~litrig.datamodules.ChainGraphs` reads, and returns its meta.json.

    Args:
        inputs: Files, folders, globs or URLs: of Python source, of text if there are triples, or of .pt graphs.
        out: The folder to make. It appears whole or not at all.
        triples: A CSV, TSV or JSON Lines file of head, relation and tail.
        tokenizer: bpe, a tokenizer file or a Hub name. By default bpe, trained here; for .pt files CodeBERT's.
        vocab_size: The most tokens that bpe may have; 8192 by default.
        relations: The relations that there may be, in order. Any other is an error. By default those found.
        val_fraction: The share of the files that is held out for validation.
        test_fraction: The share of the files that is held out for testing.
        encoding: The encoding of text and triples. Python source declares its own.
    """
    folder = new_folder(out)
    files = graph_files(inputs, triples)
    check_fractions(val_fraction, test_fraction)
    relations = _relation_names(relations)
    is_dense = triples is None and suffix_of(files[0]) == ".pt"
    tokenizer = tokenizer or (DENSE_TOKENIZER if is_dense else "bpe")
    require(not is_dense or tokenizer != "bpe", ".pt files hold ids. Give the --tokenizer that made them.")
    require(vocab_size is None or tokenizer == "bpe", "--vocab_size applies only to --tokenizer bpe. Leave it out.")
    require(vocab_size is None or vocab_size > 260, "--vocab_size must be above 260: the bytes and special tokens.")

    corpus = None if is_dense else _Corpus(files, triples, relations, encoding)
    if corpus and tokenizer == "bpe":
        say("Training the BPE tokenizer.")
        texts = corpus.training_texts(val_fraction, test_fraction)
        tokenizer = Tokenizer.train_words(texts, vocab_size or DEFAULT_BPE_SIZE)
    elif not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.find(tokenizer)
    marker_ids(tokenizer)  # refuses a tokenizer that lacks them, before anything is written

    with (
        atomic_folder(folder) as partial,
        (partial / "roots.bin").open("wb") as roots,
        (partial / "tails.bin").open("wb") as tails,
    ):
        writer = GraphWriter(partial, tokenizer, roots, tails)
        report = corpus.write(writer) if corpus else _write_dense(files, relations, writer)
        require(report["triples"]["tied"], f"No triple could be tied to the text: {describe_triples(report)}.")
        # Whole files are held out if there are enough of them, and otherwise single graphs.
        for split_by, digests in {"file": writer.file_digests, "text": writer.text_digests}.items():
            if splits := assign_splits(digests, val_fraction, test_fraction):
                return writer.finish([splits[key] for key in digests], {"split_by": split_by, **report})
        raise UserError(f"There are too few graphs ({len(writer.text_digests)}) to hold some out. Give more text.")


def _relation_names(relations: str | Sequence[str] | None) -> list[str] | None:
    names = relations.split(",") if isinstance(relations, str) else relations
    return [name.strip().lower() for name in names] if names else None


def describe_triples(meta: dict[str, Any]) -> str:
    """Says how many triples were attached to the text, and why the others were not."""
    counts = meta["triples"]
    absent = f", {counts['no_head']:,} have a head that is in no text" if counts.get("no_head") else ""
    return f"{counts['tied']:,} triples tied, {counts['did_not_fit']:,} did not fit{absent}"


class _Corpus:
    """Reads Python source or, given a table of ``triples``, text. It checks every file when it is constructed."""

    def __init__(self, files: list[str], triples: StrPath | None, relations: list[str] | None, encoding: str) -> None:
        self.encoding = encoding
        self.table = None if triples is None else Triples(os.fspath(triples), encoding, relations)
        self.relations = self.table.relations if self.table else relations or list(RELATIONS)
        unlisted = set() if self.table else set(RELATIONS) - set(self.relations)
        require(
            not unlisted,
            f"Python source has the unknown relations {', '.join(sorted(unlisted))}. --relations checks, and does not "
            "filter: list them all, or leave it out.",
        )
        require(
            len(self.relations) <= MAX_RELATIONS,
            f"{triples} has {len(self.relations):,} relations, and the limit is {MAX_RELATIONS:,}. Is it in the order "
            "head, relation, tail?",
        )
        #: The content digest of each file that is usable and not blank.
        self.digests: dict[str, str] = {}
        self.skipped = Skipped()
        for name in files:
            if self.table:
                # A text in the wrong encoding is an error, since the user can mend that with an option.
                self._check_file(name)
            else:
                with self.skipped.on_error(name):
                    self._check_file(name)
        self.skipped.report(len(files))
        require(self.digests, "The files are empty.")
        parents = [Path(name).parent for name in files]
        self._common_folder = "" if is_url(files[0]) else os.path.commonpath(parents) + os.sep

    def _check_file(self, name: str) -> None:
        """Reads a file, which raises if it cannot be used, and records its digest."""
        hasher = hashlib.sha256()
        is_blank = True
        for piece in self._pieces(name):
            if self.table is None:
                parse(piece)
            hasher.update(piece.encode())
            is_blank &= not piece.strip()
        if not is_blank:
            self.digests[name] = hasher.hexdigest()[:16]

    def _pieces(self, name: str) -> Iterator[str]:
        """Yields a text in pieces of bounded size, and a source file whole."""
        if self.table:
            yield from (piece for piece, _ in documents.read_pieces(name, self.encoding, "text"))
        else:
            yield source_text(read_bytes(name, MAX_SOURCE_BYTES))

    def training_texts(self, val_fraction: float, test_fraction: float) -> Iterator[str]:
        """Yields the text of the training files, or of all files if there are too few to hold some out."""
        splits = assign_splits(self.digests.values(), val_fraction, test_fraction) or {}
        for name, file_digest in self.digests.items():
            if splits.get(file_digest, "train") == "train":
                yield from self._pieces(name)

    def write(self, writer: GraphWriter) -> dict[str, Any]:
        """Writes the graphs of every file. Returns the keys that they add to meta.json."""
        chunker = Chunker(writer.tokenizer)
        fact_count = 0
        attached: set[Hashable] = set()
        attached_in_earlier_files = 0
        for name, file_digest in tqdm(self.digests.items(), "Tying", unit=" files", leave=False, delay=1, disable=None):
            line = 1
            for piece in self._pieces(name):
                facts = self.table.facts(piece) if self.table else python_facts(piece, self.relations)
                for chunk in chunker.chunks(piece, facts, attached, line):
                    writer.add(chunk, plain_name(name).removeprefix(self._common_folder), file_digest)
                fact_count += len(facts)
                line += piece.count("\n")
            if self.table is None:
                # The key of a Python fact is a position, which means something else in the next file.
                attached_in_earlier_files += len(attached)
                attached.clear()
        total = len(self.table.rows) if self.table else fact_count
        tied = attached_in_earlier_files + len(attached)
        no_head = self.table.unmentioned if self.table else 0
        counts = {"tied": tied, "no_head": no_head, "did_not_fit": total - tied - no_head}
        return {"relations": self.relations, "triples": counts, "skipped": self.skipped}


def _write_dense(files: list[str], relations: list[str] | None, writer: GraphWriter) -> dict[str, Any]:
    """Writes the graphs of .pt files. Returns the keys that they add to meta.json."""
    reader = DenseGraphs(writer.tokenizer, relations)
    for name in files:
        for graph in reader.read(name):
            text_digest = digest(graph.text.encode(errors="replace"))
            file_digest = digest(graph.source.encode(errors="replace")) if graph.source else text_digest
            writer.add(graph.chunk, graph.source or Path(plain_name(name)).name, file_digest, text_digest)
    counts = {"tied": reader.attached, "did_not_fit": reader.triples - reader.attached}
    return {"relations": reader.relations, "triples": counts}
