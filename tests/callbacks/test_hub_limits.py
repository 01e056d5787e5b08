"""A repository of the Hub as it is in use: Xet, quotas, tags, weak lines and long histories."""

import json
import shutil
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from litrig import workflows
from litrig.callbacks.backup.room import tell_room
from litrig.core import RunError, UserError
from litrig.core.stores.addresses import store_at
from litrig.core.stores.repository import HubRepository
from tests.callbacks.test_hub_sync import REPO, failing, fit, stop_at, when
from tests.processes import Command, point_hub_client_at, wait_for
from tests.projects import assert_same_weights, fit_theirs, gpt_args, signal_at

LAST = "run/checkpoints/last.ckpt"


@pytest.fixture
def xet(hub, monkeypatch):
    point_hub_client_at(hub.url, monkeypatch.setattr, xet=True)
    return hub


def test_xet_carries_a_backup_and_an_upload_that_stalls_is_tried_again(xet, capsys):
    xet.fault = failing("xorb", 60.0)
    fit("run", stop_at(1))
    assert "has not moved for 1 s" in capsys.readouterr().err
    assert xet.repos[REPO].read(LAST) == Path(LAST).read_bytes()
    assert "batch" not in xet.calls


@pytest.mark.parametrize(
    ("refusing", "status"), [("xet_token", 401), ("xet_token", 403), ("xorb", 401), ("shard", 403)]
)
def test_under_xet_a_refusal_is_no_outage(xet, capsys, refusing, status):
    xet.fault = lambda route: status if route == refusing else None
    fit("run", stop_at(1))
    printed = capsys.readouterr().err
    assert f"was refused ({status}" in printed
    assert "retried" not in printed


def test_deleting_what_is_superseded_cures_a_full_quota(hub):
    for step in (1, 2, 3):
        fit("run", stop_at(step), checkpoint={})
    hub.most_objects = 3
    fit("run", stop_at(4), checkpoint={}, hub={"delete_superseded": True})
    assert hub.backed_up_step(REPO, "run") == 4
    assert len(hub.repos[REPO].objects) == 1


def test_a_checkpoint_that_a_tag_or_a_branch_points_at_is_spared(hub):
    kept = {}
    for step, name in ((1, "tags"), (2, "branches"), (3, None), (4, None)):
        fit("run", stop_at(step), checkpoint={}, hub={"delete_superseded": True})
        repo = hub.repos[REPO]
        if name:
            getattr(repo, name)[name] = repo.head
            kept[name] = Path(LAST).read_bytes()
    assert {name: repo.read(LAST, name) for name in kept} == kept
    assert len(repo.objects) == 3


@pytest.mark.slow
def test_a_download_goes_on_where_it_broke(hub):
    fit_theirs("whole")
    fit("run", stop_at(3))
    size = Path(LAST).stat().st_size
    shutil.rmtree("run")
    hub.fault = failing("download", None, None, "cut", *[503] * 100)
    with pytest.raises(RunError, match="will not start afresh"):
        fit("run")
    (partial,) = Path("run/checkpoints").glob(".pulled-*")
    assert 0 < partial.stat().st_size < size / 2
    hub.fault = lambda route: "cut" if route == "download" else None
    fit("run")
    assert_same_weights("whole", "run")


@pytest.mark.parametrize("transfer", ["hub", "xet"])
@pytest.mark.slow
def test_a_429_on_the_commit_does_not_stage_the_checkpoint_again(request, transfer):
    hub = request.getfixturevalue(transfer)

    def limit_once_staged(route):
        staged = [call for call in hub.calls if call in ("batch", "xet_token")]
        return 429 if route == "commit" and staged and refusals and refusals.pop() else None

    refusals = [True, True]
    hub.fault = limit_once_staged
    fit("run", stop_at(1), hub={"timeout_seconds": 10})
    assert not refusals and hub.backed_up_step(REPO, "run") == 1
    assert hub.calls.count("batch") + hub.calls.count("xet_token") == 1


