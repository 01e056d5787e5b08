"""Backups to a folder or a bucket. Those marked `cloud` need the extras and a server: see `make test-cloud`."""

import hashlib
import json
import os
import shutil
import socket
import sys
import threading
import time
import uuid
from errno import ENOSPC
from functools import partial
from pathlib import Path

import pytest

from litrig import workflows
from litrig.callbacks import BackupSync
from litrig.core import RunError, UserError
from litrig.core.stores.addresses import store_at
from litrig.core.stores.filesystems import Folder
from litrig.core.stores.plain import stored_path
from litrig.core.stores.store import BEST, LAST, generations
from tests.callbacks.test_hub_sync import stop_at, when
from tests.cloud_servers import BUCKET, SECRET, Seaweed, free_ports
from tests.fake_hub import QUOTA_MESSAGE, READ_TOKEN, Bucket
from tests.processes import wait_for
from tests.projects import assert_same_weights, fit_theirs, gpt_args, history, last_checkpoint, signal_at

cloud = pytest.mark.cloud
#: The logic is the same for every store, so the fast tests take a folder.
STORES = [
    "folder",
    pytest.param("bucket", marks=pytest.mark.slow),
    *(pytest.param(s, marks=cloud) for s in ("s3", "gs")),
]


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    yield server
    server.kill()


@pytest.fixture(scope="module")
def gcs_emulator():
    from gcp_storage_emulator.server import create_server

    (port,) = free_ports(1)
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def folder():
    Path("drive").mkdir()
    return str(Path("drive").absolute())


@pytest.fixture
def bucket(hub):
    return "hf://buckets/me/runs"


@pytest.fixture
def s3(seaweed, isolated):
    os.environ.update(seaweed.env)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def gs(gcs_emulator, isolated, monkeypatch):
    from fsspec.config import conf

    os.environ["STORAGE_EMULATOR_HOST"] = gcs_emulator
    for scheme in ("gs", "gcs"):
        monkeypatch.setitem(conf, scheme, {"token": "anon", "endpoint_url": gcs_emulator})
    return f"gs://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=STORES)
def url(request):
    return request.getfixturevalue(request.param)


def fit(url, run_dir, *callbacks, backup=None, **options):
    quick = {"url": url, "min_interval_seconds": 0, "timeout_seconds": 10, "grace_seconds": 60}
    options = {"checkpoint": {"every_n_steps": 2}, **options}
    return fit_theirs(run_dir, *callbacks, backup=quick | (backup or {}), **options)


def manifest_of(url):
    return store_at(f"{url}/run").manifest()


def backed_up_step(url):
    return ((manifest_of(url) or {}).get("position") or [0, 0])[1]


def wait_for_backup(step):
    wait_for(lambda: f"Backed up step {step} " in Path("run/train.log").read_text(), 180, pause=0.02)


def path_of(generation, name=LAST):
    return stored_path(name, generation["files"][name])


def two_generations(url):
    """Leaves steps 6 and 8 in the store, and an empty machine."""
    for step in (6, 8):
        fit(url, "run", stop_at(step), checkpoint={})
    shutil.rmtree("run")
    return generations(manifest_of(url))


def test_an_empty_machine_pulls_the_run_and_goes_on_exactly(url):
    fit_theirs("whole")
    assert fit(url, "run", stop_at(7))[1] == 143
    assert workflows.status(f"{url}/run")["state"] == "stopped"
    shutil.rmtree("run")
    assert fit(url, "run")[0].trained_here() == 8 * 8
    assert_same_weights("whole", "run")
    assert_same_weights("whole", "run", "best.ckpt")
    assert history("whole", "train/loss", "val_loss") == history("run", "train/loss", "val_loss")
    assert workflows.status("run")["backup"]["step"] == workflows.status(f"{url}/run")["backup"]["step"] == 15


def test_the_backup_is_whole_after_every_write_and_its_room_is_bounded(url, monkeypatch):
    store = store_at(f"{url}/run")
    faults, counts = [], []

    def inspect():
        counts.append(sum(path.startswith("checkpoints/") and path.endswith(".ckpt") for path in store.sizes()))
        manifest = store.manifest()
        if manifest is None and not store.is_empty():
            faults.append("files without a manifest")
        for generation in generations(manifest) if manifest else ():
            for name, sha256 in generation["files"].items():
                if hashlib.sha256(b"".join(store.read(name, sha256, 0))).hexdigest() != sha256:
                    faults.append(name)

    def inspected(operation):
        def run(*args):
            with one_at_a_time:
                operation(*args)
                try:
                    inspect()
                except FileNotFoundError as error:
                    faults.append(error)

        return run

    one_at_a_time = threading.Lock()
    for name in ("put", "delete"):
        monkeypatch.setattr(type(store), name, inspected(getattr(type(store), name)))
    fit(url, "run", *(when(step, partial(wait_for_backup, step)) for step in (2, 6, 12)))
    assert faults == []
    assert max(counts) <= 5
    assert 2 <= counts[-1] <= 3
    assert [generation["position"][1] for generation in generations(store.manifest())] in ([15, 12], [15, 14])


