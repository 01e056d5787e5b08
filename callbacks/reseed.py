"""Makes dropout and every other random draw a function of where the run is."""

import os
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from ..core.lightning_internals import LoopHooks
from ..core.run.checkpoint import Checkpoint, run_state
from ..core.steps import SEED_VARIABLE, run_seed
from .data.seeds import seed_for, seed_globals

#: torch's own first seed, and those that are set here, have more bits than one that a person types.
_LARGEST_TYPED_SEED = 2**32 - 1


class Reseed(Callback, LoopHooks):
    """Seeds torch, NumPy and Python before each batch from (seed, step, place in the step, rank).

    No random state then has to be saved. The seed is the one given to ``seed_everything``, else the one given to
    ``torch.manual_seed``, else 0.
    """

    def __init__(self) -> None:
        self._torch_seed: int | None = None
        #: The seed as it was when the fit began. Hooks may call seed_everything later, which a resume would not repeat.
        self._fit_seed: int | None = None
        #: Under manual optimization: the global step, and how many batches have begun since it last advanced.
        self._step = 0
        self._batches_in_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fit_seed = None
        if torch.initial_seed() <= _LARGEST_TYPED_SEED:
            self._torch_seed = torch.initial_seed()

    @property
    def seed(self) -> int:
        if self._fit_seed is not None:
            return self._fit_seed
        return run_seed() if SEED_VARIABLE in os.environ else self._torch_seed or 0

    @property
    def has_users_seed(self) -> bool:
        return SEED_VARIABLE in os.environ or self._torch_seed is not None

    def state_dict(self) -> dict[str, Any]:
        return {"torch_seed": self._torch_seed, "step": self._step, "batches_in_step": self._batches_in_step}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        saved = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if run_state(checkpoint):
            self._torch_seed = saved.get("torch_seed", 0)
        self._fit_seed = self.seed
        self._step = saved.get("step", 0)
        self._batches_in_step = saved.get("batches_in_step", 0)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if pl_module.automatic_optimization:
            self._seed(trainer, "train", batch_idx % trainer.accumulate_grad_batches)
            return
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self._batches_in_step = 0
        self._seed(trainer, "train", self._batches_in_step)
        self._batches_in_step += 1

    def before_validation(self, trainer: Trainer) -> None:
        self._seed(trainer, "validation loaders")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed(trainer, "validation")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._seed(trainer, "validation", dataloader_idx, batch_idx)

    def _seed(self, trainer: Trainer, *place: object) -> None:
        seed = seed_for(self.seed, trainer.global_step, trainer.global_rank, *place)
        seed_globals(seed, trainer.strategy.root_device)
