"""Reads raw files of price bars, drops their bad rows, and refuses a file that seems to have been misread."""

import zoneinfo
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from ....core.errors import UserError, require, require_positive
from ...market.bars import PRICES, Bars, merge, unsorted_bars
from ..sources import text_encoding
from ..tables import Table, errors_named, open_tables
from . import cells
from .columns import SYNONYMS, column_names, find_columns, ticker_of

# Past this share of bad rows, the file has been misread or is not what the user thinks it is.
_MAX_BAD_SHARE = 0.2
# Whole-number prices above this are taken for fixed-point numbers that still need scaling.
_FIXED_POINT_PRICE = 1e8
# Vendors round a bar's prices separately, so its close may lie a little above its high.
_PRICE_TOLERANCE = 1.001


@dataclass
class ReadOptions:
    """The options that settle what a file of bars leaves ambiguous.

    Args:
        ticker: The ticker of a file that has no ticker column; by default from its name.
        timezone: The zone of times that name none, such as America/New_York.
        date_order: dmy or mdy, for dates such as 01/02/2024.
        decimal: The decimal mark.
        price_scale: Multiply prices by this, for files that hold them as scaled whole numbers.
        columns: Which column is which, by name or by number from 1: ``"timestamp=DATA,close=5"``, or a dict.
        encoding: The encoding of text files.
    """

    ticker: str | None = None
    timezone: str = "UTC"
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None
    price_scale: float | None = None
    columns: str | Mapping[str, str] | None = None
    encoding: str = "utf-8"
    #: ``columns``, as a dict from each role to a column's name or number.
    roles: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        require(self.date_order in (None, "dmy", "mdy"), "--date_order must be dmy or mdy.")
        require(self.decimal in (None, ".", ","), "--decimal must be a point or a comma.")
        require_positive("", price_scale=self.price_scale)
        try:
            zoneinfo.ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError) as error:
            raise UserError(f"--timezone {self.timezone} is unknown. Name one such as America/New_York.") from error
        text_encoding(self.encoding)  # refuses an unknown one
        given = self.columns or {}
        if isinstance(given, str):
            given = {role: name for role, _, name in (pair.partition("=") for pair in given.split(","))}
        self.roles = {role.strip().lower(): str(name).strip() for role, name in given.items()}
        require(
            set(self.roles) <= set(SYNONYMS) and all(self.roles.values()),
            f"--columns must be ROLE=NAME pairs between commas. The roles are {', '.join(SYNONYMS)}.",
        )


@dataclass
class Understood:
    """Reports how one table was read. Its fields are the keys of an entry under ``files`` in meta.json."""

    name: str
    #: The name of the column that was taken for each role.
    columns: dict[str, str] = field(default_factory=dict)
    rows: int = 0
    bad_rows: int = 0
    first_bad_row: str = ""
    bar_ms: int | None = None
    #: The zone that its times were taken to be in, if they name none.
    assumed_zone: str | None = None


def read_bars(name: str, options: ReadOptions, reports: list[Understood]) -> Iterator[Bars]:
    """Yields a file's usable bars, in unsorted chunks. It appends a report on each of its tables to ``reports``."""
    with errors_named(name, options.encoding):
        for table in open_tables(name, options.encoding):
            first_chunk = next(table.chunks, None)
            if first_chunk is None:
                raise UserError(f"{table.name} has no rows.")
            reader = _TableReader(table, first_chunk, options)
            reports.append(reader.report)
            yield from reader.read()


