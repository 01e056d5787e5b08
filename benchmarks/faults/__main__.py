"""Runs meet random faults of every kind, and are compared with runs that met none.

python -m benchmarks.faults                     # until 1,000 faults have struck
python -m benchmarks.faults --seeds 17 18       # those runs alone

Each run's result is a file in --folder, and a seed that has one is not run again. So the command can be stopped and
typed again, and the folders of several machines can be copied together.
"""

import argparse
import gc
import importlib
import itertools
import json
import os
import tempfile
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

from benchmarks.faults.launchers import FORK, LAUNCHERS
from benchmarks.faults.plan import FAULTS_A_RUN
from benchmarks.faults.trial import run_trial

PROBLEMS = ("different", "could not resume", "hang", "process left", "step lost", "wrong status", "cause not logged")
#: What a fit imports on its way. Every attempt is forked from this process, and finds these loaded.
_PRELOADED = (
    *("litrig.workflows.command.lightning_verbs", "litrig.workflows.restarting.fit", "torch.utils.tensorboard"),
    *("litrig.lit_models", "litrig.datamodules", "litrig.callbacks", "litrig.workflows"),
    *("omegaconf", "tokenizers", "pandas", "pyarrow.parquet", "pyarrow.dataset", "pyarrow.compute"),
    *("litrig.callbacks.watch.event_file", "fsspec.implementations.local"),
)


def preload():
    for name in _PRELOADED:
        module = importlib.import_module(name)
        for exported in getattr(module, "__all__", ()):
            getattr(module, exported)
    gc.freeze()  # or each child's first collection copies every page


def results_in(folder):
    return {int(path.stem): json.loads(path.read_text()) for path in folder.glob("[0-9]*.json")}


def run_seeds(seeds, folder, jobs, wanted):
    running = set()
    with ProcessPoolExecutor(jobs, FORK) as pool:
        while True:
            results = results_in(folder)
            struck = sum(len(result["faults"]) for result in results.values())
            while len(running) < jobs and struck + FAULTS_A_RUN * len(running) < wanted:
                if (seed := next((seed for seed in seeds if seed not in results), None)) is None:
                    break
                running.add(pool.submit(run_trial, seed, folder))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for result in (future.result() for future in done):
                (folder / f"{result['seed']}.json").write_text(json.dumps(result))
                outcome = ", ".join(problem["what"] for problem in result["problems"]) or "right"
                print("Seed {seed}: {subject}; {launcher}:".format(**result), outcome, flush=True)


def print_table(columns, rows):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def print_tables(results):
    rows = []
    for name, launcher in LAUNCHERS.items():
        runs = [result for result in results if result["launcher"] == name]
        problems = Counter(problem["what"] for run in runs for problem in run["problems"])
        faults = sum(len(run["faults"]) for run in runs)
        rows.append([launcher.row, name, faults, len(runs), *(problems[what] for what in PROBLEMS)])
    print_table(["", "launcher", "faults", "runs", *PROBLEMS], rows)
    faults = [fault for result in results for fault in result["faults"]]
    kinds = Counter(fault["kind"] for fault in faults)
    lost = {kind: sum(fault["steps lost"] for fault in faults if fault["kind"] == kind) for kind in kinds}
    print_table(["kind", "faults", "steps done again"], [(kind, count, lost[kind]) for kind, count in kinds.items()])
    print("\nBy phase:", dict(Counter(fault["phase"] for fault in faults)))
    print("By subject:", dict(Counter(result["subject"] for result in results for _ in result["faults"])))


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000, help="go on until this many have struck")
    parser.add_argument("--seeds", type=int, nargs="+", help="run these seeds, and not those from 0 on")
    parser.add_argument("--folder", type=Path, help="for the results, and the folders of the runs that went wrong")
    parser.add_argument("--jobs", type=int, default=4, help="runs at a time; much of a run is waiting")
    options = parser.parse_args(args)
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="faults-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Results are in {folder}.", flush=True)
    os.environ.pop("HF_REPO_ID", None)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    preload()
    run_seeds(iter(options.seeds or itertools.count()), folder, options.jobs, options.faults)
    results = list(results_in(folder).values())
    print_tables(results)
    return any(result["problems"] for result in results)


if __name__ == "__main__":
    raise SystemExit(main())
