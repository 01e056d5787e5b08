"""Names the fields of a triple as files name them, and finds them among a header's or an object's labels."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

# A field is given by the column names that are accepted for it. The first is its name in messages.
HEAD = ("head", "subject", "subj", "source", "headentity", "entity1", "from", "h", "s", "sub")
RELATION = ("relation", "predicate", "pred", "rel", "relationship", "relationtype", "type", "label", "edge", "r", "p")
TAIL = ("tail", "object", "obj", "target", "tailentity", "entity2", "to", "t", "o")
Fields = Sequence[Sequence[str]]


@lru_cache(maxsize=1024)
def plain_label(label: str) -> str:
    return re.sub(r"[\W_]+", "", label).lower()


def find_columns(labels: Iterable[str], fields: Fields) -> list[int | None]:
    """Returns each field's index among the labels, or None. Letter case and punctuation do not count."""
    plain = list(map(plain_label, labels))
    return [next((plain.index(name) for name in field if name in plain), None) for field in fields]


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
