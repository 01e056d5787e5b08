"""Turns files of price bars into monthly shards. Rows are first spooled by month, so memory holds one month."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from tqdm import tqdm

from ....core.errors import require
from ....core.files import atomic_folder, natural_key, write_json
from ....core.messages import warn
from ....core.run.folder import FORMAT, StrPath
from ...market.bars import Bars, merge, time_text, unsorted_bars
from ...market.shard_catalog import ADJUSTED_KEY, FORMAT_KEY, READING_KEY
from ..sources import list_files, new_folder
from ..tables import KINDS, is_table_file
from .files import read_bars
from .options import ReadOptions
from .reports import Understood, check_reports, common_bar_size, meta_entry
from .tickers import warn_of_letter_case

_SPOOL_ROWS = 2_000_000
_MAX_CONFLICT_SHARE = 0.05


def prepare_market(inputs: StrPath | Sequence[StrPath], out: StrPath, **options: Any) -> dict[str, Any]:
    """Turns bars into a new folder that :class:`~litrig.datamodules.MarketShards` reads. Returns its meta.json.

    Args:
        inputs: CSV, TSV or Parquet files, gzipped or zipped or not; folders, globs or URLs of them.
        out: The folder to make. It appears whole or not at all.
        **options: Those of :class:`~.options.ReadOptions`.
    """
    folder = new_folder(out)
    read_options = ReadOptions(**options)
    files = list_files(inputs, is_table_file, KINDS)
    reports: list[Understood] = []
    adjusted: set[str] = set()
    unadjusted: set[str] = set()
    with atomic_folder(folder) as partial:
        spool = partial / "spool"
        pending: list[Bars] = []
        pending_rows = 0
        for name in tqdm(files, "Reading", unit="file", leave=False, delay=1, disable=None):
            for bars in read_bars(name, read_options, reports):
                (adjusted if bars.adjusted else unadjusted).update(bars.names)
                pending.append(bars)
                pending_rows += len(bars)
                if pending_rows >= _SPOOL_ROWS:
                    _flush_by_month(pending, spool)
                    pending_rows = 0
        _flush_by_month(pending, spool)
        check_reports(reports, read_options)
        if mixed := sorted(adjusted & unadjusted):
            warn(
                f"Some files of {', '.join(mixed[:5])} have adjusted prices and some do not, so there may be a false "
                "move where they meet. To use the plain prices of all, give --adjusted false."
            )
        meta: dict[str, Any] = {"kind": "litrig-bars", "format": FORMAT, "bar_ms": common_bar_size(reports)}
        meta |= _write_shards(spool, partial, read_options, adjusted - unadjusted)
        warn_of_letter_case(meta["tickers"])
        shutil.rmtree(spool)
        meta["files"] = [meta_entry(report) for report in reports]
        write_json(partial / "meta.json", meta)
    return meta


def _flush_by_month(pending: list[Bars], spool: Path) -> None:
    """Moves the pending bars, in their order, into the next numbered file of each month: spool/YYYY-MM/N.parquet."""
    if not pending:
        return
    bars = _concatenate(pending)
    pending.clear()
    months = bars.time.astype("datetime64[ms]").astype("datetime64[M]")
    order = np.argsort(months, kind="stable")
    distinct_months, starts = np.unique(months[order], return_index=True)
    for month, rows in zip(distinct_months, np.split(order, starts[1:]), strict=True):
        month_folder = spool / str(month)
        month_folder.mkdir(parents=True, exist_ok=True)
        file_number = len(list(month_folder.iterdir()))
        pq.write_table(bars.take(rows).to_table(), month_folder / f"{file_number}.parquet")


def _concatenate(parts: list[Bars]) -> Bars:
    """Joins the parts without sorting them or dropping duplicates. A ticker may be among the names several times."""
    name_offsets = np.cumsum([0, *(len(part.names) for part in parts)])
    return Bars(
        names=[name for part in parts for name in part.names],
        ticker=np.concatenate([part.ticker + offset for part, offset in zip(parts, name_offsets, strict=False)]),
        time=np.concatenate([part.time for part in parts]),
        values={name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values},
    )


def without_duplicates(parts: list[Bars]) -> tuple[Bars, int]:
    """Merges the parts. Returns the bars, and the number of conflicts: bars with a duplicate that has another close."""
    # merge keeps the last of each bar's duplicates, so on the reversed rows it keeps the first.
    reversed_parts = [part.take(slice(None, None, -1)) for part in reversed(parts)]
    bars = merge(parts)
    if len(bars) == sum(map(len, reversed_parts)):
        return bars, 0
    return bars, int((merge(reversed_parts).values["close"] != bars.values["close"]).sum())


def require_few_conflicts(conflicts: int, rows: int) -> None:
    require(
        conflicts <= max(min(2, rows // 10), _MAX_CONFLICT_SHARE * rows),
        f"{conflicts:,} of {rows:,} bars come more than once with other prices. Either several tickers were taken for "
        "one (name each file after its ticker, or give --columns ticker=NAME), or the times lack their clock "
        "(give --columns time=NAME).",
    )


def _write_shards(spool: Path, folder: Path, options: ReadOptions, adjusted: set[str]) -> dict[str, Any]:
    """Writes one sorted shard for each month in the spool. Returns the keys that they add to meta.json."""
    counts: Counter[str] = Counter()
    tickers = set()
    extreme_times = []
    reading: dict[str, object] = {"timezone": options.timezone, "market_rules": options.market_rules}
    reading["extra_columns"] = options.extras
    if options.adjusted is not None:
        reading["adjusted"] = options.adjusted
    for month in sorted(spool.iterdir()):
        files = sorted(month.iterdir(), key=natural_key)
        parts = [unsorted_bars(pq.ParquetFile(file).read(), options.extras) for file in files]
        rows = sum(map(len, parts))
        bars, conflicts = without_duplicates(parts)
        counts.update(bars=len(bars), duplicates=rows - len(bars), conflicts=conflicts, shards=1)
        tickers.update(bars.names)
        extreme_times += [int(bars.time.min()), int(bars.time.max())]
        metadata = {FORMAT_KEY: str(FORMAT), READING_KEY: json.dumps(reading)}
        if names := sorted(adjusted.intersection(bars.names)):
            metadata[ADJUSTED_KEY] = json.dumps(names)
        table = bars.to_table().replace_schema_metadata(metadata)
        pq.write_table(table, folder / f"ohlcv_{month.name}.parquet", compression="zstd")
    require_few_conflicts(counts["conflicts"], counts["bars"])
    first, last = time_text(min(extreme_times)), time_text(max(extreme_times))
    content = {
        "tickers": sorted(tickers),
        "adjusted": sorted(adjusted & tickers),
        "extra_columns": list(options.extras),
    }
    return {**counts, **content, "first": first, "last": last}
