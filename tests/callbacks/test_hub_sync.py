import itertools
import json
import multiprocessing
import os
import shutil
import threading
import time
from pathlib import Path

import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from litrig import workflows
from litrig.callbacks import HubSync
from litrig.core import RunError, UserError
from litrig.core.stores.hub_client import hub_api
from tests.fake_hub import QUOTA_MESSAGE, READ_TOKEN, TOKEN, Repo
from tests.processes import wait_for
from tests.projects import (
    At,
    TheirData,
    TheirModule,
    assert_same_weights,
    fit_theirs,
    gpt_args,
    history,
    last_checkpoint,
    signal_at,
)

REPO = "me/runs"


def fit(run_dir, *callbacks, hub=None, **options):
    quick = {"repo_id": REPO, "min_commit_seconds": 0, "timeout_seconds": 1, "grace_seconds": 20}
    return fit_theirs(run_dir, *callbacks, hub=quick | (hub or {}), **{"checkpoint": {"every_n_steps": 2}, **options})


def stop_at(step):
    return At("on_train_batch_end", step)


def when(step, action):
    return At("on_train_batch_start", step, action=lambda _: action())


def failing(route, *faults):
    """Meets the first calls of one route with these faults."""
    queue = list(faults)
    return lambda called: queue.pop(0) if called == route and queue else None


def rewrite_manifest(hub, **heartbeat):
    manifest = hub.manifest(REPO, "run")
    manifest["heartbeat"] |= heartbeat
    hub.repos[REPO].write({"run/backup.json": json.dumps(manifest | {"writer": "someone else"}).encode()})


def test_an_empty_machine_pulls_the_run_and_goes_on_exactly(hub, litrig, tokens):
    litrig(*gpt_args(tokens, "whole"))
    os.environ["HF_REPO_ID"] = REPO
    litrig(*gpt_args(tokens, "run", signal_at("on_train_batch_end", 7)), status=143)
    repo = hub.repos[REPO]
    assert repo.private
    names = ["backup.json", "checkpoints/last.ckpt", "config.yaml", "status.md", "telemetry.jsonl", "train.log"]
    assert {f"run/{name}" for name in names} <= {path for _, _, paths in repo.commits for path in paths}
    # Not always the last commit: an upload that began before the stop is followed by a status of its own.
    together = next(paths for _, message, paths in repo.commits if "checkpoint of step 7" in message)
    assert {"run/backup.json", "run/checkpoints/last.ckpt", "run/telemetry.jsonl"} <= set(together)
    assert "backed up: step 7" in repo.read("run/status.md").decode()
    assert "stopped" in litrig("status", f"hf://{REPO}/run")
    run_id = Path("run/run.json").read_text()

    shutil.rmtree("run")
    assert "Pulling step 7" in litrig(*gpt_args(tokens, "run"))
    assert_same_weights("whole", "run")
    assert_same_weights("whole", "run", "best.ckpt")
    assert history("whole", "train/loss", "val/loss") == history("run", "train/loss", "val/loss")
    assert Path("run/run.json").read_text() == run_id
    assert repo.read("run/checkpoints/last.ckpt") == Path("run/checkpoints/last.ckpt").read_bytes()
    assert workflows.status("run")["backup"]["step"] == workflows.status(f"hf://{REPO}/run")["backup"]["step"] == 12
    assert not [path for path in Path("run").rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]

    shutil.rmtree("run")
    assert "already finished" in litrig(*gpt_args(tokens, "run"))


def test_the_later_step_wins(hub):
    fit_theirs("whole")
    fit("run", stop_at(3))
    shutil.copytree("run", "old/run")
    fit("run", stop_at(8))
    assert fit("old/run", stop_at(9))[0].trained_here() == 8
    fit_theirs("run", stop_at(12))
    assert fit("run")[0].trained_here() == 3 * 8
    assert_same_weights("whole", "run")


def test_a_run_that_went_back_replaces_its_later_backup(hub):
    fit("run", stop_at(9), checkpoint={"every_n_steps": 2, "keep_last": -1})
    cure = {"model": {"lr": 0.001}, "allow_changes": True, "ckpt_path": "run/checkpoints/step-00000002.ckpt"}
    fit("run", stop_at(4), **cure)
    shutil.rmtree("run")
    assert fit("run", stop_at(5), **cure)[0].trained_here() == 8


