"""Bits per byte at equal parameters, for equal tokens and for equal time: TRNTR at two depths against a GPT.

python -m benchmarks.trntr_recursion novels/ --folder recursion
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.race.runs import cached, train_preset
from benchmarks.setting import quiet
from litrig import workflows

SHAPE = {"layers": 2, "heads": 2, "width": 64, "inner": 192}
STEPS = 300
SECONDS = 45
SEEDS = (1, 2, 3)
DEEP = {"cycles": 2, "latent_steps": 2, "supervision_steps": 2}
VARIANTS = {
    "`gpt-books`": ("gpt-books", SHAPE | {"inner": 288}),  # two matrices where SwiGLU has three
    "`trntr-books`: H 1, L 1, one supervision step": ("trntr-books", SHAPE),
    "the same with H 2, L 2, two supervision steps": ("trntr-books", SHAPE | DEEP),
    "`trntr-demo`, untuned, at that depth": ("trntr-demo", SHAPE | DEEP),
}


def cells(runs):
    return f"{median(run.seconds for run in runs):.0f} | {median(run.test_bits_per_byte for run in runs):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("novels", help="a folder of English novels, as in mlschmitt/classic-books-markdown on GitHub")
    parser.add_argument("--folder", type=Path, required=True, help="keeps each run's result")
    args = parser.parse_args()
    torch.set_num_threads(1)
    quiet()
    data = args.folder / "data"
    if not data.exists():
        workflows.prepare("text", args.novels, data, vocab_size=1024, val_fraction=0.02, test_fraction=0.02)
    train = partial(cached, args.folder, train_preset, data, batches={"context": 64, "vocab_size": 1024}, tests=True)
    print(f"| | parameters | {STEPS} steps: seconds | bits per byte | equal time: steps | seconds | bits per byte |")
    print("|---" * 7 + "|")
    for name, (preset, model) in VARIANTS.items():
        by_tokens = [train(preset=preset, model=model, steps=STEPS, seed=seed) for seed in SEEDS]
        steps = round(STEPS * SECONDS / median(run.seconds for run in by_tokens))
        by_time = [train(preset=preset, model=model, steps=steps, seed=seed) for seed in SEEDS]
        print(f"| {name} | {by_tokens[0].parameters:,} | {cells(by_tokens)} | {steps} | {cells(by_time)} |", flush=True)


if __name__ == "__main__":
    main()
