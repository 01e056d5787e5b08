"""Files of bars that are easily misread in silence: merged tickers, other units, splits, and daily dates."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from litrig.core import UserError
from litrig.datamodules import MarketShards
from litrig.datamodules.market.bars import Bars
from litrig.datamodules.market.features import FEATURES, bar_features
from litrig.datamodules.prepare import prepare_market
from litrig.datamodules.prepare.demo import synthetic_bars
from tests.projects import assert_same_weights, signal_at

PRICES = ["Open", "High", "Low", "Close"]


def daily(days=40, start="2024-02-13", level=1.0):
    bars = synthetic_bars(tickers=1, bars=days, signal=0).to_pandas().rename(columns=str.title)
    return (
        (bars[PRICES] * level)
        .round(4)
        .assign(Volume=bars.Volume)
        .set_axis(pd.date_range(start, periods=days, name="Date"))
    )


def save(frame, name, **options):
    Path("in", name).parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(Path("in", name), **options)


def prepared(**options):
    shutil.rmtree("out", ignore_errors=True)
    meta = prepare_market("in", "out", **options)
    return pd.concat(map(pd.read_parquet, sorted(Path("out").glob("*.parquet")))), meta


@pytest.mark.parametrize("factor", [1000, 100, 0.01])
@pytest.mark.parametrize("rows", [[20, 21, 22], [0], [38, 39], [5, 17, 18, 30]])
def test_prices_in_another_unit_are_dropped_and_counted(factor, rows):
    bars = daily()
    bars.iloc[rows, :4] *= factor
    save(bars[::-1], "ACME.csv")
    frame, meta = prepared()
    assert frame.close.tolist() == bars.Close.drop(bars.index[rows]).tolist()
    assert meta["files"][0]["off_scale_rows"] == meta["files"][0]["bad_rows"] == len(rows)


@pytest.mark.parametrize(("factor", "rows"), [(0.05, slice(38, 40)), (100, slice(25, 40)), (0.1, slice(20, 27))])
def test_a_split_or_a_crash_before_one_is_no_other_unit(factor, rows):
    bars = daily()
    bars.iloc[rows, :4] *= factor
    save(bars, "ACME.csv")
    assert prepared()[1]["bars"] == 40


@pytest.mark.parametrize(
    ("names", "tickers"),
    [
        (["ACME/HistoricalQuotes.csv", "BOLT/HistoricalQuotes.csv"], ["ACME", "BOLT"]),
        (["ACME/2024/data.csv", "600000/2024.csv"], ["600000", "ACME"]),
        (["symbol=a/part-0.csv", "symbol=b/part-0.csv"], ["a", "b"]),
        (["2023/ACME.csv", "2024/ACME.csv"], ["ACME"]),
        (["NSE/3MINDIA.csv", "SGX/D05.csv"], ["3MINDIA", "D05"]),
        (["TWSE/2002.csv", "TWSE/2006.csv"], ["2002", "2006"]),
        (["NYSE/acme.csv", "NYSE/bolt.csv"], ["ACME", "BOLT"]),
    ],
)
def test_a_folder_names_the_ticker_where_the_file_does_not(names, tickers, capsys):
    for name, start in zip(names, ("2023-01-01", "2024-01-01"), strict=True):
        save(daily(start=start), name)
    assert prepared()[1]["tickers"] == tickers
    assert "one ticker" not in capsys.readouterr().err


@pytest.mark.parametrize("names", [("acme/history.csv", "bolt/history.csv"), ("ACME/kursy.csv", "BOLT/kursy.csv")])
def test_files_of_one_name_that_says_nothing_are_refused(names):
    for name, start in zip(names, ("2023-01-01", "2024-01-01"), strict=True):
        save(daily(start=start), name)
    with pytest.raises(UserError, match=r"would be one ticker.*Name each file after its ticker"):
        prepared()
    assert prepared(ticker="ONE")[1]["tickers"] == ["ONE"]


@pytest.mark.parametrize("values", [("000001.SZ", "000002.SZ"), (10107, 14593)])
def test_an_unknown_identifier_is_never_ignored(values, capsys):
    def two(column, second_start):
        parts = (daily().assign(**{column: values[0]}), daily(start=second_start).assign(**{column: values[1]}))
        save(pd.concat(parts).assign(Year=lambda frame: frame.index.year), "daily.csv")

    two("ts_code", "2024-02-13")
    assert prepared()[1]["tickers"] == list(map(str, values))
    two("papier", "2024-02-13")
    with pytest.raises(UserError, match="columns ticker=papier"):
        prepared()
    two("papier", "2025-02-13")
    prepared()
    printed = capsys.readouterr().err
    assert "ticker=papier" in printed
    assert "Year" not in printed


def test_a_class_an_empty_identifier_and_a_funds_value_take_no_role():
    save(daily().rename(columns={"Close": "Last"}).assign(Asset="ETF", ISIN="", NAV=1.5), "SPY.csv")
    frame, meta = prepared()
    assert (meta["tickers"], frame.close.tolist()) == (["SPY"], daily().Close.tolist())


def test_what_an_adjustment_loses_or_joins_is_named(litrig):
    save(daily().assign(**{"Adj Close": daily().Close[:-2] * 0.8}), "A_2024.csv")
    save(daily(start="2025-01-01"), "A_2025.csv")
    printed = litrig("prepare", "market", "in", "--out=out")
    assert "Some files of A have adjusted prices and some do not" in printed
    assert "2 of those lack only an adjusted close" in printed


def test_a_file_of_one_day_joins_the_daily_bars_before_it():
    bars = daily().shift(16, freq="h")
    save(bars, "A.csv")
    save(bars[-1:], "A_20240323.csv")
    assert prepared()[1]["bars"] == 40


def test_daily_bars_in_utc_get_their_exchanges_date_or_a_warning(capsys):
    save(daily(80).tz_localize("Europe/London").tz_convert("UTC"), "A.csv")
    assert prepared(timezone="Europe/London")[0].timestamp.tolist() == daily(80).index.tz_localize("UTC").tolist()
    prepared()
    assert "give its timezone" in capsys.readouterr().err


def test_tickers_that_differ_in_case_are_kept_apart_and_named(capsys):
    save(pd.concat([daily().assign(symbol="ACME"), daily().assign(symbol="acme")]), "bars.csv")
    assert prepared()[1]["tickers"] == ["ACME", "acme"]
    assert "ACME and acme" in capsys.readouterr().err


def test_a_volume_of_an_unknown_name_is_pointed_out(capsys):
    save(daily().rename(columns={"Volume": "Kusy"}), "ACME.csv")
    prepared()
    assert "one of Kusy, give columns volume=NAME" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
@pytest.mark.parametrize("columns", [["Close"], ["Close", "Volume"]])
def test_a_close_alone_stands_for_all_four(columns, options, capsys):
    save(daily()[columns], "FUND.csv", **options)
    frame, _ = prepared()
    assert [frame[name.lower()].tolist() for name in PRICES] == [daily().Close.tolist()] * 4
    assert "The close is the only price" in capsys.readouterr().err


def test_prices_of_unknown_names_do_not_pass_for_a_close_alone():
    save(daily().set_axis(["a", "b", "d", "Close", "Volume"], axis=1), "ACME.csv")
    with pytest.raises(UserError, match="no column for open, high, low"):
        prepared()


@pytest.mark.parametrize("name", ["cm{:%d%b%Y}bhav", "NYSE_{:%Y%m%d}", "eod-{:%Y-%m-%d}", "full_{:%d%m%Y}"])
def test_an_exchanges_file_takes_its_date_from_its_name(name):
    bars = daily(5)
    for date in bars.index:
        save(bars.loc[[date, date]].assign(SYMBOL=["A", "B"]), name.format(date) + ".csv", index=False)
    frame, _ = prepared(timezone="Asia/Kolkata")
    assert frame.timestamp.tolist() == [*bars.index.tz_localize("UTC")] * 2
    assert frame.close.tolist() == bars.Close.tolist() * 2


@pytest.mark.parametrize("timezone", ["UTC", "Asia/Tokyo", "America/New_York", "Pacific/Auckland"])
@pytest.mark.parametrize("spelling", ["dates", "closing time", "Tokyo", "New York", "epochs", "Parquet"])
def test_a_daily_bar_keeps_its_date(spelling, timezone):
    bars = daily()
    dates = {
        "dates": bars.index,
        "closing time": bars.index + pd.Timedelta("16h"),
        "New York": bars.index.tz_localize("America/New_York"),
        "epochs": bars.index.as_unit("s").astype("int64"),
    }.get(spelling, bars.index.tz_localize("Asia/Tokyo"))
    save(bars.set_axis(dates), "ACME.csv")
    if spelling == "Parquet":
        Path("in/ACME.csv").unlink()
        bars.set_axis(dates).to_parquet("in/ACME.parquet")
    assert prepared(timezone=timezone)[0].timestamp.tolist() == bars.index.tz_localize("UTC").tolist()


def test_a_live_quote_is_its_days_bar():
    bars = daily().tz_localize("America/New_York")
    live = bars[-1:].set_axis(bars.index[-1:] + pd.Timedelta("21h3s")).assign(Close=bars.High.iloc[-1])
    save(pd.concat([bars, live]), "ACME.csv")
    assert prepared()[0].close.tolist() == [*bars.Close[:-1], bars.High.iloc[-1]]


def targets(**options):
    """Each ticker's one-bar simple returns, with NaN for a masked one."""
    prepared(**options)
    data = MarketShards("out", 2, [1], batch_size=999, val_start="2024-02-13", test_start="2024-02-13")
    batch = next(iter(data.predict_dataloader()))
    returns = batch["returns"].expm1().where(batch["known"], torch.nan)[:, 0]
    return pd.Series(returns.numpy()).groupby(batch["ticker"]).agg(list).map(np.array)


