"""What is no plain attribute: objects that hooks make, those of libraries, and generators in outer scopes."""

import dataclasses
import itertools
import random

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler

from tests.stock import ROWS, Manual, Net, Noisy, Project, Trace, assert_same_module

MODULES = {}
#: A script's global. Each start of the script makes it anew.
generator = None


def case(kind):
    MODULES[kind.__name__] = kind
    return kind


@case
class HidesItsOptimizer(Manual):
    def configure_optimizers(self):
        self.optimizer = torch.optim.Adam(self.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)

    def training_step(self, batch, batch_idx):
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss(batch)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        self.drop.p = 1 / np.log(self.scaler.get_scale())


class Wrapper(torch.optim.Optimizer):
    """Shares its groups with an inner optimizer, whose moments its own state_dict lacks."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self, closure):
        return self.inner.step(closure)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


@case
class WrapsItsOptimizer(Net):
    def configure_optimizers(self):
        optimizer = Wrapper(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


@case
class SeedsInHooks(Net):
    def on_train_epoch_start(self):
        lightning.seed_everything(5 + self.current_epoch, verbose=False)

    def on_validation_epoch_start(self):
        lightning.seed_everything(3, verbose=False)


@case
class GetsANewHead(Net):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.head = nn.Linear(8, 4)
            self.optimizers().add_param_group({"params": self.head.parameters()})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@case
class GrowsAndWidens(Net):
    def forward(self, rows):
        return super().forward(rows)[:, :4]

    def on_train_epoch_start(self):
        self.backbone.append(nn.Linear(8, 8))
        self.head = nn.Linear(8, self.head.out_features + 1)
        self.trainer.strategy.setup_optimizers(self.trainer)


@case
class Parametrizes(Net):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            nn.utils.parametrizations.spectral_norm(self.head)


@case
class MasksAGradient(Net):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.head.weight.register_hook(lambda gradient: gradient * torch.eye(4, 8))


@case
class SwapsTwoLayers(Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(8, 4)

    def on_train_epoch_start(self):
        self.head, self.spare = self.spare, self.head


@case
class GoesBackToItsFirstLoss(Net):
    def __init__(self):
        super().__init__()
        self.criterion = nn.MSELoss()

    def on_train_epoch_start(self):
        if self.current_epoch:
            self.criterion = nn.L1Loss() if self.current_epoch == 1 else nn.MSELoss()

    def loss(self, batch):
        return self.criterion(self(batch), batch.sin())


def times(factor):
    return lambda rows: rows * factor


@case
class RemakesAClosure(Net):
    def __init__(self):
        super().__init__()
        self.augment = times(1)

    def on_train_epoch_start(self):
        self.augment = times(1 + self.current_epoch)

    def forward(self, rows):
        return super().forward(self.augment(rows))


@case
class RemakesADistribution(Net):
    def __init__(self):
        super().__init__()
        self.noise = torch.distributions.Normal(0.0, 1.0)

    def on_train_epoch_start(self):
        self.noise = torch.distributions.Normal(0.0, 1.0 + self.current_epoch)

    def forward(self, rows):
        return super().forward(rows + self.noise.sample((4,)))


class Transformed(Noisy):
    def __init__(self):
        super().__init__()
        self.transform = torch.sin

    def __getitem__(self, index):
        return self.transform(self.rows[index])


@case
class SwapsATransform(Net):
    def train_dataloader(self):
        return DataLoader(Transformed(), 4, shuffle=True)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.train_dataloader.dataset.transform = torch.cos


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0


@case
class ChangesSlotsAndALongDict(Net):
    def __init__(self):
        super().__init__()
        self.tally = Tally()
        self.visits = dict.fromkeys(range(500), 0)

    def training_step(self, batch, batch_idx):
        self.tally.count += 1
        self.visits[200 + batch_idx] += 1
        return self.loss(batch) * (self.tally.count + self.visits[200])


@case
class DrawsFromOuterScopes(Net):
    def __init__(self):
        super().__init__()
        globals()["generator"] = np.random.default_rng(0)

    def train_dataloader(self):
        enclosed = random.Random(0)
        return DataLoader(ROWS, 4, collate_fn=lambda rows: torch.stack(rows) * enclosed.random())

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * generator.random()


@case
class SharesOneGenerator(Net):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def train_dataloader(self):
        return [DataLoader(rows, 4, shuffle=True, generator=self.generator) for rows in (ROWS[:7], ROWS)]

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * torch.rand((), generator=self.generator)


class GoesRound(Sampler):
    def __init__(self):
        self.indices = itertools.cycle(range(17))

    def __len__(self):
        return 18

    def __iter__(self):
        return itertools.islice(self.indices, 18)


@case
class SamplesFromAnIterator(Net):
    def train_dataloader(self):
        return DataLoader(ROWS, 4, sampler=GoesRound())


@pytest.mark.parametrize("name", MODULES)
def test_it_resumes_exactly(name, capsys):
    project = Project(MODULES[name], lambda: {"limit_val_batches": 1})
    assert_same_module(project.fit("whole"), project.fit_in_pieces("on_train_batch_end", 4)[0])
    assert "WARNING" not in capsys.readouterr().err


def test_of_the_epochs_that_remade_an_object_only_the_last_starts_again():
    class Counted(RemakesADistribution):
        def on_train_epoch_start(self):
            started.append(self.current_epoch)
            super().on_train_epoch_start()

    started = []
    Project(Counted).fit("run", Trace(stop_in="on_train_batch_end", calls_left=12))
    Project(Counted).fit("run")
    assert started == [0, 1, 2, 2]


def test_a_layer_with_no_weights_is_restored_without_its_hook():
    class Ramp(Net):
        def on_train_epoch_start(self):
            self.drop = nn.Dropout(0.1 * self.current_epoch)

    Project(Ramp).assert_resumes(every=4, in_validation=False)


def test_an_iterator_of_the_modules_own_is_named_before_the_first_step(capsys):
    class TwoDomains(Net):
        def on_train_start(self):
            self.unlabelled = itertools.cycle(DataLoader(ROWS, 3))

    Project(TwoDomains).fit("run", Trace(stop_in="on_train_batch_start", calls_left=1, crashes=True))
    assert "the place of the iterator module.unlabelled" in capsys.readouterr().err


def test_a_length_that_a_hook_changes_is_named(capsys):
    class Shortens(Net):
        def on_train_epoch_start(self):
            self.trainer.fit_loop.max_epochs = 2

    Project(Shortens).fit("run")
    assert capsys.readouterr().err.count("A hook has changed the run's length") == 1


def test_a_transform_that_another_hook_replaces_is_named(capsys):
    class Late(Net):
        train_dataloader = SwapsATransform.train_dataloader

        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.transform = torch.cos

    Project(Late).fit("run")
    assert "Training has put a new object into train_loader0.dataset.transform" in capsys.readouterr().err
