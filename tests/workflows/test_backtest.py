import json
import shutil
from pathlib import Path

import backtrader
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litrig import workflows
from litrig.datamodules.market import blocks, walk
from litrig.datamodules.market.bars import DAY_MS
from litrig.datamodules.market.walk import Piece, Quotes
from litrig.datamodules.prepare.demo import synthetic_bars
from litrig.workflows.trading.account import Account
from litrig.workflows.trading.positions import Rule
from litrig.workflows.trading.tape import Tape
from litrig.workflows.trading.traders import Holder, Trader, best_rules

SPLIT = {"val_start": "2020-01-25", "test_start": "2020-02-03"}


def tape_of(bars, cuts=()):
    """The tape of a frame with ticker, day, open, close and forecast, in stretches that begin at the ``cuts``."""
    bars = bars.sort_values(["ticker", "day"])
    overnight = np.log(bars.open / bars.groupby("ticker").close.shift()).fillna(0)
    bars = bars.assign(
        overnight=overnight, session=np.log(bars.close / bars.open), time=bars.day * DAY_MS, is_masked=False
    )
    stretches = []
    for _, rows in bars.groupby(np.searchsorted(sorted(cuts), bars.day, side="right")):
        quotes = Quotes(*(rows[name].to_numpy() for name in Quotes._fields))
        stretches.append([Piece(quotes, np.ones(len(rows), bool), rows.forecast.to_numpy(), None)])
    return Tape(stretches, [], [lambda forecasts, _: forecasts])


def traded(bars, rule, cost=0.0, cuts=()):
    """The figures of the rule and of buying and holding, and the rule's trades as (day, ticker, position)."""
    trader, holder, tape = Trader(rule, 0, Account(cost)), Holder(Account(cost)), tape_of(bars, cuts)
    trades = []
    for stretch in tape:
        rows, positions = trader.trade(stretch)
        holder.trade(stretch)
        trades += zip(
            stretch.time[rows] // DAY_MS, [tape.names[n] for n in stretch.ticker[rows]], positions, strict=True
        )
    return trader.account.figures(), holder.account.figures(), sorted(trades)


def random_bars(tickers=3, days=60, seed=0):
    random = np.random.default_rng(seed)
    prices = 100 * np.exp(np.cumsum(random.normal(0, 0.01, (tickers, 2 * days)), axis=1))
    index = pd.MultiIndex.from_product([[f"T{n}" for n in range(tickers)], range(days)], names=["ticker", "day"])
    columns = {"open": prices[:, ::2], "close": prices[:, 1::2], "forecast": random.normal(0, 0.01, (tickers, days))}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index).reset_index()


ON_PAPER = pd.DataFrame(
    {
        "ticker": "A",
        "day": range(5),
        "open": [90, 100, 110, 121, 100],
        "close": [95, 104, 115, 110, 102],
        "forecast": [0.02, 0.01, -0.03, 0.001, 0.5],
    }
)


def test_a_case_worked_out_on_paper():
    # Buy at 100, turn short at 121, and close at 100, since the fourth forecast is below the threshold.
    model, holding, trades = traded(ON_PAPER, Rule(threshold=0.005), cost=0.01)
    assert trades == [(1, "A", 1), (3, "A", -1), (4, "A", 0)]
    gross = 1.21 * (1 + 21 / 121)
    assert model["gross_return"] == pytest.approx(gross - 1)
    assert model["net_return"] == pytest.approx(gross * 0.99 * 0.98 * 0.99 - 1)
    assert (model["turnover"], model["max_drawdown"]) == pytest.approx((4 / 5, 0.01))
    cost = model["break_even_bps"] / 1e4
    assert gross * (1 - cost) ** 2 * (1 - 2 * cost) == pytest.approx(1)
    daily = np.array([0, -0.01, 0.1, 1.1 * 0.98 - 1, (1 + 21 / 121) * 0.99 - 1])
    assert model["sharpe"] == pytest.approx(daily.mean() / daily.std(ddof=1) * 365.25**0.5)
    assert holding["net_return"] == pytest.approx(102 / 90 * 0.99**2 - 1)
    assert holding["max_drawdown"] == pytest.approx(1 - 100 / 121)


