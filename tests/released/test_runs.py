"""Runs that a release stopped open today, measure the same, and go on with the same batches and seeds."""

import shutil
from pathlib import Path

import pytest
import torch

from litrig import workflows
from tests.fake_hub import Repo
from tests.released import their_project
from tests.released.fixtures import copy_here, expected, only_known
from tests.released.recording import Recorder, attached, dropout_mask, measure, orders

RUNS = ("gpt", "trntr", "music", "conformer", "graphmert")
#: Processors round differently. Muon orthogonalizes in bf16, so a few more steps widen the gap.
SAME_WEIGHTS = 1e-5
AFTER_TRAINING = 1e-3


def last_checkpoint(run_dir):
    return torch.load(Path(run_dir, "checkpoints", "last.ckpt"), weights_only=True)


def assert_same_metrics(now, released, tolerance):
    assert released.keys() <= now.keys()
    # Accuracies and ranks jump when two logits swap places.
    losses = {name: value for name, value in released.items() if name.endswith("loss")}
    assert losses
    assert only_known(now, losses) == pytest.approx(losses, rel=tolerance)


def assert_same_batches(now, released):
    assert [batch["place"] for batch in now] == [batch["place"] for batch in released]
    for ours, theirs in zip(now, released, strict=True):
        assert ours["seeds"] == theirs["seeds"], f"Other seeds at {theirs['place']}."
        found = only_known(ours["integers"], theirs["integers"])
        assert found == theirs["integers"], f"Other samples at {theirs['place']}."


def assert_same_stored_names(now, released):
    """A setting that is stored under a new name is no longer compared with an old run's, and nothing else shows it."""
    assert released.keys() <= now.keys()
    for part in ("litrig", "callbacks", "hyper_parameters", "state_dict"):
        assert released[part].keys() <= now[part].keys(), part
    for callback, state in released["callbacks"].items():
        assert state.keys() <= now["callbacks"][callback].keys(), callback
    ours, theirs = (checkpoint["callbacks"]["litrig.Checkpointing"] for checkpoint in (now, released))
    assert ours["run_id"] == theirs["run_id"]
    assert ours["changes"] == theirs["changes"]
    assert only_known(ours["settings"], theirs["settings"]) == theirs["settings"]


def skip_if_dropout_differs(release):
    if dropout_mask() != expected(release, "dropout_mask"):
        pytest.skip("Batches and seeds are the same. The losses cannot be: this torch draws other dropout masks.")


def assert_resumed_as_released(release, name, recorder, stopped):
    run, run_dir = expected(release, "runs")[name], f"runs/{name}"
    assert_same_batches(recorder.batches, run["batches"])
    assert_same_stored_names(last_checkpoint(run_dir), stopped)
    skip_if_dropout_differs(release)
    assert recorder.losses == pytest.approx(run["losses"], rel=AFTER_TRAINING)
    assert_same_metrics(measure(run_dir, run["data_path"], ckpt_path="last"), run["finished"], AFTER_TRAINING)


def test_orders_and_seeds_of_other_ranks_and_large_datasets(release):
    released = expected(release, "orders")
    assert only_known(orders(), released) == released


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_opens_and_measures_the_same(release, name):
    run, run_dir = expected(release, "runs")[name], f"runs/{name}"
    copy_here(release, "inputs", "prepared", run_dir)
    status = workflows.status(run_dir)
    assert (status["state"], status["step"]) == ("stopped", run["step"])
    assert name in workflows.report([run_dir]).read_text(encoding="utf-8")
    assert_same_metrics(measure(run_dir, run["data_path"]), run["best"], SAME_WEIGHTS)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_resumes_on_the_same_batches_and_seeds(release, name, litrig):
    run_dir = Path("runs", name)
    copy_here(release, "inputs", "prepared", run_dir)
    stopped, prepared = last_checkpoint(run_dir), set(run_dir.glob("data/*/meta.json"))
    with attached(Recorder()) as recorder:
        litrig(*expected(release, "runs")[name]["command"].split(), "--run_dir", run_dir)
    assert set(run_dir.glob("data/*/meta.json")) == prepared, "The raw files were prepared again."
    assert_resumed_as_released(release, name, recorder, stopped)