class _TableReader:
    """Decides from a table's first chunk how the table is written, and then converts all of its chunks."""

    def __init__(self, table: Table, first_chunk: pd.DataFrame, options: ReadOptions) -> None:
        self.table = table
        self.first_chunk = first_chunk
        self.options = options
        self.header = column_names(table, first_chunk.shape[1])
        #: The index of each role's column.
        self.columns = find_columns(table, first_chunk, options.roles)
        self.report = Understood(table.name, {role: self._label(index) for role, index in self.columns.items()})

        if options.ticker and "ticker" in self.columns:
            tickers = cells.as_text(first_chunk[self.columns.pop("ticker")])
            require(tickers.nunique() <= 1, f"{table.name} has a column of several tickers. Leave --ticker out.")
        self.default_ticker = options.ticker or ticker_of(table)
        if "ticker" not in self.columns:
            self.report.columns["ticker"] = f"{self.default_ticker} ({'--ticker' if options.ticker else 'no column'})"

        prices = [first_chunk[self.columns[role]] for role in PRICES]
        self.decimal = options.decimal or cells.decimal_mark(prices, table.name)
        if options.date_order:
            self.day_first = options.date_order == "dmy"
        else:
            self.day_first = cells.day_comes_first(first_chunk[self.columns["timestamp"]], table.name)

    def _label(self, index: int) -> str:
        return self.header[index] if self.header and self.header[index] else f"column {index + 1}"

    def read(self) -> Iterator[Bars]:
        for rows in chain([self.first_chunk], self.table.chunks):
            time = cells.times(*self._time_cells(rows), self.day_first, self.options.timezone, self.table.name)
            values = self._values(rows)
            tickers = self._tickers(rows)
            is_good = _has_valid_prices(values) & time.notna().to_numpy() & (tickers != "").to_numpy(bool)
            self._count(rows, is_good)
            self._refuse_reordered_header(rows[~is_good])
            self._refuse_unreadable_volumes(rows, is_good & np.isnan(values["volume"]))
            if is_good.any():
                table = pa.table({"timestamp": time, "ticker": pa.array(tickers, pa.string()), **values})
                bars = unsorted_bars(table.filter(is_good))
                if rows is self.first_chunk:
                    self._inspect_first_chunk(rows[is_good], bars)
                yield bars
        report = self.report
        require(
            report.bad_rows < report.rows and report.bad_rows <= max(2, _MAX_BAD_SHARE * report.rows),
            f"{report.bad_rows:,} of the {report.rows:,} rows of {report.name} are no bars, such as: "
            f"{report.first_bad_row}. A bar has a time (whose zone is an offset, not a name), and prices above 0 with "
            "high on top and low at the bottom. Check --columns, --date_order and --decimal.",
        )

    def _time_cells(self, rows: pd.DataFrame) -> tuple[pd.Series, pd.Series | None]:
        """Returns the column of timestamps, and that of clock times if the table has one."""
        return rows[self.columns["timestamp"]], rows[self.columns["time"]] if "time" in self.columns else None

    def _values(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        scale = self.options.price_scale or 1
        values = {role: cells.numbers(rows[self.columns[role]], self.decimal) * scale for role in PRICES}
        if "volume" in self.columns:
            return values | {"volume": cells.numbers(rows[self.columns["volume"]], self.decimal)}
        return values | {"volume": np.zeros(len(rows))}

    def _tickers(self, rows: pd.DataFrame) -> pd.Series:
        if "ticker" in self.columns:
            return cells.as_text(rows[self.columns["ticker"]])
        return pd.Series(self.default_ticker, rows.index)

    def _count(self, rows: pd.DataFrame, is_good: np.ndarray) -> None:
        self.report.rows += len(rows)
        self.report.bad_rows += int((~is_good).sum())
        if not is_good.all() and not self.report.first_bad_row:
            text = " | ".join(map(str, rows[~is_good].iloc[0])).strip(" |")
            self.report.first_bad_row = text[:120] or "one with too many cells"

    def _refuse_reordered_header(self, bad_rows: pd.DataFrame) -> None:
        """Refuses two files that were concatenated with their prices in different columns."""
        if not self.header:
            return
        role_by_name = {self.header[self.columns[role]].casefold(): role for role in PRICES}
        for role in PRICES:
            roles_named = set(cells.as_text(bad_rows[self.columns[role]]).str.casefold().map(role_by_name).dropna())
            require(
                roles_named <= {role}, f"{self.table.name} has a second header, in another order. Split the file there."
            )

    def _refuse_unreadable_volumes(self, rows: pd.DataFrame, lacks_volume: np.ndarray) -> None:
        """Refuses many volumes that have digits and yet did not parse, since each would count as 0."""
        if "volume" not in self.columns:
            return
        unread = cells.as_text(rows[self.columns["volume"]][lacks_volume])
        unread = unread[unread.str.contains(r"\d")]
        if len(unread) > _MAX_BAD_SHARE * len(rows):
            raise UserError(
                f"In {self.table.name}, volumes such as {unread.iloc[0]} are no numbers. Mend or drop that column."
            )

    def _inspect_first_chunk(self, good_rows: pd.DataFrame, bars: Bars) -> None:
        """Reports the time zone and the bar size, and refuses prices that parse well but are probably wrong."""
        if not cells.have_own_zone(*self._time_cells(good_rows.iloc[:1]), self.day_first):
            self.report.assumed_zone = self.options.timezone
        # merge empties what it is given, so it gets a shallow copy.
        bars = merge([bars.take(slice(None))])
        self.report.bar_ms = bars.size_ms()
        opens, closes = bars.values["open"], bars.values["close"]
        require(
            self.options.price_scale or np.median(closes) < _FIXED_POINT_PRICE or (closes % 1).any(),
            f"The prices in {self.table.name} are whole numbers such as {closes[0]:.0f}, which look scaled. "
            "Give --price_scale, such as 1e-9, or 1 to take them as they are.",
        )
        if not self.header and "open" not in self.options.roles and len(bars) > 10:
            # A bar opens near the close before it.
            gap_as_read = np.abs(opens[1:] - closes[:-1]).mean()
            gap_if_swapped = np.abs(closes[1:] - opens[:-1]).mean()
            require(
                gap_as_read <= 1.5 * gap_if_swapped,
                f"{self.table.name} has no header, and its close seems to come before its open. Say which is which "
                "with --columns open=N,close=N, counting columns from 1.",
            )


def _has_valid_prices(values: dict[str, np.ndarray]) -> np.ndarray:
    """Marks the rows (rows,) whose prices are finite and above 0, with the high on top and the low at the bottom."""
    prices = np.stack([values[role] for role in PRICES])
    high_on_top = prices.max(axis=0) <= values["high"] * _PRICE_TOLERANCE
    low_at_bottom = values["low"] <= prices.min(axis=0) * _PRICE_TOLERANCE
    return high_on_top & low_at_bottom & (prices > 0).all(axis=0) & np.isfinite(prices).all(axis=0)
