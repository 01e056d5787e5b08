import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from litrig import workflows
from litrig.callbacks import Checkpointing
from litrig.core import __version__
from litrig.core.messages import figure
from litrig.core.run.checkpoint import run_state
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT
from litrig.workflows.command.preset_files import preset_names
from tests.inputs import prepared_text, synthetic_text
from tests.projects import TheirModule, assert_same_weights, fit_theirs, gpt_args, last_checkpoint


def test_from_a_text_file_to_a_model_that_writes(litrig):
    Path("play.txt").write_text(synthetic_text(30_000))
    litrig("prepare", "text", "play.txt", "--tokenizer", "char", "--out", "data/play")
    litrig(
        "fit", "--config", "gpt-shakespeare", "--data.path", "data/play", "--run_dir", "run", "--trainer.max_steps=40"
    )
    assert "best.ckpt, of step 40" in litrig("validate", "--run_dir", "run")
    assert json.loads(Path("run/metrics/validate.json").read_text())["val/loss"] < 0.7
    assert "has no test split" in litrig("test", "--run_dir", "run", status=2)

    shutil.copy("run/checkpoints/best.ckpt", "alone.ckpt")
    shutil.rmtree("data")
    litrig("generate", "alone.ckpt", "--prompt", "the k", "--temperature", 0, "--max_new_tokens", 4, "--out", "a.txt")
    assert Path("a.txt").read_text() == "the king "
    assert "a.txt already exists" in litrig("generate", "run", "--out", "a.txt", status=2)
    assert '"Z" (U+005A)' in litrig("generate", "run", "--prompt", "the Zoo", status=2)


def test_predictions_average_to_the_test_loss(litrig, tokens):
    litrig(*gpt_args(tokens, "run"))
    table = pq.read_table(workflows.predict("run")).to_pydict()
    assert table["index"] == list(range(15))
    assert sum(table["tokens"]) == 239
    assert np.average(table["loss"], weights=table["tokens"]) == pytest.approx(workflows.test("run")["test/loss"])


def test_raw_text_is_prepared_once_into_the_run_folder(litrig):
    Path("a.txt").write_text(synthetic_text(3000))
    args = gpt_args("a.txt", "run", "--data.tokenizer=bpe", "--data.vocab_size=270")
    assert "a vocabulary of 270" in litrig(*args)
    assert "Wrote" not in litrig(*args, "--trainer.max_steps=13")
    measured = workflows.validate("run")

    Path("a.txt").write_text(synthetic_text(3000, seed=1))
    assert "data.fingerprint" in litrig(*args, "--trainer.max_steps=14", status=2)
    Path("a.txt").rename("b.txt")
    assert workflows.validate("run") == measured
    assert "Resuming at step 13" in litrig(*args, "--trainer.max_steps=14")
    assert workflows.validate("run", data={"path": "b.txt"})["val/loss"] == pytest.approx(measured["val/loss"], rel=0.3)


def test_a_demos_data_can_be_prepared_by_name(litrig):
    assert "1 document" in litrig("prepare", "text", "demo:text", "--tokenizer=char", "--out=data")
    assert "demo:text is text data, and midi" in litrig("prepare", "midi", "demo:text", "--out=music", status=2)


def test_the_wrong_verb_names_the_right_one(litrig, tokens):
    litrig(*gpt_args(tokens, "run", steps=1))
    assert "does not forecast. Use: litrig generate" in litrig("forecast", "run", "bars.csv", status=2)


def test_a_run_is_named_either_way_and_a_folder_beside_it_gets_a_hint(litrig, tokens):
    litrig(*gpt_args(tokens, "runs/a", steps=1))
    assert litrig("validate", "runs/a") == litrig("validate", "--run_dir", "runs/a")
    assert litrig("generate", "--seed=0", "--run_dir", "runs/a") == litrig("generate", "runs/a", "--seed=0")
    for folder in ("runs", "runs/a/checkpoints"):
        assert "It is no run folder. Did you mean runs/a?" in litrig("generate", folder, status=2)
    assert "Name it losses.parquet" in litrig("predict", "runs/a", "--out=losses.csv")


def test_help_leads_to_a_presets_own_options(litrig):
    assert "litrig fit --config PRESET --data.help" in litrig("fit", "--help")
    assert "--data.val_start" in litrig("fit", "--config", "conformer-demo", "--data.help").replace("init_args.", "")
    assert litrig("--version").startswith("litrig 0.")


