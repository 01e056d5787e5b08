"""Small projects as people write them for a stock Trainer, and the checks that they hold under the rig."""

import itertools
import random
import signal
from dataclasses import dataclass, field

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from litrig import workflows
from litrig.core import Stopped

ROWS = torch.randn(18, 4, generator=torch.Generator().manual_seed(1))
QUIET = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
_RUN_NUMBERS = itertools.count()


def new_run_dir():
    """Ranks that run the same test get the same names."""
    return f"run{next(_RUN_NUMBERS)}"


def noise():
    return 0.1 * (torch.randn(4) + np.random.rand() + random.random())


class Noisy(Dataset):
    """Augments with all three global generators."""

    def __init__(self, size=18):
        self.rows = ROWS[:size]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + noise()


class Stream(IterableDataset):
    """Shares the rows out among the workers, and shuffles and augments its share."""

    def __iter__(self):
        worker = get_worker_info()
        share = list(ROWS[worker.id :: worker.num_workers] if worker else ROWS)
        random.shuffle(share)
        for row in share:
            yield row + noise()


def rows_of(batch):
    """All rows of a batch from any combination of loaders."""
    if isinstance(batch, torch.Tensor):
        return batch.float().reshape(-1, 4)
    parts = batch.values() if isinstance(batch, dict) else batch
    return torch.cat([rows_of(part) for part in parts if part is not None])


class Net(lightning.LightningModule):
    """An epoch has five batches, of which the last is short."""

    def __init__(self, dropout=0.2, shuffle=True):
        super().__init__()
        self.lr = 0.01
        self.batch_size = 4
        self.shuffle = shuffle
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(8, 4)

    def forward(self, rows):
        return self.head(self.drop(self.backbone(rows).tanh()))

    def loss(self, batch):
        rows = rows_of(batch).to(self.dtype)
        rows = rows.expand(2, 4) if len(rows) == 1 else rows
        return (self(rows) - rows.sin()).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True, batch_size=len(rows_of(batch)))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), batch_size=1)

    test_step = validation_step

    def train_dataloader(self):
        return DataLoader(ROWS, self.batch_size, shuffle=self.shuffle)

    def val_dataloader(self):
        return DataLoader(ROWS, 9)

    test_dataloader = val_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Manual(Net):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False


def with_loader(make_loader):
    """A Net class that trains on ``make_loader()``."""
    return type("Net", (Net,), {"train_dataloader": lambda self: make_loader()})


class Crash(BaseException):
    """Stands in for SIGKILL: nothing is saved."""


@dataclass
class Trace:
    """What happened over all starts of one run. It is no attribute of a callback, so no resume restores it."""

    events: list = field(default_factory=list)
    #: Calls left until the hook ``stop_in`` sends SIGTERM, or crashes.
    stop_in: str | None = None
    calls_left: int = 0
    crashes: bool = False

    def callback(self, package=lightning.pytorch):
        def hook(name):
            def note(trainer, module, *args, **_):
                if trainer.sanity_checking:
                    return
                batch = rows_of(args[0]).sum().item() if name == "on_train_batch_start" else None
                rates = [float(group["lr"]) for optimizer in trainer.optimizers for group in optimizer.param_groups]
                self.events.append((name, trainer.current_epoch, trainer.global_step, batch, rates))
                self.calls_left -= name == self.stop_in
                if name == self.stop_in and self.calls_left == 0:
                    if self.crashes:
                        raise Crash
                    signal.raise_signal(signal.SIGTERM)

            return note

        names = ("train_epoch_start", "train_batch_start", "train_batch_end", "validation_end", "train_epoch_end")
        callback = package.callbacks.LambdaCallback(**{f"on_{name}": hook(f"on_{name}") for name in names})
        # Only to stop in: a validation that is given up calls it again.
        stopper = hook("on_validation_batch_start")
        callback.on_validation_batch_start = lambda *args, **_: (stopper(*args), self._drop_validation_batches())
        return callback

    def _drop_validation_batches(self):
        if self.events and self.events[-1][0] == "on_validation_batch_start":
            self.events.pop()


@dataclass
class Project:
    """``module``, ``options`` and ``datamodule`` are called anew at each start, as by running a script again."""

    module: callable = Net
    options: callable = dict
    datamodule: callable = lambda: None
    before_fit: callable = lambda trainer, module: None
    package: object = lightning.pytorch

    def fit(self, run_dir, trace=None, stock=False, **more):
        """Returns the Trainer, whose ``interrupted`` says whether it was stopped."""
        self.package.seed_everything(0, verbose=False)
        module = self.module()
        options = QUIET | {"max_epochs": 3} | self.options() | more
        options["callbacks"] = [*options.get("callbacks", []), (trace or Trace()).callback(self.package)]
        if stock:
            trainer = self.package.Trainer(**{"default_root_dir": run_dir} | options)
        else:
            trainer = workflows.trainer(run_dir, **options)
        self.before_fit(trainer, module)
        try:
            trainer.fit(module, datamodule=self.datamodule())
        except (Stopped, Crash):
            assert trace and trace.stop_in
        return trainer

    def fit_in_pieces(self, stop_in, calls, crashes=False, **more):
        """Stops each start after so many calls of a hook, until the run ends. Also returns the number of stops."""
        trace = Trace(stop_in=stop_in, crashes=crashes)
        run_dir = new_run_dir()
        for starts in range(200):
            trace.calls_left = calls
            trainer = self.fit(run_dir, trace, **more)
            if not trainer.interrupted:
                return trainer, trace, starts
        raise AssertionError("The run makes no progress.")

    def assert_resumes(self, every=1, in_validation=True, after_crashes=False):
        """Stopped after every batch, and in every validation, it goes through the same hooks to the same weights."""
        expected = Trace()
        whole = self.fit(new_run_dir(), expected)
        cut, trace, stops = self.fit_in_pieces("on_train_batch_end", every)
        assert stops, "It was never stopped."
        assert trace.events == expected.events
        assert_same_module(whole, cut)
        if in_validation:
            cut, trace, _ = self.fit_stopped_in_each_validation()
            assert trace.events == expected.events
            assert_same_module(whole, cut)
        if after_crashes:
            cut, _, _ = self.fit_in_pieces("on_train_batch_end", 6, crashes=True, checkpoint={"every_n_steps": 1})
            assert_same_module(whole, cut)
        return whole

    def fit_stopped_in_each_validation(self):
        trace = Trace(stop_in="on_validation_batch_start", calls_left=1)
        run_dir = new_run_dir()
        stops = 0
        while (trainer := self.fit(run_dir, trace)).interrupted:
            stops += 1
            trace.calls_left = 1 + sum(trainer.num_val_batches)  # the one that was given up comes first
        return trainer, trace, stops

    def assert_trains_as_stock(self, has_draws=False):
        """The same hooks at the same steps and rates and, where nothing is random, the same batches and weights."""
        ours, theirs = Trace(), Trace()
        rig = self.fit(new_run_dir(), ours)
        stock = self.fit(new_run_dir(), theirs, stock=True)
        if has_draws:
            assert [event[:3] for event in ours.events] == [event[:3] for event in theirs.events]
        else:
            assert ours.events == theirs.events
            assert_same_module(rig, stock)


def assert_same_module(first, second):
    assert first.global_step == second.global_step
    states = (trainer.lightning_module.state_dict() for trainer in (first, second))
    torch.testing.assert_close(*states, rtol=0, atol=0)
