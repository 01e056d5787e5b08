"""Finds where the records of a start first differ from those of the unbroken run, and says what to do about it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from .plan import Record

#: Causes come before their effects.
_KINDS = (
    *("place", "batch", "random state", "learning rate", "attribute"),
    *("loss", "weights", "optimizer state", "metric"),
)
#: These explain a difference, but are none by themselves: a clock or a cache changes no weight.
_HINTS = ("random state", "attribute", "metric")
_MOST_NAMED = 3

_SEED = "Call lightning.seed_everything(0) at the top of the script, before the data is split and the model is made."
_OWN_GENERATOR = "Give a seed to any generator of your own, such as numpy.random.default_rng() or random.Random()."
_SAVE_IT = (
    "Keep that state as numbers or tensors on the module, the DataModule or a callback, where litrig saves it, or "
    "save it in on_save_checkpoint and on_load_checkpoint."
)
_UNREPEATABLE_CURES = {
    "place": "The length of the data or of the run differs between starts. Look for a random filter or a time limit.",
    "batch": f"The data or its order differs between starts. {_SEED} {_OWN_GENERATOR} Sort lists of files, and sets.",
    "random state": "Something seeds from the clock or the system, such as torch.seed(). Remove that call.",
    "learning rate": "The rate depends on the clock or on an unseeded search. Compute it from the step.",
    "first weights": f"The model starts from other weights each time. {_SEED} {_OWN_GENERATOR}",
    "computation": (
        f"The same batch and weights gave another result. {_OWN_GENERATOR} Do not loop over a set of strings. "
        "On a GPU, give the Trainer deterministic=True."
    ),
}
_UNRESUMABLE_CURES = {
    "place": "The resumed run has other epochs or validations. Keep the data's length and the Trainer's limits alike.",
    "batch": (
        "The data depends on state that is not saved, such as a counter in a global, a closure or a worker. Draw "
        "from torch, numpy.random or random themselves, which litrig seeds for each batch, or give the stream "
        "state_dict and load_state_dict."
    ),
    "random state": f"The code draws or seeds by state that is not saved, such as a global flag. {_SAVE_IT}",
    "learning rate": (
        "The rate depends on state that is not saved. Return the scheduler from configure_optimizers, or compute the "
        "rate from trainer.global_step."
    ),
    "attribute": (
        "That attribute is not restored, or is set from a global, a closure or an iterator, which are not. "
        "Compute it from trainer.global_step, or save its source in on_save_checkpoint and on_load_checkpoint."
    ),
    "first weights": "The checkpoint lacks them, or a hook changes them on each start. Do that only at global_step 0.",
    "optimizer state": "The optimizer is made anew or not saved whole. Return it from configure_optimizers.",
    "computation": (
        "The same batch and weights gave another result, so the step uses state that litrig cannot see, such as a "
        f"global, a class attribute, a closure or an iterator. {_SAVE_IT}"
    ),
}


@dataclass
class Difference:
    """The values of one kind that differ at one moment."""

    record: Record
    kind: str
    #: By name, the unbroken run's value and the other's.
    values: dict[str, tuple[str, str]]

    @property
    def is_hint(self) -> bool:
        return self.kind in _HINTS

    @property
    def when(self) -> str:
        record = self.record
        moment = {"before": "at the start of", "after": "in", "validation": "in the validation after", "end": "after"}
        rank = f" on rank {record.rank}" if record.rank else ""
        return f"{moment[record.moment]} step {record.step}{rank}"

    @property
    def what(self) -> str:
        named = _some([_with_values(name, *pair) for name, pair in self.values.items()])
        return named if self.kind in ("loss", "batch") else f"{self.kind}: {named}"

    def cure(self, is_resumed: bool) -> str:
        cures = _UNRESUMABLE_CURES if is_resumed else _UNREPEATABLE_CURES
        if self.kind == "weights" and self.record.moment == "before":
            return cures["first weights"]
        return cures.get(self.kind, cures["computation"])


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _with_values(name: str, expected: str, found: str) -> str:
    if "#" in expected + found:
        return name
    if _rounded(expected) != _rounded(found):
        expected, found = _rounded(expected), _rounded(found)
    return f"{name} ({found} instead of {expected})"


def _rounded(text: str) -> str:
    with contextlib.suppress(ValueError):
        return repr(float(f"{float(text):.4g}")) if "." in text else text
    return text


def differences(
    reference: Sequence[Record], records: Sequence[Record], ignored: Collection[tuple[str, str]] = ()
) -> list[Difference]:
    """Returns all differences, earliest first. ``records`` may cover any stretch of the reference.

    ``ignored`` holds the (kind, name) of values that do not count.
    """
    expected = {record.key: record for record in reference}
    found: list[Difference] = []
    for record in records:
        if record.key in expected:
            found += _between(expected[record.key], record, ignored)
        else:
            found.append(Difference(record, "place", {"the unbroken run never comes here": ("#", "#")}))
    return found


def _between(expected: Record, record: Record, ignored: Collection[tuple[str, str]]) -> Iterator[Difference]:
    for kind in _KINDS:
        ours = expected.seen.get(kind, {})
        theirs = record.seen.get(kind, {})
        # Loading a checkpoint may add attributes, such as a copy of the hyperparameters, and that is no loss.
        names = ours if kind == "attribute" else ours | theirs
        pairs = {name: (ours.get(name, "nothing"), theirs.get(name, "nothing")) for name in names}
        if values := {name: pair for name, pair in pairs.items() if pair[0] != pair[1] and (kind, name) not in ignored}:
            yield Difference(record, kind, values)


def first_missing(reference: Sequence[Record], records: Sequence[Record]) -> list[Difference]:
    """Returns the first moment of the unbroken run that the other never had, if there is one."""
    keys = {record.key for record in records}
    missing = [record for record in reference if record.key not in keys]
    return [Difference(record, "place", {"only the unbroken run comes here": ("#", "#")}) for record in missing[:1]]


def explanation(found: Sequence[Difference], is_resumed: bool, closed: Mapping[str, str] | None = None) -> list[str]:
    """Returns lines on what differed first, what followed and the cure; none if only hints differ.

    ``closed`` holds the class, by path, of each object whose state litrig cannot see.
    """
    ordered = sorted(found, key=lambda one: (one.record.key[:3], _KINDS.index(one.kind)))
    proof = next((one for one in ordered if not one.is_hint), None)
    if proof is None:
        return []
    # Between two unbroken runs an attribute that differs is most often a clock, or an effect.
    ordered = [one for one in ordered if is_resumed or one.kind not in ("attribute", "metric")]
    first = ordered[0]
    lines = [f"First difference, {first.when}: {first.what}."]
    beside = [one for one in ordered if one.record is first.record and one is not first]
    lines += [f"Also there: {one.what}." for one in beside]
    if proof.record is not first.record:
        lines.append(f"Then, {proof.when}: {proof.what}.")
    if closed and first.kind != "place" and (first.kind, first.record.moment) != ("weights", "before"):
        suspects = _some([f"{path} ({kind})" for path, kind in closed.items()])
        lines.append(f"A possible cause: litrig neither seeds nor saves the insides of {suspects}.")
    cures = [one.cure(is_resumed) for one in (first, proof) if one is first or proof.record is first.record]
    return [*lines, *(f"Likely cure: {cure}" for cure in dict.fromkeys(cures))]
