"""The DataModule of the Conformer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning import LightningDataModule

from ..core.errors import UserError, require, require_positive
from ..core.files import digest
from ..core.lightning_internals import current_batch
from ..core.messages import say
from ..core.raw_data import RawFormat
from ..core.steps import is_fitting, run_seed
from .loader import EvalLoader, TrainLoader
from .loading.order import EvalOrder
from .market.bars import DAY_MS, LONGEST_CLOSE_MS, bar_size_text, extra_names, milliseconds, time_text
from .market.blocks import Block, WindowSettings, plan_blocks
from .market.cache import BlockCache
from .market.features import FEATURES
from .market.shard_catalog import Shard, ShardGuard, bar_size_of, read_catalog
from .market.walk import SplitWalk
from .market.windows import MarketWindows, MixedWindows, require_windows
from .prepare import formats

#: Validation during fit reads only this many blocks, spread over the split.
_FIT_VAL_BLOCKS = 2
#: The share of the time span that validation and test get together, by default.
_HELD_OUT = 0.2
#: A block with this many times the windows that validation needs is sure to have enough.
_AMPLE = 20
#: A baseline is fitted on at most this many training windows, from this many blocks spread over the split.
_SAMPLE_WINDOWS = 500_000
_SAMPLE_BLOCKS = 3
_SAMPLE_BATCH = 2048


def _parse_time(option: str, value: str | int | date | None) -> int | None:
    """Returns a year, month, date or time in Unix milliseconds. One that names no zone is UTC."""
    if value is None:
        return None
    text = str(value)
    text += {4: "-01-01", 7: "-01"}.get(len(text), "")
    try:
        moment = datetime.fromisoformat(text)
    except ValueError as error:
        raise UserError(f"--data.{option} {value} is no date. Write it as 2023-10-01 or 2023-10-01T14:30.") from error
    return int(1000 * moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def _evenly_spaced(blocks: list[Block], count: int) -> list[Block]:
    return [blocks[index] for index in np.unique(np.linspace(0, len(blocks) - 1, min(count, len(blocks))).astype(int))]


class MarketShards(LightningDataModule):
    """Streams windows of price bars from monthly Parquet shards, and splits them by time.

    A batch has ``features`` (batch, lookback, features) in float16; ``returns`` (batch, horizons), the log returns
    that follow, and ``known``, false where one is masked or lies past the split; and ``volatility``, ``last_move``
    and ``day``, each (batch,).

    Args:
        path: A folder or fsspec URL of ohlcv_YYYY-MM.parquet shards. On the command line also raw files.
        lookback: Bars in a window.
        horizons: How many bars ahead each target lies.
        stride: Bars between the ends of a ticker's training windows. Validation and test use every bar.
        batch_size: Windows in a micro-batch on one rank.
        num_workers: Loader processes.
        tickers: Use only these. It costs one cached pass over the shards' ticker column.
        start: Ignore bars before this UTC date or time.
        end: Ignore bars from this date or time on.
        val_start: Where validation begins; by default 20% of the time span before the end.
        test_start: Where the test split begins; by default half way from val_start to the end.
        mix_shards: Training shuffles this many shards together.
        fit_val_windows: Validation during fit scores a fixed sample of at most this many windows.
        max_move: A log return beyond this in one bar is masked, as a likely stock split or bad print.
        cache_dir: Where sorted shards are kept, at most 2 x mix_shards + 3 of them; by default in the run folder.
        timezone: For raw files: the zone of times that name none.
        extra_columns: Numeric columns of your own, as further features. By default those that the shards were
            prepared with.
        market_rules: For raw files: the version of the rules that prepare them. By default a run's own, else the
            newest.
    """

    raw_formats: Sequence[RawFormat] = (formats.MARKET,)

    def __init__(
        self,
        path: str,
        lookback: int = 512,
        horizons: Sequence[int] = (1, 3, 5, 15, 30, 60, 390),
        stride: int = 1,
        batch_size: int = 64,
        num_workers: int = 0,
        tickers: Sequence[str] | None = None,
        start: str | int | None = None,
        end: str | int | None = None,
        val_start: str | int | None = None,
        test_start: str | int | None = None,
        mix_shards: int = 2,
        fit_val_windows: int = 16_384,
        max_move: float = 0.3,
        cache_dir: str | None = None,
        timezone: str = "UTC",
        extra_columns: Sequence[str] | None = None,
        market_rules: Literal[1, 2] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        dates = {"start": start, "end": end, "val_start": val_start, "test_start": test_start}
        # A Path or a date among the hyperparameters would save, then fail to load.
        for name, value in {"path": path, "cache_dir": cache_dir, **dates}.items():
            self.hparams[name] = value and str(value)
        require_positive("data.", lookback=lookback, stride=stride, batch_size=batch_size, mix_shards=mix_shards)
        require_positive("data.", fit_val_windows=fit_val_windows, max_move=max_move)
        require(
            horizons and min(horizons) > 0 and len(set(horizons)) == len(horizons),
            "--data.horizons must be different numbers of bars above 0, such as [1,5,60].",
        )
        self.batch_size = batch_size
        self.num_workers = num_workers

        self.shards = read_catalog(str(path))
        self._guard = ShardGuard(self.shards)
        #: Where each of train, val and test starts and ends, in Unix milliseconds.
        self.spans = self._split_spans(**{name: _parse_time(name, value) for name, value in dates.items()})
        bar_ms = bar_size_of(self.shards)
        chosen = tuple(sorted(tickers)) if tickers else None
        extras = self._extras(extra_columns)
        self._settings = WindowSettings(lookback, tuple(horizons), stride, bar_ms, max_move, chosen, 0, extras)
        self._train_loader: TrainLoader | None = None
        self._training_windows: MixedWindows | None = None

    def _extras(self, given: Sequence[str] | None) -> tuple[str, ...]:
        prepared_with = self.shards[0].reading.get("extra_columns")
        extras = extra_names(prepared_with if given is None else given, "--data.extra_columns")
        for shard in self.shards:
            missing = [name for name in extras if name not in shard.numeric_columns]
            require(
                not missing,
                f"{shard.url} has no column of numbers named {', '.join(missing)}. Keep it with "
                "`litrig prepare market --extra_columns NAME`, or leave it out of --data.extra_columns.",
            )
        return extras

    @property
    def bar_reading(self) -> dict[str, Any]:
        """The options that the bars' files were read with, as far as the shards say."""
        newest = self.shards[-1]
        # Daily bars with a time of day, which the model sees, come out of the first rules alone.
        rules = 1 if self._settings.bar_ms >= DAY_MS and newest.first % DAY_MS else 2
        return {"market_rules": rules} | newest.reading | {"extra_columns": list(self._settings.extras)}

    @property
    def model_settings(self) -> dict[str, Any]:
        """The model's arguments that the data decides: ``Conformer(**datamodule.model_settings)``."""
        settings = self._settings
        return {
            "features": len(FEATURES) + len(settings.extras),
            "lookback": settings.lookback,
            "horizons": list(settings.horizons),
            "bar_seconds": settings.bar_ms / 1000,
            "max_move": settings.max_move,
        }

    @property
    def current_shard(self) -> str | None:
        """The shards that the step in progress draws from."""
        if self.trainer is None or self._train_loader is None or self._training_windows is None:
            return None
        step_in_epoch = max(0, current_batch(self.trainer)) // self.trainer.accumulate_grad_batches
        position = step_in_epoch * self._train_loader.order.global_batch
        blocks = self._training_windows.blocks_at(self.trainer.current_epoch, position)
        return ", ".join(block.name for block in blocks)

    def _split_spans(
        self, start: int | None, end: int | None, val_start: int | None, test_start: int | None
    ) -> dict[str, tuple[int, int]]:
        """Fills in the boundaries that were not given, and returns each split's start and end."""
        first = min(shard.first for shard in self.shards)
        last = max(shard.last for shard in self.shards) + 1
        start = first if start is None else max(first, start)
        end = last if end is None else min(last, end)
        held_out = int(_HELD_OUT * (end - start))
        if val_start is None:
            val_start = end - held_out if test_start is None else min(end, test_start) - held_out // 2
        if test_start is None:
            test_start = self._half_way(val_start, end)
        require(
            start <= val_start <= test_start and start < end,
            f"The bars run from {time_text(first)} to {time_text(last)} UTC, and --data.start, val_start and "
            f"test_start come to {', '.join(map(time_text, (start, val_start, test_start)))}, with the end at "
            f"{time_text(end)}. Give them in that order, inside the bars' span.",
        )
        return {
            "train": (start, min(val_start, end)),
            "val": (val_start, min(test_start, end)),
            "test": (test_start, end),
        }

    def _half_way(self, start: int, end: int) -> int:
        """Returns the middle by the clock; or the median bar's time, if the market is closed for the first half."""
        middle = (start + end) // 2
        if not 0 < middle - start <= LONGEST_CLOSE_MS:
            return middle
        later = [np.zeros(0, np.int64)]
        overlapping = [shard for shard in self.shards if shard.last >= start and shard.first < end]
        for shard in overlapping:
            for table in shard.tables(["timestamp"]):
                times = np.unique(milliseconds(table["timestamp"].drop_null()).to_numpy())
                if ((times >= start) & (times < middle)).any():
                    return middle
                later.append(times[(times >= middle) & (times < end)])
        times = np.unique(np.concatenate(later))
        return int(times[len(times) // 2]) if len(times) else middle

    def _cache(self) -> BlockCache:
        root = Path(self.trainer.default_root_dir if self.trainer else ".")
        folder = Path(self.hparams["cache_dir"] or root / "shard-cache").expanduser().absolute()
        return BlockCache(folder, 2 * self.hparams["mix_shards"] + _FIT_VAL_BLOCKS + 1, self._guard)

    def _blocks(self, split: str) -> list[Block]:
        """Divides a split into blocks, the stretches of time whose bars are sorted and cached together."""
        stride = self._settings.stride if split == "train" else 1
        settings = replace(self._settings, stride=stride, earliest=self.spans["train"][0])
        start, end = self.spans[split]
        blocks = plan_blocks(self.shards, start, end, settings, self._estimate_rows, split) if start < end else []
        require(
            blocks,
            f"The {split} split, from {time_text(start)} to {time_text(end)} UTC, has no bars. "
            "Move --data.val_start or --data.test_start.",
        )
        return blocks

    def _estimate_rows(self, shard: Shard, start: int, end: int) -> float:
        """Returns about how many of a shard's bars are of the chosen tickers and lie in this time."""
        tickers = self._settings.tickers
        rows = sum(self._ticker_counts(shard).get(ticker, 0) for ticker in tickers) if tickers else shard.rows
        overlap = min(end, shard.last + 1) - max(start, shard.first)
        return rows * overlap / (shard.last + 1 - shard.first)

    def _ticker_counts(self, shard: Shard) -> dict[str, int]:
        return self._cache().ticker_counts(shard)

    def _estimate_windows(self, block: Block) -> int:
        """Returns about how many windows a block has, from the Parquet footers alone."""
        rows = sum(self._estimate_rows(shard, block.start, block.end) for shard in block.shards)
        return int(np.ceil(rows / block.settings.stride))

    def _count_windows(self, blocks: list[Block]) -> list[int]:
        """Returns exactly how many windows each block has, for which it has to be read."""
        counts = [len(self._cache().open(block).anchors) for block in blocks]
        require_windows(blocks[0], sum(counts))
        return counts

    def setup(self, stage: str) -> None:
        for ticker in self._settings.tickers or ():
            found = any(ticker in self._ticker_counts(shard) for shard in self.shards)
            require(found, f"--data.tickers names {ticker}, which no shard in {self.hparams['path']} has.")
        if self.trainer is None or self.trainer.is_global_zero:
            spans = ", ".join(f"{split} from {time_text(start)}" for split, (start, _) in self.spans.items())
            say(f"{bar_size_text(self._settings.bar_ms)} bars: {spans} to {time_text(self.spans['test'][1])} UTC.")

    def train_dataloader(self) -> TrainLoader:
        blocks = self._blocks("train")
        counts = (
            self._count_windows(blocks) if len(blocks) == 1 else [self._estimate_windows(block) for block in blocks]
        )
        blocks = [block for block, count in zip(blocks, counts, strict=True) if count]
        counts = [count for count in counts if count]
        require(blocks, "The chosen --data.tickers have no bars in the train split.")
        self._training_windows = MixedWindows(
            blocks, counts, self._cache(), self.hparams["mix_shards"], run_seed(), self._fingerprint(blocks)
        )
        # The windows come shuffled, within the few shards that are open at a time.
        self._train_loader = TrainLoader(
            self._training_windows, self.trainer, self.batch_size, self.num_workers, shuffle=False
        )
        return self._train_loader

    def _fingerprint(self, blocks: list[Block]) -> str:
        """Identifies the training data. A run resumes only while this stays the same."""
        content = [(shard.name, shard.digest) for block in blocks for shard in block.shards]
        windows = digest((repr((content, blocks[0].settings)) + ",".join(self._settings.extras)).encode())
        start, end = map(time_text, self.spans["train"])
        return f"{start} to {end}, {self.hparams['mix_shards']} shards mixed, content and windows {windows}"

    def val_dataloader(self) -> EvalLoader:
        if not is_fitting(self.trainer):
            return self._whole_split("val")
        limit = self.hparams["fit_val_windows"]
        blocks = self._blocks("val")
        blocks = [block for block in blocks if self._estimate_windows(block)] or blocks
        blocks = _evenly_spaced(blocks, _FIT_VAL_BLOCKS)
        # A large block is sure to fill its share, so it need not be read before the first validation.
        is_large = all(self._estimate_windows(block) > _AMPLE * limit for block in blocks)
        counts = [limit] * len(blocks) if is_large else self._count_windows(blocks)
        windows = MarketWindows(blocks, counts, self._cache())
        return EvalLoader(windows, self.trainer, self.batch_size, self.num_workers, limit=limit)

    def test_dataloader(self) -> EvalLoader:
        return self._whole_split("test")

    def predict_dataloader(self) -> EvalLoader:
        """Returns the test split, whose batches also have ``ticker``, a list of names, and ``time``, in Unix ms."""
        return self._whole_split("test", named=True)

    def training_sample(self) -> Iterator[dict[str, Any]]:
        """Yields batches of evenly spaced training windows, for a baseline to be fitted on. There may be none."""
        start, end = self.spans["train"]
        settings = replace(self._settings, earliest=start)
        blocks = plan_blocks(self.shards, start, end, settings, self._estimate_rows) if start < end else []
        chosen = _evenly_spaced(blocks, _SAMPLE_BLOCKS)
        for block in chosen:
            count = min(len(self._cache().open(block).anchors), _SAMPLE_WINDOWS // len(chosen))
            if count:
                windows = MarketWindows([block], [count], self._cache())
                yield from map(windows.make_batch, EvalOrder(count, _SAMPLE_BATCH, 1, None).draws(0))

    def walk(self, split: str) -> SplitWalk:
        """Returns every bar of the val or test split in the order of time, as a backtest needs them."""
        return SplitWalk(self._blocks(split), self._cache())

    def _whole_split(self, split: str, named: bool = False) -> EvalLoader:
        blocks = self._blocks(split)
        windows = MarketWindows(blocks, self._count_windows(blocks), self._cache(), named)
        return EvalLoader(windows, self.trainer, self.batch_size, self.num_workers)
