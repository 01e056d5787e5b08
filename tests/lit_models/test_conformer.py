import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from litrig import workflows
from litrig.datamodules.market.bars import merge, unsorted_bars
from litrig.datamodules.market.features import FEATURES, bar_features
from litrig.datamodules.prepare.demo import synthetic_bars
from litrig.lit_models import Conformer
from litrig.lit_models.forecast.inputs import mirrored
from litrig.lit_models.forecast.linear import LinearBaseline
from litrig.lit_models.forecast.metrics import ForecastMetrics
from litrig.lit_models.forecast.uncertainty import UncertaintyMetrics
from tests.projects import assert_same_weights, signal_at, telemetry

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


def test_a_mirrored_window_is_that_of_the_inverse_prices_and_gets_the_opposite_forecast():
    bars = merge([unsorted_bars(synthetic_bars(tickers=1, bars=120))])
    opposite = {"open": "open", "high": "low", "low": "high", "close": "close"}
    inverse = replace(bars, values=bars.values | {name: 1 / bars.values[other] for name, other in opposite.items()})
    windows = [torch.from_numpy(bar_features(one, 900_000, 0.3).features).view(20, 6, -1) for one in (bars, inverse)]
    torch.testing.assert_close(mirrored(windows[0]), windows[1])

    model = Conformer(features=len(FEATURES), lookback=6, horizons=[1, 4], quantiles=[0.1, 0.9], mirror=True)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    volatility = torch.full((20,), 0.01)
    upright, other = (model.eval().forecasts(one, volatility) for one in (windows[0], mirrored(windows[0])))
    torch.testing.assert_close(upright["p_rise"], 1 - other["p_rise"])
    torch.testing.assert_close(upright["q0.9"].log1p(), -other["q0.1"].log1p())
    # Training takes one view or the other, and turns the mirrored one's forecast back.
    logits = model.train()(windows[0], volatility)[1]
    is_upright, is_mirrored = (
        torch.isclose(logits, sign * model.net(one)[1], atol=1e-5).all(1)
        for sign, one in ((1, windows[0]), (-1, mirrored(windows[0])))
    )
    assert (is_upright ^ is_mirrored).all()
    assert 0 < is_upright.sum() < 20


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


def test_the_linear_baseline_recovers_a_linear_rule_and_shrinks_noise():
    batch = random_batch(20_000, days=50)
    rule = 0.005 * batch["features"][:, -2, 1].float() + 0.001
    batch["returns"] = torch.stack([rule, torch.zeros(20_000)], dim=1) + 0.002 * torch.randn(20_000, 2)
    batches = [{name: values[rows] for name, values in batch.items()} for rows in torch.arange(20_000).split(999)]
    returns, scores = LinearBaseline.fit(batches, [1, 4], (0, 50 * 86_400_000))(batch["features"], batch["volatility"])
    assert (returns[:, 0] - rule).std() < 1e-4
    assert ((scores[:, 0] > 0) == (rule > 0)).float().mean() > 0.97
    # Least squares would leave 0.002 times the root of 18 / 20,000, which is 6e-5.
    assert returns[:, 1].std() < 3e-5
    assert LinearBaseline.fit([], [1, 4], (0, 1)) is None


def test_calibration_and_coverage_equal_their_definitions():
    returns = torch.tensor([[0.02], [-0.01], [0.01], [0.03], [0.0], [9.0]])
    known = torch.tensor([[True]] * 5 + [[False]])
    scores = {"p_rise": torch.tensor([[0.6], [0.6], [0.9], [0.9], [0.1], [0.1]]), "moves": known & (returns != 0)}
    metric = UncertaintyMetrics([1], [0.1, 0.9])
    metric.update(
        {"returns": returns, "known": known}, scores | {"quantiles": torch.tensor([-0.005, 0.025]).expand(6, 1, 2)}
    )
    expected = {"brier": (0.16 + 0.36 + 0.01 + 0.01) / 4, "brier_majority": 3 / 16, "calibration_error": 0.1}
    expected |= {"coverage": 0.6, "interval": 0.03, "below_0.1": 0.2, "below_0.9": 0.8}
    assert {name.removesuffix("/1"): value.item() for name, value in metric.compute().items()} == pytest.approx(
        expected
    )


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
    # The signal is linear in the features, so the linear baseline finds it too, and the verdict must not flatter.
    assert 0.69 < measured["test/direction_acc_linear/1"] < 0.75
    lead = measured["test/direction_acc/1"] - measured["test/direction_acc_linear/1"]
    assert measured["test/direction_edge/1"] == pytest.approx(lead, abs=1e-6)
    assert "On direction the model beats the baselines at no horizon" in str(measured)
    assert {"train/return_loss", "train/direction_loss", "train/direction_acc/15"} <= set(telemetry(planted)[-1])


