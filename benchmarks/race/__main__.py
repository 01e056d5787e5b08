"""`gpt-books` against nanochat and a count model, on one thread with nothing compiled.

python -m benchmarks.race dickens/ --nanochat CLONE --folder race [--only tokens time ablation] [--seeds 1 2 3]
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks import count_model
from benchmarks.plain_loop import read_split
from benchmarks.setting import quiet
from litrig import workflows
from litrig.datamodules import TokenFiles

from . import with_nanochat
from .runs import cached, row, train_preset

STEPS = 500
HEADER = "| | validation loss | processor seconds | by seed |\n|---|---|---|---|"
#: Each takes one thing out of the preset.
ABLATIONS = {
    "no convolutions": {"convolution": 0},
    "no value embeddings": {"value_embeddings_every": 0},
    "no gate": {"attention_gate": False},
    "the default betas and momentum": {"beta1": 0.9, "beta2": 0.95, "muon_momentum": 0.95},
}
#: What each side needs to pass the count model. nanochat does best over so long a run at half its rates.
THEIR_LONG_RUN = {"steps": 1400, "rates": 0.5, "curve_every": 200}
OUR_LONG_RUN = {"steps": 1250, "curve_every": 200, "model": {"width": 96, "inner": 432}}


def count_models(data):
    train, val = (read_split(data, split).numpy() for split in ("train", "val"))
    for order in (4, 5):
        began = time.process_time()
        loss = count_model.loss(train, val, order, TokenFiles(data).vocab_size)
        print(f"| Kneser-Ney {order}-gram, on the whole corpus | {loss:.3f} | {time.process_time() - began:.0f} | |")


def equal_tokens(ours, theirs, data, seeds):
    pairs = [(theirs(steps=STEPS, seed=seed), ours(steps=STEPS, seed=seed)) for seed in seeds]
    print(HEADER)
    for name, runs in zip(("nanochat", "`gpt-books`"), zip(*pairs, strict=True), strict=True):
        print(row(f"{name}, {runs[0].parameters:,} parameters", runs))
    count_models(data)


def time_to_count_model(ours, theirs, data, seeds):
    sides = {"nanochat": [theirs(seed=seeds[0], **THEIR_LONG_RUN)]}  # a run of over ten minutes
    sides["`gpt-books`"] = [ours(seed=seed, **OUR_LONG_RUN) for seed in seeds]
    print(HEADER, *(row(name, runs) for name, runs in sides.items()), sep="\n")
    count_models(data)
    for name, runs in sides.items():
        middle = sorted(runs, key=lambda run: run.loss)[len(runs) // 2]
        print(f"\n| {name}: step | processor seconds | validation loss |\n|---|---|---|")
        print(*(f"| {step} | {seconds:.0f} | {loss:.3f} |" for step, seconds, loss in middle.curve), sep="\n")


def ablation(ours, theirs, data, seeds):
    print(HEADER, row("`gpt-books`", [ours(steps=STEPS, seed=seed) for seed in seeds]), sep="\n")
    for name, model in ABLATIONS.items():
        print(row(name, [ours(steps=STEPS, seed=seed, model=model) for seed in seeds]), flush=True)


def main():
    parts = {"tokens": equal_tokens, "time": time_to_count_model, "ablation": ablation}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path, help="a folder of books, as in mlschmitt/classic-books-markdown on GitHub")
    parser.add_argument("--nanochat", type=Path, required=True, help="a clone of karpathy/nanochat, at 92d63d4")
    parser.add_argument(
        "--folder", type=Path, required=True, help="keeps each run's result; use a new one for new code"
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    args = parser.parse_args()
    if not (args.nanochat / "nanochat" / "gpt.py").is_file():
        parser.error(f"{args.nanochat} is no clone of nanochat")
    with_nanochat.use_clone(args.nanochat)
    torch.set_num_threads(1)
    quiet()
    data = args.folder / args.books.resolve().name
    if not data.exists():
        workflows.prepare("text", args.books, data, val_fraction=0.02)
    ours, theirs = (partial(cached, args.folder, train, data) for train in (train_preset, with_nanochat.train))
    for name in args.only:
        parts[name](ours, theirs, data, args.seeds)


if __name__ == "__main__":
    main()
