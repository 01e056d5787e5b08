"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from tests.inputs import synthetic_text
from tests.processes import ROOT


def test_the_readmes_commands(litrig):
    Path("shakespeare.txt").write_text(synthetic_text(20_000) + "ROMEO:")
    commands = re.findall(r"^    litrig (.*(?:shakespeare|bard).*)$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(commands) == 4
    printed = [litrig(*shlex.split(command)) for command in commands]
    assert printed[-1].startswith("ROMEO:")


@pytest.mark.parametrize(("page", "runs"), [("python", ["demo", "line"]), ("adding-a-model", ["bigram"])])
def test_the_python_examples(page, runs):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL):
        exec(example, {"__name__": "example"})
    assert [path.parts[1] for path in sorted(Path().glob("runs/*/checkpoints/last.ckpt"))] == runs


@pytest.mark.slow
@pytest.mark.parametrize("page", ["conformer", "graphmert", "trntr", "music"])
def test_a_models_demo_commands(litrig, page):
    commands = re.findall(r"^    litrig (.*-demo.*)$", (ROOT / "docs" / f"{page}.md").read_text(), re.MULTILINE)
    assert len(commands) >= 3
    for command in commands:
        litrig(*shlex.split(command), *(["--trainer.max_steps=10"] if command.startswith("fit") else []))


def test_links_between_pages():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)
