"""Data that another program changes during a run, and a shard cache that is damaged."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from litrig.core import UserError
from litrig.datamodules import ChainGraphs, MarketShards, TokenFiles
from litrig.datamodules.loading import data_files
from litrig.datamodules.loading.data_files import DataFiles
from litrig.datamodules.market import blocks
from tests.datamodules.test_market_shards import SETTINGS, TABLE, write_shards
from tests.processes import Command, wait_for
from tests.projects import At, assert_same_weights, gpt_args, last_checkpoint

RELEASED = Path(__file__).parents[1] / "released" / "f8d3f9f"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(data_files, "SETTLE_SECONDS", 0.01)


def flip_a_bit(path):
    """Keeps the size and the time of modification, as rsync --inplace --times does."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 4 * 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_with_other(path):
    other = Path(shutil.copy(path, "other"))
    flip_a_bit(other)
    other.replace(path)


def copy_again(path):
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content)


CHANGES = {
    "overwritten": (flip_a_bit, "was overwritten"),
    "replaced": (replace_with_other, "was overwritten"),
    "cut": (lambda path: os.truncate(path, 0), "was cut"),
    "removed": (Path.unlink, "was removed"),
}
KINDS = {
    "text": ("train.bin", lambda: TokenFiles("data", 8, 2)),
    "midi": ("train.bin", lambda: TokenFiles("data", 8, 2, transpose=2)),
    "graphs": ("roots.bin", lambda: ChainGraphs("data", 2)),
}


def loader_of(kind):
    name, make = KINDS[kind]
    shutil.copytree(RELEASED / "prepared" / kind, "data")
    return Path("data", name), make().train_dataloader()


def epoch(loader):
    return list(loader.batches_from(0, 0, 0))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_no_batch_is_made_of_a_changed_file(kind, change):
    path, loader = loader_of(kind)
    original = path.read_bytes()
    expected = epoch(loader)
    action, message = CHANGES[change]
    action(path)
    for read in (lambda: next(iter(loader)), loader.dataset.require_unchanged):
        with pytest.raises(UserError, match=f"{path} {message} while it was in use"):
            read()
    path.write_bytes(original)
    assert_same(epoch(loader), expected)


@pytest.mark.parametrize("action", [Path.touch, copy_again])
@pytest.mark.parametrize("kind", KINDS)
def test_an_identical_file_is_no_change(kind, action):
    path, loader = loader_of(kind)
    expected = epoch(loader)
    action(path)
    assert_same(epoch(loader), expected)
    loader.dataset.require_unchanged()


def test_a_copy_that_is_under_way_is_waited_for(monkeypatch):
    monkeypatch.setattr(data_files, "SETTLE_SECONDS", 60)
    path, loader = loader_of("text")
    original = path.read_bytes()
    expected = epoch(loader)
    path.write_bytes(original[:10])
    finish = threading.Timer(0.2, path.write_bytes, [original])
    finish.start()
    assert_same(epoch(loader), expected)
    finish.join()


def test_a_file_too_large_to_compare_is_accepted_with_a_warning(capsys):
    path = Path("large.bin")
    path.write_bytes(bytes(3 << 20))
    files = DataFiles([path], max_hashed_bytes=1 << 20)
    time.sleep(0.02)
    path.touch()
    assert files.read([(0, 5, 2)]) == [b"\0\0"]
    assert "too large to compare in full" in capsys.readouterr().err


def test_windows_are_read_without_pread_and_across_shards_of_two_types(monkeypatch):
    monkeypatch.setattr(data_files, "_read_at", data_files._seek_and_read)
    ids = np.arange(1, 31)
    Path("data").mkdir()
    for number, (part, dtype) in enumerate(zip(np.split(ids, [7, 9]), ("<u2", ">i4", "<i8"), strict=True)):
        np.save(f"data/val_{number}.npy", part.astype(dtype))
    [batch] = TokenFiles("data", context=12, vocab_size=31).val_dataloader()
    assert batch["input_ids"].flatten().tolist() == [*ids, *[30] * 6]


def test_a_workers_error_is_one_line():
    path, loader = loader_of("text")
    loader.num_workers = 1
    os.truncate(path, 0)
    with pytest.raises(UserError, match=r"^data/train.bin was cut[^\n]*$"):
        epoch(loader)


class Overwrites(At):
    def __init__(self, path: str, step: int, rank: int = 0):
        super().__init__("on_train_batch_end", step, rank=rank, action=lambda _: flip_a_bit(Path(path)))


def overwrite_at(step, rank=0):
    arguments = f'{{"path": "data/train.bin", "step": {step}, "rank": {rank}}}'
    return f'--trainer.callbacks+={{"class_path": "{__name__}.Overwrites", "init_args": {arguments}}}'


