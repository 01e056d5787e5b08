"""Chooses the default precision."""

import multiprocessing
import os
from functools import cache

import torch

_PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")
#: Keeps the probe's answers apart from the statuses of a process that failed.
_FIRST_STATUS = 100


def best_precision(accelerator: object) -> str:
    """Returns bf16 where the GPU has it, fp16 with a scaler on older GPUs, and fp32 on a CPU or Apple's MPS."""
    if accelerator not in ("auto", "gpu", "cuda"):
        return "32-true"
    if torch.cuda.is_initialized() or not hasattr(os, "fork") or multiprocessing.current_process().daemon:
        return _probe()
    # Counting the devices does not start CUDA.
    return _probe_in_a_child() if torch.cuda.device_count() else "32-true"


def _probe() -> str:
    if not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


@cache
def _probe_in_a_child() -> str:
    """A process that has started CUDA can no longer fork its ranks, as ddp_fork and ddp_notebook do."""
    child = multiprocessing.get_context("fork").Process(target=_exit_with_answer)
    child.start()
    child.join()
    answer = (child.exitcode or 0) - _FIRST_STATUS
    # A child sees no GPU if this process has started CUDA's driver already, and then nothing is lost by asking here.
    return _PRECISIONS[answer] if answer > 0 else _probe()


def _exit_with_answer() -> None:
    status = 1
    try:
        status = _FIRST_STATUS + _PRECISIONS.index(_probe())
    finally:
        os._exit(status)
