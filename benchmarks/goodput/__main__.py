"""Goodput with a fault every 60 s: in turn a SIGKILL, an exception and a SIGTERM.

python -m benchmarks.goodput

A command that ends is typed again at once, in a new Python. The trainers run side by side, with their faults apart so
that no two start at the same time.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.goodput.job import SAVE_EVERY, STEP_SECONDS, STEPS

PERIOD_SECONDS = 60
FAULTS = ("SIGKILL", "exception", "SIGTERM")
#: The last fault of a period leaves time to recover within it.
_SLOT_SECONDS = 13
_PROJECT = "benchmarks.goodput.with_lightning"
_FIT = (
    f"litrig.cli fit --model {_PROJECT}.Module --data {_PROJECT}.Data --run_dir run --trainer.accelerator cpu "
    f"--trainer.max_steps {STEPS} --checkpoint.every_n_steps {SAVE_EVERY}"
)
COMMANDS = {
    "litrig fit --restarts": f"{_FIT} --restarts 100",
    "litrig fit": _FIT,
    "Lightning": _PROJECT,
    "transformers.Trainer": "benchmarks.goodput.with_transformers",
}


class Contestant:
    def __init__(self, command, folder):
        self.command = [sys.executable, "-m", *command.split()]
        self.folder = folder
        self.process = None
        #: The time and the kind of each fault so far.
        self.faults = []
        folder.mkdir()
        (folder / "steps").touch()

    def keep_running(self):
        if self.process is None or self.process.poll() is not None:
            env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2]), "HF_REPO_ID": ""}
            with (self.folder / "output").open("a") as output:
                self.process = subprocess.Popen(self.command, cwd=self.folder, env=env, stdout=output, stderr=output)

    def steps(self):
        """Returns the time, the number and the process of each step that has finished."""
        rows = (line.split() for line in (self.folder / "steps").read_text().split("\n")[:-1])
        return [(float(when), int(step), int(pid)) for when, step, pid in rows]

    def strike(self, fault):
        self.faults.append((time.time(), fault))
        if fault == "exception":
            (self.folder / "raise").touch()
        elif fault == "SIGTERM":
            self.process.terminate()
        else:
            # As when memory runs out, it hits the process that trains.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.steps()[-1][2], signal.SIGKILL)

    def row(self, began, ended):
        steps = self.steps()
        first, last = ([step for when, step, _ in steps if when <= moment][-1] for moment in (began, ended))
        restarts = [(before, after) for before, after in pairwise(steps) if before[2] != after[2]]
        assert len(restarts) == len(self.faults), (self.folder / "output").read_text()[-2000:]
        costs = [
            f"{fault} {after[0] - before[0] - STEP_SECONDS:.1f} s + {before[1] + 1 - after[1]}"
            for (_, fault), (before, after) in zip(self.faults, restarts, strict=True)
        ]
        return f"{(last - first) * STEP_SECONDS / (ended - began):.3f} | {', '.join(costs)}"


def run_until(condition, contestants):
    deadline = time.monotonic() + 2 * PERIOD_SECONDS
    while not condition():
        assert time.monotonic() < deadline, [(one.folder / "output").read_text()[-1000:] for one in contestants]
        for contestant in contestants:
            contestant.keep_running()
        time.sleep(0.02)


def race(contestants, minutes, seed):
    """Returns when the measured time began and ended. The first start is not part of it."""
    run_until(lambda: all(one.steps() for one in contestants), contestants)
    began = time.time()
    for period in range(minutes):
        for slot in range(len(contestants)):
            due = began + period * PERIOD_SECONDS + 1 + slot * _SLOT_SECONDS
            run_until(lambda due=due: time.time() > due, contestants)
            contestants[(slot + seed) % len(contestants)].strike(FAULTS[(period + seed) % len(FAULTS)])
    ended = began + minutes * PERIOD_SECONDS
    run_until(lambda: time.time() > ended, contestants)
    return began, ended


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0, help="shifts the order of the faults, and of the trainers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        contestants = [Contestant(command, Path(scratch, str(n))) for n, command in enumerate(COMMANDS.values())]
        try:
            window = race(contestants, options.minutes, options.seed)
        finally:
            for contestant in contestants:
                contestant.process.kill()
                contestant.process.wait()
        print("| | goodput | each fault's seconds with no step + steps done again |\n|---|---|---|")
        for name, contestant in zip(COMMANDS, contestants, strict=True):
            print(f"| {name} | {contestant.row(*window)} |")


if __name__ == "__main__":
    main()
