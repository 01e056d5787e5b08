"""The rules that keep each package usable without the others.

A rule takes the parsed sources and yields what breaks it. Each is also shown examples that it must catch.
"""

import ast
import graphlib
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path, PurePosixPath

import pytest

from tests.processes import ROOT

PACKAGES = ("core", "lit_models", "datamodules", "callbacks", "workflows")
LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric"}
LOADED_WHERE_USED = {
    "wandb",
    "bitsandbytes",
    "transformers",
    "peft",
    "huggingface_hub",
    "miditok",
    "symusic",
    "midirenderer",
    "matplotlib",
    "networkx",
    "rdflib",
}
INTERNALS = "core/lightning_internals.py"
#: Parts of the Trainer that have public names, and that Lightning promises nothing about.
LOOPS = {"fit_loop", "epoch_loop", "val_loop", "validate_loop", "test_loop", "predict_loop"}
#: Private names that are not Lightning's. Listing these, rather than Lightning's, also catches an alias of a Trainer.
OTHER_PRIVATE_NAMES = {
    *("_clear", "_run_exitfuncs", "_dynamo"),  # of atexit and torch
    *("_exit", "_current_frames", "_fields", "_content"),  # of os, sys, named tuples and OmegaConf
    *("_iterator", "_get_iterator", "_version"),  # of torch's loaders and tensors
    *("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"),  # of torch's modules
    *("_load_from_state_dict", "_load_state_dict_pre_hooks"),
    *("_upload_mode", "_is_uploaded"),  # of the Hub client's commit operations
    *("_non_persistent_buffers_set", "_utils", "_flatten_dense_tensors", "_foreach_copy_"),
    *(
        "_foreach_add_",
        "_foreach_mul_",
        "_foreach_lerp",
        "_foreach_lerp_",
        "_foreach_clamp_min_",
        "_foreach_clamp_max_",
    ),
    *("_metadata", "_no_split_modules"),  # of torch's state dicts and transformers' models
    *("_open_zipfile_writer", "_save"),  # the two halves of torch.save
}
#: Derives a class from a heavy library's, and is itself imported only where it is used.
LOADED_LATE = "lit_models/optim/eight_bit.py"
#: These import litrig's own modules, Lightning's two packages, and classes that have been checked.
IMPORT_BY_NAME = ("core/lazy.py", INTERNALS, "core/run/classes.py")
MODELS = {"GPT", "TRNTR", "MusicTransformer", "Conformer", "GraphMERT"}
#: Each of these serves one model alone.
FILES_OF_ONE_MODEL = {
    "workflows/extraction/extracting.py": "GraphMERT",
    "workflows/inference/completion.py": "GraphMERT",
    "workflows/inference/forecasting.py": "Conformer",
    "workflows/trading/period.py": "Conformer",
    "workflows/weights/foreign_weights.py": "GPT",
}


@cache
def sources():
    """Returns the syntax tree of each source file, by its path from the root."""
    paths = [ROOT / "cli.py", *(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))]
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def nodes_of(files, kind):
    return ((path, node) for path, tree in files.items() for node in ast.walk(tree) if isinstance(node, kind))


