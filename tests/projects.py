"""A stranger's Lightning project, a tiny GPT run, and callbacks that interfere with both."""

import json
import os
import random
import signal
from pathlib import Path

import lightning
import numpy as np
import torch
from torch import nn

from litrig import workflows
from litrig.core import Stopped
from litrig.datamodules import EvalLoader, TrainLoader
from tests.stock import Crash

_TRAINED_HERE = {}


class NoisyPoints(torch.utils.data.Dataset):
    """Augments with all three global generators."""

    def __init__(self, size=37, seed=0):
        self.points = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + 0.1 * (torch.randn(4) + np.random.rand() + random.random()), point.sum(0, keepdim=True), index


class TheirModule(lightning.LightningModule):
    def __init__(self, lr: float = 0.01, width: int = 16, scheduler: str = "step"):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1))
        self.seen = []
        _TRAINED_HERE[id(self)] = 0

    def on_train_batch_start(self, batch, batch_idx):
        _TRAINED_HERE[id(self)] += len(batch[2])

    def trained_here(self):
        """Samples that this object has trained on. A resume restores ``seen``, so that has earlier starts' too."""
        return _TRAINED_HERE[id(self)]

    def training_step(self, batch, batch_idx):
        self.seen += batch[2].tolist()
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("their_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        if self.hparams.scheduler == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class TheirData(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 4, num_workers: int = 0, size: int = 37, seed: int = 0):
        super().__init__()
        self.batch_size, self.num_workers, self.points = batch_size, num_workers, NoisyPoints(size, seed)

    def train_dataloader(self):
        return TrainLoader(self.points, self.trainer, self.batch_size, self.num_workers)

    def val_dataloader(self):
        return EvalLoader(NoisyPoints(12, seed=1), self.trainer, 4)


class At(lightning.Callback):
    """Does something once, in a given hook at a given step. By default it sends this process SIGTERM."""

    def __init__(self, hook: str, step: int, signum: int = int(signal.SIGTERM), rank: int = 0, action=None):
        fired = []  # not an attribute, which a resumed run would get back

        def fire(trainer, *_):
            due = trainer.global_step == step and trainer.global_rank == rank and not trainer.sanity_checking
            if due and not fired:
                fired.append(True)
                action(trainer) if action else os.kill(os.getpid(), signum)

        setattr(self, hook, fire)


def crash(_trainer):
    raise Crash


def fit_theirs(run_dir, *callbacks, model=None, data=None, **options):
    """Fit the stranger's project; returns the module and the exit status."""
    lightning.seed_everything(0, verbose=False)
    module = TheirModule(**(model or {}))
    defaults = {"accelerator": "cpu", "accumulate_grad_batches": 2, "log_every_n_steps": 1, "logger": False}
    length = {} if "max_steps" in options else {"max_epochs": 3}
    trainer = workflows.trainer(run_dir, callbacks=list(callbacks), **(defaults | length | options))
    try:
        trainer.fit(module, TheirData(**(data or {})))
    except Stopped as stopped:
        return module, stopped.code
    return module, 0


def gpt_args(tokens, run_dir, *extra, steps=12):
    """`litrig fit` for a tiny GPT with dropout and accumulation."""
    options = {"model.layers": 1, "model.width": 64, "model.inner": 64, "model.ngram_buckets": 64}
    options |= {"model.dropout": 0.1, "model.warmup_steps": 2, "data.context": 16, "data.batch_size": 8}
    options |= {"trainer.max_steps": steps, "trainer.val_check_interval": 5, "trainer.accumulate_grad_batches": 2}
    options |= {"trainer.log_every_n_steps": 1, "trainer.accelerator": "cpu", "data.path": tokens, "run_dir": run_dir}
    return ["fit", "--config", "gpt-demo", *(f"--{name}={value}" for name, value in options.items()), *extra]


def signal_at(hook, step, signum=signal.SIGTERM, rank=0):
    """The command-line option for an :class:`At`."""
    arguments = {"hook": hook, "step": step, "signum": int(signum), "rank": rank}
    return "--trainer.callbacks+=" + json.dumps({"class_path": "tests.projects.At", "init_args": arguments})


def last_checkpoint(run_dir, name="last.ckpt"):
    return torch.load(Path(run_dir, "checkpoints", name), weights_only=True)


def assert_same_weights(first_run, second_run, name="last.ckpt"):
    first, second = last_checkpoint(first_run, name), last_checkpoint(second_run, name)
    assert first["global_step"] == second["global_step"]
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(first.get("ema_state_dict"), second.get("ema_state_dict"), rtol=0, atol=0)


def saved_bytes(compute):
    """The size of what autograd keeps for the backward pass of a computation, and its result."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = compute()
    return sum(sizes.values()), result


def telemetry(run_dir):
    return [json.loads(line) for line in Path(run_dir, "telemetry.jsonl").read_text().splitlines()]


def history(run_dir, *names):
    return [(row["step"], *(row.get(name) for name in names)) for row in telemetry(run_dir)]
