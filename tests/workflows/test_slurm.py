"""The recipes of docs/slurm.md under a real SLURM. That page says how to run this."""

import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import lightning
import pytest

from litrig import workflows
from tests.processes import ROOT, Command, wait_for
from tests.projects import assert_same_weights, gpt_args, last_checkpoint
from tests.slurm_cluster import PROGRAMS, Cluster

pytestmark = pytest.mark.slurm
RECIPES = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "slurm.md").read_text(), re.DOTALL)


class Pace(lightning.Callback):
    """Notes each finished step, and makes it last until the test is done with SLURM."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            with Path("steps").open("a") as file:
                print(trainer.global_step, file=file)
        elif Path("crash").exists():
            Path("crash").unlink()
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(0 if Path("hurry").exists() else 1)


def fit_args(tokens, run_dir):
    return gpt_args(tokens, run_dir, "--trainer.devices=2", "--trainer.val_check_interval=50", steps=100)


def steps():
    return [int(line) for line in Path("steps").read_text().split()] if Path("steps").exists() else []


class Job:
    def __init__(self, cluster, script):
        self.cluster = cluster
        Path("job.sh").write_text(script)
        self.id = cluster.run("sbatch", "--parsable", "--time=60", "--output=output.txt", "job.sh")

    def wait(self, condition):
        try:
            wait_for(condition, 400, pause=0.5)
        except TimeoutError:
            pytest.fail(f"{self.cluster.job(self.id)}\n{Path('output.txt').read_text()}")

    def wait_until_training(self):
        """Afterwards no job can start, so that a requeued one is found waiting."""
        before = len(steps())
        self.cluster.run("scontrol", "update", "PartitionName=all", "State=UP")
        self.wait(lambda: len(steps()) > before + 3)
        self.cluster.run("scontrol", "update", "PartitionName=all", "State=DOWN")

    def ends_as(self, state):
        self.wait(lambda: self.cluster.job(self.id)["JobState"] not in ("RUNNING", "SIGNALING", "COMPLETING"))
        assert self.cluster.job(self.id)["JobState"] == state, Path("output.txt").read_text()
        assert last_checkpoint("run")["global_step"] == max(steps()), Path("output.txt").read_text()

    def set_limit(self, minutes):
        self.cluster.run("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")


@pytest.fixture(scope="module")
def cluster():
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    assert not missing and os.geteuid() == 0, "This needs root, and SLURM's programs: see docs/slurm.md."
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for a socket's name
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


def script_of(recipe, tasks, args):
    """Returns the recipe for one node with no GPU, and for another run."""
    os.environ.update(PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1")
    command = shlex.join([sys.executable, "-m", "litrig.cli", *args, f"--trainer.callbacks+={__name__}.Pace"])
    # With the warning half an hour ahead, a limit of 30 minutes brings it on at once, however slow the start was.
    recipe = recipe.replace("@300", "@1800")
    recipe = re.sub("--nodes=.*", f"--nodes=1 --ntasks-per-node={tasks}", recipe)
    return re.sub("litrig fit .*--trainer.devices 4", command, recipe)


def finish(cluster, script, tokens):
    Path("hurry").touch()
    job = Job(cluster, script)
    job.wait_until_training()
    job.ends_as("COMPLETED")
    whole = Command([*fit_args(tokens, "whole"), "--restarts=1"], "whole.txt")
    assert whole.wait(400) == 0, whole.text
    assert_same_weights("whole", "run")


def test_a_job_goes_through_its_time_limit_a_requeue_and_scancel(cluster, hub, tokens):
    script = script_of(RECIPES[0], 2, [*fit_args(tokens, "run"), "--hub.repo_id=me/runs"])
    job = Job(cluster, script)
    job.wait_until_training()
    # An upload that outlasts KillWait is cut off if the requeue comes first.
    delays = iter([35.0])
    hub.fault = lambda route: next(delays, None) if route == "put" else None
    job.set_limit(30)
    job.ends_as("PENDING")
    job.set_limit(60)
    assert hub.backed_up_step("me/runs", "run") == max(steps())

    job.wait_until_training()
    cluster.run("scontrol", "requeue", job.id)
    job.ends_as("PENDING")

    job.wait_until_training()
    cluster.run("scancel", job.id)
    job.ends_as("CANCELLED")
    assert workflows.status("run")["state"] == "stopped"
    assert re.findall(r"Stopped by (\w+)", Path("output.txt").read_text()) == ["SIGUSR1", "SIGTERM", "SIGTERM"]
    finish(cluster, script, tokens)


def test_restarts_inside_a_job_and_a_time_limit_with_no_warning(cluster, tokens):
    script = script_of(RECIPES[1], 1, fit_args(tokens, "run"))
    job = Job(cluster, script)
    job.wait_until_training()
    Path("crash").touch()
    job.wait(Path("run/restarts.jsonl").exists)
    job.wait_until_training()
    assert cluster.job(job.id)["Restarts"] == "0"
    job.set_limit(30)
    job.ends_as("PENDING")
    cluster.run("scancel", job.id)

    job = Job(cluster, re.sub(r"--signal=\S+", "", script))
    job.wait_until_training()
    job.set_limit(1)
    job.ends_as("TIMEOUT")
    assert [restart["cause"] for restart in workflows.status("run")["restarts"]] == ["Rank 1 was killed by SIGSEGV"]
    finish(cluster, script, tokens)
