"""The peak memory of `litrig backtest`, on a synthetic test split of 2 million bars and on one of 20 million.

python -m benchmarks.backtest_scale        (needs 4 GB of disk)
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.market_scale import write_shards

COMMAND = [sys.executable, "-m", "litrig.cli"]
FIT = ["fit", "--config=conformer-demo", "--data.lookback=4", "--model.width=8", "--model.inner=8", "--model.kernel=3"]
FIT += ["--data.batch_size=4096", "--data.stride=50", "--trainer.max_steps=5", "--trainer.limit_val_batches=0"]
FIT += ["--data.start=2020-01-19", "--data.val_start=2020-01-21", "--data.test_start=2020-02-01"]


def main():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        # In another process, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_shards, Path(scratch), 2).result()
        run = Path(scratch, "run")
        subprocess.run([*COMMAND, *FIT, f"--data.path={scratch}", f"--run_dir={run}"], check=True)
        for bars, end in ((2, "2020-02-03T14:50"), (20, "2020-03-01")):
            began = time.perf_counter()
            with subprocess.Popen([*COMMAND, "backtest", run, f"--data.end={end}"]) as process:
                _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            trades = json.loads((run / "metrics" / "backtest.json").read_text())["trades"]
            rows.append((bars, trades, time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9))
    print("| million bars | trades | seconds | peak memory, GB | over the first |\n|---|---|---|---|---|")
    for bars, trades, seconds, peak in rows:
        print(f"| {bars} | {trades:,} | {seconds:.0f} | {peak:.2f} | {peak / rows[0][3]:.2f} |")


if __name__ == "__main__":
    main()
