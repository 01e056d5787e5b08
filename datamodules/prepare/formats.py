"""The raw formats of litrig's own DataModules, which are those of ``litrig prepare``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ...core.errors import require
from ...core.language.chat import ChatTemplate
from ...core.messages import counted, say
from ...core.raw_data import Meta, Options, RawFormat
from ...core.run.folder import StrPath
from ..graphs.store import holds_graphs
from ..market.shard_catalog import shard_files
from ..tokens.layouts import holds_tokens
from ..tokens.music_vocabulary import has_bars
from . import tables
from .chats import prepare_chats, records
from .file_format import prepared_contents
from .graphs.dataset import describe_triples, graph_files, prepare_graphs
from .market.reports import describe_market
from .market.shards import prepare_market
from .midi import pieces
from .sources import is_url, list_files, suffix_of
from .text import documents
from .text.corpus import prepare_text

_SPLIT_OPTIONS = ("val_fraction", "test_fraction")
_TOKENIZER_OPTIONS = ("tokenizer", "vocab_size")


def _by_split(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in counts.items())


def _of_corpora(meta: Meta) -> str:
    corpora = meta.get("corpora", ())
    return f" of the corpora {', '.join(corpora)}" if len(corpora) > 1 else ""


def _with_rules(options: Options, rules: str, later_option: str) -> Options:
    """Settles the version of the rules. The first rules' folders have names made without it or the later option."""
    settled = {name: value for name, value in options.items() if name not in (rules, later_option)}
    if options.get(later_option):
        settled[later_option] = options[later_option]
    return settled if options.get(rules, 1) == 1 else settled | {rules: 2}


class TextFormat(RawFormat):
    """Text files, which become token files."""

    name = "text"
    holds = "tokens"
    options = (*_TOKENIZER_OPTIONS, *_SPLIT_OPTIONS, "encoding", "markers", "text_rules")
    model_options = ("tokenizer",)
    kept_options = MappingProxyType({"text_rules": 1})

    def prepare(self, inputs: Sequence[str], out: StrPath, **options: Any) -> Meta:
        return prepare_text(inputs, out, **options)

    def list_files(self, path: str, options: Options) -> list[str]:
        return list_files(path, documents.is_text_file, documents.KINDS)

    def is_prepared(self, path: str) -> bool:
        return not is_url(path) and holds_tokens(Path(path))

    def describe(self, meta: Meta) -> str:
        vocabulary = f"a vocabulary of {meta['vocab_size']:,}"
        documents = counted(meta["documents"], "document") + _of_corpora(meta)
        return f"{documents}, {vocabulary}, and tokens: {_by_split(meta['tokens'])}"

    def settle_options(self, options: Options) -> Options:
        tokenizer = options.get("tokenizer") or "bpe"
        vocab_size = options.get("vocab_size") if tokenizer == "bpe" else None
        options = options | {"tokenizer": tokenizer, "vocab_size": vocab_size}
        if options.get("text_rules", 1) == 1:
            # The folders of these rules have names that were made without the two options.
            return {name: value for name, value in options.items() if name not in ("markers", "text_rules")}
        return options | {"text_rules": 2}

    def options_for_files(self, files: Sequence[str], options: Options) -> Options:
        return {"text_rules": 1} | options

    def reads_folders(self, options: Options) -> bool:
        return "text_rules" in options

    def unused_options(self, path: str) -> Sequence[str]:
        # Token files that come with no tokenizer are described by the tokenizer's options.
        has_tokenizer = Path(path, "tokenizer.json").exists()
        return [name for name in self.options if has_tokenizer or name not in _TOKENIZER_OPTIONS]


class ChatFormat(RawFormat):
    """Chats or text, which become the examples on which a pretrained model is fine-tuned."""

    name = "chats"
    holds = "examples"
    options = ("tokenizer", "revision", *_SPLIT_OPTIONS, "encoding", "markers")

    def prepare(self, inputs: Sequence[str], out: StrPath, **options: Any) -> Meta:
        return prepare_chats(inputs, out, **options)

    def list_files(self, path: str, options: Options) -> list[str]:
        return list_files(path, records.is_chat_file, records.KINDS)

    def is_prepared(self, path: str) -> bool:
        return prepared_contents(path) == self.holds

    def describe(self, meta: Meta) -> str:
        return f"examples{_of_corpora(meta)}: {_by_split(meta['examples'])}; tokens: {_by_split(meta['tokens'])}"

    def settle_options(self, options: Options) -> Options:
        require(options.get("tokenizer"), "Give --data.tokenizer, the model whose chat template to use.")
        template = ChatTemplate.load(options["tokenizer"], options.get("revision"))
        return {name: value for name, value in options.items() if name != "revision"} | {"tokenizer": template}

    def reads_folders(self, options: Options) -> bool:
        return True


