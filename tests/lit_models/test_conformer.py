import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from litrig import workflows
from litrig.datamodules.market.features import FEATURES
from litrig.datamodules.prepare.demo import synthetic_bars
from litrig.lit_models import Conformer
from litrig.lit_models.forecast.metrics import ForecastMetrics
from tests.projects import telemetry

SHAPE = {"features": 3, "lookback": 6, "horizons": [1, 4]}


def random_batch(size=8, days=1):
    returns = (torch.randn(size, 2) * 0.01).round(decimals=2) + 0.0
    batch = {"features": torch.randn(size, 6, 3).half(), "returns": returns, "known": torch.rand(size, 2) < 0.8}
    return batch | {
        "volatility": torch.full((size,), 0.01),
        "last_move": torch.randn(size) / 100,
        "day": torch.arange(size) % days,
    }


def random_model(**settings):
    model = Conformer(**SHAPE, width=8, heads=2, kernel=3, **settings)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def test_the_1b_preset_has_its_parameters():
    preset = yaml.safe_load(workflows.presets("conformer-1b"))
    with torch.device("meta"):
        model = Conformer(features=11, lookback=512, horizons=[1] * 7, **preset["model"]["init_args"])
    assert sum(parameter.numel() for parameter in model.net.blocks.parameters()) == 1_188_660_480


def test_a_window_sees_no_other_window_and_every_parameter_learns():
    model, batch = random_model().train(), random_batch()
    alone = model(batch["features"][:1], batch["volatility"][:1])
    torch.testing.assert_close(alone, tuple(part[:1] for part in model(batch["features"], batch["volatility"])))
    model.training_values(batch, logged=False)["loss"].backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("raw", [False, True])
def test_the_loss_is_huber_plus_half_the_cross_entropy(raw):
    model, batch = random_model(scale_targets=not raw, zero_is_down=raw), random_batch(64)
    forecast, logits = model(batch["features"], batch["volatility"])
    unit, known = (1 if raw else torch.tensor([0.01, 0.02])), batch["known"]
    counted = known if raw else known & (batch["returns"] != 0)
    huber = torch.nn.HuberLoss(delta=0.01 if raw else 1)((forecast / unit)[known], (batch["returns"] / unit)[known])
    bce = torch.nn.BCEWithLogitsLoss()(logits[counted], (batch["returns"] > 0)[counted].float())
    torch.testing.assert_close(model.training_values(batch, logged=False)["loss"], huber + 0.5 * bce)
    batch["known"][:] = False
    assert model.training_values(batch, logged=True)["loss"] == 0


def test_metrics_equal_their_definitions_in_fixed_memory():
    batch = random_batch(6000, days=12)
    batch["returns"] = batch["returns"] * torch.rand(6000, 2).add(0.5)
    forecast = 0.1 * batch["returns"] + 0.002 * torch.randn(6000, 2)
    moves = batch["known"] & (batch["returns"] != 0)
    scored = {"forecast": forecast, "scale": torch.full((6000, 2), 0.01), "huber": forecast * 0, "bce": forecast * 0}
    scored |= {"moves": moves, "right": ((forecast > 0) == (batch["returns"] > 0)) & moves}
    metric = ForecastMetrics([1, 4], 0.5)
    sizes = [state.numel() for state in metric.metric_state.values()]
    for rows in torch.arange(6000).split(700):
        metric.update(*({name: values[rows] for name, values in part.items()} for part in (batch, scored)))
    assert sizes == [state.numel() for state in metric.metric_state.values()]
    result = {name: value.item() for name, value in metric.compute().items()}

    columns = {"x": forecast[:, 1], "y": batch["returns"][:, 1], "reverse": -batch["last_move"], "day": batch["day"]}
    known = pd.DataFrame({name: values.numpy() for name, values in columns.items()})[batch["known"][:, 1].numpy()]
    moved = known[known.y != 0]
    right = (moved.x > 0) == (moved.y > 0)
    without_a_day = np.array([right[moved.day != day].mean() for day in range(12)])
    expected = {
        "moves": len(moved),
        "direction_acc": right.mean(),
        "direction_acc_se": without_a_day.std() * 11**0.5,
        "direction_acc_majority": max((moved.y > 0).mean(), (moved.y < 0).mean()),
        "direction_acc_reverse": ((moved.reverse > 0) == (moved.y > 0)).mean(),
        "mae": (known.x - known.y).abs().mean(),
        "mae_zero": known.y.abs().mean(),
        "ic": known.x.corr(known.y),
        "ic_reverse": known.reverse.corr(known.y),
    }
    assert {name: result[f"{name}/4"] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-7)
    # Ranks come from bins, whose width bounds the error.
    assert result["rank_ic/4"] == pytest.approx(known.x.rank().corr(known.y.rank()), abs=0.005)


def train(folder, signal):
    pq.write_table(synthetic_bars(signal=signal), folder / "bars.parquet")
    workflows.fit("conformer-demo", folder / "run", data={"path": folder / "bars.parquet"}, trainer={"max_steps": 150})
    return folder / "run"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return train(tmp_path_factory.mktemp("planted"), signal=0.6)


