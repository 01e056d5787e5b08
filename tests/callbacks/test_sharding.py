"""`strategy="fsdp2"` with other people's modules, other numbers of ranks, and failures. The contract has our models."""

import shutil
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from litrig import workflows
from litrig.callbacks.resume import writer
from litrig.callbacks.sharding import staging
from litrig.core import UserError
from litrig.core.errors import RunError
from litrig.core.parallel.shards import gathered
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT
from tests.processes import Command, on_ranks, run_in_this_rank
from tests.projects import At, assert_same_weights, gpt_args, history, last_checkpoint, signal_at
from tests.stock import Manual, Net, Project, Trace, assert_same_module, new_run_dir

pytestmark = pytest.mark.slow
SHARDED = "--trainer.strategy=fsdp2"


class ShardsItself(Net):
    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.backbone, mesh=self.device_mesh["data_parallel"])
            fully_shard(self.head, mesh=self.device_mesh["data_parallel"])


def sharded(module, strategy=lambda: "fsdp2", **options):
    return Project(module, lambda: {"devices": 2, "strategy": strategy(), "max_epochs": 2, **options})


def assert_resumes(project, calls=3):
    """Also compares what only this rank has, such as BatchNorm's statistics."""
    whole = project.fit(new_run_dir())
    cut, _, stops = project.fit_in_pieces("on_train_batch_end", calls)
    assert stops
    assert_same_module(whole, cut)
    assert whole.callback_metrics["val_loss"] == cut.callback_metrics["val_loss"]
    return cut


def with_clipping_accumulation_and_an_average():
    project = sharded(ShardsItself, gradient_clip_val=0.1, accumulate_grad_batches=2, val_check_interval=1)
    assert_resumes(Project(project.module, lambda: project.options() | {"ema": {"decay": 0.9}}))


def as_a_whole_and_with_a_start_hook():
    class Whole(Net):
        def configure_model(self):
            fully_shard(self, mesh=self.device_mesh["data_parallel"])

        def on_train_start(self):
            nn.init.zeros_(self.head.weight)

    trainer = assert_resumes(sharded(Whole, lambda: ModelParallelStrategy(2, 1)))
    assert last_checkpoint(trainer.default_root_dir)["litrig"]["model_class"].endswith("<locals>.Whole")


def in_part():
    class Partly(Net):
        def configure_model(self):
            fully_shard(self.backbone, mesh=self.device_mesh["data_parallel"])

    module = assert_resumes(sharded(Partly, gradient_clip_val=0.1)).lightning_module
    assert torch.equal(*module.all_gather(module.head.weight.detach()))


def from_the_meta_device():
    class Late(ShardsItself):
        def __init__(self):
            with torch.device("meta"):
                super().__init__()

    assert_resumes(sharded(Late))


def with_gradients_that_wait():
    class Accumulates(Manual, ShardsItself):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    assert_resumes(sharded(Accumulates), calls=1)


def with_their_own_checkpoints():
    trainer = sharded(ShardsItself, callbacks=[ModelCheckpoint("theirs", "model")]).fit(new_run_dir())
    weight = gathered(trainer.lightning_module.head.weight)
    assert torch.equal(ShardsItself.load_from_checkpoint("theirs/model.ckpt").head.weight, weight)
    assert [path.name for path in Path("theirs").iterdir()] == ["model.ckpt"]


def refusals():
    class Factored(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            weight = self.param_groups[0]["params"][0]
            self.state[weight]["rows"] = weight.grad.sum(1)

    with pytest.raises(UserError, match="Net has sharded none of its weights"):
        sharded(Net).fit(new_run_dir())
    for kind in (torch.optim.LBFGS, torch.optim.Adafactor, Factored):
        build = {"configure_optimizers": lambda self, kind=kind: kind(self.parameters(), lr=0.01)}
        trace = Trace()
        with pytest.raises(UserError, match=f"The optimizer {kind.__name__} cannot be sharded"):
            sharded(type("Net", (ShardsItself,), build)).fit(new_run_dir(), trace)
        assert "on_train_batch_end" not in [event[0] for event in trace.events]


def a_disk_that_is_full_for_one_rank():
    project = sharded(ShardsItself, checkpoint={"every_n_steps": 2})
    whole = project.fit(new_run_dir())
    run_dir = new_run_dir()
    full = mock.patch("torch.distributed.checkpoint.FileSystemWriter.write_data", side_effect=OSError(28, "No space"))
    with pytest.raises(RunError, match=r"Cannot write a checkpoint.*No space"):
        project.fit(run_dir, callbacks=[At("on_train_batch_end", 3, rank=1, action=lambda _: full.start())])
    mock.patch.stopall()
    assert last_checkpoint(run_dir)["global_step"] == 2
    assert_same_module(whole, project.fit(run_dir))


def their_modules():
    with_clipping_accumulation_and_an_average()
    as_a_whole_and_with_a_start_hook()
    in_part()
    from_the_meta_device()
    with_gradients_that_wait()
    with_their_own_checkpoints()
    refusals()
    a_disk_that_is_full_for_one_rank()


def test_their_modules_resume_exactly():
    assert "WARNING" not in on_ranks(their_modules, 2)


def tied_args(tokens, run_dir, ranks, *extra):
    """GPT-2's form, whose head is its embedding, under AdamW. No dropout, so any division gives the same run."""
    model = ["--model.form=gpt2", "--model.optimizer=adamw", "--model.dropout=0", "--model.lr=0.001", "--ema.decay=0.9"]
    batch = [f"--trainer.devices={ranks}", f"--data.batch_size={6 // ranks}", "--trainer.limit_val_batches=0"]
    return gpt_args(tokens, run_dir, *model, *batch, *extra, steps=6)


def on_three_ranks(tokens):
    """Saves in the background, and notes how much of the checkpoint rank 0 has in memory at once."""
    writer.SMALLEST_IN_BACKGROUND = 0
    read = staging.ShardFolder.read
    storages = []

    def read_one_at_a_time(self, key, whole):
        assert all(storage.expired() for storage in storages)
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(whole.untyped_storage()))
        return read(self, key, whole)

    staging.ShardFolder.read = read_one_at_a_time
    run_in_this_rank(*tied_args(tokens, "whole", 3, SHARDED, "--checkpoint.every_n_steps=2"))
    stop = signal_at("on_after_backward", 2, rank=2)
    run_in_this_rank(*tied_args(tokens, "run", 3, SHARDED, "--backup.url=store", stop), status=143)
    if torch.distributed.get_rank() == 0:
        assert storages
        shutil.move("run", "stopped")
    torch.distributed.barrier()
    run_in_this_rank(*tied_args(tokens, "run", 3, SHARDED, "--backup.url=store"))


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(64, 64)] * 2)

    def forward(self, x, start, cache):
        for block in self.blocks:
            x = x + block(x)
        return x


