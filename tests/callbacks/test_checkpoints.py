import errno
import os
import signal
from pathlib import Path

import lightning
import pytest
import torch

from litrig import workflows
from litrig.callbacks import Checkpointing, Reseed, Signals
from litrig.core import RunError, Stopped, UserError
from tests.projects import (
    At,
    TheirData,
    TheirModule,
    assert_same_weights,
    crash,
    fit_theirs,
    history,
    last_checkpoint,
)
from tests.stock import Crash

EVERY_2 = {"checkpoint": {"every_n_steps": 2}, "limit_val_batches": 0}


def saved_steps(run_dir):
    files = sorted(Path(run_dir, "checkpoints").iterdir())
    return {path.name: torch.load(path, weights_only=True)["global_step"] for path in files}


@pytest.mark.parametrize(
    ("options", "older"),
    [
        ({}, []),
        ({"every_n_steps": 4, "keep_last": -1}, [4, 8, 12]),
        ({"every_n_steps": 4, "keep_last": 2}, [12]),
        ({"every_n_steps": 4, "keep_last": 1}, []),
        ({"every_n_epochs": 2}, [10]),
        ({"every_minutes": 1e-9}, [13, 14]),
    ],
)
def test_when_checkpoints_are_saved_and_kept(options, older):
    fit_theirs("run", checkpoint=options, limit_val_batches=0)
    assert saved_steps("run") == {"last.ckpt": 15} | {f"step-{step:08d}.ckpt": step for step in older}


@pytest.mark.parametrize(("mode", "choose"), [("min", min), ("max", max)])
def test_best_follows_the_metric(mode, choose):
    fit_theirs("run", checkpoint={"monitor": "val_loss", "mode": mode}, val_check_interval=2)
    measured = {step: loss for step, loss in history("run", "val_loss") if loss is not None}
    assert list(measured) == [2, 4, 6, 8, 10, 12, 14, 15]
    assert saved_steps("run")["best.ckpt"] == choose(measured, key=measured.get)


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path, weights_only=True)["state_dict"]["net.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip_a_weight, lambda p: os.truncate(p, 999), lambda p: p.write_text(""), Path.unlink]
)
def test_a_damaged_last_falls_back_loudly(damage, capsys):
    fit_theirs("whole", **EVERY_2)
    fit_theirs("run", At("on_train_batch_end", 7), **EVERY_2)
    damage(Path("run/checkpoints/last.ckpt"))
    fit_theirs("run", **EVERY_2)
    assert "Falling back to step-00000006.ckpt" in capsys.readouterr().err
    assert_same_weights("whole", "run")
    assert history("run", "their_loss") == history("whole", "their_loss")


def test_when_none_opens_nothing_starts_or_changes():
    fit_theirs("run", At("on_train_batch_end", 7), **EVERY_2)
    files = sorted(Path("run/checkpoints").iterdir())
    for path in files:
        path.write_text("rubble")
    with pytest.raises(UserError, match="will not start afresh"):
        fit_theirs("run", **EVERY_2)
    assert {path: path.read_text() for path in Path("run/checkpoints").iterdir()} == dict.fromkeys(files, "rubble")


def test_a_trainer_made_before_the_checkpoints_does_not_start_over_them():
    stale = workflows.trainer("run", max_epochs=3, accumulate_grad_batches=2)
    fit_theirs("run")
    with pytest.raises(UserError, match="about to start afresh"):
        stale.fit(TheirModule(), TheirData())


def test_a_write_that_runs_out_of_room_leaves_the_older_ones_whole():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    shrink = At("on_train_batch_end", 5, action=lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1])))
    restore = At("on_exception", 6, action=lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
    try:
        with pytest.raises(RunError, match=r"Cannot write a checkpoint.*File too large.*earlier ones are whole"):
            fit_theirs("run", shrink, restore, **EVERY_2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_steps("run") == {"last.ckpt": 4, "step-00000002.ckpt": 2}


def test_a_refused_write_is_an_error(monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    forbid = At("on_train_batch_end", 5, action=lambda _: monkeypatch.setattr(torch, "save", refuse))
    with pytest.raises(RunError, match="Permission denied"):
        fit_theirs("run", forbid, **EVERY_2)
    assert saved_steps("run")["last.ckpt"] == 4


def test_without_hard_links_flock_or_directory_fsync(monkeypatch):
    fcntl, real_fsync = pytest.importorskip("fcntl"), os.fsync

    def unsupported(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def second_fit(_trainer):
        with pytest.raises(UserError, match="Another fit is running"):
            fit_theirs("run", **EVERY_2)

    fit_theirs("whole", **EVERY_2)
    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "fsync", lambda fd: unsupported() if Path(f"/dev/fd/{fd}").is_dir() else real_fsync(fd))
    fit_theirs("run", At("on_train_batch_end", 3, action=second_fit), At("on_train_batch_end", 7), **EVERY_2)
    fit_theirs("run", **EVERY_2)
    assert saved_steps("run") == saved_steps("whole")
    assert_same_weights("whole", "run")


@pytest.mark.parametrize("log_every", [1, 100])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_a_loss_that_is_not_finite_replaces_nothing(hook, log_every):
    def poison(trainer):
        trainer.lightning_module.net[0].weight.data[0, 0] = torch.nan

    with pytest.raises(RunError, match=r"finite.*add allow_changes=True and a lower lr"):
        fit_theirs("run", At(hook, 6, action=poison), log_every_n_steps=log_every, **EVERY_2)
    assert last_checkpoint("run")["global_step"] == (6 if hook == "on_train_batch_start" else 4)
    assert all(weight.isfinite().all() for weight in last_checkpoint("run")["state_dict"].values())
    assert workflows.status("run")["state"] == "failed"


def test_the_callbacks_serve_under_a_stock_trainer():
    def fit(run_dir, *extra):
        lightning.seed_everything(0)
        saver = Checkpointing(run_dir, every_n_steps=3)
        trainer = lightning.Trainer(
            max_epochs=2, logger=False, enable_checkpointing=False, callbacks=[Signals(), saver, Reseed(), *extra]
        )
        trainer.fit(TheirModule(), TheirData(), ckpt_path=saver.resume_path())

    fit("whole")
    with pytest.raises(Stopped) as stopped:
        fit("run", At("on_train_batch_end", 4))
    assert stopped.value.code == 128 + signal.SIGTERM
    with pytest.raises(Crash):
        fit("run", At("on_train_batch_end", 14, action=crash))
    fit("run")
    assert_same_weights("whole", "run")


def test_a_checkpoint_between_steps_has_no_gradients():
    fit_theirs("run", At("on_after_backward", 2))
    assert "gradients" not in last_checkpoint("run")["litrig_ranks"][0]["state"]


def test_weights_that_do_not_fit_are_named():
    fit_theirs("run", At("on_after_backward", 2))
    with pytest.raises(UserError, match=r"(?s)do not fit this model.*net\.0\.weight"):
        fit_theirs("run", model={"width": 8}, allow_changes=True)
