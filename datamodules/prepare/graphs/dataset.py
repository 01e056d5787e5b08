"""Turns Python source, text with triples, or dense .pt files into a folder of chain graphs."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from ....core.chain_graph import LEAVES
from ....core.errors import UserError, require
from ....core.files import atomic_folder, digest
from ....core.messages import counted, say, warn
from ....core.run.folder import StrPath
from ....core.tokenizer import Tokenizer
from ....core.triples import UNSPACED
from ....core.triples.encoding import marker_ids
from ...graphs.passages import PASSAGES
from ..sources import list_files, new_folder, plain_name, suffix_of
from ..splits import assign_splits, check_fractions
from ..text import documents
from .corpora import Corpus, PythonCorpus, SentenceCorpus, TableCorpus
from .dense import MAX_RELATIONS, DenseGraphs
from .head_split import split_by_head
from .sentences import has_own_triples, is_sentence_file
from .writer import GraphWriter

DEFAULT_BPE_SIZE = 8192
DENSE_TOKENIZER = "microsoft/codebert-base"
_CODE = (".py", ".pyi")


def graph_files(inputs: StrPath | Sequence[StrPath], triples: StrPath | None, encoding: str = "utf-8") -> list[str]:
    """Lists the inputs: text files if there are triples, else Python source, else .pt files, else sentences."""
    if triples is not None:
        table = list_files(triples, lambda name: False, "triples")
        require(len(table) == 1, f"--triples {triples} must be one file.")
        files = [name for name in list_files(inputs, documents.is_text_file, documents.KINDS) if name not in table]
        require(files, "Give the text files too, in which the triples' heads are to be found.")
        return files

    def is_wanted(name: str) -> bool:
        return suffix_of(name) in (".py", ".pt") or (is_sentence_file(name) and has_own_triples(name, encoding))

    hint = " Text needs --triples, or JSON Lines in which each sentence has its own triples."
    files = list_files(inputs, is_wanted, ".py or .pt", hint)
    code = [name for name in files if suffix_of(name) in _CODE]
    dense = [name for name in files if suffix_of(name) == ".pt"]
    sentences = [name for name in files if suffix_of(name) not in (*_CODE, ".pt")]
    for name in sentences:
        is_known = is_sentence_file(name) or suffix_of(name) == ".json"
        require(is_known, f"{name} is no .py or .pt file. For text, give --triples.")
    if code and dense:
        warn("There is Python source, so the .pt files are left out. To use those, name only them.")
    if sentences and (code or dense):
        warn(f"There are .py or .pt files, so sentences such as {sentences[0]} are left out. To use those, name them.")
    return code or dense or sentences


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
    text_field: str | None = None,
    graph_rules: Literal[1, 2] = 2,
) -> dict[str, Any]:
    """Makes a new folder that :class:`~litrig.datamodules.ChainGraphs` reads, and returns its meta.json.

    Args:
        inputs: Files, folders, globs or URLs: of Python source, of sentences with their own triples, of text if there
            is a table of triples, or of .pt graphs.
        out: The folder to make. It appears whole or not at all.
        triples: A CSV, TSV or JSON Lines file of head, relation and tail.
        tokenizer: bpe, a tokenizer file or a Hub name. By default bpe, trained here; for .pt files CodeBERT's.
        vocab_size: The most tokens that bpe may have; 8192 by default.
        relations: The relations that there may be, in order. Any other is an error. By default those found.
        val_fraction: The share that is held out for validation: of the files, or for text, of the graphs. With 1, all.
        test_fraction: The share that is held out for testing.
        encoding: The encoding of text and triples. Python source declares its own.
        text_field: The JSON field or Parquet column with the text. By default text; for sentences also sent.
        graph_rules: The version of the rules. Under 1, text is split by file and the folder has no passages.
    """
    folder = new_folder(out)
    files = graph_files(inputs, triples, encoding)
    require(graph_rules in (1, 2), "--graph_rules must be 1 or 2.")
    only_split = "test" if test_fraction == 1 else "val" if val_fraction == 1 else None
    if only_split:
        val_fraction = test_fraction = 0.0
    check_fractions(val_fraction, test_fraction)
    relations = _relation_names(relations)
    is_dense = triples is None and suffix_of(files[0]) == ".pt"
    tokenizer = tokenizer or (DENSE_TOKENIZER if is_dense else "bpe")
    require(not is_dense or tokenizer != "bpe", ".pt files hold ids. Give the --tokenizer that made them.")
    require(vocab_size is None or tokenizer == "bpe", "--vocab_size applies only to --tokenizer bpe. Leave it out.")
    require(vocab_size is None or vocab_size > 260, "--vocab_size must be above 260: the bytes and special tokens.")

    corpus = (
        None
        if is_dense
        else _open_corpus(files, triples, relations, encoding, text_field, graph_rules, bool(only_split))
    )
    has_passages = corpus is not None and graph_rules > 1
    holds_out_heads = corpus is not None and has_passages and not corpus.is_code
    if corpus and tokenizer == "bpe":
        say("Training the BPE tokenizer.")
        # Which heads are held out is known only once the text has been cut into graphs.
        held_out = (0.0, 0.0) if holds_out_heads else (val_fraction, test_fraction)
        texts = _training_texts(corpus, *held_out)
        tokenizer = Tokenizer.train_words(texts, vocab_size or DEFAULT_BPE_SIZE, UNSPACED if holds_out_heads else "")
    elif not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.find(tokenizer)
    marker_ids(tokenizer)  # refuses a tokenizer that lacks them, before anything is written

    with (
        atomic_folder(folder) as partial,
        (partial / "roots.bin").open("wb") as roots,
        (partial / "tails.bin").open("wb") as tails,
        (partial / PASSAGES).open("wb") if has_passages else contextlib.nullcontext() as passages,
    ):
        writer = GraphWriter(partial, tokenizer, roots, tails, passages)
        report = corpus.write(writer) if corpus else _write_dense(files, relations, writer)
        # Extraction also learns the tails that are too long for leaves.
        usable = report["triples"]["tied"] or (has_passages and report["triples"].get("long_tail"))
        require(usable, f"No triple could be tied to the text: {describe_triples(report)}.")
        split_by, splits = _split(writer, holds_out_heads, val_fraction, test_fraction)
        if only_split:
            splits = [only_split] * len(splits)
        if corpus and has_passages:
            writer.finish_passages(splits, corpus.relations.spelled, corpus.is_code)
            report["passages"] = True
        return writer.finish(splits, {"split_by": split_by, **report})


def _open_corpus(
    files: list[str],
    triples: StrPath | None,
    relations: list[str] | None,
    encoding: str,
    text_field: str | None,
    rules: int,
    is_held_out: bool,
) -> Corpus:
    corpus: Corpus
    if triples is not None:
        corpus = TableCorpus(files, os.fspath(triples), relations, encoding, text_field or "text", rules)
    elif suffix_of(files[0]) in _CODE:
        corpus = PythonCorpus(files, relations)
    else:
        corpus = SentenceCorpus(files, relations, encoding, text_field, is_held_out)
    count = len(corpus.relations.names)
    require(
        count <= MAX_RELATIONS,
        f"{triples or 'The data'} has {count:,} relations, and the limit is {MAX_RELATIONS:,}. Is it in the order "
        "head, relation, tail?",
    )
    return corpus


def _training_texts(corpus: Corpus, val_fraction: float, test_fraction: float) -> Iterator[str]:
    """Yields the text of the training files, or of all files if there are too few to hold some out."""
    splits = assign_splits(corpus.digests.values(), val_fraction, test_fraction) or {}
    for name, file_digest in corpus.digests.items():
        if splits.get(file_digest, "train") == "train":
            yield from (piece.text for piece in corpus.pieces(name))


def _split(writer: GraphWriter, by_head: bool, val_fraction: float, test_fraction: float) -> tuple[str, list[str]]:
    """Returns what is held out whole, and each graph's split: heads if asked, else files, else single graphs."""
    if by_head and (splits := split_by_head(writer.heads, writer.text_digests, val_fraction, test_fraction)):
        return "head", splits
    for split_by, digests in {"file": writer.file_digests, "text": writer.text_digests}.items():
        if split_of := assign_splits(digests, val_fraction, test_fraction):
            if by_head:
                warn(
                    "No head can be held out with all its graphs, so validation will ask about heads that it trains on."
                )
            return split_by, [split_of[key] for key in digests]
    raise UserError(f"There are too few graphs ({len(writer.text_digests)}) to hold some out. Give more text.")


def _relation_names(relations: str | Sequence[str] | None) -> list[str] | None:
    names = relations.split(",") if isinstance(relations, str) else relations
    return [name.strip().lower() for name in names] if names else None


def describe_triples(meta: dict[str, Any]) -> str:
    """Says how many triples were attached to the text, and why the others were not."""
    counts = meta["triples"]
    absent = f", {counts['no_head']:,} have a head that is in no text" if counts.get("no_head") else ""
    unknown = f", {counts['unknown_relation']:,} have an unknown relation" if counts.get("unknown_relation") else ""
    long = f" ({counts['long_tail']:,} with a tail of over {LEAVES} tokens)" if counts.get("long_tail") else ""
    unstated = f"; {counted(counts['no_tail'], 'tail')} not found in the sentence" if counts.get("no_tail") else ""
    return f"{counts['tied']:,} triples tied, {counts['did_not_fit']:,} did not fit{long}{absent}{unknown}{unstated}"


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
