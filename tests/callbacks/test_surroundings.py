"""What happens around a run: to its terminal, its disk and its folder."""

import errno
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from litrig.callbacks.watch.loggers import RunWandb
from litrig.core import RunError
from tests.projects import At, assert_same_weights, fit_theirs, last_checkpoint


@pytest.mark.parametrize("signum", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_that_would_kill_saves_instead(signum):
    signal.signal(signum, signal.SIG_DFL)
    assert fit_theirs("run", At("on_after_backward", 2, signum))[1] == 128 + signum
    assert last_checkpoint("run")["global_step"] == 3
    assert signal.getsignal(signum) == signal.SIG_DFL


def test_nohup_and_a_programs_own_handler_are_left_alone():
    heard = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    signals = At("on_after_backward", 2, signal.SIGHUP), At("on_train_batch_end", 4, signal.SIGUSR1)
    assert fit_theirs("run", *signals)[1] == 0
    assert heard == [True]


def logged_steps(run_dir):
    events = EventAccumulator(f"{run_dir}/tensorboard").Reload()
    return [event.step for event in events.Scalars("grad_norm")]


def test_tensorboard_survives_the_removal_of_its_folder(capsys):
    remove = At("on_train_batch_end", 4, action=lambda _: shutil.rmtree("run/tensorboard"))
    assert fit_theirs("run", remove, logger=True)[1] == 0
    assert capsys.readouterr().err.count("Cannot write") == 1
    assert logged_steps("run") == list(range(5, 16))


def test_a_disk_that_is_full_for_a_moment_costs_one_warning_a_file(capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = At("on_train_batch_start", 1, action=lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1])))
    free = At("on_train_batch_start", 4, action=lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
    try:
        assert fit_theirs("run", fill, free, logger=True)[1] == 0
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert capsys.readouterr().err.count("Cannot write run/tensorboard") == 1
    assert logged_steps("run") == [1, *range(5, 16)]


class FakeWandbRun:
    def __init__(self):
        self.calls = []
        self.config = self

    def update(self, *_, **__):
        pass

    def log(self, *_, **__):
        raise BrokenPipeError("The service has gone")

    def mark_preempting(self):
        self.calls.append(("preempting", last_checkpoint("run")["global_step"]))

    def finish(self, status):
        self.calls.append(("finish", status))


def test_wandb_may_fail_and_learns_of_a_stop_after_the_save(monkeypatch, capsys):
    monkeypatch.setattr(RunWandb, "experiment", fake := FakeWandbRun())
    options = {"wandb": {"project": "tests"}}
    assert fit_theirs("run", At("on_after_backward", 2), **options)[1] == 143
    assert capsys.readouterr().err.count("Cannot log to W&B") == 1
    fit_theirs("run", **options)
    assert fake.calls == [("preempting", 3), ("finish", 1), ("finish", 0)]


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_fit_whose_folder_is_deleted_ends_and_writes_nothing_more(is_taken):
    def delete(_):
        shutil.rmtree("run")
        if is_taken:
            Path("run").mkdir()
            Path("run/.owner-of-a-second-fit").write_text("{}")

    with pytest.raises(RunError, match="has been deleted, moved or taken"):
        fit_theirs("run", At("on_after_backward", 2, action=delete), logger=True)
    assert [path.name for path in Path().glob("run/**/*")] == [".owner-of-a-second-fit"] * is_taken


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_killed_run_resumes_and_a_live_one_is_left_alone(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", refuse)
    fit_theirs("whole")
    leave_as_killed = At("on_train_batch_end", 7, action=lambda _: shutil.copytree("live", "killed"))
    fit_theirs("live", leave_as_killed)
    shutil.rmtree("live")
    Path("killed").rename("live")
    with pytest.raises(ValueError, match="Another fit is running"):
        fit_theirs("live")
    monkeypatch.setattr("litrig.callbacks.resume.run_lock.is_alive", lambda _: False)
    fit_theirs("live")
    assert_same_weights("whole", "live")


def test_a_copy_of_a_live_runs_folder_is_free():
    fit_theirs("live", At("on_train_batch_end", 7, action=lambda _: shutil.copytree("live", "copy")))
    fit_theirs("copy")
    assert_same_weights("live", "copy")


def test_a_projects_own_curves_get_one_file_each():
    def draw(trainer, *_):
        trainer.logger.experiment.add_scalars("losses", {"a": 1.0, "b": 2.0}, trainer.global_step)

    fit_theirs("run", LambdaCallback(on_train_batch_end=draw), logger=True, max_steps=3)
    (file,) = Path("run/tensorboard/losses_b").iterdir()
    assert [event.value for event in EventAccumulator(str(file)).Reload().Scalars("losses")] == [2.0] * 6
