"""Someone else's Lightning project. Stored runs name these classes and hold their weights: add, but do not change."""

import random

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from litrig import workflows
from litrig.datamodules import EvalLoader, TrainLoader


def generator_seeds():
    """Returns an integer that identifies the seed of each global generator, and draws from none of them."""
    python = random.Random()
    python.setstate(random.getstate())
    return {"torch": torch.initial_seed(), "numpy": int(np.random.get_state()[1][0]), "python": python.getrandbits(32)}


class Points(Dataset):
    """Synthetic points whose coordinates are exact in binary, so that they are the same on every processor."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        point = torch.tensor([index * factor % 17 / 8 - 1 for factor in (3, 5, 7, 11)])
        return {"point": point, "target": point.sum(0, keepdim=True), "index": index}


class SeededPoints(Points):
    """Points that also say which seeds they were read under."""

    def __getitem__(self, index):
        seeds = generator_seeds()
        # A tensor holds 63 bits, and torch's seed has 64.
        halves = divmod(seeds["torch"], 2**32)
        return super().__getitem__(index) | {"seeds": torch.tensor([*halves, seeds["numpy"], seeds["python"]])}


class Regression(lightning.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch["point"]), batch["target"])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=len(batch["index"]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class TwoOptimizers(Regression):
    def __init__(self, lr=0.01):
        super().__init__(lr)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        body = torch.optim.Adam(self.net[:-1].parameters(), self.hparams.lr)
        head = torch.optim.SGD(self.net[-1].parameters(), self.hparams.lr, momentum=0.9)
        return [body, head]


def fit(run_dir):
    """Starts or resumes the run that the folder's name stands for, and returns its Trainer."""
    is_manual = run_dir.name == "their-two-optimizers"
    lightning.seed_everything(7, verbose=False)
    module = TwoOptimizers() if is_manual else Regression()
    trainer = workflows.trainer(
        run_dir,
        checkpoint={"keep_last": 1},
        accelerator="cpu",
        max_epochs=3,
        accumulate_grad_batches=1 if is_manual else 2,
        log_every_n_steps=1,
        logger=False,
    )
    if run_dir.name == "their-plain-loader":
        loaders = DataLoader(Points(36), 4, shuffle=True), DataLoader(Points(10), 4)
    else:
        loaders = TrainLoader(SeededPoints(37), trainer, 4), EvalLoader(SeededPoints(10), trainer, 4)
    trainer.fit(module, *loaders)
    return trainer


def validation_loss(run_dir):
    """Returns the loss of a run's last checkpoint on ten points."""
    module = workflows.load(run_dir / "checkpoints" / "last.ckpt")
    with torch.no_grad():
        return module.loss(next(iter(DataLoader(Points(10), 10)))).item()
