"""Python source, text with triples, or dense .pt files, to chain graphs."""

import contextlib
import hashlib
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ....core.errors import UserError, require
from ....core.files import atomic_folder
from ....core.messages import say, warn
from ....core.run.folder import StrPath
from ....core.tokenizer import Tokenizer
from ...graphs.store import marker_ids
from ..sources import Skipped, is_url, list_files, new_folder, read_bytes, suffix_of
from ..splits import assign_splits, check_fractions, digest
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
    """Text files if there are triples; else Python source; else, where there is none, .pt files."""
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
    """Make a new folder that :class:`~litrig.datamodules.ChainGraphs` reads; returns its meta.json.

    Args:
        inputs: Files, folders, globs or URLs: of Python source, of text if there are triples, or of .pt graphs.
        out: The folder to make. It appears whole or not at all.
        triples: A CSV, TSV or JSON Lines file of head, relation and tail.
        tokenizer: bpe, a tokenizer file or a Hub name. By default bpe, trained here; for .pt files CodeBERT's.
        vocab_size: The most tokens that bpe may have; 8192 by default.
        relations: The relations that there may be, in order. Any other is an error. By default those found.
        val_fraction: The share of the files that is held out for validation.
        test_fraction: The share of the files that is held out for testing.
        encoding: Of text and triples. Python source declares its own.
    """
    folder, files, fractions = new_folder(out), graph_files(inputs, triples), (val_fraction, test_fraction)
    check_fractions(*fractions)
    names = relations.split(",") if isinstance(relations, str) else relations
    relations = [name.strip().lower() for name in names] if names else None
    is_dense = triples is None and suffix_of(files[0]) == ".pt"
    tokenizer = tokenizer or (DENSE_TOKENIZER if is_dense else "bpe")
    require(not is_dense or tokenizer != "bpe", ".pt files hold ids. Give the --tokenizer that made them.")
    require(vocab_size is None or tokenizer == "bpe", "--vocab_size applies only to --tokenizer bpe. Leave it out.")
    require(vocab_size is None or vocab_size > 260, "--vocab_size must be above 260: the bytes and special tokens.")
    source = None if is_dense else _Texts(files, triples, relations, encoding)
    if source and tokenizer == "bpe":
        say("Training the BPE tokenizer.")
        tokenizer = Tokenizer.train_words(source.training_texts(*fractions), vocab_size or DEFAULT_BPE_SIZE)
    tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer.find(tokenizer)
    marker_ids(tokenizer)

    with (
        atomic_folder(folder) as partial,
        (partial / "roots.bin").open("wb") as roots,
        (partial / "tails.bin").open("wb") as tails,
    ):
        writer = GraphWriter(partial, tokenizer, roots, tails)
        report = source.write(writer) if source else _write_dense(files, relations, writer)
        require(report["triples"]["tied"], f"No triple could be tied to the text: {describe_triples(report)}.")
        for split_by, digests in (("file", writer.by_file), ("text", writer.by_text)):
            if splits := assign_splits(digests, *fractions):
                return writer.finish([splits[key] for key in digests], {"split_by": split_by, **report})
        raise UserError(f"There are too few graphs ({len(writer.by_text)}) to hold some out. Give more text.")


def describe_triples(meta: dict[str, Any]) -> str:
    counts = meta["triples"]
    absent = f", {counts['no_head']:,} have a head that is in no text" if counts.get("no_head") else ""
    return f"{counts['tied']:,} triples tied, {counts['did_not_fit']:,} did not fit{absent}"


class _Texts:
    """Python source, or text with a table of triples."""

    def __init__(self, files: list[str], triples: StrPath | None, relations: list[str] | None, encoding: str) -> None:
        self.encoding, self.skipped, self.digests = encoding, Skipped(), {}
        self.table = None if triples is None else Triples(os.fspath(triples), encoding, relations)
        self.relations = self.table.relations if self.table else relations or list(RELATIONS)
        unknown = set() if self.table else set(RELATIONS) - set(self.relations)
        require(
            not unknown,
            f"Python source has the unknown relations {', '.join(sorted(unknown))}. --relations checks, and does not "
            "filter: list them all, or leave it out.",
        )
        require(
            len(self.relations) <= MAX_RELATIONS,
            f"{triples} has {len(self.relations):,} relations, and the limit is {MAX_RELATIONS:,}. Is it in the order "
            "head, relation, tail?",
        )
        for name in files:
            content, is_empty = hashlib.sha256(), True
            # A text in the wrong encoding is the user's to mend; a source file that does not parse is just left out.
            with self.skipped.on_error(name) if self.table is None else contextlib.nullcontext():
                for piece in self._pieces(name):
                    if self.table is None:
                        parse(piece)
                    content.update(piece.encode())
                    is_empty &= not piece.strip()
            if not is_empty:
                self.digests[name] = content.hexdigest()[:16]
        self.skipped.report(len(files))
        require(self.digests, "The files are empty.")
        self._root = "" if is_url(files[0]) else os.path.commonpath([Path(name).parent for name in files]) + os.sep

    def _pieces(self, name: str) -> Iterator[str]:
        if self.table:
            yield from (piece for piece, _ in documents.read_pieces(name, self.encoding, "text"))
        else:
            yield source_text(read_bytes(name, MAX_SOURCE_BYTES))

    def training_texts(self, val_fraction: float, test_fraction: float) -> Iterator[str]:
        splits = assign_splits(self.digests.values(), val_fraction, test_fraction) or {}
        for name, key in self.digests.items():
            if splits.get(key, "train") == "train":
                yield from self._pieces(name)

    def write(self, writer: GraphWriter) -> dict[str, Any]:
        chunker, found = Chunker(writer.tokenizer), 0
        tied: set[Hashable] = set()
        tied_before = 0
        for name, key in tqdm(self.digests.items(), "Tying", unit=" files", leave=False, delay=1, disable=None):
            line = 1
            for piece in self._pieces(name):
                facts = self.table.facts(piece) if self.table else python_facts(piece, self.relations)
                for chunk in chunker.chunks(piece, facts, tied, line):
                    writer.add(chunk, name.removeprefix(self._root), key)
                found, line = found + len(facts), line + piece.count("\n")
            if self.table is None:  # a key names a place in this file
                tied_before += len(tied)
                tied.clear()
        counts = {"tied": tied_before + len(tied), "no_head": self.table.unmentioned if self.table else 0}
        counts["did_not_fit"] = (len(self.table.rows) if self.table else found) - sum(counts.values())
        return {"relations": self.relations, "triples": counts, "skipped": self.skipped}


def _write_dense(files: list[str], relations: list[str] | None, writer: GraphWriter) -> dict[str, Any]:
    graphs = DenseGraphs(writer.tokenizer, relations)
    for name in files:
        for chunk, source, text in graphs.read(name):
            own = digest(text.encode(errors="replace"))
            writer.add(
                chunk, source or Path(name).name, digest(source.encode(errors="replace")) if source else own, own
            )
    return {
        "relations": graphs.relations,
        "triples": {"tied": graphs.tied, "did_not_fit": graphs.triples - graphs.tied},
    }
