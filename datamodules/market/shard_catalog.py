"""Lists the monthly Parquet shards in a folder or at a URL, and describes each from its footer alone."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ...core.errors import RunError, UserError, first_line, require
from ...core.files import digest
from ...core.messages import counted, warn
from ...core.run.folder import FORMAT, check_format
from ..loading.data_files import DataFiles
from .bars import COLUMNS, VALUES, Bars, merge, milliseconds, unsorted_bars

T = TypeVar("T")

FORMAT_KEY = b"litrig.format"
#: In a shard's metadata, as JSON: the options that its raw files were read with, and its tickers with adjusted prices.
READING_KEY = b"litrig.reading"
ADJUSTED_KEY = b"litrig.adjusted"
_SHARD_NAME = re.compile(r"ohlcv_\d{4}-\d{2}\.parquet")
_ROWS_AT_ONCE = 1 << 17
_GAPS_FOR_BAR_SIZE = 1000
# A resume reads few shards, and this keeps it quick. A change to a compressed file moves all bytes after it.
_MAX_HASHED_BYTES = 1 << 27


@dataclass(frozen=True)
class Shard:
    """One month's Parquet file."""

    url: str
    rows: int
    #: The times of its earliest and latest bars, in Unix milliseconds.
    first: int
    last: int
    #: A hash of the footer's statistics, which a copy of the file shares.
    digest: str
    #: The file's size and modification time, which tell a cache that it was rewritten.
    version: str
    #: The options of ``prepare market`` that a forecast has to repeat. It is empty for a shard from elsewhere.
    reading: dict[str, Any] = field(default_factory=dict, compare=False)
    #: The names of its columns of numbers.
    numeric_columns: tuple[str, ...] = VALUES

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).stem

    def adjusted_tickers(self) -> list[str]:
        with _opened(self.url, RunError) as file:
            return json.loads((file.metadata.metadata or {}).get(ADJUSTED_KEY, "[]"))

    def tables(self, columns: Sequence[str] = COLUMNS, tickers: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Streams the shard in chunks of rows, of the given tickers or of all."""
        with _opened(self.url, RunError) as file:
            require(
                _footer_digest(file.metadata) == self.digest,
                f"{self.url} was overwritten while it was in use. No checkpoint has been trained on the changed data. "
                "Put the data back as it was and run the same command again, or give a new --run_dir.",
            )
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(columns), use_threads=False):
                table = pa.table(batch)
                yield table.filter(pc.is_in(table["ticker"], pa.array(tickers))) if tickers else table


class ShardGuard:
    """Notices a change to any of the local shards. A remote one is checked by its footer, each time that it is read."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        places = {shard.url: url_to_fs(shard.url) for shard in shards}
        paths = {url: Path(path) for url, (system, path) in places.items() if isinstance(system, LocalFileSystem)}
        self._indices = {url: index for index, url in enumerate(paths)}
        self._files = DataFiles(list(paths.values()), _MAX_HASHED_BYTES)

    def read(self, shards: Sequence[Shard], work: Callable[[], T]) -> T:
        """Runs ``work``, which reads these shards, and raises a UserError if one has changed."""
        return self._files.guarded(work, [self._indices[shard.url] for shard in shards if shard.url in self._indices])

    def require_unchanged(self) -> None:
        self._files.require_unchanged()


def ticker_counts(shard: Shard) -> dict[str, int]:
    """Counts the bars of each ticker."""
    counts: dict[str, int] = {}
    for table in shard.tables(["ticker"]):
        for entry in pc.value_counts(table["ticker"].drop_null()).to_pylist():
            counts[entry["values"]] = counts.get(entry["values"], 0) + entry["counts"]
    return counts


@contextmanager
def _opened(url: str, error_class: type[Exception]) -> Iterator[pq.ParquetFile]:
    system, path = url_to_fs(url)
    try:
        with system.open(path, "rb") as file:
            yield pq.ParquetFile(file, read_dictionary=["ticker"], buffer_size=1 << 20, pre_buffer=False)
    except (OSError, pa.ArrowException, KeyError) as error:
        raise error_class(f"Cannot read the shard {url}: {first_line(error)}. Mend or replace it.") from error


def shard_files(path: str) -> dict[str, str]:
    """Returns each shard's URL, with its :attr:`Shard.version`."""
    return {url: version for url, version in _list_files(path).items() if _is_shard(url)}


def _is_shard(url: str) -> bool:
    return bool(_SHARD_NAME.fullmatch(PurePosixPath(url).name))


def _list_files(path: str) -> dict[str, str]:
    try:
        system, root = url_to_fs(path)
        entries = system.ls(root, detail=True) if system.exists(root) else []
    except Exception as error:  # each remote file system raises classes of its own
        raise UserError(f"Cannot list {path}: {first_line(error)}.") from error
    full_name = system.unstrip_protocol if "://" in path else str
    return {full_name(entry["name"]): f"{entry['size']} {entry.get('mtime')}" for entry in entries}


def read_catalog(path: str) -> list[Shard]:
    """Returns the shards that have rows, oldest first. It warns about Parquet files that are not named as shards."""
    versions = _list_files(path)
    urls = sorted(filter(_is_shard, versions))
    require(urls, f"{path} has no ohlcv_YYYY-MM.parquet shards. For other files, run: litrig prepare market")
    others = sorted(PurePosixPath(url).name for url in versions if not _is_shard(url))
    if left_out := [name for name in others if name.lower().endswith(".parquet") and not name.startswith(".")]:
        warn(
            f"Left out {counted(len(left_out), 'Parquet file')} in {path}, such as {left_out[0]}. "
            "Only those named ohlcv_YYYY-MM.parquet are read."
        )
    with ThreadPoolExecutor(16) as pool:
        shards = [shard for shard in pool.map(_read_footer, urls, [versions[url] for url in urls]) if shard]
    require(shards, f"The shards in {path} are empty.")
    return shards


def _read_footer(url: str, version: str) -> Shard | None:
    """Describes a shard, or returns None if it has no rows."""
    with _opened(url, UserError) as file:
        _check_schema(file.schema_arrow, url)
        if not file.metadata.num_rows:
            return None
        first, last = _time_span(file)
        reading = json.loads((file.metadata.metadata or {}).get(READING_KEY, "{}"))
        numeric = tuple(column.name for column in file.schema_arrow if _is_numeric(column.type))
        return Shard(url, file.metadata.num_rows, first, last, _footer_digest(file.metadata), version, reading, numeric)


def _is_numeric(dtype: pa.DataType) -> bool:
    return pa.types.is_floating(dtype) or pa.types.is_integer(dtype)


def _check_schema(schema: pa.Schema, url: str) -> None:
    check_format(int((schema.metadata or {}).get(FORMAT_KEY, FORMAT)), url)
    types = {column.name: column.type for column in schema}
    has_numbers = all(_is_numeric(types.get(name, pa.null())) for name in VALUES)
    require(
        has_numbers and pa.types.is_timestamp(types.get("timestamp", pa.null())),
        f"{url} needs a timestamp column of times, a ticker, and numbers in {', '.join(VALUES)}. "
        "Convert it with: litrig prepare market",
    )


def _row_groups(footer: pq.FileMetaData) -> list[pq.RowGroupMetaData]:
    return [footer.row_group(index) for index in range(footer.num_row_groups)]


def _time_span(file: pq.ParquetFile) -> tuple[int, int]:
    """Returns the earliest and the latest time. It reads the column only if the footer has no statistics."""
    column = file.schema_arrow.names.index("timestamp")
    statistics = [group.column(column).statistics for group in _row_groups(file.metadata) if group.num_rows]
    if all(group is not None and group.has_min_max for group in statistics):
        times = pa.array([time for group in statistics for time in (group.min, group.max)])
    else:
        times = file.read(["timestamp"])["timestamp"]
    span = pc.min_max(milliseconds(times)).as_py()
    return span["min"], span["max"]


def _footer_digest(footer: pq.FileMetaData) -> str:
    """Hashes the size and the extremes of each column chunk. Checkpoints store the result."""
    summary = []
    for group in _row_groups(footer):
        for chunk in map(group.column, range(group.num_columns)):
            extremes = (str(chunk.statistics.min), str(chunk.statistics.max)) if chunk.statistics else None
            summary.append((chunk.total_compressed_size, extremes))
    return digest(str(summary).encode() + (footer.metadata or {}).get(ADJUSTED_KEY, b""))


def bar_size_of(shards: Sequence[Shard]) -> int:
    """Returns the bar size in milliseconds, measured on the first rows of the first shards."""
    parts: list[Bars] = []
    for shard in shards:
        parts.append(unsorted_bars(next(shard.tables())))
        gap_count = sum(len(part) - len(part.names) for part in parts)
        if gap_count >= _GAPS_FOR_BAR_SIZE:
            break
    size = merge(parts).size_ms()
    if size is None:
        raise UserError(f"No ticker in {shards[0].url} and the shards after it has two usable bars.")
    return size
