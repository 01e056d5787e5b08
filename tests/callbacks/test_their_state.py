"""What a user's hooks change while training, and Lightning does not save."""

import copy
import random
from collections import defaultdict, deque
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader

from tests.stock import ROWS, Net, Project, Trace, assert_same_module

MODULES = {}


def case(kind):
    MODULES[kind.__name__] = kind
    return kind


@case
class DropoutRamp(Net):
    def on_train_epoch_start(self):
        self.drop.p += 0.1


@case
class FrozenInOneEpoch(Net):
    def on_train_epoch_start(self):
        self.backbone.requires_grad_(self.current_epoch != 1)
        self.backbone.train(self.current_epoch != 1)


@case
class PerturbsAtEpochStart(Net):
    def on_train_epoch_start(self):
        self.head.weight.data += 0.01 * torch.randn(4, 8)

    def on_train_epoch_end(self):
        self.head.bias.data += 0.01 * random.random()


@case
class InitializesInStartHooks(Net):
    def on_fit_start(self):
        nn.init.zeros_(self.head.bias)

    def on_train_start(self):
        self.anchor = self.head.weight.detach().clone()
        self.steps = 0
        self.optimizers().param_groups[0]["lr"] = 0.02
        self.drop.p = 0.2 + 0.1 * self.current_epoch

    def loss(self, batch):
        if not self.training:
            return super().loss(batch)
        self.steps += 1
        return super().loss(batch) + self.steps * (self.head.weight - self.anchor).square().sum()


@case
class KeepsContainers(Net):
    def __init__(self):
        super().__init__()
        self.recent = deque([1.0], maxlen=3)
        self.counts = defaultdict(int)
        self.bank = torch.zeros(300_000)
        self.generator = np.random.default_rng(0)
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * self.scale * np.mean(self.recent) * self.generator.uniform(0.5, 1)
        loss = loss * (1 + self.counts[batch_idx] + self.bank.sum())
        self.recent.append(np.float32(loss.item() ** 0.1))
        self.counts[batch_idx] += 1
        self.bank[self.global_step + 1] += 0.01
        self.scale = self.scale * 0.9
        return loss


class Meter:
    def __init__(self):
        self.total = 0.0


@case
class MakesAMeterLate(Net):
    meter = None

    def training_step(self, batch, batch_idx):
        self.meter = self.meter or Meter()
        self.meter.total += 0.1
        return self.loss(batch) * self.meter.total


@case
class SwapsItsLoss(Net):
    criterion = staticmethod(torch.square)

    def on_train_epoch_start(self):
        self.drop.p += 0.1
        if self.current_epoch == 1:
            self.criterion = lambda error: error.abs()

    def loss(self, batch):
        return self.criterion(self(batch) - batch.sin()).mean()


@case
class MakesATeacher(Net):
    def on_train_start(self):
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def on_train_batch_end(self, *_):
        self.teacher.weight.lerp_(self.head.weight.detach(), 0.1)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.head.weight - self.teacher.weight).square().sum()


@case
class BuildsInSetup(Net):
    def setup(self, stage):
        self.extra = nn.Linear(4, 4)

    def forward(self, rows):
        return self.extra(super().forward(rows))


@case
class BuildsInConfigureModel(BuildsInSetup):
    def setup(self, stage):
        pass

    def configure_model(self):
        self.extra = nn.LazyLinear(4)
        self.extra(ROWS)


@case
class AugmentsOnTheDevice(Net):
    transfers = 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers += self.trainer.training
        return batch + torch.randn(4) / (1 + self.transfers)


@case
class SteersByAnEpochMean(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "train_loss_epoch"}}

    def on_train_epoch_end(self):
        self.drop.p = self.trainer.callback_metrics["train_loss_epoch"].item() / 3


