"""The recipe of `gpt-books`: its layers, its fused loss and its schedule, and the count model that it races."""

import math

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks import count_model
from litrig import workflows
from litrig.core import UserError
from litrig.lit_models import GPT, TRNTR
from litrig.lit_models.language import losses
from litrig.lit_models.nets.layers import KVCache, ShortConvolution
from litrig.lit_models.optim.schedules import WarmupHoldDecay
from tests.projects import assert_same_weights, gpt_args, history, saved_bytes, signal_at

TINY = {"vocab_size": 23, "context": 12, "heads": 2, "width": 16, "inner": 24}
BOTH = pytest.mark.parametrize("preset", ["gpt-books", "trntr-books"])


def from_preset(preset, **settings):
    own = yaml.safe_load(workflows.presets(preset))["model"]["init_args"]
    return (GPT if preset.startswith("gpt") else TRNTR)(**own | settings)


def with_random_weights(preset, **settings):
    """The recipe starts with zeros that would hide most faults."""
    torch.manual_seed(0)
    module = from_preset(preset, **TINY | settings)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module


def padded_batch():
    ids = torch.randint(23, (3, 13), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids[:, :-1], "targets": ids[:, 1:].masked_fill(ids[:, 1:] < 5, -100)}


@pytest.mark.parametrize("kernel", [1, 3, 20])
def test_the_convolution_equals_torchs(kernel):
    layer, x = ShortConvolution(kernel, 5), torch.randn(2, 12, 5)
    assert torch.equal(layer(x, None), x)
    taps = torch.nn.init.normal_(layer.weight).flip(0).T[:, None]
    torch.testing.assert_close(layer(x, None), x + F.conv1d(F.pad(x.mT, (kernel - 1, 0)), taps, groups=5).mT)


@BOTH
def test_it_is_causal_and_its_cache_changes_nothing(preset):
    module, ids, cache = with_random_weights(preset), torch.randint(23, (2, 12)), KVCache()
    for place in range(1, 12):
        changed = ids.clone()
        changed[:, place] = (ids[:, place] + 1) % 23
        assert torch.equal(module(ids)[:, :place], module(changed)[:, :place])
    pieces = [module.net(piece, cache) for piece in ids.split([1, 4, 3, 1, 3], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), module(ids))
    assert module.generate_ids([1, 2], 30, seed=0) == module.generate_ids([1, 2], 30, seed=0, use_cache=False)


@pytest.mark.parametrize(("preset", "depth"), [("gpt-books", {}), ("trntr-books", {"supervision_steps": 2})])
def test_the_fused_loss_gives_the_plain_values_and_gradients(preset, depth, monkeypatch):
    monkeypatch.setattr(losses, "_rows_at_once", lambda *_: 5)
    results = []
    for fused in (False, True):
        module = with_random_weights(preset, fused_loss=fused, activation_checkpointing=fused, **depth)
        values = module.training_values(padded_batch(), logged=True)
        results.append((values, torch.autograd.grad(3 * values["loss"], list(module.parameters()))))
    torch.testing.assert_close(*results)
    assert all(gradient.any() for gradient in results[1][1])


def test_the_fused_loss_holds_no_logits_and_survives_a_hopeless_target():
    states, weight = torch.randn(4, 100, 8, requires_grad=True), (50 * torch.randn(1000, 8)).requires_grad_()
    targets = torch.randint(1000, (4, 100))
    kept, (loss, _) = saved_bytes(lambda: losses.head_loss(states, weight, targets, with_accuracy=False))
    torch.testing.assert_close(loss, F.cross_entropy((states @ weight.T).flatten(0, 1), targets.flatten()))
    assert loss > 200
    assert kept < targets.numel() * 1000 / 4


def test_the_fused_loss_in_bf16_is_as_near_to_fp32_as_the_plain_one():
    def gradient(fused, is_mixed):
        module = with_random_weights("gpt-books", fused_loss=fused)
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            loss = module.training_values(padded_batch(), logged=False)["loss"]
        return torch.cat([one.flatten() for one in torch.autograd.grad(loss, list(module.parameters()))])

    exact = gradient(False, False)
    assert (gradient(True, True) - exact).norm() < 1.2 * (gradient(False, True) - exact).norm()


def test_the_full_size_preset():
    with torch.device("meta"):
        module = from_preset("gpt-modern-280m", vocab_size=50257, context=1024)
    assert round(sum(weight.numel() for weight in module.parameters()), -7) == 280_000_000
    assert module.net.head.out_features == 50304
    assert [n for n, block in enumerate(module.net.blocks) if block.attention.value_embedding] == [3, 7, 11]


def test_ids_that_only_pad_the_vocabulary_are_never_drawn():
    module = with_random_weights("gpt-books", vocab_multiple=64)
    assert max(module.generate_ids([1], 200, temperature=5, seed=0)) == 22


@pytest.mark.parametrize("name", ["convolution", "value_embeddings_every", "vocab_multiple"])
def test_a_negative_setting_is_refused(name):
    with pytest.raises(UserError, match=f"{name} must"):
        GPT(**TINY, **{name: -1})


