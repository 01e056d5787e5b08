import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import lightning
import pytest

from litrig import workflows
from litrig.callbacks import Heartbeat, Progress, Telemetry
from litrig.core.files import read_json
from litrig.core.run.health import this_process
from tests.processes import wait_for
from tests.projects import At, TheirData, TheirModule, fit_theirs, gpt_args, history, signal_at, telemetry


def test_a_row_has_everything_once_a_step(litrig, tokens):
    litrig(*gpt_args(tokens, "run", "--trainer.log_every_n_steps=4"))
    rows = {row["step"]: row for row in telemetry("run")}
    always = {"step", "time", "epoch"}
    trained = {"train/loss", "train/accuracy", "lr", "grad_norm", "samples_per_second", "tokens_per_second"}
    trained |= {"data_wait_fraction", "memory_gb"}
    validated = {"val/loss", "val/perplexity", "val/accuracy", "val/bits_per_byte"}
    assert {step: set(row) - always for step, row in rows.items()} == {
        **{4: trained, 5: validated, 8: trained, 10: validated, 12: trained | validated}
    }
    assert rows[8]["tokens_per_second"] == pytest.approx(16 * rows[8]["samples_per_second"])
    assert 0 < rows[8]["data_wait_fraction"] < 1


def test_tensorboard_files_values_under_their_step_across_a_restart(litrig, tokens):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    args = gpt_args(tokens, "run", "--trainer.log_every_n_steps=4")
    litrig(*args, signal_at("on_train_batch_end", 6), status=143)
    litrig(*args, signal_at("on_validation_batch_start", 10), status=143)
    litrig(*args)
    events = EventAccumulator("run/tensorboard").Reload()
    for name in ("train/loss", "val/loss", "lr"):
        expected = [(step, pytest.approx(value)) for step, value in history("run", name) if value is not None]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


def test_a_torn_line_is_cut_on_resume():
    fit_theirs("run", At("on_train_batch_end", 7))
    with Path("run/telemetry.jsonl").open("a") as file:
        file.write('{"step": 8, "time": 1}\n{"step": 9, "ti')
    fit_theirs("run")
    assert history("run", "resumed_at") == [(step, [7] if step == 8 else None) for step in range(1, 16)]


def test_failed_writes_warn_once_and_training_goes_on(capsys):
    Path("run/telemetry.jsonl").mkdir(parents=True)
    Path("run/heartbeat.json").mkdir()
    assert fit_theirs("run", heartbeat={"every_seconds": 0.01})[1] == 0
    printed = capsys.readouterr().err
    assert [printed.count(f"Cannot write run/{name}") for name in ("telemetry.jsonl", "heartbeat.json")] == [1, 1]


def test_the_callbacks_serve_a_stranger_under_a_stock_trainer(capsys):
    callbacks = [Telemetry("run"), Heartbeat("run"), Progress(line_seconds=0)]
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, log_every_n_steps=1, callbacks=callbacks)
    trainer.fit(TheirModule(), TheirData())
    assert history("run") == [(step,) for step in range(1, 6)]
    assert workflows.status("run")["loss"] == pytest.approx(telemetry("run")[-1]["train/loss"])
    assert re.findall(r"step (\d)/5", capsys.readouterr().err) == list("12345")


def test_the_bar_counts_steps_from_where_the_run_was(monkeypatch, capsys):
    monkeypatch.setattr("litrig.callbacks.progress.has_screen", lambda: True)
    fit_theirs("run", At("on_train_batch_end", 7))
    capsys.readouterr()
    fit_theirs("run")
    counts = re.findall(r"\| (\d+)/15 ", capsys.readouterr().err)
    assert (counts[0], counts[-1]) == ("7", "15")


def test_the_heart_beats_while_a_step_is_stuck(litrig):
    def hang(_trainer):
        wait_for(lambda: read_json(Path("run/heartbeat.json")).get("step") == 3)
        wait_for(lambda: workflows.status("run")["state"] == "stuck")
        assert "stuck, training" in litrig("status", "run", status=1)

    fit_theirs(
        "run", At("on_train_batch_start", 3, action=hang), heartbeat={"every_seconds": 0.02, "stuck_minutes": 0.002}
    )
    assert json.loads(litrig("status", "run", "--json"))["state"] == "finished"


