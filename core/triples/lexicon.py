"""Turns a mention into the name that the training graph would give it.

A text says "U.S." and "May 2nd, 1908" where its graph says "United States" and "1908-05-02". The lexicon has the
training split's aliases, and for each relation the template that most of its tails follow.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from . import Passage, head_id, name_key, with_blanks, without_qualifier
from .values import day_first, iso_date, kind_of, plain_number

#: Stands for the relation of an alias that holds under any.
_ANY = -1
_MAX_ALIASES = 100_000
#: One sentence in which "Georgia" means a town in Vermont must not rename every Georgia.
_MIN_SIGHTINGS = 2


class Template(NamedTuple):
    """A name is ``before``, then the mention in one of its :func:`_forms`, then ``after``."""

    before: str
    form: str
    after: str


_AS_WRITTEN = Template("", "written", "")


def _forms(mention: str) -> dict[str, str]:
    forms = {"written": mention}
    if day := iso_date(mention):
        forms |= {"iso": day, "day first": day_first(day)}
    elif number := plain_number(mention):
        forms |= {"plain": number, "decimal": number if "." in number else f"{number}.0"}
    return forms


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _templates(mention: str, name: str) -> Iterator[Template]:
    """Yields each template that makes this name of this mention."""
    for form, text in _forms(mention).items():
        if name_key(text) == name_key(name):
            yield Template("", form, "")
        elif text in name:
            before, _, after = name.partition(text)
            yield Template(before, form, after)


class Lexicon:
    """What a model knows of its training split's names. ``record`` is plain JSON, as :meth:`learn` makes it."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.record = dict(record)
        #: The relations as the user spelled them.
        self.relations: list[str] = record["relations"]
        self.is_code: bool = record["is_code"]
        #: The :func:`head_id` of each head.
        self.heads = set(record["heads"])
        self._aliases = {(relation, key): name for relation, key, name in record["aliases"]}
        self._templates = {(relation, kind): Template(*parts) for relation, kind, *parts in record["templates"]}

    def name(self, mention: str, tail_of: int = _ANY) -> str:
        """Returns the name of a head or, given its relation, of a tail."""
        mention = " ".join(mention.split())
        if self.is_code:
            return mention
        key = name_key(mention)
        if known := self._aliases.get((tail_of, key)):
            return known
        template = self._templates.get((tail_of, kind_of(mention)), _AS_WRITTEN)
        if template == _AS_WRITTEN:
            alias = self._aliases.get((_ANY, key), mention)
            # The "rock" of a relation such as genre is not the "Rock (geology)" of another.
            return alias if tail_of == _ANY or alias == without_qualifier(alias) else mention
        text = _forms(mention)[template.form]
        # "French language" must not become "French language language".
        return text if text.endswith(template.after) and template.after else template.before + text + template.after

    @classmethod
    def learn(
        cls, passages: Iterable[Passage], relations: Sequence[str], heads: Iterable[int], is_code: bool
    ) -> "Lexicon":
        """Takes the commonest name of each mention in the training ``passages``, and each relation's template."""
        names: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        for text, triples in () if is_code else passages:
            for triple in triples:
                for start, end in triple.head_mentions:
                    names[_ANY, text[start:end]][with_blanks(triple.head)] += 1
                for start, end in triple.tail_mentions:
                    names[triple.relation, text[start:end]][with_blanks(triple.tail)] += 1
                    if kind_of(text[start:end]) == "words" and '"' not in triple.tail:
                        names[_ANY, text[start:end]][with_blanks(triple.tail)] += 1
        commonest = {place: counts.most_common(1)[0][0] for place, counts in names.items()}
        record: dict[str, Any] = {"relations": list(relations), "is_code": is_code, "heads": sorted(heads)}
        record |= {"aliases": [], "templates": _commonest_templates(commonest)}
        # Only what the rules so far get wrong is kept: first under any relation, and then under each.
        for is_general in (True, False):
            so_far = cls(record)
            wrong = [
                (relation, mention)
                for (relation, mention), name in commonest.items()
                if (relation == _ANY) == is_general
                and names[relation, mention][name] >= _MIN_SIGHTINGS
                and not (kind_of(mention) == "number" and _has_letters(name))
                and name_key(so_far.name(mention, relation)) != name_key(name)
            ]
            kept = sorted(wrong, key=lambda place: names[place].total())[-_MAX_ALIASES:]
            record["aliases"] += [[place[0], name_key(place[1]), commonest[place]] for place in kept]
        return cls(record)

    def key(self, name: str) -> str:
        """Returns what names are compared by. In code every character counts."""
        return name if self.is_code else name_key(name)

    def has_head(self, name: str) -> bool:
        return head_id(name) in self.heads


def _commonest_templates(names: Mapping[tuple[int, str], str]) -> list[list[Any]]:
    """Returns the relation, the kind of mention and the template, wherever more than half of the tails follow one."""
    tails: dict[tuple[int, str], set[str]] = defaultdict(set)
    following: dict[tuple[int, str], dict[Template, set[str]]] = defaultdict(lambda: defaultdict(set))
    for (relation, mention), name in names.items():
        if relation != _ANY:
            group = relation, kind_of(mention)
            tails[group].add(name)
            for template in _templates(mention, name):
                following[group][template].add(name)
    chosen = []
    for group, candidates in following.items():
        # Of equals, the one that adds least wins, and then the one that also reads other spellings of a value.
        best = max(
            candidates,
            key=lambda one: (
                len(candidates[one]),
                -len(one.before + one.after),
                one.form in ("iso", "day first", "plain"),
            ),
        )
        count = len(candidates[best])
        # One name alone, such as "Abilene, Texas", does not show that every tail takes its words.
        adds_words = _has_letters(best.before + best.after)
        # Words beside a number are its unit, and the next text may use another.
        adds_unit = adds_words and group[1] == "number" and not iso_date(f"{best.before}2000{best.after}")
        if best != _AS_WRITTEN and 2 * count > len(tails[group]) and count > adds_words and not adds_unit:
            chosen.append([*group, *best])
    return chosen


@runtime_checkable
class HasLexicon(Protocol):
    #: None for data that was prepared without passages.
    lexicon: Lexicon | None
