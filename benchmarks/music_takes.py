"""The time of eight takes against that of one, for the same number of tokens each.

python -m benchmarks.music_takes RUN...
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.setting import quiet
from litrig import workflows

#: The bars are never reached. They keep the model from ending a take early.
OPTIONS = {"bars": 1000, "max_new_tokens": 1024, "seed": 1}


def call(run, out, samples):
    with contextlib.redirect_stderr(io.StringIO()):
        workflows.generate(run, out=out, samples=samples, **OPTIONS)


def command(run, out, samples):
    flags = [f"--{name}={value}" for name, value in (OPTIONS | {"out": out, "samples": samples}).items()]
    subprocess.run([sys.executable, "-m", "litrig.cli", "generate", run, *flags], check=True, capture_output=True)


def seconds(write, samples):
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        write(Path(scratch, "piece.mid"), samples)
        return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    runs = parser.parse_args().runs
    quiet()
    print("| run | as | one take, s | eight, s | ratio |\n|---|---|---|---|---|")
    for run in runs:
        seconds(partial(call, run), 1)  # does the imports
        for way in (call, command):
            rounds = [[seconds(partial(way, run), samples) for samples in (1, 8)] for _ in range(3)]
            one, eight = map(median, zip(*rounds, strict=True))
            print(f"| {Path(run).name} | {way.__name__} | {one:.1f} | {eight:.1f} | {eight / one:.1f} |", flush=True)


if __name__ == "__main__":
    main()
