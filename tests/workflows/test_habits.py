"""What projects that were written for a stock Trainer do around their fit."""

import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from litrig import workflows
from litrig.core import Stopped, UserError
from tests.stock import QUIET, ROWS, Net, Project, Trace, assert_same_module


def weights_in(path):
    return torch.load(path, weights_only=True)["state_dict"]


def stop_after(batches):
    return Trace(stop_in="on_train_batch_end", calls_left=batches)


@pytest.fixture
def old_package():
    """A project that imports ``pytorch_lightning``, whose classes are not those of ``lightning``."""
    import pytorch_lightning as pl

    class OldNet(pl.LightningModule):
        def __init__(self, dropout=0.2):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(4, 4))

        def on_train_epoch_start(self):
            self.net[0].p = self.hparams.dropout * self.current_epoch

        def training_step(self, batch, batch_idx):
            return (self.net(batch) - batch).square().mean()

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx))

        test_step = validation_step

        def train_dataloader(self):
            return DataLoader(ROWS, 4, shuffle=bool(self.hparams.dropout))

        def val_dataloader(self):
            return DataLoader(ROWS, 9)

        test_dataloader = val_dataloader

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    return pl, OldNet


def test_a_pytorch_lightning_project(old_package):
    pl, module = old_package

    def options():
        theirs = [pl.callbacks.EarlyStopping("val_loss"), pl.callbacks.ModelCheckpoint(monitor="val_loss")]
        return {"callbacks": theirs, "enable_progress_bar": True, "logger": True}

    trainer = Project(module, options, package=pl).assert_resumes(every=4)
    assert type(trainer) is pl.Trainer
    assert trainer.test(ckpt_path="best", verbose=False)
    Project(lambda: module(0.0), package=pl).assert_trains_as_stock()


def test_a_pytorch_lightning_project_that_gives_no_callback(old_package):
    pl, module = old_package
    trainer = workflows.trainer("run", max_epochs=1, accelerator="cpu")
    trainer.fit(module())
    assert type(trainer) is pl.Trainer
    assert module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).hparams.dropout == 0.2


SEARCHES = {
    "rate": lambda trainer, module: Tuner(trainer).lr_find(module, num_training=25, early_stop_threshold=None),
    "batch size": lambda trainer, module: Tuner(trainer).scale_batch_size(module, init_val=3, max_trials=2),
}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.slow
def test_the_tuner(search):
    tuned = Project(before_fit=SEARCHES[search]).assert_resumes(every=4, in_validation=False).lightning_module
    assert (tuned.lr, tuned.batch_size) != (Net().lr, Net().batch_size)
    Project(lambda: Net(0.0, shuffle=False), before_fit=SEARCHES[search]).assert_trains_as_stock()


