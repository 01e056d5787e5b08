"""An exception saves the last finished step, and never a step that is half done."""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from tests.projects import last_checkpoint
from tests.stock import Net, Noisy, Project, Stream, assert_same_module, with_loader

#: So that nothing but the exception saves.
NO_VALIDATION = {"limit_val_batches": 0}


class Fault(Exception):
    pass


def failing(project, hook, call, error=Fault):
    """The same project, which raises at that call of a callback's hook in each start."""

    def options():
        calls = []

        def count(trainer, *_, **__):
            calls.extend([] if trainer.sanity_checking else [hook])
            if len(calls) == call:
                raise error

        own = project.options()
        return own | {"callbacks": [*own.get("callbacks", []), LambdaCallback(**{hook: count})]}

    return Project(project.module, options)


def fit_through_failures(project, hook, call, **options):
    """Returns the Trainer that finished, and the batch at which each earlier start was saved."""
    run_dir = tempfile.mkdtemp(dir=".")
    saved = []
    while len(saved) < 30:
        try:
            return failing(project, hook, call).fit(run_dir, **options), saved
        except Fault:
            saved.append(batches_saved(run_dir))
    raise AssertionError(f"The run makes no progress: {saved}")


def batches_saved(run_dir):
    if not Path(run_dir, "checkpoints/last.ckpt").exists():
        return None
    return last_checkpoint(run_dir)["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["completed"]


class Restless(Net):
    """Changes all kinds of state in its forward pass, and lets each of them steer training."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.losses = []
        self.generator = torch.Generator().manual_seed(3)
        self.mean = MeanMetric()
        self.register_buffer("center", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.calls += 1
        self.losses.append(loss.item())
        self.center.lerp_(loss.detach(), 0.1)
        self.mean.update(loss.detach())
        steer = self.center + self.mean.compute() + torch.rand((), generator=self.generator)
        return loss * (steer + sum(self.losses) / self.calls**2)

    def validation_step(self, batch, batch_idx):
        self.center += 0.1
        super().validation_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.center += self.trainer.callback_metrics["train_loss_epoch"]


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


PROJECTS = {
    "state of every kind": Project(Restless),
    "manual optimization": Project(Manual),
    "an augmenting dataset": Project(with_loader(lambda: DataLoader(Noisy(), 4, shuffle=True))),
    "a stream": Project(with_loader(lambda: DataLoader(Stream(), 4))),
}


@pytest.mark.parametrize("name", PROJECTS)
def test_no_finished_step_is_lost(name):
    whole = PROJECTS[name].fit("whole", **NO_VALIDATION)
    cut, saved = fit_through_failures(PROJECTS[name], "on_after_backward", 3, **NO_VALIDATION)
    assert saved == [2, 4, 6, 8, 10, 12, 14]
    assert_same_module(whole, cut)


def test_a_failure_among_micro_batches_goes_back_to_the_start_of_their_step():
    options = NO_VALIDATION | {"accumulate_grad_batches": 2, "max_epochs": 2}
    whole = Project(Restless).fit("whole", **options)
    cut, saved = fit_through_failures(Project(Restless), "on_after_backward", 4, **options)
    assert saved == [2, 5, 7]
    assert_same_module(whole, cut)


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_validation_end"])
def test_a_failure_in_validation_keeps_the_step_before_it(hook):
    project = Project(Restless, lambda: {"callbacks": [EarlyStopping("val_loss", patience=2, min_delta=9)]})
    options = {"ema": {"decay": 0.9}, "max_epochs": 5}
    whole = project.fit("whole", **options)
    cut, saved = fit_through_failures(project, hook, 3 if "batch" in hook else 2, **options)
    assert saved == [10, 15]
    assert_same_module(whole, cut)


def test_a_failure_in_the_dataset_is_saved_too():
    fails_at = [11]

    class Failing(Noisy):
        def __getitem__(self, index):
            if index in fails_at:
                raise Fault
            return super().__getitem__(index)

    project = Project(with_loader(lambda: DataLoader(Failing(), 4)))
    with pytest.raises(Fault):
        project.fit("run")
    assert batches_saved("run") == 2
    fails_at.clear()
    assert_same_module(project.fit("whole"), project.fit("run"))


class HalfUpdating(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure()
        for number, weight in enumerate(self.param_groups[0]["params"]):
            self.state[weight]["steps"] = self.state[weight].get("steps", 0) + 1
            if self.state[weight]["steps"] == 3 and number == 1:
                raise Fault
        return loss


class WithTeacher(Net):
    """Moves a second network's weights through ``.data`` in its forward pass."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data.mul_(0.9)
        return super().training_step(batch, batch_idx)


def changing(make, change):
    """A Net that holds ``make()``, and calls ``change`` on that in the forward pass of its third step."""

    class Changing(Net):
        def __init__(self):
            super().__init__()
            self.held = make()

        def training_step(self, batch, batch_idx):
            if self.global_step == 2:
                change(self.held)
            return super().training_step(batch, batch_idx)

    return Changing


def frozen(*shape, **options):
    return torch.nn.Parameter(torch.ones(*shape, **options), requires_grad=False)


class Unfreezing(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters())

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 2:
            self.trainer.optimizers[0].add_param_group({"params": self.backbone.parameters()})


class AddingGradients(Manual):
    def training_step(self, batch, batch_idx):
        for weight in self.parameters():
            weight.grad = torch.ones_like(weight) + (0 if weight.grad is None else weight.grad)
        self.manual_backward(self.loss(batch))


AFTER_A_CHANGE = {
    "a teacher has moved": WithTeacher,
    "a library's object": changing(lambda: torch.quasirandom.SobolEngine(2), lambda held: held.draw(1)),
    "one number of a large tensor": changing(lambda: torch.ones(1 << 19), lambda held: held.data[77:78].zero_()),
    "one number of a large array": changing(lambda: np.ones(1 << 18), lambda held: held.put(77, 0)),
    "one item of a long dict": changing(lambda: {n: [0] for n in range(200)}, lambda held: held[100].append(1)),
    "a weight with the same norm": changing(lambda: frozen(4), lambda held: held.data[:1].neg_()),
    "a frozen base": changing(lambda: frozen(1 << 18), lambda held: held.data[7:8].zero_()),
    "a new group of parameters": Unfreezing,
    "a gradient added out of place": AddingGradients,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn, torch.complex64, torch.int8])