def test_with_adj_close_a_split_is_no_return_and_a_crash_is_one():
    calm = daily(60)
    for name, factor in {"SPLIT": 0.8, "CRASH": 0.55, "PLAIN": 0.5, "PRINT": 0.5}.items():
        bars = calm.copy()
        bars.iloc[40 : 41 if name == "PRINT" else None, :4] *= factor
        adjusted = {"Adj Close": calm.Close * factor if name == "SPLIT" else bars.Close}
        save(bars.assign(**{} if name == "PLAIN" else adjusted), f"{name}.csv")
    returns = targets()
    assert np.abs(returns["SPLIT"]).max() < 0.01
    assert returns["CRASH"].min() == pytest.approx(-0.45, abs=0.01)
    assert [np.isnan(returns[name]).sum() for name in ("PLAIN", "PRINT")] == [1, 2]
    assert targets(adjusted=True)["PLAIN"].min() == pytest.approx(-0.5, abs=0.01)
    assert np.isnan(targets(adjusted=False)["CRASH"]).sum() == 1


@given(st.integers(1, 149), st.sampled_from([0, 1e9]))
def test_an_extra_column_is_scaled_by_its_own_past_alone(cut, offset):
    column = np.random.default_rng(cut).normal(offset, 1, 300)
    column[::7] = np.nan
    values = dict.fromkeys(("open", "high", "low", "close", "volume"), np.ones(300)) | {"mine": column}
    bars = Bars(["A", "B"], np.repeat([0, 1], 150), np.tile(np.arange(150), 2), values)
    scaled = bar_features(bars, 1, 0.3).features[:, len(FEATURES)]
    row = 150 + cut
    past = column[max(150, row - 63) : row + 1]
    assert scaled[row] == pytest.approx(np.nan_to_num((column[row] - np.nanmean(past)) / np.nanstd(past)), abs=2e-3)
    assert bar_features(bars.take(slice(max(150, row - 63), row + 1)), 1, 0.3).features[-1, -1] == scaled[row]