def imported(path, nodes):
    """Yields each imported name as the list of its parts. A relative one is spelled out from litrig."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = ["litrig", *path.split("/")[: -node.level]] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*home, *module, alias.name] for alias in node.names)


def libraries(path, nodes):
    return {name[0] for name in imported(path, nodes)}


def run_at_import(node):
    """Yields the nodes that lie neither in a function nor under ``if TYPE_CHECKING``."""
    for child in ast.iter_child_nodes(node):
        is_for_types = isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        if not (is_for_types or isinstance(child, ast.FunctionDef)):
            yield child
            yield from run_at_import(child)


def imported_files(files, path):
    """Yields the source files that a file imports, inside functions too."""
    for library, *parts in imported(path, ast.walk(files[path])):
        if library == "litrig":
            stems = ["/".join(parts[:length]) for length in range(len(parts), 0, -1)]
            candidates = [stem + ending for stem in stems for ending in (".py", "/__init__.py")]
            yield next(candidate for candidate in candidates if candidate in files)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def folders_are_small_and_files_have_a_job(files):
    sizes = Counter(PurePosixPath(path).parent for path in files)
    yield from (f"{folder} has {size} source files" for folder, size in sizes.items() if size > 16)
    yield from (path for path in files if PurePosixPath(path).name == "utils.py")


def packages_import_only_core(files):
    for path in files:
        package = path.split("/")[0]
        for target in imported_files(files, path):
            if package not in ("workflows", "cli.py") and target.split("/")[0] not in (package, "core"):
                yield f"{path} imports {target}"


def sibling_folders_form_no_cycle(files):
    uses = defaultdict(set)
    for path in files:
        for target in imported_files(files, path):
            ours = path.split("/")[:-1]
            theirs = target.split("/")[:-1]
            shared = sum(ours[:depth] == theirs[:depth] for depth in range(1, len(ours) + 1))
            if shared < min(len(ours), len(theirs)):
                uses["/".join(ours[: shared + 1])].add("/".join(theirs[: shared + 1]))
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield " imports ".join(reversed(error.args[1]))


def opening_a_model_needs_no_callbacks(files):
    folders = ("workflows/weights/", "workflows/inference/", "workflows/extraction/", "workflows/music/")
    chains = [[path] for path in files if path.startswith(folders)]
    seen = {chain[0] for chain in chains}
    for chain in chains:
        for target in set(imported_files(files, chain[-1])) - seen:
            seen.add(target)
            if target.startswith("callbacks/"):
                yield " imports ".join([*chain, target])
            else:
                chains.append([*chain, target])


def nets_are_plain_torch(files):
    for path, tree in files.items():
        if path.startswith("lit_models/nets/") and libraries(path, ast.walk(tree)) & {*LIGHTNING, "torchmetrics"}:
            yield path


def the_trainer_is_lightnings_own(files):
    for path, node in nodes_of(files, ast.ClassDef):
        if any(ast.unparse(base).split(".")[-1] == "Trainer" for base in node.bases):
            yield f"{path}: {node.name}"


def attribute_uses(tree):
    """Yields the owner's code and the name for ``a.b``, ``getattr(a, "b")`` and its kin, and ``vars(a)["b"]``."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                yield ast.unparse(owner), name
            case ast.Call(
                func=ast.Name("getattr" | "setattr" | "hasattr" | "delattr"), args=[owner, ast.Constant(name), *_]
            ):
                yield ast.unparse(owner), name
            case ast.Subscript(
                value=ast.Call(func=ast.Name("vars"), args=[owner]) | ast.Attribute(value=owner, attr="__dict__"),
                slice=ast.Constant(name),
            ):
                yield ast.unparse(owner), name


def private_names_defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()) if is_private(name):
                yield name
            case ast.Attribute(value=ast.Name("self"), attr=name, ctx=ast.Store()) if is_private(name):
                yield name


def lightnings_private_state_stays_in_one_file(files):
    ours = {name for path, tree in files.items() if path != INTERNALS for name in private_names_defined_in(tree)}
    for path, tree in files.items():
        if path == INTERNALS:
            continue
        for owner, name in attribute_uses(tree):
            # Under self, a name that litrig never defines is inherited from a module or a callback of Lightning's.
            is_ours = owner in ("self", "cls", "super()") and name in ours
            if name in LOOPS or (is_private(name) and not is_ours and name not in OTHER_PRIVATE_NAMES):
                yield f"{path}: {owner}.{name}"
        for name in imported(path, ast.walk(tree)):
            if name[0] in LIGHTNING and (any(map(is_private, name)) or {"loops", "connectors"} & set(name)):
                yield f"{path} imports {'.'.join(name)}"


def heavy_libraries_load_where_they_are_used(files):
    for path, tree in files.items():
        is_light = path.startswith(("core/", "cli.py"))
        heavy = LOADED_WHERE_USED | ({"torch", *LIGHTNING} if is_light else set())
        if path != LOADED_LATE:
            yield from (f"{path} imports {name}" for name in libraries(path, run_at_import(tree)) & heavy)
        if any("eight_bit" in name for name in imported(path, run_at_import(tree))):
            yield f"{path} imports {LOADED_LATE}"


