"""What every model must do. Each `*-demo` preset is put through it, and two pretrained ones on tiny models."""

import math
import shutil
from pathlib import Path

import lightning
import pyarrow.parquet as pq
import pytest
import torch

from litrig import workflows
from litrig.core.parallel.shards import gathered, is_sharded, own_part
from litrig.datamodules.prepare.demo import synthetic_bars
from litrig.workflows.command.preset_files import preset_names
from tests.inputs import synthetic_sentences
from tests.processes import Command, on_ranks, run_in_this_rank
from tests.projects import assert_same_weights, history, last_checkpoint, signal_at
from tests.tiny_models import tiny_bert, tiny_model, write_chats

#: What a preset needs beyond the common options, to have a test split and to be quick.
EXTRA = {
    "gpt-demo": ["--data.val_fraction=0.01", "--data.test_fraction=0.01", "--data.batch_size=4"],
    "conformer-demo": ["--data.end=2020-02-10", "--data.batch_size=64"],
    "graphmert-demo": ["--data.val_fraction=0.03", "--data.test_fraction=0.03", "--data.batch_size=4"],
    "graphmert-extract": [
        "--model.pretrained=bert",
        "--data.path=sentences.jsonl",
        "--data.test_fraction=0.1",
        "--data.batch_size=4",
    ],
    "music-demo": ["--data.val_fraction=0.02", "--data.test_fraction=0.02", "--data.time_stretch=0.05"],
    "trntr-demo": ["--data.val_fraction=0.01", "--data.test_fraction=0.01", "--data.batch_size=4"],
    "lm-lora": [
        "--model.pretrained=tiny",
        "--data.path=chats.jsonl",
        "--data.test_fraction=0.1",
        "--samples.max_new_tokens=3",
    ],
}
#: What makes a preset's samples differ in their numbers of targets, with no random draw in the model.
UNEVEN = {
    "graphmert-demo": ["--model.hgat_dropout=0"],
    "graphmert-extract": ["--model.hgat_dropout=0"],
    "music-demo": ["--data.context=1024"],
}
SHARDED = ["--trainer.devices=2", "--trainer.strategy=fsdp2"]
FAIL = f"--trainer.callbacks+={__name__}.OutOfMemory"
pytestmark = pytest.mark.parametrize(
    "preset", [name for name in preset_names() if name.endswith("-demo")] + ["lm-lora", "graphmert-extract"]
)


@pytest.fixture(autouse=True)
def pretrained_model(preset, isolated):
    if preset == "lm-lora":
        tiny_model()
        write_chats()
    if preset == "graphmert-extract":
        tiny_bert()
        synthetic_sentences("sentences.jsonl", 60)


def trained(module):
    return [weight for weight in module.parameters() if weight.requires_grad]