def test_a_name_clash_is_refused_before_the_pull(hub):
    fit("run", stop_at(3))
    with pytest.raises(UserError, match=r"model\.width"):
        fit("empty/run", model={"width": 3})
    assert hub.bytes_sent < Path(LAST).stat().st_size
    assert not list(Path().glob("empty/run/checkpoints/*"))


class Impatient(DDPStrategy):
    """Has a short timeout, once the ranks have found each other."""

    def setup_environment(self):
        super().setup_environment()
        self.barrier()
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=15))


@pytest.mark.slow
def test_a_pull_and_a_last_upload_may_outlast_ddps_timeout(hub, tokens):
    def run(*extra, status):
        strategy = json.dumps({"class_path": f"{__name__}.Impatient"})
        ranks = ("--trainer.devices=2", f"--trainer.strategy={strategy}", f"--hub.repo_id={REPO}")
        command = Command(gpt_args(tokens, "run", *ranks, *extra, steps=3), "output.txt")
        assert command.wait(400) == status, command.text
        return command.text

    def slow_once_pulling(route):
        return (
            stalls.pop() if route == "download" and stalls and list(Path().glob("run/checkpoints/.pulled*")) else None
        )

    hub.fault = failing("put", 20.0)
    run(signal_at("on_train_batch_end", 2), status=143)
    assert hub.backed_up_step(REPO, "run") == 2
    shutil.rmtree("run")
    stalls = [20.0]
    hub.fault = slow_once_pulling
    assert "Pulling step 2" in run(status=0)
    assert not stalls


@pytest.mark.slow
def test_status_pages_do_not_stay_in_the_history(hub):
    def wait_for_status_pages():
        wait_for(lambda: sum("status at step 1" in message for _, message, _ in hub.repos[REPO].commits) >= 4)
        found = workflows.status(f"hf://{REPO}/run")
        assert found["step"] == 1
        assert found["heartbeat_time"] > hub.manifest(REPO, "run")["heartbeat"]["time"]

    fit("run", when(1, wait_for_status_pages), stop_at(2), hub={"status_minutes": 0.002, "timeout_seconds": 10})
    repo = hub.repos[REPO]
    assert not repo.branches
    assert len(repo.history()) <= 3


def test_the_status_branch_of_a_run_that_never_saves_is_bounded(hub, monkeypatch):
    monkeypatch.setattr("litrig.core.stores.repository._BRANCH_IS_LONG", 2)
    monkeypatch.setattr("litrig.core.stores.repository._BRANCH_IS_FULL", 4)
    store = HubRepository(REPO, "run", 10)
    store.open(allow_public=False)
    for _ in range(11):
        store.manifest()
        beat = {"state": "running", "time": time.time()}
        manifest = {"format": 1, "run_id": "a", "writer": "b", "files": {}, "backup_error": None, "heartbeat": beat}
        store.commit([], manifest, "", "status")
        assert store.manifest() == manifest
    assert len(hub.repos[REPO].history()) == 3


def test_the_room_is_told_once_at_the_start(hub, capsys):
    fit("run")
    printed = capsys.readouterr().err
    assert printed.count("keeps every backup") == 1
    assert "by the run's end" in printed and "free account" not in printed


@pytest.mark.parametrize(
    ("address", "hours_left", "said", "is_warned"),
    [
        ("hf://me/runs/run", 24, "42 GB an hour, and 1.0 TB by the run's end", "will be full in 2 h 20 min"),
        ("hf://me/runs/run", 2, "42 GB an hour, and 91 GB by the run's end", ""),
        ("hf://buckets/me/runs/run", 24, "up to 21 GB", ""),
    ],
)
def test_the_room_of_7_gb_every_ten_minutes(capsys, address, hours_left, said, is_warned):
    tell_room(store_at(address), 7 * 10**9, 600, 3600 * hours_left, has_quota=True)
    printed = capsys.readouterr().err
    assert said in printed and is_warned in printed
    assert ("WARNING" in printed) == bool(is_warned)