@pytest.mark.parametrize(
    ("token", "repo_id", "message"),
    [
        (None, REPO, "Set HF_TOKEN"),
        ("hf_wrong", REPO, "Invalid credentials.*HF_TOKEN"),
        (READ_TOKEN, REPO, "may only read"),
        (TOKEN, "no-owner", "must be OWNER/NAME"),
        (TOKEN, "me/public", "is public.*allow_public=True"),
        (TOKEN, "me/taken", "files that are not this run's"),
    ],
)
def test_a_bad_token_or_repository_fails_before_step_1(hub, token, repo_id, message):
    hub.repos.update({REPO: Repo(), "me/public": Repo(private=False), "me/taken": Repo()})
    hub.repos["me/taken"].write({"run/notes.txt": b"mine"})
    os.environ.pop("HF_TOKEN")
    os.environ.update({"HF_TOKEN": token} if token else {})
    with pytest.raises(UserError, match=message):
        fit("run", hub={"repo_id": repo_id})
    assert not Path("run/telemetry.jsonl").exists()
    assert sum(len(repo.commits) for repo in hub.repos.values()) == 1


def test_a_public_repository_with_consent(hub):
    hub.repos[REPO] = Repo(private=False)
    fit("run", hub={"allow_public": True})
    assert hub.backed_up_step(REPO, "run") == 15


def test_another_run_of_the_same_name_is_refused(hub):
    fit("run", stop_at(3))
    head = hub.repos[REPO].head
    fit_theirs("other/run", stop_at(9))
    with pytest.raises(UserError, match="belongs to another run"):
        fit("other/run")
    with pytest.raises(UserError, match=r"model\.width"):
        fit("empty/run", model={"width": 3})
    assert hub.repos[REPO].head == head


def test_a_second_writer_on_this_machine_is_refused_at_once(hub):
    def second():
        wait_for(lambda: hub.backed_up_step(REPO, "run"))
        with pytest.raises(UserError, match="Another process is backing up"):
            fit("elsewhere/run")

    fit("run", when(5, second))
    assert hub.backed_up_step(REPO, "run") == 15


def test_a_writer_on_another_machine_keeps_its_folder_while_it_lives(hub, capsys):
    def beat_from_afar():
        rewrite_manifest(hub, state="running", time=time.time(), process={"machine": "far away", "pid": 1})

    fit("run", stop_at(3))
    beat_from_afar()
    commits = len(hub.repos[REPO].commits)
    assert fit("run", when(5, lambda: time.sleep(0.5)), when(9, beat_from_afar))[1] == 0
    assert len(hub.repos[REPO].commits) == commits + 1
    assert "BACKUP FAILED: Another process is backing up" in capsys.readouterr().err

    rewrite_manifest(hub, time=time.time() - 3600)
    fit("run")
    assert hub.backed_up_step(REPO, "run") == 15


@pytest.mark.parametrize(
    "fault",
    [
        ("commit", 503, 429),
        ("put", 503),
        ("commit", 3.0),
        ("put", 3.0),
        ("commit", "lose the answer"),
        ("info", "corrupt"),
    ],
)
def test_an_outage_is_retried(hub, fault):
    assert fit("run", when(1, lambda: setattr(hub, "fault", failing(*fault))))[1] == 0
    assert hub.repos[REPO].read("run/checkpoints/last.ckpt") == Path("run/checkpoints/last.ckpt").read_bytes()
    assert workflows.status("run")["backup"]["error"] is None


def test_an_outage_never_stops_training_and_the_same_command_catches_up(hub, capsys):
    fit("run", stop_at(3))
    hub.fault = lambda route: 503
    assert fit("run", hub={"grace_seconds": 0.5})[1] == 0
    assert last_checkpoint("run")["global_step"] == 15
    assert "BACKUP FAILED" in capsys.readouterr().err
    hub.fault = lambda route: None
    fit("run")
    assert hub.backed_up_step(REPO, "run") == 15


