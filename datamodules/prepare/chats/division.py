"""Divides examples among train, val and test."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile

import numpy as np

from ....core.errors import require
from ....core.files import digest
from ....core.language.chat import Message, is_answer
from ....core.messages import counted, warn
from ...examples.store import SPLITS
from ..splits import assign_splits, held_out_ends

#: Chats are held out by their opening if they have at least this many openings, and otherwise by their whole text.
_FEWEST_OPENINGS = 10


def chat_keys(messages: Sequence[Message]) -> tuple[int, int]:
    """Returns a hash of all that comes before a chat's first answer, and one of the whole chat."""
    opening = list(takewhile(lambda message: not is_answer(message), messages))
    turns = ([[message["role"], message["content"]] for message in part] for part in (opening, messages))
    first, whole = (int(digest(json.dumps(part).encode()), 16) for part in turns)
    return first, whole


def divide(table: np.ndarray, keys: np.ndarray, fractions: Mapping[str, float]) -> np.ndarray:
    """Returns the table with shares of each corpus's training examples held out. ``keys`` has each row's chat_keys."""
    _warn_of_leaks(table, keys[:, 1])
    is_free = table["split"] == SPLITS.index("train")
    if not any(fractions.values()):
        return table
    is_text = table["is_text"].astype(bool)
    chats = _divide_chats(table[is_free & ~is_text], keys[is_free & ~is_text], fractions)
    table = np.concatenate([chats, _divide_texts(table[is_free & is_text], fractions), table[~is_free]])
    for split, fraction in fractions.items():
        require(
            not fraction or (table["split"] == SPLITS.index(split)).any(),
            f"The data has {counted(len(table), 'example')}, too few for a {split} split. Give more of them.",
        )
    return table[np.argsort(table["start"])]


def _warn_of_leaks(table: np.ndarray, whole_keys: np.ndarray) -> None:
    is_trained = table["split"] == SPLITS.index("train")
    is_chat = table["is_text"] == 0
    if leaks := int(np.isin(whole_keys[is_chat & ~is_trained], whole_keys[is_chat & is_trained]).sum()):
        warn(f"The training files also have {counted(leaks, 'chat')} of the held-out files, which flatters the loss.")


def _divide_chats(rows: np.ndarray, keys: np.ndarray, fractions: Mapping[str, float]) -> np.ndarray:
    """Several answers to one question stay together, in whichever corpora they are."""
    decided: dict[str, str] = {}
    for corpus in np.unique(rows["corpus"]):
        is_own = rows["corpus"] == corpus
        openings, wholes = keys[is_own].T
        has_variety = len(np.unique(openings)) >= min(_FEWEST_OPENINGS, len(np.unique(wholes)))
        names = [f"{key:016x}" for key in (openings if has_variety else wholes).tolist()]
        new = [name for name in names if name not in decided]
        decided |= assign_splits(new, fractions["val"], fractions["test"]) or dict.fromkeys(new, "train")
        rows["split"][is_own] = [SPLITS.index(decided[name]) for name in names]
    return rows


def _divide_texts(rows: np.ndarray, fractions: Mapping[str, float]) -> np.ndarray:
    """Holds out the end of each file. A document that crosses into another split becomes two rows."""
    if not len(rows):
        return rows
    sizes: dict[str, list[int]] = {}
    for file in np.split(rows, np.flatnonzero(np.diff(rows["source"])) + 1):
        sizes.setdefault(str(file["corpus"][0]), []).append(int(file["length"].sum()))
    parts = held_out_ends(sizes, fractions["val"], fractions["test"])
    # These count the tokens of these rows alone.
    part_ends = np.array([part.end for part in parts])
    row_ends = rows["length"].cumsum()
    ends = np.union1d(row_ends, part_ends)
    owners = np.searchsorted(row_ends, ends)
    cut = rows[owners]
    lengths = np.diff(ends, prepend=0)
    cut["start"] += cut["length"] - (row_ends[owners] - ends) - lengths
    cut["length"] = lengths
    cut["split"] = np.array([SPLITS.index(part.split) for part in parts])[np.searchsorted(part_ends, ends)]
    return cut
