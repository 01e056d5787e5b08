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
from ....core.messages import counted, warn
from ....core.run.folder import FORMAT, StrPath
from ...market.bars import DAY_MS, Bars, bar_size_text, merge, time_text, unsorted_bars
from ...market.shard_catalog import ADJUSTED_KEY, FORMAT_KEY, READING_KEY
from ..sources import list_files, new_folder
from ..tables import KINDS, is_table_file
from .files import Understood, check_reports, read_bars
from .options import ReadOptions
from .tickers import warn_of_letter_case

_SPOOL_ROWS = 2_000_000
_MAX_CONFLICT_SHARE = 0.05
_FILES_SHOWN = 8
_ALWAYS_LISTED = ("columns", "rows", "bad_rows", "first_bad_row", "bar_ms", "assumed_zone")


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
        meta["files"] = [_entry(report) for report in reports]
        write_json(partial / "meta.json", meta)
    return meta


def _entry(report: Understood) -> dict[str, Any]:
    """Returns a table's entry in meta.json, without the remarks that do not apply to it."""
    entry = {name: value for name, value in vars(report).items() if value or name in _ALWAYS_LISTED}
    entry.pop("is_daily", None)  # bar_ms says so
    return entry | {"name": Path(report.name).name}


def common_bar_size(reports: Sequence[Understood]) -> int | None:
    """Returns the tables' smallest bar size in milliseconds, and refuses tables whose sizes clearly differ."""
    sizes = sorted((report.bar_ms, report.name) for report in reports if report.bar_ms)
    if not sizes:
        return None
    smallest, finest_table = sizes[0]
    largest, coarsest_table = sizes[-1]
    # A thinly traded ticker's commonest gap may be a few bars, so a small factor proves nothing.
    require(
        largest < 5 * smallest,
        f"{finest_table} has {bar_size_text(smallest)} bars, and {coarsest_table} {bar_size_text(largest)} bars. "
        "Horizons count bars, so give files of one bar size.",
    )
    return smallest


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


def describe_market(meta: dict[str, Any]) -> str:
    """Tells the user how :func:`prepare_market` read the files, and what it dropped, from its meta.json."""
    files = meta["files"]
    with_bad_rows_first = sorted(files, key=lambda file: not file["bad_rows"])
    lines = [_describe_file(file) for file in with_bad_rows_first[:_FILES_SHOWN]]
    if len(files) > _FILES_SHOWN:
        lines.append(f"and {len(files) - _FILES_SHOWN:,} more files, which meta.json lists.")

    tickers = meta["tickers"]
    ticker_list = ", ".join(tickers[:5]) + (f" and {len(tickers) - 5:,} more" if len(tickers) > 5 else "")
    size = f"{bar_size_text(meta['bar_ms'])} " if meta["bar_ms"] else ""
    lines.append(f"{meta['bars']:,} {size}bars of {ticker_list}, from {meta['first']} to {meta['last']} UTC.")

    if meta.get("extra_columns"):
        lines.append(f"Kept as features: {', '.join(meta['extra_columns'])}.")
    if adjusted := meta.get("adjusted"):
        lines.append(
            f"The prices of {counted(len(adjusted), 'ticker')} are adjusted, so their large moves count as real."
        )
    zone = next(filter(None, (file.get("assumed_zone") for file in files)), None)
    if zone and (meta["bar_ms"] or DAY_MS) < DAY_MS:
        lines.append(f"Times that name no zone were taken as {zone}{'; see --timezone' if zone == 'UTC' else ''}.")
    conflicts = f" ({meta['conflicts']:,} with another close; the last was kept)" if meta["conflicts"] else ""
    bad_rows = sum(file["bad_rows"] for file in files)
    lines.append(f"Dropped {counted(bad_rows, 'bad row')} and {counted(meta['duplicates'], 'duplicate')}{conflicts}.")
    return "\n".join(lines)


def _describe_file(file: dict[str, Any]) -> str:
    columns = ", ".join(role if role == name else f"{role}={name}" for role, name in file["columns"].items())
    text = f"{file['name']}: {columns}{'' if 'volume' in file['columns'] else ', no volume'}"
    if file["bad_rows"]:
        text += f"\n  {file['bad_rows']:,} of {file['rows']:,} rows are bad, such as: {file['first_bad_row']}"
    if file.get("off_scale_rows"):
        text += f"\n  {file['off_scale_rows']:,} of those have prices that are off by a factor, as in another unit."
    if file.get("unadjusted_rows"):
        text += f"\n  {file['unadjusted_rows']:,} of those lack only an adjusted close; --adjusted false keeps them."
    return text
