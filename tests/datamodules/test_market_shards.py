import pickle
from collections import Counter
from itertools import pairwise
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from litrig.core import UserError
from litrig.datamodules import MarketShards
from litrig.datamodules.loading.order import TrainOrder
from litrig.datamodules.market import blocks as market_blocks
from litrig.datamodules.market import cache as market_cache
from litrig.datamodules.market.bars import merge, unsorted_bars
from litrig.datamodules.market.features import MEMORY_BARS, bar_features
from litrig.datamodules.prepare.demo import synthetic_bars
from tests.processes import wait_for
from tests.projects import assert_same_weights, history, signal_at

# Three tickers, four bars a day, January to October 2020.
TABLE = synthetic_bars(tickers=3, bars=1200, minutes=360).to_pandas()
BAR_MS = 360 * 60_000
SETTINGS = {"lookback": 8, "horizons": [1, 20], "val_start": "2020-07-15", "test_start": "2020-09-01"}


def write_shards(folder, frame=TABLE):
    """Unsorted, as the public ones are."""
    system, root = fsspec.url_to_fs(str(folder))
    system.makedirs(root, exist_ok=True)
    for month, rows in frame.sample(frac=1, random_state=0).groupby(frame.timestamp.dt.strftime("%Y-%m")):
        with system.open(f"{root}/ohlcv_{month}.parquet", "wb") as file:
            pq.write_table(pa.Table.from_pandas(rows, preserve_index=False), file, row_group_size=100)
    return str(folder)


@pytest.fixture
def streaming(monkeypatch):
    """Makes each shard a block of its own, as large ones are; returns the names of the blocks that get built."""
    built, build = [], market_cache.build
    monkeypatch.setattr(market_blocks, "BLOCK_ROWS", 1)
    monkeypatch.setattr(market_cache, "build", lambda block, folder: built.append(block.name) or build(block, folder))
    return built


def everything(loader):
    loader.dataset.named = True
    batches = list(loader)
    tickers = np.concatenate([batch.pop("ticker") for batch in batches])
    joined = {name: torch.cat([batch[name] for batch in batches]).numpy() for name in batches[0]}
    order = np.lexsort((joined["time"], tickers))
    return {"ticker": tickers[order]} | {name: values[order] for name, values in joined.items()}


def features_of(frame):
    return bar_features(merge([unsorted_bars(pa.Table.from_pandas(frame))]), BAR_MS, 0.3)


@given(st.integers(1, 299), st.floats(0.3, 3))
def test_changing_future_bars_changes_no_input(cut, factor):
    frame = TABLE.groupby("ticker").head(300).reset_index(drop=True)
    is_past = (frame.groupby("ticker").cumcount() < cut).to_numpy()
    changed = frame.copy()
    changed.loc[~is_past, ["open", "high", "low", "close", "volume"]] *= factor
    before, after = features_of(frame), features_of(changed)
    for name in ("features", "volatility", "last_move"):
        assert np.array_equal(getattr(before, name)[is_past], getattr(after, name)[is_past])


def test_features_forget_what_lies_beyond_their_memory():
    frame = TABLE[TABLE.ticker == "SYNTHETIC0"]
    assert np.array_equal(features_of(frame).features[-1], features_of(frame.tail(MEMORY_BARS)).features[-1])


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_windows_and_targets_stay_inside_their_ticker_and_split(split):
    data = MarketShards(write_shards("shards"), **SETTINGS, batch_size=1)
    found, (start, end) = everything(getattr(data, f"{split}_dataloader")()), data.spans[split]
    for ticker, frame in TABLE.groupby("ticker"):
        times, closes, own = (
            frame.timestamp.astype("int64").to_numpy(),
            frame.close.to_numpy(),
            found["ticker"] == ticker,
        )
        ends = np.flatnonzero((times >= start) & (times + BAR_MS < min(end, times[-1] + 1)) & (np.arange(1200) >= 23))
        assert found["time"][own].tolist() == times[ends].tolist()
        assert np.array_equal(found["features"][own], features_of(frame).features[ends[:, None] + np.arange(-7, 1)])
        for number, horizon in enumerate((1, 20)):
            known = times[ends] + horizon * BAR_MS < end
            assert found["known"][own, number].tolist() == known.tolist()
            expected = np.log(closes[ends[known] + horizon] / closes[ends[known]])
            np.testing.assert_allclose(found["returns"][own, number][known], expected, rtol=1e-5, atol=1e-9)


