"""One gradient for a step, in subclasses of our models. The contract has the models themselves."""

import copy
import math

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from litrig.datamodules import TrainLoader
from litrig.lit_models import GPT

IDS = torch.randint(20, (4, 9), generator=torch.Generator().manual_seed(0))
#: With 0, 2, 4 and 6 targets.
PADDED = [
    {"input_ids": row[:-1], "targets": row[1:].masked_fill(torch.arange(8) >= 2 * n, -100)} for n, row in enumerate(IDS)
]
WARNING = "could not foresee"


class WithAStartHook(GPT):
    def on_train_start(self):
        self.began = True


class Shifts(GPT):
    def training_values(self, batch, logged):
        ids = batch["ids"]
        return super().training_values({"input_ids": ids[:, :-1], "targets": ids[:, 1:]}, logged)


class Masks(GPT):
    def training_values(self, batch, logged):
        targets = batch["targets"]
        return super().training_values({**batch, "targets": targets.masked_fill(targets < 8, -100)}, logged)


class MasksAndCounts(Masks):
    def count_targets(self, batch):
        return {"loss": (batch["targets"] >= 8).sum()}


class MasksInAHook(GPT):
    def on_train_batch_start(self, batch, batch_idx):
        batch["targets"] = batch["targets"].masked_fill(batch["targets"] < 8, -100)


def one_step(kind, samples, window, is_our_loader=True, **settings):
    """Returns the gradient, the logged loss and accuracy, and the module."""
    torch.manual_seed(0)
    module, gradients = kind(vocab_size=20, context=8, layers=1, heads=2, width=16, **settings), []

    def keep(*_):
        gradients.extend(weight.grad.flatten().clone() for weight in module.parameters())

    callbacks = [lightning.pytorch.callbacks.LambdaCallback(on_before_optimizer_step=keep)]
    options = {"max_steps": 1, "limit_val_batches": 0, "logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", accumulate_grad_batches=window, callbacks=callbacks, **options)
    size = 4 // window
    trainer.fit(module, TrainLoader(samples, trainer, size) if is_our_loader else DataLoader(samples, size))
    return torch.cat(gradients), [trainer.callback_metrics[f"train/{name}"] for name in ("loss", "accuracy")], module


@pytest.mark.parametrize(
    ("kind", "samples", "settings"),
    [
        (GPT, PADDED, {}),
        (GPT, PADDED, {"fused_loss": True}),
        (WithAStartHook, PADDED, {}),
        (MasksAndCounts, PADDED, {}),
        (Shifts, [{"ids": row} for row in IDS], {}),
    ],
)
def test_the_gradient_and_the_logged_values_are_those_of_the_whole_batch(kind, samples, settings, capsys):
    whole, divided = (one_step(kind, samples, window, **settings) for window in (1, 4))
    torch.testing.assert_close(divided[:2], whole[:2])
    assert math.isfinite(whole[1][0])
    assert WARNING not in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "is_our_loader"), [(GPT, False), (Masks, True), (MasksInAHook, True)])
def test_counts_that_cannot_be_foreseen_get_one_warning(kind, is_our_loader, capsys):
    one_step(kind, PADDED, 4, is_our_loader)
    assert capsys.readouterr().err.count(WARNING) == 1


def test_a_copy_of_a_trained_module_takes_no_trainer_along():
    module, copied = one_step(GPT, PADDED, 4)[2], {}
    copy.deepcopy(module, copied)
    assert id(module.trainer) not in copied
