"""The time of `prepare market` for each file of daily bars, beside pandas reading it, and beside another checkout.

python -m benchmarks.prepare_speed [--against CHECKOUT]        (CHECKOUT is a folder named litrig)
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from litrig.datamodules.prepare.demo import synthetic_bars

FILES, BARS = 300, 1260
#: Each has the format of its dates and of its prices.
SPELLINGS = {
    "Yahoo": ("%Y-%m-%d", "%.6f"),
    "yfinance": ("%Y-%m-%d 00:00:00-05:00", "%.6f"),
    "Nasdaq": ("%m/%d/%Y", "$%.2f"),
    "month names": ("%d-%b-%Y", "%.2f"),
}
TIMED = """
import sys, time
from litrig.datamodules.prepare import prepare_market
began = time.perf_counter()
prepare_market(sys.argv[1], sys.argv[2])
print(time.perf_counter() - began)
"""


def seconds_of(files, out, checkout=None):
    environment = os.environ | ({"PYTHONPATH": str(checkout.absolute().parent)} if checkout else {})
    return float(subprocess.check_output([sys.executable, "-c", TIMED, files, out], env=environment, cwd=files))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    other = parser.parse_args().against
    bars = synthetic_bars(FILES, BARS, minutes=1440).to_pandas().astype({"volume": int})
    print("| spelling | litrig, ms a file | pandas | the other checkout | over litrig |\n|---|---|---|---|---|")
    for name, (dates, prices) in SPELLINGS.items():
        with tempfile.TemporaryDirectory() as scratch:
            files = Path(scratch, "files")
            files.mkdir()
            for ticker, rows in bars.groupby("ticker"):
                rows.drop(columns="ticker").to_csv(
                    files / f"{ticker}.csv", index=False, date_format=dates, float_format=prices
                )
            began = time.perf_counter()
            for path in files.iterdir():
                pd.read_csv(path, parse_dates=["timestamp"])
            times = [time.perf_counter() - began]
            times.insert(0, seconds_of(files, Path(scratch, "ours")))
            times.append(seconds_of(files, Path(scratch, "theirs"), other) if other else float("nan"))
        print(f"| {name} |", *(f"{1000 * t / FILES:.1f} |" for t in times), f"{times[2] / times[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
