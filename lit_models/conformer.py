"""The financial Conformer."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric

from ..core.errors import UserError, require, require_positive
from ..core.lightning_internals import datamodule_of, trainer_of
from ..core.messages import warn
from ..core.parallel.shards import is_sharded
from ..core.protocols import RemembersReading, SamplesTrainingSplit, SplitsByTime
from ..core.run.checkpoint import Checkpoint, model_info, stamp
from ..core.steps import is_fitting
from .base import BaseModule, Batch, TrainingValues, check_heads
from .forecast.inputs import FEATURE_NAMES, mirrored
from .forecast.linear import LinearBaseline
from .forecast.metrics import ForecastMetrics
from .forecast.table import forecast_table
from .forecast.uncertainty import UncertaintyMetrics
from .nets.conformer import ConformerNet
from .options import TrainingOptions

#: The settings that another program needs to compute the features and to read the outputs.
_FEATURE_SETTINGS = ("lookback", "horizons", "bar_seconds", "max_move", "scale_targets")


def _turned_back(output: Tensor) -> Tensor:
    """Mirrors returns or logits (batch, horizons), or quantiles (batch, horizons, quantiles), whose order turns too."""
    return -output.flip(-1) if output.ndim == 3 else -output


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
        features: Features of a bar. The command line takes this and the next four from the data.
        lookback: Bars in a window.
        horizons: How many bars ahead each forecast lies.
        bar_seconds: The size of the bars, which forecasts check.
        max_move: The threshold with which the features were masked, which forecasts reuse.
        quantiles: Also forecast these quantiles of each return, such as [0.1,0.9]. Their pinball loss is added.
        mirror: Assume that prices behave the same upside down, which doubles the data. Training mirrors half of the
            windows, and a forecast is the mean of both views.
    """

    raw_data = "market"
    inference_verb = "forecast"
    usage_example = "litrig forecast FOLDER bars.csv"
    architecture_settings = ("heads", "horizons", "scale_targets", "quantiles")
    tunable_settings = (*BaseModule.tunable_settings, "direction_weight", "huber_delta")
    net: ConformerNet
    sqrt_horizons: Tensor
    quantile_levels: Tensor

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
        quantiles: Sequence[float] | None = None,
        mirror: bool = False,
        **kwargs: Unpack[TrainingOptions],
    ) -> None:
        super().__init__(**kwargs)
        if features is None or lookback is None or not horizons:
            raise UserError("Conformer needs features, lookback and horizons: pass **datamodule.model_settings.")
        require_positive("model.", layers=layers, inner=inner, huber_delta=huber_delta)
        require_positive("model.", features=features, lookback=lookback)
        require(kernel > 0 and kernel % 2, f"--model.kernel must be odd, not {kernel}.")
        check_heads(width, heads, rotary=True)
        self.horizons = list(horizons)
        self.hparams["horizons"] = self.horizons
        self.quantiles = sorted(set(quantiles or ()))
        require(
            not quantiles or (len(quantiles) == len(self.quantiles) > 1 and 0 < min(quantiles) < max(quantiles) < 1),
            "--model.quantiles must be two or more different numbers between 0 and 1, such as [0.1,0.9].",
        )
        if mirror:
            is_symmetric = all(
                math.isclose(low + high, 1) for low, high in zip(self.quantiles, self.quantiles[::-1], strict=True)
            )
            require(
                features == len(FEATURE_NAMES) and is_symmetric and not zero_is_down,
                "Extra columns, zero_is_down and quantiles that do not pair up, as 0.1 and 0.9 do, have no mirror "
                "image. Give --model.mirror false.",
            )
        self.hparams["quantiles"] = self.quantiles or None
        #: The options that the training bars were read with, such as their ``timezone``, if the data said.
        self.bar_reading: dict[str, Any] = {}
        self._trained_until: int | None = None
        self._linear: LinearBaseline | None = None
        self.huber_delta = huber_delta or (1.0 if scale_targets else 0.01)
        self.net = ConformerNet(
            features,
            lookback,
            len(horizons),
            layers,
            heads,
            width,
            inner or 4 * width,
            kernel,
            dropout,
            recompute=self.hparams["activation_checkpointing"],
            quantiles=self.quantiles,
        )
        self.register_buffer("sqrt_horizons", torch.tensor(self.horizons).sqrt(), persistent=False)
        self.split_metrics = ForecastMetrics(self.horizons, direction_weight)
        self.register_buffer("quantile_levels", torch.tensor(self.quantiles), persistent=False)
        self.uncertainty_metrics = UncertaintyMetrics(self.horizons, self.quantiles)

    def output_heads(self) -> list[nn.Module]:
        heads = (self.net.embed, self.net.return_head, self.net.direction_head, self.net.quantile_head)
        return [head for head in heads if head is not None]

    def evaluation_metrics(self) -> list[Metric]:
        return [self.split_metrics, self.uncertainty_metrics]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        for name, given in self._data_settings().items():
            own = self.hparams.get(name)
            as_typed = str(own).replace(" ", "")
            fix = "Give bars of that size" if name == "bar_seconds" else f"Give --data.{name} {as_typed}"
            if name == "features":
                fix = "Give it the --data.extra_columns that it was trained with"
            require(own in (None, given), f"The data has {name} {given}, and the model {own}. {fix}.")
        self._linear = None
        if stage == "fit":
            _, self._trained_until = self._time_span("train")
            self.bar_reading = self._data_reading()

    def _data_reading(self) -> dict[str, Any]:
        data = datamodule_of(trainer_of(self))
        return data.bar_reading if isinstance(data, RemembersReading) else {}

    def require_own_columns(self, reading: Mapping[str, Any]) -> None:
        """Refuses data with as many extra columns as the model had, but other ones."""
        own, given = (one.get("extra_columns") for one in (self.bar_reading, reading))
        if own is not None and given is not None:
            require(
                [name.casefold() for name in own] == [name.casefold() for name in given],
                f"The data has the extra columns {given}, and the model {own}. Give it its own --data.extra_columns.",
            )

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if not is_fitting(self.trainer):
            self.on_test_start()

    def on_test_start(self) -> None:
        """Fits the linear baseline. The validations of a fit go without one, which keeps a resume quick."""
        self.require_own_columns(self._data_reading())
        data = datamodule_of(self.trainer)
        if isinstance(data, SamplesTrainingSplit):
            self._linear = LinearBaseline.fit(data.training_sample(), self.horizons, data.spans["train"])

    def on_predict_start(self) -> None:
        self.require_own_columns(self._data_reading())
        if (message := self.about_untrained_horizons()) and self.trainer.is_global_zero:
            warn(f"{message} Those forecasts are left empty.")

    def untrained_horizons(self) -> list[int]:
        """Returns the horizons that training never had a target for. Their head is still at its initial zeros."""
        weight = self.net.return_head.weight
        has_learnt = [] if is_sharded(weight) else weight.any(dim=1).tolist()
        return [
            horizon
            for horizon, learnt in zip(self.horizons, has_learnt, strict=False)
            if any(has_learnt) and not learnt
        ]

    def about_untrained_horizons(self) -> str | None:
        horizons = ", ".join(map(str, self.untrained_horizons()))
        return (
            f"Training had no target {horizons} bars ahead, so the model cannot forecast that far."
            if horizons
            else None
        )

    def _time_span(self, split: str) -> tuple[int | None, int | None]:
        """Returns where the split starts and ends, in Unix milliseconds, if the DataModule says."""
        data = datamodule_of(self.trainer)
        spans = data.spans if isinstance(data, SplitsByTime) else {}
        return spans.get(split, (None, None))

    def overlap_with_training(self, split: str) -> str | None:
        """Warns when the split starts inside the training data. The default cut-offs move when shards are added."""
        start, _ = self._time_span(split)
        until = self._trained_until
        if start is None or until is None or start >= until:
            return None
        end_of_training = datetime.fromtimestamp(until / 1000, UTC).strftime("%Y-%m-%dT%H:%M")
        return (
            f"The {split} split begins before the end of this model's training data, so these figures flatter it. "
            f"Give --data.val_start {end_of_training} or later, and a --data.test_start after that."
        )

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        stamp(checkpoint, self).update({"trained_until": self._trained_until, "bar_reading": self.bar_reading})

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_load_checkpoint(checkpoint)
        self._trained_until = model_info(checkpoint).get("trained_until")
        self.bar_reading = model_info(checkpoint).get("bar_reading", self.bar_reading)

    def forward(self, features: Tensor, volatility: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log returns and the logits of a rise, each (batch, horizons).

        ``features`` is (batch, lookback, features), and ``volatility`` is (batch,).
        """
        outputs, logits, *_ = self._outputs(features)
        return outputs * self._output_unit(volatility), logits

    def forecasts(self, features: Tensor, volatility: Tensor) -> dict[str, Tensor]:
        """Returns the simple ``return``, ``p_rise``, and each quantile such as ``q0.9``, each (batch, horizons)."""
        if not self.quantiles:
            returns, logits = self(features, volatility)
            return {"return": returns.expm1(), "p_rise": logits.sigmoid()}
        outputs, logits, scaled = self._outputs(features)
        quantiles = (scaled * self._expected_move(volatility)[..., None]).expm1()
        values = {"return": (outputs * self._output_unit(volatility)).expm1(), "p_rise": logits.sigmoid()}
        return values | {f"q{level:g}": quantiles[..., index] for index, level in enumerate(self.quantiles)}

    def _outputs(self, features: Tensor) -> Sequence[Tensor]:
        """Returns what the network does, but for the ``mirror``."""
        if not self.hparams["mirror"]:
            return self.net(features)
        if self.training:
            flips = torch.rand(len(features), 1, 1, device=features.device) < 0.5
            outputs = self.net(torch.where(flips, mirrored(features), features))
            return [torch.where(flips if one.ndim == 3 else flips[:, 0], _turned_back(one), one) for one in outputs]
        views = (one.chunk(2) for one in self.net(torch.cat([features, mirrored(features)])))
        return [(upright + _turned_back(other)) / 2 for upright, other in views]

    def _expected_move(self, volatility: Tensor) -> Tensor:
        """Returns the standard deviation (batch, horizons) of a random walk with this volatility (batch,) per bar."""
        return volatility[:, None] * self.sqrt_horizons

    def _output_unit(self, volatility: Tensor) -> Tensor | float:
        """Returns the log return that a network output of 1 stands for."""
        return self._expected_move(volatility) if self.hparams["scale_targets"] else 1.0

    def _scored_directions(self, batch: Batch) -> Tensor:
        return batch["known"] if self.hparams["zero_is_down"] else batch["known"] & (batch["returns"] != 0)

    def count_targets(self, batch: Batch) -> dict[str, Tensor]:
        return {"return_loss": batch["known"].sum(), "direction_loss": self._scored_directions(batch).sum()}

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Returns these values for each window and horizon, each (batch, horizons).

        - ``forecast``: the forecast log return.
        - ``scale``: the size of a typical move, from the past volatility.
        - ``huber`` and ``bce``: the losses of the return and of the direction.
        - ``moves``: whether the direction is scored.
        - ``right``: whether it is scored and was forecast correctly.
        - ``p_rise``: the chance of a rise.
        - With quantiles, their ``pinball`` loss, and the ``quantiles`` of the log return (batch, horizons, quantiles).
        """
        outputs, logits, *quantiles = self._outputs(batch["features"])
        unit = self._output_unit(batch["volatility"])
        returns = batch["returns"]
        moves = self._scored_directions(batch)
        scores = {
            "forecast": outputs * unit,
            "scale": self._expected_move(batch["volatility"]),
            "huber": F.huber_loss(outputs, returns / unit, reduction="none", delta=self.huber_delta),
            "bce": F.binary_cross_entropy_with_logits(logits, (returns > 0).float(), reduction="none"),
            "moves": moves,
            "right": ((logits > 0) == (returns > 0)) & moves,
            "p_rise": logits.detach().sigmoid(),
        }
        if quantiles:
            errors = (returns / scores["scale"])[..., None] - quantiles[0]
            scores["pinball"] = (errors * (self.quantile_levels - (errors < 0).float())).mean(-1)
            scores["quantiles"] = quantiles[0] * scores["scale"][..., None]
        return scores

    def training_values(self, batch: Batch, logged: bool) -> TrainingValues:
        scores = self.score(batch)
        known = batch["known"]
        moves = scores["moves"]
        weights = self.loss_weights(batch)
        return_loss = (scores["huber"] * known).sum() / known.sum().clamp_min(1) * weights["return_loss"]
        direction_loss = (scores["bce"] * moves).sum() / moves.sum().clamp_min(1) * weights["direction_loss"]
        loss = return_loss + self.hparams["direction_weight"] * direction_loss
        values: dict[str, Tensor | tuple[Tensor, Tensor]] = {"loss": loss}
        if "pinball" in scores:
            quantile_loss = (scores["pinball"] * known).sum() / known.sum().clamp_min(1) * weights["return_loss"]
            values = {"loss": loss + quantile_loss, "quantile_loss": quantile_loss}
        if logged:
            values |= {"return_loss": return_loss, "direction_loss": direction_loss}
            for horizon, correct, count in zip(self.horizons, scores["right"].sum(0), moves.sum(0), strict=True):
                values[f"direction_acc/{horizon}"] = correct / count.clamp_min(1), count
        return values

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        scores = self.score(batch)
        if self._linear:
            returns, rise_scores = self._linear(batch["features"], batch["volatility"])
            scores |= {"linear": returns, "linear_rises": rise_scores > 0}
        for metric in (self.split_metrics, self.uncertainty_metrics):
            metric.update(batch, scores)

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, Any]:
        """Returns each window's ``ticker`` and ``timestamp``, and for each horizon h such columns as ``return/h``.

        They are those of :meth:`forecasts`, and ``realised_return``, which is NaN where it is not known.
        """
        forecasts = self.forecasts(batch["features"], batch["volatility"])
        untrained = self.untrained_horizons()
        columns = {}
        if "ticker" in batch:
            columns = {"ticker": batch["ticker"], "timestamp": batch["time"].cpu().numpy().astype("datetime64[ms]")}
        for index, horizon in enumerate(self.horizons):
            for name, values in forecasts.items():
                columns[f"{name}/{horizon}"] = values[:, index] * (torch.nan if horizon in untrained else 1)
            if "returns" in batch and "known" in batch:
                realised = batch["returns"][:, index].expm1()
                columns[f"realised_return/{horizon}"] = realised.where(batch["known"][:, index], torch.nan)
        return columns

    def describe_metrics(self, results: Mapping[str, float]) -> str:
        """Returns the results of validate or test as tables by horizon, beside their baselines."""
        table = forecast_table(results, self.horizons, self.quantiles)
        return "\n".join(filter(None, (table, self.about_untrained_horizons())))

    @classmethod
    def export_files(cls, settings: Mapping[str, Any]) -> dict[str, str]:
        """Returns features.json, which tells other programs what the network's input is."""
        features = {"features": FEATURE_NAMES} | {name: settings.get(name) for name in _FEATURE_SETTINGS}
        if (extras := (settings.get("features") or 0) - len(FEATURE_NAMES)) > 0:
            features["extra_features"] = extras
        features |= {name: settings[name] for name in ("quantiles", "mirror") if settings.get(name)}
        return {"features.json": json.dumps(features, indent=1) + "\n"}
