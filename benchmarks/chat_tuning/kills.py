"""Kills a fine-tuning of SmolLM2 five times, over the plain base and over one in 4 bits, and compares the adapters.

python -m benchmarks.chat_tuning.kills WEBNLG        (downloads HuggingFaceTB/SmolLM2-135M-Instruct)
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.chat_tuning.webnlg import MODEL, drawn, write
from litrig.core.run.history import read_rows
from litrig.core.run.reading import read_checkpoint

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGKILL)
STEPS = 18


def start(data, run, method):
    options = [f"--model.pretrained={MODEL}", f"--model.method={method}", "--model.dropout=0.05", f"--data.path={data}"]
    options += [
        "--data.batch_size=2",
        "--data.fit_val_examples=2",
        "--samples.held_out=1",
        "--samples.max_new_tokens=8",
    ]
    options += [f"--trainer.max_steps={STEPS}", "--trainer.val_check_interval=6", "--trainer.log_every_n_steps=1"]
    command = [sys.executable, "-m", "litrig.cli", "fit", "--config=lm-lora", f"--run_dir={run}", *options]
    return subprocess.Popen([*command, "--checkpoint.every_n_steps=2"], stderr=subprocess.DEVNULL)


def last_step(run):
    return max((row["step"] for row, _ in read_rows(run / "telemetry.jsonl")), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("webnlg", type=Path, help="Text2KGBench's DBpedia-WebNLG, as train/*.jsonl")
    webnlg = parser.parse_args().webnlg
    draw = random.Random(0)
    different = 0
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "chats.jsonl")
        write(data, drawn(webnlg / "train", 24, 0))
        for method in ("lora", "qlora"):
            whole, run = Path(scratch, f"{method}-whole"), Path(scratch, method)
            assert start(data, whole, method).wait() == 0
            for number, signum in enumerate(SIGNALS):
                process, step = start(data, run, method), max(3 * number + 1, last_step(run) + 1)
                while last_step(run) < step and process.poll() is None:
                    time.sleep(0.05)
                time.sleep(draw.uniform(0, 2))
                process.send_signal(signum)
                assert process.wait() in (-signum, 128 + signum)
                print(f"{method}: {signum.name} after step {last_step(run)}", flush=True)
            assert start(data, run, method).wait() == 0
            first, second = (read_checkpoint(one / "checkpoints" / "last.ckpt")["state_dict"] for one in (whole, run))
            is_same = first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
            different += not is_same
            adapter, size = (
                sum(weight.nbytes for weight in first.values()),
                (run / "checkpoints/last.ckpt").stat().st_size,
            )
            print(
                f"{method}: {'identical' if is_same else 'DIFFERENT'}; "
                f"{adapter / 1e6:.1f} MB in a checkpoint of {size / 1e6:.1f} MB"
            )
    return different


if __name__ == "__main__":
    raise SystemExit(main())
