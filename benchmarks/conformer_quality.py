"""`conformer-small`, trained and validated before October 2023 and tested on it: the median of three seeds.

python -m benchmarks.conformer_quality binance-monthly/
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.setting import quiet, timed_fit
from litrig import workflows
from litrig.lit_models.forecast.table import forecast_table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help="Binance's one-minute FIL and NEAR bars of August to October 2023, prepared")
    data = {"path": parser.parse_args().shards, "val_start": "2023-09-21", "test_start": "2023-10-01"}
    quiet()
    results, times = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in (1, 2, 3):
            model, seconds = timed_fit("conformer-small", Path(scratch, str(seed)), data=data, seed_everything=seed)
            results.append(workflows.test(Path(scratch, str(seed))))
            times.append(seconds)
    print(
        f"Training took {median(times):.0f} s. One-bar accuracy by seed:",
        *(f"{r['test/direction_acc/1']:.4f}" for r in results),
    )
    print(forecast_table({name: median(result[name] for result in results) for name in results[0]}, model.horizons))


if __name__ == "__main__":
    main()