def test_streaming_by_month_gives_the_windows_of_one_whole_table(monkeypatch):
    hourly = synthetic_bars(tickers=3, bars=3000, minutes=60).to_pandas()
    delisted = (hourly.ticker == "SYNTHETIC1") & (hourly.timestamp > "2020-03-31")
    settings = {**SETTINGS, "val_start": "2020-01-20", "test_start": "2020-05-03"}
    folder = write_shards("shards", hourly[~delisted])
    whole = everything(MarketShards(folder, **settings).val_dataloader())
    monkeypatch.setattr(market_blocks, "BLOCK_ROWS", 1)
    loader = MarketShards(folder, **settings).val_dataloader()
    assert len(loader.dataset.blocks) == 5
    for name, values in everything(loader).items():
        assert np.array_equal(values, whole[name]), name


def test_the_default_split_is_the_last_fifth_halved():
    spans = MarketShards(write_shards("shards")).spans
    lengths = np.array([end - start for start, end in spans.values()])
    assert lengths / lengths.sum() == pytest.approx([0.8, 0.1, 0.1])


def test_splits_and_bad_prints_are_masked_and_counted(capsys):
    frame = TABLE[TABLE.ticker == "SYNTHETIC0"].reset_index(drop=True)
    frame.loc[300:, ["open", "high", "low", "close"]] /= 2
    frame.loc[400, ["high", "close"]] *= 1.1
    frame.loc[500, "close"] = 0
    assert np.flatnonzero(features_of(frame.head(450)).masked).tolist() == [300, 400, 401]
    data = MarketShards(write_shards("shards", frame.iloc[[*range(1200), 600]].reset_index(drop=True)), **SETTINGS)
    found = everything(data.train_dataloader())
    assert np.abs(found["returns"]).max() < 0.03
    assert "1 likely splits and 2 bad prints; dropped 2 duplicate or bad rows" in capsys.readouterr().err


def test_stride_tickers_and_dates():
    options = {"stride": 5, "tickers": ["SYNTHETIC2"], "start": "2020-03", "end": "2020-10-01", "batch_size": 1}
    data = MarketShards(write_shards("shards"), **SETTINGS, **options)
    found = everything(data.train_dataloader())
    assert set(found["ticker"]) == {"SYNTHETIC2"}
    assert set(np.diff(found["time"])) == {5 * BAR_MS}
    assert found["time"].min() >= np.datetime64("2020-03-06", "ms").astype(int)
    assert everything(data.test_dataloader())["time"].max() < np.datetime64("2020-10-01", "ms").astype(int)


def test_an_epoch_mixes_months_within_its_budget_and_ranks_share_it(streaming):
    windows = MarketShards(write_shards("shards"), **SETTINGS, mix_shards=2).train_dataloader().dataset
    assert streaming == []
    windows.named, order, seen = True, TrainOrder(len(windows), 5, world_size=2, shuffle=False), Counter()
    for draws in list(zip(order.draws(0, 0, 0), order.draws(0, 0, 1), strict=True))[:-1]:
        batches = [windows.make_batch(draw) for draw in draws]
        step = [key for batch in batches for key in zip(batch["ticker"], batch["time"].tolist(), strict=True)]
        seen.update(step)
    # January's quota is of its rows, and its first bars end no window.
    repeated = {np.datetime64(time, "ms").astype("datetime64[M]") for (_, time), count in seen.items() if count > 1}
    assert repeated == {np.datetime64("2020-01")}
    assert len(seen) > 0.97 * 3 * (196 * 4 - 24)
    assert len(windows.blocks_at(0, 0)) == 2
    assert [block.name for block in windows.blocks_at(0, 0)] != [block.name for block in windows.blocks_at(1, 0)]
    assert len(pickle.dumps(windows)) < 20_000


