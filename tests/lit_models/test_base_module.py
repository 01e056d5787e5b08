import math
import sys

import lightning
import pytest
import torch
from torch.overrides import TorchFunctionMode

from litrig import workflows
from litrig.core import UserError
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT
from litrig.lit_models.language.metrics import TokenMetrics
from litrig.lit_models.optim.muon import MuonWithAdamW
from litrig.workflows.training.precision import best_precision
from tests.projects import At, history


def fit(tokens, model=None, data=None, callbacks=(), **options):
    lightning.seed_everything(0, verbose=False)
    datamodule = TokenFiles(tokens, **{"context": 16, "batch_size": 8, **(data or {})})
    module = GPT(**datamodule.model_settings, **{"layers": 1, "heads": 2, "width": 64, **(model or {})})
    length = {} if "max_epochs" in options else {"max_steps": 4}
    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, enable_checkpointing=False, callbacks=list(callbacks), **(length | options)
    )
    trainer.fit(module, datamodule)
    return trainer


class Rates(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.7, 0.4, 0.1]),
        ({"schedule": "cosine", "warmup_ratio": 1 / 3}, [0.5, 1, 1, 0.775, 0.325, 0.1]),
        ({"schedule": "linear", "warmup_steps": 0, "schedule_steps": 4}, [1, 0.7, 0.4, 0.1, 0.1, 0.1]),
    ],
)
def test_schedule(tokens, settings, expected):
    rates = Rates()
    fit(tokens, {"lr": 0.001, **settings}, callbacks=[rates], max_steps=6, accumulate_grad_batches=3)
    assert [1000 * rate for rate in rates.seen] == pytest.approx(expected)


def test_an_epoch_is_whole_steps_and_sets_the_schedule(tokens):
    rates = Rates()
    trainer = fit(tokens, {"lr": 0.001}, callbacks=[rates], max_epochs=2, accumulate_grad_batches=4)
    assert len(trainer.datamodule.windows("train")) == 119
    assert len(rates.seen) == 2 * math.ceil(119 / 32)
    assert rates.seen[-1] == pytest.approx(0.0001)
    assert rates.seen[-2] > 0.0001


def test_an_endless_run_needs_a_schedule_length(tokens):
    with pytest.raises(UserError, match="schedule needs a length"):
        fit(tokens, max_epochs=-1)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "muon"])
def test_one_optimizer_with_no_decay_on_norms_and_biases(tokens, optimizer):
    trainer = fit(tokens, {"optimizer": optimizer})
    (built,) = trainer.optimizers
    assert type(built).__name__ == {"adamw": "AdamW", "adamw8bit": "AdamW8bit", "muon": "MuonWithAdamW"}[optimizer]
    groups = {id(parameter): group for group in built.param_groups for parameter in group["params"]}
    for name, parameter in trainer.lightning_module.named_parameters():
        group = groups.pop(id(parameter))
        assert group["weight_decay"] == (0 if "norm" in name or "bias" in name else 0.1)
        assert group.get("muon", False) == (optimizer == "muon" and "blocks" in name and parameter.ndim == 2)
    assert not groups


def test_8bit_falls_back_loudly(tokens, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "bitsandbytes.optim", None)
    assert type(fit(tokens, {"optimizer": "adamw8bit"}).optimizers[0]) is torch.optim.AdamW
    assert "WARNING: bitsandbytes' 8-bit AdamW cannot run here" in capsys.readouterr().err


def test_muon_agrees_with_torchs_two_optimizers():
    start = [torch.randn(shape) for shape in ((8, 24), (24, 8), (24, 8), (5,))]
    ours, theirs = ([torch.nn.Parameter(tensor.clone()) for tensor in start] for _ in range(2))
    common = {"lr": 0.01, "weight_decay": 0.1}
    groups = [{"params": ours[:3], "muon": True, **common}, {"params": ours[3:], **common}]
    optimizers = [
        MuonWithAdamW(groups, (0.9, 0.999), 1e-8, momentum=0.95, fused=True),
        torch.optim.Muon(theirs[:3], adjust_lr_fn="match_rms_adamw", **common),
        torch.optim.AdamW(theirs[3:], **common),
    ]
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[3], theirs[3])
    for before, mine, other in zip(start[:3], ours, theirs, strict=False):
        # torch's iteration runs in bf16, with its 8 bits of precision.
        assert (mine - other).norm() < 0.03 * (other - before).norm()