def test_a_run_stops_before_it_saves_and_resumes_exactly_on_the_restored_file(litrig, tokens):
    litrig(*gpt_args(tokens, "whole", steps=6))
    shutil.copytree(tokens, "data")
    args = gpt_args("data", "run", "--checkpoint.every_n_steps=2", steps=6)
    assert "data/train.bin was overwritten" in litrig(*args, overwrite_at(4), status=2)
    assert last_checkpoint("run")["global_step"] == 2
    assert "was overwritten" in litrig("status", "run", status=1)
    assert "data.fingerprint" in litrig(*args, status=2)
    shutil.copy(tokens / "train.bin", "data")
    litrig(*args)
    assert_same_weights("whole", "run")


@pytest.mark.slow
def test_all_ranks_stop_when_a_file_is_cut(tokens):
    shutil.copytree(tokens, "data")
    extra = ["--trainer.devices=2", "--data.num_workers=1", "--checkpoint.every_n_steps=1"]
    command = Command(gpt_args("data", "run", *extra, steps=100_000), "out.txt")
    try:
        wait_for(Path("run/checkpoints/last.ckpt").exists, timeout=240)
        os.truncate("data/train.bin", 0)
        status = command.wait()
    finally:
        command.send(signal.SIGKILL, group=True)
    assert status == 2, command.text
    assert "train.bin was cut" in command.text and "Traceback" not in command.text


def market_loader(**options):
    return MarketShards("shards", **SETTINGS, cache_dir="cache", batch_size=200, **options).train_dataloader()


def test_a_shard_that_changes_before_its_turn_is_not_cached():
    write_shards("shards")
    expected = epoch(market_loader())
    loader = market_loader()
    write_shards("shards", TABLE.assign(volume=TABLE.volume[::-1].to_numpy()))
    shutil.rmtree("cache")
    for read in (lambda: epoch(loader), loader.dataset.require_unchanged):
        with pytest.raises(UserError, match=r"ohlcv_2020-01.parquet was \w+ while it was in use"):
            read()
    assert not list(Path("cache").glob("*/features"))
    write_shards("shards")
    assert_same(epoch(loader), expected)


def test_a_remote_shard_that_changes_is_refused():
    write_shards("memory://changing/shards")
    data = MarketShards("memory://changing/shards", **SETTINGS, cache_dir="cache")
    write_shards("memory://changing/shards", TABLE.assign(volume=2 * TABLE.volume))
    with pytest.raises(UserError, match="was overwritten while it was in use"):
        data.train_dataloader()


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 0), Path.unlink])
def test_any_damage_to_the_cache_is_mended(damage, capsys):
    write_shards("shards")
    expected = epoch(market_loader())
    for name in (*blocks.ARRAY_TYPES, "meta.json", "checksum"):
        [path] = Path("cache").glob(f"*/{name}")
        capsys.readouterr()
        damage(path)
        assert_same(epoch(market_loader()), expected)
        printed = capsys.readouterr().err
        assert "windows of 3 tickers" in printed
        assert "is damaged. Building it again" in printed or (damage, name) == (Path.unlink, "checksum")


def test_a_block_that_is_cut_while_it_is_mapped_is_built_again():
    write_shards("shards")
    loader = market_loader()
    expected = epoch(loader)
    os.truncate(next(Path("cache").glob("*/features")), 0)
    assert_same(epoch(loader), expected)


def test_a_copied_cache_is_verified_and_not_built_again(capsys):
    write_shards("shards")
    expected = epoch(market_loader())
    shutil.copytree(Path("cache").rename("old"), "cache")
    capsys.readouterr()
    assert_same(epoch(market_loader()), expected)
    assert capsys.readouterr().err == ""


def test_damaged_counts_of_tickers_are_counted_again(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 300)
    write_shards("shards")
    length = len(market_loader(tickers=["SYNTHETIC1"]).dataset)
    for path in Path("cache/tickers").iterdir():
        path.write_text(path.read_text().replace('"SYNTHETIC1": 1', '"SYNTHETIC1": 9'))
    assert len(market_loader(tickers=["SYNTHETIC1"]).dataset) == length


def test_a_block_reaches_the_disk_before_it_gets_its_name(monkeypatch):
    synced = {}

    def note(descriptor):
        synced[os.fstat(descriptor).st_ino] = bool(list(Path("cache").glob("[!.]*/features")))

    write_shards("shards")
    monkeypatch.setattr(os, "fsync", note)
    market_loader()
    assert [synced[path.stat().st_ino] for path in Path("cache").glob("*/*")] == [False] * 13