@pytest.mark.parametrize("state", ["missing", "half there"])
def test_a_store_that_syncs_late_gives_the_generation_before(url, state, capsys):
    fit_theirs("whole")
    newest, before = two_generations(url)
    store = store_at(f"{url}/run")
    store.delete(path_of(newest)) if state == "missing" else store.put(path_of(newest), b"PK")
    assert fit(url, "run", stop_at(7), checkpoint={})[0].trained_here() == 8
    assert "Falling back to step 6" in capsys.readouterr().err
    assert [generation["position"][1] for generation in generations(manifest_of(url))] == [7, 6]
    assert path_of(before) in store.sizes()
    shutil.rmtree("run")
    fit(url, "run")
    assert_same_weights("whole", "run")
    assert_same_weights("whole", "run", "best.ckpt")


def test_with_both_generations_damaged_it_never_starts_afresh(url):
    for generation in two_generations(url):
        store_at(f"{url}/run").put(path_of(generation), b"damaged")
    with pytest.raises(RunError, match="will not start afresh"):
        fit(url, "run", backup={"timeout_seconds": 0.5})
    assert not list(Path().glob("run/checkpoints/*.ckpt"))


@pytest.mark.slow
def test_the_later_step_wins(url):
    fit(url, "run", stop_at(3))
    shutil.copytree("run", "old/run")
    fit(url, "run", stop_at(8))
    assert fit(url, "old/run", stop_at(9))[0].trained_here() == 8
    fit_theirs("run", stop_at(12))
    assert fit(url, "run")[0].trained_here() == 3 * 8


@pytest.mark.slow
def test_another_run_and_foreign_files_are_refused_before_anything_is_pulled(url, capsys):
    fit(url, "run", stop_at(3))
    store = store_at(f"{url}/run")
    before = store.manifest(), store.sizes()
    fit_theirs("other/run", stop_at(1))
    with pytest.raises(UserError, match="belongs to another run"):
        fit(url, "other/run")
    with pytest.raises(UserError, match=r"model\.width"):
        fit(url, "empty/run", model={"width": 3})
    assert "Pulling" not in capsys.readouterr().err
    assert (store.manifest(), store.sizes()) == before
    store_at(f"{url}/ru").put("notes.txt", b"mine")
    with pytest.raises(UserError, match="files that are not this run's"):
        fit(url, "ru")
    assert store_at(f"{url}/ru").sizes() == {"notes.txt": 4}


@pytest.mark.slow
def test_a_second_writer_is_refused(url, capsys):
    def second_one_here():
        wait_for_backup(4)
        with pytest.raises(UserError, match="Another process is backing up"):
            fit(url, "elsewhere/run")

    def beat_from_afar():
        manifest = manifest_of(url) | {"writer": "someone else"}
        manifest["heartbeat"] |= {"state": "running", "time": time.time(), "process": {"machine": "far", "pid": 1}}
        store_at(f"{url}/run").put("backup.json", json.dumps(manifest).encode())

    fit(url, "run", when(4, second_one_here), stop_at(5))
    beat_from_afar()
    assert fit(url, "run", when(9, beat_from_afar))[1] == 0
    assert backed_up_step(url) == 5
    assert "BACKUP FAILED: Another process is backing up" in capsys.readouterr().err