class MidiFormat(RawFormat):
    """MIDI files or the JSB Chorales, which become token files."""

    name = "midi"
    holds = "tokens"
    options = (*_SPLIT_OPTIONS, "tokenization", "midi_rules")
    model_options = ("tokenizer",)
    kept_options = MappingProxyType({"midi_rules": 1})

    def prepare(self, inputs: Sequence[str], out: StrPath, **options: Any) -> Meta:
        return pieces.prepare_midi(inputs, out, **options)

    def list_files(self, path: str, options: Options) -> list[str]:
        return list_files(path, pieces.is_midi_file, pieces.KINDS)

    def is_prepared(self, path: str) -> bool:
        return not is_url(path) and holds_tokens(Path(path))

    def describe(self, meta: Meta) -> str:
        return f"pieces: {_by_split(meta['pieces'])}; tokens: {_by_split(meta['tokens'])}"

    def settle_options(self, options: Options) -> Options:
        options = dict(options)
        trained = options.pop("tokenizer", None)
        is_remi = has_bars(trained) if trained else options.get("tokenization") == "remi"
        return _with_rules(options | {"tokenization": "remi" if is_remi else None}, "midi_rules", "tokenization")

    def options_for_files(self, files: Sequence[str], options: Options) -> Options:
        return {"midi_rules": 1} | options


class MarketFormat(RawFormat):
    """Tables of price bars, which become monthly shards."""

    name = "market"
    holds = "bars"
    options = ("timezone", "extra_columns", "market_rules")
    reads_file_names = True
    kept_options = MappingProxyType({"market_rules": 1})

    def prepare(self, inputs: Sequence[str], out: StrPath, **options: Any) -> Meta:
        meta = prepare_market(inputs, out, **options)
        say(describe_market(meta))
        return meta

    def list_files(self, path: str, options: Options) -> list[str]:
        return list_files(path, tables.is_table_file, tables.KINDS)

    def is_prepared(self, path: str) -> bool:
        return bool(shard_files(path))

    def describe(self, meta: Meta) -> str:
        return counted(meta["shards"], "monthly shard")

    def settle_options(self, options: Options) -> Options:
        return _with_rules(options, "market_rules", "extra_columns")

    def options_for_files(self, files: Sequence[str], options: Options) -> Options:
        return {"market_rules": 1} | options

    def reads_folders(self, options: Options) -> bool:
        return "market_rules" in options

    def unused_options(self, path: str) -> Sequence[str]:
        return ("timezone", "market_rules")


class GraphFormat(RawFormat):
    """Python source, text or sentences with triples, or .pt files, which become chain graphs."""

    name = "graphs"
    holds = "graphs"
    options = (*_TOKENIZER_OPTIONS, *_SPLIT_OPTIONS, "encoding", "triples", "text_field", "graph_rules")
    file_options = ("triples",)
    model_options = ("tokenizer", "relations")
    kept_options = MappingProxyType({"graph_rules": 1})

    def prepare(self, inputs: Sequence[str], out: StrPath, **options: Any) -> Meta:
        return prepare_graphs(inputs, out, **options)

    def list_files(self, path: str, options: Options) -> list[str]:
        return graph_files(path, options.get("triples"), options.get("encoding") or "utf-8")

    def is_prepared(self, path: str) -> bool:
        return not is_url(path) and holds_graphs(Path(path))

    def describe(self, meta: Meta) -> str:
        return f"graphs, split by {meta['split_by']}: {_by_split(meta['graphs'])}; {describe_triples(meta)}"

    def settle_options(self, options: Options) -> Options:
        tokenizer = options.get("tokenizer") or None
        vocab_size = options.get("vocab_size") if tokenizer in ("bpe", None) else None
        return _with_rules(options | {"tokenizer": tokenizer, "vocab_size": vocab_size}, "graph_rules", "text_field")

    def options_for_files(self, files: Sequence[str], options: Options) -> Options:
        options = {"graph_rules": 1} | options
        # A .pt file holds ids, so no tokenizer is trained.
        return options | {"vocab_size": None} if suffix_of(files[0]) == ".pt" else options


TEXT = TextFormat()
CHATS = ChatFormat()
MIDI = MidiFormat()
MARKET = MarketFormat()
GRAPHS = GraphFormat()
BY_NAME = {raw_format.name: raw_format for raw_format in (TEXT, CHATS, MARKET, GRAPHS, MIDI)}
