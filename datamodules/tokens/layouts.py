"""Finds the token shards in a folder: litrig's own, nanoGPT's, build-nanogpt's, llm.c's and numbered .npy files.

People keep other .npy and .bin files beside their tokens, such as val_losses.npy. Hidden files are ignored. Any other
file that is left out is named in a warning, and one that may be a damaged shard is an error.
"""

import json
import pickle
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ...core.errors import UserError, first_line, require
from ...core.files import natural_key
from ...core.messages import warn
from ...core.run.folder import check_format, shown
from ...core.tokenizer import Tokenizer
from .shards import Shard, checked_shard, may_hold_integers, other_content, read_shard

META = "meta.json"
KIND = "litrig-tokens"
SHARD_SUFFIXES = (".bin", ".npy")
#: The split that a word in a file's name stands for.
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}
_MAX_NAMES_SHOWN = 10


@dataclass
class TokenFolder:
    """The shards of each split, and what the folder says about their vocabulary."""

    splits: dict[str, list[Shard]] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None
    vocab_size: int | None = None
    #: The split sizes. ``corpus`` identifies the text however it is split, and ``train`` counts the training tokens.
    division: dict[str, Any] | None = None
    #: For a mix of corpora, which follow each other in each split: their numbers of tokens, by name and split.
    corpora: dict[str, dict[str, int]] = field(default_factory=dict)


def no_split(folder: Path, split: str) -> str:
    """Returns the error message for a prepared folder that lacks a split."""
    if split == "train":
        return f"{shown(folder)} has no train split. Add a token file with train in its name."
    instead = ", or use validate" if split == "test" else ""
    return (
        f"{shown(folder)} has no {split} split. Train a new run with one, from --{split}_fraction 0.1 in prepare "
        f"or --data.{split}_fraction 0.1 on raw files{instead}."
    )


def holds_tokens(path: Path) -> bool:
    """Returns whether the path names token files, rather than raw files that must be prepared first."""
    if path.is_dir():
        return any(_splits_named(file) or may_hold_integers(file) for file in _candidate_files(path))
    return path.suffix.lower() in SHARD_SUFFIXES


def read_folder(folder: Path) -> TokenFolder:
    """Finds and checks a folder's shards and its vocabulary. It reads only the start of each shard."""
    require(folder.exists(), f"--data.path {folder} does not exist.")
    require(
        holds_tokens(folder),
        f"{folder} has no .bin or .npy token files. For text, first run: litrig prepare text {folder} --out DIR",
    )
    require(folder.is_dir(), f"--data.path {folder} is one token file. Give the folder with its train and val files.")
    meta = _read_meta(folder / META)
    found = TokenFolder(_find_shards(folder, meta))
    if "val" not in found.splits and "test" in found.splits and not meta:
        # A folder with only train and test uses the latter to watch training, so it is no untouched test split.
        found.splits["val"] = found.splits.pop("test")
    if token_counts := meta.get("tokens"):
        corpus = [meta["documents"], meta["characters"]] if "documents" in meta else [sum(token_counts.values())]
        found.division = {"corpus": corpus, "train": token_counts.get("train", 0)}
        if "stretches" in meta:
            found.division["stretches"] = meta["stretches"]
    found.corpora = meta.get("corpora", {})
    found.tokenizer = _read_tokenizer(folder, meta)
    if found.tokenizer is None and (folder / "meta.pkl").exists():
        found.tokenizer, found.vocab_size = _read_nanogpt_vocabulary(folder / "meta.pkl")
    return found


def _candidate_files(folder: Path) -> list[Path]:
    """Lists the visible .bin and .npy files, in natural order. macOS writes a hidden ._train.bin beside train.bin."""
    paths = (path for path in folder.iterdir() if path.suffix.lower() in SHARD_SUFFIXES)
    return sorted((path for path in paths if not path.name.startswith(".") and not path.is_dir()), key=natural_key)


def _splits_named(path: Path) -> set[str]:
    return {SPLIT_WORDS[word] for word in re.findall("[a-z]+", path.stem.lower()) if word in SPLIT_WORDS}


def _series_of(path: Path) -> tuple[str, ...]:
    """Returns the words that the shards of one dataset share: ("web", "npy") for web_train_01.npy and web_val.npy."""
    return tuple(word for word in re.findall("[a-z]+", path.name.lower()) if word not in SPLIT_WORDS)


