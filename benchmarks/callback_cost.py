"""What the rig costs `gpt-shakespeare`: every callback, a checkpoint every 100 steps and a slow Hub, against none.

python -m benchmarks.callback_cost shakespeare.txt
"""

import contextlib
import io
import multiprocessing
import os
import time
from functools import partial
from statistics import median

import lightning
import psutil
import yaml

from benchmarks.setting import quiet, shakespeare
from litrig import workflows
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT
from tests.fake_hub import FakeHub
from tests.processes import point_hub_client_at

STEPS = 400
STEPS_IN_A_TURN = 10
ROUNDS = 10
HUB_DELAY_SECONDS = 1.0
RIG = {"checkpoint": {"every_n_steps": 100}, "hub": {"repo_id": "me/runs"}, "wandb": {"project": "cost"}}


def serve_slowly(pipe):
    """In a process of its own, so that the Hub's work is not counted as the trainer's."""
    hub = FakeHub()
    hub.fault = lambda route: HUB_DELAY_SECONDS if route in ("put", "commit") else None
    pipe.send(hub.env)
    pipe.recv()


def processor_seconds():
    """Of all this process's threads, and of its children, such as W&B's service."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


class TakeTurns(lightning.Callback):
    """Trains in short turns with the other side, so that both meet the same machine, however it drifts."""

    def __init__(self, other_side, goes_first):
        self._other_side = other_side
        self._goes_first = goes_first
        self.seconds = 0.0

    def on_train_start(self, *_):
        self._other_side.send("ready")
        self._other_side.recv()
        self.seconds = -processor_seconds()
        if not self._goes_first:
            self._other_side.recv()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % STEPS_IN_A_TURN == 0:
            self._other_side.send("your turn")
            if self._goes_first or trainer.global_step < STEPS:
                self._other_side.recv()

    def on_train_end(self, *_):
        self.seconds += processor_seconds()


def train(data, make_trainer, turns):
    preset = yaml.safe_load(workflows.presets("gpt-shakespeare"))
    lightning.seed_everything(0)
    files = TokenFiles(data, **preset["data"]["init_args"])
    model = GPT(**files.model_settings, **preset["model"]["init_args"])
    options = preset["trainer"] | {"max_steps": STEPS, "log_every_n_steps": 10, "accelerator": "cpu"}
    with contextlib.redirect_stderr(io.StringIO()):
        make_trainer(callbacks=[turns], **options).fit(model, files)


def bare(**options):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(check_val_every_n_epoch=None, **off, **options)


def side(number, other_side, scratch, data, results):
    """One of two processes. They swap roles each round, so that neither role has the luckier memory layout."""
    with contextlib.redirect_stdout(io.StringIO()):
        quiet()
    point_hub_client_at(os.environ["HF_ENDPOINT"])
    for round_ in range(-2, ROUNDS):  # the first two pay for imports
        is_rigged = round_ % 2 == number
        run_dir = scratch / f"run-{round_}"
        turns = TakeTurns(other_side, goes_first=number == 0)
        train(data, partial(workflows.trainer, run_dir, **RIG) if is_rigged else bare, turns)
        assert not is_rigged or workflows.status(run_dir)["backup"]["step"] == STEPS
        results.put(((round_, is_rigged), turns.seconds))


def main():
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve_slowly, args=(theirs,), daemon=True).start()
    os.environ.update(ours.recv(), WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
    with shakespeare(__doc__) as (scratch, data):
        spawning = multiprocessing.get_context("spawn")
        results = spawning.Queue()
        sides = [
            spawning.Process(target=side, args=(number, end, scratch, data, results), daemon=True)
            for number, end in enumerate(spawning.Pipe())
        ]
        for process in sides:
            process.start()
        seconds = dict(results.get(timeout=600) for _ in range(2 * (ROUNDS + 2)))
        for process in sides:
            process.join()
    without, rigged = ([seconds[round_, is_rigged] for round_ in range(ROUNDS)] for is_rigged in (False, True))
    ratios = [one / other for one, other in zip(without, rigged, strict=True)]
    print(f"Processor seconds: {median(without):.2f} without the rig, {median(rigged):.2f} with it.")
    print(f"Speed kept: {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f} over {ROUNDS} pairs).")


if __name__ == "__main__":
    main()