def test_a_setting_that_the_release_lacked_had_its_default(release, litrig):
    command = [*expected(release, "runs")["trntr"]["command"].split(), "--model.form=modern"]
    copy_here(release, "inputs", "prepared", "runs/trntr")
    assert "model.form: paper -> modern" in litrig(*command, "--run_dir=runs/trntr", "--allow_changes", status=2)
    assert "--model.form paper, not modern" in litrig(*command, "--run_dir=new", "--init_from=runs/trntr", status=2)


@pytest.mark.parametrize("name", ["trntr", "conformer"])
def test_a_run_folder_alone_resumes_from_its_own_config_and_data(release, name):
    copy_here(release, f"runs/{name}")
    with attached(Recorder()) as recorder:
        workflows.fit(run_dir=f"runs/{name}")
    assert_same_batches(recorder.batches, expected(release, "runs")[name]["batches"])


def test_a_stopped_run_still_refuses_other_settings_and_other_data(release, litrig):
    copy_here(release, "prepared", "runs/gpt")
    command = [*expected(release, "runs")["gpt"]["command"].split(), "--run_dir=runs/gpt"]
    assert "0.01 -> 0.02" in litrig(*command, "--model.lr=0.02", status=2)
    tokens = Path("prepared/text/train.bin")
    tokens.write_bytes(tokens.read_bytes()[2:] + tokens.read_bytes()[:2])
    assert "data.fingerprint" in litrig(*command, status=2)


def test_a_backup_is_pulled_and_resumed(release, hub, litrig):
    name = "gpt-modern"
    run = expected(release, "runs")[name]
    copy_here(release, "prepared", "backup")
    stopped = last_checkpoint(f"backup/{name}")
    files = [path for path in Path("backup").rglob("*") if path.is_file()]
    hub.repos["someone/runs"] = Repo()
    hub.repos["someone/runs"].write({path.relative_to("backup").as_posix(): path.read_bytes() for path in files})
    shutil.rmtree("backup")

    assert workflows.status(f"hf://someone/runs/{name}")["step"] == run["step"]
    with attached(Recorder()) as recorder:
        litrig(*run["command"].split(), f"--run_dir=runs/{name}", "--hub.repo_id=someone/runs")
    assert hub.backed_up_step("someone/runs", name) == last_checkpoint(f"runs/{name}")["global_step"]
    assert_resumed_as_released(release, name, recorder, stopped)


def test_their_module_resumes_on_the_same_samples_and_seeds(release):
    run_dir = Path("runs/their-train-loader")
    run = expected(release, "their_runs")[run_dir.name]
    copy_here(release, run_dir)
    stopped = last_checkpoint(run_dir)
    assert their_project.validation_loss(run_dir) == pytest.approx(run["loss"], rel=SAME_WEIGHTS)
    with attached(Recorder()) as recorder:
        their_project.fit(run_dir)
    assert_same_batches(recorder.batches, run["batches"])
    assert_same_stored_names(last_checkpoint(run_dir), stopped)
    skip_if_dropout_differs(release)
    assert recorder.losses == pytest.approx(run["losses"], rel=AFTER_TRAINING)
    assert their_project.validation_loss(run_dir) == pytest.approx(run["finished_loss"], rel=AFTER_TRAINING)


@pytest.mark.parametrize("name", ["their-plain-loader", "their-two-optimizers"])
def test_their_other_runs_open_and_resume_to_their_end(release, name):
    run, run_dir = expected(release, "their_runs")[name], Path("runs", name)
    copy_here(release, run_dir)
    assert their_project.validation_loss(run_dir) == pytest.approx(run["loss"], rel=SAME_WEIGHTS)
    with attached(Recorder()) as recorder:
        trainer = their_project.fit(run_dir)
    assert recorder.batches[0]["place"].startswith(f"train, epoch 1, step {run['step']},")
    assert trainer.current_epoch == trainer.max_epochs
    assert last_checkpoint(run_dir)["global_step"] == trainer.global_step > run["step"]
    assert workflows.status(run_dir)["state"] == "finished"
