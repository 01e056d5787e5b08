"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.inputs import synthetic_text
from tests.processes import ROOT, Command
from tests.workflows.own_project import python_examples, write_table


def test_the_readmes_commands(litrig):
    Path("shakespeare.txt").write_text(synthetic_text(20_000) + "ROMEO:")
    commands = re.findall(r"^    litrig (.*(?:shakespeare|bard).*)$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(commands) == 4
    printed = [litrig(*shlex.split(command)) for command in commands]
    assert printed[-1].startswith("ROMEO:")


def test_the_python_examples():
    for example in python_examples("python"):
        exec(example, {"__name__": "example"})
    assert [path.parts[1] for path in sorted(Path().glob("runs/*/checkpoints/last.ckpt"))] == ["demo", "line"]


@pytest.mark.slow
def test_adding_a_model_with_each_command_in_a_new_process():
    for example in python_examples("adding-a-model"):
        if file := re.match(r"# (\w+\.py)\n", example):
            Path(file[1]).write_text(example)
    write_table("table.csv")
    commands = re.findall(r"^    litrig (.*)$", (ROOT / "docs" / "adding-a-model.md").read_text(), re.MULTILINE)
    printed = []
    for line in commands:
        command = Command(shlex.split(line), "log")
        assert command.wait() == 0, command.text
        printed.append(command.text)
    _, generated, _, validated, exported = printed
    assert len(generated.partition("\nThe ")[2]) == 51
    assert float(re.search(r"val/loss +(\S+)", validated)[1]) < 0.01
    assert "inputs.json" in exported


@pytest.mark.slow
def test_adding_a_model_in_a_notebook():
    bigram, training, _ = python_examples("adding-a-model")
    Path("cells.py").write_text(bigram + training.replace("from bigram import Bigram", ""))
    assert subprocess.check_output([sys.executable, "cells.py"], text=True).startswith("The ")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["conformer", "graphmert", "trntr", "music"])
def test_a_models_demo_commands(litrig, page):
    commands = re.findall(r"^    litrig (.*-demo.*)$", (ROOT / "docs" / f"{page}.md").read_text(), re.MULTILINE)
    assert len(commands) >= 3
    for command in commands:
        litrig(*shlex.split(command), *(["--trainer.max_steps=10"] if command.startswith("fit") else []))


def test_the_architecture_page_names_files_and_classes_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    packages = ("core", "callbacks", "datamodules", "lit_models", "workflows")
    code = "".join(path.read_text(encoding="utf-8") for name in packages for path in (ROOT / name).rglob("*.py"))
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", page)
    names = [name for dotted in re.findall(r"`([A-Z][\w.]+)`", page) for name in dotted.split(".")]
    assert len(paths) > 10 and len(names) > 10
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert [name for name in names if not re.search(rf"(class|def) {name}\b", code)] == ["DataLoader"]


def test_links_between_pages():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)
