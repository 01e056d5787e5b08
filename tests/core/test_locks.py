import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from litrig.core.parallel.locks import can_lock, one_at_a_time


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr("litrig.core.parallel.locks._TOUCH_EVERY_SECONDS", 0.02)
    monkeypatch.setattr("litrig.core.parallel.locks._ABANDONED_AFTER_SECONDS", 0.5)


def two_holders(folder, seconds):
    events = []

    def hold(_):
        with one_at_a_time(folder / ".lock"):
            events.append("in")
            time.sleep(seconds)
            events.append("out")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(hold, range(2)))
    return events


def test_holders_take_turns(tmp_path):
    assert two_holders(tmp_path, 0.1) == ["in", "out", "in", "out"]


def test_a_lock_that_is_held_is_not_taken_for_a_missing_flock(tmp_path):
    with one_at_a_time(tmp_path / ".lock"):
        assert can_lock(tmp_path / ".lock")


def test_without_flock_a_slow_holder_keeps_its_turn(no_flock, tmp_path):
    assert not can_lock(tmp_path / ".lock")
    assert two_holders(tmp_path, 0.8) == ["in", "out", "in", "out"]


def test_without_flock_a_holder_killed_on_another_machine_is_not_waited_for_long(no_flock, tmp_path):
    with one_at_a_time(tmp_path / ".lock"):
        left_by_a_kill = (tmp_path / ".lock-holder").read_text()
    (tmp_path / ".lock-holder").write_text(left_by_a_kill.replace(os.uname().nodename, "another-machine"))
    with one_at_a_time(tmp_path / ".lock"):
        assert "another-machine" not in (tmp_path / ".lock-holder").read_text()
    assert not (tmp_path / ".lock-holder").exists()
