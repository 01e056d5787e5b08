"""What the rig costs `gpt-shakespeare`: every callback, a checkpoint every 100 steps and a slow Hub, against none.

python -m benchmarks.callback_cost shakespeare.txt [--threads 2] [--own_callback]
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import lightning
import numpy as np
import psutil
import torch
import wandb
import yaml
from lightning.pytorch.callbacks import Timer

from benchmarks.setting import quiet
from litrig import workflows
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT
from tests.fake_hub import FakeHub
from tests.processes import point_hub_client_at

STEPS = 400
STEPS_IN_A_TURN = 10
HUB_DELAY_SECONDS = 1.0
RIG = {"checkpoint": {"every_n_steps": 100}, "hub": {"repo_id": "me/runs"}, "wandb": {"project": "cost"}}


def serve_slowly(pipe):
    """In a process of its own, so that the Hub's work is not counted as the trainer's."""
    hub = FakeHub()
    hub.fault = lambda route: HUB_DELAY_SECONDS if route in ("put", "commit") else None
    pipe.send(hub.env)
    pipe.recv()


def processor_seconds():
    """Of all this process's threads, and of its children, which are W&B's service."""
    children = psutil.Process().children(recursive=True)
    return np.array([time.process_time(), sum(sum(child.cpu_times()[:2]) for child in children)])


class OwnCallback(lightning.Callback):
    """Stands for a user's. litrig cannot know that it changes nothing."""


class TakeTurns(Timer):
    """Trains in short turns with the other side, so that both meet the same machine, however it drifts.

    It is a Timer, because litrig follows the state of any other callback, and that is measured apart.
    """

    def __init__(self, other_side, goes_first):
        super().__init__()
        self._other_side = other_side
        self._goes_first = goes_first

    def on_train_start(self, *_):
        self._other_side.send(os.getpid())
        other = psutil.Process(self._other_side.recv())
        self._theirs = [other, *other.children(recursive=True)]
        self.seconds = -processor_seconds()
        if not self._goes_first:
            self._other_side.send("your turn")
        self._wait(is_over=False)

    def _wait(self, is_over):
        """The side that waits is suspended, or its threads would go on polling and be charged for both turns."""
        self._other_side.recv()
        for process in [] if is_over else self._theirs:
            process.suspend()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % STEPS_IN_A_TURN == 0:
            for process in self._theirs:
                process.resume()
            self._other_side.send("your turn")
            if self._goes_first or trainer.global_step < trainer.max_steps:
                self._wait(is_over=trainer.global_step == trainer.max_steps)

    def on_train_end(self, *_):
        self.seconds += processor_seconds()


def train(data, make_trainer, callbacks, steps):
    preset = yaml.safe_load(workflows.presets("gpt-shakespeare"))
    lightning.seed_everything(0)
    files = TokenFiles(data, **preset["data"]["init_args"])
    model = GPT(**files.model_settings, **preset["model"]["init_args"])
    options = preset["trainer"] | {"max_steps": steps, "log_every_n_steps": 10, "accelerator": "cpu"}
    options["val_check_interval"] = steps  # the rig always validates at the end, so both must
    with contextlib.redirect_stderr(io.StringIO()):
        make_trainer(callbacks=callbacks, **options).fit(model, files)


def bare(**options):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(check_val_every_n_epoch=None, **off, **options)


def side(number, other_side, scratch, args, results):
    """One of two processes. They swap roles each round, so that neither role has the luckier memory layout."""
    with contextlib.redirect_stdout(io.StringIO()):
        quiet()
    point_hub_client_at(os.environ["HF_ENDPOINT"])
    torch.set_num_threads(args.threads)
    # The cores of a shared machine differ in speed from minute to minute, so both sides get the same ones.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    for round_ in range(-1, args.rounds):  # the first pays for imports
        is_rigged = round_ % 2 == number or round_ < 0
        run_dir = scratch / f"run-{number}-{round_}"
        steps = STEPS if round_ >= 0 else STEPS_IN_A_TURN
        turns = TakeTurns(other_side, goes_first=number == 0)
        callbacks = [OwnCallback(), turns] if args.own_callback else [turns]
        train(scratch / "data", partial(workflows.trainer, run_dir, **RIG) if is_rigged else bare, callbacks, steps)
        wandb.teardown()
        assert not is_rigged or workflows.status(run_dir)["backup"]["step"] == steps
        results.put(((round_, is_rigged), turns.seconds))


def measure(scratch, args):
    """Returns the seconds (rounds, 2) of the bare side and of the rigged one: the process's and its children's."""
    spawning = multiprocessing.get_context("spawn")
    results = spawning.Queue()
    sides = [
        spawning.Process(target=side, args=(number, end, scratch, args, results), daemon=True)
        for number, end in enumerate(spawning.Pipe())
    ]
    for process in sides:
        process.start()
    seconds = dict(results.get(timeout=600) for _ in range(2 * (args.rounds + 1)))
    for process in sides:
        process.join()
    return (np.array([seconds[round_, is_rigged] for round_ in range(args.rounds)]) for is_rigged in (False, True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", help="tiny Shakespeare: data/tinyshakespeare/input.txt of karpathy/char-rnn on GitHub")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--pairs", type=int, default=5, help="of rounds, in which each process has each role once")
    parser.add_argument("--own_callback", action="store_true", help="give both sides a callback that is not litrig's")
    args = parser.parse_args()
    args.rounds = 2 * args.pairs
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve_slowly, args=(theirs,), daemon=True).start()
    os.environ.update(ours.recv(), WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
    with tempfile.TemporaryDirectory() as scratch:
        workflows.prepare("text", args.text, Path(scratch, "data"), tokenizer="char")
        without, rigged = measure(Path(scratch), args)
    print(f"Processor seconds: {median(without[:, 0]):.2f} without the rig, {median(rigged[:, 0]):.2f} with it.")
    for name, seconds in (("Speed kept", rigged[:, 0]), ("With W&B's service", rigged.sum(1))):
        ratios = without[:, 0].reshape(-1, 2).sum(1) / seconds.reshape(-1, 2).sum(1)
        print(f"{name}: {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f} over {args.pairs} pairs).")


if __name__ == "__main__":
    main()
