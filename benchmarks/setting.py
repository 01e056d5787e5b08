"""What the speed benchmarks share: their input, and a timed `litrig fit`."""

import argparse
import contextlib
import io
import logging
import os
import platform
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import torch
from lightning import Callback

from litrig import workflows


class Stopwatch(Callback):
    """From before the optimizer is built to after the last save: compiling, validation and checkpoints all count."""

    seconds = training_seconds = 0.0

    def setup(self, *_, **__):
        self._began = time.perf_counter()

    def on_train_start(self, *_):
        self._training_began = time.perf_counter()

    def on_train_end(self, *_):
        Stopwatch.seconds = time.perf_counter() - self._began
        Stopwatch.training_seconds = time.perf_counter() - self._training_began


def timed_fit(config, run_dir, trainer=None, **options):
    with contextlib.redirect_stderr(io.StringIO()):
        stopwatch = {"callbacks": [{"class_path": "benchmarks.setting.Stopwatch"}], "accelerator": "cpu"}
        module = workflows.fit(config, run_dir, trainer=stopwatch | (trainer or {}), **options)
    return module, Stopwatch.seconds


def quiet():
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    os.environ.pop("HF_REPO_ID", None)
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")


@contextlib.contextmanager
def shakespeare(description):
    """Yields a scratch folder and the prepared characters of the text that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", help="tiny Shakespeare: data/tinyshakespeare/input.txt of karpathy/char-rnn on GitHub")
    text = parser.parse_args().text
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        workflows.prepare("text", text, data, tokenizer="char")
        # Both sides would otherwise charge their first run with the imports that torch's optimizers put off.
        timed_fit("gpt-shakespeare", Path(scratch, "warm-up"), {"max_steps": 2}, data={"path": data})
        yield Path(scratch), data


class CpuClock(Callback):
    """Processor seconds of the training steps after the first five, which other programs hardly change."""

    seconds = 0.0

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step <= 5:
            self._began = time.process_time()
        CpuClock.seconds = time.process_time() - self._began


def equal_time_runs(config, scratch, seconds, **options):
    """Three seeds on one thread, each with the steps that fit the processor time: steps, seconds and run folders."""
    torch.set_num_threads(1)

    def fit(name, steps, seed):
        clock = {"callbacks": [{"class_path": "benchmarks.setting.CpuClock"}], "max_steps": steps}
        timed_fit(config, Path(scratch, name), clock | {"limit_val_batches": 0}, seed_everything=seed, **options)
        return CpuClock.seconds * steps / (steps - 5)

    steps = round(25 * seconds / fit("trial", 25, 0))
    times = [fit(str(seed), steps, seed) for seed in (1, 2, 3)]
    return steps, median(times), [Path(scratch, str(seed)) for seed in (1, 2, 3)]