def test_a_full_quota_is_a_failed_backup_and_no_outage(hub, litrig, capsys):
    calls = []
    hub.fault = lambda route: calls.append(route) or ("quota" if route == "batch" else None)
    assert fit("run", hub={"min_commit_seconds": 60, "grace_seconds": 600})[1] == 0
    printed = capsys.readouterr().err
    assert "BACKUP FAILED" in printed
    assert QUOTA_MESSAGE in printed
    assert "retried" not in printed
    assert calls.count("batch") <= 2
    assert QUOTA_MESSAGE in litrig("status", "run")
    assert QUOTA_MESSAGE in hub.repos[REPO].read("run/status.md").decode()


@pytest.mark.parametrize("fault", [503, 429, 2.0, "corrupt"])
def test_with_no_hub_and_nothing_local_it_never_starts_afresh(hub, fault):
    fit("run", stop_at(3))
    shutil.rmtree("run")
    hub.fault = lambda route: fault if route == "download" else None
    with pytest.raises(RunError, match="will not start afresh"):
        fit("run")
    assert not list(Path().glob("run/checkpoints/*.ckpt"))


def test_a_damaged_download_is_fetched_again(hub):
    fit_theirs("whole")
    fit("run", stop_at(3))
    shutil.rmtree("run")
    hub.fault = failing("download", None, None, "corrupt")
    fit("run")
    assert_same_weights("whole", "run")


def test_the_newest_wins_when_uploads_lag(hub):
    released = []
    hub.fault = lambda route: wait_for(lambda: released) and None if route == "put" else None

    def upload_has_begun():
        wait_for(lambda: list(Path("run/checkpoints").glob(".*-last.ckpt.partial")))

    fit("run", when(2, upload_has_begun), when(14, lambda: released.append(True)), hub={"timeout_seconds": 60})
    steps = [int(message.split()[-1]) for _, message, _ in hub.repos[REPO].commits if "checkpoint" in message]
    assert steps in ([2, 15], [2, 14, 15])


def test_commits_are_spaced_and_the_status_goes_up_on_its_own(hub):
    def messages(kind):
        return [moment for moment, message, _ in hub.repos[REPO].commits if kind in message]

    def stall():
        wait_for(lambda: len(messages("status at step 9")) >= 2 and len(messages("checkpoint")) >= 2)

    first = when(2, lambda: wait_for(lambda: messages("checkpoint")))
    fit("run", first, when(9, stall), hub={"min_commit_seconds": 1.5, "status_minutes": 0.005})
    assert all(later - earlier >= 1.5 for earlier, later in itertools.pairwise(messages("checkpoint")[:2]))


def test_the_grace_time_bounds_the_last_upload(hub, capsys):
    hub.fault = lambda route: 30.0 if route == "put" else None
    assert fit("run", stop_at(1), hub={"grace_seconds": 0.5, "timeout_seconds": 60})[1] == 143
    assert "did not finish within 0.5 s" in capsys.readouterr().err
    assert hub.backed_up_step(REPO, "run") == 0


def test_an_upload_that_fails_after_its_fit_has_ended_leaves_the_next_fit_alone(hub, capsys):
    fit_has_ended = threading.Event()
    hub.fault = lambda route: fit_has_ended.wait(30) and 403 if route == "put" else None
    others = set(threading.enumerate())
    fit("run", stop_at(1), hub={"grace_seconds": 1.5, "timeout_seconds": 60})
    uploads = [thread for thread in set(threading.enumerate()) - others if thread.name == "backup"]
    capsys.readouterr()
    Path("run/backup.json").write_text("the next fit's")
    fit_has_ended.set()
    for upload in uploads:
        upload.join(60)
    assert "WARNING" not in capsys.readouterr().err
    assert Path("run/backup.json").read_text() == "the next fit's"


def test_only_this_runs_superseded_checkpoints_are_deleted(hub):
    fit("run-2", stop_at(2), model={"lr": 0.5})
    fit("run-2", stop_at(3), model={"lr": 0.5})
    repo = hub.repos[REPO]
    others = set(repo.objects)
    fit("run", stop_at(1))
    released = repo.trees[repo.head]["run/checkpoints/last.ckpt"]
    repo.write({"release/model.ckpt": released})
    for step in (3, 7, 11):
        fit("run", stop_at(step), hub={"delete_superseded": True})
    current = {repo.trees[repo.head][f"run/checkpoints/{name}.ckpt"] for name in ("last", "best")}
    assert set(repo.objects) == others | current | {released}