@pytest.mark.parametrize(
    ("beat_age", "progress_age", "process", "state", "status"),
    [
        (1, 2, "alive", "running", 0),
        (1, 60, "alive", "slow", 0),
        (1, 700, "alive", "stuck", 1),
        (700, 700, "alive", "stuck", 1),
        (1, 2, "gone", "dead", 1),
        (1, 2, "elsewhere", "running", 0),
        (30, 30, "elsewhere", "dead", 1),
    ],
)
def test_status_tells_slow_from_stuck_from_dead(litrig, beat_age, progress_age, process, state, status):
    fit_theirs("run", At("on_train_batch_end", 3))
    assert workflows.status("run")["state"] == "stopped"
    other = {"alive": {}, "gone": {"started": 0}, "elsewhere": {"machine": "far away"}}[process]
    beat = read_json(Path("run/heartbeat.json")) | {"state": "running", "process": this_process() | other}
    beat |= {"time": time.time() - beat_age, "last_progress": time.time() - progress_age, "steps_per_second": 0.5}
    Path("run/heartbeat.json").write_text(json.dumps(beat | {"phase": "training", "stuck_after": 600}))
    printed = litrig("status", "run", status=status)
    assert re.search(rf"state +{state}.*\nstep +3 of 15\nloss +\d.*\nrate +0.5 steps", printed)


def test_the_log_has_config_hardware_size_progress_and_tracebacks(litrig, tokens):
    litrig(*gpt_args(tokens, "run"))
    for expected in ('Config: {"seed_everything": 0', "Hardware:", "parameters) on cpu", "step 12/12", "Saved step 12"):
        assert expected in Path("run/train.log").read_text()
    with pytest.raises(ZeroDivisionError):
        fit_theirs("crashed", At("on_train_batch_end", 1, action=lambda _: 1 / 0))
    assert "Traceback" in Path("crashed/train.log").read_text()
    assert "Traceback" not in Path("run/train.log").read_text()


@pytest.mark.slow
def test_wandb_keeps_one_run_across_restarts(tokens, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    key = "0123456789abcdef" * 2 + "01234567"
    env = {**os.environ, "WANDB_API_KEY": key, "PYTHONPATH": str(Path(__file__).parents[2])}
    env |= {f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CONFIG", "CACHE", "DATA")}
    wandb = ["--wandb.project=plays", "--wandb.entity=us", "--wandb.name=bard", "--wandb.tags=[tiny, test]"]
    wandb += ["--samples.prompts=the king", "--samples.max_new_tokens=5"]
    command = [sys.executable, "-m", "litrig.cli", *map(str, gpt_args(tokens, "run", *wandb))]
    assert subprocess.run([*command, signal_at("on_train_batch_end", 4)], env=env).returncode == 143
    assert subprocess.run(command, env=env).returncode == 0

    def records(path):
        # After a 7-byte header, blocks of 32 KiB hold fragments: a checksum, a length and a kind, then the data.
        data, place, pending = path.read_bytes(), 7, b""
        while place + 7 <= len(data):
            length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            pending += data[place + 7 : place + 7 + length]
            if kind in (1, 4):
                yield Record.FromString(pending)
                pending = b""
            place += 7 + length
            place += room if (room := -place % 32768) < 7 else 0

    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    written = [record for path in files for record in records(path)]
    runs = {
        (r.run.run_id, r.run.project, r.run.entity, r.run.display_name, *r.run.tags)
        for r in written
        if r.HasField("run")
    }
    assert len(files) == 2
    assert runs == {(read_json(Path("run/run.json"))["id"], "plays", "us", "bard", "tiny", "test")}
    assert any("litrig.lit_models.GPT" in item.value_json for r in written for item in r.config.update)
    rows = [{item.key or item.nested_key[0]: item.value_json for item in r.history.item} for r in written]
    assert [int(row["trainer/global_step"]) for row in rows if "train/loss" in row] == list(range(1, 13))
    tables = [json.loads(path.read_text())["data"] for path in Path("run/wandb").rglob("samples*.table.json")]
    samples = [[row["step"], *row["samples"][0].values()] for row in telemetry("run") if "samples" in row]
    assert samples and sorted(row for table in tables for row in table) == samples
    assert not [path for path in Path("run").rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


def test_an_epochs_end_between_logged_steps_gets_no_row_of_old_values(litrig, tokens):
    litrig(*gpt_args(tokens, "run", "--trainer.log_every_n_steps=5"))
    assert [(row["step"], row["epoch"]) for row in telemetry("run")] == [(5, 0), (10, 1), (12, 1)]


@pytest.mark.parametrize(("hook", "step"), [("on_after_backward", 2), ("on_validation_batch_start", 5)])
def test_the_batch_after_a_save_is_not_taken_for_the_save(hook, step):
    phases = []

    def note_phase(trainer):
        phases.extend(one.phase for one in trainer.callbacks if isinstance(one, Heartbeat))

    save = At("on_validation_start", 5, action=lambda trainer: trainer.save_checkpoint("mine.ckpt"))
    fit_theirs("run", save, At(hook, step, action=note_phase), max_steps=6, checkpoint={"every_n_steps": 2})
    assert phases == ["training" if step == 2 else "validating"]