def test_the_planted_signal_is_found(planted):
    measured = workflows.test(planted)
    # The best possible is 0.726, the chance that a standard normal is above -0.6.
    assert 0.69 < measured["test/direction_acc/1"] < 0.75
    assert max(measured["test/direction_acc_majority/1"], measured["test/direction_acc_reverse/1"]) < 0.53
    assert "On direction the model beats the baselines" in str(measured)
    assert {"train/return_loss", "train/direction_loss", "train/direction_acc/15"} <= set(telemetry(planted)[-1])


def test_scoring_the_training_bars_is_named(planted, litrig):
    assert "flatter" not in litrig("test", "--run_dir", planted)
    assert "these figures flatter it" in litrig("test", "--run_dir", planted, "--data.end", "2020-03-01")


def test_on_a_random_walk_accuracy_stays_at_chance(tmp_path, litrig):
    run = train(tmp_path, signal=0)
    measured = workflows.test(run)
    for horizon in (1, 3, 15):
        assert abs(measured[f"test/direction_acc/{horizon}"] - 0.5) < 3 * measured[f"test/direction_acc_se/{horizon}"]
    assert "The model beats no baseline" in litrig("test", "--run_dir", run)


def test_a_forecast_equals_what_training_would_have_seen(planted, litrig):
    predicted = pq.read_table(workflows.predict(planted)).to_pandas().groupby("ticker").last()
    bars = synthetic_bars().to_pandas()
    bars = bars[bars.timestamp <= predicted.timestamp.max()].replace({"SYNTHETIC3": "=1+1"})
    bars.to_csv("bars.csv", index=False)
    litrig("forecast", planted, "bars.csv", "--out", "f.csv", "--plot")
    rows = list(csv.DictReader(Path("f.csv").read_text().splitlines()))
    assert len(rows) == 4 * 3
    for row in rows:
        expected = predicted.loc["SYNTHETIC3" if row["ticker"] == "'=1+1" else row["ticker"]]
        assert pd.Timestamp(row["timestamp"]) == expected.timestamp
        assert float(row["return"]) == pytest.approx(expected[f"return/{row['horizon']}"], abs=1e-8)
        assert float(row["p_rise"]) == pytest.approx(expected[f"p_rise/{row['horizon']}"], abs=1e-4)
    assert Path("f.png").read_bytes().startswith(b"\x89PNG")
    assert "f.csv already exists" in litrig("forecast", planted, "bars.csv", "--out", "f.csv", status=2)


def test_too_little_history_and_another_bar_size_are_named(planted, litrig):
    synthetic_bars(tickers=1, bars=31).to_pandas().to_csv("short.csv")
    assert "needs 32 bars, and SYNTHETIC0 has 31" in litrig("forecast", planted, "short.csv", status=2)
    synthetic_bars(tickers=1, bars=200, minutes=60).to_pandas().to_csv("hourly.csv")
    assert "1-hour bars, and the model was trained on 15-minute" in litrig("forecast", planted, "hourly.csv", status=2)
    synthetic_bars(tickers=2, bars=40).to_pandas().head(50).to_csv("mixed.csv")
    printed = litrig("forecast", planted, "mixed.csv")
    assert "SYNTHETIC1 has 10" in printed
    assert printed.count("\nSYNTHETIC0,") == 3


def test_a_forecast_says_when_it_had_to_assume_a_zone(planted, litrig):
    bars = synthetic_bars(tickers=1, bars=100).to_pandas()
    bars.assign(timestamp=pd.to_datetime(bars.timestamp, utc=True)).to_csv("zoned.csv")
    bars.assign(timestamp=bars.timestamp.dt.strftime("%Y-%m-%d %H:%M")).to_csv("naive.csv")
    assert "taken as UTC" in litrig("forecast", planted, "naive.csv")
    assert "taken as UTC" not in litrig("forecast", planted, "naive.csv", "--timezone=Asia/Tokyo")
    assert "taken as UTC" not in litrig("forecast", planted, "zoned.csv")


def test_the_card_has_a_column_for_each_horizon(planted):
    measured = workflows.test(planted)
    card = (workflows.export(planted, "export") / "README.md").read_text()
    accuracies = " | ".join(f"{measured[f'test/direction_acc/{horizon}']:.4f}" for horizon in (1, 3, 15))
    assert f"| `test/direction_acc` | {accuracies} |" in card
    assert "| by horizon | 1 | 3 | 15 |" in card
    first = {cells[1]: cells[3] for cells in map(str.split, card.splitlines()) if len(cells) > 3}
    assert float(first["`test/mae`"]) == pytest.approx(measured["test/mae/1"], rel=0.005)
    assert int(first["`test/moves`"]) == measured["test/moves/1"]


def test_the_export_names_the_features_that_the_data_has():
    settings = Conformer(features=len(FEATURES), lookback=8, horizons=(1, 5), bar_seconds=60, max_move=0.3).hparams
    assert json.loads(Conformer.export_files(settings)["features.json"]) == {
        "features": list(FEATURES),
        "lookback": 8,
        "horizons": [1, 5],
        "bar_seconds": 60,
        "max_move": 0.3,
        "scale_targets": True,
    }
