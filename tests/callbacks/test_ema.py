"""The averaged weights, and early stopping."""

import pytest
import torch
from lightning import Callback

from litrig import workflows
from tests.projects import At, TheirModule, assert_same_weights, crash, fit_theirs, gpt_args, history, last_checkpoint
from tests.stock import Crash

EMA = {"ema": {"decay": 0.6}, "val_check_interval": 4}


class Watcher(Callback):
    def __init__(self):
        self.raw, self.validated = [], {}

    def on_train_start(self, trainer, module):
        self.raw.append(module.net[0].weight.detach().clone())

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == len(self.raw):
            self.on_train_start(trainer, module)

    def on_validation_batch_start(self, trainer, module, *_):
        self.validated[trainer.global_step] = module.net[0].weight.detach().clone()


def test_the_average_follows_its_formula_serves_validation_and_leaves_training_alone():
    watcher = Watcher()
    fit_theirs("run", watcher, **EMA)
    fit_theirs("plain", val_check_interval=4)
    averages = watcher.raw[:1]
    for step, raw in enumerate(watcher.raw[1:], start=1):
        kept = min(0.6, (1 + step) / (10 + step))
        averages.append(kept * averages[-1] + (1 - kept) * raw)
    torch.testing.assert_close(watcher.validated, {step: averages[step] for step in (0, 4, 8, 12, 15)})
    saved = last_checkpoint("run")
    torch.testing.assert_close(saved["state_dict"], last_checkpoint("plain")["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(workflows.load("run/checkpoints/last.ckpt", TheirModule).net[0].weight, averages[-1])


@pytest.mark.parametrize("hook", ["on_after_backward", "on_validation_batch_start", "on_validation_end"])
def test_it_is_exact_across_a_stop_a_kill_and_an_extension(hook):
    options = {**EMA, "checkpoint": {"every_n_steps": 3}}
    fit_theirs("whole", max_steps=14, **options)
    assert fit_theirs("run", At(hook, 4), max_steps=9, **options)[1] == 143
    with pytest.raises(Crash):
        fit_theirs("run", At(hook, 8, action=crash), max_steps=9, **options)
    fit_theirs("run", max_steps=9, **options)
    fit_theirs("run", max_steps=14, **options)
    assert "ema_state_dict" in last_checkpoint("run")
    assert_same_weights("whole", "run")


def test_every_verb_uses_the_average_of_tied_weights(litrig, tokens):
    args = gpt_args(tokens, "run", "--model.form=gpt2", "--ema.decay=0.9")
    litrig(*args)
    best = last_checkpoint("run", "best.ckpt")
    assert not torch.equal(best["state_dict"]["net.head.weight"], best["ema_state_dict"]["net.head.weight"])
    assert workflows.validate("run")["val/loss"] == pytest.approx(dict(history("run", "val/loss"))[best["global_step"]])
    torch.testing.assert_close(workflows.load(workflows.export("run", "out")).state_dict(), best["ema_state_dict"])
    assert "ema: [0.9, 10.0] -> [0.5, 10.0]" in litrig(*args, "--ema.decay=0.5", status=2)


def test_early_stopping_counts_validations_and_takes_a_new_patience(litrig, tokens):
    args = gpt_args(tokens, "run", "--early_stopping.min_delta=10", steps=100)
    assert "Stopped early at step 15" in litrig(*args, "--early_stopping.patience=2")
    printed = litrig(*args, "--early_stopping.patience=2")
    assert "already finished" in printed and "It stopped early" in printed
    assert "Stopped early at step 25" in litrig(*args, "--early_stopping.patience=4", "--trainer.max_steps=101")


@pytest.mark.parametrize(
    ("monitor", "message"), [("val/accuracy", "Give --early_stopping.mode"), ("val_loss", "not logged")]
)
def test_early_stopping_names_a_doubtful_monitor(litrig, tokens, monitor, message):
    args = gpt_args(tokens, "run", "--early_stopping.patience=1", f"--early_stopping.monitor={monitor}")
    assert message in litrig(*args, status=2)