def test_an_extra_column_must_be_there_and_hold_numbers():
    save(daily().assign(mood="calm"), "ACME.csv")
    for name, message in {"rsi": "extra_columns names rsi", "mood": "such as calm", "Close": "other than"}.items():
        with pytest.raises(UserError, match=message):
            prepared(extra_columns=name)
    prepared()
    with pytest.raises(UserError, match="no column of numbers named rsi"):
        MarketShards("out", extra_columns=["rsi"])


def test_a_run_from_before_the_rules_had_a_number_keeps_them_from_a_backup(litrig):
    save(daily(300).assign(**{"Adj Close": lambda bars: bars.Close * np.linspace(0.5, 1, 300)}), "ACME.csv")
    fit = ["fit", "--config=conformer-demo", "--data.path=in", "--data.timezone=Asia/Tokyo", "--trainer.max_steps=4"]
    litrig(*fit, "--run_dir=whole", "--data.market_rules=1")
    litrig(*fit, "--run_dir=run", "--data.market_rules=1", signal_at("on_after_backward", 0), status=143)
    for path in Path("run/checkpoints").glob("*.ckpt"):
        checkpoint = torch.load(path)
        for recorded in (
            checkpoint["litrig"]["config"]["data"]["init_args"],
            checkpoint["datamodule_hyper_parameters"],
        ):
            del recorded["market_rules"], recorded["extra_columns"]
        torch.save(checkpoint, path)
    litrig(*fit, "--run_dir=run", "--backup.url=store", signal_at("on_after_backward", 2), status=143)
    shutil.rmtree("run")
    litrig(*fit, "--run_dir=run", "--backup.url=store")
    assert_same_weights("whole", "run")
    assert json.loads(next(Path("run/data").glob("*/meta.json")).read_text())["first"] == "2024-02-12 15:00"
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["init_args"]["market_rules"] == 1
    assert f"ACME,{daily(300).index[-1]:%Y-%m-%d}T00:00:00Z" in litrig("forecast", "run", "in")