@pytest.mark.parametrize(
    ("rule", "trades"),
    [
        (Rule(delay=1), [(2, 1), (4, -1), (4, 0)]),
        (Rule(long_only=True), [(1, 1), (3, 0), (4, 0), (4, 1)]),
        (Rule(horizon=2), [(1, 0.5), (2, 1), (3, 0)]),
    ],
)
def test_the_same_case_under_other_rules(rule, trades):
    assert [(day, position) for day, _, position in traded(ON_PAPER, rule)[2]] == trades


class FollowsTargets(backtrader.Strategy):
    """Turns the positions that were decided at the last close into orders for this open."""

    params = (("targets", None),)

    def next_open(self):
        day = len(self.data) - 1
        overnight = sum(self.getposition(feed).size * (feed.open[0] - feed.close[-1]) for feed in self.datas)
        worth = self.broker.getvalue() + overnight
        for feed, target in zip(self.datas, self.params.targets[day - 1] if day else (), strict=False):
            self.order_target_size(feed, worth * target / feed.open[0])


@pytest.mark.parametrize("rule", [Rule(threshold=0.004), Rule(top_k=1, delay=2), Rule(horizon=3, long_only=True), None])
def test_it_agrees_with_backtrader(rule):
    # A position is a fixed share of the capital, so only a whole long one is exact with costs too.
    bars, cost = (random_bars(4), 0) if rule else (random_bars(1), 1e-4)
    rule = rule or Rule(long_only=True)
    forecasts = bars.pivot(index="day", columns="ticker", values="forecast")
    if rule.top_k:
        signals = (forecasts.rank(axis=1) == 4) / 2 - (forecasts.rank(axis=1) == 1) / 2
    else:
        signals = (np.sign(forecasts) * (forecasts.abs() > rule.threshold)).clip(
            0 if rule.long_only else -1
        ) / forecasts.shape[1]
    targets = (signals.rolling(rule.horizon, 1).sum() / rule.horizon).shift(rule.delay).fillna(0)

    engine = backtrader.Cerebro(cheat_on_open=True, stdstats=False)
    for _, rows in bars.groupby("ticker"):
        prices = rows[["open", "close"]].set_axis(pd.date_range("2024-01-01", periods=len(rows)))
        engine.adddata(backtrader.feeds.PandasData(dataname=prices))
    engine.broker.setcash(1e6)
    engine.broker.set_checksubmit(False)
    engine.broker.setcommission(cost, leverage=10)
    engine.addstrategy(FollowsTargets, targets=targets.to_numpy())
    strategy = engine.run()[0]
    closing_cost = sum(abs(strategy.getposition(feed).size) * feed.close[0] * cost for feed in engine.datas)
    theirs = (engine.broker.getvalue() - closing_cost) / 1e6 - 1
    assert abs(theirs) > 0.005
    assert traded(bars, rule, cost)[0]["net_return"] == pytest.approx(theirs, abs=1e-5 if cost else 1e-9)


RULES = st.builds(
    Rule, st.integers(1, 5), st.integers(0, 3), st.booleans(), st.sampled_from([None, 1, 2]), st.just(0.003)
)


@given(RULES, st.sets(st.integers(1, 29)), st.integers(0, 99))
def test_where_the_stretches_are_cut_changes_nothing(rule, cuts, seed):
    bars = random_bars(5, 30, seed).sample(frac=0.7, random_state=seed)
    (model, holding, trades), cut = traded(bars, rule, 0.001), traded(bars, rule, 0.001, cuts)
    assert (pytest.approx(model), pytest.approx(holding), trades) == cut


