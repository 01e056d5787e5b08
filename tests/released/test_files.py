"""A release's prepared folders and exports open today, and the same raw files are prepared to the same data."""

import json
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from litrig import workflows
from litrig.datamodules import ChainGraphs, MarketShards, TokenFiles
from tests.released.fixtures import copy_here, expected, only_known
from tests.released.recording import integers, measure
from tests.released.test_runs import SAME_WEIGHTS, assert_same_metrics

DATAMODULES = {
    "text": partial(TokenFiles, context=16),
    "text-bpe": partial(TokenFiles, context=16),
    "midi": partial(TokenFiles, context=16),
    "chorales": partial(TokenFiles, context=64),
    "market": partial(MarketShards, lookback=8, horizons=[1, 3]),
    "graphs": ChainGraphs,
}


def content(path):
    """Returns what a file says. The bytes of JSON and Parquet also depend on the library that wrote them."""
    if path.suffix == ".json":
        return json.loads(path.read_text(encoding="utf-8"))
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        return {"types": list(map(str, table.schema.types)), "columns": table.to_pydict()}
    return path.read_bytes()


@pytest.mark.parametrize("name", DATAMODULES)
def test_raw_files_are_prepared_to_the_same_data(release, name, litrig):
    old, new = Path("prepared", name), Path("today")
    copy_here(release, "inputs", old)
    litrig(*expected(release, "prepared")[name].split(), "--out", new)
    for path in old.iterdir():
        released, now = content(path), content(new / path.name)
        assert (only_known(now, released) if path.name == "meta.json" else now) == released, path
    old_batches, new_batches = (DATAMODULES[name](str(folder)).val_dataloader() for folder in (old, new))
    assert len(old_batches)
    assert list(map(integers, old_batches)) == list(map(integers, new_batches))


def test_prepared_bars_measure_as_the_raw_ones_did(release):
    copy_here(release, "prepared/market", "runs/conformer")
    released = expected(release, "runs")["conformer"]["best"]
    assert_same_metrics(measure("runs/conformer", "prepared/market"), released, SAME_WEIGHTS)


@pytest.mark.parametrize("name", ["gpt", "trntr", "conformer", "graphmert"])
def test_an_export_measures_the_same_and_has_its_runs_weights(release, name):
    run = expected(release, "runs")[name]
    copy_here(release, "inputs", "prepared", f"exports/{name}", f"runs/{name}")
    assert_same_metrics(measure(f"exports/{name}", run["data_path"]), run["best"], SAME_WEIGHTS)
    exported, trained = workflows.load(f"exports/{name}"), workflows.load(f"runs/{name}")
    torch.testing.assert_close(exported.state_dict(), trained.state_dict(), rtol=0, atol=0)
