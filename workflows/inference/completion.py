"""The complete verb."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.chain_graph import RANKED
from ...core.errors import UserError, require
from ...core.files import write_text
from ...core.messages import say, warn
from ...core.run.folder import StrPath
from ...core.tokenizer import IGNORE, Tokenizer
from ...core.triples.encoding import TEXT_ROOTS, covering, marker_ids
from ...datamodules.graphs.masks import Arrays, Hidden, Masker, join
from ...datamodules.graphs.store import Graph, tail_type
from ...datamodules.prepare.graphs.chunks import Chunk
from ...datamodules.prepare.graphs.records import HEAD, RELATION, Fault, records_and_faults
from ...datamodules.prepare.graphs.text_facts import find_head, words_of
from ...lit_models import GraphMERT
from ..outputs import check_new, csv_text
from ..weights.trained import load_for

MAX_TAILS = 100
_BATCH_SIZE = 32
_MAX_LISTED = 20
#: The names that a file of queries may give to its column of text.
_TEXT = ("text", "code", "sentence", "context")


class _Query(NamedTuple):
    text: str
    head: str
    relation: str


def complete(
    run: StrPath,
    text: str | None = None,
    head: str | None = None,
    relation: str | None = None,
    queries: StrPath | None = None,
    top_k: int = 10,
    out: StrPath | None = None,
    encoding: str = "utf-8",
) -> list[dict[str, Any]]:
    """Returns the likeliest tails of a head and a relation in a text.

    A row has ``query`` (counted from 1), ``head``, ``relation``, ``rank``, ``tail`` and ``probability``. A bad
    query in a file is listed in a warning and has no rows, but it is counted.

    Args:
        run: A GraphMERT's run folder, checkpoint file or export.
        text: A text with the head in it. The model sees 126 tokens around the head's first mention.
        head: The head.
        relation: One of the model's relations.
        queries: Instead of those three, a CSV or JSON Lines file with text, head and relation.
        top_k: Tails for each query.
        out: Also write the rows to this new CSV file.
        encoding: Of the file of queries.
    """
    given = [value is not None for value in (text, head, relation)]
    require(not any(given) if queries else all(given), "Give --text, --head and --relation, or else --queries.")
    require(0 < top_k <= MAX_TAILS, f"--top_k must be from 1 to {MAX_TAILS}, not {top_k}.")
    check_new(out)
    records = _read_queries(queries, encoding) if queries else []
    model = load_for("complete triples", run, GraphMERT)
    require(model.net.tail_head, f"{run} was trained to predict relations only. Train with --data.mnm both or tail.")
    tokenizer = model.tokenizer
    if tokenizer is None:
        raise UserError(f"{run} was not trained on ChainGraphs, so its tokenizer is not known.")
    if queries:
        asked = _answerable(records, tokenizer, model.relations)
    else:
        query = _Query(str(text).strip(), str(head).strip(), str(relation).strip())
        require(query.relation.lower() in model.relations, f"{_unknown(query)} {_known(model.relations)}")
        asked = [(1, query, _query_graph(query, tokenizer, Masker(tokenizer), model.relations))]
    graphs = [graph for _, _, graph in asked]

    rows: list[dict[str, Any]] = []
    # Several sequences of tokens may spell one tail, so the search is wider than top_k.
    results = _search_tails(model, tokenizer, graphs, beam_width=max(RANKED, 2 * top_k))
    for (number, query, _), candidates in zip(asked, results, strict=True):
        probabilities: Counter[str] = Counter()
        for tail, probability in candidates:
            if not _is_word_piece(tokenizer):
                probabilities.update({restore_spacing(tail, query.text): probability})
            elif not tail.startswith("##"):
                probabilities.update({_as_in_text(tail, query.text, tokenizer): probability})
        del probabilities[""]
        about_query = {"query": number, "head": query.head, "relation": query.relation}
        for rank, (tail, probability) in enumerate(probabilities.most_common(top_k), start=1):
            rows.append(about_query | {"rank": rank, "tail": tail, "probability": probability})
    if out:
        write_text(Path(out), as_csv(rows))
        say(f"Wrote {len(rows):,} tails to {out}.")
    return rows


def _read_queries(path: StrPath, encoding: str) -> list[tuple[str, list[str] | Fault]]:
    records = list(records_and_faults(os.fspath(path), (_TEXT, HEAD, RELATION), encoding))
    require(records, f"{path} has no queries.")
    return records


def _answerable(
    records: list[tuple[str, list[str] | Fault]], tokenizer: Tokenizer, relations: list[str]
) -> list[tuple[int, _Query, Arrays]]:
    """Returns each good query with its number and its graph. It warns of the others, or raises if all are bad."""
    masker = Masker(tokenizer)
    asked = []
    causes = []
    hint = ""
    for number, (location, values) in enumerate(records, start=1):
        if isinstance(values, Fault):
            causes.append(f"{location} {values.cause}")
        elif (query := _Query(*values)).relation.lower() not in relations:
            causes.append(f"{location}: {_unknown(query)}")
            hint = f"\n{_known(relations)}"
        else:
            try:
                asked.append((number, query, _query_graph(query, tokenizer, masker, relations)))
            except UserError as error:
                causes.append(f"{location}: {error}")
    listed = "".join(f"\n  {cause}" for cause in causes[:_MAX_LISTED])
    if len(causes) > _MAX_LISTED:
        listed += f"\n  and {len(causes) - _MAX_LISTED:,} more"
    require(asked, f"No query can be answered:{listed}{hint}")
    if causes:
        warn(f"Skipped {len(causes):,} of {len(records):,} queries:{listed}{hint}")
    return asked


def _quoted(value: str) -> str:
    """Cuts a value short for a message, since a whole text may have slipped into its column."""
    return repr(value if len(value) <= 60 else f"{value[:57]}...")


def _unknown(query: _Query) -> str:
    return f"The relation {_quoted(query.relation)} is unknown."


def _known(relations: list[str]) -> str:
    return f"Known: {', '.join(relations)}."


def _search_tails(
    model: GraphMERT, tokenizer: Tokenizer, graphs: list[Arrays], beam_width: int
) -> Iterator[list[tuple[str, float]]]:
    """Yields, for each graph, the tails that a beam search finds, with their probabilities."""
    for start in range(0, len(graphs), _BATCH_SIZE):
        arrays = join(graphs[start : start + _BATCH_SIZE])
        batch = {name: torch.from_numpy(values).to(model.device) for name, values in arrays.items()}
        with torch.no_grad():
            tokens, probabilities = model.likeliest_tails(model(batch), batch, beam_width)
        for tails, tail_probabilities in zip(tokens.tolist(), probabilities.tolist(), strict=True):
            texts = [tokenizer.decode([token for token in tail if token != IGNORE]).strip() for tail in tails]
            yield list(zip(texts, tail_probabilities, strict=True))


def _query_graph(query: _Query, tokenizer: Tokenizer, masker: Masker, relations: list[str]) -> Arrays:
    """Returns the model's input for a query: the text around the head, and one triple whose tail is masked."""
    text, head, relation = query
    head_characters = find_head(head, text)
    if not head_characters:
        raise UserError(f"The head {_quoted(head)} is not in the text as a whole word.")
    ids, offsets = tokenizer.encode_with_offsets(text)
    head_tokens = covering(offsets, *head_characters)
    require(0 < len(head_tokens) <= TEXT_ROOTS // 2, f"The head must have from 1 to {TEXT_ROOTS // 2} tokens.")

    # Where the text is long enough, a quarter of the window lies before the head.
    start = max(0, min(head_tokens.start - TEXT_ROOTS // 4, len(ids) - TEXT_ROOTS))
    opening, closing, mask = marker_ids(tokenizer)
    chunk = Chunk([opening, *ids[start : start + TEXT_ROOTS], closing])
    shift = 1 - start  # root 0 is the opening token
    chunk.hang(range(head_tokens.start + shift, head_tokens.stop + shift), relations.index(relation.lower()), [mask])
    graph = Graph(np.array(chunk.roots), np.array(chunk.tails, tail_type("<u4")))
    no_spans = np.zeros((0, 2), dtype=np.int64)
    only_the_tail = Hidden(graph.roots, no_spans, relations=np.array([False]), tails=np.array([True]))
    return masker.lay_out(graph, only_the_tail, len(relations))


def _is_word_piece(tokenizer: Tokenizer) -> bool:
    """Returns whether it is BERT's, in which ## marks the rest of a word, and which may drop case and accents."""
    return "[CLS]" in tokenizer.vocabulary


def _as_in_text(tail: str, text: str, tokenizer: Tokenizer) -> str:
    """Returns the part of the text that has the tail's tokens, or else the tail."""
    ids, (starts, ends) = tokenizer.encode_with_offsets(text)
    wanted = tokenizer.encode(tail).tolist()
    for first in range(len(ids)):
        if wanted and ids[first : first + len(wanted)] == wanted:
            return " ".join(text[starts[first] : ends[first + len(wanted) - 1]].split())
    return restore_spacing(tail, text)


def restore_spacing(tail: str, text: str) -> str:
    """Returns a decoded tail with its spaces put right, as in "os.path" for "os . path".

    The default tokenizer keeps no spaces, and decodes with one around all punctuation. If the text has the tail, its
    spelling is taken. Otherwise the spaces are dropped around the marks that usually join words.
    """
    if " " in tail:
        with_any_spacing = r"\s*".join(map(re.escape, tail.split()))
        for match in re.findall(with_any_spacing, text):
            spelling = " ".join(match.split())
            if words_of(spelling) == words_of(tail):
                return spelling
    return re.sub(r" ?([./'\u2019-]) ?", r"\1", tail)


def as_csv(rows: list[dict[str, Any]]) -> str:
    return csv_text(rows, {"query": "", "head": "s", "relation": "s", "rank": "", "tail": "s", "probability": ".6f"})


def as_lines(rows: list[dict[str, Any]]) -> str:
    """Returns the rows of one query for the screen: a probability and a tail on each line."""
    return "".join(f"{row['probability']:.4f}  {' '.join(row['tail'].split())}\n" for row in rows)
