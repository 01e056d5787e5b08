"""The prepare verb, and the preparing of raw files that ``--data.path`` names."""

import glob
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...core.errors import UserError, require
from ...core.files import content_digest, digest, read_json, remove_partials
from ...core.messages import counted, say
from ...core.run.folder import StrPath, shown
from ...core.tokenizer import Tokenizer
from ...datamodules.graphs.store import holds_graphs
from ...datamodules.market.shard_catalog import shard_files
from ...datamodules.prepare import tables
from ...datamodules.prepare.demo import DEMOS, demos_written_out, write_demo
from ...datamodules.prepare.graphs import dataset as graphs
from ...datamodules.prepare.market.shards import describe_market, prepare_market
from ...datamodules.prepare.midi import pieces as midi
from ...datamodules.prepare.sources import is_url, list_files
from ...datamodules.prepare.text import documents
from ...datamodules.prepare.text.corpus import prepare_text
from ...datamodules.tokens.layouts import holds_tokens

Options = dict[str, Any]


@dataclass(frozen=True)
class _Kind:
    prepare: Callable[..., dict[str, Any]]
    #: What a prepared folder holds, from its meta.json.
    contents: Callable[[dict[str, Any]], str]
    #: The raw files that a path and the options below name.
    files: Callable[[str, Options], list[str]]
    #: The DataModule's arguments that say how raw files are prepared.
    options: tuple[str, ...]
    is_prepared: Callable[[str], bool]
    #: What the prepared folder is called in messages.
    makes: str
    #: Whether a file's name is part of its content, as a ticker is.
    names_count: bool = False


def _by_split(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in counts.items())


def _text_contents(meta: dict[str, Any]) -> str:
    vocabulary = f"a vocabulary of {meta['vocab_size']:,}"
    return f"{counted(meta['documents'], 'document')}, {vocabulary}, and tokens: {_by_split(meta['tokens'])}"


def _market_contents(meta: dict[str, Any]) -> str:
    return counted(meta["shards"], "monthly shard")


def _midi_contents(meta: dict[str, Any]) -> str:
    return f"pieces: {_by_split(meta['pieces'])}; tokens: {_by_split(meta['tokens'])}"


def _graph_contents(meta: dict[str, Any]) -> str:
    return f"graphs, split by {meta['split_by']}: {_by_split(meta['graphs'])}; {graphs.describe_triples(meta)}"


def _lister(is_wanted: Callable[[str], bool], suffixes: str) -> Callable[[str, Options], list[str]]:
    return lambda path, _: list_files(path, is_wanted, suffixes)


def _local(holds: Callable[[Path], bool]) -> Callable[[str], bool]:
    return lambda source: not is_url(source) and holds(Path(source))


_FRACTIONS = ("val_fraction", "test_fraction")
_TEXT_OPTIONS = ("tokenizer", "vocab_size", *_FRACTIONS, "encoding")
_KINDS = {
    "text": _Kind(
        prepare_text,
        _text_contents,
        _lister(documents.is_text_file, documents.KINDS),
        _TEXT_OPTIONS,
        _local(holds_tokens),
        "tokens",
    ),
    "market": _Kind(
        prepare_market,
        _market_contents,
        _lister(tables.is_table_file, tables.KINDS),
        ("timezone",),
        lambda source: bool(shard_files(source)),
        "bars",
        names_count=True,
    ),
    "graphs": _Kind(
        graphs.prepare_graphs,
        _graph_contents,
        lambda path, options: graphs.graph_files(path, options["triples"]),
        (*_TEXT_OPTIONS, "triples"),
        _local(holds_graphs),
        "graphs",
    ),
    "midi": _Kind(
        midi.prepare_midi,
        _midi_contents,
        _lister(midi.is_midi_file, midi.KINDS),
        _FRACTIONS,
        _local(holds_tokens),
        "tokens",
    ),
}
_HOLDINGS = {f"litrig-{kind.makes}": kind.makes for kind in _KINDS.values()}


