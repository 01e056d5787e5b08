"""The job that every trainer gets. Each has a file of its own, so that it pays for no other's imports."""

import os
import time
from pathlib import Path

import torch
from torch import nn

STEP_SECONDS = 0.25
SAVE_EVERY = 40
BATCH_SIZE = 8
STEPS = 100_000


class Net(nn.Module):
    """Its step is a wait, as for a GPU, so that every trainer's step takes equally long."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 16))

    def forward(self, rows):
        time.sleep(STEP_SECONDS)
        if Path("raise").exists():
            Path("raise").unlink()
            raise ValueError("a synthetic fault")
        return {"loss": (self.layers(rows) - rows).square().mean()}


def dataset():
    return [{"rows": row} for row in torch.randn(20_000, 16, generator=torch.Generator().manual_seed(0))]


def note_step(step):
    with Path("steps").open("a") as file:
        print(time.time(), step, os.getpid(), file=file)