class NestedAndSampling(GPT):
    """Has blocks within blocks, uses one twice, and runs its network where no step does."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.net.blocks.append(Stage())

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.generate_ids([1], 2, seed=0)


def nested_with_an_average(tokens):
    losses = []
    for strategy in ("ddp", "fsdp2"):
        torch.manual_seed(0)
        data = TokenFiles(tokens, context=16, batch_size=4)
        options = {"max_steps": 2, "val_check_interval": 1, "limit_val_batches": 1, "ema": {"decay": 0.9}}
        trainer = workflows.trainer(f"nested-{strategy}", devices=2, strategy=strategy, **options)
        trainer.fit(NestedAndSampling(**data.model_settings, layers=1, heads=2, width=64), data)
        losses.append(trainer.callback_metrics["val/loss"])
    torch.testing.assert_close(*losses)


def on_two_ranks(tokens):
    nested_with_an_average(tokens)
    run_in_this_rank(*tied_args(tokens, "stopped", 2, SHARDED), status=2)
    run_in_this_rank(*tied_args(tokens, "stopped", 2, SHARDED, "--allow_changes"))
    run_in_this_rank(*tied_args(tokens, "begun-alone", 2, SHARDED, "--allow_changes"))
    run_in_this_rank(*tied_args(tokens, "tuned", 2, SHARDED, "--init_from=whole", "--model.lr=1e-20"))
    run_in_this_rank(*tied_args(tokens, "8-bit", 2, SHARDED, "--model.optimizer=adamw8bit"), status=2)


def test_other_ranks_backups_and_the_verbs(litrig, tokens):
    assert "Resuming at step 3" in on_ranks(on_three_ranks, 3, tokens)
    assert_same_weights("whole", "run")
    assert "of which training waited" in Path("whole/train.log").read_text()
    assert not list(Path().glob("*/checkpoints/.*"))

    litrig(*tied_args(tokens, "begun-alone", 1, signal_at("on_after_backward", 2)), status=143)
    printed = on_ranks(on_two_ranks, 2, tokens)
    assert "batch.ranks: 3 -> 2" in printed
    assert "The optimizer AdamW8bit cannot be sharded" in printed
    litrig(*tied_args(tokens, "alone", 1))
    expected = last_checkpoint("alone")
    for run_dir in ("whole", "stopped", "begun-alone"):
        assert dict(history(run_dir, "train/loss")) == pytest.approx(dict(history("alone", "train/loss")), rel=1e-5)
        saved = last_checkpoint(run_dir)
        torch.testing.assert_close(saved["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])
    torch.testing.assert_close(workflows.load("tuned").state_dict(), workflows.load("whole").state_dict())

    weights = last_checkpoint("whole")["state_dict"]
    assert weights["net.head.weight"].data_ptr() == weights["net.embedding.weight"].data_ptr()
    assert zipfile.ZipFile("whole/checkpoints/last.ckpt").testzip() is None
    assert isinstance(GPT.load_from_checkpoint("whole/checkpoints/last.ckpt"), GPT)
    assert workflows.validate("run")["val/loss"] == pytest.approx(workflows.validate("alone")["val/loss"], rel=1e-4)
    for verb in ("test", "predict", "status", "report", "generate"):
        litrig(verb, "run")


def test_the_command_starts_its_ranks_and_survives_sigkill(tokens):
    def run(run_dir, *extra):
        command = Command(tied_args(tokens, run_dir, 2, SHARDED, "--checkpoint.every_n_steps=2", *extra), "out.txt")
        return command.wait(240)

    assert run("run", signal_at("on_train_batch_end", 3, signum=9)) == 137
    assert run("run", "--restarts=1") == 0
    assert run("whole", "--restarts=1") == 0
    assert_same_weights("whole", "run")