def test_options_that_have_no_effect_are_named(litrig, tokens):
    idle = ["--data.test_fraction=0.2", "--model.warmup_ratio=0.5", "--model.warmup_steps=1"]
    printed = litrig(*gpt_args(tokens, "run", *idle, steps=1))
    assert "--data.test_fraction has no effect" in printed and "--model.warmup_ratio has no effect" in printed
    Path("short.yaml").write_text("trainer: {max_steps: 2}")
    assert "--trainer.max_steps has no effect" in litrig(*gpt_args(tokens, "b"), "--config=short.yaml")
    assert "ends the run at step 2" in litrig("fit", "--run_dir=b", "--trainer.max_epochs=3")
    assert "WARNING" not in litrig(*gpt_args(tokens, "c", steps=1))


def test_training_data_that_is_divided_anew_is_no_honest_measure(litrig):
    prepared_text(Path("first"), 3000)
    prepared_text(Path("second"), 3000, test_fraction=0.09)
    prepared_text(Path("other"), 3001, seed=1, test_fraction=0.09)
    litrig(*gpt_args("first", "run", steps=1))
    assert "WARNING" not in litrig("test", "run", "--data.path=other") + litrig("validate", "run")
    assert "10% of what it trained on is now held out" in litrig("validate", "run", "--data.path=second")
    assert "whole validation split" not in (workflows.export("run", "export") / "README.md").read_text()
    assert "now held out" in litrig("validate", "export", "--data.path=second")


def test_a_run_that_cannot_go_on_says_why(litrig, tokens):
    timed = gpt_args(tokens, "timed", "--trainer.max_time=00:00:00:01", steps=10**6)
    assert "Out of time" in litrig(*timed)
    assert workflows.status("timed")["state"] == "stopped"
    assert "used up --trainer.max_time" in litrig(*timed)
    status = litrig("status", "timed")
    assert "max_time is used up" in status and "finished" not in status
    litrig(*gpt_args(tokens, "run", steps=2))
    elsewhere = gpt_args(tokens, "new", "--ckpt_path=run/checkpoints/last.ckpt", steps=2)
    assert "nothing is left to train" in litrig(*elsewhere, status=2)
    other_model = "fit", "--config=trntr-demo", "--run_dir=run", f"--data.path={tokens}"
    assert "is of a GPT, and this command trains a TRNTR" in litrig(*other_model, status=2)
    assert "prepared tokens, and this model reads bars" in litrig(
        "fit", "--config=conformer-demo", f"--data.path={tokens}", status=2
    )
    assert "is a GPT, and its weights do not fit a Conformer" in litrig(
        "fit", "--config=conformer-demo", "--init_from=run", status=2
    )


def test_another_validation_sample_resets_the_best_score(litrig, tokens):
    def resume_from_an_unbeatable_score(steps, sample):
        checkpoint = last_checkpoint("run")
        run_state(checkpoint)["best"]["value"] = 0.0
        torch.save(checkpoint, "run/checkpoints/last.ckpt")
        return litrig(*gpt_args(tokens, "run", f"--data.fit_val_tokens={sample}", steps=steps))

    litrig(*gpt_args(tokens, "run", "--data.fit_val_tokens=32", steps=5))
    assert "WARNING" not in resume_from_an_unbeatable_score(10, sample=32)
    assert last_checkpoint("run", "best.ckpt")["global_step"] == 5
    assert "--data.fit_val_tokens has changed" in resume_from_an_unbeatable_score(15, sample=64)
    assert last_checkpoint("run", "best.ckpt")["global_step"] == 15


def test_a_checkpoint_records_the_versions_and_a_resume_names_a_changed_one(monkeypatch, capsys):
    fit_theirs("run", max_steps=1)
    recorded = run_state(last_checkpoint("run"))["environment"]
    versions = {"litrig": __version__, "numpy": np.__version__, "torch": torch.__version__}
    assert {name: recorded[name] for name in versions} == versions
    monkeypatch.setattr("litrig.core.run.environment.__version__", "99.0")
    fit_theirs("run", max_steps=2)
    assert f"litrig: {__version__} -> 99.0" in capsys.readouterr().err


def test_the_verbs_serve_a_run_of_a_stock_trainer(tokens):
    data = TokenFiles(tokens, context=16)
    trainer = lightning.Trainer(max_steps=2, callbacks=[Checkpointing("run")], logger=False, enable_checkpointing=False)
    model = GPT(**data.model_settings, layers=1, heads=1, width=8)
    trainer.fit(model, data)
    assert workflows.validate("run") == trainer.validate(model, data)[0]