@case
class SteersByMetrics(Net):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()
        self.errors = torchmetrics.MetricCollection([torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()])
        self.outputs = []

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean(loss)
        self.errors.update(self(batch), batch)
        self.log("mean", self.mean, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.head.bias.data += sum(self.outputs) / 100
        self.outputs.clear()

    def on_train_epoch_end(self):
        self.drop.p = float(self.trainer.callback_metrics["mean_epoch"] + sum(self.errors.compute().values())) / 10
        self.errors.reset()


@case
class SwapsWeightsToValidate(Net):
    def on_validation_start(self):
        self.head.weight.data.neg_()

    on_validation_end = on_validation_start


@case
class EndsEpochsEarly(Net):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None


@pytest.mark.parametrize("name", MODULES)
def test_it_resumes_exactly_and_calls_the_hooks_of_a_stock_trainer(name, capsys):
    project = Project(MODULES[name])
    if name == "SwapsItsLoss":  # here an epoch's start hook has to run again
        whole = project.fit("whole")
        assert_same_module(whole, project.fit_in_pieces("on_train_batch_end", 1)[0])
    else:
        project.assert_resumes(after_crashes=True)
    assert "WARNING" not in capsys.readouterr().err
    project.assert_trains_as_stock(has_draws=True)


def test_an_environment_of_a_library():
    class Draws(np.random.Generator):
        def __reduce__(self):
            raise ValueError("as in Gym under NumPy 2")

    class Walk:
        __module__ = "numpy"  # any installed library
        np_random = property(lambda self: self._np_random)

        def __init__(self):
            self._np_random = Draws(np.random.PCG64(0))
            self.position = 0.0

        def step(self):
            self.position += self.np_random.random()
            return self.position

    class Agent(Net):
        def setup(self, stage):
            self.env = Walk()

        def training_step(self, batch, batch_idx):
            return super().training_step(batch * self.env.step(), batch_idx)

    Project(Agent).assert_resumes(every=7, in_validation=False)


class Average(lightning.Callback):
    """Keeps a network of its own, in no state_dict, and trains on from it at each epoch's end."""

    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.head)

    def on_train_batch_end(self, trainer, module, *_):
        self.average.weight.data.lerp_(module.head.weight.data, 0.2)

    def on_train_epoch_end(self, trainer, module):
        module.head.load_state_dict(self.average.state_dict())


class Shrinking(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def train_dataloader(self):
        return DataLoader(ROWS, 4, shuffle=True, collate_fn=lambda rows: torch.stack(rows) * self.scale)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.scale *= 0.9
        return batch


def test_a_callbacks_and_a_datamodules_attributes():
    Project(Net, lambda: {"callbacks": [Average()], "limit_val_batches": 0}, Shrinking).assert_resumes()


def test_early_stopping_on_an_epoch_mean_waits_for_min_epochs():
    stopping = lambda: [EarlyStopping("train_loss_epoch", mode="max", patience=1)]  # noqa: E731
    project = Project(Net, lambda: {"callbacks": stopping(), "min_epochs": 4, "max_epochs": 9})
    assert project.assert_resumes().current_epoch == 4


def test_a_countdown_that_is_given_anew_starts_from_that():
    class Countdown(lightning.Callback):
        def __init__(self, left):
            self.left = left

        def on_train_batch_end(self, *_):
            self.left -= 1

    for run_dir, second, expected in (("same", 100, 85), ("anew", 50, 38)):
        Project().fit(run_dir, Trace(stop_in="on_train_batch_end", calls_left=3), callbacks=[Countdown(100)])
        Project().fit(run_dir, callbacks=[countdown := Countdown(second)])
        assert countdown.left == expected


def test_the_forward_that_ddp_puts_back_is_no_new_object(capsys):
    class Redirected(Net):
        def on_train_batch_end(self, *_):
            self.forward = self.forward

    Project(Redirected).fit("run", Trace(stop_in="on_train_batch_end", calls_left=2))
    assert "new object" not in capsys.readouterr().err


def test_an_object_that_no_checkpoint_can_hold_is_named(capsys):
    class Late(Net):
        def on_train_batch_end(self, *_):
            self.transform = lambda rows: rows
            self.is_ready = True

    project = Project(Late)
    project.fit("run", Trace(stop_in="on_train_batch_end", calls_left=2))
    assert "Training has put a new object into module.transform" in capsys.readouterr().err
    module = project.fit("run", Trace(stop_in="on_train_epoch_start", calls_left=0), max_steps=2).lightning_module
    assert not hasattr(module, "is_ready")


def test_a_token_in_an_attribute_reaches_no_checkpoint():
    class Leaky(Net):
        def on_train_batch_end(self, *_):
            self.api_key = "swordfish-123"

    Project(Leaky).fit("run")
    assert b"swordfish" not in Path("run/checkpoints/last.ckpt").read_bytes()
