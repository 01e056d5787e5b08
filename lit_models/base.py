"""The base class of all the models. It has the optimizer, the schedule, gradient clipping and logging."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal, cast

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import MeanMetric, Metric

from ..core.errors import require, require_positive
from ..core.lightning_internals import datamodule_of, trainer_of
from ..core.messages import say, warn
from ..core.parallel.shards import is_sharded
from ..core.protocols import CountsTargets, DecidesModelSettings
from ..core.run.checkpoint import Checkpoint, model_info, stamp, use_averaged
from ..core.run.folder import FORMAT, check_format
from ..core.steps import closes_step, is_fitting, is_logged
from .optim.optimizers import build_optimizer, parameters_by_role
from .optim.schedules import WarmupDecay, WarmupHoldDecay
from .optim.sharding import clip_gradients, shard
from .optim.step_weights import StepWeights
from .options import show_inherited_options

Batch = Mapping[str, Tensor]
#: Means over a batch, by name. A mean over a varying number of items is given as (mean, number of items).
TrainingValues = Mapping[str, Tensor | tuple[Tensor, Tensor]]


def check_heads(width: int, heads: int, rotary: bool) -> None:
    """Refuses a width that the heads do not divide. Rotary positions also need an even width for each head."""
    require_positive("model.", heads=heads, width=width)
    require(
        width % (2 * heads if rotary else heads) == 0,
        f"--model.width {width} must be a multiple of {'twice ' if rotary else ''}--model.heads {heads}.",
    )


class BaseModule(LightningModule):
    """Trains the network ``self.net``.

    A subclass builds ``self.net`` and ``self.split_metrics``, and defines :meth:`training_values` and
    ``validation_step``.

    Args:
        lr: Peak learning rate.
        optimizer: adamw; adamw8bit (bitsandbytes); or muon, which is Muon for hidden matrices and AdamW for the rest.
        weight_decay: Decoupled weight decay. Norms and biases never decay.
        beta1: AdamW's first beta.
        beta2: AdamW's second beta.
        eps: AdamW's epsilon.
        muon_momentum: Muon's Nesterov momentum.
        embedding_lr_scale: Embeddings, and a head tied to them, learn at lr times this.
        head_lr_scale: An untied output head learns at lr times this.
        grad_clip: Largest gradient norm; 0 turns clipping off. The Trainer's gradient_clip_val overrides it.
        schedule: What follows the warm-up: a cosine or linear decay; or hold, which keeps the peak until a linear
            decay at the end, and follows the run's length when a resume changes that.
        warmup_steps: Optimizer steps of warm-up. When given, it replaces warmup_ratio.
        warmup_ratio: Warm-up as a fraction of the schedule.
        min_lr_ratio: The floor of the decay, as a fraction of lr.
        schedule_steps: Length of the schedule. By default the length of the run at its first fit.
        tf32: Let fp32 matrix products use TF32 on NVIDIA GPUs.
        compile: Train through torch.compile.
        activation_checkpointing: Recompute activations in the backward pass, to save memory.
        decay_ratio: For the hold schedule: the decay as a fraction of the run.
    """

    #: The settings that may differ between the start of a run and its resume.
    free_settings: tuple[str, ...] = ("tf32", "compile", "activation_checkpointing")
    #: The settings that may differ with ``allow_changes``. A change to any other makes another model.
    tunable_settings: tuple[str, ...] = (
        *("lr", "weight_decay", "beta1", "beta2", "eps", "muon_momentum", "embedding_lr_scale", "head_lr_scale"),
        *("grad_clip", "schedule", "warmup_steps", "warmup_ratio", "min_lr_ratio", "schedule_steps", "dropout"),
        "decay_ratio",
    )
    #: The settings that change what the weights mean without changing their shapes, such as the number of heads.
    architecture_settings: tuple[str, ...] = ()
    #: Another name for ``architecture_settings``. A subclass may define either.
    shapeless_settings: tuple[str, ...] = ()
    #: Whether the split that was measured last holds some of the data that the model was trained on.
    has_seen_split = False

    net: nn.Module
    #: Accumulates over the validation or test split. Its ``compute`` returns a dict that has ``loss``.
    split_metrics: Metric

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "shapeless_settings" in vars(cls):
            cls.architecture_settings = cls.shapeless_settings
        cls.shapeless_settings = cls.architecture_settings
        show_inherited_options(cls)

    def __init__(
        self,
        lr: float = 6e-4,
        optimizer: Literal["adamw", "adamw8bit", "muon"] = "adamw",
        weight_decay: float = 0.1,
        beta1: float = 0.9,
        beta2: float = 0.95,
        eps: float = 1e-8,
        muon_momentum: float = 0.95,
        embedding_lr_scale: float = 1.0,
        head_lr_scale: float = 1.0,
        grad_clip: float = 1.0,
        schedule: Literal["cosine", "linear", "hold"] = "cosine",
        warmup_steps: int | None = None,
        warmup_ratio: float = 0.05,
        min_lr_ratio: float = 0.1,
        schedule_steps: int | None = None,
        tf32: bool = False,
        compile: bool = False,
        activation_checkpointing: bool = False,
        decay_ratio: float = 0.2,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        require(optimizer in ("adamw", "adamw8bit", "muon"), "--model.optimizer must be adamw, adamw8bit or muon.")
        require(schedule in ("cosine", "linear", "hold"), "--model.schedule must be cosine, linear or hold.")
        require_positive("model.", lr=lr, eps=eps, schedule_steps=schedule_steps)
        for name in ("weight_decay", "grad_clip", "warmup_steps", "embedding_lr_scale", "head_lr_scale"):
            require((self.hparams[name] or 0) >= 0, f"--model.{name} must not be negative.")
        for name in ("beta1", "beta2", "muon_momentum"):
            require(0 <= self.hparams[name] < 1, f"--model.{name} must be at least 0 and below 1.")
        require(0 <= self.hparams.get("dropout", 0) < 1, "--model.dropout must be at least 0 and below 1.")
        for name in ("warmup_ratio", "min_lr_ratio", "decay_ratio"):
            require(0 <= self.hparams[name] <= 1, f"--model.{name} must be between 0 and 1.")
        self._schedule_length: int | None = None
        self._step_means: dict[str, MeanMetric] = {}
        self._step_weights = StepWeights()
        self._weighs_losses = True
        self._compiled = False

    def training_values(self, batch: Batch, logged: bool) -> TrainingValues:
        """Returns the batch's mean ``loss`` and, on a ``logged`` step, any other means to log under ``train/``."""
        raise NotImplementedError

    def loss_weights(self, batch: Batch) -> Mapping[str, Tensor | float]:
        """Returns a factor for each mean that ``count_targets`` names, which makes the step's loss its true mean.

        A subclass whose loss is over a varying number of targets defines ``count_targets(batch)``, and multiplies each
        mean by its factor in :meth:`training_values`. Outside a fit the factors are 1.
        """
        is_training = is_fitting(trainer_of(self)) and self.trainer.training
        weights = self._step_weights.of(self.trainer, batch) if is_training and self._weighs_losses else {}
        return defaultdict(lambda: 1.0, weights)

    def output_heads(self) -> list[nn.Module]:
        """Returns the layers that ``head_lr_scale`` applies to, and that Muon leaves to AdamW."""
        return []

    def _data_settings(self) -> Mapping[str, Any]:
        """Returns the model's arguments as the Trainer's DataModule decides them, for ``setup`` to check."""
        data = datamodule_of(self.trainer)
        return data.model_settings if isinstance(data, DecidesModelSettings) else {}

    def setup(self, stage: str) -> None:
        if self.hparams["tf32"] and self.trainer.strategy.root_device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = True
            torch.backends.cudnn.allow_tf32 = True
        if self.hparams["compile"] and stage == "fit" and not self._compiled:
            self.compile_training()
            self._compiled = True

    def blocks_to_shard(self) -> list[nn.Module]:
        """Returns the layers that a sharded run gathers one at a time: by default, those in lists named ``blocks``."""
        lists = [part for name, part in self.net.named_modules() if name.rpartition(".")[2] == "blocks"]
        return [block for part in lists if isinstance(part, nn.ModuleList) for block in part]

    def configure_model(self) -> None:
        if self.device_mesh is not None and not any(map(is_sharded, self.parameters())):
            shard(self.net, self.blocks_to_shard(), self.device_mesh.device_type)

    def compile_training(self) -> None:
        """Compiles the network in place, which keeps the names in the state dict as they are."""
        self.net.compile()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        step = self.global_step + 1
        logged = is_logged(self.trainer, step)
        values = self.training_values(batch, logged)
        if logged:
            self._add_to_step_means(values)
            if closes_step(self.trainer, batch_idx):
                means = {f"train/{name}": mean.compute() for name, mean in self._step_means.items()}
                self._step_means = {}
                self._log_at(step, means)
        return cast(Tensor, values["loss"])

    def _add_to_step_means(self, values: TrainingValues) -> None:
        """Averages over the micro-batches of one optimizer step."""
        for name, value in values.items():
            if name not in self._step_means:
                self._step_means[name] = MeanMetric(nan_strategy="disable").to(self.device)
            mean, count = value if isinstance(value, tuple) else (value, 1.0)
            self._step_means[name].update(mean.detach(), count)

    def on_train_start(self) -> None:
        self._step_means = {}

    def on_validation_start(self) -> None:
        # A validation that a signal cut short has left its sums behind.
        for metric in self.evaluation_metrics():
            metric.reset()

    def evaluation_metrics(self) -> list[Metric]:
        """Returns the metrics whose values are logged at the end of a split."""
        return [self.split_metrics]

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_split("val")

    def on_test_epoch_end(self) -> None:
        self._log_split("test")

    def overlap_with_training(self, split: str) -> str | None:
        """Returns a warning if the model was trained on some of this split (val or test), and otherwise None."""
        return None

    def _log_split(self, split: str) -> None:
        overlap = self.overlap_with_training(split)
        self.has_seen_split = overlap is not None
        if overlap and self.trainer.is_global_zero:
            warn(overlap)
        values: dict[str, Tensor] = {}
        for metric in self.evaluation_metrics():
            values |= {f"{split}/{name}": value for name, value in metric.compute().items()}
            metric.reset()
        self._log_at(self.global_step if is_fitting(self.trainer) else None, values)

    def _log_at(self, step: int | None, values: dict[str, Tensor]) -> None:
        """Logs the values under an optimizer step, or under no step outside a fit."""
        if step is not None and self.trainer.loggers:
            # Without a "step" value, Lightning's loggers would record step n as n - 1.
            values = {**values, "step": torch.full((), step, dtype=torch.float32, device=self.device)}
        for name, value in values.items():
            # Every rank already has the same value, so the reduction that Lightning asks for changes nothing.
            self.log(name, value, batch_size=1, sync_dist=not self.training, reduce_fx="max")
            if name.endswith("/loss"):
                # prog_bar=True would read the value back from the device at every step, logged or not.
                self.trainer.progress_bar_metrics[name] = float(value)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = self.hparams
        # A fused step unscales gradients itself, after the point at which they have to be clipped.
        fused = self.device.type in ("cuda", "cpu") and self.trainer.precision != "16-mixed"
        optimizer = build_optimizer(parameters_by_role(self.net, self.output_heads()), settings, fused)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self._scheduler(optimizer), "interval": "step"}}

    def _scheduler(self, optimizer: torch.optim.Optimizer) -> LRScheduler:
        settings = self.hparams
        holds = settings["schedule"] == "hold"
        # A resumed run keeps the warm-up and the decay that it began with, even if max_steps has been raised since.
        if self._schedule_length is None or not self.trainer.ckpt_path:
            self._schedule_length = self._run_length()
        length = settings["schedule_steps"] or self._schedule_length
        warmup = settings["warmup_steps"]
        require(
            length is not None or (holds and warmup is not None),
            "The schedule needs a length: set --trainer.max_steps, --trainer.max_epochs or --model.schedule_steps. "
            "For a run with no end, give --model.schedule hold and --model.warmup_steps.",
        )
        if warmup is None:
            warmup = round(settings["warmup_ratio"] * length)
        if holds:
            present_length = self._run_length()
            return WarmupHoldDecay(optimizer, present_length, warmup, settings["decay_ratio"], settings["min_lr_ratio"])
        return WarmupDecay(optimizer, cast(int, length), warmup, settings["schedule"], settings["min_lr_ratio"])

    def _run_length(self) -> int | None:
        """Returns the steps that the Trainer will make in all, or None if it has no end that is known."""
        steps = self.hparams["schedule_steps"] or self.trainer.estimated_stepping_batches
        return int(steps) if math.isfinite(steps) and steps >= 0 else None

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clips the gradients itself, because Lightning refuses to with a fused optimizer in mixed precision."""
        limit = self.hparams["grad_clip"] if gradient_clip_val is None else gradient_clip_val
        if limit:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            clip_gradients(parameters, limit, by_value=gradient_clip_algorithm == "value")

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        info = stamp(checkpoint, self)
        info["schedule_length"] = self._schedule_length
        info["weighs_losses"] = self._weighs_losses

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        info = model_info(checkpoint)
        check_format(info.get("format", FORMAT), "The checkpoint")
        self._schedule_length = info.get("schedule_length")
        if not is_fitting(trainer_of(self)):
            use_averaged(checkpoint)
            return
        # A resumed run keeps the loss that it began with, or it would not end with the weights of an unbroken one.
        self._weighs_losses = info.get("weighs_losses", False)
        is_divided = self.trainer.accumulate_grad_batches * self.trainer.world_size > 1
        if is_divided and not self._weighs_losses and isinstance(self, CountsTargets) and self.trainer.is_global_zero:
            say("This run began with micro-batches and ranks that count equally in the loss, and goes on that way.")