def test_data_of_another_vocabulary_is_not_scored(litrig, tokens, tmp_path):
    litrig(*gpt_args(tokens, "run"))
    Path("other.txt").write_text(synthetic_text(3000).upper())
    litrig("prepare", "text", "other.txt", "--tokenizer", "char", "--out", "other")
    assert "another vocabulary" in litrig("validate", "--run_dir", "run", "--data.path", "other", status=2)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--config", "gpt-huge"], "gpt-huge is neither a file nor a preset. The presets are: conformer-1b"),
        (["--data.path", "nowhere"], "nowhere does not exist"),
        (["--data.context", "500"], "a window needs 501"),
        (["--data.tokens_per_step", "1000"], "not a multiple of"),
        (["--data.batch_size", "0"], "--data.batch_size must be above 0"),
        (["--model.vocab_size", "5"], "The data needs a vocab_size of"),
        (["--model.heads", "5"], "--model.width 64 must be a multiple"),
        (["--model.lr", "fast"], "lr"),
        (["--model.colour", "red"], "colour"),
        (["--model.learning_rate", "1"], "GPT has no --model.learning_rate. Did you mean --model.lr? See: "),
        (["--model.batch_size", "1"], "Did you mean --data.batch_size?"),
        (["--data.contxt", "1"], "Did you mean --data.context?"),
        (["--lr", "1"], "There is no --lr. Did you mean --model.lr?"),
        (["--max_steps", "1"], "Did you mean --trainer.max_steps?"),
        (["--resume"], "the same command goes on"),
        (["--model.compile"], "a switch takes true or false"),
        (["--model.optimizer", "adam"], "--model.optimizer must be one of adamw, adamw8bit, muon."),
        (["--model.layers", "two"], "--model.layers must be a whole number, not two."),
        (["--config", "{model: {init_args: {contxt: 1}}}"], "Did you mean --model.context?"),
        (["--config", "{trainer: {max_step: 1}}"], "There is no --trainer.max_step. Did you mean --trainer.max_steps?"),
        (["--config", "{trainer: {max_steps: many}}"], "--trainer.max_steps must be a whole number, not many."),
        (["--trainer.max_steps"], "--trainer.max_steps needs a value"),
        (["--trainer.callbacks", "nowhere.Mine"], "Cannot import nowhere.Mine for --trainer.callbacks"),
        (["--model", "nowhere.Mine"], "Cannot import nowhere.Mine"),
        (["--model", "litrig.datamodules.TokenFiles"], "names no LightningModule"),
        (["--data", "."], "For files, give --data.path ."),
        (["--trainer.precision", "12"], "precision"),
        (["--trainer.accelerator", "abacus"], "abacus"),
        (["--checkpoint.monitor", "val/other_loss"], "val/other_loss is not logged"),
        (["--checkpoint.monitor", "val/accuracy"], "Give --checkpoint.mode"),
        (["--trainer.val_check_interval", "0"], "val_check_interval must not be 0"),
        (["--trainer.max_steps", "0"], "max_steps must not be 0"),
        (["--init_from", "nowhere"], "nowhere does not exist"),
        (["--ckpt_path", "nowhere.ckpt"], "nowhere.ckpt does not exist"),
    ],
)
def test_a_mistake_gets_status_2_and_one_message_before_the_first_step(litrig, tokens, extra, message):
    printed = litrig(*gpt_args(tokens, "run", *extra), status=2)
    (line,) = [line for line in printed.splitlines() if not line.startswith("Seed set")]
    assert line.startswith("litrig: ")
    assert message in line
    assert not Path("run/telemetry.jsonl").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["fit"], "Give --config"),
        (["fit", "--config", "gpt-shakespeare"], "Give --data.path"),
        (["fit", "gpt-demo"], "as --config gpt-demo"),
        (["fit", "--run_dir", "typo"], "typo has no run to go on with"),
        (["fit", "--model.lr", "1", "--config", "gpt-demo"], "Put --config first"),
        (["generate", "run", "Once"], "See: litrig generate --help"),
        (["report", "hf://me/runs"], "must be hf://OWNER/REPO/RUN"),
        (["validate"], "Give --run_dir"),
        (["validate", "--run_dir", "."], "has no checkpoint yet"),
        (["generate", "nowhere"], "nowhere does not exist"),
        (["train"], "invalid choice"),
        (["status", "."], "has no heartbeat.json"),
        (["report", "."], "has no telemetry.jsonl"),
    ],
)
def test_incomplete_commands(litrig, args, message):
    assert message in litrig(*args, status=2)