def prepare(kind: str, inputs: StrPath | Sequence[StrPath], out: StrPath, **options: Any) -> dict[str, Any]:
    """Turn people's files into a folder for ``--data.path``; returns its meta.json.

    ``kind`` is text, market, graphs or midi. The options are those of ``litrig.datamodules.prepare.prepare_KIND``.
    """
    require(kind in _KINDS, f"litrig cannot prepare {kind!r}; it prepares {', '.join(_KINDS)}.")
    with demos_written_out(kind, inputs) as files:
        meta = _KINDS[kind].prepare(files, out, **options)
    if kind == "market":
        say(describe_market(meta))
    say(f"Wrote {shown(Path(out))}: {_KINDS[kind].contents(meta)}.")
    return meta


def portable_path(path: str) -> str:
    """A ``--data.path`` that means the same from any working folder."""
    return path if is_url(path) or path in DEMOS else os.path.abspath(Path(path).expanduser())  # noqa: PTH100


def is_prepared(kind: str, source: str) -> bool:
    if source in DEMOS or (glob.has_magic(source) and not Path(source).exists()):
        return False
    meta = read_json(Path(source, "meta.json")) if Path(source).is_dir() else {}
    holds = _HOLDINGS.get(str(meta.get("kind"))) if isinstance(meta, dict) else None
    require(
        holds in (None, _KINDS[kind].makes),
        f"--data.path {shown(Path(source))} holds prepared {holds}, and this model reads {_KINDS[kind].makes}.",
    )
    return _KINDS[kind].is_prepared(source)


def prepare_once(
    kind: str,
    data: Mapping[str, Any],
    store: Path,
    tokenizer: Tokenizer | None,
    relations: Sequence[str] | None = None,
) -> str:
    """Prepare the raw files of a DataModule's arguments under ``store``; returns the folder.

    The folder is named after the files' content and the settings, so it is reused only while those are the same, and
    changed files never overwrite what a run was trained on. ``tokenizer`` and ``relations`` are a trained model's.
    """
    source, options = data["path"], {name: data[name] for name in _KINDS[kind].options}
    if "tokenizer" in options:
        options["tokenizer"] = tokenizer or options["tokenizer"] or ("bpe" if kind == "text" else None)
        options["vocab_size"] = options["vocab_size"] if options["tokenizer"] in ("bpe", None) else None
    if relations:
        options["relations"] = relations
    settings = {name: value.definition if isinstance(value, Tokenizer) else value for name, value in options.items()}
    files = [source] if is_url(source) or source in DEMOS else _KINDS[kind].files(source, options)
    if kind == "graphs" and files[0].lower().endswith(".pt"):
        options["vocab_size"] = None  # a preset's, for the tokenizer that it would otherwise train
    if options.get("triples") and not is_url(options["triples"]):
        require(Path(options["triples"]).is_file(), f"--data.triples {options['triples']} does not exist.")
        settings["triples"] = content_digest([Path(options["triples"])])
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(store / ".lock"):
        remove_partials(store)
        files = write_demo(kind, source, store) if source in DEMOS else files
        content: Any = source if is_url(source) else content_digest([Path(name) for name in files])
        if _KINDS[kind].names_count:
            content = content, [Path(name).name for name in files]
        folder = store / digest(json.dumps([content, settings], sort_keys=True).encode())[:12]
        if not folder.exists():
            try:
                prepare(kind, files, folder, **options)
            except UserError as error:
                if not re.search("--(columns|date_order|decimal|price_scale|ticker|text_field)", str(error)):
                    raise
                raise UserError(f"{error} These are options of `litrig prepare {kind}`: run that first.") from error
    return str(folder)


def trained_on(kind: str, data: Mapping[str, Any], store: Path, checkpoint: Mapping[str, Any]) -> str | None:
    """The folder under ``store`` that a checkpoint was trained on, if these arguments name the same raw files."""
    recorded = checkpoint.get("litrig", {}).get("config", {}).get("data", {}).get("init_args", {})
    if any(recorded.get(name) != data[name] for name in ("path", *_KINDS[kind].options)):
        return None
    folder = store / Path(checkpoint["datamodule_hyper_parameters"]["path"]).name
    return str(folder) if folder.is_dir() else None


def is_gone(source: str) -> bool:
    return not (is_url(source) or source in DEMOS or glob.has_magic(source) or Path(source).exists())
