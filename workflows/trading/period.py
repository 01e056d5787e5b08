"""Opens a run for a backtest: its model, its data, and the forecasters that trade on it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule
from tqdm import tqdm

from ...core.errors import UserError, require
from ...core.messages import warn
from ...core.run.checkpoint import model_info
from ...core.run.folder import RunFolder, StrPath, shown
from ...datamodules import MarketShards
from ...datamodules.market.bars import time_text
from ...lit_models import Conformer
from ...lit_models.forecast.linear import LinearBaseline
from ..command.lightning_cli import RigCLI
from ..command.lightning_verbs import opened_for
from ..weights.export_folder import is_export
from .tape import Forecaster, Tape


class _Opener(RigCLI):
    """Builds a run's model and data as ``predict`` does, and predicts nothing."""

    def predict(self, model: LightningModule, datamodule: LightningDataModule | None = None, **_: Any) -> None:
        assert self.trained
        if not (isinstance(model, Conformer) and isinstance(datamodule, MarketShards)):
            raise UserError(f"{self.run} is a {type(model).__name__}. A backtest needs a Conformer on MarketShards.")
        model.trainer = datamodule.trainer = self.trainer
        self.trainer.datamodule = datamodule  # type: ignore[attr-defined]
        datamodule.setup("test")
        model.setup("test")
        model.on_load_checkpoint(self.trained.checkpoint)
        model.load_state_dict(self.trained.checkpoint["state_dict"])
        model.require_own_columns(datamodule.bar_reading)


class Period:
    """One run's test split. ``data`` overrides the arguments of its DataModule."""

    def __init__(self, run: StrPath, data: Mapping[str, Any]) -> None:
        self.folder = RunFolder(run)
        is_run = self.folder.root.is_dir() and not is_export(self.folder.root)
        require(
            is_run, f"{run} is no run folder. Give the --run_dir of a fit, which has the data and takes the results."
        )
        self.folder.require_writable()
        self.name = shown(self.folder.root)
        opened = opened_for("predict", {"run_dir": run, "data": dict(data)}, _Opener)
        assert opened.trained and isinstance(opened.model, Conformer) and isinstance(opened.datamodule, MarketShards)
        self.trained = opened.trained
        self.model = opened.model.eval()
        self.data = opened.datamodule
        self.start, self.end = self.data.spans["test"]
        trained_until = model_info(self.trained.checkpoint).get("trained_until") or 0
        require(
            self.start >= trained_until,
            f"The test split of {self.name} begins at {time_text(self.start)}, and its model was trained on bars up to "
            f"{time_text(trained_until)} UTC. Give a later --data.val_start and --data.test_start.",
        )
        if self.data.spans["val"][0] < trained_until:
            warn(f"The validation split of {self.name} has bars that it was trained on, which flatter a threshold.")

    def require_horizon(self, horizon: int) -> None:
        horizons = ", ".join(map(str, self.model.horizons))
        require(horizon in self.model.horizons, f"{self.name} forecasts {horizons} bars ahead. Give one as --horizon.")
        require(horizon not in self.model.untrained_horizons(), f"{self.model.about_untrained_horizons()}")

    @cached_property
    def linear(self) -> LinearBaseline:
        fitted = LinearBaseline.fit(self.data.training_sample(), self.model.horizons, self.data.spans["train"])
        if fitted is None:
            raise UserError(f"The training split of {self.name} has no window to fit the linear baseline on.")
        return fitted

    def tape(self, split: str, horizon: int) -> Tape:
        """Returns a split with the model's forecasts, and then the linear baseline's."""
        walk = self.data.walk(split)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        forecasters = [self._forecaster(network, horizon) for network in (self.model, self.linear)]
        stretches = tqdm(walk, f"Trading the {split} split", unit=" stretches", leave=False, delay=1, disable=None)
        return Tape(stretches, walk.tickers_at_start(), forecasters)

    def _forecaster(self, network: Conformer | LinearBaseline, horizon: int) -> Forecaster:
        index = self.model.horizons.index(horizon)

        @torch.no_grad()
        def forecast(features: np.ndarray, volatility: np.ndarray) -> np.ndarray:
            inputs = (torch.from_numpy(array).to(self.model.device) for array in (features, volatility))
            batches = zip(*(tensor.split(self.data.batch_size) for tensor in inputs), strict=True)
            return torch.cat([network(*batch)[0][:, index] for batch in batches]).float().cpu().numpy()

        return forecast
