"""Writes the fixtures of a release into tests/released/RELEASE. All inputs are synthetic.

Run it from the root of this checkout, with a Python in which that release of litrig is installed:

    PYTHON -m tests.released.make_fixtures RELEASE
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import signal
import tempfile
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import lightning
import mido
import torch

from litrig import workflows
from litrig.core import Stopped
from tests.fake_hub import FakeHub
from tests.inputs import synthetic_code, synthetic_text
from tests.processes import point_hub_client_at
from tests.released import surface, their_project
from tests.released.recording import Recorder, attached, dropout_mask, measure, orders, run_command

# A run records its paths, so it is made in a folder that says nothing about the machine.
WORKSPACE = Path("/tmp/litrig-fixtures")
REPO_ID = "someone/runs"

PREPARED = {
    "text": "prepare text inputs/text.txt --tokenizer=char --val_fraction=0.2 --test_fraction=0.1",
    "text-bpe": "prepare text inputs/documents.jsonl --vocab_size=280 --val_fraction=0.2",
    "market": "prepare market inputs/bars.csv",
    "graphs": "prepare graphs inputs/code --vocab_size=300 --val_fraction=0.2",
    "midi": "prepare midi inputs/midi --val_fraction=0.25",
    "chorales": "prepare midi inputs/chorales.json",
}
COMMON_FLAGS = (
    "--model.layers=1 --model.heads=2 --model.width=16 --model.inner=16 --model.dropout=0.1 --model.warmup_steps=2 "
    "--trainer.max_steps=10 --trainer.val_check_interval=3 --trainer.accumulate_grad_batches=2 "
    "--trainer.log_every_n_steps=1 --trainer.accelerator=cpu --checkpoint.keep_last=1"
)
TOKEN_FLAGS = "--data.context=16 --data.batch_size=3 --data.fit_val_tokens=64"
#: Each run's preset, data and own flags.
RUNS = {
    "gpt": (
        "gpt-demo",
        "prepared/text",
        f"{TOKEN_FLAGS} --model.form=gpt2 --model.ngram_order=1 --model.optimizer=adamw --model.schedule=cosine "
        "--ema.decay=0.9 --early_stopping.patience=5 --checkpoint.keep_last=2 --seed_everything=5",
    ),
    "gpt-modern": ("gpt-demo", "prepared/text", f"{TOKEN_FLAGS} --model.ngram_buckets=32"),
    "trntr": (
        "trntr-demo",
        "inputs/documents.jsonl",
        f"{TOKEN_FLAGS} --data.vocab_size=280 --data.val_fraction=0.2 --data.test_fraction=0",
    ),
    "music": (
        "music-demo",
        "prepared/midi",
        f"{TOKEN_FLAGS} --model.width=8 --model.recent_tokens=2 --data.time_stretch=0.1",
    ),
    "conformer": (
        "conformer-demo",
        "inputs/bars.csv",
        "--data.lookback=8 --data.horizons=[1,3] --data.batch_size=16 --data.fit_val_windows=24 --model.kernel=3",
    ),
    "graphmert": ("graphmert-demo", "prepared/graphs", "--data.batch_size=2 --data.fit_val_graphs=3"),
}
BACKED_UP = "gpt-modern"
#: The others stop after step 4. The music run stops before its first validation, and so has no best.ckpt.
STOPS = {"trntr": {"step": 6, "in_validation": True}, "music": {"step": 2}}
EXPORTED = ("gpt", "trntr", "conformer", "graphmert")
#: The step at which each stops, in its second epoch.
THEIR_RUNS = {"their-train-loader": 7, "their-plain-loader": 7, "their-two-optimizers": 26}


def write_inputs(folder):
    draw = random.Random(0)
    synthetic_code(folder / "code", files=8)
    (folder / "text.txt").write_text(synthetic_text(900))
    documents = [json.dumps({"text": synthetic_text(150, seed)}) + "\n" for seed in range(10)]
    (folder / "documents.jsonl").write_text("".join(documents))

    rows = ["timestamp,ticker,open,high,low,close,volume\n"]
    for ticker in ("SYNTHETIC0", "SYNTHETIC1"):
        close = 100.0
        for day in range(140):
            opening, close = close, close * (1 + draw.gauss(0, 0.01))
            prices = opening, max(opening, close) + draw.random(), min(opening, close) - draw.random(), close
            cells = [date(2020, 1, 1) + timedelta(day), ticker, *(f"{price:.2f}" for price in prices)]
            rows.append(",".join(map(str, [*cells, draw.randrange(100, 9000)])) + "\n")
    (folder / "bars.csv").write_text("".join(rows))

    (folder / "midi").mkdir()
    for number in range(8):
        track = mido.MidiTrack()
        for _ in range(20):
            note = draw.randrange(55, 80)
            track.append(mido.Message("note_on", note=note, velocity=draw.choice([50, 90])))
            track.append(mido.Message("note_off", note=note, time=draw.choice([120, 240, 480])))
        mido.MidiFile(tracks=[track]).save(folder / "midi" / f"synthetic{number}.mid")

    def chorale():
        return [[draw.randrange(low, low + 8) for low in (67, 60, 53, 45)] for _ in range(16)]

    chorales = {split: [chorale(), chorale()] for split in ("train", "valid", "test")}
    (folder / "chorales.json").write_text(json.dumps(chorales))


class StopAt(lightning.Callback):
    """Sends this process SIGTERM after a step, or during the validation that follows it."""

    def __init__(self, step, in_validation=False):
        self.step = step
        self.in_validation = in_validation

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step and not self.in_validation:
            assert not trainer.is_last_batch, "The stop must come in the middle of an epoch."
            signal.raise_signal(signal.SIGTERM)

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0):
        if trainer.global_step == self.step and self.in_validation and batch_idx == 0:
            signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def in_a_copy():
    """Works in a copy of the workspace, so that the fixtures stay as the stop left them."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(WORKSPACE, scratch, dirs_exist_ok=True)
        with contextlib.chdir(scratch):
            yield


