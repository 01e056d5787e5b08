"""Has SLURM put a job that was stopped at its time limit back into the queue."""

import os
import subprocess

from lightning import Callback, LightningModule, Trainer

from ...core import lightning_internals as internals
from ...core.errors import first_line
from ...core.messages import warn


class Requeue(Callback):
    """Is added after all other callbacks when the run stops. A requeue kills the job, and with it any last upload."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        internals.set_callbacks(trainer, [one for one in internals.callbacks_of(trainer) if one is not self])
        if trainer.is_global_zero:
            requeue_job()
        trainer.strategy.barrier()  # srun may end all ranks when the first has exited


def requeue_job() -> None:
    job = os.environ.get("SLURM_JOB_ID", "")
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        warn(f"SLURM did not requeue job {job}: {first_line(error)}. Submit it again to go on.")
