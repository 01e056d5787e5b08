"""What every model must do. Each `*-demo` preset is found and put through it, for a few steps."""

import math
import shutil
from pathlib import Path

import lightning
import pyarrow.parquet as pq
import pytest
import torch

from litrig import workflows
from litrig.workflows.command.preset_files import preset_names
from tests.processes import Command
from tests.projects import assert_same_weights, history, last_checkpoint, signal_at

#: What a preset needs beyond the common options, to have a test split and to be quick.
EXTRA = {
    "gpt-demo": ["--data.val_fraction=0.01", "--data.test_fraction=0.01", "--data.batch_size=4"],
    "conformer-demo": ["--data.end=2020-02-10", "--data.batch_size=64"],
    "graphmert-demo": ["--data.val_fraction=0.03", "--data.test_fraction=0.03", "--data.batch_size=4"],
    "music-demo": ["--data.val_fraction=0.02", "--data.test_fraction=0.02", "--data.time_stretch=0.05"],
    "trntr-demo": ["--data.val_fraction=0.01", "--data.test_fraction=0.01", "--data.batch_size=4"],
}
FAIL = f"--trainer.callbacks+={__name__}.OutOfMemory"
pytestmark = pytest.mark.parametrize("preset", [name for name in preset_names() if name.endswith("-demo")])


class BadGradient(lightning.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 1:
            next(weight.grad for weight in module.parameters() if weight.grad is not None).fill_(math.nan)


class OutOfMemory(lightning.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")


def fit_args(preset, run_dir, *extra):
    common = ["--trainer.max_steps=6", "--trainer.val_check_interval=4", "--trainer.log_every_n_steps=1"]
    common += ["--trainer.accelerator=cpu", "--trainer.accumulate_grad_batches=2", "--model.dropout=0.1"]
    return ["fit", "--config", preset, "--run_dir", run_dir, *common, *EXTRA.get(preset, []), *extra]


def test_fit_validate_test_predict_reload_and_export(litrig, preset):
    litrig(*fit_args(preset, "run"))
    assert math.isfinite(workflows.validate("run")["val/loss"])
    assert math.isfinite(workflows.test("run")["test/loss"])
    assert pq.read_table(workflows.predict("run")).num_rows > 0
    loaded = workflows.load("run")
    stock = type(loaded).load_from_checkpoint("run/checkpoints/best.ckpt", map_location="cpu", weights_only=True)
    torch.testing.assert_close(stock.state_dict(), loaded.state_dict(), rtol=0, atol=0)

    expected = workflows.test("run")
    workflows.export("run", "export")
    assert f"{expected['test/loss']:.4f}" in Path("export/README.md").read_text()
    assert str(Path.cwd()) not in Path("export/config.json").read_text()
    (data,) = (path.rename("data") for path in Path("run/data").glob("[0-9a-f]" * 12))
    shutil.rmtree("run")
    torch.testing.assert_close(workflows.load("export").state_dict(), loaded.state_dict(), rtol=0, atol=0)
    assert workflows.test("export", data={"path": data}) == pytest.approx(expected, rel=1e-6, nan_ok=True)
    tuning = ["--init_from=export", "--model.lr=1e-20", "--trainer.max_steps=1", f"--data.path={data}"]
    litrig(*fit_args(preset, "tuned", *tuning))
    torch.testing.assert_close(workflows.load("tuned").state_dict(), loaded.state_dict())

    rebuilt = type(loaded)(**loaded.hparams)
    trainer = lightning.Trainer(logger=False, enable_checkpointing=False)
    trainer.strategy.connect(rebuilt)
    trainer.save_checkpoint("python.ckpt")
    stock = type(loaded).load_from_checkpoint("python.ckpt", map_location="cpu", weights_only=True)
    torch.testing.assert_close(stock.state_dict(), rebuilt.state_dict(), rtol=0, atol=0)


def test_stop_and_resume(litrig, preset):
    litrig(*fit_args(preset, "whole"))
    litrig(*fit_args(preset, "run", signal_at("on_after_backward", 1)), status=143)
    litrig(*fit_args(preset, "run", "--data.num_workers=1", signal_at("on_validation_batch_start", 4)), status=143)
    litrig(*fit_args(preset, "run"))
    assert_same_weights("whole", "run")
    assert history("whole", "train/loss", "val/loss") == history("run", "train/loss", "val/loss")


@pytest.mark.slow
def test_an_exception_and_a_bad_gradient_lose_nothing(litrig, preset):
    def args(run_dir, *extra):
        spoil = f"--trainer.callbacks+={__name__}.BadGradient"
        return fit_args(preset, run_dir, "--trainer.max_steps=3", "--trainer.limit_val_batches=0", spoil, *extra)

    printed = litrig(*args("run", "--checkpoint.skip_nan_updates=1", FAIL), status=1)
    assert "step 2 is not finite" in printed
    assert "litrig: Out of memory. Add --model.activation_checkpointing" in printed
    assert last_checkpoint("run")["global_step"] == 2
    litrig(*args("run", "--checkpoint.skip_nan_updates=1"))
    litrig(*args("whole", "--checkpoint.skip_nan_updates=1"))
    assert_same_weights("whole", "run")


def test_bf16_with_clipping(litrig, preset):
    options = ["--trainer.precision=bf16-mixed", "--model.grad_clip=0.1", "--trainer.limit_val_batches=2"]
    litrig(*fit_args(preset, "run", *options, "--trainer.max_steps=2"))
    assert all(math.isfinite(loss) for _, loss in history("run", "train/loss"))
    assert {weight.dtype for weight in last_checkpoint("run")["state_dict"].values()} == {torch.float32}


@pytest.mark.slow
def test_ddp_survives_sigkill_and_measures_the_same(preset):
    def run(*args):
        command = Command([*args, "--trainer.devices=2"], "output.txt")
        return command.wait(240), command.text

    every_2 = "--checkpoint.every_n_steps=2"
    assert run(*fit_args(preset, "whole", every_2))[0] == 0
    assert run(*fit_args(preset, "run", every_2, signal_at("on_train_batch_end", 3, signum=9)))[0] == 137
    assert "Resuming at step 2" in run(*fit_args(preset, "run", every_2))[1]
    assert_same_weights("whole", "run")
    status, printed = run("validate", "--run_dir", "run", "--trainer.accelerator=cpu")
    assert status == 0
    assert str(workflows.validate("run")) in printed