def test_frozen_weights_of_any_kind_are_no_obstacle(dtype):
    module = changing(torch.inference_mode()(lambda: frozen(3, dtype=dtype)), lambda held: None)
    with pytest.raises(Fault):
        failing(Project(module), "on_after_backward", 3).fit("run", **NO_VALIDATION)
    assert batches_saved("run") == 2


@pytest.mark.parametrize(
    ("module", "hook"),
    [
        (type("Half", (Net,), {"configure_optimizers": lambda self: HalfUpdating(self.parameters())}), "on_fit_end"),
        (Net, "on_train_batch_end"),
        *((module, "on_after_backward") for module in AFTER_A_CHANGE.values()),
    ],
    ids=["inside the update", "among the hooks after it", *AFTER_A_CHANGE],
)
def test_a_state_that_is_no_finished_steps_is_not_saved(module, hook, capsys):
    with pytest.raises(Fault):
        failing(Project(module), hook, 3).fit("run", **NO_VALIDATION)
    assert batches_saved("run") is None
    assert "the last checkpoint stands" in capsys.readouterr().err


def test_the_same_trainer_goes_on_after_a_failure():
    whole = Project(Restless).fit("whole")
    trainers = []
    project = failing(Project(Restless), "on_after_backward", 8)
    project.before_fit = lambda trainer, module: trainers.append((trainer, module))
    with pytest.raises(Fault):
        project.fit("run")
    ((trainer, module),) = trainers
    trainer.fit(module)
    assert_same_module(whole, trainer)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_out_of_memory_names_the_cure(error):
    with pytest.raises(type(error)) as raised:
        failing(Project(), "on_before_backward", 3, error).fit("run")
    assert "Halve the batch size" in raised.value.__notes__[0]
    heartbeat = json.loads(Path("run/heartbeat.json").read_text())
    assert (heartbeat["state"], heartbeat["step"]) == ("failed", 2)
    assert "accumulate_grad_batches" in heartbeat["error"]
    assert batches_saved("run") == 2
