"""A user's script for ``litrig check``. Its arguments name its habits and its faults."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset, default_collate

from litrig import workflows

CALLS = itertools.count()


def noisy_collate(samples):
    inputs, targets = default_collate(samples)
    return inputs + next(CALLS) / 100, targets


class Model(L.LightningModule):
    def __init__(self, habits):
        super().__init__()
        self.habits = habits
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        self.automatic_optimization = "manual" not in habits
        self.lr = 0.01
        self.scale = 1.0
        self.signs = itertools.cycle([1.0, 0.5, 0.25]) if "iterator" in habits else None

    def on_train_start(self):
        if "crash-on-resume" in self.habits and self.global_step:
            raise RuntimeError("cannot go on")

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch[0]) - batch[1]).square().mean() * self.scale
        if "global" in self.habits:
            self.scale = 1 / (1 + next(CALLS))
        if "iterator" in self.habits:
            loss = loss * next(self.signs)
        if "rate" in self.habits:
            self.optimizers().param_groups[0]["lr"] = 0.01 / (1 + next(CALLS))
        if "harmless" in self.habits:
            self.calls = next(CALLS)
        if "generator" in self.habits:
            loss = loss * np.random.default_rng().random()
        if "manual" in self.habits:
            self.manual_backward(loss)
            for optimizer in self.optimizers() if batch_idx % 2 else ():
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (self.net(batch[0]) - batch[1]).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        parts = [self.net[0], self.net[2]] if "manual" in self.habits else [self.net]
        return [torch.optim.Adam(part.parameters(), self.lr) for part in parts]


def main(habits):
    if "unseeded" in habits:
        torch.seed()
    else:
        L.seed_everything(0)
    model = Model(habits)
    numbers = torch.linspace(-1, 1, 48 * 5).sin().view(48, 5)
    data = TensorDataset(numbers[:, :4], numbers[:, 4:])
    collate = noisy_collate if "noise" in habits else None
    loaders = DataLoader(data, batch_size=4, shuffle=True, collate_fn=collate), DataLoader(data, batch_size=12)
    options = {
        "accelerator": "cpu",
        "devices": 2 if "ddp" in habits else 1,
        "accumulate_grad_batches": 2 if "accumulate" in habits else 1,
        "callbacks": [ModelCheckpoint("their-checkpoints", save_last=True)],
        "logger": CSVLogger("their-logs"),
        "default_root_dir": "their-root",
    }
    if "wandb" in habits:
        options["logger"] = WandbLogger(save_dir="their-wandb", mode="offline", log_model=True)
    if "backup" in habits:
        options["backup"] = {"url": "their-backups"}
    if "short" in habits:
        options["max_steps"] = 3
    if "stock" in habits:
        options["callbacks"].append(LearningRateFinder())
        L.Trainer(max_epochs=1, **options).fit(model, *loaders)
    run_dir = f"run-{os.getpid()}" if "dated" in habits else "run"
    try:
        for max_epochs in (1, 2) if "stages" in habits else (50,):
            trainer = workflows.trainer(run_dir, max_epochs=max_epochs, **options)
            if "wipe" in habits:
                shutil.rmtree(Path(trainer.ckpt_path or "none").parent, ignore_errors=True)
                trainer = workflows.trainer(run_dir, max_epochs=max_epochs, **options)
            if "tuner" in habits:
                Tuner(trainer).lr_find(model, *loaders, num_training=20)
            trainer.fit(model, *loaders, ckpt_path="run/checkpoints/last.ckpt" if "ckpt_path" in habits else None)
    finally:
        Path("uploaded").touch()


if __name__ == "__main__":
    main(sys.argv[1:])
