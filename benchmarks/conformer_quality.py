"""A Conformer preset beside LightGBM and the linear baseline, on one test split: the median of three seeds.

python -m benchmarks.conformer_quality binance-monthly/ --preset conformer-small
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import lightgbm
import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.setting import quiet, timed_fit
from litrig import workflows
from litrig.datamodules import MarketShards
from litrig.lit_models.forecast.inputs import mirrored
from litrig.lit_models.forecast.linear import BARS
from litrig.lit_models.forecast.table import forecast_table

SEEDS = (1, 2, 3)
#: LightGBM takes the best of these on validation, and stops early there.
TREES = [
    {"num_leaves": leaves, "min_data_in_leaf": rows} for leaves, rows in ((7, 500), (31, 500), (127, 500), (255, 1000))
]


def one_bar_moves(batches):
    """Marks the windows whose next move is not zero, and returns for those the last bars, the rise and the day."""
    parts = [(batch["features"][:, -BARS:], batch["returns"][:, 0], batch["day"]) for batch in batches]
    windows, returns, days = (torch.cat(column) for column in zip(*parts, strict=True))
    moves = returns != 0
    return moves.numpy(), windows[moves].float(), (returns[moves] > 0).numpy(), days[moves].numpy()


class Trees:
    """LightGBM on a window's last bars. With `mirror` it gets what the Conformer's option of that name gives."""

    def __init__(self, train, val, settings, mirror, seed):
        self.mirror = mirror
        options = {"objective": "binary", "learning_rate": 0.04, "feature_fraction": 0.5, "bagging_fraction": 0.8}
        options |= {"bagging_freq": 1, "seed": seed, "verbose": -1, **settings}
        train_set, val_set = (self._dataset(*split) for split in (train, val))
        self.model = lightgbm.train(
            options, train_set, 3000, [val_set], callbacks=[lightgbm.early_stopping(50, verbose=False)]
        )
        logits = self.logits(val[0])
        self.val_loss = np.logaddexp(0, np.where(val[1], -logits, logits)).mean()
        self.val_accuracy = ((logits > 0) == val[1]).mean()

    def _dataset(self, windows, rose):
        if self.mirror:
            windows, rose = torch.cat([windows, mirrored(windows)]), np.append(rose, ~rose)
        return lightgbm.Dataset(windows.flatten(1).numpy(), rose)

    def logits(self, windows):
        upright, other = (
            self.model.predict(one.flatten(1).numpy(), raw_score=True) for one in (windows, mirrored(windows))
        )
        return (upright - other) / 2 if self.mirror else upright


def lightgbm_seeds(data):
    """Returns the seeds of the best LightGBM without the mirror, and of the same with it."""
    train, val = (one_bar_moves(batches)[1:3] for batches in (data.training_sample(), data.val_dataloader()))
    best = min(TREES, key=lambda settings: Trees(train, val, settings, False, 0).val_loss)
    models = {
        name: [Trees(train, val, best, mirror, seed) for seed in SEEDS]
        for name, mirror in {"LightGBM": False, "LightGBM, mirrored": True}.items()
    }
    for name, seeds in models.items():
        print(f"{name}, with {best}: {median(one.val_accuracy for one in seeds):.4f} on validation", flush=True)
    return models


def mean_and_error(values, days):
    """The standard error is from leaving out one day at a time."""
    _, day = np.unique(days, return_inverse=True)
    without_a_day = (values.sum() - np.bincount(day, values)) / (len(values) - np.bincount(day))
    return values.mean(), without_a_day.std() * (len(without_a_day) - 1) ** 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help="prepared bars; by default the dates suit Binance's of August to October 2023")
    parser.add_argument("--preset", nargs="+", default=["conformer-small"])
    parser.add_argument("--val_start", default="2023-09-21")
    parser.add_argument("--test_start", default="2023-10-01")
    parser.add_argument("--backtest", nargs="*", type=int, default=[0], metavar="TOP_K", help="0 is by threshold")
    options = parser.parse_args()
    data = {"path": options.shards, "val_start": options.val_start, "test_start": options.test_start}
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        trees = lightgbm_seeds(MarketShards(**data, lookback=BARS, horizons=[1], batch_size=4096, cache_dir=scratch))
        for preset in options.preset:
            measure(preset, data, trees, options.backtest, Path(scratch, preset))


def measure(preset, data, trees, top_ks, scratch):
    runs, times = [scratch / str(seed) for seed in SEEDS], []
    for seed, run in zip(SEEDS, runs, strict=True):
        model, seconds = timed_fit(preset, run, data=data, seed_everything=seed)
        times.append(seconds)
    results = [workflows.test(run) for run in runs]
    print(f"\n{preset} trains in {median(times):.0f} s.")
    medians = {name: median(result[name] for result in results) for name in results[0]}
    print(forecast_table(medians, model.horizons, model.quantiles))

    shape = {name: model.hparams[name] for name in ("lookback", "horizons")}
    shards = MarketShards(**data, **shape, batch_size=4096, cache_dir=scratch / "cache")
    moves, windows, rose, days = one_bar_moves(shards.test_dataloader())
    ours = [(pq.read_table(workflows.predict(run))["p_rise/1"].to_numpy()[moves] > 0.5) == rose for run in runs]
    print("One bar ahead, by seed:", *(f"{right.mean():.4f}" for right in ours))
    for name, seeds in trees.items():
        theirs = [(one.logits(windows) > 0) == rose for one in seeds]
        middle = [sorted(rights, key=np.mean)[1].astype(float) for rights in (ours, theirs)]
        lead, error = mean_and_error(middle[0] - middle[1], days)
        print(f"{name}:", *(f"{right.mean():.4f}" for right in theirs), f"; the lead is {lead:+.4f} +- {error:.4f}")
    for top_k in top_ks:
        backtests = [workflows.backtest(run, top_k=top_k or None) for run in runs]
        print(sorted(backtests, key=lambda result: result["net_return"])[1], flush=True)


if __name__ == "__main__":
    main()
