"""The cases of the sweep: each is a way to use one of Lightning's callbacks, or some arguments of its Trainer."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import callbacks as shipped
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn

from tests.stock import Net, Project, assert_same_module

#: What the sweep leaves out, and why.
NOT_SWEPT = {
    "fast_dev_run": "It saves nothing, so there is nothing to resume. It has a test of its own.",
    "model_registry": "It uploads to Lightning's hosted registry.",
}
CLOCK = SimpleNamespace(seconds=0)


@pytest.fixture
def batch_clock(monkeypatch):
    """Gives Lightning a clock on which a training batch takes one second, and nothing else takes any time."""
    clock = SimpleNamespace(**vars(time) | {"monotonic": lambda: CLOCK.seconds})
    homes = ("callbacks.timer", "callbacks.model_checkpoint", "loops.fit_loop", "loops.training_epoch_loop")
    for home in (*homes, "loops.evaluation_loop"):
        monkeypatch.setattr(f"lightning.pytorch.{home}.time", clock)


class Timed(Net):
    def training_step(self, batch, batch_idx):
        CLOCK.seconds += 1
        return super().training_step(batch, batch_idx)


class NoBatchNorm(Timed):
    def __init__(self, *args):
        super().__init__(*args)
        self.backbone[1] = nn.Identity()


class NoScheduler(Timed):
    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], self.lr, 0.9)


class Unfreezing(shipped.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch:
            self.unfreeze_and_add_param_group(module.backbone[2 - epoch], optimizer)


class EpochAverage(shipped.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


class FindsRateEachEpoch(shipped.LearningRateFinder):
    """The subclass that Lightning's manual shows."""

    def on_fit_start(self, trainer, module):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch in (0, 1):
            self.lr_find(trainer, module)


class FindsSizeEachEpoch(shipped.BatchSizeFinder):
    """The subclass that Lightning's manual shows."""

    def on_fit_start(self, trainer, module):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch in (0, 1):
            self.scale_batch_size(trainer, module)


class Writer(shipped.BasePredictionWriter):
    pass


@dataclass
class Case:
    #: Returns the Trainer's arguments, with new callbacks at each call.
    options: Callable[[], dict]
    module: type = Timed
    #: How the warning before the first step begins.
    obstacle: str | None = None
    #: Whether on the batch clock its hooks and files are the same too, and not only its weights.
    is_exact: bool = True
    #: Whether it draws random numbers, which differ from a stock Trainer's.
    has_draws: bool = False

    def project(self, is_random=True):
        return Project(self.module if is_random else partial(self.module, 0.0, False), self.options)

    def names(self):
        """Returns the arguments that it gives, and the classes of its callbacks with their bases."""
        options = self.options()
        return {*options, *(kind.__name__ for one in options.get("callbacks", []) for kind in type(one).__mro__)}


def callback(kind, *args, trainer=None, case=None, **kwargs):
    return Case(lambda: {"callbacks": [kind(*args, **kwargs)], **(trainer or {})}, **(case or {}))


def arguments(case=None, **options):
    return Case(options.copy, **(case or {}))


def monitors():
    return {
        "callbacks": [
            shipped.LearningRateMonitor(log_momentum=True),
            shipped.DeviceStatsMonitor(cpu_stats=True),
            shipped.ThroughputMonitor(len, window_size=2),
        ],
        "logger": CSVLogger("logs"),
        "log_every_n_steps": 1,
        "enable_autolog_hparams": False,
    }


def displays(*kinds):
    shown = {"enable_progress_bar": True, "enable_model_summary": True}
    return Case(lambda: {"callbacks": [kind() for kind in kinds], **shown})


checkpoint = partial(callback, shipped.ModelCheckpoint)
stopping = partial(callback, shipped.EarlyStopping)
pruning = partial(callback, shipped.ModelPruning, amount=0.2)
swa = partial(callback, shipped.StochasticWeightAveraging, 0.02, swa_epoch_start=2, annealing_epochs=2)
DRAWS = {"has_draws": True}
BY_CLOCK = {"obstacle": "A time limit"}

