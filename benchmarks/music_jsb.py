"""A preset on the JSB Chorales' whole validation and test splits; or the three kinds of position at equal time.

python -m benchmarks.music_jsb Jsb16thSeparated.json [--preset music-jsb] [--run RUN] [--positions]
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq

from benchmarks import count_model
from benchmarks.setting import equal_time_runs, quiet, timed_fit
from litrig import workflows

SHORT_SECONDS = 75
SMALL = {"layers": 2, "width": 64, "inner": 192, "heads": 2, "recent_tokens": 0, "lr": 0.008, "warmup_steps": 20}


def count_models(data):
    """Kneser-Ney on the training chorales in eleven keys: a model for each voice and sixteenth of the beat.

    The context is ordered by how much it tells: the voice's own last pitch, then the other tokens from the nearest.
    """
    distances = (8, 7, 6, 5, 3, 2, 1, 4, 0)
    splits = {split: np.fromfile(data / f"{split}.bin", "<u2").astype(np.int64) for split in ("train", "val", "test")}
    splits["train"] = np.concatenate([splits["train"] + (splits["train"] > 1) * shift for shift in range(-5, 6)])
    # Each token's context and itself, (beats, 16, 9). Start tokens have the id 0, and are not scored.
    rows = {
        split: np.stack([np.roll(ids, distance)[ids != 0] for distance in distances], -1).reshape(-1, 16, 9)
        for split, ids in splits.items()
    }
    losses = []
    for order in (5, 7, 9):
        held_out = np.concatenate([rows["val"], rows["test"]])[..., -order:]
        found = [
            count_model.probabilities_of_rows(rows["train"][:, place, -order:], held_out[:, place], 90)
            for place in range(16)
        ]
        by_beat = -np.log(found).mean(0)
        losses.append((by_beat[: len(rows["val"])].mean(), by_beat[len(rows["val"]) :].mean(), order))
    print("Kneser-Ney: validation NLL {:.4f}, test {:.4f}, of order {}".format(*min(losses)))


def whole_run(preset, data, run):
    if not run.exists():
        began = time.process_time()
        timed_fit(preset, run, data={"path": data})
        print(f"Training took {(time.process_time() - began) / 60:.0f} processor minutes.")
    print(f"Validation NLL {workflows.validate(run)['val/loss']:.4f}")
    windows = pq.read_table(workflows.predict(run)).to_pandas()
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
    parser.add_argument("--preset", default="music-chorales")
    parser.add_argument("--run", type=Path, help="a finished run to measure instead")
    parser.add_argument("--positions", action="store_true")
    args = parser.parse_args()
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        workflows.prepare("midi", args.chorales, data)
        if args.positions:
            compare_positions(data, Path(scratch))
        else:
            count_models(data)
            whole_run(args.preset, data, args.run or Path(scratch, "run"))


if __name__ == "__main__":
    main()
