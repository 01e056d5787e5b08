"""Defines a record and its fields, and finds those among the labels of a header or an object."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

# A field is given by the column names that are accepted for it. The first is its name in messages.
HEAD = ("head", "subject", "subj", "source", "headentity", "entity1", "from", "h", "s", "sub")
RELATION = ("relation", "predicate", "pred", "rel", "relationship", "relationtype", "type", "label", "edge", "r", "p")
TAIL = ("tail", "object", "obj", "target", "tailentity", "entity2", "to", "t", "o")
Fields = Sequence[Sequence[str]]
#: Beside all three of one of these, a column such as "source" or "label" is about the triple, and no part of it.
_SHORT_NAMES = (("sub", "rel", "obj"), ("s", "p", "o"), ("h", "r", "t"))


class Record(NamedTuple):
    #: What ``number`` counts, from 1: Line, or Item in a file that is one list.
    unit: str
    number: int
    value: object


class Fault(NamedTuple):
    """Stands for a record that cannot be read."""

    #: Follows the record's location, as in "is not JSON."
    cause: str


@lru_cache(maxsize=1024)
def plain_label(label: str) -> str:
    return re.sub(r"[\W_]+", "", label).lower()


def find_columns(labels: Iterable[str], fields: Fields) -> list[int | None]:
    """Returns each field's index among the labels, or None. Letter case and punctuation do not count."""
    plain = list(map(plain_label, labels))
    found = [next((name for name in field if name in plain), None) for field in fields]
    for names in _SHORT_NAMES if tuple(fields) == (HEAD, RELATION, TAIL) else ():
        if set(names) <= set(plain) and set(names) & set(found) and {"source", "type", "label"} & set(found):
            found = list(names)
    return [None if name is None else plain.index(name) for name in found]


def has_fields(labels: Iterable[str], fields: Fields) -> bool:
    return None not in find_columns(labels, fields)


def pick(cells: Sequence[object], columns: Sequence[int | None]) -> list[object]:
    return [cells[column] if column is not None and column < len(cells) else None for column in columns]


def values_in(record: dict[str, object], fields: Fields) -> list[object]:
    return pick(list(record.values()), find_columns(record, fields))


def field_names(fields: Fields) -> str:
    return ", ".join(field[0] for field in fields)


def as_text(value: object) -> str:
    """Returns a text or a number as stripped text, and "" for anything else."""
    is_nan = value != value
    return str(value).strip() if isinstance(value, str | int | float) and not is_nan else ""
