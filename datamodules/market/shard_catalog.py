"""The monthly Parquet shards in a folder or at a URL, known by their footers alone."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from fsspec.core import url_to_fs

from ...core.errors import RunError, UserError, first_line, require
from ...core.files import digest
from ...core.run.folder import FORMAT, check_format
from .bars import COLUMNS, VALUES, Bars, merge, milliseconds, unsorted_bars

FORMAT_KEY = b"litrig.format"
_SHARD_NAME = re.compile(r"ohlcv_\d{4}-\d{2}\.parquet")
_ROWS_AT_ONCE = 1 << 17
_ROWS_FOR_BAR_SIZE = 1000


@dataclass(frozen=True)
class Shard:
    """``first`` and ``last`` are Unix milliseconds. ``digest`` follows the content, and ``version`` the file."""

    url: str
    rows: int
    first: int
    last: int
    digest: str
    version: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).stem

    def tables(self, columns: Sequence[str] = COLUMNS, tickers: Sequence[str] | None = None) -> Iterator[pa.Table]:
        with _opened(self.url, RunError) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(columns), use_threads=False):
                table = pa.table(batch)
                yield table.filter(pc.is_in(table["ticker"], pa.array(tickers))) if tickers else table


@contextmanager
def _opened(url: str, failure: type[Exception]) -> Iterator[pq.ParquetFile]:
    system, path = url_to_fs(url)
    try:
        with system.open(path, "rb") as file:
            yield pq.ParquetFile(file, read_dictionary=["ticker"], buffer_size=1 << 20, pre_buffer=False)
    except (OSError, pa.ArrowException, KeyError) as error:
        raise failure(f"Cannot read the shard {url}: {first_line(error)}. Mend or replace it.") from error


def shard_files(path: str) -> dict[str, str]:
    """Each shard's URL, and what its file system says of its version."""
    try:
        system, root = url_to_fs(path)
        entries = system.ls(root, detail=True) if system.exists(root) else []
    except Exception as error:  # each remote file system has classes of its own
        raise UserError(f"Cannot list {path}: {first_line(error)}.") from error
    shards = [entry for entry in entries if _SHARD_NAME.fullmatch(PurePosixPath(entry["name"]).name)]
    full_name = system.unstrip_protocol if "://" in path else str
    return {full_name(entry["name"]): f"{entry['size']} {entry.get('mtime')}" for entry in shards}


def read_catalog(path: str) -> list[Shard]:
    files = shard_files(path)
    require(files, f"{path} has no ohlcv_YYYY-MM.parquet shards. For other files, run: litrig prepare market")
    with ThreadPoolExecutor(16) as pool:
        shards = [shard for shard in pool.map(_read_footer, sorted(files), map(files.get, sorted(files))) if shard]
    require(shards, f"The shards in {path} are empty.")
    return shards


def _read_footer(url: str, version: str) -> Shard | None:
    with _opened(url, UserError) as file:
        schema, footer = file.schema_arrow, file.metadata
        check_format(int((schema.metadata or {}).get(FORMAT_KEY, FORMAT)), url)
        types = {field.name: field.type for field in schema}
        numeric = all(n in types and (pa.types.is_floating(types[n]) or pa.types.is_integer(types[n])) for n in VALUES)
        require(
            numeric and pa.types.is_timestamp(types.get("timestamp", pa.null())),
            f"{url} needs a timestamp column of times, a ticker, and numbers in {', '.join(VALUES)}. "
            "Convert it with: litrig prepare market",
        )
        if not footer.num_rows:
            return None
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        times = [group.column(schema.names.index("timestamp")).statistics for group in groups if group.num_rows]
        if all(found is not None and found.has_min_max for found in times):
            ends = pa.array([end for found in times for end in (found.min, found.max)])
        else:
            ends = file.read(["timestamp"])["timestamp"]
        span = pc.min_max(milliseconds(ends)).as_py()
        chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
        facts = [(c.total_compressed_size, c.statistics and (c.statistics.min, c.statistics.max)) for c in chunks]
    content = digest(str([(size, ends and tuple(map(str, ends))) for size, ends in facts]).encode())
    return Shard(url, footer.num_rows, span["min"], span["max"], content, version)


def bar_size_of(shards: Sequence[Shard]) -> int:
    """In milliseconds, from the first rows of the first shards."""
    parts: list[Bars] = []
    for shard in shards:
        parts.append(unsorted_bars(next(shard.tables())))
        if sum(len(part) - len(part.names) for part in parts) >= _ROWS_FOR_BAR_SIZE:
            break
    size = merge(parts).size_ms()
    if size is None:
        raise UserError(f"No ticker in {shards[0].url} and the shards after it has two usable bars.")
    return size
