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

from benchmarks.setting import quiet, timed_fit
from litrig import workflows
from litrig.datamodules import MarketShards
from litrig.lit_models.forecast.linear import BARS
from litrig.lit_models.forecast.table import forecast_table

SEEDS = (1, 2, 3)
#: LightGBM takes the best of these on validation, and stops early there.
TREES = [{"num_leaves": leaves, "min_data_in_leaf": rows} for leaves in (7, 31, 127) for rows in (50, 500)]


def one_bar_moves(batches):
    """Marks the windows whose next move is not zero, and returns for those the last bars, the rise and the day."""
    parts = [(b["features"][:, -BARS:].flatten(1), b["returns"][:, 0], b["day"]) for b in batches]
    inputs, returns, days = (np.concatenate(column) for column in zip(*parts, strict=True))
    moves = returns != 0
    return moves, inputs[moves].astype(np.float32), returns[moves] > 0, days[moves]


def lightgbm_calls(data, inputs):
    """Whether each seed's LightGBM calls a rise for these inputs, and its accuracy on validation."""
    (_, *train, _), (_, *val, _) = one_bar_moves(data.training_sample()), one_bar_moves(data.val_dataloader())

    def fit(settings, seed):
        options = {"objective": "binary", "learning_rate": 0.02, "feature_fraction": 0.5, "bagging_fraction": 0.8}
        options |= {"bagging_freq": 1, "seed": seed, "verbose": -1, "feature_pre_filter": False, **settings}
        stop = lightgbm.early_stopping(100, verbose=False)
        return lightgbm.train(options, lightgbm.Dataset(*train), 3000, [lightgbm.Dataset(*val)], callbacks=[stop])

    best = min(TREES, key=lambda settings: fit(settings, 0).best_score["valid_0"]["binary_logloss"])
    models = [fit(best, seed) for seed in SEEDS]
    on_validation = median(((model.predict(val[0]) > 0.5) == val[1]).mean() for model in models)
    print(f"LightGBM, with {best}, calls {on_validation:.4f} on validation.", flush=True)
    return [model.predict(inputs) > 0.5 for model in models]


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
        for preset in options.preset:
            measure(preset, data, options.backtest, Path(scratch, preset))


def measure(preset, data, top_ks, scratch):
    runs, times = [scratch / str(seed) for seed in SEEDS], []
    for seed, run in zip(SEEDS, runs, strict=True):
        model, seconds = timed_fit(preset, run, data=data, seed_everything=seed)
        times.append(seconds)
    results = [workflows.test(run) for run in runs]
    print(f"\n{preset} trains in {median(times):.0f} s.")
    print(
        forecast_table({name: median(r[name] for r in results) for name in results[0]}, model.horizons, model.quantiles)
    )

    windows = {name: model.hparams[name] for name in ("lookback", "horizons")}
    shards = MarketShards(**data, **windows, batch_size=4096, cache_dir=scratch / "cache")
    moves, inputs, rose, days = one_bar_moves(shards.test_dataloader())
    theirs = [calls == rose for calls in lightgbm_calls(shards, inputs)]
    ours = [(pq.read_table(workflows.predict(run))["p_rise/1"].to_numpy()[moves] > 0.5) == rose for run in runs]
    print("One bar ahead, by seed:", *(f"{right.mean():.4f}" for right in ours))
    print("LightGBM, by seed:", *(f"{right.mean():.4f}" for right in theirs))
    middle = [sorted(seeds, key=np.mean)[1].astype(float) for seeds in (ours, theirs)]
    print("The median seed's lead: {:+.4f} +- {:.4f}".format(*mean_and_error(middle[0] - middle[1], days)))
    for top_k in top_ks:
        print(sorted((workflows.backtest(run, top_k=top_k or None) for run in runs), key=lambda r: r["net_return"])[1])


if __name__ == "__main__":
    main()