class BestInTheSecondEpoch(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", 1.0 + abs(self.current_epoch - 1) + dataloader_idx, batch_size=1)


@pytest.mark.parametrize("is_theirs", [False, True])
def test_the_best_checkpoint_after_stops_and_after_a_rerun(is_theirs):
    project = Project(BestInTheSecondEpoch, lambda: {"callbacks": [ModelCheckpoint(monitor="val_loss")] * is_theirs})
    expected = project.fit("two epochs", max_epochs=2).lightning_module.state_dict()
    for trace in (stop_after(7), stop_after(5)):
        assert project.fit("run", trace).interrupted
    for _ in ("to the end", "finished already"):
        trainer = project.fit("run")
        assert trainer.checkpoint_callback.best_model_score == 1.0
        torch.testing.assert_close(weights_in(trainer.checkpoint_callback.best_model_path), expected, rtol=0, atol=0)
        trainer.test(ckpt_path="best", verbose=False)
        torch.testing.assert_close(trainer.lightning_module.state_dict(), expected, rtol=0, atol=0)


def test_testing_without_a_path_takes_the_weights_in_memory_and_last_takes_the_last():
    trainer = Project(BestInTheSecondEpoch).fit("run")
    in_memory = trainer.test(trainer.lightning_module, verbose=False)
    assert in_memory != trainer.test(ckpt_path="best", verbose=False)
    assert in_memory == trainer.test(ckpt_path="last", verbose=False)


def test_a_new_trainer_tests_the_best_checkpoint_with_no_fit():
    expected = Project(BestInTheSecondEpoch).fit("run").test(ckpt_path="best", verbose=False)
    assert workflows.trainer("run", **QUIET).test(BestInTheSecondEpoch(), ckpt_path="best", verbose=False) == expected


def test_a_module_that_keeps_an_object_in_its_checkpoint(capsys):
    class KeepsItsLoss(Net):
        def __init__(self, criterion):
            super().__init__()
            self.save_hyperparameters()
            self.criterion = criterion

        def on_save_checkpoint(self, checkpoint):
            checkpoint["criterion"] = self.criterion

        def on_load_checkpoint(self, checkpoint):
            self.criterion = checkpoint["criterion"]

    criterion = torch.nn.MSELoss()
    trainer = Project(lambda: KeepsItsLoss(criterion)).fit("run")
    assert "objects among the hyperparameters: criterion." in capsys.readouterr().err
    assert trainer.test(ckpt_path="best", verbose=False)
    assert trainer.lightning_module.criterion is criterion


def test_their_model_checkpoint_writes_the_files_that_it_would_under_a_stock_trainer():
    def project(folder):
        options = {"monitor": "val_loss", "save_top_k": 2, "save_last": True}
        return Project(lambda: Net(0.0, shuffle=False), lambda: {"callbacks": [ModelCheckpoint(folder, **options)]})

    project("stock").fit("unused", stock=True)
    project("ours").fit_in_pieces("on_train_batch_end", 2)
    names = sorted(path.name for path in Path("stock").iterdir())
    assert sorted(path.name for path in Path("ours").iterdir()) == names
    for name in names:
        torch.testing.assert_close(weights_in(f"ours/{name}"), weights_in(f"stock/{name}"), rtol=0, atol=0)


def test_their_model_checkpoint_may_not_write_over_ours():
    with pytest.raises(UserError, match="another dirpath"):
        Project(options=lambda: {"callbacks": [ModelCheckpoint("run/checkpoints", save_last=True)]}).fit("run")


def test_a_script_that_always_resumes_from_its_own_last_checkpoint():
    def fit(run_dir, trace):
        lightning.seed_everything(0, verbose=False)
        callbacks = [ModelCheckpoint(f"{run_dir}-theirs", save_last=True), trace.callback()]
        trainer = workflows.trainer(run_dir, max_epochs=3, callbacks=callbacks, **QUIET)
        last = Path(f"{run_dir}-theirs/last.ckpt")
        trainer.fit(Net(), ckpt_path=last if last.exists() else None)
        return trainer

    with pytest.raises(Stopped):
        fit("run", stop_after(7))
    assert_same_module(fit("whole", Trace()), fit("run", Trace()))


def test_the_first_of_several_validation_loaders_picks_the_best(capsys):
    class TwoSplits(BestInTheSecondEpoch):
        def val_dataloader(self):
            return [DataLoader(ROWS, 9), DataLoader(ROWS, 6)]

    trainer = Project(TwoSplits).assert_resumes(every=4)
    assert torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["global_step"] == 10
    assert "best val_loss/dataloader_idx_0 1" in capsys.readouterr().err


def test_training_in_two_stages_on_one_trainer():
    def script(run_dir, trace):
        lightning.seed_everything(0, verbose=False)
        module = Net()
        trainer = workflows.trainer(run_dir, max_epochs=2, callbacks=[trace.callback()], **QUIET)
        trainer.fit(module)
        trainer.fit_loop.max_epochs = 4
        trainer.fit(module)
        return trainer

    for batches in (3, 10):
        with pytest.raises(Stopped):
            script("run", stop_after(batches))
    assert_same_module(script("whole", Trace()), script("run", Trace()))


def test_validating_before_the_fit_leaves_the_resume_alone():
    project = Project(before_fit=lambda trainer, module: trainer.validate(module, verbose=False))
    cut, trace, _ = project.fit_in_pieces("on_train_batch_end", 4)
    assert sum(event[0] == "on_train_batch_end" for event in trace.events) == 15
    assert_same_module(project.fit("whole"), cut)


def test_their_lightning_cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def command(run_dir, trace):
        defaults = {"run_dir": "unused", "callbacks": [trace.callback()]}
        args = ["fit", "--seed_everything=0", "--trainer.max_epochs=3", f"--trainer.run_dir={run_dir}"]
        args += [
            "--trainer.accelerator=cpu",
            "--trainer.callbacks+=EarlyStopping",
            "--trainer.callbacks.monitor=val_loss",
        ]
        return LightningCLI(Net, trainer_class=workflows.trainer, trainer_defaults=defaults, args=args).trainer

    with pytest.raises(Stopped):
        command("run", stop_after(7))
    trace = Trace()
    resumed = command("run", trace)
    assert trace.events[0][:3] == ("on_train_batch_start", 1, 7)
    assert isinstance(resumed.early_stopping_callback, EarlyStopping)
    assert_same_module(command("whole", Trace()), resumed)


def test_hydras_target():
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    def command(run_dir, trace):
        lightning.seed_everything(0, verbose=False)
        options = {"run_dir": run_dir, "max_epochs": 3, "checkpoint": {"every_n_steps": 2}, **QUIET}
        config = OmegaConf.create({"_target_": "litrig.workflows.trainer", **options})
        trainer = instantiate(config, callbacks=[trace.callback()], logger=[])
        trainer.fit(Net(), ckpt_path=None)
        return trainer

    with pytest.raises(Stopped):
        command("run", stop_after(7))
    assert len(list(Path("run/checkpoints").glob("step-*"))) == 2
    assert_same_module(command("whole", Trace()), command("run", Trace()))


def test_a_run_with_no_length_says_when_it_will_end(capsys):
    Project().fit("run", stop_after(1), max_epochs=None)
    assert "1,000 epochs" in capsys.readouterr().err
    Project().fit("other", stop_after(1), max_epochs=1000)
    assert "1,000 epochs" not in capsys.readouterr().err