def test_scoring_the_training_bars_is_named(planted, litrig):
    assert "flatter" not in litrig("test", "--run_dir", planted)
    assert "these figures flatter it" in litrig("test", "--run_dir", planted, "--data.end", "2020-03-01")


@pytest.mark.slow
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


def test_predict_has_the_return_that_followed(planted):
    predicted = pq.read_table(workflows.predict(planted)).to_pandas().set_index(["ticker", "timestamp"])
    closes = synthetic_bars().to_pandas().set_index(["ticker", "timestamp"]).close
    expected = (closes.groupby("ticker").shift(-15) / closes - 1)[predicted.index]
    np.testing.assert_allclose(predicted["realised_return/15"], expected, atol=1e-7)
    assert expected.isna().sum() == 4 * 14


@pytest.mark.slow
def test_quantiles_an_extra_column_and_the_zone_reach_the_forecast(litrig):
    bars = synthetic_bars(bars=4000, signal=0).to_pandas()
    # The user's column knows the next move's direction, and nothing else does.
    bars["tip"] = 500 + np.sign(bars.groupby("ticker").close.diff().shift(-1))
    bars.assign(timestamp=bars.timestamp.dt.tz_convert("Asia/Tokyo").dt.tz_localize(None)).to_csv("bars.csv")
    litrig("prepare", "market", "bars.csv", "--out=data", "--extra_columns=tip", "--timezone=Asia/Tokyo")
    fit = ["fit", "--config=conformer-demo", "--data.path=data", "--run_dir=run", "--trainer.max_steps=150"]
    litrig(*fit, "--model.quantiles=[0.9,0.1]")
    measured = workflows.test("run")
    assert measured["test/direction_acc/1"] > 0.95
    assert measured["test/coverage/1"] == pytest.approx(0.8, abs=0.04)
    # A random walk's interval would be 2.56 standard deviations, which are 15 bp on average.
    assert measured["test/interval/1"] < 0.8 * 2.56 * 15e-4
    assert "in the 80% interval" in str(measured)
    assert "extra_columns" in litrig("test", "run", "--data.extra_columns=[]", status=2)

    predicted = pq.read_table(workflows.predict("run")).to_pandas().iloc[-1]
    last_line = len(bars) - 1
    Path("recent.csv").write_text("\n".join(Path("bars.csv").read_text().splitlines()[: last_line + 1]))
    row = workflows.forecast(workflows.export("run", "export"), "recent.csv", plot="f.png")[-3]
    assert pd.Timestamp(row["timestamp"]) == predicted.timestamp
    assert [row[name] for name in ("q0.1", "return", "q0.9")] == pytest.approx(
        predicted[["q0.1/1", "return/1", "q0.9/1"]].tolist(), abs=1e-7
    )
    assert "horizon,return,p_rise,q0.1,q0.9" in litrig("forecast", "run", "recent.csv")


def test_mirrored_windows_and_quantiles_resume_exactly(litrig):
    pq.write_table(synthetic_bars(bars=600), "bars.parquet")
    fit = ["fit", "--config=conformer-minute", "--data.path=bars.parquet", "--model.quantiles=[0.1,0.5,0.9]"]
    fit += ["--data.batch_size=16", "--trainer.max_steps=6", "--trainer.val_check_interval=2"]
    litrig(*fit, "--run_dir=whole")
    litrig(*fit, "--run_dir=run", signal_at("on_after_backward", 2), status=143)
    litrig(*fit, "--run_dir=run")
    assert_same_weights("whole", "run")
    assert "no mirror image" in litrig(*fit, "--run_dir=other", "--model.quantiles=[0.1,0.5]", status=2)


def test_a_horizon_that_training_never_saw_is_not_forecast(litrig):
    pq.write_table(synthetic_bars(bars=300), "bars.parquet")
    fit = ["fit", "--config=conformer-demo", "--data.path=bars.parquet", "--run_dir=run", "--trainer.max_steps=3"]
    litrig(*fit, "--data.horizons=[1,390]")
    printed = litrig("forecast", "run", "bars.parquet")
    assert "Training had no target 390 bars ahead" in printed
    assert ",390," not in printed
    assert "no target 390 bars ahead" in litrig("predict", "run")
    assert pq.read_table("run/predictions.parquet").to_pandas().isna().all()[["return/1", "return/390"]].tolist() == [
        False,
        True,
    ]
    assert "no target 390 bars ahead" in litrig("backtest", "run", "--horizon=390", status=2)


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
