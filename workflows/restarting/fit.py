"""Works out which ranks a fit needs, and hands them to the agent."""

import contextlib
import functools
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch._dynamo  # noqa: F401  Every optimizer imports it. Done here, a restart is spared those seconds.
import yaml
from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from ...callbacks.faults.requeue import requeue_job
from ...core import stop
from ...core.errors import require
from ...core.run.folder import RunFolder
from ..command.command_line import Option, last_value
from ..command.lightning_verbs import fit_options, lightning_quietened
from .agent import Agent
from .rank import process_context

_STARTS_ITS_OWN_RANKS = ("spawn", "fork", "notebook")


def fit_with_restarts(fit: Callable[[list[str]], int], args: list[str], restarts: int) -> int:
    """Calls ``fit(args)`` in each rank's process, and returns the command's exit status."""
    options = fit_options(args)
    run_dir = last_value(options, "run_dir")
    require(run_dir, "Give --run_dir, the folder for this run's checkpoints and logs.")
    _require_one_machine(options)
    agent = Agent(functools.partial(fit, args), RunFolder(str(run_dir)), _count_ranks(options), restarts)
    stop.listen()
    agent.run()
    # The ranks take themselves to be under torchrun, so they leave this to the agent.
    if agent.status == 128 + signal.SIGUSR1 and "SLURM_JOB_ID" in os.environ and SLURMEnvironment.detect():
        requeue_job()
    return agent.status


def _require_one_machine(options: Sequence[Option]) -> None:
    require(sys.platform != "win32", "--restarts needs Linux or macOS. Leave it out.")
    require(
        not TorchElasticEnvironment.detect(),
        "torchrun does the restarting here. Leave out --restarts, and give torchrun --max-restarts.",
    )
    require(
        last_value(options, "trainer.num_nodes") in (None, "1"),
        "--restarts serves one machine. For several, start the command with torchrun --max-restarts.",
    )
    is_one_of_many = "SLURM_STEP_ID" in os.environ and SLURMEnvironment.detect() and os.environ["SLURM_NTASKS"] != "1"
    require(not is_one_of_many, "--restarts starts the ranks itself. Ask SLURM for one task, with all the GPUs.")
    strategy = last_value(options, "trainer.strategy") or ""
    require(
        not any(f"ddp_{way}" in strategy for way in _STARTS_ITS_OWN_RANKS),
        f"--restarts starts the ranks itself, and so would --trainer.strategy {strategy}. Give ddp instead.",
    )


def _count_ranks(options: Sequence[Option]) -> int:
    """Asks in a child process, since counting the devices may start CUDA, which would then fail in the forked ranks."""
    context = process_context()
    count = context.RawValue("i", 1)
    values = {name: last_value(options, f"trainer.{name}") or "auto" for name in ("accelerator", "devices")}
    child = context.Process(target=_count_devices, args=(values, count))
    child.start()
    child.join()
    return count.value


def _count_devices(values: dict[str, str], count: Any) -> None:
    """Sets ``count`` to the devices that Lightning would use. If it refuses the values, one rank will say why."""
    warnings.simplefilter("ignore")
    with contextlib.suppress(Exception), lightning_quietened():
        parsed = {name: yaml.safe_load(value) for name, value in values.items()}
        count.value = max(1, Trainer(logger=False, **parsed).num_devices)
