"""A large checkpoint is copied, and written while training goes on."""

import errno
import io
import threading
import time
import zipfile
from pathlib import Path

import pytest
import torch

from litrig.callbacks.resume import writer
from litrig.callbacks.resume.state_copy import StateCopier, size_in_bytes
from litrig.core import RunError, memory
from litrig.core.run import reading
from tests.projects import At, assert_same_weights, fit_theirs, last_checkpoint

OPTIONS = {"checkpoint": {"every_n_steps": 2, "keep_last": -1}}


@pytest.fixture
def background(monkeypatch):
    """Treats every checkpoint as large. The test may put a function in the list, which runs before each such write."""
    before_write = []
    save = torch.save

    def slow_save(*args):
        if threading.current_thread() is not threading.main_thread():
            for function in before_write:
                function()
        save(*args)

    monkeypatch.setattr(writer, "SMALLEST_IN_BACKGROUND", 0)
    monkeypatch.setattr(torch, "save", slow_save)
    return before_write


def files(run_dir):
    return sorted(path.name for path in Path(run_dir, "checkpoints").iterdir())


def test_every_file_is_what_a_foreground_save_writes(background):
    background.append(lambda: time.sleep(0.05))  # many steps
    fit_theirs("behind", **OPTIONS)
    fit_theirs("front", checkpoint=OPTIONS["checkpoint"] | {"in_background": False})
    assert "of which training waited" in Path("behind/train.log").read_text()
    assert "of which training waited" not in Path("front/train.log").read_text()
    assert files("behind") == files("front")
    for name in files("front"):
        assert_same_weights("behind", "front", name)
        states = (last_checkpoint(run, name)["optimizer_states"][0]["state"] for run in ("behind", "front"))
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_training_goes_on_during_the_write_and_a_stop_waits_for_it(background):
    later_step = threading.Event()
    overlapped = []
    background.append(lambda: overlapped.append(later_step.wait(20)))
    release = At("on_train_batch_end", 3, action=lambda _: later_step.set())
    assert fit_theirs("run", At("on_after_backward", 2), release, **OPTIONS)[1] == 143
    assert overlapped == [True]
    assert files("run") == ["last.ckpt", "step-00000002.ckpt"]
    fit_theirs("run", **OPTIONS)
    fit_theirs("whole", **OPTIONS)
    assert_same_weights("whole", "run")


def test_a_stop_gives_a_slow_write_more_than_the_grace(background, capsys):
    background.append(lambda: time.sleep(1.5))
    assert fit_theirs("run", At("on_after_backward", 2), heartbeat={"grace_seconds": 0.5}, **OPTIONS)[1] == 143
    assert "has not answered" not in capsys.readouterr().err
    assert last_checkpoint("run")["global_step"] == 3


def test_a_failed_write_ends_the_run(background):
    writes = []

    def second_fails():
        writes.append(True)
        if len(writes) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    background.append(second_fails)
    with pytest.raises(RunError, match=r"Cannot write a checkpoint.*No space left"):
        fit_theirs("run", **OPTIONS)
    assert files("run") == ["last.ckpt"]
    assert last_checkpoint("run")["global_step"] == 2


def test_with_too_little_memory_it_saves_in_the_foreground_and_says_so_once(background, monkeypatch, capsys):
    monkeypatch.setattr(writer, "available_bytes", lambda: 100)
    background.append(pytest.fail)
    fit_theirs("run", **OPTIONS)
    assert capsys.readouterr().err.count("Memory is too short") == 1
    assert "step-00000012.ckpt" in files("run")


def test_a_containers_limit_counts(monkeypatch):
    Path("groups/job/step").mkdir(parents=True)
    for folder, limit in (("job", "5000"), ("job/step", "max")):
        Path("groups", folder, "memory.max").write_text(f"{limit}\n")
        Path("groups", folder, "memory.stat").write_text("anon 1000\nfile 3000\nshmem 500\n")
    Path("own").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_CGROUPS", Path("groups"))
    monkeypatch.setattr(memory, "_OWN_CGROUPS", Path("own"))
    assert memory.available_bytes() == 3500


def test_a_copy_keeps_shared_memory_shared_and_is_apart_from_the_original():
    weight = torch.arange(12.0).view(3, 4)
    state = {"tied": [weight, weight.detach(), weight.T[1:]], "half": torch.ones(3, dtype=torch.bfloat16)}
    state |= {"sparse": weight.to_sparse(), "empty": torch.ones(0), "product": torch.ones(2, requires_grad=True) * 2}
    assert size_in_bytes(state) == 48 + 6
    copier = StateCopier()
    for _ in range(2):
        torch.save(state, file := io.BytesIO())
        copied = copier.copy(state)
        weight += 1
        file.seek(0)
        torch.testing.assert_close(copied, torch.load(file), rtol=0, atol=0)
        assert len({tensor.untyped_storage().data_ptr() for tensor in copied["tied"]}) == 1


def test_a_start_checks_the_last_checkpoint_once_and_again_when_it_changes(monkeypatch):
    fit_theirs("run", At("on_after_backward", 2))
    monkeypatch.setattr(reading, "_COARSEST_TIME_STAMP_SECONDS", 0.05)
    time.sleep(0.1)
    checks = []
    testzip = zipfile.ZipFile.testzip
    monkeypatch.setattr(zipfile.ZipFile, "testzip", lambda archive: checks.append(archive) or testzip(archive))
    last = Path("run/checkpoints/last.ckpt")
    assert all(reading.is_intact(last) for _ in range(3))
    assert len(checks) == 1
    with last.open("r+b") as file:
        file.seek(200)
        file.write(b"damage")
    assert not reading.is_intact(last)