class BadGradient(lightning.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 1:
            next(weight.grad for weight in module.parameters() if weight.grad is not None).fill_(math.nan)


class OutOfMemory(lightning.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")


class KeepGradient(lightning.Callback):
    """Saves the first step's gradient. Some layers begin at zero and would hide the rest, so all get some noise."""

    def setup(self, trainer, pl_module, stage):
        generator = torch.Generator().manual_seed(0)
        for weight in trained(pl_module):
            weight.data.add_(0.02 * torch.randn(weight.shape, generator=generator))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradient = torch.cat([gathered(weight.grad).flatten() for weight in trained(module)])
        if trainer.is_global_zero:
            torch.save(gradient, Path(trainer.default_root_dir, "gradient.pt"))


class IsSharded(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        (optimizer,) = trainer.optimizers
        state = [value for values in optimizer.state.values() for value in values.values()]
        tensors = [tensor for tensor in (*module.parameters(), *state) if tensor.ndim]
        assert all(map(is_sharded, tensors))
        assert sum(own_part(one).numel() for one in tensors) < 0.51 * sum(one.numel() for one in tensors)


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
    # A merged adapter is other weights than the run's.
    workflows.export("run", "export", adapter=preset == "lm-lora")
    assert f"{expected['test/loss']:.4f}" in Path("export/README.md").read_text()
    assert str(Path.cwd()) not in Path("export", "litrig.json" if preset == "lm-lora" else "config.json").read_text()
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


def bars_with_flat_moves(folder):
    """The demo's bars on a coarse tick. A move of zero has no direction, so windows differ in their targets."""
    bars = synthetic_bars().to_pandas()
    prices = ["open", "high", "low", "close"]
    bars[prices] = (4 * bars[prices]).round() / 4
    bars.to_parquet(folder.with_suffix(".parquet"))
    workflows.prepare("market", folder.with_suffix(".parquet"), folder)


@pytest.fixture
def prepared(litrig, preset, tmp_path_factory):
    """The option that names the demo's data, which is prepared only once."""
    folder = tmp_path_factory.getbasetemp() / f"{preset}-run"
    if preset == "conformer-demo":
        if not folder.exists():
            bars_with_flat_moves(folder)
        return f"--data.path={folder}"
    if not folder.exists():
        litrig(*fit_args(preset, folder, "--trainer.max_steps=1", "--trainer.limit_val_batches=0"))
    (data,) = folder.glob("data/" + "[0-9a-f]" * 12)
    return f"--data.path={data}"


def one_step_args(preset, run_dir, batch_size, accumulation, *extra):
    options = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--model.dropout=0", *UNEVEN.get(preset, [])]
    options += [f"--data.batch_size={batch_size}", f"--trainer.accumulate_grad_batches={accumulation}"]
    return fit_args(preset, run_dir, *options, f"--trainer.callbacks+={__name__}.KeepGradient", *extra)


def assert_one_gradient(*run_dirs):
    whole, *divided = (torch.load(Path(run_dir, "gradient.pt")) for run_dir in run_dirs)
    (loss, norm), *others = (history(run_dir, "train/loss", "grad_norm")[0][1:] for run_dir in run_dirs)
    for gradient, logged in zip(divided, others, strict=True):
        assert (gradient - whole).norm() < 1e-5 * whole.norm()
        assert logged == pytest.approx((loss, norm), rel=1e-5)


def test_one_gradient_over_accumulation(litrig, preset, prepared):
    litrig(*one_step_args(preset, "whole", 8, 1, prepared))
    litrig(*one_step_args(preset, "accumulated", 2, 4, prepared))
    assert_one_gradient("whole", "accumulated")


def one_step_on_two_ranks(preset, prepared):
    run_in_this_rank(*one_step_args(preset, "ddp", 2, 2, prepared, "--trainer.devices=2"))
    run_in_this_rank(*one_step_args(preset, "sharded", 4, 1, prepared, *SHARDED))


@pytest.mark.slow
def test_one_gradient_over_ranks(litrig, preset, prepared):
    litrig(*one_step_args(preset, "whole", 8, 1, prepared))
    on_ranks(one_step_on_two_ranks, 2, preset, prepared)
    assert_one_gradient("whole", "ddp", "sharded")


def large_model_args(preset, run_dir, *extra):
    """With all that a large model is trained with."""
    options = ["--model.grad_clip=0.1", "--model.activation_checkpointing=true", "--ema.decay=0.9"]
    options += ["--trainer.max_steps=3", "--trainer.val_check_interval=2", "--trainer.limit_val_batches=1"]
    return fit_args(preset, run_dir, "--data.batch_size=2", *options, *extra)


def sharded_fits(preset, prepared):
    def fit(run_dir, *extra, status=0):
        run_in_this_rank(*large_model_args(preset, run_dir, prepared, *extra), status=status)

    fit("ddp", "--trainer.devices=2")
    fit("whole", *SHARDED, f"--trainer.callbacks+={__name__}.IsSharded")
    fit("run", *SHARDED, signal_at("on_validation_start", 2), status=143)
    fit("run", *SHARDED)


@pytest.mark.slow
def test_a_sharded_run_trains_as_ddp_resumes_and_opens_in_one_process(litrig, preset, prepared):
    assert "This run resumes exactly." in on_ranks(sharded_fits, 2, preset, prepared)
    assert_same_weights("whole", "run")
    assert history("whole", "train/loss", "val/loss") == history("run", "train/loss", "val/loss")
    for name in ("train/loss", "grad_norm", "val/loss"):
        sharded, whole = ([value for _, value in history(run, name) if value] for run in ("run", "ddp"))
        assert whole
        assert sharded == pytest.approx(whole, rel=1e-4)

    litrig("export", "run", "--out", "export", *["--adapter"] * (preset == "lm-lora"))
    torch.testing.assert_close(workflows.load("export").state_dict(), workflows.load("run").state_dict())
    alone = large_model_args(preset, "run", prepared, "--trainer.accumulate_grad_batches=4", "--trainer.max_steps=4")
    assert "Resuming at step 3" in litrig(*alone, "--allow_changes")