def _find_shards(folder: Path, meta: dict[str, Any]) -> dict[str, list[Shard]]:
    """Returns the shards of each split, and warns about the files that it leaves out."""
    prepared = {split: [_prepared_shard(folder, split, meta)] for split in meta.get("tokens", {})}
    prepared_paths = {shards[0].path for shards in prepared.values()}
    reasons_left_out: dict[Path, str] = {}
    shard_paths, not_tokens = [], []
    for path in _candidate_files(folder):
        if path in prepared_paths:
            continue
        require(path.exists(), f"{path} is a link to a file that does not exist. Mend or remove it.")
        if not _splits_named(path):
            reasons_left_out[path] = "its name has no train, val or test"
        elif _splits_named(path) & prepared.keys():
            reasons_left_out[path] = f"{META} does not list it"
        elif content := other_content(path):
            reasons_left_out[path] = f"it holds {content}, not one row of token ids"
            not_tokens.append(path)
        else:
            shard_paths.append(path)

    # A file that is named like the shards, or that is all there is, was meant as one: reading it raises the error.
    series = {_series_of(path) for path in (*prepared_paths, *shard_paths)}
    shard_paths += [path for path in not_tokens if not series or _series_of(path) in series]
    splits = prepared | _read_shards(shard_paths)
    require(
        splits,
        f"No token file in {folder} has train, val or test in its name. Rename them: train.bin, val.bin. "
        f"If the folder's data is text or MIDI, move {_listed([path.name for path in reasons_left_out])} away.",
    )
    if reasons_left_out:
        listed = _listed([f"{path.name} ({reason})" for path, reason in reasons_left_out.items()])
        warn(f"Left out of the tokens in {shown(folder)}: {listed}.")
    return splits


def _prepared_shard(folder: Path, split: str, meta: dict[str, Any]) -> Shard:
    path = folder / f"{split}.bin"
    require(path.is_file(), f"{path} is missing. Copy or prepare the folder again.")
    return checked_shard(path, meta["dtype"], 0, meta["tokens"][split])


def _read_shards(paths: list[Path]) -> dict[str, list[Shard]]:
    """Opens the files and groups them by the split in their names."""
    splits = defaultdict(list)
    for path in paths:
        named = sorted(_splits_named(path))
        require(len(named) == 1, f"The name of {path} has both {' and '.join(named)}. Rename it to have one.")
        splits[named[0]].append(read_shard(path))
    for split, shards in splits.items():
        # Nothing tells train_lengths.npy from a second corpus, so both are read, and the user is told.
        examples = {_series_of(shard.path): shard.path.name for shard in shards}
        if len(examples) > 1:
            warn(
                f"The {split} split joins files that are named in different ways: {_listed(list(examples.values()))}. "
                "Move away any that is not meant as tokens."
            )
    return dict(splits)


def _listed(names: list[str]) -> str:
    more = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _read_meta(path: Path) -> dict[str, Any]:
    """Returns the meta.json that litrig wrote, or {} if there is none or it is another program's."""
    if not path.exists():
        return {}
    try:
        meta = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy or prepare the folder again.") from error
    if not isinstance(meta, dict) or meta.get("kind") != KIND:
        return {}
    check_format(meta["format"], path.parent)
    return meta


def _read_tokenizer(folder: Path, meta: dict[str, Any]) -> Tokenizer | None:
    for path in (folder / "tokenizer.json", folder / "vocab.json"):
        if path.exists():
            try:
                return Tokenizer.stored(path.read_text(encoding="utf-8"), meta) if meta else Tokenizer.from_file(path)
            except Exception as error:  # the tokenizers library raises a bare Exception
                raise UserError(
                    f"{path} is no tokenizer in the format of the tokenizers library ({first_line(error)}). "
                    "Move it away, and give --data.tokenizer or --data.vocab_size."
                ) from error
    return None


class _PlainUnpickler(pickle.Unpickler):
    """Loads dicts, lists, strings and numbers, and refuses everything that would need an import."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and litrig runs no code from a file")


def _read_nanogpt_vocabulary(path: Path) -> tuple[Tokenizer | None, int]:
    """Returns the character tokenizer in nanoGPT's meta.pkl, if it has one, and the size of the vocabulary."""
    try:
        with path.open("rb") as file:
            meta = _PlainUnpickler(file).load()
        vocab_size = int(meta["vocab_size"])
        has_characters = "stoi" in meta and all(len(token) == 1 for token in meta["stoi"])
        return Tokenizer.of_characters(meta["stoi"]) if has_characters else None, vocab_size
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is not a plain dict with a vocab_size ({first_line(error)}). Remove it and give --data.vocab_size."
        ) from error
