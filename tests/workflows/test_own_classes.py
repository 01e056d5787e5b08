"""A model, a DataModule and a reader of raw files from outside the package need no change inside it."""

import importlib
import json
from pathlib import Path

import pytest
import torch

from litrig import workflows
from litrig.core import UserError
from litrig.datamodules import TokenFiles
from litrig.datamodules.prepare import formats
from litrig.lit_models import GPT
from litrig.workflows.command.preparation import prepare_once
from tests.inputs import synthetic_code, synthetic_text
from tests.projects import assert_same_weights
from tests.workflows.own_project import python_examples, write_table

CLASSES = "--model=regression.Regression", "--data=regression.Rows"


@pytest.fixture
def regression(own_files):
    own_files.write("regression", python_examples("adding-a-model")[-1])
    Path("tables").mkdir()
    write_table("tables/a.csv", delimiter=";")
    write_table("tables/b.csv", seed=1, delimiter=";")
    Path("tables/notes.txt").write_text("no table")
    return importlib.import_module("regression")


def fit(regression, run, steps=100, **data):
    return workflows.fit(
        run_dir=run,
        model={"class_path": regression.Regression, "lr": 0.1, "weight_decay": 0, "schedule_steps": 100},
        data={"class_path": regression.Rows, "path": "tables", "delimiter": ";", **data},
        trainer={"max_steps": steps},
    )


def test_from_raw_files_through_fit_validate_export_and_load(litrig, regression):
    assert isinstance(fit(regression, "python"), regression.Regression)
    loss = workflows.validate("python")["val/loss"]
    assert loss < 1e-3
    export = workflows.export("python", "export")
    assert json.loads((export / "inputs.json").read_text()) == {"features": 2}
    assert workflows.load(export)(torch.tensor([3.0, 1.0])).item() == pytest.approx(5, abs=0.1)
    assert workflows.validate(export, data={"path": "tables"})["val/loss"] == loss

    options = "--model.lr=0.1", "--model.weight_decay=0", "--model.schedule_steps=100", "--data.delimiter=;"
    printed = litrig("fit", *CLASSES, *options, "--data.path=tables", "--run_dir=cli", "--trainer.max_steps=40")
    assert "tables from 2 files" in printed
    assert "Wrote" not in litrig("fit", "--run_dir=cli", "--trainer.max_steps=100")
    assert_same_weights("python", "cli")


def test_a_folder_that_is_prepared_ahead(litrig, regression, tokens):
    workflows.prepare(regression.Tables(), "tables", "ready", delimiter=";")
    command = "fit", *CLASSES, "--run_dir=run", "--trainer.max_steps=1"
    assert "holds prepared tokens, and this model reads tables" in litrig(*command, f"--data.path={tokens}", status=2)
    assert "--data.delimiter has no effect" in litrig(*command, "--data.path=ready", "--data.delimiter=;")
    assert not Path("run/data").exists()


def test_a_reader_that_fails_leaves_nothing_to_train_on(regression):
    with pytest.raises(ValueError, match="could not convert"):
        fit(regression, "run", delimiter=",")
    assert not [path for path in Path("run/data").iterdir() if path.is_dir()]


class FixedPath(TokenFiles):
    def __init__(self, context: int = 16):
        super().__init__("tokens", context=context)


class NoArguments(TokenFiles):
    def __init__(self):
        super().__init__("tokens", context=16)


class OnlyPath(TokenFiles):
    def __init__(self, path: Path):
        super().__init__(path, context=16)


@pytest.mark.parametrize("data", [FixedPath, NoArguments, OnlyPath])
def test_a_subclass_may_take_fewer_arguments(data):
    Path("a.txt").write_text(synthetic_text(3000))
    workflows.prepare("text", "a.txt", "tokens", tokenizer="char")
    shape = {"layers": 1, "heads": 1, "width": 8}
    path = {"path": Path("a.txt")} if data is OnlyPath else {}
    model = {"class_path": GPT, **shape}
    workflows.fit(run_dir="named", model=model, data={"class_path": data, **path}, trainer={"max_steps": 1})
    made = data("tokens") if path else data()
    workflows.trainer("made", max_steps=1).fit(GPT(**made.model_settings, **shape), made)
    assert workflows.validate("named")["val/loss"] > 0
    assert workflows.validate("made")["val/loss"] > 0


def test_a_class_that_cannot_be_imported_is_refused():
    class Local(GPT):
        pass

    with pytest.raises(UserError, match="Local cannot be imported"):
        workflows.fit(run_dir="run", model=Local)


def test_prepared_folders_keep_the_names_that_stored_runs_know():
    """The names are those that release f8d3f9f gave."""
    Path("a.txt").write_text(synthetic_text(3000))
    Path("triples.csv").write_text("head,relation,tail\nking,likes,queen\nfool,likes,king\n")
    Path("long.txt").write_text(synthetic_text(30_000))
    Path("ABC.csv").write_text("timestamp,open,high,low,close,volume\n2024-01-02,1,2,1,2,5\n2024-01-03,1,2,1,2,5\n")
    synthetic_code(Path("code"))
    text = {"tokenizer": None, "vocab_size": 270, "val_fraction": 0.1, "test_fraction": 0.0, "encoding": "utf-8"}
    cases = [
        (formats.TEXT, "a.txt", text),
        (formats.TEXT, "a.txt", text | {"tokenizer": "char"}),
        (formats.MARKET, "ABC.csv", {"timezone": "UTC"}),
        (formats.GRAPHS, "code", text | {"triples": None}),
        (formats.GRAPHS, "long.txt", text | {"triples": "triples.csv", "relations": ["likes"]}),
    ]
    assert [prepare_once(*case, Path("store")).name for case in cases] == [
        "5564922a6b0a",
        "e8cd8eaf5b47",
        "99d166b9e8d3",
        "d2efadf55a29",
        "ccdbea3e8e82",
    ]
