"""Finds the token shards in a folder: litrig's own, nanoGPT's, build-nanogpt's, llm.c's and numbered .npy files."""

import json
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import UserError, first_line, require
from ...core.files import natural_key
from ...core.run.folder import check_format, shown
from ...core.tokenizer import Tokenizer

META, KIND = "meta.json", "litrig-tokens"
SHARD_SUFFIXES = (".bin", ".npy")
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}
_LLMC_HEADER_BYTES = 1024
_LLMC_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}


@dataclass(frozen=True)
class Shard:
    """``count`` ids of one type, starting ``offset`` bytes into a file."""

    path: Path
    dtype: str
    offset: int
    count: int

    def map(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.count,)))


@dataclass
class TokenFolder:
    splits: dict[str, list[Shard]] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None
    vocab_size: int | None = None
    #: The sizes by which to know the ``corpus`` however it is divided, and that of its ``train`` split.
    division: dict[str, Any] | None = None


def no_split(folder: Path, split: str) -> str:
    if split == "train":
        return f"{shown(folder)} has no train split. Add a token file with train in its name."
    instead = ", or use validate" if split == "test" else ""
    return (
        f"{shown(folder)} has no {split} split. Train a new run with one, from --{split}_fraction 0.1 in prepare "
        f"or --data.{split}_fraction 0.1 on raw files{instead}."
    )


def holds_tokens(path: Path) -> bool:
    """Whether the path is token files rather than text to prepare."""
    if path.is_dir():
        return any(file.suffix.lower() in SHARD_SUFFIXES for file in path.iterdir())
    return path.suffix.lower() in SHARD_SUFFIXES


def read_folder(folder: Path) -> TokenFolder:
    require(folder.exists(), f"--data.path {folder} does not exist.")
    require(
        holds_tokens(folder),
        f"{folder} has no .bin or .npy token files. For text, first run: litrig prepare text {folder} --out DIR",
    )
    require(folder.is_dir(), f"--data.path {folder} is one token file. Give the folder with its train and val files.")
    found = TokenFolder()
    meta = _read_meta(folder / META)
    for path in sorted(folder.iterdir(), key=natural_key):
        split = _split_of(path)
        if split:
            shard = _read_npy(path) if path.suffix.lower() == ".npy" else _read_bin(path, meta, split)
            found.splits.setdefault(split, []).append(shard)
    for split in meta.get("tokens", {}):
        require(split in found.splits, f"{folder / split}.bin is missing. Copy or prepare the folder again.")
    require(found.splits, f"No token file in {folder} has train, val or test in its name. Rename them: train.bin, ...")
    if "val" not in found.splits and "test" in found.splits and not meta:
        # Folders with only train and test use the latter to watch training, so it is no untouched test split.
        found.splits["val"] = found.splits.pop("test")
    if tokens := meta.get("tokens"):
        corpus = [meta["documents"], meta["characters"]] if "documents" in meta else [sum(tokens.values())]
        found.division = {"corpus": corpus, "train": tokens.get("train", 0)}
    _read_vocabulary(folder, found)
    return found


def _split_of(path: Path) -> str | None:
    if path.suffix.lower() not in SHARD_SUFFIXES or path.name.startswith("."):
        return None
    splits = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", path.stem.lower()) if word in SPLIT_WORDS}
    require(len(splits) < 2, f"The name of {path} has both {' and '.join(sorted(splits))}. Rename it to have one.")
    return next(iter(splits), None)


def _read_meta(path: Path) -> dict[str, Any]:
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


def _whole_shard(path: Path, dtype: str, offset: int, count: int) -> Shard:
    expected, actual = offset + count * np.dtype(dtype).itemsize, path.stat().st_size
    require(
        actual == expected,
        f"{path} is {'truncated' if actual < expected else 'too long'}: it has {actual:,} bytes, "
        f"and its {count:,} tokens need {expected:,}. Copy or prepare it again.",
    )
    require(count, f"{path} is empty. Remove it, or copy or prepare it again.")
    return Shard(path, dtype, offset, count)


def _read_bin(path: Path, meta: dict[str, Any], split: str) -> Shard:
    if split in meta.get("tokens", {}):
        return _whole_shard(path, meta["dtype"], 0, meta["tokens"][split])
    header = np.fromfile(path, "<i4", 3).tolist()
    if len(header) == 3 and header[0] in _LLMC_FORMATS:
        version, dtype = _LLMC_FORMATS[header[0]]
        require(header[1] == version, f"{path} has an llm.c header of version {header[1]}; litrig reads {version}.")
        return _whole_shard(path, dtype, _LLMC_HEADER_BYTES, header[2])
    shard = _whole_shard(path, "<u2", 0, (path.stat().st_size + 1) // 2)
    start = shard.map()[:4096]
    require(
        len(start) < 64 or not start.any() or np.median(start[1::2]) > 0 or np.median(start[::2]) == 0,
        f"Read as uint16, every second id of {path} is 0, so it probably holds wider integers. "
        "Save the ids with numpy.save, which records their type.",
    )
    return shard


def _read_npy(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, OSError) as error:
        raise UserError(f"{path} is truncated or no .npy file ({first_line(error)}). Copy it again.") from error
    require(
        array.dtype.kind in "iu" and array.ndim == 1,
        f"{path} holds {array.dtype} of shape {array.shape}. Token files hold one row of integers.",
    )
    return _whole_shard(path, array.dtype.str, array.offset, len(array))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and litrig runs no code from a file")


def _read_vocabulary(folder: Path, found: TokenFolder) -> None:
    for path in (folder / "tokenizer.json", folder / "vocab.json"):
        if path.exists():
            try:
                found.tokenizer = Tokenizer(path.read_text(encoding="utf-8"))
            except Exception as error:  # tokenizers raises the bare class
                raise UserError(
                    f"{path} is no tokenizer in the format of the tokenizers library ({first_line(error)}). "
                    "Move it away, and give --data.tokenizer or --data.vocab_size."
                ) from error
            return
    path = folder / "meta.pkl"
    if path.exists():
        try:
            with path.open("rb") as file:
                meta = _PlainUnpickler(file).load()
            found.vocab_size = int(meta["vocab_size"])
            if "stoi" in meta and all(len(token) == 1 for token in meta["stoi"]):
                found.tokenizer = Tokenizer.of_characters(meta["stoi"])
        except (pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} is not a plain dict with a vocab_size ({first_line(error)}). "
                "Remove it and give --data.vocab_size."
            ) from error
