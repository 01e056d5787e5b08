"""`music-jsb` on the JSB Chorales' whole validation and test splits; or the three kinds of position at equal time.

python -m benchmarks.music_jsb Jsb16thSeparated.json [--positions]
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq

from benchmarks.setting import equal_time_runs, quiet, timed_fit
from litrig import workflows

SHORT_SECONDS = 75
SMALL = {"layers": 2, "width": 64, "inner": 192, "heads": 2, "recent_tokens": 0, "lr": 0.008, "warmup_steps": 20}


def whole_run(data, scratch):
    _, seconds = timed_fit("music-jsb", scratch / "run", data={"path": data})
    print(f"Training took {seconds / 60:.0f} minutes.")
    print(f"Validation NLL {workflows.validate(scratch / 'run')['val/loss']:.4f}")
    windows = pq.read_table(workflows.predict(scratch / "run")).to_pandas()
    print(f"Test NLL {(windows.loss @ windows.tokens) / windows.tokens.sum():.4f} on {windows.tokens.sum():,} tokens")


def compare_positions(data, scratch):
    print("| positions | steps | processor seconds | validation NLL | by seed |\n|---|---|---|---|---|")
    for positions in ("relative", "rotary", "absolute"):
        options = {"model": SMALL | {"positions": positions}, "data": {"path": data, "batch_size": 4, "transpose": 3}}
        steps, seconds, runs = equal_time_runs("music-jsb", scratch / positions, SHORT_SECONDS, **options)
        losses = [workflows.validate(run)["val/loss"] for run in runs]
        print(f"| {positions} | {steps} | {seconds:.0f} | {median(losses):.3f} |", *(f"{x:.3f}" for x in losses), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chorales", help="Jsb16thSeparated.json of czhuang/JSB-Chorales-dataset on GitHub")
    parser.add_argument("--positions", action="store_true")
    args = parser.parse_args()
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        workflows.prepare("midi", args.chorales, Path(scratch, "data"))
        (compare_positions if args.positions else whole_run)(Path(scratch, "data"), Path(scratch))


if __name__ == "__main__":
    main()