def test_the_sharpe_ratios_error_is_its_spread_over_random_walks():
    figures = [traded(random_bars(1, 250, seed), Rule())[0] for seed in range(100)]
    ratios = np.array([one["sharpe"] for one in figures])
    assert ratios.std() == pytest.approx(np.mean([one["sharpe_se"] for one in figures]), rel=0.15)
    assert abs(ratios.mean()) < 3 * ratios.std() / 10


def test_the_threshold_is_the_one_that_pays_after_costs():
    bars = random_bars(1, 2000)
    next_move = np.log(bars.open.shift(-2) / bars.open.shift(-1)).fillna(0)
    bars["forecast"] = next_move
    (free, _), (costly, earned) = (best_rules(tape_of(bars), Rule(), cost, ".")[0] for cost in (0, 0.015))
    assert free.threshold == 0
    assert costly.threshold > 0.015
    assert earned == pytest.approx(traded(bars, costly, 0.015)[0]["net_return"])


def train(folder, bars, steps=100, **data):
    folder.mkdir(exist_ok=True)
    pq.write_table(bars, folder / "bars.parquet")
    data = {"path": folder / "bars.parquet", **SPLIT, **data}
    workflows.fit("conformer-demo", folder / "run", data=data, trainer={"max_steps": steps})
    return folder / "run"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return train(tmp_path_factory.mktemp("planted"), synthetic_bars(bars=5000))


def positions(run):
    return pd.read_csv(run / "metrics" / "backtest.csv", parse_dates=["timestamp"])


def test_the_verb_trades_what_predict_forecasts(planted, litrig):
    printed = litrig("backtest", planted, "--cost_bps=1", "--threshold_bps=3")
    result = json.loads((planted / "metrics" / "backtest.json").read_text())
    forecasts = (
        pq.read_table(workflows.predict(planted)).to_pandas().pivot(index="timestamp", columns="ticker")["return/1"]
    )
    prices = synthetic_bars(bars=5000).to_pandas().pivot(index="timestamp", columns="ticker")[forecasts.index[0] :]
    signals = np.sign(forecasts) * (np.log1p(forecasts).abs() > 3e-4) / 4
    held = signals.reindex(prices.index).shift().fillna(0)
    returns = (prices.open.shift(-1).fillna(prices.close) / prices.open - 1) * held
    assert result["gross_return"] == pytest.approx((1 + returns.sum(axis=1)).prod() - 1, rel=1e-5)
    assert result["buy_and_hold"]["gross_return"] == pytest.approx(
        (prices.close.iloc[-1] / prices.open.iloc[0]).mean() - 1, abs=1e-6
    )
    assert 0 < result["net_return"] < result["gross_return"]
    assert "more than luck explains" in printed
    fills = positions(planted).query("filled_at == 'open'").pivot(index="timestamp", columns="ticker")["position"]
    assert (fills.reindex(held.index).ffill().fillna(0) == held).all(axis=None)
    page = (planted / "metrics" / "backtest.html").read_text()
    assert page.count("<svg") == 2
    assert result["summary"] in page
    even = workflows.backtest(planted, cost_bps=result["break_even_bps"], threshold_bps=3)
    assert even["net_return"] == pytest.approx(0, abs=1e-6)
    # The planted push lasts one bar.
    assert abs(workflows.backtest(planted, threshold_bps=3, delay=1)["break_even_bps"]) < 1 < result["break_even_bps"]


def test_small_blocks_and_stretches_give_the_same(planted, monkeypatch):
    whole = workflows.backtest(planted, horizon=3, data={"test_start": "2020-01-28"})
    trades = positions(planted)
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 1)
    monkeypatch.setattr(walk, "STRETCH_ROWS", 1000)
    monkeypatch.setattr(walk, "_PIECE_ROWS", 300)
    monkeypatch.setattr(walk, "_SCANNED_ROWS", 700)
    cut = workflows.backtest(planted, horizon=3, data={"test_start": "2020-01-28"})
    assert cut["net_return"] == pytest.approx(whole["net_return"])
    pd.testing.assert_frame_equal(positions(planted), trades)


