"""A checkpoint does not choose what is imported or constructed. The user's command and run folder do."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from litrig import workflows
from litrig.core import UserError
from tests.processes import Command
from tests.projects import gpt_args, last_checkpoint

#: Importing it leaves a file behind.
MARKED = """
from pathlib import Path
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT
from torch import nn

Path("imported").touch()

class Model(GPT): pass
class Data(TokenFiles): pass
class Layer(nn.Identity): pass
"""
LAYER = {"class_path": "marked.Layer"}

#: Has an argument of each kind that makes the parser import.
FLEXIBLE = """
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from lightning import LightningDataModule
from litrig.lit_models import GPT
from torch import nn

class Wrapper(nn.Module):
    def __init__(self, inner: nn.Module | None = None):
        super().__init__()

class Toucher:
    def __init__(self):
        Path("imported").touch()

class Flexible(GPT):
    def __init__(
        self, part: nn.Module | None = None, parts: list[nn.Module] | None = None, act: Callable | None = None,
        kind: type | None = None, library: ModuleType | None = None, anything: Any = None, untyped=None,
        note: str | None = None, **kwargs,
    ):
        super().__init__(**kwargs)
        self.hparams.update(part=None, parts=None, act=None)

class FlexibleData(LightningDataModule):
    def __init__(self, tokenizer: Callable | None = None):
        super().__init__()
