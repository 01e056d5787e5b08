"""The CUDA path, through the Python API alone. Each test also has a twin on the CPU, so that it cannot rot unseen."""

import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks.full_size import PRESETS, build
from litrig import workflows
from litrig.core import Stopped
from tests.processes import ROOT
from tests.projects import At, assert_same_weights, history, last_checkpoint
from tests.stock import Net, Noisy, Project, with_loader

# cuBLAS reads this when it starts, and is deterministic only with it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])
pytestmark = pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), CUDA])


@pytest.fixture
def fit(tmp_path, device):
    """Trains a tiny form of a preset for six steps; returns the Trainer."""
    folders = (tmp_path / f"data-{number}" for number in range(10))

    def run(preset, run_dir, *callbacks, model=None, **options):
        lightning.seed_everything(0, verbose=False)
        module, data, own = build(preset, next(folders), tiny=True)
        module = type(module)(**{**module.hparams, "dropout": 0.1, **(model or {})})
        if device == "cpu" and options.get("precision") == "16-mixed":  # Lightning would turn it into bf16
            scaler = torch.amp.GradScaler("cpu")
            options["plugins"] = lightning.pytorch.plugins.MixedPrecision(options.pop("precision"), "cpu", scaler)
        options |= {"accelerator": device, "devices": 1, "max_steps": 6, "limit_val_batches": 0, "log_every_n_steps": 1}
        trainer = workflows.trainer(run_dir, callbacks=list(callbacks), **own, **options)
        trainer.fit(module, data)
        return trainer

    yield run
    torch.use_deterministic_algorithms(False)


def losses(run_dir):
    return [loss for _, loss in history(run_dir, "train/loss")]


@pytest.mark.parametrize("preset", PRESETS)
def test_bf16_resumes_exactly_in_deterministic_mode(fit, preset):
    options = {"precision": "bf16-mixed", "deterministic": True}
    fit(preset, "whole", **options)
    with pytest.raises(Stopped):
        fit(preset, "run", At("on_after_backward", 2), **options)
    fit(preset, "run", **options)
    assert all(map(math.isfinite, losses("run")))
    assert_same_weights("whole", "run")


def test_fp16_saves_its_scaler_and_resumes_exactly(fit):
    options = {"precision": "16-mixed", "deterministic": True}
    fit("gpt2-124m", "whole", **options)
    with pytest.raises(Stopped):
        fit("gpt2-124m", "run", At("on_after_backward", 2), **options)
    fit("gpt2-124m", "run", **options)
    assert_same_weights("whole", "run")
    assert last_checkpoint("run")["MixedPrecision"] == last_checkpoint("whole")["MixedPrecision"]
    assert last_checkpoint("run")["MixedPrecision"]["scale"] > 1


def test_adamw_is_fused(fit):
    trainer = fit("gpt2-124m", "run", precision="bf16-mixed")
    assert all(group["fused"] for group in trainer.optimizers[0].param_groups)


@pytest.mark.skipif(importlib.util.find_spec("bitsandbytes") is None, reason="no bitsandbytes")
def test_8bit_adamw_keeps_bytes_and_resumes_exactly(fit):
    options = {"model": {"optimizer": "adamw8bit", "width": 64}, "deterministic": True}
    fit("gpt2-124m", "whole", **options)
    with pytest.raises(Stopped):
        fit("gpt2-124m", "run", At("on_after_backward", 2), **options)
    states = fit("gpt2-124m", "run", **options).optimizers[0].state.values()
    assert any(state["state1"].dtype == torch.uint8 for state in states)
    assert_same_weights("whole", "run")


def test_compile_gives_the_losses_and_the_keys_of_eager(fit):
    for run_dir, compiled in (("eager", False), ("compiled", True)):
        fit("gpt2-124m", run_dir, model={"compile": compiled, "dropout": 0.0, "tf32": False}, precision="32-true")
    assert losses("compiled") == pytest.approx(losses("eager"), rel=1e-4)
    assert last_checkpoint("compiled")["state_dict"].keys() == last_checkpoint("eager")["state_dict"].keys()


@pytest.mark.parametrize("precision", [None, "bf16-mixed", "16-mixed"])
def test_someone_elses_project_resumes_exactly(device, precision, fit):
    class Augments(with_loader(lambda: DataLoader(Noisy(), 4, shuffle=True, pin_memory=device == "cuda"))):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + torch.randn_like(batch) if self.training else batch

        def on_train_epoch_start(self):
            self.shift = torch.randn(4, device=self.device)

        def forward(self, rows):
            return super().forward(rows + getattr(self, "shift", 0))

    options = {"accelerator": device, "devices": 1, "deterministic": True, "accumulate_grad_batches": 2}
    Project(Augments, lambda: options | {"precision": precision}).assert_resumes(every=2)


def test_someone_elses_project_keeps_its_full_precision(device, fit):
    project = Project(lambda: Net(0.0, shuffle=False), lambda: {"accelerator": device, "devices": 1})
    project.assert_trains_as_stock()
    assert project.fit("run").precision == "32-true"


def test_running_out_of_memory_loses_no_step(fit, device):
    exhaust = At("on_before_backward", 3, action=lambda _: torch.empty(1 << 48, device=device))
    fit("gpt2-124m", "whole", deterministic=True)
    with pytest.raises(RuntimeError) as raised:
        fit("gpt2-124m", "run", exhaust, deterministic=True)
    assert "activation_checkpointing" in raised.value.__notes__[0]
    assert last_checkpoint("run")["global_step"] == 3
    fit("gpt2-124m", "run", deterministic=True)
    assert_same_weights("whole", "run")


def test_a_save_in_the_background_has_the_weights_of_its_step(fit, monkeypatch):
    monkeypatch.setattr("litrig.callbacks.resume.writer.SMALLEST_IN_BACKGROUND", 0)
    for run_dir, in_background in (("behind", True), ("front", False)):
        fit("gpt2-124m", run_dir, deterministic=True, checkpoint={"every_n_steps": 2, "in_background": in_background})
    behind, front = (last_checkpoint(run_dir, "step-00000004.ckpt") for run_dir in ("behind", "front"))
    torch.testing.assert_close(behind["state_dict"], front["state_dict"], rtol=0, atol=0, check_device=False)


def test_a_forked_rank_can_use_the_device_after_litrig_has_chosen_the_precision(device):
    script = "from litrig import workflows; from tests.stock import Net; import sys\n"
    script += f"options = dict(accelerator='{device}', devices=1, strategy='ddp_fork', litrig_defaults=True)\n"
    script += "trainer = workflows.trainer(sys.argv[1], max_epochs=1, **options)\n"
    script += "trainer.fit(Net()); print(trainer.precision)"
    printed = subprocess.check_output([sys.executable, "-c", script, Path("run").absolute()], cwd=ROOT, text=True)
    assert printed.split()[-1].endswith("mixed") == (device == "cuda")
    assert last_checkpoint("run")["global_step"] == 5


def test_the_benchmark_runs_without_jsonargparse_and_bitsandbytes(device):
    script = "import sys; sys.modules.update(jsonargparse=None, bitsandbytes=None)\n"
    script += "from benchmarks.full_size import main; main()"
    env = os.environ | {"OMP_NUM_THREADS": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    printed = subprocess.check_output(
        [sys.executable, "-c", script, "--tiny", "--steps=2"], cwd=ROOT, env=env, text=True
    )
    assert all(name in printed for name in (*PRESETS, "plain loop", "transformers.Trainer"))