@pytest.mark.slow
def test_every_verb_takes_the_url(url, litrig, tokens):
    run = f"{url}/run"
    litrig(*gpt_args(tokens, "run", f"--backup.url={url}", signal_at("on_train_batch_end", 7)), status=143)
    before = store_at(run).sizes()
    assert "stopped" in litrig("status", run)
    assert "://" in url or f"{run}  stopped" in litrig("status", url)
    assert workflows.generate(run, seed=0, max_new_tokens=9) == workflows.generate("run", seed=0, max_new_tokens=9)
    assert "of step 5" in litrig("validate", run)
    assert "of step 7" in litrig("test", run, "--ckpt_path=last")
    litrig("export", run, "--out=export")
    litrig("report", run)
    assert "stopped at step 7" in Path("report.html").read_text()
    assert "Starting from the weights of" in litrig(*gpt_args(tokens, "tuned", f"--init_from={run}", steps=1))
    assert last_checkpoint("tuned")["litrig"]["started_from"] == {"name": "run", "is_hub_model": False}
    assert "not a URL or a backup" in litrig(*gpt_args(tokens, run), status=2)
    assert ("has no run named" if "://" in url else "is no folder") in litrig("status", f"{url}/other", status=2)
    assert store_at(run).sizes() == before
    assert not [path for path in Path("run").rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


# A folder.


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://host/runs", "has no store at"),
        ("hf://me/runs", "For a model repository"),
        ("s3://key:hunter2@bucket", "must have no keys"),
        ("s3://bucket/../other", "relative part"),
        (Path("s3://bucket"), "needs two slashes"),
        (".", "one in the other"),
        ("run/backups", "one in the other"),
    ],
)
def test_a_bad_url_is_refused(url, message):
    with pytest.raises(UserError, match=message) as refusal:
        BackupSync("run", url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs.core", "gcs")])
def test_a_missing_extra_is_named(monkeypatch, scheme, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setitem(sys.modules, package.partition(".")[0], None)
    with pytest.raises(UserError, match=rf"\[{extra}\]"):
        fit(f"{scheme}://bucket", "run")


def test_a_url_replaces_the_repository_of_the_environment_but_not_one_that_was_given(folder):
    with pytest.raises(UserError, match="A run has one backup"):
        fit(folder, "run", hub={"repo_id": "me/runs"})
    os.environ["HF_REPO_ID"] = "me/runs"
    fit(folder, "run", stop_at(1))
    assert backed_up_step(folder) == 1


def test_a_disk_that_is_not_mounted_is_no_empty_store(folder):
    for url in (f"{folder}/backups", f"{folder}/MyDrive/backups"):
        with pytest.raises(UserError, match="not mounted"):
            fit(url, "run")
    assert not list(Path(folder).iterdir())


@pytest.mark.slow
def test_a_folder_that_goes_away_for_a_while(folder, capsys):
    def unmount():
        wait_for_backup(6)
        Path(folder).rename("away")

    def mount():
        wait_for(lambda: workflows.status("run")["backup"]["error"])
        Path("away").rename(folder)

    assert fit(folder, "run", when(6, unmount), when(11, mount))[1] == 0
    assert capsys.readouterr().err.count("cannot be reached") == 1
    assert backed_up_step(folder) == 15
    assert workflows.status("run")["backup"]["error"] is None


@pytest.mark.slow
def test_a_backup_that_is_deleted_goes_up_again_with_its_best(folder):
    def delete():
        wait_for_backup(6)
        Path(folder, "run").rename("deleted")

    fit(folder, "run", when(6, delete), stop_at(7))
    manifest = manifest_of(folder)
    assert all(Path(folder, "run", path_of(manifest, name)).is_file() for name in (LAST, BEST))


@pytest.mark.slow
def test_a_full_disk_is_a_failed_backup_and_the_same_command_catches_up(folder, monkeypatch, capsys):
    def no_room(*_):
        raise OSError(ENOSPC, "No space left on device")

    fit(folder, "run", stop_at(3))
    with monkeypatch.context() as patch:
        patch.setattr("litrig.core.stores.filesystems.atomic_copy", no_room)
        assert fit(folder, "run")[1] == 0
    printed = capsys.readouterr().err
    assert "BACKUP FAILED" in printed and "retried" not in printed
    assert "No space left" in Path(folder, "run/status.md").read_text()
    assert backed_up_step(folder) == 3
    fit(folder, "run")
    assert backed_up_step(folder) == 15


def test_a_fit_that_has_lost_its_run_folder_backs_up_nothing_more(folder):
    def delete():
        wait_for_backup(4)
        Path("run").rename("moved")

    with pytest.raises(RunError, match="deleted, moved or taken"):
        fit(folder, "run", when(4, delete))
    assert backed_up_step(folder) == 4
    assert not Path("run/backup.json").exists()


def test_only_the_backups_own_files_are_deleted(folder):
    store = Folder(folder, "run", 1)
    old = stored_path(LAST, "0" * 64)
    for path in (old, "checkpoints/mine.ckpt", "notes.txt"):
        store.put(path, b"weights")
    os.link(Path(folder, "run", old), "kept.ckpt")
    store.free_space(None)
    assert sorted(store.sizes()) == ["checkpoints/mine.ckpt", "notes.txt"]
    assert Path("kept.ckpt").read_bytes() == b"weights"


# A bucket of the Hub.


def test_a_bucket_is_private_and_needs_a_token_that_may_write(hub, bucket):
    hub.buckets["me/public"] = Bucket(private=False)
    with pytest.raises(UserError, match=r"is public.*allow_public"):
        fit("hf://buckets/me/public", "run")
    fit(bucket, "run", stop_at(1))
    assert hub.buckets["me/runs"].private
    assert Path("run/checkpoints/last.ckpt").read_bytes() in hub.buckets["me/runs"].files.values()
    for token, message in ((READ_TOKEN, "may only read"), ("hf_wrong", "Invalid credentials")):
        os.environ["HF_TOKEN"] = token
        with pytest.raises(UserError, match=message):
            fit(bucket, "run")


@pytest.mark.slow
def test_a_bucket_that_is_down_or_full(hub, bucket, capsys):
    fit(bucket, "run", stop_at(3))
    shutil.rmtree("run")
    hub.fault = lambda route: 503
    with pytest.raises(RunError, match="will not start afresh"):
        fit(bucket, "run", backup={"timeout_seconds": 1})
    hub.fault = lambda route: "quota" if route == "xet_token" else None
    assert fit(bucket, "run")[0].trained_here() == 12 * 8
    assert QUOTA_MESSAGE in capsys.readouterr().err
    hub.fault = lambda route: None
    fit(bucket, "run")
    assert backed_up_step(bucket) == 15


# S3 and Google Cloud Storage.


@cloud
@pytest.mark.parametrize(
    "change", [{"AWS_ACCESS_KEY_ID": "unknown"}, {"AWS_ACCESS_KEY_ID": "reader"}, {"AWS_SECRET_ACCESS_KEY": "wrong"}]
)
def test_a_bad_s3_key_fails_before_step_1(s3, change):
    os.environ.update(change)
    with pytest.raises(UserError, match=r"refused the backup.*AWS_ACCESS_KEY_ID"):
        fit(s3, "run")
    assert not Path("run/telemetry.jsonl").exists()


@cloud
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_file_of_several_parts_and_a_download_that_goes_on(request, scheme):
    store = store_at(request.getfixturevalue(scheme) + "/run")
    content = os.urandom(20 << 20)
    sha256 = hashlib.sha256(content).hexdigest()
    Path("large").write_bytes(content)
    store.stage(LAST, Path("large"), sha256)
    Path("pulled").write_bytes(content[:1234567])
    store.download(LAST, sha256, Path("pulled"))
    assert Path("pulled").read_bytes() == content


@cloud
def test_an_s3_server_that_is_killed_during_an_upload_and_during_a_download(s3, seaweed, capsys):
    wide = {"model": {"width": 400_000}, "checkpoint": {}, "max_steps": 3, "limit_val_batches": 0}
    client = seaweed.client()
    kills = []

    def unfinished_uploads():
        return client.list_multipart_uploads(Bucket=BUCKET, Prefix=s3.split("/")[-1]).get("Uploads")

    def bytes_pulled():
        return sum(path.stat().st_size for path in Path().glob("run/checkpoints/.pulled-*"))

    def kill_when(is_under_way):
        def kill():
            wait_for(is_under_way, 300)
            seaweed.kill()
            kills.append(bytes_pulled())
            time.sleep(3)
            seaweed.start()

        thread = threading.Thread(target=kill)
        thread.start()
        return thread

    patient = {"timeout_seconds": 180, "grace_seconds": 300}
    fit_theirs("whole", **wide)
    killer = kill_when(unfinished_uploads)
    fit(s3, "run", stop_at(2), backup=patient, **wide)
    killer.join()
    assert "cannot be reached" in capsys.readouterr().err
    assert backed_up_step(s3) == 2
    assert not unfinished_uploads()
    size = Path("run/checkpoints/last.ckpt").stat().st_size

    shutil.rmtree("run")
    killer = kill_when(bytes_pulled)
    assert fit(s3, "run", backup=patient, **wide)[0].trained_here() == 8
    killer.join()
    assert "Trouble with" in capsys.readouterr().err
    assert 0 < kills[1] < size
    assert_same_weights("whole", "run")


@cloud
def test_with_s3_down_and_nothing_local_it_never_starts_afresh(s3):
    with socket.socket() as ours:  # bound, so that the port is no one else's, and not listening
        ours.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{ours.getsockname()[1]}"
        os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ENDPOINT_URL_S3=endpoint)
        with pytest.raises(RunError, match="will not start afresh"):
            fit(s3, "run", backup={"timeout_seconds": 1})