def test_accumulation_and_tokens_per_step_keep_the_gradient(tokens):
    gradients = []

    def record(trainer):
        gradients.append([parameter.grad.clone() for parameter in trainer.lightning_module.parameters()])

    for data, window in (
        ({"batch_size": 12}, 1),
        ({"batch_size": 4}, 3),
        ({"batch_size": 2, "tokens_per_step": 192}, 1),
    ):
        probe = At("on_before_optimizer_step", 0, action=record)
        fit(tokens, data=data, callbacks=[probe], accumulate_grad_batches=window, max_steps=1)
    torch.testing.assert_close(gradients[0], gradients[1])
    torch.testing.assert_close(gradients[0], gradients[2])


@pytest.mark.parametrize(("precision", "fused"), [("32-true", True), ("bf16-mixed", True), ("16-mixed", False)])
def test_clipping_under_every_precision(tokens, precision, fused):
    from lightning.pytorch.plugins import MixedPrecision

    norms = []

    def record(trainer):
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in trainer.lightning_module.parameters()]).item())

    # Lightning itself would turn fp16 into bf16 on a CPU.
    fp16 = {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 128))}
    options = fp16 if precision == "16-mixed" else {"precision": precision}
    trainer = fit(tokens, {"grad_clip": 0.01}, callbacks=[At("on_train_batch_end", 1, action=record)], **options)
    assert norms == [pytest.approx(0.01, rel=1e-3)]
    assert bool(trainer.optimizers[0].param_groups[0]["fused"]) == fused


@pytest.mark.parametrize(
    ("accelerator", "cuda", "bf16", "expected"),
    [
        ("auto", True, True, "bf16-mixed"),
        ("gpu", True, False, "16-mixed"),
        ("cpu", True, True, "32-true"),
        ("auto", False, False, "32-true"),
        ("mps", False, False, "32-true"),
    ],
)
def test_precision_follows_the_hardware(monkeypatch, accelerator, cuda, bf16, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: bf16 or including_emulation)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: cuda)
    assert best_precision(accelerator) == expected


def test_no_value_is_read_back_on_steps_that_log_nothing(tokens):
    data = TokenFiles(tokens, context=16, batch_size=2)
    model = GPT(**data.model_settings, form="modern", layers=1, heads=2, width=16, optimizer="muon", ngram_order=3)
    trainer = workflows.trainer(
        "run", max_steps=12, log_every_n_steps=5, accumulate_grad_batches=2, limit_val_batches=0, accelerator="cpu"
    )
    steps = set()

    class ReadBacks(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "nonzero"):
                steps.add(trainer.global_step)
            return function(*args, **(kwargs or {}))

    with ReadBacks():
        trainer.fit(model, data)
    # A logged step reads its gradient norm while global_step still names the step before.
    assert steps - {0} == {4, 5, 9, 10, 11, 12}
    assert history("run") == [(5,), (10,), (12,)]


@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_validation_scores_every_token_once(tokens, batch_size):
    trainer = fit(tokens, data={"batch_size": batch_size, "fit_val_tokens": 32})
    model, data = trainer.lightning_module.eval(), trainer.datamodule
    (result,) = trainer.validate(model, data, verbose=False)
    ids = torch.from_numpy(data.windows("val").shards[0].map().astype("int64"))
    logits = torch.cat([model(window[None])[0] for window in ids[:-1].split(16)])
    loss = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    assert len(ids) % 16 != 1
    assert result == pytest.approx(
        {
            "val/loss": loss,
            "val/perplexity": math.exp(loss),
            "val/accuracy": (logits.argmax(-1) == ids[1:]).float().mean().item(),
            "val/bits_per_byte": loss / math.log(2),
        },
        rel=1e-5,
    )


def test_a_loss_that_is_not_finite_is_not_averaged_away():
    metric, targets = TokenMetrics(), torch.zeros(1, 2, dtype=torch.long)
    metric.update(torch.tensor([[1.0, math.inf]]), torch.zeros(1, 2, 3), targets)
    metric.update(torch.ones(1, 2), torch.zeros(1, 2, 3), targets)
    assert not metric.compute()["loss"].isfinite()


@pytest.mark.slow
def test_compile_keeps_the_names_and_the_result(tokens):
    plain, compiled = (fit(tokens, {"compile": flag, "eps": 1e-3}).lightning_module for flag in (False, True))
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict())
