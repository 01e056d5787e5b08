"""What it costs that the rig takes over a plain DataLoader, and what a resume deep in an epoch costs.

python -m benchmarks.their_loaders [--only loader | speed | resume]
"""

import argparse
import contextlib
import io
import signal
import tempfile
import time
from collections import deque
from functools import partial
from itertools import islice
from statistics import median
from unittest import mock

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from benchmarks.setting import quiet
from litrig import workflows
from litrig.callbacks import Checkpointing
from litrig.callbacks.resume.fit_state import FitState
from litrig.core import Stopped
from litrig.core.lightning_internals import find_callback

OPTIONS = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
BATCHES = 150
WARM_UP = 20
TURNS = 150
TURN_BATCHES = 8
IMAGES = torch.randn(1024, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def augmented(index):
    top, left = torch.randint(5, (2,)).tolist()
    image = IMAGES[index % len(IMAGES), :, top : top + 28, left : left + 28]
    return image.flip(2) if torch.rand(()) < 0.5 else image, index % 10


class Images(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return augmented(index)


class ImageStream(IterableDataset):
    def __iter__(self):
        return map(augmented, range(10**9))


class Classifier(lightning.LightningModule):
    """Is small, so that the loader and the loop are a large share of a step."""

    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Clock(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == WARM_UP:
            self.began = time.perf_counter()
        elif trainer.global_step == WARM_UP + BATCHES:
            self.rate = BATCHES / (time.perf_counter() - self.began)


def batches_a_second(make_trainer, make_loader):
    clock = Clock()
    lightning.seed_everything(0, verbose=False)
    make_trainer(max_steps=WARM_UP + BATCHES, callbacks=[clock], **OPTIONS).fit(Classifier(256), make_loader())
    return clock.rate


def loaders(size):
    return {
        "shuffled": lambda: DataLoader(Images(size), 128, shuffle=True),
        "shuffled, one worker": lambda: DataLoader(Images(size), 128, shuffle=True, num_workers=1),
        "stream": lambda: DataLoader(ImageStream(), 128),
    }


class ReadInTurns(lightning.Callback):
    """Reads from the fit's adopted loader and from a bare one, in short turns and with no training between."""

    def __init__(self, bare):
        self.bare = iter(bare)

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = True
        sides = self.bare, find_callback(trainer, Checkpointing).state.feed
        self.seconds = torch.zeros(TURNS, 2)
        for turn in range(TURNS):
            for side in (0, 1) if turn % 2 else (1, 0):
                deque(islice(sides[side], 3), maxlen=0)  # what a worker has read ahead
                began = time.perf_counter()
                deque(islice(sides[side], TURN_BATCHES), maxlen=0)
                self.seconds[turn, side] = time.perf_counter() - began


def loader_alone(scratch):
    print("| loader | bare, batches a second | kept when adopted |\n|---|---|---|")
    for name, make_loader in loaders(128 * 2 * TURNS * TURN_BATCHES).items():
        lightning.seed_everything(0, verbose=False)
        reader = ReadInTurns(make_loader())
        trainer = workflows.trainer(tempfile.mkdtemp(dir=scratch), max_epochs=1, callbacks=[reader], **OPTIONS)
        trainer.fit(Classifier(1), make_loader())
        bare, adopted = reader.seconds.T
        print(f"| {name} | {TURN_BATCHES / bare.median():.0f} | {quartiles(bare / adopted)} |")


def speed(scratch, rounds):
    stock = partial(lightning.Trainer, enable_checkpointing=False)

    def rig(**options):
        return workflows.trainer(tempfile.mkdtemp(dir=scratch), **options)

    def unadopted(make_loader):
        with mock.patch.object(FitState, "take_over_loaders", lambda *_: None):
            return batches_a_second(rig, make_loader)

    sides = [partial(batches_a_second, stock), unadopted, partial(batches_a_second, rig)]
    print("| loader | stock, batches a second | kept by adopting the loader | by the whole rig |\n|---|---|---|---|")
    for name, make_loader in loaders(50_000).items():
        rates = torch.zeros(rounds, len(sides))
        for number in range(rounds):
            # Each goes first in turn, so that a machine that drifts favours none.
            for side in torch.arange(len(sides)).roll(number).tolist():
                rates[number, side] = sides[side](make_loader)
        theirs, without, ours = rates.T
        print(f"| {name} | {theirs.median():.0f} | {quartiles(ours / without)} | {quartiles(ours / theirs)} |")


def quartiles(ratios):
    low, middle, high = ratios.quantile(torch.tensor([0.25, 0.5, 0.75]))
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


class StopsAt(lightning.Callback):
    """Stops after that batch, or after the first batch of a run that is past it."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= self.step:
            StopsAt.stopped_at = time.perf_counter()
            signal.raise_signal(signal.SIGTERM)


class Numbers(Dataset):
    def __len__(self):
        return 4_000_000

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        return indices


class Mean(lightning.LightningModule):
    """Is as cheap as a module can be, since 100,000 batches must be trained before the resume."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return (batch.float().mean() - self.mean).abs()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def seconds_until(step, run_dir):
    """From building the Trainer to the end of that batch, or of the first batch of a run that is past it."""
    began = time.perf_counter()
    lightning.seed_everything(0, verbose=False)
    trainer = workflows.trainer(run_dir, max_epochs=1, callbacks=[StopsAt(step)], log_every_n_steps=10_000, **OPTIONS)
    with contextlib.suppress(Stopped):
        trainer.fit(Mean(), DataLoader(Numbers(), 32, shuffle=True))
    return StopsAt.stopped_at - began


def resume(scratch):
    for step in (10, 100_000):
        seconds_until(step, scratch)
        seconds = median(seconds_until(step, scratch) for _ in range(3))
        print(f"A resume at batch {step:,} has trained its first batch after {seconds:.2f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("loader", "speed", "resume"))
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)
    quiet()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        if args.only in (None, "loader"):
            loader_alone(scratch)
        if args.only in (None, "speed"):
            speed(scratch, args.rounds)
        if args.only in (None, "resume"):
            resume(f"{scratch}/run")


if __name__ == "__main__":
    main()
