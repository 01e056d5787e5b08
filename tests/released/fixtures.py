"""Finds the releases' folders, and what each release recorded in its own."""

import json
import shutil
from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected"))


def expected(release, topic):
    return json.loads((release / "expected" / f"{topic}.json").read_text(encoding="utf-8"))


def copy_here(release, *names):
    """Copies parts of a release's folder into the test's working folder, since opening a run writes to it."""
    for name in names:
        shutil.copytree(release / name, name)


def only_known(now, released):
    """Drops the keys that the release did not have, at any depth: adding is free."""
    if isinstance(now, dict) and isinstance(released, dict):
        return {key: only_known(value, released[key]) for key, value in now.items() if key in released}
    if isinstance(now, list) and isinstance(released, list) and len(now) == len(released):
        return list(map(only_known, now, released))
    return now
