"""The complete verb."""

import csv
import io
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core.errors import require
from ..core.files import write_text
from ..core.run_folder import StrPath
from ..core.tokenizer import IGNORE, Tokenizer
from ..datamodules.graph_masks import Arrays, Hidden, Masker, join
from ..datamodules.graph_store import Graph, marker_ids, tail_type
from ..datamodules.prepare.graph_chunks import TEXT_ROOTS, Chunk, covering
from ..datamodules.prepare.records import HEAD, RELATION, read_records
from ..datamodules.prepare.text_facts import find_head, words_of
from ..lit_models import GraphMERT
from .outputs import as_text_cell, check_new
from .trained import load

MAX_TAILS = 100
_QUERIES_AT_ONCE = 32
_TEXT = ("text", "code", "sentence", "context")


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
    asked = [("", [str(value).strip() for value in (text, head, relation)])]
    if queries:
        asked = [(f"{at}: ", row) for at, row in read_records(os.fspath(queries), (_TEXT, HEAD, RELATION), encoding)]
        require(asked, f"{queries} has no queries.")
    model = load(run)
    require(isinstance(model, GraphMERT), f"{run} is a {type(model).__name__}, which does not complete triples.")
    require(model.net.tail_head, f"{run} was trained to predict relations only. Train with --data.mnm both or tail.")
    require(model.tokenizer, f"{run} was not trained on ChainGraphs, so its tokenizer is not known.")
    masker = Masker(model.tokenizer)
    graphs = [_laid_out(query, where, model.tokenizer, masker, model.relations) for where, query in asked]
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    rows: list[dict[str, Any]] = []
    for first in range(0, len(graphs), _QUERIES_AT_ONCE):
        batch = {
            k: torch.from_numpy(v).to(model.device) for k, v in join(graphs[first : first + _QUERIES_AT_ONCE]).items()
        }
        with torch.no_grad():
            found, chances = model.likeliest_tails(model(batch), batch, max(10, 2 * top_k))
        for number, pairs in enumerate(zip(found.tolist(), chances.tolist(), strict=True), start=first):
            tails: Counter[str] = Counter()
            for tokens, chance in zip(*pairs, strict=True):  # several spellings in tokens may give one text
                tail = model.tokenizer.decode([token for token in tokens if token != IGNORE]).strip()
                tails[spelled(tail, asked[number][1][0])] += chance
            query = {"query": number + 1, "head": asked[number][1][1], "relation": asked[number][1][2]}
            del tails[""]
            best = enumerate(tails.most_common(top_k), start=1)
            rows += [query | {"rank": rank, "tail": tail, "probability": chance} for rank, (tail, chance) in best]
    if out:
        write_text(Path(out), as_csv(rows))
    return rows


def _laid_out(query: list[str], where: str, tokenizer: Tokenizer, masker: Masker, relations: list[str]) -> Arrays:
    text, head, relation = query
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
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["query", "head", "relation", "rank", "tail", "probability"])
    for row in rows:
        head, relation, tail = (as_text_cell(row[name]) for name in ("head", "relation", "tail"))
        writer.writerow([row["query"], head, relation, row["rank"], tail, f"{row['probability']:.6f}"])
    return text.getvalue()


def as_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(f"{row['probability']:.4f}  {' '.join(row['tail'].split())}\n" for row in rows)
