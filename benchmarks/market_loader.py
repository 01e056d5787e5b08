"""Windows a second at lookback 512: litrig's loader against NumPy datasets that make one window at a time.

python -m benchmarks.market_loader binance-monthly/
"""

import argparse
import tempfile
import time
from itertools import islice
from statistics import median

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from litrig.datamodules import MarketShards
from litrig.datamodules.market.features import FEATURES

LOOKBACK, HORIZONS, BATCH, BATCHES = 512, np.array([1, 3, 5, 15, 30, 60, 390]), 256, 60


class FromPrices(Dataset):
    """The usual way: slice one ticker's bars, take returns, and normalise the window."""

    def __init__(self, bars):
        self.logs = np.log1p(bars[["open", "high", "low", "close", "volume"]].to_numpy())

    def __len__(self):
        return len(self.logs) - LOOKBACK - HORIZONS[-1]

    def targets(self, index):
        closes = self.logs[index + LOOKBACK :, 3]
        return (closes[HORIZONS] - closes[0]).astype(np.float32)

    def __getitem__(self, index):
        window = np.diff(self.logs[index : index + LOOKBACK + 1], axis=0)
        return ((window - window.mean(0)) / (window.std(0) + 1e-9)).astype(np.float32), self.targets(index)


class FromFeatures(FromPrices):
    """The least that an item can cost: a slice of features, of litrig's shape and type, that were made before."""

    def __init__(self, bars):
        super().__init__(bars)
        self.features = np.ones((len(bars), len(FEATURES)), dtype=np.float16)

    def __getitem__(self, index):
        return self.features[index : index + LOOKBACK], self.targets(index)


def rate(loader):
    started = time.perf_counter()
    batches = sum(1 for _ in islice(loader, BATCHES))
    return batches * BATCH / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        data = MarketShards(parser.parse_args().shards, LOOKBACK, HORIZONS.tolist(), batch_size=BATCH, cache_dir=cache)
        bars = pd.concat(pd.read_parquet(shard.url) for shard in data.shards).sort_values(["ticker", "timestamp"])
        bars = bars[bars.ticker == bars.ticker.iloc[0]]
        loaders = {
            "`MarketShards`": data.train_dataloader(),
            "item by item, from prices": DataLoader(FromPrices(bars), BATCH, shuffle=True),
            "item by item, from ready features": DataLoader(FromFeatures(bars), BATCH, shuffle=True),
        }
        rounds = [{name: rate(loader) for name, loader in loaders.items()} for _ in range(7)]
    rates = {name: median(found[name] for found in rounds) for name in loaders}
    print("| | windows a second | litrig's lead |\n|---|---|---|")
    for name, own in rates.items():
        print(f"| {name} | {own:,.0f} | {rates['`MarketShards`'] / own:.1f}x |")


if __name__ == "__main__":
    main()
