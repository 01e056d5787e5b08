"""Throughput, MFU and peak memory of each full-size preset, on synthetic data, through the Python API alone.

python -m benchmarks.full_size [--tiny] [--only PRESET...]
"""

import argparse
import gc
import pkgutil
import tempfile
import time
from itertools import islice
from pathlib import Path

import lightning
import numpy as np
import psutil
import pyarrow.parquet as pq
import torch
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import gpt2_baselines
from benchmarks.setting import quiet
from litrig import workflows
from litrig.datamodules import prepare
from litrig.datamodules.prepare import demo

PRESETS = (
    *("gpt2-124m", "gpt-modern-280m", "conformer-1b", "trntr-7m", "music-piano"),
    *("graphmert-codebert", "graphmert-paper"),
)
#: Dense bf16 or fp16 TFLOPS, from NVIDIA's data sheets. The first name that a card has counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362, "L4": 121, "T4": 65}
CODEBERT = {"vocab_size": 50265, "layers": 12, "heads": 12, "width": 768, "inner": 3072, "eps": 1e-5}
TINY = {"layers": 1, "heads": 2, "width": 16, "inner": 32}


class StepClock(lightning.Callback):
    """Seconds a step, between the end of the warm-up and the last step, and the peak memory."""

    def __init__(self, warm_up):
        self.warm_up, self.marks, self.peak = warm_up, {}, 0

    def mark(self, step, last):
        if step in (self.warm_up, last) and step not in self.marks:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.marks[step] = time.perf_counter()
            self.peak = (
                torch.cuda.max_memory_allocated() if torch.cuda.is_available() else psutil.Process().memory_info().rss
            )

    def on_train_batch_end(self, trainer, *_):
        self.mark(trainer.global_step, trainer.max_steps)

    @property
    def seconds(self):
        (first, began), (last, ended) = self.marks.items()
        return (ended - began) / (last - first)


def build(preset, folder, tiny):
    """A preset's module, its DataModule on synthetic data, and its Trainer's options. Only ``tiny`` changes them."""
    config = yaml.safe_load(workflows.presets(preset))
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    folder.mkdir()
    data["path"] = folder / "data"
    if preset.startswith("conformer"):
        pq.write_table(demo.synthetic_bars(4, 2000 if tiny else 100_000, minutes=1), folder / "bars.parquet")
        prepare.prepare_market(folder / "bars.parquet", data["path"])
        data |= {"start": None, "end": None, "stride": 1, "cache_dir": str(folder / "cache")}
    elif preset.startswith("graphmert"):
        files = demo.demo_code_files(folder)[:4] if tiny else demo.standard_library_files(folder)
        prepare.prepare_graphs(files, data["path"], vocab_size=500 if tiny else 30522)
    else:
        sizes = {"gpt2-124m": 50257, "gpt-modern-280m": 50257, "trntr-7m": 4096, "music-piano": 1030}
        data |= {"vocab_size": 64 if tiny else sizes[preset], "transpose": 0, "time_stretch": 0.0}
        data["path"].mkdir()
        np.save(
            data["path"] / "train.npy", np.random.default_rng(0).integers(data["vocab_size"], size=1 << 23, dtype="u2")
        )
    if tiny:
        smaller = {"context": 16, "lookback": 16, "batch_size": 2, "tokens_per_step": 64, "num_workers": 0}
        data |= {name: value for name, value in smaller.items() if name in data}
        model |= {} if "pretrained" in model else TINY
    if "pretrained" in model:  # its shape with random weights, which are as fast
        model["pretrained_shape"] = CODEBERT | (TINY if tiny else {})
    if tiny:
        model["compile"] = False
    datamodule = pkgutil.resolve_name(config["data"]["class_path"])(**data)
    module = pkgutil.resolve_name(config["model"]["class_path"])(**datamodule.model_settings, **model)
    options = {"accumulate_grad_batches": config["trainer"].get("accumulate_grad_batches", 1), "ema": config.get("ema")}
    return module, datamodule, options


def model_flops(module, batch):
    """Of a forward and a backward pass, with nothing recomputed. Attention counts in full, as is usual for MFU."""
    for part in module.modules():
        if hasattr(part, "recompute"):
            part.recompute = False
    with (
        FlopCounterMode(display=False) as counter,
        sdpa_kernel(SDPBackend.MATH),
        torch.compiler.set_stance("force_eager"),
    ):
        module.training_values(batch, False)["loss"].backward()
    return counter.get_total_flops()


def peak_flops(given):
    if given or torch.cuda.is_available():
        name = "" if given else torch.cuda.get_device_name()
        return 1e12 * (given or next((peak for card, peak in PEAKS.items() if card in name), float("nan")))
    square, times = torch.randn(1024, 1024), []
    for _ in range(5):
        began = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - began)
    return 2 * 1024**3 / min(times)


def start_afresh():
    gc.collect()
    torch.compiler.reset()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def measure(preset, folder, args):
    """Rows of name, samples a step, FLOPs a step and clock."""
    start_afresh()
    module, data, options = build(preset, folder, args.tiny)
    clock, steps = StepClock(args.warm_up), args.warm_up + args.steps
    options |= {"devices": 1, "limit_val_batches": 0, "enable_progress_bar": False, "max_steps": steps}
    trainer = workflows.trainer(folder / "run", callbacks=[clock], **options)
    trainer.fit(module, data)
    window, device = trainer.accumulate_grad_batches, trainer.strategy.root_device
    samples, precision = data.batch_size * window, trainer.precision
    batches = list(islice(data.train_dataloader(), steps * window if preset == "gpt2-124m" else 1))
    # Two samples stand for a batch of equal ones, whose unfused attention might not fit.
    few = {name: value if preset.startswith("graphmert") else value[:2] for name, value in batches[0].items()}
    count = data.batch_size if preset.startswith("graphmert") else 2
    flops = model_flops(module.to(device).train(), {n: value.to(device) for n, value in few.items()}) * samples / count
    yield f"`{preset}`", samples, flops, clock
    if preset == "gpt2-124m":
        settings = dict(module.hparams)
        del module, trainer, data
        for name, train in (
            ("plain loop", gpt2_baselines.plain),
            ("transformers.Trainer", gpt2_baselines.with_trainer),
        ):
            start_afresh()
            train(settings, batches, window, precision, clock := StepClock(args.warm_up), folder)
            yield f"the same, {name}", samples, flops, clock


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink everything, and do not compile")
    parser.add_argument("--only", nargs="+", choices=PRESETS, default=PRESETS)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--warm_up", type=int, default=3)
    parser.add_argument("--peak_tflops", type=float, help="for a card that is not in the table")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("the full sizes need a GPU; give --tiny")
    quiet()
    peak = peak_flops(args.peak_tflops)
    print(f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, peak {peak / 1e12:.2f} TFLOPS")
    print("| | samples a second | MFU | peak memory, GB | litrig's speed against it |\n|---|---|---|---|---|")
    for preset in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            ours = None
            for name, samples, flops, clock in measure(preset, Path(scratch, preset), args):
                ours = ours or clock.seconds
                figures = (
                    f"{samples / clock.seconds:,.1f} | {flops / clock.seconds / peak:.1%} | {clock.peak / 1e9:.1f}"
                )
                print(f"| {name} | {figures} | {clock.seconds / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
