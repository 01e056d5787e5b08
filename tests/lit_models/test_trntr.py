"""The recursive model."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.nn import functional as F

from litrig import workflows
from litrig.lit_models import TRNTR
from tests.inputs import synthetic_text
from tests.projects import saved_bytes, telemetry

TINY = {"vocab_size": 20, "context": 12, "width": 16, "heads": 2, "inner": 24}


def batch_of(rows=2):
    ids = torch.randint(20, (rows, 13))
    return {"input_ids": ids[:, :-1], "targets": ids[:, 1:]}


def plain_f(net, x):
    def norm(values):
        return values / (values.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    def rotated(values):
        turns = torch.polar(torch.ones(1), torch.arange(12)[:, None] * 10_000 ** -(torch.arange(4) / 4))
        turned = torch.complex(values[..., :4], values[..., 4:]) * turns
        return torch.cat([turned.real, turned.imag], -1)

    for block in net.blocks:
        query, key, value = (x @ block.attention.qkv.weight.T).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        scores = rotated(query) @ rotated(key).mT / math.sqrt(8) + torch.full((12, 12), -torch.inf).triu(1)
        x = norm(x + (scores.softmax(-1) @ value).transpose(1, 2).flatten(2) @ block.attention.out.weight.T)
        gate, up = (x @ block.gate_and_up.weight.T).chunk(2, -1)
        x = norm(x + (F.silu(gate) * up) @ block.down.weight.T)
    return x


@pytest.mark.parametrize(("cycles", "latent_steps", "steps"), [(1, 1, 1), (2, 2, 2), (3, 1, 3)])
def test_it_equals_a_plainly_written_recursion(cycles, latent_steps, steps):
    module, batch = TRNTR(cycles=cycles, latent_steps=latent_steps, supervision_steps=steps, **TINY), batch_of()
    net, losses, weights = module.net, [], list(module.parameters())
    x, y, z = net.embedding(batch["input_ids"]), net.y_start, net.z_start
    for _ in range(steps):
        for _ in range(cycles):
            y, z = y.detach(), z.detach()
            for _ in range(latent_steps):
                z = plain_f(net, z + y + x)
            y = plain_f(net, y + z)
        losses.append(F.cross_entropy(net.head(y).flatten(0, 1), batch["targets"].flatten()))
    values, expected = module.training_values(batch, True), sum(losses) / steps
    torch.testing.assert_close([values[f"supervision_loss/{n + 1}"] for n in range(steps)], losses)
    torch.testing.assert_close(module(batch["input_ids"]), net.head(y))
    torch.testing.assert_close(torch.autograd.grad(values["loss"], weights), torch.autograd.grad(expected, weights))


def test_no_recursion_is_f_applied_once():
    module, ids = TRNTR(recursion=False, **TINY), batch_of()["input_ids"]
    torch.testing.assert_close(module(ids), module.net.head(plain_f(module.net, module.net.embedding(ids))))


@pytest.mark.parametrize(("preset", "depth"), [("7m", {}), ("7m", {"cycles": 5}), ("7m-no-recursion", {})])
def test_the_parameter_count(preset, depth):
    config = yaml.safe_load(workflows.presets(f"trntr-{preset}"))
    data = config["data"]["init_args"]
    module = TRNTR(vocab_size=data["vocab_size"], context=data["context"], **config["model"]["init_args"] | depth)
    assert sum(weight.numel() for weight in module.parameters()) == 6_684_672


def test_activation_memory_does_not_grow_with_the_cycles():
    def kept(**depth):
        return saved_bytes(lambda: TRNTR(**depth, **TINY).training_values(batch_of(), False))[0]

    assert kept(cycles=2) == kept(cycles=6) < kept(cycles=2, latent_steps=3)


def test_under_autocast_the_blocks_get_gradients():
    module = TRNTR(**TINY)
    with torch.autocast("cpu", torch.bfloat16):
        loss = module.training_values(batch_of(), False)["loss"]
    loss.backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in module.parameters())


def test_a_token_changes_no_earlier_logit():
    module, ids = TRNTR(**TINY), batch_of()["input_ids"]
    changed = ids.clone()
    changed[:, 7] = (ids[:, 7] + 1) % 20
    assert torch.equal(module(ids)[:, :7], module(changed)[:, :7])
    assert not torch.equal(module(ids)[:, 8], module(changed)[:, 8])


def test_cached_generation_equals_uncached_past_the_context():
    module = TRNTR(**TINY)
    assert module.generate_ids([1, 2], 40, seed=0) == module.generate_ids([1, 2], 40, seed=0, use_cache=False)


def test_random_tokens_stay_at_the_log_of_the_vocabulary():
    Path("random").mkdir()
    for seed, (split, size) in enumerate({"train": 100_000, "val": 8000}.items()):
        np.save(f"random/{split}.npy", np.random.default_rng(seed).integers(16, size=size))
    data = {"path": "random", "vocab_size": 16, "context": 16, "batch_size": 16}
    workflows.fit("trntr-demo", "run", model={"width": 16, "inner": 16}, data=data, trainer={"max_steps": 150})
    assert math.log(16) - 0.005 < workflows.validate("run")["val/loss"] < math.log(16) + 0.03


@pytest.mark.slow
def test_from_raw_text_to_another_depth(litrig):
    Path("play.txt").write_text(synthetic_text(20_000))
    fit = ["fit", "--config=trntr-demo", "--data.path=play.txt", "--data.context=16", "--run_dir=run"]
    assert "Training the BPE" in litrig(*fit, "--trainer.max_steps=10")
    assert "Training the BPE" not in litrig(*fit, "--trainer.max_steps=20")
    assert {"train/supervision_loss/1", "train/supervision_loss/2"} <= telemetry("run")[-1].keys()
    usual, shallow = workflows.validate("run"), workflows.validate("run", model={"cycles": 1, "supervision_steps": 1})
    assert len({usual["val/loss"], shallow["val/loss"], workflows.test("run")["test/loss"]}) == 3
    generate = ["generate", "run", "--seed=0", "--max_new_tokens=200"]
    assert (
        litrig(*generate) == litrig(*generate, "--cycles=2") != litrig(*generate, "--cycles=1", "--supervision_steps=1")
    )
    Path("play.txt").write_text(synthetic_text(20_000, seed=1))
    assert "Training the BPE" in litrig(*fit, "--trainer.max_steps=30", status=2)