@pytest.mark.parametrize("options", [{}, {"top_k": 1, "horizon": 3}])
def test_changing_later_bars_changes_no_earlier_position(planted, options):
    cut = pd.Timestamp("2020-02-10 12:00", tz="UTC")
    bars = synthetic_bars(bars=5000).to_pandas()
    later = (
        synthetic_bars(tickers=5, bars=4500, seed=1).to_pandas().query("timestamp >= @cut and ticker != 'SYNTHETIC0'")
    )
    pd.concat([bars[bars.timestamp < cut], later.replace("SYNTHETIC4", "=1+1")]).to_parquet("changed.parquet")
    workflows.backtest(planted, **options)
    before = positions(planted)
    workflows.backtest(planted, **options, data={"path": "changed.parquet"})
    after = positions(planted)
    assert len(before[before.timestamp < cut]) > 100
    pd.testing.assert_frame_equal(before[before.timestamp < cut], after[after.timestamp < cut])
    assert "'=1+1" in set(after.ticker)


@pytest.mark.parametrize(("jump", "next_bar", "lasting"), [(0.6, 0.82, 0.82), (3, 1, 1), (0.5, 0.5, 1)])
def test_a_split_earns_nothing_and_a_rebound_leaves_what_it_leaves(planted, jump, next_bar, lasting):
    bars = synthetic_bars(tickers=1, bars=5000).to_pandas()
    calm = bars.close.iloc[-1] / bars.open[bars.timestamp >= SPLIT["test_start"]].iloc[0]
    bars.iloc[4000, 2:6] *= jump
    bars.iloc[4001:, 2:6] *= next_bar
    bars.to_parquet("changed.parquet")
    holding = workflows.backtest(planted, threshold_bps=0, data={"path": "changed.parquet"})["buy_and_hold"]
    assert 1 + holding["gross_return"] == pytest.approx(calm * lasting, rel=0.005)
    assert holding["masked_bars"]


@pytest.mark.slow
def test_a_random_walk_earns_nothing(tmp_path):
    run = train(tmp_path, synthetic_bars(bars=5000, signal=0))
    free = workflows.backtest(run, cost_bps=0)
    assert all(abs(one["sharpe"]) < 3 * one["sharpe_se"] for one in (free, free["linear"]))
    assert "more than luck" not in free["summary"]
    assert "the model lost" in workflows.backtest(run)["summary"]


@pytest.mark.slow
def test_successive_runs_are_joined_and_overlapping_ones_refused(planted, tmp_path, litrig):
    earlier = train(
        tmp_path, synthetic_bars(bars=5000), 20, val_start="2020-01-15", test_start="2020-01-25", end="2020-02-03"
    )
    alone = [workflows.backtest(run) for run in (earlier, planted)]
    joined = workflows.backtest([planted, earlier])
    assert 1 + joined["net_return"] == pytest.approx((1 + alone[0]["net_return"]) * (1 + alone[1]["net_return"]))
    assert joined["days"] == alone[0]["days"] + alone[1]["days"]
    assert json.loads((planted / "metrics" / "backtest.json").read_text()) == joined
    shutil.copytree(planted, "copy")
    assert "The test splits overlap" in litrig("backtest", planted, "copy", status=2)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--horizon=2", "forecasts 1, 3, 15 bars ahead"),
        ("--top_k=3", "needs 6 tickers, and there are 4"),
        ("--cost_bps=-1", "--cost_bps must be"),
        ("--cost_bps=nan", "--cost_bps must be"),
        ("--delay=-1", "--delay must be"),
        ("--data.val_start=2020-01-10 --data.test_start=2020-01-20", "its model was trained on bars up to"),
    ],
)
def test_what_cannot_be_traded_is_refused(planted, litrig, option, message):
    before = {path: path.read_bytes() for path in Path(planted).glob("metrics/*")}
    assert message in litrig("backtest", planted, *option.split(), status=2)
    assert {path: path.read_bytes() for path in Path(planted).glob("metrics/*")} == before
