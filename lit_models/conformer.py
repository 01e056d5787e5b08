"""The financial Conformer."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..core.datamodule import from_datamodule
from ..core.errors import UserError, require, require_positive
from .base import BaseModule, Batch, TrainingValues, check_heads
from .forecast.metrics import ForecastMetrics
from .forecast.table import forecast_table
from .nets.conformer import ConformerNet


class Conformer(BaseModule):
    """Forecasts the return and its direction at several horizons. Batches are those of ``MarketShards``.

    Args:
        layers: Number of Conformer blocks.
        heads: Attention heads in a block.
        width: Size of the residual stream.
        inner: Hidden size of the feed-forward halves; 4 x width by default.
        kernel: Length of the depthwise convolution; odd.
        dropout: Dropout inside the feed-forward halves and on each module's output.
        direction_weight: The loss is Huber on returns plus this times the cross-entropy on directions.
        scale_targets: Learn returns in units of past volatility times the root of the horizon. On raw returns the
            Huber term has next to no gradient beside the cross-entropy.
        huber_delta: Where the Huber loss turns linear; by default 1 for scaled targets and 0.01 for raw ones.
        zero_is_down: Count an unchanged price as a fall. By default it is left out of the direction's loss and
            accuracy, because "always down" would then score far above a half.
        features: Features of a bar. The command line takes this and the rest below from the data.
        lookback: Bars in a window.
        horizons: How many bars ahead each forecast lies.
        bar_seconds: The size of the bars, which forecasts check.
        max_move: The threshold with which the features were masked, which forecasts reuse.
    """

    raw_data = "market"
    architecture_settings = ("heads", "horizons", "scale_targets")
    tunable_settings = (*BaseModule.tunable_settings, "direction_weight", "huber_delta")
    net: ConformerNet
    root_horizons: Tensor

    def __init__(
        self,
        layers: int = 2,
        heads: int = 4,
        width: int = 64,
        inner: int | None = None,
        kernel: int = 31,
        dropout: float = 0.0,
        direction_weight: float = 0.5,
        scale_targets: bool = True,
        huber_delta: float | None = None,
        zero_is_down: bool = False,
        features: int | None = None,
        lookback: int | None = None,
        horizons: Sequence[int] | None = None,
        bar_seconds: float | None = None,
        max_move: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if features is None or lookback is None or not horizons:
            raise UserError("Conformer needs features, lookback and horizons: pass **datamodule.model_settings.")
        require_positive("model.", layers=layers, inner=inner, huber_delta=huber_delta)
        require(kernel > 0 and kernel % 2, f"--model.kernel must be odd, not {kernel}.")
        check_heads(width, heads, rotary=True)
        self.horizons = self.hparams["horizons"] = list(horizons)
        self._trained_until: int | None = None
        self.huber_delta = huber_delta or (1.0 if scale_targets else 0.01)
        shape = layers, heads, width, inner or 4 * width, kernel
        recompute = self.hparams["activation_checkpointing"]
        self.net = ConformerNet(features, lookback, len(horizons), *shape, dropout, recompute)
        self.register_buffer("root_horizons", torch.tensor(self.horizons).sqrt(), persistent=False)
        self.split_metrics = ForecastMetrics(self.horizons, direction_weight)

    def output_heads(self) -> list[nn.Module]:
        return [self.net.embed, self.net.return_head, self.net.direction_head]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        for name, given in from_datamodule(self.trainer, "model_settings", {}).items():
            own = self.hparams.get(name)
            fix = (
                "Give bars of that size" if name == "bar_seconds" else f"Give --data.{name} {str(own).replace(' ', '')}"
            )
            require(own in (None, given), f"The data has {name} {given}, and the model {own}. {fix}.")
        if stage == "fit":
            self._trained_until = self._span("train")[1]

    def _span(self, split: str) -> tuple[int | None, int | None]:
        return from_datamodule(self.trainer, "spans", {}).get(split, (None, None))

    def overlap_with_training(self, split: str) -> str | None:
        """The default cut-offs move when shards are added, and could slide back over the training bars."""
        start, until = self._span(split)[0], self._trained_until
        if start is None or until is None or start >= until:
            return None
        end_of_training = datetime.fromtimestamp(until / 1000, UTC).strftime("%Y-%m-%dT%H:%M")
        return (
            f"The {split} split begins before the end of this model's training data, so these figures flatter it. "
            f"Give --data.val_start {end_of_training} or later, and a --data.test_start after that."
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["litrig"]["trained_until"] = self._trained_until

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._trained_until = checkpoint.get("litrig", {}).get("trained_until")

    def forward(self, features: Tensor, volatility: Tensor) -> tuple[Tensor, Tensor]:
        """Log returns and logits of a rise, each (batch, horizons), for features (batch, lookback, features)."""
        outputs, logits = self.net(features)
        return outputs * self._unit(volatility), logits

    def _unit(self, volatility: Tensor) -> Tensor | float:
        return volatility[:, None] * self.root_horizons if self.hparams["scale_targets"] else 1.0

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Each window's and horizon's forecast and losses, whether its direction counts, and whether it was right."""
        outputs, logits = self.net(batch["features"])
        unit, returns = self._unit(batch["volatility"]), batch["returns"]
        moves = batch["known"] if self.hparams["zero_is_down"] else batch["known"] & (returns != 0)
        return {
            "forecast": outputs * unit,
            "scale": batch["volatility"][:, None] * self.root_horizons,
            "huber": F.huber_loss(outputs, returns / unit, reduction="none", delta=self.huber_delta),
            "bce": F.binary_cross_entropy_with_logits(logits, (returns > 0).float(), reduction="none"),
            "moves": moves,
            "right": ((logits > 0) == (returns > 0)) & moves,
        }

    def training_values(self, batch: Batch, logged: bool) -> TrainingValues:
        scored, known = self.score(batch), batch["known"]
        moves = scored["moves"]
        huber = (scored["huber"] * known).sum() / known.sum().clamp_min(1)
        bce = (scored["bce"] * moves).sum() / moves.sum().clamp_min(1)
        values: dict[str, Tensor | tuple[Tensor, Tensor]] = {"loss": huber + self.hparams["direction_weight"] * bce}
        if logged:
            values |= {"return_loss": huber, "direction_loss": bce}
            for horizon, right, count in zip(self.horizons, scored["right"].sum(0), moves.sum(0), strict=True):
                values[f"direction_acc/{horizon}"] = right / count.clamp_min(1), count
        return values

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.split_metrics.update(batch, self.score(batch))

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, Any]:
        """Each window's ``ticker`` and ``timestamp``, and each horizon's ``return/h`` and ``p_rise/h``."""
        returns, logits = self(batch["features"], batch["volatility"])
        columns = {}
        if "ticker" in batch:
            columns = {"ticker": batch["ticker"], "timestamp": batch["time"].cpu().numpy().astype("datetime64[ms]")}
        for number, horizon in enumerate(self.horizons):
            columns |= {
                f"return/{horizon}": returns[:, number].expm1(),
                f"p_rise/{horizon}": logits[:, number].sigmoid(),
            }
        return columns

    def describe_metrics(self, results: Mapping[str, float]) -> str:
        return forecast_table(results, self.horizons)
