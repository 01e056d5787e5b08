"""Trains the network and the optimizer of a clone of karpathy/nanochat on litrig's batches, uncompiled."""

import contextlib
import io
import sys
import time

import torch

from litrig.datamodules import TokenFiles, TrainLoader

from .runs import BATCH, CONTEXT, Run

#: Its training script decays the rates along a line over this share of a run, to this share of their peak.
DECAY, FLOOR = 0.65, 0.05


def use_clone(path):
    sys.path.insert(0, str(path))


@torch.no_grad()
def _loss(network, batches):
    sums = [
        (network(batch["input_ids"], batch["targets"].clamp_min(-1), loss_reduction="sum"), batch) for batch in batches
    ]
    return float(sum(total for total, _ in sums) / sum((batch["targets"] >= 0).sum() for _, batch in sums))


@torch.compiler.set_stance("force_eager")
def train(data, steps, seed, rates=1.0, curve_every=None):
    """``rates`` multiplies the default rates of its ``setup_optimizer``."""
    from nanochat.gpt import GPT, GPTConfig

    files = TokenFiles(data, CONTEXT, BATCH)
    torch.manual_seed(seed)
    with contextlib.redirect_stdout(io.StringIO()):
        network = GPT(GPTConfig(CONTEXT, files.vocab_size, n_layer=2, n_head=2, n_kv_head=2, n_embd=128))
        network.init_weights()
        optimizer = network.setup_optimizer()
    loader = TrainLoader(files.windows("train"), None, BATCH, seed=seed)
    batches = (batch for _epoch in range(steps) for batch in loader)
    run = Run(parameters=sum(weight.numel() for weight in network.parameters()))
    for step, batch in zip(range(steps), batches, strict=False):
        began = time.process_time()
        for group in optimizer.param_groups:
            group["lr"] = rates * group["initial_lr"] * min(1, FLOOR + (1 - FLOOR) * (steps - step) / (DECAY * steps))
        network(batch["input_ids"].contiguous(), batch["targets"].contiguous()).backward()
        optimizer.step()
        network.zero_grad()
        run.seconds += time.process_time() - began
        if step + 1 == steps or (curve_every and (step + 1) % curve_every == 0):
            run.curve.append((step + 1, run.seconds, _loss(network, files.val_dataloader())))
    return run