CASES = {
    "checkpoint top k": checkpoint(monitor="val_loss", mode="max", save_top_k=2, save_last=True),
    "checkpoint steps": checkpoint(every_n_train_steps=2, save_top_k=-1, trainer={"accumulate_grad_batches": 2}),
    "checkpoint steps by metric": checkpoint(monitor="val_loss", every_n_train_steps=2, save_last="link"),
    "checkpoint epochs": checkpoint(every_n_epochs=2, save_weights_only=True, trainer={"enable_checkpointing": True}),
    "checkpoint time": checkpoint(
        train_time_interval=timedelta(seconds=4),
        case={"obstacle": "A ModelCheckpoint has a train_time_interval", "is_exact": False},
    ),
    "checkpoint on exception": checkpoint(monitor="val_loss", save_on_exception=True, save_last=True),
    "exception checkpoint": callback(shipped.OnExceptionCheckpoint, "rescued"),
    "stopping": stopping("val_loss", mode="max", patience=1, trainer={"max_epochs": 9}),
    "stopping in an epoch": stopping("val_loss", mode="max", patience=2, trainer={"val_check_interval": 2}),
    "stopping and min_steps": stopping("val_loss", stopping_threshold=9, trainer={"min_steps": 8}),
    "stopping and min_epochs": stopping(
        "val_loss", stopping_threshold=9, trainer={"min_epochs": 2, "val_check_interval": 2}
    ),
    "backbone": callback(shipped.BackboneFinetuning, 1),
    "finetuning": callback(Unfreezing, case={"module": NoScheduler}),
    "pruning": pruning("l1_unstructured", use_lottery_ticket_hypothesis=False),
    "pruning kept": pruning("l1_unstructured", use_lottery_ticket_hypothesis=False, make_pruning_permanent=False),
    "pruning lottery": pruning("l1_unstructured"),
    "pruning resampled": pruning("random_unstructured", resample_parameters=True, case=DRAWS),
    "pruning in validation": pruning("l1_unstructured", prune_on_train_epoch_end=False),
    "pruning structured": pruning(
        "ln_structured",
        parameter_names=["weight"],
        use_global_unstructured=False,
        pruning_dim=0,
        pruning_norm=1,
        case={"module": NoBatchNorm},
    ),
    "swa batch norm": swa(),
    "swa": swa(case={"module": NoBatchNorm}),
    "swa linear": swa(swa_epoch_start=0.4, annealing_strategy="linear", case={"module": NoScheduler}),
    "averaging": callback(shipped.WeightAveraging),
    "averaging epochs": callback(EpochAverage, use_buffers=False, avg_fn=get_ema_avg_fn(0.5)),
    "ema": callback(shipped.EMAWeightAveraging, decay=0.8, update_every_n_steps=2, update_starting_at_epoch=1),
    "accumulation schedule": callback(shipped.GradientAccumulationScheduler, {0: 2, 1: 1, 2: 3}),
    "rate finder": callback(shipped.LearningRateFinder, 1e-4, 0.1, 15),
    "rate finder each epoch": callback(FindsRateEachEpoch, 1e-4, 0.1, 15),
    "size finder": callback(shipped.BatchSizeFinder, init_val=3, max_trials=2),
    "size finder each epoch": callback(FindsSizeEachEpoch, init_val=3, max_trials=2),
    "timer": callback(shipped.Timer, timedelta(seconds=10), interval="epoch", case=BY_CLOCK),
    "spikes": callback(shipped.SpikeDetection, window=3, rtol=50),
    "monitors": Case(monitors),
    "tqdm": displays(shipped.TQDMProgressBar, shipped.ModelSummary),
    "rich": displays(shipped.RichProgressBar, shipped.RichModelSummary),
    "idle callbacks": Case(lambda: {"callbacks": [Writer(), shipped.LambdaCallback(), shipped.Timer()]}),
    "max_steps": arguments(max_steps=8, max_epochs=-1),
    "max_steps at an epoch's end": arguments(max_steps=10, num_sanity_val_steps=0),
    "max_time": arguments(max_time={"seconds": 7}, case=BY_CLOCK),
    "validation by batches": arguments(val_check_interval=2, num_sanity_val_steps=-1),
    "validation by fraction": arguments(val_check_interval=0.5, check_val_every_n_epoch=2),
    "validation across epochs": arguments(val_check_interval=4, check_val_every_n_epoch=None),
    "validation longer than an epoch": arguments(val_check_interval=7, check_val_every_n_epoch=None),
    "validation within a step": arguments(val_check_interval=3, accumulate_grad_batches=2),
    "validation by time": arguments(
        val_check_interval={"seconds": 3},
        case={"obstacle": "val_check_interval is a time", "is_exact": False},
    ),
    "no validation": arguments(limit_val_batches=0, limit_test_batches=1, limit_predict_batches=1),
    "limits": arguments(limit_train_batches=3, limit_val_batches=1),
    "fractions": arguments(limit_train_batches=0.5, limit_val_batches=0.5, inference_mode=False),
    "overfit": arguments(overfit_batches=2),
    "overfit a fraction": arguments(overfit_batches=0.6),
    "short last window": arguments(accumulate_grad_batches=3, gradient_clip_val=0.1),
    "clip by value": arguments(gradient_clip_val=0.01, gradient_clip_algorithm="value", detect_anomaly=True),
    "bf16-mixed": arguments(precision="bf16-mixed"),
    "bf16-true": arguments(precision="bf16-true"),
    "64-true": arguments(precision="64-true"),
    "loss scaling": Case(
        lambda: {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))]}
    ),
    "async writes": Case(lambda: {"plugins": [AsyncCheckpointIO()]}),
    "reload": arguments(reload_dataloaders_every_n_epochs=2, use_distributed_sampler=False),
    "profiler": arguments(profiler="simple", default_root_dir="elsewhere"),
    "barebones": arguments(barebones=True),
    "one device": arguments(
        accelerator="cpu",
        strategy="auto",
        devices=1,
        num_nodes=1,
        sync_batchnorm=False,
        deterministic=True,
        benchmark=False,
    ),
}


def assert_same_outcome(whole, cut, with_files=True):
    """Checks the weights, and what Lightning's callbacks have to show for the run."""
    assert_same_module(whole, cut)
    for expected, actual in zip(whole.callbacks, cut.callbacks, strict=True):
        if isinstance(expected, shipped.EarlyStopping):
            assert actual.state_dict() == expected.state_dict()
        elif isinstance(expected, shipped.SpikeDetection):
            assert actual.running_mean.compute() == expected.running_mean.compute()
        elif isinstance(expected, shipped.ModelCheckpoint):
            assert actual.best_model_score == expected.best_model_score
            torch.testing.assert_close(_best_weights(actual), _best_weights(expected), rtol=0, atol=0)
            # One that saves on an exception also saves at each stop.
            assert not with_files or expected.save_on_exception or _files(actual) == _files(expected)


def _best_weights(saver):
    return torch.load(saver.best_model_path)["state_dict"] if saver.best_model_path else {}


def _files(saver):
    return sorted(path.name for path in Path(saver.dirpath).glob("*"))
