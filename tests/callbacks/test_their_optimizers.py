"""A user's optimizers and schedulers, and manual optimization."""

import numpy as np
import pytest
import torch

from litrig import workflows
from tests.stock import Manual, Net, Project, assert_same_module

MODULES = {}


def case(kind):
    MODULES[kind.__name__] = kind
    return kind


@case
class SwapsItsOptimizer(Net):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.strategy.optimizers = [torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)]
            self.trainer.strategy.lr_scheduler_configs = []


@case
class AddsAGroup(Net):
    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.01)

    def on_train_batch_end(self, *_):
        if self.global_step == 7:
            self.optimizers().add_param_group({"params": self.backbone.parameters(), "lr": 0.001})


@case
class TwoOptimizers(Manual):
    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(self.loss(batch + torch.randn(4)))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.backbone, self.head)]


@case
class AccumulatesByHand(Manual):
    is_wrapped = True

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 3 == 2:
            self.optimizers(self.is_wrapped).step()
            self.optimizers().zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


@case
class StepsTheBareOptimizer(AccumulatesByHand):
    is_wrapped = False


@case
class KeepsItsOwnScheduler(Manual):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)
        return optimizer

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.schedule.step()


class WarmupThen(torch.optim.lr_scheduler.LRScheduler):
    """Has a function and another scheduler in its state."""

    def __init__(self, optimizer):
        self.shape = np.sqrt
        self.after = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 4:
            return [np.float32(self.shape(1 + self.last_epoch)) / 100]
        self.after.step()
        return self.after.get_last_lr()


@case
class NestsSchedulers(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": WarmupThen(optimizer), "interval": "step"}]


@pytest.mark.parametrize("name", MODULES)
def test_it_resumes_exactly_and_calls_the_hooks_of_a_stock_trainer(name, capsys):
    project = Project(MODULES[name])
    if name == "SwapsItsOptimizer":  # here an epoch's start hook has to run again
        whole = project.fit("whole")
        assert_same_module(whole, project.fit_in_pieces("on_train_batch_end", 1)[0])
    else:
        project.assert_resumes(after_crashes=name != "AccumulatesByHand")
    assert "WARNING" not in capsys.readouterr().err
    project.assert_trains_as_stock(has_draws=True)


def test_manual_optimization_gives_each_batch_its_own_draws_and_telemetry():
    class Drawing(StepsTheBareOptimizer):
        def on_train_batch_start(self, batch, batch_idx):
            draws.add(torch.rand(()).item())

    draws = set()
    Project(Drawing).fit("run", log_every_n_steps=5)
    assert len(draws) == 15
    assert workflows.status("run")["step"] == 15