def test_a_seek_reads_only_its_shards_and_the_next_are_fetched_into_a_bounded_cache(streaming):
    data = MarketShards(write_shards("memory://bucket/shards"), **SETTINGS, mix_shards=1, cache_dir="cache")
    windows = data.train_dataloader().dataset
    order = TrainOrder(len(windows), 4, shuffle=False)
    windows.make_batch(next(order.draws(0, 300, 0)))
    wait_for(lambda: len(streaming) == 2)
    assert streaming[0] == windows.blocks_at(0, 1200)[0].name
    for draw in order.draws(0, 0, 0):
        windows.make_batch(draw)
        assert len(list(Path("cache").glob("[!.]*/used"))) <= 5
    assert len(set(streaming)) == 7


@pytest.mark.slow
def test_a_streamed_run_resumes_exactly_names_its_shard_and_saves_at_its_end(streaming, litrig):
    def fit(run_dir, *extra, status=0):
        options = ["--data.path", "shards", "--data.mix_shards=1", "--data.batch_size=100", "--trainer.max_steps=40"]
        options += ["--checkpoint.every_shard=true", "--checkpoint.keep_last=-1", "--trainer.log_every_n_steps=1"]
        litrig("fit", "--config", "conformer-demo", "--run_dir", run_dir, *options, *extra, status=status)

    write_shards("shards")
    fit("whole")
    fit("run", signal_at("on_train_batch_end", 13), status=143)
    assert history("run", "shard")[-1][1] in litrig("status", "run")
    fit("run", "--data.cache_dir=empty")
    assert_same_weights("whole", "run")
    shards = history("whole", "shard")
    assert shards == history("run", "shard")
    ends = [step for (step, shard), (_, following) in pairwise(shards) if shard != following]
    assert len(ends) > 7
    assert [int(path.stem[5:]) for path in sorted(Path("whole/checkpoints").glob("step-*"))] == ends


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lookback": 5000}, "gives no window"),
        ({"tickers": ["NOPE"]}, "names NOPE"),
        ({"val_start": "soon"}, "val_start soon is no date"),
        ({"val_start": "2020-09-02"}, "Give them in that order"),
        ({"val_start": "2020-09-01"}, "val split.*has no bars"),
        ({"horizons": [1, 1]}, "horizons must be different"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        data = MarketShards(write_shards("shards"), **SETTINGS | options)
        data.setup("fit")
        data.train_dataloader(), data.val_dataloader()


def test_a_truncated_or_foreign_shard_is_named():
    shard = Path(write_shards("shards"), "ohlcv_2020-03.parquet")
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"Cannot read the shard .*ohlcv_2020-03"):
        MarketShards("shards")
    pq.write_table(pa.Table.from_pandas(TABLE.astype({"close": str})), shard)
    with pytest.raises(UserError, match="litrig prepare market"):
        MarketShards("shards")


def test_stray_files_beside_shards_are_left_out_and_those_that_may_be_bars_are_named(capsys):
    folder = Path(write_shards("shards"))
    expected = MarketShards("shards").shards
    for name in ("._ohlcv_2020-03.parquet", "weights.npy", "cache.bin"):
        (folder / name).write_bytes(b"junk")
    assert MarketShards("shards").shards == expected
    assert capsys.readouterr().err == ""
    (folder / "ohlcv_2020-10.parquet").rename(folder / "ohlcv_2020-10 (1).parquet")
    assert MarketShards("shards").shards == expected[:-1]
    assert "Left out 1 Parquet file in shards, such as ohlcv_2020-10 (1).parquet" in capsys.readouterr().err


def test_a_sliver_of_a_shard_or_a_few_tickers_make_no_empty_block(monkeypatch):
    monkeypatch.setattr(market_blocks, "BLOCK_ROWS", 300)
    for options, blocks in (({}, 7), ({"start": "2020-01-31"}, 6), ({"tickers": ["SYNTHETIC1"]}, 3)):
        loader = MarketShards(write_shards("shards"), **SETTINGS, **options).train_dataloader()
        assert len(loader.dataset.blocks) == blocks
        assert len(list(loader)) == len(loader)


def test_the_default_validation_split_is_never_a_night():
    bars = synthetic_bars(tickers=2, bars=5 * 1440, minutes=1).to_pandas()
    data = MarketShards(write_shards("week", bars[bars.timestamp.dt.hour.between(14, 20)]), lookback=8, horizons=[1])
    val, test = (everything(loader)["time"] for loader in (data.val_dataloader(), data.test_dataloader()))
    assert val.max() < test.min()
    assert len(val) == len(test) == 2 * (7 * 60 // 2 - 1)