def record_resume(fit, run_dir):
    """Records the rest of a stopped run, after checking that it is the end of a run that was never stopped."""
    with attached(Recorder()) as resumed:
        fit(run_dir)
    with attached(Recorder()) as unbroken:
        fit(Path("unbroken", run_dir.name))
    assert resumed.batches == unbroken.batches[-len(resumed.batches) :], run_dir
    assert resumed.losses == unbroken.losses[-len(resumed.losses) :], run_dir
    epochs = {batch["place"].split(", ")[1] for batch in resumed.batches}
    assert len(epochs) > 1, f"{run_dir} must go on into another epoch."
    return {"batches": resumed.batches, "losses": resumed.losses}


@contextlib.contextmanager
def backed_up_into(folder):
    """Serves a Hub on loopback, and then writes out the files that it was sent."""
    with contextlib.closing(FakeHub()) as hub, mock.patch.dict(os.environ, hub.env):
        point_hub_client_at(hub.url)
        yield [f"--hub.repo_id={REPO_ID}"]
        repo = hub.repos[REPO_ID]
        for name in repo.trees[repo.head]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(repo.read(name))


def make_run(name):
    preset, data_path, flags = RUNS[name]
    command = f"fit --config={preset} --data.path={data_path} {COMMON_FLAGS} {flags}".split()
    run_dir = Path("runs", name)
    stop = StopAt(**STOPS.get(name, {"step": 4}))
    backup = backed_up_into(Path("backup")) if name == BACKED_UP else contextlib.nullcontext([])
    with backup as hub_flags, attached(stop):
        assert run_command(*command, f"--run_dir={run_dir}", *hub_flags) == 143

    def fit(folder):
        assert run_command(*command, f"--run_dir={folder}") == 0

    expected = {"command": " ".join(command), "data_path": data_path, "step": stop.step}
    expected["best"] = measure(run_dir, data_path)
    if name in EXPORTED:
        workflows.export(run_dir, Path("exports", name))
    with in_a_copy():
        expected |= record_resume(fit, run_dir)
        expected["finished"] = measure(run_dir, data_path, ckpt_path="last")
    if name == BACKED_UP:
        shutil.rmtree(run_dir)  # its machine is gone
    return expected


def make_their_run(name):
    run_dir = Path("runs", name)
    with attached(StopAt(THEIR_RUNS[name])), contextlib.suppress(Stopped):
        their_project.fit(run_dir)
    expected = {"step": THEIR_RUNS[name], "loss": their_project.validation_loss(run_dir)}
    if name == "their-train-loader":
        with in_a_copy():
            expected |= record_resume(their_project.fit, run_dir)
            expected["finished_loss"] = their_project.validation_loss(run_dir)
    return expected


def write_json(path, value):
    """Writes JSON with each innermost list or object on one line."""
    text = json.dumps(value, indent=1)
    for innermost in (r"\[\n[^][{}]*\]", r"\{\n[^{}]{0,400}\}"):
        text = re.sub(innermost, lambda match: json.dumps(json.loads(match[0])), text)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text + "\n")


def make_fixtures():
    write_inputs(Path("inputs"))
    for name, command in PREPARED.items():
        assert run_command(*command.split(), f"--out=prepared/{name}") == 0
    write_json(Path("expected/prepared.json"), PREPARED)
    write_json(Path("expected/runs.json"), {name: make_run(name) for name in RUNS})
    write_json(Path("expected/their_runs.json"), {name: make_their_run(name) for name in THEIR_RUNS})
    write_json(Path("expected/orders.json"), orders())
    write_json(Path("expected/dropout_mask.json"), dropout_mask())
    write_json(Path("expected/surface.json"), surface.whole_surface())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="the name of the folder to make")
    target = Path(__file__).parent / parser.parse_args().release
    if target.exists():
        parser.error(f"{target} exists, and a release's fixtures never change.")
    torch.set_num_threads(1)
    for name in ("HF_REPO_ID", "HF_TOKEN"):
        os.environ.pop(name, None)
    answer = partial(mock.patch, return_value="fixtures")
    WORKSPACE.mkdir()
    try:
        with contextlib.chdir(WORKSPACE), answer("socket.gethostname"), answer("platform.platform"):
            make_fixtures()
        shutil.copytree(WORKSPACE, target)
    finally:
        shutil.rmtree(WORKSPACE)


if __name__ == "__main__":
    main()
