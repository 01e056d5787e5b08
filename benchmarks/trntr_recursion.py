"""Bits per byte at equal time: TRNTR with recursion, without it, and a GPT; and TRNTR at other depths.

python -m benchmarks.trntr_recursion novels/
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.setting import equal_time_runs, quiet
from litrig import workflows

SECONDS = 90
SHAPE = {"layers": 2, "heads": 2, "width": 64}
GPT = {"form": "modern", "inner": 192, "ngram_order": 1, "lr": 0.008}
VARIANTS = {
    "TRNTR, H 2, L 2, two supervision steps": ("trntr-demo", SHAPE),
    "TRNTR with no recursion": ("trntr-demo", SHAPE | {"recursion": False}),
    "GPT, modern form": ("gpt-demo", SHAPE | GPT),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("novels", help="a folder of English novels, as in mlschmitt/classic-books-markdown on GitHub")
    novels = parser.parse_args().novels
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        data = {"path": Path(scratch, "data"), "context": 64, "batch_size": 16}
        workflows.prepare("text", novels, data["path"], vocab_size=1024, val_fraction=0.02, test_fraction=0.02)
        print("| | steps | processor seconds | test bits per byte | by seed |\n|---|---|---|---|---|")
        for number, (name, (preset, model)) in enumerate(VARIANTS.items()):
            options = {"model": model, "data": data, "ema": {"decay": 0.9}}
            steps, seconds, runs = equal_time_runs(preset, Path(scratch, str(number)), SECONDS, **options)
            bits = [workflows.test(run)["test/bits_per_byte"] for run in runs]
            print(f"| {name} | {steps} | {seconds:.0f} | {median(bits):.3f} |", *(f"{b:.3f}" for b in bits), "|")
        for cycles, steps in ((1, 1), (2, 1), (4, 2)):
            depth = {"cycles": cycles, "supervision_steps": steps}
            bits = [workflows.test(Path(scratch, "0", seed), model=depth)["test/bits_per_byte"] for seed in "123"]
            print(f"| the first, tested with H {cycles} and {steps} supervision steps | | | {median(bits):.3f} | |")


if __name__ == "__main__":
    main()
