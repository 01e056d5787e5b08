"""The rules that keep each package usable without the others."""

import ast
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.processes import ROOT

LEAVES = ("lit_models", "datamodules", "callbacks")
PACKAGES = ("core", *LEAVES, "workflows")
SOURCES = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
LOADED_WHERE_USED = {"wandb", "bitsandbytes", "transformers", "huggingface_hub", "miditok", "symusic", "matplotlib"}


def imported(nodes, path):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = ["litrig", *path.relative_to(ROOT).parts[: -node.level]] if node.level else []
            yield ("." if node.level else "") + ".".join(filter(None, [*home, node.module]))


def test_the_rules_of_the_layout():
    assert not (ROOT / "__init__.py").exists()
    for path in SOURCES:
        tree, package = ast.parse(path.read_text(encoding="utf-8")), path.relative_to(ROOT).parts[0]
        names = list(imported(ast.walk(tree), path))
        outside = {name.split(".")[0] for name in names if not name.startswith(".")}
        assert path.name != "utils.py"
        assert "litrig" not in outside, path
        assert not LOADED_WHERE_USED & {name.split(".")[0] for name in imported(tree.body, path)}, path
        if package != "workflows":
            assert {name.split(".")[2] for name in names if name.startswith(".")} <= {package, "core"}, path
        if package == "core":
            assert not {"torch", "lightning"} & {name.split(".")[0] for name in imported(tree.body, path)}, path
        if path.parent.name == "nets":
            assert not {"lightning", "torchmetrics"} & outside, path
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                assert "Trainer" not in map(ast.unparse, node.bases), path
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
                assert "trainer" not in ast.unparse(node.value), path
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "torch.load":
                assert "weights_only=True" in ast.unparse(node), path


def test_importing_sets_no_global_state():
    script = """
import logging, os, signal, socket, threading, lightning, torch
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    rest = dict(os.environ), threading.active_count(), list(logging.root.handlers), torch.get_rng_state().tolist()
    return handlers, rest, torch.get_float32_matmul_precision()
socket.socket.connect = None
before = state()
import litrig.cli, litrig.callbacks, litrig.datamodules, litrig.lit_models, sys
import litrig.workflows.command.lightning_verbs
assert state() == before
assert not {"wandb", "bitsandbytes"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the tree, as a git repository."""
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "checkout" / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for args in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
        subprocess.run(["git", *args], cwd=tmp_path / "checkout", check=True)
    return tmp_path / "checkout"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_runs_beside_a_users_callbacks(checkout, tmp_path, source):
    # The new environment borrows this one's dependencies, but not its editable litrig, so nothing is downloaded.
    venv.create("env", with_pip=False, symlinks=True)
    python = str(tmp_path / "env" / "bin" / "python")
    packages = next(Path("env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    target = f"git+{checkout.as_uri()}"
    if source == "wheel":
        subprocess.run([python, "-m", "pip", "wheel", *offline, "--wheel-dir=dist", checkout], check=True)
        (target,) = Path("dist").iterdir()
        shipped = {name for name in zipfile.ZipFile(target).namelist() if name.startswith("litrig/")}
        files = [path for package in PACKAGES for path in (checkout / package).rglob("*") if path.is_file()]
        assert shipped == {f"litrig/{path.relative_to(checkout)}" for path in files} | {
            "litrig/cli.py",
            "litrig/py.typed",
        }
    subprocess.run([python, "-m", "pip", "install", *offline, "--ignore-installed", target], check=True)
    shutil.rmtree(checkout)

    Path("callbacks.py").write_text(
        "import lightning, litrig.cli\n\nclass Mine(lightning.Callback):\n"
        "    def on_train_end(self, *_):\n        print('mine ran beside', litrig.cli.__file__)\n"
    )
    command = [
        "env/bin/litrig",
        "fit",
        "--config",
        "gpt-demo",
        "--trainer.max_steps=3",
        "--trainer.callbacks=callbacks.Mine",
    ]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert f"mine ran beside {packages.resolve()}" in subprocess.check_output(command, text=True, env=env)
    assert Path("runs/gpt-demo/checkpoints/last.ckpt").exists()
