"""Records what litrig does. A release runs this to write its fixtures, and the tests run it again on today's code."""

import contextlib
import functools
import zlib
from unittest import mock

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from litrig import cli, workflows
from litrig.callbacks import Reseed
from litrig.datamodules import EvalLoader, TrainLoader
from tests.released.their_project import SeededPoints, generator_seeds

_LISTED_INTEGERS = 64


def run_command(*args):
    """Runs the command line in this process, and returns its exit status."""
    try:
        return cli.main([str(arg) for arg in args])
    except SystemExit as exit:
        return exit.code


def integers(batch):
    """Returns a batch's tensors of integers: the short ones as lists, and the long ones as checksums."""
    found = {}
    for name, value in batch.items():
        if isinstance(value, torch.Tensor) and not value.is_floating_point():
            values = value.long().flatten().tolist()
            found[name] = values if len(values) <= _LISTED_INTEGERS else zlib.crc32(repr(values).encode())
    return found


class Recorder(lightning.Callback):
    """Notes each batch's integers and seeds, and each training batch's loss."""

    def __init__(self):
        self.batches = []
        self.losses = []

    def _note(self, trainer, split, batch, batch_idx):
        place = f"{split}, epoch {trainer.current_epoch}, step {trainer.global_step}, batch {batch_idx}"
        self.batches.append({"place": place, "seeds": generator_seeds(), "integers": integers(batch)})

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self._note(trainer, "train", batch, batch_idx)

    def on_validation_batch_start(self, trainer, pl_module, batch, batch_idx, dataloader_idx=0):
        if not trainer.sanity_checking:
            self._note(trainer, "validation", batch, batch_idx)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if outputs:
            self.losses.append(outputs["loss"].item())


@contextlib.contextmanager
def attached(callback):
    """Adds a callback to every fit, last of all. Given as an option it would enter the run's config."""
    fit = lightning.Trainer.fit

    @functools.wraps(fit)  # LightningCLI makes flags of its signature
    def fit_with_callback(trainer, *args, **kwargs):
        trainer.callbacks.append(callback)
        return fit(trainer, *args, **kwargs)

    with mock.patch.object(lightning.Trainer, "fit", fit_with_callback):
        yield callback


def dropout_mask():
    """Returns a seeded mask. Builds of torch with and without MKL draw different ones from the same seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return torch.nn.functional.dropout(torch.ones(64)).bool().int().tolist()


def measure(source, data_path, **options):
    """Returns the validation metrics of a run, a checkpoint or an export."""
    return dict(workflows.validate(source, data={"path": data_path}, trainer={"accelerator": "cpu"}, **options))


class _OneRankOfThree(LightningEnvironment):
    """Lets a Trainer answer as one rank of three, with no other process."""

    def __init__(self, rank):
        super().__init__()
        self._rank = rank

    def global_rank(self):
        return self._rank

    def world_size(self):
        return 3


def orders():
    """Returns the samples and seeds that the stored runs are too small for: of other ranks, and of large datasets."""
    found = {}
    lightning.seed_everything(11, verbose=False)
    for rank in range(3):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=3,
            strategy="ddp",
            plugins=[_OneRankOfThree(rank)],
            accumulate_grad_batches=2,
            logger=False,
            enable_checkpointing=False,
        )
        found[f"train, rank {rank}"] = list(map(integers, TrainLoader(SeededPoints(17), trainer, 2)))
        found[f"validation, rank {rank}"] = list(map(integers, EvalLoader(SeededPoints(40), trainer, 2, limit=13)))
        Reseed().on_train_batch_start(trainer, lightning.LightningModule(), None, 1)
        found[f"Reseed, rank {rank}"] = generator_seeds()
    for size in (1, 4, 5, 65_537, 5_000_000_000):
        found[f"first batch of {size}"] = integers(next(iter(TrainLoader(SeededPoints(size), None, 4, seed=3))))
    found["unshuffled"] = list(map(integers, TrainLoader(SeededPoints(5), None, 4, shuffle=False)))
    return found