def test_it_serves_a_stock_trainer_with_lightnings_own_checkpoints(hub):
    def stock_fit(epochs, resume=True):
        sync, model = HubSync("run", REPO), TheirModule()
        saver = ModelCheckpoint("run/checkpoints", save_last=True)
        trainer = lightning.Trainer(max_epochs=epochs, logger=False, callbacks=[sync, saver])
        trainer.fit(model, TheirData(), ckpt_path=sync.resume_path() if resume else None)
        return model.trained_here()

    assert stock_fit(1) == 40
    shutil.rmtree("run")
    assert stock_fit(2) == 40
    assert hub.backed_up_step(REPO, "run") == 20
    shutil.rmtree("run")
    with pytest.raises(UserError, match="about to start afresh"):
        stock_fit(3, resume=False)


def test_status_of_a_remote_run_that_fell_silent(hub, litrig):
    fit("run", stop_at(3))
    rewrite_manifest(hub, state="running", time=time.time() - 3600, process={"machine": "far away", "pid": 1})
    assert "dead, last heard 1 h" in litrig("status", f"hf://{REPO}/run", status=1)
    assert "has no run named other" in litrig("status", f"hf://{REPO}/other", status=2)


def test_secrets_stay_out_of_the_run_folder():
    os.environ["WANDB_API_KEY"] = "k" * 40
    config = {"logger": {"api_key": "abc123", "uri": "https://me:hunter2@host/x", "note": f"{TOKEN} {'k' * 40}"}}
    fit_theirs("run", config=config)
    everything = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert not [secret for secret in ("abc123", "hunter2", TOKEN, "k" * 40) if secret.encode() in everything]


def test_a_damaged_last_does_not_let_an_older_backup_win(hub):
    fit("run", stop_at(2))
    fit_theirs("run", stop_at(9), checkpoint={"every_n_steps": 2})
    os.truncate("run/checkpoints/last.ckpt", 100)
    assert fit("run", stop_at(9))[0].trained_here() == 8


def test_a_short_second_run_does_not_take_a_folder_that_may_be_in_use(hub, capsys):
    fit("run", stop_at(3))
    rewrite_manifest(hub, state="running", time=time.time(), process={"machine": "far away", "pid": 1})
    head = hub.repos[REPO].head
    fit("run", stop_at(5), hub={"grace_seconds": 1})
    assert hub.repos[REPO].head == head
    assert "BACKUP FAILED: another machine" in capsys.readouterr().err


def test_a_changed_state_on_the_hub_is_left_alone_loudly(hub, capsys):
    fit("run", stop_at(2))
    shutil.copytree("run", "other/run")
    fit("other/run", stop_at(3), model={"lr": 0.5}, allow_changes=True)
    hub.fault = lambda route: 503
    fit("run", when(3, lambda: setattr(hub, "fault", lambda route: None)))
    assert hub.backed_up_step(REPO, "run") == 3
    assert "BACKUP FAILED: the Hub has a later or a changed state" in capsys.readouterr().err
    fit("run", stop_at(4), model={"lr": 0.5})
    assert last_checkpoint("run", "abandoned-1/best.ckpt")["global_step"] == 15


def test_an_abandoned_best_or_an_edited_log_does_not_come_back(hub, capsys):
    fit("run", stop_at(6), checkpoint={"every_n_steps": 2, "keep_last": -1})
    fit("run", stop_at(3), ckpt_path="run/checkpoints/step-00000002.ckpt")
    hub.repos[REPO].write({"run/train.log": b"edited"})
    shutil.rmtree("run")
    assert fit("run", stop_at(4))[1] == 143
    assert not Path("run/checkpoints/best.ckpt").exists()
    assert "train.log is missing or has changed" in capsys.readouterr().err


def test_a_worker_forked_in_the_middle_of_a_request_starts(hub):
    from huggingface_hub import get_session

    def request():
        with get_session()._transport._pool._optional_thread_lock:
            holding.set()
            forked.wait()

    hub_api(60)
    holding, forked = threading.Event(), threading.Event()
    threading.Thread(target=request).start()
    holding.wait()
    worker = multiprocessing.get_context("fork").Process(target=int)
    worker.start()
    forked.set()
    worker.join(20)
    status = worker.exitcode
    worker.kill()
    assert status == 0
