"""Losses that are not finite, and losses that jump."""

import math
import random
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from litrig import workflows
from litrig.callbacks.faults.spikes import Spikes
from litrig.core import RunError
from tests.projects import last_checkpoint, telemetry
from tests.stock import Net, Project, assert_same_module


def spoiled(steps, spoil):
    """A Net whose loss, at these steps from 1, is ``spoil(module, batch)``."""

    def training_step(self, batch, batch_idx):
        return spoil(self, batch) if self.global_step + 1 in steps else self.loss(batch)

    return type("Net", (Net,), {"training_step": training_step})


def nan_input(module, batch):
    return module.loss(batch * math.nan)


def nan_gradient(module, batch):
    return module.loss(batch) + (0 * module.head.bias.sum()).sqrt()


def marked(run_dir, name):
    return [step for row in telemetry(run_dir) for step in row.get(name, [])]


@pytest.mark.parametrize(("spoil", "what"), [(nan_input, "loss"), (nan_gradient, "gradient")])
def test_the_message_names_the_step_that_went_wrong(spoil, what):
    with pytest.raises(RunError, match=rf"The {what} of step 7 was not finite.*skip_nan_updates"):
        Project(spoiled({7}, spoil)).fit("run")
    assert last_checkpoint("run")["global_step"] == 5


def test_a_bad_gradient_in_a_large_table_alone_is_never_saved():
    class WithTable(spoiled({7}, lambda module, batch: module.loss(batch) + (0 * module.table.weight[0, 0]).sqrt())):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(1 << 15, 16)

    with pytest.raises(RunError, match="not finite"):
        Project(WithTable).fit("run")
    assert last_checkpoint("run")["global_step"] == 5


@pytest.mark.parametrize("clipping", ["norm", "value"])
def test_skipped_updates_are_logged_and_the_same_on_resume(clipping, capsys):
    options = {"checkpoint": {"skip_nan_updates": 2}, "gradient_clip_val": 0.01, "gradient_clip_algorithm": clipping}
    project = Project(spoiled({3, 9}, nan_input), lambda: options)
    whole = project.fit("whole")
    assert all(value.isfinite().all() for value in whole.lightning_module.state_dict().values())
    assert {int(state["step"]) for state in whole.optimizers[0].state.values()} == {13}
    assert whole.gradient_clip_val == 0.01
    assert marked("whole", "skipped_at") == [3, 9]
    assert "step 9 is not finite, so its update is skipped (2 of 2)" in capsys.readouterr().err
    assert_same_module(whole, project.fit_in_pieces("on_train_batch_end", 3)[0])


def test_the_limit_on_skipped_updates_counts_over_all_starts_and_can_be_raised():
    project = Project(spoiled({3, 9}, nan_input))
    for _ in range(2):
        with pytest.raises(RunError, match=r"step 9 is not finite.*is used up"):
            project.fit("run", checkpoint={"skip_nan_updates": 1})
        assert last_checkpoint("run")["global_step"] == 8
    more = {"checkpoint": {"skip_nan_updates": 2}}
    assert_same_module(project.fit("whole", **more), project.fit("run", **more))


def fp16():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))]}


def test_an_fp16_overflow_is_left_to_the_scaler():
    project = Project(spoiled({4}, lambda module, batch: module.loss(batch) * math.inf), fp16)
    whole = project.fit("whole", log_every_n_steps=1)
    assert whole.global_step == 15
    assert whole.precision_plugin.scaler.get_scale() == 32
    assert_same_module(whole, project.fit_in_pieces("on_train_batch_end", 4)[0])


def test_a_run_that_overflows_at_every_step_ends():
    project = Project(spoiled(range(99), lambda module, batch: module.loss(batch) * math.inf), fp16)
    with pytest.raises(RunError, match="every update overflows in fp16"):
        project.fit("run", max_epochs=8)


def test_a_jump_is_reported_and_the_checkpoint_before_it_kept(capsys):
    project = Project(spoiled({12}, lambda module, batch: module.loss(batch) + 40))
    project.fit("run", max_epochs=5, limit_val_batches=0, checkpoint={"every_n_steps": 3, "keep_last": 1})
    printed = capsys.readouterr().err
    assert printed.count("The loss jumped") == 1
    assert "at step 12" in printed
    assert "before-spike-step-00000009.ckpt" in printed
    assert last_checkpoint("run", "before-spike-step-00000009.ckpt")["global_step"] == 9
    assert marked("run", "spike_at") == [12]
    page = Path(workflows.report(["run"])).read_text(encoding="utf-8")
    assert "The loss jumped at step 12" in page
    assert 'id="spike"' in page


@pytest.mark.parametrize(
    "loss_at",
    [
        lambda step, draw: 3 + draw.gauss(0, 0.3),
        lambda step, draw: 10 / step**0.5 * draw.lognormvariate(0, 0.3),
        lambda step, draw: draw.gauss(0, 1),
        lambda step, draw: 2.3 if step < 9 else draw.expovariate(50),
    ],
    ids=["flat", "falling", "around zero", "nearly solved"],
)
def test_ordinary_noise_is_no_jump(loss_at):
    draw = random.Random(0)
    assert Spikes().find({step: loss_at(step, draw) for step in range(1, 3000)}) == []
