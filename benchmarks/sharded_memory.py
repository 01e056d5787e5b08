"""Each rank's peak memory above an idle process's, under DDP and fsdp2: four CPU ranks and a GPT of 200M parameters.

python -m benchmarks.sharded_memory
"""

import argparse
import multiprocessing
import os
import resource
import socket
import tempfile
from pathlib import Path

import lightning
import numpy as np
import torch

from benchmarks.setting import quiet
from litrig import workflows
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT

RANKS = 4
SHAPE = {"layers": 15, "heads": 16, "width": 1024}
DATA = {"context": 128, "batch_size": 1, "vocab_size": 8192}


def peak_bytes():
    """The kernel's own high-water mark of the resident size, which no brief peak escapes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def rank(number, port, strategy, steps, folder, results):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(RANKS), LOCAL_RANK=str(number))
    torch.set_num_threads(1)
    with (folder / "output.txt").open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    idle = peak_bytes()
    lightning.seed_everything(0)
    data = TokenFiles(folder / "data", **DATA)
    model = GPT(**data.model_settings, **SHAPE, schedule_steps=10)
    options = {"accelerator": "cpu", "devices": RANKS, "limit_val_batches": 0, "checkpoint": {"every_n_steps": 2}}
    workflows.trainer(folder / strategy, strategy=strategy, max_steps=steps, **options).fit(model, data)
    results.put((peak_bytes() - idle, sum(weight.numel() for weight in model.parameters())))


def fit(strategy, steps, folder):
    """Returns the ranks' peaks in GB, and the number of parameters."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    spawning = multiprocessing.get_context("spawn")
    results = spawning.SimpleQueue()
    ranks = [spawning.Process(target=rank, args=(n, port, strategy, steps, folder, results)) for n in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert not any(process.exitcode for process in ranks), (folder / "output.txt").read_text()[-3000:]
    peaks, parameters = zip(*(results.get() for _ in ranks), strict=True)
    return np.array(peaks) / 1e9, parameters[0]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "data").mkdir()
        np.save(folder / "data/train.npy", np.random.default_rng(0).integers(DATA["vocab_size"], size=1 << 16))
        print("| | DDP's ranks, GB | fsdp2's ranks, GB | its largest against DDP's smallest |\n|---|---|---|---|")
        for name, steps in (("three steps and two saves", 3), ("a resume, a step and a save", 4)):
            (whole, parameters), (sharded, _) = (fit(strategy, steps, folder) for strategy in ("ddp", "fsdp2"))
            ranges = [f"{peaks.min():.2f} to {peaks.max():.2f}" for peaks in (whole, sharded)]
            print(f"| {name} | {' | '.join(ranges)} | {sharded.max() / whole.min():.2f} |", flush=True)
    print(f"{parameters:,} parameters.")


if __name__ == "__main__":
    main()
