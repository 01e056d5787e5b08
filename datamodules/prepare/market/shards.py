"""Files of price bars to monthly shards. Rows are first spooled by month, so memory holds one month at most."""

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
from ....core.messages import counted
from ....core.run.folder import FORMAT, StrPath
from ...market.bars import Bars, bar_size_text, merge, time_text, unsorted_bars
from ...market.shard_catalog import FORMAT_KEY
from ..sources import list_files, new_folder
from ..tables import KINDS, is_table_file
from .files import ReadOptions, Understood, read_bars

_SPOOL_ROWS = 2_000_000
_MOST_CONFLICTS = 0.05
_FILES_SHOWN = 8


def prepare_market(inputs: StrPath | Sequence[StrPath], out: StrPath, **options: Any) -> dict[str, Any]:
    """Turn bars into a new folder that :class:`~litrig.datamodules.MarketShards` reads; returns its meta.json.

    Args:
        inputs: CSV, TSV or Parquet files, gzipped or zipped or not; folders, globs or URLs of them.
        out: The folder to make. It appears whole or not at all.
        **options: Those of :class:`~.bar_files.ReadOptions`.
    """
    folder, reading = new_folder(out), ReadOptions(**options)
    files, report = list_files(inputs, is_table_file, KINDS), list[Understood]()
    with atomic_folder(folder) as partial:
        spool, waiting = partial / "spool", list[Bars]()
        for name in tqdm(files, "Reading", unit="file", leave=False, delay=1, disable=None):
            for bars in read_bars(name, reading, report):
                waiting.append(bars)
                if sum(map(len, waiting)) >= _SPOOL_ROWS:
                    _spool(waiting, spool)
        _spool(waiting, spool)
        meta = {"kind": "litrig-bars", "format": FORMAT, "bar_ms": common_bar_size(report)}
        meta |= _write_shards(spool, partial)
        shutil.rmtree(spool)
        meta["files"] = [vars(seen) | {"name": Path(seen.name).name} for seen in report]
        write_json(partial / "meta.json", meta)
    return meta


def common_bar_size(report: Sequence[Understood]) -> int | None:
    # A thinly traded ticker's commonest gap may be a few bars, so only a difference beyond that tells.
    sizes = sorted((seen.bar_ms, seen.name) for seen in report if seen.bar_ms)
    if not sizes:
        return None
    (smallest, one), (largest, other) = sizes[0], sizes[-1]
    require(
        largest < 5 * smallest,
        f"{one} has {bar_size_text(smallest)} bars, and {other} {bar_size_text(largest)} bars. "
        "Horizons count bars, so give files of one bar size.",
    )
    return smallest


def _spool(waiting: list[Bars], spool: Path) -> None:
    if not waiting:
        return
    offsets = np.cumsum([0, *(len(part.names) for part in waiting)])
    bars = Bars(
        [name for part in waiting for name in part.names],
        np.concatenate([part.ticker + offset for part, offset in zip(waiting, offsets, strict=False)]),
        np.concatenate([part.time for part in waiting]),
        {name: np.concatenate([part.values[name] for part in waiting]) for name in waiting[0].values},
    )
    waiting.clear()
    months = bars.time.astype("datetime64[ms]").astype("datetime64[M]")
    order = np.argsort(months, kind="stable")
    distinct, starts = np.unique(months[order], return_index=True)
    for month, rows in zip(distinct, np.split(order, starts[1:]), strict=True):
        home = spool / str(month)
        home.mkdir(parents=True, exist_ok=True)
        pq.write_table(bars.take(rows).to_table(), home / f"{len(list(home.iterdir()))}.parquet")


def without_duplicates(parts: list[Bars]) -> tuple[Bars, int]:
    """Sorted bars, and how many of them had a duplicate with another close."""
    reversed_parts = [part.take(slice(None, None, -1)) for part in reversed(parts)]
    bars = merge(parts)
    if len(bars) == sum(map(len, reversed_parts)):
        return bars, 0
    return bars, int((merge(reversed_parts).values["close"] != bars.values["close"]).sum())


def require_few_conflicts(conflicts: int, rows: int) -> None:
    require(
        conflicts <= max(min(2, rows // 10), _MOST_CONFLICTS * rows),
        f"{conflicts:,} of {rows:,} bars come more than once with other prices. Either several tickers were taken for "
        "one (name each file after its ticker, or give --columns ticker=NAME), or the times lack their clock "
        "(give --columns time=NAME).",
    )


def _write_shards(spool: Path, folder: Path) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    tickers, ends = set(), []
    for month in sorted(spool.iterdir()):
        parts = [unsorted_bars(pq.read_table(file)) for file in sorted(month.iterdir(), key=natural_key)]
        rows = sum(map(len, parts))
        bars, conflicts = without_duplicates(parts)
        counts.update(bars=len(bars), duplicates=rows - len(bars), conflicts=conflicts, shards=1)
        tickers.update(bars.names)
        ends += [int(bars.time.min()), int(bars.time.max())]
        table = bars.to_table().replace_schema_metadata({FORMAT_KEY: str(FORMAT)})
        pq.write_table(table, folder / f"ohlcv_{month.name}.parquet", compression="zstd")
    require_few_conflicts(counts["conflicts"], counts["bars"])
    return {**counts, "tickers": sorted(tickers), "first": time_text(min(ends)), "last": time_text(max(ends))}


def describe_market(meta: dict[str, Any]) -> str:
    """What :func:`prepare_market` understood."""
    files, lines = meta["files"], []
    troubled = sorted(files, key=lambda seen: not seen["bad_rows"])
    for seen in troubled[:_FILES_SHOWN]:
        columns = ", ".join(role if role == name else f"{role}={name}" for role, name in seen["columns"].items())
        lines.append(f"{seen['name']}: {columns}{'' if 'volume' in seen['columns'] else ', no volume'}")
        if seen["bad_rows"]:
            lines.append(f"  {seen['bad_rows']:,} of {seen['rows']:,} rows are bad, such as: {seen['first_bad_row']}")
    if len(files) > _FILES_SHOWN:
        lines.append(f"and {len(files) - _FILES_SHOWN:,} more files, which meta.json lists.")
    tickers, size = meta["tickers"], f"{bar_size_text(meta['bar_ms'])} " if meta["bar_ms"] else ""
    shown = ", ".join(tickers[:5]) + (f" and {len(tickers) - 5:,} more" if len(tickers) > 5 else "")
    lines.append(f"{meta['bars']:,} {size}bars of {shown}, from {meta['first']} to {meta['last']} UTC.")
    if zone := next(filter(None, (seen.get("assumed_zone") for seen in files)), None):
        lines.append(f"Times that name no zone were taken as {zone}{'; see --timezone' if zone == 'UTC' else ''}.")
    conflicts = f" ({meta['conflicts']:,} with another close; the last was kept)" if meta["conflicts"] else ""
    bad_rows = sum(seen["bad_rows"] for seen in files)
    lines.append(f"Dropped {counted(bad_rows, 'bad row')} and {counted(meta['duplicates'], 'duplicate')}{conflicts}.")
    return "\n".join(lines)