@pytest.mark.parametrize("name", preset_names())
def test_a_printed_preset_is_a_config(litrig, name):
    assert name in litrig("presets")
    Path("mine.yaml").write_text(litrig("presets", name))
    resolved = yaml.safe_load(litrig("fit", "--config", "mine.yaml", "--data.path", "x", "--print_config"))
    assert (
        resolved["model"]["init_args"]["lr"]
        == yaml.safe_load(Path("mine.yaml").read_text())["model"]["init_args"]["lr"]
    )


def test_a_runs_config_repeats_it(litrig, tokens):
    litrig(*gpt_args(tokens, "run"))
    litrig("fit", "--run_dir", "again", "--config", "run/config.yaml")
    assert_same_weights("run", "again")
    workflows.fit(run_dir="again", trainer={"max_steps": 14})
    shutil.copytree("run", "copy")
    workflows.fit("copy/config.yaml", trainer={"max_steps": 13})
    assert [last_checkpoint(run)["global_step"] for run in ("run", "copy", "again")] == [12, 13, 14]


def test_files_of_the_users_are_not_overwritten(litrig, tokens):
    Path("config.yaml").write_text("mine")
    litrig(*gpt_args(tokens, ".", steps=1))
    assert [path.read_text() for path in Path().glob("config-*.yaml")] == ["mine"]
    assert workflows.predict(".") == workflows.predict(".")
    assert "no litrig predictions" in litrig("predict", "--run_dir", ".", "--out", "checkpoints/last.ckpt", status=2)


def test_a_module_reloads_however_it_was_built(litrig, tmp_path):
    folder = prepared_text(tmp_path / "tokens", 2000)
    litrig(*gpt_args(folder, "cli"))
    data = TokenFiles(folder, context=16)
    workflows.trainer("python", max_steps=2).fit(GPT(**data.model_settings, layers=1, heads=1, width=8), data)
    for run in ("cli", "python"):
        stock = GPT.load_from_checkpoint(f"{run}/checkpoints/best.ckpt", weights_only=True, map_location="cpu")
        assert stock.generate("the", 20, seed=0) == workflows.load(run).generate("the", 20, seed=0)
        assert workflows.validate(run)["val/loss"] > 0


def test_a_strangers_classes(litrig):
    classes = ["--model", "tests.projects.TheirModule", "--data", "tests.projects.TheirData"]
    litrig("fit", *classes, "--model.width", 5, "--run_dir", "run", "--trainer.max_epochs", 2)
    assert "val_loss" in litrig("validate", "--run_dir", "run")
    assert isinstance(workflows.load("run"), TheirModule)
    assert "does not generate text" in litrig("generate", "run", status=2)


def test_a_checkpoint_cannot_make_litrig_import_or_run_anything(litrig, tokens):
    litrig(*gpt_args(tokens, "run", steps=1))
    checkpoint = last_checkpoint("run")
    checkpoint["litrig"]["model_class"] = "antigravity.Model"
    torch.save(checkpoint, "imports.ckpt")
    assert "not one of litrig's models" in litrig("generate", "imports.ckpt", status=2)
    assert "antigravity" not in sys.modules
    torch.save({**checkpoint, "payload": print}, "runs.ckpt")
    assert "runs no code" in litrig("generate", "runs.ckpt", status=2)


def test_help_and_status_import_no_torch(litrig, tokens):
    litrig(*gpt_args(tokens, "run", steps=1))
    for args in (["--help"], ["status", "run"], ["status", "."], ["presets"], ["report", "run"]):
        result = subprocess.run([sys.executable, "-X", "importtime", "-m", "litrig.cli", *args], capture_output=True)
        assert result.returncode == 0
        assert b" torch\n" not in result.stderr


@pytest.mark.parametrize("args", [["presets"], ["fit", "--help"]])
@pytest.mark.slow
def test_a_reader_may_stop_reading(args):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", "litrig.cli", *args], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("value", "text"),
    [(1.72249, "1.7225"), (0.000291, "0.000291"), (-2.5e-6, "-2.50e-06"), (3803.0, "3803"), (float("nan"), "nan")],
)
def test_a_small_metric_keeps_its_digits_and_a_count_has_no_decimals(value, text):
    assert figure(value) == text
