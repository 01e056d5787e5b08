"""The fault benchmark still runs, and would notice a run that differs."""

import os
from pathlib import Path

import pytest
import torch

from benchmarks.faults.__main__ import main
from tests.processes import Command

pytestmark = pytest.mark.slow


def run_benchmark(args):
    if "FORGETS_OPTIMIZER" in os.environ:
        torch.optim.Adam.load_state_dict = lambda *_: None
    return main(args)


@pytest.mark.parametrize(("env", "outcome"), [({}, "right"), ({"FORGETS_OPTIMIZER": "1"}, "different")])
def test_a_run_meets_its_faults(env, outcome):
    args = ["--seeds=12", f"--folder={Path.cwd()}"]
    command = Command(args, "output.txt", env, f"{__name__}:run_benchmark")
    assert command.wait(600) == (outcome != "right"), command.text
    assert f"one process: {outcome}\n" in command.text
