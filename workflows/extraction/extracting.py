"""The extract verb."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypedDict, Unpack, overload

from tqdm import tqdm

from ...core.errors import UserError, require
from ...core.files import atomic_file
from ...core.messages import counted, say, warn
from ...core.run.folder import StrPath
from ...datamodules.prepare.sources import text_encoding
from ...datamodules.prepare.text.documents import is_text_file
from ...lit_models import GraphMERT
from ..outputs import check_new, check_plot_path
from ..weights.trained import load_for
from .graph_plot import plot_graph
from .merged_graph import MergedGraph, write_graphml, write_turtle
from .passages import Passage, Reader, check_inputs
from .rows import Row, write_csv, write_json_lines

_BATCH_SIZE = 32
_MAX_NAMES_SHOWN = 20
_ROW_WRITERS = {".jsonl": write_json_lines, ".csv": write_csv}
_GRAPH_WRITERS = {".ttl": write_turtle, ".graphml": write_graphml}

Inputs = StrPath | Sequence[StrPath]


@dataclass
class Summary:
    """What an extraction read and found. A triple counts once for each passage that states it."""

    threshold: float
    triples: int = 0
    passages: int = 0
    files: int = 0


class _Options(TypedDict, total=False):
    threshold: float | None
    relations: str | Sequence[str] | None
    as_written: bool
    text_field: str | None
    encoding: str
    plot: StrPath | None


@overload
def extract(run: StrPath, inputs: Inputs, out: None = None, **options: Unpack[_Options]) -> list[Row]: ...
@overload
def extract(run: StrPath, inputs: Inputs, out: StrPath, **options: Unpack[_Options]) -> Summary: ...
@overload
def extract(
    run: StrPath,
    inputs: Inputs,
    out: StrPath | None = None,
    *,
    on_row: Callable[[Row], object],
    **options: Unpack[_Options],
) -> Summary: ...
def extract(
    run: StrPath,
    inputs: Inputs,
    out: StrPath | None = None,
    *,
    threshold: float | None = None,
    relations: str | Sequence[str] | None = None,
    as_written: bool = False,
    text_field: str | None = None,
    encoding: str = "utf-8",
    plot: StrPath | None = None,
    on_row: Callable[[Row], object] | None = None,
) -> list[Row] | Summary:
    """Finds the triples that files state, and returns them as rows.

    A row has ``source``, ``line`` (from 1), ``head``, ``relation``, ``tail``, ``probability`` and ``evidence``.
    Given ``out`` or ``on_row``, it keeps no rows in memory, and returns a :class:`Summary` of counts instead.

    Args:
        run: The run folder, checkpoint file or export of a GraphMERT that was trained to extract.
        inputs: Files, folders, globs or URLs: of text as ``prepare text`` takes it, or of Python for a code model.
        out: A new file: .jsonl or .csv for the rows, .ttl or .graphml for the graph with equal triples merged.
        threshold: The least probability of a triple. By default the one that was chosen on validation.
        relations: Keep only these, in any letter case: a sequence, or names between commas.
        as_written: Give heads and tails as the text has them, and not as the training graph would name them.
        text_field: The JSON field or Parquet column with the text. By default text, else sent or sentence.
        encoding: Of text and JSON Lines files. Python source declares its own.
        plot: Also draw the graph's best-connected part in this new .png, .svg or .pdf file.
        on_row: Is called with each row as soon as it is found.
    """
    require(not (is_text_file(str(run)) and Path(run).is_file()), f"Give the run first, and then {run}.")
    require(threshold is None or 0 <= threshold <= 1, f"--threshold must be from 0 to 1, not {threshold}.")
    names = _relation_names(relations)
    text_encoding(encoding)  # refuses a bad one before the model is read
    _check_outputs(out, plot)
    check_inputs(inputs)
    model = load_for("extract triples", run, GraphMERT)
    require(
        model.can_extract,
        f"{run} was not trained to extract triples. Train with --config graphmert-extract, or with --data.extract true "
        "on another GraphMERT preset.",
    )
    if model.tokenizer is None:
        raise UserError(f"{run} was not trained on ChainGraphs, so its tokenizer is not known.")
    kept = _known_relations(names, model.relations) if names else None
    reader = Reader(inputs, model.tokenizer, model.reads_code, text_field, encoding)

    summary = Summary(model.threshold if threshold is None else threshold)
    # Rows on the screen show the progress, and would tear a bar.
    has_bar = not (on_row and sys.stdout.isatty())
    rows = _find_rows(model, _read_passages(reader, summary, has_bar), kept, as_written, summary)
    graph = MergedGraph(exact=model.reads_code)
    if plot or _suffix(out) in _GRAPH_WRITERS:
        rows = _passed_to(graph.add, rows)
    if on_row:
        rows = _passed_to(on_row, rows)

    result: list[Row] | Summary = summary
    if out:
        _write(rows, graph, Path(out))
    elif on_row:
        _exhaust(rows)
    else:
        result = list(rows)
    if plot:
        plot_graph(graph, Path(plot))
        say(f"Drew {plot}.")
    say(_describe(summary, graph, out))
    return result


def _suffix(path: StrPath | None) -> str:
    return Path(path or "").suffix.lower()


def _check_outputs(out: StrPath | None, plot: StrPath | None) -> None:
    formats = [*_ROW_WRITERS, *_GRAPH_WRITERS]
    require(not out or _suffix(out) in formats, f"--out {out} must end in {', '.join(formats)}.")
    check_plot_path(plot)
    check_new(out, plot)
    for path in filter(None, (out, plot)):
        folder = next(parent for parent in Path(path).absolute().parents if parent.exists())
        require(folder.is_dir(), f"{path} cannot be written, since {folder} is no folder.")


def _relation_names(relations: str | Sequence[str] | None) -> list[str]:
    given = relations.split(",") if isinstance(relations, str) else relations or ()
    names = list(dict.fromkeys(name.strip() for name in given if name.strip()))
    require(names or relations is None, "--relations names none. Leave it out to keep them all.")
    return names


def _known_relations(names: list[str], known: Sequence[str]) -> set[str]:
    """Returns those of the names that the model knows, in lower case."""
    unknown = [name for name in names if name.lower() not in known]
    require(len(unknown) < len(names), f"The model knows none of --relations {_some(names)}. It knows {_some(known)}.")
    if unknown:
        warn(f"The model does not know {len(unknown)} of --relations, and will not find them: {_some(unknown)}.")
    return {name.lower() for name in names}.intersection(known)


def _some(names: Sequence[str]) -> str:
    unlisted = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {unlisted:,} more" if unlisted > 0 else "")


def _read_passages(reader: Reader, summary: Summary, has_bar: bool) -> Iterator[Passage]:
    """Yields the passages of every file, and counts both in the summary."""
    with tqdm(unit=" passages", leave=False, delay=1, disable=None if has_bar else True) as bar:
        for number, source in enumerate(reader.files, start=1):
            bar.set_description_str(f"File {number:,} of {len(reader.files):,}", refresh=False)
            for passage in reader.passages(source):
                summary.passages += 1
                bar.update()
                yield passage
    reader.skipped.report(len(reader.files), listed_in=None)
    summary.files = len(reader.files) - len(reader.skipped)


def _find_rows(
    model: GraphMERT, passages: Iterator[Passage], relations: set[str] | None, as_written: bool, summary: Summary
) -> Iterator[Row]:
    """Yields the passages' triples, if need be only those of some relations, and counts them in the summary."""
    while batch := list(islice(passages, _BATCH_SIZE)):
        found = model.extract([passage.text for passage in batch], summary.threshold, as_written)
        for passage, triples in zip(batch, found, strict=True):
            for triple in triples:
                if relations is None or triple.relation.lower() in relations:
                    summary.triples += 1
                    line, evidence = passage.evidence(triple)
                    yield Row(
                        source=passage.source,
                        line=line,
                        head=triple.head,
                        relation=triple.relation,
                        tail=triple.tail,
                        probability=round(triple.probability, 6),
                        evidence=evidence,
                    )


def _passed_to(receive: Callable[[Row], object], rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        receive(row)
        yield row


def _exhaust(rows: Iterable[Row]) -> None:
    for _ in rows:
        pass


def _write(rows: Iterable[Row], graph: MergedGraph, path: Path) -> None:
    """Writes the rows, or the graph that fills as they are read."""
    with atomic_file(path) as file:
        if write_rows := _ROW_WRITERS.get(_suffix(path)):
            write_rows(rows, file)
        else:
            _exhaust(rows)
            _GRAPH_WRITERS[_suffix(path)](graph, file)
        # Another command may have taken the name during a long run.
        check_new(path)


def _describe(summary: Summary, graph: MergedGraph, out: StrPath | None) -> str:
    found = counted(summary.triples, "triple") if summary.triples else "no triples"
    distinct = f" ({len(graph.edges):,} distinct)" if graph.edges else ""
    read = f"{counted(summary.passages, 'passage')} of {counted(summary.files, 'file')}"
    advice = " A lower --threshold may find some." if summary.passages and summary.threshold else ""
    written = f" Wrote {out}." if out else ""
    return (
        f"Found {found}{distinct} in {read}, at threshold {summary.threshold:.3g}."
        f"{'' if summary.triples else advice}{written}"
    )