def no_file_gets_to_run_code(files):
    for path, node in nodes_of(files, ast.Call):
        function = ast.unparse(node.func)
        options = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
        is_unsafe = (
            function in ("eval", "exec", "__import__", "pickle.load", "yaml.load", "yaml.unsafe_load", "yaml.full_load")
            or (function == "torch.load" and options.get("weights_only") != "True")
            or any(options.get(name, "False") != "False" for name in ("allow_pickle", "trust_remote_code"))
            or (function.endswith("import_module") and path not in IMPORT_BY_NAME)
        )
        if is_unsafe:
            yield f"{path}: {ast.unparse(node)}"


def shared_files_do_not_name_models(files):
    for path, node in nodes_of(files, ast.alias | ast.Attribute | ast.Constant):
        name = getattr(node, {ast.alias: "name", ast.Attribute: "attr", ast.Constant: "value"}[type(node)])
        if name in MODELS and not path.startswith("lit_models/") and FILES_OF_ONE_MODEL.get(path) != name:
            yield f"{path} names {name}"


#: For each rule, sets of new files that break it.
BREAKS = {
    folders_are_small_and_files_have_a_job: [
        {f"core/new/file{number}.py": "" for number in range(17)},
        {"core/run/utils.py": ""},
    ],
    packages_import_only_core: [
        {"lit_models/new.py": "from ..datamodules import TrainLoader"},
        {"core/new.py": "def late():\n    from .. import workflows"},
        {"callbacks/new.py": "import litrig.lit_models.gpt"},
    ],
    sibling_folders_form_no_cycle: [
        {"core/a/x.py": "from ..b import x", "core/b/x.py": "from ..c.x import y", "core/c/x.py": "from ..a import x"},
        {"core/a/deep/x.py": "from ...b import x", "core/b/x.py": "def late():\n    from ..a.deep import x"},
    ],
    opening_a_model_needs_no_callbacks: [
        {"workflows/weights/new.py": "from ...callbacks import EMA"},
        {"workflows/inference/new.py": "from ..training.rig import trainer"},
    ],
    nets_are_plain_torch: [{"lit_models/nets/new.py": "from lightning import LightningModule"}],
    the_trainer_is_lightnings_own: [{"workflows/new.py": "class Ours(lightning.Trainer): ..."}],
    lightnings_private_state_stays_in_one_file: [
        {"callbacks/new.py": code}
        for code in (
            "trainer._results",
            "made = Trainer()\nmade._checkpoint_connector",
            "strategy._ddp_kwargs = {}",
            "self._trainer.strategy._lightning_optimizers",
            "self._current_fx_name",
            "trainer.fit_loop.epoch_progress",
            "getattr(module, '_trainer')",
            "vars(trainer)['_loggers']",
            "from lightning.pytorch.utilities.data import _update_dataloader",
            "from pytorch_lightning.loops import utilities",
        )
    ],
    heavy_libraries_load_where_they_are_used: [
        {"core/new.py": "import torch"},
        {"workflows/new.py": "try:\n    from wandb import init\nexcept ImportError: ..."},
    ],
    no_file_gets_to_run_code: [
        {"core/new.py": code}
        for code in ("torch.load(path)", "np.load(path, allow_pickle=True)", "importlib.import_module(config['class'])")
    ],
    shared_files_do_not_name_models: [
        {"workflows/new.py": "from ..lit_models import TRNTR"},
        {"core/new.py": "VERBS = {'Conformer': 'forecast'}"},
    ],
}


@pytest.mark.parametrize("rule", BREAKS)
def test_the_sources_keep_the_rule(rule):
    assert list(rule(sources())) == []


@pytest.mark.parametrize("rule", BREAKS)
def test_the_rule_catches_a_break(rule):
    # The files are there to be imported, and only the rig has its content, so that this is quick.
    others = dict.fromkeys(sources(), ast.parse("")) | {
        "workflows/training/rig.py": ast.parse("import litrig.callbacks")
    }
    assert list(rule(others)) == []
    for added in BREAKS[rule]:
        assert list(rule(others | {path: ast.parse(code) for path, code in added.items()})), added


def test_the_packages_stand_at_the_root_and_import_each_other_relatively():
    assert not (ROOT / "__init__.py").exists()
    for path, node in nodes_of(sources(), ast.Import | ast.ImportFrom):
        is_relative = isinstance(node, ast.ImportFrom) and node.level
        assert is_relative or path == "cli.py" or "litrig" not in libraries(path, [node]), path


@pytest.mark.slow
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
