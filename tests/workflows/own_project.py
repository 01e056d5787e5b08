"""The manual's examples, as the files of a user's own project."""

import re

import numpy as np

from tests.processes import ROOT


def python_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)


def write_table(path, seed=0, delimiter=","):
    """Writes synthetic rows of a, b and 2a - b."""
    features = np.random.default_rng(seed).standard_normal((200, 2))
    np.savetxt(path, np.column_stack([features, features @ [2, -1]]), delimiter=delimiter)
