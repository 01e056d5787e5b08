"""Programs and commands written against a release keep working. Adding is free; changing or removing is not."""

import pytest

from litrig import workflows
from litrig.core import UserError
from litrig.datamodules.prepare import prepare_market
from tests.released import surface
from tests.released.fixtures import copy_here, expected


def assert_unchanged(changes):
    if changes := list(changes):
        pytest.fail("\n".join(["The released surface has changed:", *changes]), pytrace=False)


def argument_changes(old, new):
    if new["positional"][: len(old["positional"])] != old["positional"]:
        yield f"its positional arguments were {old['positional']}, and are {new['positional']}"
    for name, default in old["defaults"].items():
        if name not in new["defaults"]:
            yield f"the argument {name} is gone"
        elif default not in (surface.REQUIRED, new["defaults"][name]):
            yield f"the default of {name} was {default!r}, and is {new['defaults'][name]!r}"
    for name, default in new["defaults"].items():
        if name not in old["defaults"] and default == surface.REQUIRED:
            yield f"the new argument {name} has no default"
    if old["takes_any_keyword"] and not new["takes_any_keyword"]:
        lost = [name for name in old.get("forwarded", ["any keyword"]) if name not in new["defaults"]]
        yield from (f"it no longer takes {name}" for name in lost)


def name_changes(name, old):
    try:
        new = surface.describe(name)
    except (AttributeError, ImportError):
        yield "it is gone"
        return
    if old and not new:
        yield "it can no longer be called"
    elif old:
        yield from argument_changes(old, new)
        yield from (f"it is no longer a {base}" for base in old.get("bases", []) if base not in new.get("bases", []))
        if old.get("stored_as") != new.get("stored_as"):
            yield f"checkpoints and configs name it {old.get('stored_as')}, and it is now {new.get('stored_as')}"


def flag_changes(old, new):
    if new is None:
        yield "it is gone"
        return
    if new["required"] and not old["required"]:
        yield "it has become required"
    # A value may become optional, and one value may become several.
    widened = {None: ("?", "+", "*"), "+": ("*",), "?": ("*",), 0: ("?",)}.get(old["nargs"], ())
    if new["nargs"] not in (old["nargs"], *widened):
        yield f"its nargs was {old['nargs']!r}, and is {new['nargs']!r}"
    if new["choices"] and not (old["choices"] and set(old["choices"]) <= set(new["choices"])):
        yield f"its choices were {old['choices'] or 'free'}, and are {new['choices']}"
    if "default" in old and old["default"] != new.get("default"):
        yield f"its default was {old['default']!r}, and is {new.get('default')!r}"


def test_exported_and_documented_names_keep_their_arguments(release):
    released, exports = expected(release, "surface"), surface.exports()
    changes = [f"{name}: it has left __all__" for name in released["exports"] if name not in exports]
    changes += [f"{name}: {change}" for name, old in released["names"].items() for change in name_changes(name, old)]
    assert_unchanged(changes)


def test_every_verb_keeps_its_flags(release):
    changes = []
    for command, old_flags in expected(release, "surface")["flags"].items():
        new_flags = surface.flags(command)
        for flag, old in old_flags.items():
            changes += [f"litrig {command}, {flag}: {change}" for change in flag_changes(old, new_flags.get(flag))]
        added = {flag: new for flag, new in new_flags.items() if flag not in old_flags}
        changes += [f"litrig {command}, {flag}: it is new and required" for flag in added if added[flag]["required"]]
    assert_unchanged(changes)


def test_presets_keep_their_values(release):
    """A value added to a preset is a change too: the same command would refuse its own run."""
    changes = []
    for name, old in expected(release, "surface")["presets"].items():
        try:
            new = surface.preset(name)
        except UserError:
            changes.append(f"{name}: it is gone")
            continue
        for key in old | new:
            before, after = old.get(key, "not set"), new.get(key, "not set")
            if before != after:
                changes.append(f"{name}: {key} was {before}, and is {after}. A new recipe gets a new preset's name.")
    assert_unchanged(changes)


def test_options_that_no_signature_shows_keep_their_names_and_defaults(release):
    copy_here(release, "inputs", "exports")
    reading = dict.fromkeys(("ticker", "date_order", "decimal", "price_scale", "columns"))
    reading |= {"timezone": "UTC", "encoding": "utf-8"}
    bars = "inputs/bars.csv"
    assert prepare_market(bars, "given", **reading) == prepare_market(bars, "default")
    assert workflows.forecast("exports/conformer", bars, **reading) == workflows.forecast("exports/conformer", bars)

    short = {"max_new_tokens": 8, "seed": 0}
    sampling = {"temperature": 1.0, "top_k": None, "top_p": None, "use_cache": True}
    depth = {"cycles": 2, "latent_steps": 2, "supervision_steps": 2}
    text = workflows.generate("exports/trntr", "the ", **short)
    assert workflows.generate("exports/trntr", "the ", **short, **sampling, **depth) == text
    assert workflows.load("exports/trntr").generate("the ", **short, **sampling) == text
