"""Runs killed at random moments, with the disk wiped each time and a store that fails at random.

python -m benchmarks.lost_machines --store hub|bucket|folder|s3

For s3, see tests/cloud_servers.py.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from litrig import cli
from litrig.callbacks.resume import writer
from litrig.core.stores.addresses import store_at
from litrig.core.stores.plain import stored_path
from litrig.core.stores.store import LAST, generations
from tests.cloud_servers import BUCKET, Seaweed
from tests.fake_hub import FakeHub
from tests.inputs import prepared_text
from tests.kills import Attempt, Subject, fit_args, same_weights, unbroken_run
from tests.processes import Command, point_hub_client_at, preload
from tests.projects import history

STEPS, KILLS_A_RUN, MOST_TRIES = 24, 3, 20
HUB_FAULT_RATE = 0.06
SAVE_SECONDS = 0.05


def train(args):
    """Is the command line, with this small checkpoint written in the background, and slowly, as a large one is."""
    write = writer.CheckpointWriter._write_copy
    flag = Path(os.environ["PHASE_FILE"]).with_suffix(".saving")

    def flagged(*arguments):
        flag.touch()
        time.sleep(SAVE_SECONDS)
        write(*arguments)
        flag.unlink()

    writer.SMALLEST_IN_BACKGROUND = 0
    writer.CheckpointWriter._write_copy = flagged
    return cli.main(args)


class Place:
    """A store, and the trouble that it makes."""

    timeout = 10

    def options(self):
        return [f"--backup.url={self.url}", "--backup.min_interval_seconds=0", *self.timing("backup")]

    def timing(self, section):
        return [f"--{section}.status_minutes=0.05", f"--{section}.timeout_seconds={self.timeout}"]

    def during_upload(self):
        pass

    def after_loss(self, name):
        pass

    def close(self):
        pass


class HubBucket(Place):
    url = "hf://buckets/me/runs"
    timeout = 3

    def __init__(self, scratch, draw, counts):
        self.hub = FakeHub()
        os.environ.update(self.hub.env, HF_HUB_DISABLE_XET="0", HF_XET_CACHE=str(scratch / "xet"))
        point_hub_client_at(self.hub.url, xet=True)
        self.is_calm = False
        draw = random.Random(draw.random())

        def fault(route):
            if self.is_calm or draw.random() > HUB_FAULT_RATE:
                return 0.1 if route in ("xorb", "commit") else None
            kind = draw.choice([503, 429, "stall", "lose the answer", "corrupt", "cut"])
            counts["faults"] += 1
            return self.timeout + 0.5 if kind == "stall" else kind

        self.hub.fault = fault


class HubRepository(HubBucket):
    url = "hf://me/runs"

    def options(self):
        return [
            "--hub.repo_id=me/runs",
            "--hub.min_commit_seconds=0",
            "--hub.delete_superseded=true",
            *self.timing("hub"),
        ]


class LateFolder(Place):
    def __init__(self, scratch, draw, counts):
        self.url, self.draw, self.counts = str(scratch / "drive"), draw, counts

    def after_loss(self, name):
        """Half of the time, the newest checkpoint had not been synced."""
        manifest = store_at(f"{self.url}/{name}").manifest()
        kept = generations(manifest) if manifest else []
        if len(kept) == 2 and self.draw.random() < 0.5:
            Path(self.url, name, stored_path(LAST, kept[0]["files"][LAST])).unlink(missing_ok=True)
            self.counts["checkpoints not synced"] += 1


class S3(Place):
    url = f"s3://{BUCKET}/runs"
    timeout = 60

    def __init__(self, scratch, draw, counts):
        self.server, self.draw, self.counts = Seaweed(scratch / "seaweed"), draw, counts
        os.environ.update(self.server.env)
        self.restart = None

    def during_upload(self):
        """A third of the time the server is killed too. The next start does not wait for it to come back."""
        if self.draw.random() < 1 / 3:
            self.close()
            self.counts["server kills"] += 1
            self.restart = threading.Thread(target=self.server.start)
            self.restart.start()

    def close(self):
        if self.restart:
            self.restart.join()
        self.server.kill()


PLACES = {"hub": HubRepository, "bucket": HubBucket, "folder": LateFolder, "s3": S3}


class BackedUp(Subject):
    def start(self, run_dir, output, env):
        args = fit_args(self.data, run_dir, self.steps, *self.extra)
        return Command(args, output, env, target="benchmarks.lost_machines:train")


def lose_machine(subject, run_dir, place, draw, counts):
    saving = run_dir.with_suffix(".saving")
    attempt = Attempt(subject, run_dir)

    def is_uploading():
        return any(run_dir.glob("checkpoints/.*-last.ckpt.partial"))

    moment = draw.choice(["start-up", "training", "save", "save", "upload", "upload"])
    if moment == "start-up":
        attempt.wait_until(run_dir.exists)
        time.sleep(draw.uniform(0, 0.3))
    else:
        marks = draw.randrange(1, 50)
        attempt.wait_until(lambda: len(attempt.marks()) >= marks)
    if moment in ("save", "upload"):
        attempt.wait_until(saving.exists if moment == "save" else is_uploading)
        time.sleep(draw.uniform(0, SAVE_SECONDS * (1.2 if moment == "save" else 0.2)))
    if attempt.command.is_running():
        counts["kills"] += 1
        counts["kills during a background save"] += saving.exists()
        counts["kills during an upload"] += is_uploading()
        attempt.command.send(draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]), group=True)
        if moment == "upload":
            place.during_upload()
    status = attempt.command.wait(600)
    assert status in (0, 137, 143) or "will not start afresh" in attempt.command.text, attempt.command.text
    count_pulls(attempt.command, counts)
    shutil.rmtree(run_dir, ignore_errors=True)
    saving.unlink(missing_ok=True)
    place.after_loss(run_dir.name)


def count_pulls(command, counts):
    counts["pulls"] += "Pulling step" in command.text
    counts["fallbacks"] += "Falling back" in command.text


def finish(subject, run_dir, counts):
    for _ in range(MOST_TRIES):
        command = Attempt(subject, run_dir).command
        if command.wait(600) == 0:
            count_pulls(command, counts)
            return
        assert "will not start afresh" in command.text, command.text
        counts["starts put off by an outage"] += 1


def holds_last_checkpoint(place, run_dir):
    place.is_calm = True
    store = store_at(f"{place.url}/{run_dir.name}")
    content = b"".join(store.read(LAST, store.manifest()["files"][LAST], 0))
    place.is_calm = False
    return content == (run_dir / LAST).read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=PLACES, default="hub")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    counts, draw = Counter(), random.Random(options.seed)
    preload(
        *("tests.kills", "tests.projects"),
        "huggingface_hub.hf_api",
        "torch.utils.tensorboard",
        *(["s3fs"] if options.store == "s3" else []),
    )
    checks = ("identical weights", "identical telemetry", "last checkpoint in the store")
    with tempfile.TemporaryDirectory() as scratch:
        data, whole = prepared_text(Path(scratch, "data"), 500), Path(scratch, "whole")
        weights, _ = unbroken_run(Subject(data, STEPS), whole)
        with contextlib.closing(PLACES[options.store](Path(scratch), draw, counts)) as place:
            subject, curves = BackedUp(data, STEPS, *place.options()), ("train/loss", "val/loss")
            for number in range(options.runs):
                run_dir = Path(scratch, f"run-{number}")
                for _ in range(KILLS_A_RUN):
                    lose_machine(subject, run_dir, place, draw, counts)
                finish(subject, run_dir, counts)
                counts["identical weights"] += same_weights(subject.final_weights(run_dir), weights)
                counts["identical telemetry"] += history(run_dir, *curves) == history(whole, *curves)
                counts["last checkpoint in the store"] += holds_last_checkpoint(place, run_dir)
                print(f"{number + 1} runs:", ", ".join(f"{name} {count}" for name, count in counts.items()), flush=True)
    return any(counts[check] != options.runs for check in checks)


if __name__ == "__main__":
    raise SystemExit(main())
