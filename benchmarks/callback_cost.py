"""What the rig costs `gpt-shakespeare`: every callback, a checkpoint every 100 steps and a slow Hub, against none.

python -m benchmarks.callback_cost shakespeare.txt
"""

import contextlib
import io
import multiprocessing
import os
from functools import partial
from statistics import median

import lightning
import yaml

from benchmarks.setting import Stopwatch, shakespeare
from litrig import workflows
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT
from tests.fake_hub import FakeHub
from tests.processes import point_hub_client_at

STEPS = 400
ROUNDS = 30
HUB_DELAY_SECONDS = 1.0


def serve_slowly(pipe):
    """In a process of its own, so that the Hub's work does not take the trainer's interpreter lock."""
    hub = FakeHub()
    hub.fault = lambda route: HUB_DELAY_SECONDS if route in ("put", "commit") else None
    pipe.send(hub.env)
    pipe.recv()


def training_seconds(data, make_trainer):
    preset = yaml.safe_load(workflows.presets("gpt-shakespeare"))
    lightning.seed_everything(0)
    files = TokenFiles(data, **preset["data"]["init_args"])
    model = GPT(**files.model_settings, **preset["model"]["init_args"])
    options = preset["trainer"] | {"max_steps": STEPS, "log_every_n_steps": 10, "accelerator": "cpu"}
    with contextlib.redirect_stderr(io.StringIO()):
        make_trainer(callbacks=[Stopwatch()], **options).fit(model, files)
    return Stopwatch.training_seconds


def bare(**options):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(check_val_every_n_epoch=None, **off, **options)


def main():
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve_slowly, args=(theirs,), daemon=True).start()
    os.environ.update(ours.recv(), WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
    point_hub_client_at(os.environ["HF_ENDPOINT"])
    with shakespeare(__doc__) as (scratch, data):
        rounds = []
        for number in range(ROUNDS):
            rig = {"checkpoint": {"every_n_steps": 100}, "hub": {"repo_id": "me/runs"}, "wandb": {"project": "cost"}}
            run_dir = scratch / f"run-{number}"
            sides = [bare, partial(workflows.trainer, run_dir, **rig)]
            # Each goes first in turn, so that a machine that drifts favours neither.
            seconds = {side: training_seconds(data, side) for side in sides[:: 1 if number % 2 else -1]}
            rounds.append([seconds[side] for side in sides])
            assert workflows.status(run_dir)["backup"]["step"] == STEPS
    ratios = [without / rigged for without, rigged in rounds]
    rates = [STEPS / median(seconds) for seconds in zip(*rounds, strict=True)]
    print(f"Steps a second: {rates[0]:.1f} without the rig, {rates[1]:.1f} with it.")
    print(f"Throughput kept: {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f} over {ROUNDS} pairs).")


if __name__ == "__main__":
    main()