"""


def with_model(tokens, run, model, *extra):
    fit, config, preset, *options = gpt_args(tokens, run, *extra, steps=1)
    return fit, config, preset, "--model", model, *options


@pytest.fixture(scope="module")
def trained(tokens, tmp_path_factory):
    run = tmp_path_factory.mktemp("named") / "run"
    assert Command(gpt_args(tokens, run, steps=1), run.with_name("log")).wait() == 0
    return last_checkpoint(run)


@pytest.fixture
def checkpoint(trained, own_files):
    own_files.write("marked", MARKED)
    own_files.write("flexible", FLEXIBLE)
    Path("layer.yaml").write_text(yaml.safe_dump(LAYER))
    Path("layer").write_text(yaml.safe_dump(LAYER))
    Path("model.yaml").write_text("class_path: marked.Model")
    return copy.deepcopy(trained)


def refusal(litrig, checkpoint, *extra, verb="validate"):
    torch.save(checkpoint, "given.ckpt")
    printed = litrig(verb, "given.ckpt", *extra, status=2)
    assert not Path("imported").exists()
    return printed


@pytest.mark.parametrize(
    ("section", "spec"),
    [
        ("model", {"class_path": "marked.Model"}),
        ("data", {"class_path": "marked.Data"}),
        ("model", "marked.Model"),
        ("model", "model.yaml"),
        ("model", "{class_path: marked.Model}"),
        ("model", {"class_path": "litrig.datamodules.TokenFiles"}),
        ("data", {"class_path": "litrig.callbacks.Signals"}),
        ("model", {"class_path": "litrig.workflows.load"}),
        ("model", {"class_path": "litrig.lit_models.nowhere.Model"}),
    ],
)
def test_the_model_and_data_of_a_checkpoint(litrig, checkpoint, section, spec):
    checkpoint["litrig"]["config"][section] = spec
    for verb in ("validate", "test", "predict"):
        assert f"give it yourself as --{section}" in refusal(litrig, checkpoint, verb=verb)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("part", LAYER),
        ("part", "marked.Layer"),
        ("part", "layer.yaml"),
        ("part", "layer"),
        ("part", json.dumps(LAYER)),
        ("part", {"class_path": "flexible.Wrapper", "init_args": {"inner": "marked.Layer"}}),
        ("part", {"class_path": "flexible.Wrapper", "dict_kwargs": {"inner": LAYER}}),
        ("part.class_path", "marked.Layer"),
        ("parts", [LAYER]),
        ("parts+", LAYER),
        ("act", "marked.Layer"),
        ("act", "os.getcwd"),
        ("kind", "marked.Layer"),
        ("library", "marked"),
        ("anything", {"deep": [LAYER]}),
        ("anything", '{"class\\u005fpath": "marked.Layer"}'),
        ("anything", {"class_path": "flexible.Toucher"}),
        ("untyped", LAYER),
    ],
)
def test_the_arguments_in_a_checkpoint(litrig, checkpoint, name, value):
    model = checkpoint["litrig"]["config"]["model"]
    model["class_path"] = "flexible.Flexible"
    model["init_args"][name] = value
    assert f"for --model.{name}" in refusal(litrig, checkpoint, "--model", "flexible.Flexible")


def test_the_hyperparameters_in_a_checkpoint(litrig, checkpoint, tokens):
    checkpoint["litrig"]["config"]["model"]["class_path"] = "flexible.Flexible"
    checkpoint["litrig"]["config"]["model"]["init_args"]["part"] = None
    checkpoint["hyper_parameters"]["part"] = LAYER
    assert "marked.Layer" in refusal(litrig, checkpoint, "--model", "flexible.Flexible")

    tune = with_model(tokens, "tuned", "flexible.Flexible", "--init_from=given.ckpt", "--shape_from_init=true")
    assert "marked.Layer" in litrig(*tune, status=2)
    assert not Path("imported").exists()


def test_an_argument_that_only_the_commands_class_would_import(litrig, checkpoint):
    checkpoint["litrig"]["config"]["data"]["init_args"]["tokenizer"] = "marked.Layer"
    assert "marked.Layer" in refusal(litrig, checkpoint, "--data", "flexible.FlexibleData")


def test_what_is_loaded_or_in_the_command_is_allowed(litrig, checkpoint):
    model = checkpoint["litrig"]["config"]["model"]
    model["class_path"] = "flexible.Flexible"
    model["init_args"] |= {"act": "torch.nn.functional.gelu", "parts": [{"class_path": "torch.nn.ReLU"}]}
    model["init_args"] |= {"note": "marked.Layer", "untyped": "marked.Layer", "part": LAYER}
    torch.save(checkpoint, "given.ckpt")
    assert "val/loss" in litrig("validate", "given.ckpt", "--model=flexible.Flexible", "--model.part=torch.nn.Tanh")
    assert not Path("imported").exists()


def test_an_export_and_a_backup(litrig, checkpoint, tokens, hub, own_files):
    # In another process, so that this one has never loaded the class.
    own_files.write("backed_up", MARKED)
    fit = with_model(tokens, "run", "backed_up.Model", "--hub.repo_id=me/backups")
    assert Command(fit, "log").wait() == 0, Path("log").read_text()
    assert Command(["export", "run", "--out=export", "--push=me/model"], "log").wait() == 0, Path("log").read_text()
    shutil.copy("run/config.yaml", "export")
    Path("imported").unlink()

    for source in ("export", "hf://me/model", "hf://me/backups/run", "run/checkpoints/last.ckpt"):
        assert "--model MODULE.CLASS" in litrig("validate", source, f"--data.path={tokens}", status=2)
        assert "--model MODULE.CLASS" in litrig("generate", source, status=2)
        with pytest.raises(UserError, match="import it first"):
            workflows.load(source)
    litrig(*gpt_args(tokens, "tuned", "--init_from=hf://me/backups/run", steps=1))
    assert not Path("imported").exists()
    assert "val/loss" in litrig("validate", "export", f"--data.path={tokens}", "--model=backed_up.Model")


def test_a_resume_takes_its_classes_from_the_run_folder_alone(litrig, checkpoint, tokens):
    litrig(*gpt_args(tokens, "run", steps=1))
    saved = last_checkpoint("run")
    saved["litrig"]["config"]["data"]["class_path"] = "marked.Data"
    saved["litrig"]["model_class"] = "marked.Model"
    for name in ("last", "best"):
        Path(f"run/checkpoints/{name}.ckpt").unlink()
        torch.save(saved, f"run/checkpoints/{name}.ckpt")
    assert "give it yourself as --data" in litrig("validate", "run", status=2)
    assert "marked.Model" in litrig("generate", "run", status=2)
    assert "Resuming at step 1" in litrig("fit", "--run_dir=run", "--trainer.max_steps=2")
    assert not Path("imported").exists()


def test_a_local_run_folder_names_the_users_classes_to_a_new_process(checkpoint, tokens):
    def succeeds(*args):
        return Command(args, "log").wait() == 0

    own = "--model.part=marked.Layer", "--data=marked.Data"
    assert succeeds(*with_model(tokens, "run", "flexible.Flexible", *own)), Path("log").read_text()
    for verb in ("validate", "generate"):
        assert succeeds(verb, "run"), Path("log").read_text()
    assert succeeds("generate", "run/checkpoints/last.ckpt", "--model=flexible.Flexible"), Path("log").read_text()


def test_a_class_that_has_moved_out_of_a_script(litrig, checkpoint, own_files):
    own_files.write("moved", MARKED.replace("class Model", "class Scripted"))
    checkpoint["litrig"]["model_class"] = "__main__.Scripted"
    checkpoint["litrig"]["config"]["model"]["class_path"] = "__main__.Scripted"
    for verb in ("validate", "generate"):
        assert "put the class in a file" in refusal(litrig, checkpoint, verb=verb)
    assert "val/loss" in litrig("validate", "given.ckpt", "--model=moved.Scripted")
    litrig("generate", "given.ckpt", "--model=moved.Scripted", "--max_new_tokens=1")
    assert "class that it was trained with" in litrig("generate", "given.ckpt", "--model=marked.Model", status=2)
