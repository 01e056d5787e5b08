"""The complete verb."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.errors import require
from ...core.files import write_text
from ...core.messages import say
from ...core.run.folder import StrPath
from ...core.tokenizer import IGNORE, Tokenizer
from ...datamodules.graphs.masks import Arrays, Hidden, Masker, join
from ...datamodules.graphs.store import Graph, marker_ids, tail_type
from ...datamodules.prepare.graphs.chunks import TEXT_ROOTS, Chunk, covering
from ...datamodules.prepare.graphs.records import HEAD, RELATION, read_records
from ...datamodules.prepare.graphs.text_facts import find_head, words_of
from ..weights.trained import load_for
from .outputs import check_new, csv_text

MAX_TAILS = 100
_QUERIES_AT_ONCE = 32
_TEXT = ("text", "code", "sentence", "context")


class _Query(NamedTuple):
    text: str
    head: str
    relation: str
    #: What a message about it begins with.
    where: str = ""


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
    """The likeliest tails: rows of ``query`` (from 1), ``head``, ``relation``, ``rank``, ``tail``, ``probability``.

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
    asked = [_Query(*(str(value).strip() for value in (text, head, relation)))]
    if queries:
        records = read_records(os.fspath(queries), (_TEXT, HEAD, RELATION), encoding)
        asked = [_Query(*values, where=f"{line}: ") for line, values in records]  # type: ignore[misc]
        require(asked, f"{queries} has no queries.")
    model = load_for("complete", run)
    require(model.net.tail_head, f"{run} was trained to predict relations only. Train with --data.mnm both or tail.")
    require(model.tokenizer, f"{run} was not trained on ChainGraphs, so its tokenizer is not known.")
    masker = Masker(model.tokenizer)
    graphs = [_laid_out(query, model.tokenizer, masker, model.relations) for query in asked]

    rows: list[dict[str, Any]] = []
    searched = _searched(model, graphs, max(10, 2 * top_k))
    for number, (query, candidates) in enumerate(zip(asked, searched, strict=True), start=1):
        tails: Counter[str] = Counter()
        for tail, chance in candidates:  # several spellings in tokens may give one text
            tails.update({spelled(tail, query.text): chance})
        del tails[""]
        about = {"query": number, "head": query.head, "relation": query.relation}
        for rank, (tail, chance) in enumerate(tails.most_common(top_k), start=1):
            rows.append(about | {"rank": rank, "tail": tail, "probability": chance})
    if out:
        write_text(Path(out), as_csv(rows))
        say(f"Wrote {len(rows):,} tails to {out}.")
    return rows


def _searched(model: Any, graphs: list[Arrays], width: int) -> Iterator[list[tuple[str, float]]]:
    """For each graph, the tails that a beam search finds, with their probabilities."""
    for first in range(0, len(graphs), _QUERIES_AT_ONCE):
        arrays = join(graphs[first : first + _QUERIES_AT_ONCE])
        batch = {name: torch.from_numpy(values).to(model.device) for name, values in arrays.items()}
        with torch.no_grad():
            found, chances = model.likeliest_tails(model(batch), batch, width)
        for tails, own_chances in zip(found.tolist(), chances.tolist(), strict=True):
            texts = (model.tokenizer.decode([token for token in tail if token != IGNORE]).strip() for tail in tails)
            yield list(zip(texts, own_chances, strict=True))


def _laid_out(query: _Query, tokenizer: Tokenizer, masker: Masker, relations: list[str]) -> Arrays:
    text, head, relation, where = query
    require(
        relation.lower() in relations, f"{where}The relation {relation!r} is unknown. Known: {', '.join(relations)}."
    )
    span = find_head(head, text)
    require(span, f"{where}The head {head!r} is not in the text as a whole word.")
    ids, offsets = tokenizer.encode_with_offsets(text)
    tokens = covering(offsets, *span or (0, 0))
    require(0 < len(tokens) <= TEXT_ROOTS // 2, f"{where}The head must have from 1 to {TEXT_ROOTS // 2} tokens.")
    start = max(0, min(tokens.start - TEXT_ROOTS // 4, len(ids) - TEXT_ROOTS))
    opening, closing, mask = marker_ids(tokenizer)
    chunk = Chunk([opening, *ids[start : start + TEXT_ROOTS], closing])
    chunk.hang(range(tokens.start - start + 1, tokens.stop - start + 1), relations.index(relation.lower()), [mask])
    graph = Graph(np.array(chunk.roots), np.array(chunk.tails, tail_type("<u4")))
    hidden = Hidden(graph.roots, np.zeros((0, 2), dtype=np.int64), np.array([False]), np.array([True]))
    return masker.lay_out(graph, hidden, len(relations))


def spelled(tail: str, text: str) -> str:
    """The default tokenizer keeps no blanks, and puts one around all punctuation. The text knows better, if it has
    the tail; otherwise the marks that usually join words do."""
    pattern = r"\s*".join(map(re.escape, tail.split()))
    found = [" ".join(match.split()) for match in re.findall(pattern, text)] if " " in tail else []
    same_words = [match for match in found if words_of(match) == words_of(tail)]
    return same_words[0] if same_words else re.sub(r" ?([./'\u2019-]) ?", r"\1", tail)


def as_csv(rows: list[dict[str, Any]]) -> str:
    return csv_text(rows, {"query": "", "head": "s", "relation": "s", "rank": "", "tail": "s", "probability": ".6f"})


def as_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(f"{row['probability']:.4f}  {' '.join(row['tail'].split())}\n" for row in rows)