@BOTH
def test_it_resumes_exactly_and_exports(litrig, tokens, preset):
    def fit(run_dir, *extra, status=0):
        small = ["--model.width=16", "--model.inner=16", "--data.context=16", "--trainer.max_steps=6"]
        litrig("fit", "--config", preset, "--run_dir", run_dir, f"--data.path={tokens}", *small, *extra, status=status)

    fit("whole")
    fit("run", signal_at("on_after_backward", 3), status=143)
    fit("run")
    assert_same_weights("whole", "run")
    workflows.export("run", "export")
    ids = torch.randint(10, (1, 16))
    assert torch.equal(workflows.load("export")(ids), workflows.load("run")(ids))


def hold_rates(*plans, warmup=4, decay_ratio=0.2):
    """Each plan is a start of the run: the length that it is given, and the step at which it stops."""
    rates, state = [], None
    for length, stop in plans:
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)
        schedule = WarmupHoldDecay(optimizer, length, warmup, decay_ratio, floor=0.0)
        if state:
            schedule.load_state_dict(state)
        while len(rates) < stop:
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step()
        state = schedule.state_dict()
    return rates


def test_the_hold_schedule_by_hand():
    assert hold_rates((10, 10), warmup=2, decay_ratio=0.4) == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert hold_rates((None, 30))[3:] == [1] * 27


def test_a_run_that_is_given_another_length_while_it_holds_is_the_run_of_that_length():
    assert hold_rates((20, 12), (50, 50)) == hold_rates((None, 30), (50, 50)) == hold_rates((50, 50))


def test_a_finished_run_warms_up_again_and_a_shortened_one_decays_from_now():
    assert hold_rates((10, 10), (30, 30), decay_ratio=0.4)[9:14] == pytest.approx([0.25, 0.5, 0.75, 1, 1])
    assert hold_rates((1000, 96), (100, 100))[95:] == pytest.approx([1, 1, 0.75, 0.5, 0.25])


@given(st.data(), st.integers(0, 10), st.sampled_from([0, 0.2, 0.65, 1]))
def test_no_stop_changes_the_rates_of_a_run_whose_length_changes(data, warmup, decay_ratio):
    first = data.draw(st.integers(1, 40))
    change = data.draw(st.integers(1, first))
    second = data.draw(st.integers(change + 1, 60))
    before, after = data.draw(st.integers(0, change)), data.draw(st.integers(change, second))
    options = {"warmup": warmup, "decay_ratio": decay_ratio}
    rates = hold_rates((first, change), (second, second), **options)
    assert all(0 < rate <= 1 for rate in rates)
    assert rates == hold_rates((first, before), (first, change), (second, after), (second, second), **options)


def test_the_command_extends_a_held_run(litrig, tokens):
    hold = ["--model.schedule=hold", "--model.decay_ratio=0.25"]
    litrig(*gpt_args(tokens, "whole", *hold))
    litrig(*gpt_args(tokens, "run", *hold, signal_at("on_after_backward", 3), steps=8), status=143)
    litrig(*gpt_args(tokens, "run", *hold))
    assert_same_weights("whole", "run")
    rates = [rate for _, rate in history("run", "lr")]
    assert rates[1] == rates[9] > rates[10] > rates[11]


def test_a_run_under_another_schedule_is_cooled_down_from_its_present_rate(litrig, tokens):
    litrig(*gpt_args(tokens, "run", signal_at("on_after_backward", 7)), status=143)
    hold = ["--model.schedule=hold", "--model.min_lr_ratio=0", "--model.decay_ratio=1"]
    assert "model.schedule: linear -> hold" in litrig(*gpt_args(tokens, "run", *hold, steps=10), status=2)
    litrig(*gpt_args(tokens, "run", *hold, "--allow_changes", steps=10))
    *_, before, present, last = (rate for _, rate in history("run", "lr"))
    assert 0.7 * before < present < before
    assert last == pytest.approx(present / 2)


def test_the_count_model_gives_a_distribution_after_every_context():
    train = np.random.default_rng(0).choice(5, 300, p=[0.5, 0.3, 0.1, 0.1, 0])
    for context in ([0, 1], [3, 3], [4, 4], [0, 4]):
        found = [count_model.probabilities(train, [*context, token], 3, 5)[-1] for token in range(5)]
        assert min(found) > 0
        assert sum(found) == pytest.approx(1)


def test_the_count_model_comes_near_the_entropy_of_a_markov_chain():
    draw, tokens = np.random.default_rng(0), [0, 0]
    for is_rule in draw.random(40_000) < 0.7:
        tokens.append((tokens[-1] + tokens[-2] + (1 if is_rule else draw.integers(2, 5))) % 4)
    entropy = -0.7 * math.log(0.7) - 0.3 * math.log(0.1)
    assert count_model.loss(tokens[:30_000], tokens[30_000:], 3, 4) == pytest.approx(entropy, abs=0.02)
    assert count_model.loss(tokens[:30_000], tokens[30_000:], 2, 4) > entropy + 0.3
