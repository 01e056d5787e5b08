"""Turns deterministic GPU kernels on for litrig's own models, unless the user has chosen."""

import os

import torch
from lightning import Callback, LightningModule, Trainer

from ...callbacks.state.project import is_foreign


class DeterministicKernels(Callback):
    """Is for a Trainer that was given no ``deterministic``. What it sets is global, so it lasts only for the fit.

    Someone else's module is left alone, because torch raises at any operation that has no deterministic kernel.

    Args:
        benchmark: The Trainer's argument of that name, which lets cuDNN pick its kernels by timing them.
    """

    def __init__(self, benchmark: bool | None) -> None:
        self._benchmark = benchmark
        self._before: tuple[bool, bool] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        is_wanted = stage == "fit" and trainer.strategy.root_device.type == "cuda" and not is_foreign(pl_module)
        if not is_wanted or torch.are_deterministic_algorithms_enabled():
            return
        self._before = torch.backends.cudnn.benchmark, _fills_new_memory()
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first product
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = bool(self._benchmark)
        # That would cost a kernel for each allocation, and these models read no memory before they write it.
        _fill_new_memory(False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._before:
            torch.use_deterministic_algorithms(False)
            torch.backends.cudnn.benchmark, fills = self._before
            _fill_new_memory(fills)
            self._before = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")


def _fills_new_memory() -> bool:
    return torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]


def _fill_new_memory(fills: bool) -> None:
    torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
