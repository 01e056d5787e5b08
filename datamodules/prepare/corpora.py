"""Sorts input files into named corpora, each of which gets a validation loss and may get a weight."""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import PurePosixPath

from ...core.messages import say
from ...core.run.folder import StrPath
from ..tokens.layouts import SPLIT_WORDS
from .sources import as_names, list_files, plain_name

#: With more names than this, the files are the documents of one corpus.
MAX_CORPORA = 32
#: Matches a shard's number, as in web-00012-of-00128 or web_007.
_SHARD_NUMBER = re.compile(r"[._ -]*(?<!\d)(\d+-of-\d+(-[0-9a-f]+)?|0\d\d+|\d{5,})$")
_SPLIT_NAMES = SPLIT_WORDS | {"dev": "val", "eval": "val"}
#: Matches a split's word in a name, as in train_sft, wiki.valid or testset.
_SPLIT_WORD = re.compile(rf"(?:^|[._ -]+)({'|'.join(_SPLIT_NAMES)})(?:set|data)?(?![^\W_])", re.IGNORECASE)


def find_corpora(
    inputs: StrPath | Sequence[StrPath], wanted: Callable[[str], bool], kinds: str
) -> dict[str, list[str]]:
    """Returns the files of each corpus. ``list_files`` explains the arguments."""
    return _grouped(_labelled_files(inputs, wanted, kinds))


def find_split_corpora(
    inputs: StrPath | Sequence[StrPath], wanted: Callable[[str], bool], kinds: str
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Also returns the split of the files whose names or folders say it, if some are held out and some not."""
    labels = _labelled_files(inputs, wanted, kinds)
    named = {file: split for file, parts in labels.items() if (split := _split_named(parts))}
    splits = {named.get(file, "train") for file in labels}
    if "train" not in splits or len(splits) < 2:
        return _grouped(labels), {}
    # In train/a.jsonl the corpus is a. In a/train.jsonl and in a_train.jsonl too.
    plain = {file: [name for part in parts if (name := _SPLIT_WORD.sub("", part))] for file, parts in labels.items()}
    corpora = _grouped(plain)
    if not all(any(named.get(file, "train") == "train" for file in files) for files in corpora.values()):
        corpora = {"all": list(labels)}
    return corpora, named


def _labelled_files(
    inputs: StrPath | Sequence[StrPath], wanted: Callable[[str], bool], kinds: str
) -> dict[str, list[str]]:
    """Returns the parts of each file's path, from the one that names its corpus on.

    That is the input's own name, if there are several and no two are alike. Otherwise it is what lies directly in the
    folder that all files share.
    """
    by_input = [list_files(source, wanted, kinds) for source in as_names(inputs)]
    names = {file: _path_parts(file) for files in by_input for file in files}
    own_labels: dict[str, list[str]] = {}
    own_names = set()
    for files in by_input:
        shared = _shared_start([names[file] for file in files])
        own_names.add(tuple(shared[-1:]))
        own_labels |= {file: names[file][max(len(shared) - 1, 0) :] for file in files}
    if len(own_names) == len(by_input) > 1:
        return own_labels
    shared = _shared_start([parts[:-1] for parts in names.values()])
    return {file: parts[len(shared) :] for file, parts in names.items()}


def _shared_start(paths: list[list[str]]) -> list[str]:
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]


def _path_parts(file: str) -> list[str]:
    """Returns the folders of a path, and then the file's name without its suffixes and its shard's number."""
    *folders, name = re.split(r"[/\\]", plain_name(file))
    stem = PurePosixPath(re.sub(r"(?i)\.gz$", "", name)).stem
    return [*folders, _SHARD_NUMBER.sub("", stem)]


def _split_named(parts: Sequence[str]) -> str | None:
    words = [found[1] for part in parts if (found := _SPLIT_WORD.search(part))]
    return _SPLIT_NAMES[words[-1].lower()] if words else None


def _grouped(labels: dict[str, list[str]]) -> dict[str, list[str]]:
    corpora: dict[str, list[str]] = {}
    for file, parts in labels.items():
        # The name ends a metric's name, and is typed in an option.
        name = re.sub(r"[^\w-]+", "_", parts[0]).strip("_") if parts else ""
        corpora.setdefault(name or "main", []).append(file)
    return corpora if len(corpora) <= MAX_CORPORA else {"all": list(labels)}


def note_marker(marker: str) -> None:
    say(f"The data has {marker}, which is read as text. If it means the tokenizer's control token, give --markers.")
