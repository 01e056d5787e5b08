"""Reads raw files of price bars, drops their bad rows, and refuses a file that seems to have been misread."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from ....core.errors import UserError, require
from ...market.bars import DAY_MS, PRICES, Bars, merge
from ..tables import Table, errors_named, is_number, open_tables
from . import cells, times
from .columns import column_names, find_columns, index_of, is_clock, require_roles
from .names import FIRST_SYNONYMS, SYNONYMS
from .options import ReadOptions
from .prices import has_valid_prices, is_off_scale
from .reports import Understood
from .tickers import check_identifier, date_in_name, ticker_of

# Past this share of bad rows, the file has been misread or is not what the user thinks it is.
_MAX_BAD_SHARE = 0.2
# Whole-number prices above this are taken for fixed-point numbers that still need scaling.
_FIXED_POINT_PRICE = 1e8


def read_bars(name: str, options: ReadOptions, reports: list[Understood]) -> Iterator[Bars]:
    """Yields a file's usable bars, in unsorted chunks. It appends a report on each of its tables to ``reports``."""
    with errors_named(name, options.encoding):
        for table in open_tables(name, options.encoding, multiline_cells=options.market_rules > 1):
            first_chunk = next(table.chunks, None)
            if first_chunk is None:
                raise UserError(f"{table.name} has no rows.")
            reader = _TableReader(table, first_chunk, options, follows_daily=bool(reports) and reports[-1].is_daily)
            reports.append(reader.report)
            yield from reader.read()


class _TableReader:
    """Decides from a table's first chunk how the table is written, and then converts all of its chunks."""

    def __init__(self, table: Table, first_chunk: pd.DataFrame, options: ReadOptions, follows_daily: bool) -> None:
        self.follows_daily = follows_daily
        self.table = table
        self.first_chunk = first_chunk
        self.options = options
        self.has_first_rules = options.market_rules == 1
        synonyms = FIRST_SYNONYMS if self.has_first_rules else SYNONYMS
        self.header = column_names(table, first_chunk, synonyms)
        self.width = first_chunk.shape[1]
        #: The index of each role's column.
        self.columns = find_columns(self.header, first_chunk, options.roles, synonyms, table.name)
        self.extras = {
            name: index_of(name, self.header, self.width, table.name, "extra_columns") for name in options.extras
        }
        self.date = self._date_from_name()
        require_roles(self.columns, self.header, first_chunk, table.name)
        prices = [first_chunk[self.columns[role]] for role in PRICES]
        others = [self.columns[role] for role in ("adjusted_close", "volume") if role in self.columns]
        self.decimal = options.decimal or cells.decimal_mark(
            prices, table.name, [first_chunk[index] for index in others]
        )
        self.report = Understood(table.name)
        self._drop_unusable_adjustment()
        self.report.columns = {role: self._label(index) for role, index in self.columns.items()}

        if options.ticker and "ticker" in self.columns:
            tickers = cells.as_text(first_chunk[self.columns.pop("ticker")])
            require(tickers.nunique() <= 1, f"{table.name} has a column of several tickers. Leave --ticker out.")
        first_time = str(first_chunk.iloc[0, self.columns["timestamp"]])
        self.default_ticker = options.ticker or ticker_of(table, first_time, reads_folders=not self.has_first_rules)
        if "ticker" not in self.columns:
            self.report.columns["ticker"] = f"{self.default_ticker} ({'--ticker' if options.ticker else 'no column'})"
            self.report.ticker_by_name = None if options.ticker else self.default_ticker

        if options.date_order:
            self.day_first = options.date_order == "dmy"
        else:
            self.day_first = times.day_comes_first(first_chunk[self.columns["timestamp"]], table.name)

    def _label(self, index: int) -> str:
        if index == self.width:
            return f"{self.date} (no column)"
        return self.header[index] if self.header and self.header[index] else f"column {index + 1}"

    def _date_from_name(self) -> str | None:
        """For a table with no dates, such as an exchange's file of one day: adds the date in its name as a column."""
        index = self.columns.get("timestamp")
        has_only_clock = (
            index is not None and ":" in str(self.first_chunk.iloc[0, index]) and is_clock(self.first_chunk[index])
        )
        date = date_in_name(self.table.name, self.options.date_order) if index is None or has_only_clock else None
        if date:
            if index is not None:
                self.columns["time"] = index
            self.columns["timestamp"] = self.width
            self.first_chunk[self.width] = date
        return date

    def _drop_unusable_adjustment(self) -> None:
        """Some vendors fill Adj Close with zeros, or leave it empty."""
        if "adjusted_close" in self.columns:
            adjusted, close = (self._numbers(self.first_chunk, role) for role in ("adjusted_close", "close"))
            self.report.lacks_adjusted_closes = bool(np.sum(adjusted > 0) < (1 - _MAX_BAD_SHARE) * np.sum(close > 0))
            if self.options.adjusted is False or self.report.lacks_adjusted_closes:
                del self.columns["adjusted_close"]

    def read(self) -> Iterator[Bars]:
        for rows in chain([self.first_chunk], self.table.chunks):
            if self.date:
                rows[self.width] = self.date
            bars, is_good = self._convert(rows)
            self._count(rows, is_good)
            if not is_good.all():
                self._refuse_reordered_header(rows[~is_good])
            for role, index in {"volume": self.columns.get("volume"), **self.extras}.items():
                self._refuse_unreadable(rows, index, is_good & np.isnan(bars.values[role]))
            if is_good.any():
                bars = bars.take(is_good)
                bars.values["volume"] = np.nan_to_num(bars.values["volume"], posinf=0).clip(0)
                if rows is self.first_chunk:
                    self._inspect_first_chunk(rows if is_good.all() else rows[is_good], bars)
                yield bars
        report = self.report
        names = sum(map(bool, self.header[1:])) + 1
        is_short = self.header and not self.header[-1] and is_number(str(self.first_chunk.iloc[0, self.width - 1]))
        require(
            report.bad_rows < report.rows and report.bad_rows <= max(2, _MAX_BAD_SHARE * report.rows),
            f"{report.bad_rows:,} of the {report.rows:,} rows of {report.name} are no bars, such as: "
            f"{report.first_bad_row}. "
            + (f"Its header has {names} names over {self.width} fields. " if is_short else "")
            + (
                f"{report.off_scale_rows:,} have prices in another unit than the rest. "
                if report.off_scale_rows
                else ""
            )
            + "A bar has a time (whose zone is an offset, not a name), and prices above 0 with "
            "high on top and low at the bottom. Check --columns, --date_order and --decimal.",
        )

    def _convert(self, rows: pd.DataFrame) -> tuple[Bars, np.ndarray]:
        """Returns a bar for each row, and marks (rows,) those that are good."""
        values = self._values(rows)
        ticker, names = self._tickers(rows)
        written = times.parse(*self._time_cells(rows), self.day_first, self.table.name)
        time = written.moments(self.options.timezone)
        is_good = has_valid_prices(values) & np.array([name != "" for name in names])[ticker]
        if rows is self.first_chunk and not self.has_first_rules:
            self.report.is_daily = written.are_daily(ticker, is_good, if_unclear=self.follows_daily)
        if self.report.is_daily:
            time = written.dates(self.options.timezone)
            # A single one is a live quote.
            self.report.has_doubtful_dates |= (
                int((written.has_zone & (written.clock % DAY_MS != 0) & is_good).sum()) > 1
            )
        is_good &= time != times.MISSING
        if rows is self.first_chunk and not written.has_zone[is_good][:1].all():
            self.report.assumed_zone = self.options.timezone
        if not self.has_first_rules and is_good.any():
            if rows is self.first_chunk and "ticker" not in self.columns:
                for index in self._unused_columns():
                    check_identifier(rows[index][is_good], self._label(index), time[is_good], self.table.name)
            good_values = {role: values[role][is_good] for role in PRICES}
            off_scale = np.flatnonzero(is_good)[is_off_scale(good_values, ticker[is_good], time[is_good])]
            self.report.off_scale_rows += len(off_scale)
            is_good[off_scale] = False
        is_adjusted = self.options.adjusted or "adjusted_close" in self.columns
        return Bars(names, ticker, time, values, frozenset(names if is_adjusted else ())), is_good

    def _unused_columns(self) -> list[int]:
        used = {*self.columns.values(), *self.extras.values()}
        return [index for index in range(self.width) if index not in used]

    def _time_cells(self, rows: pd.DataFrame) -> tuple[pd.Series, pd.Series | None]:
        """Returns the column of timestamps, and that of clock times if the table has one."""
        return rows[self.columns["timestamp"]], rows[self.columns["time"]] if "time" in self.columns else None

    def _numbers(self, rows: pd.DataFrame, role: str) -> np.ndarray:
        return cells.numbers(rows[self.columns[role]], self.decimal)

    def _values(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        values = {role: self._numbers(rows, role) for role in PRICES}
        if "adjusted_close" in self.columns:
            adjusted = self._numbers(rows, "adjusted_close")
            self.report.unadjusted_rows += int((has_valid_prices(values) & ~(adjusted > 0)).sum())
            with np.errstate(all="ignore"):
                factor = adjusted / values["close"]
                values = {role: prices * factor for role, prices in values.items()} | {"close": adjusted}
        values = {role: prices * (self.options.price_scale or 1) for role, prices in values.items()}
        values["volume"] = self._numbers(rows, "volume") if "volume" in self.columns else np.zeros(len(rows))
        return values | {name: cells.numbers(rows[index], self.decimal) for name, index in self.extras.items()}

    def _tickers(self, rows: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
        """Returns each row's index (rows,) into the tickers' names, and those names."""
        if "ticker" not in self.columns:
            return np.zeros(len(rows), np.int32), [self.default_ticker]
        codes, names = pd.factorize(cells.as_text(rows[self.columns["ticker"]]))
        return codes.astype(np.int32), names.tolist()

    def _count(self, rows: pd.DataFrame, is_good: np.ndarray) -> None:
        self.report.rows += len(rows)
        self.report.bad_rows += int((~is_good).sum())
        if not is_good.all() and not self.report.first_bad_row:
            text = " | ".join(map(str, rows.iloc[int(is_good.argmin()), : self.width])).strip(" |")
            self.report.first_bad_row = text[:120] or "one with too many cells"

    def _refuse_reordered_header(self, bad_rows: pd.DataFrame) -> None:
        """Refuses two files that were concatenated with their prices in different columns."""
        if not self.header:
            return
        name_by_index = {self.columns[role]: self.header[self.columns[role]].casefold() for role in PRICES}
        for index, own in name_by_index.items():
            found = {cell.casefold() for cell in cells.as_text(bad_rows[index]).unique()}
            require(
                found.isdisjoint(set(name_by_index.values()) - {own}),
                f"{self.table.name} has a second header, in another order. Split the file there.",
            )

    def _refuse_unreadable(self, rows: pd.DataFrame, index: int | None, is_missing: np.ndarray) -> None:
        """Refuses a volume or extra column in which many cells are filled and yet did not parse."""
        if index is None or not is_missing.any():
            return
        is_volume = index == self.columns.get("volume")
        unread = cells.as_text(rows[index][is_missing])
        unread = unread[unread.str.contains(r"\d" if is_volume else r"(?i)^(?!(?:|-|nan?|n/a|null|none)$)")]
        if len(unread) > _MAX_BAD_SHARE * len(rows):
            kind = "volumes" if is_volume else f"cells of {self._label(index)}"
            raise UserError(
                f"In {self.table.name}, {kind} such as {unread.iloc[0]} are no numbers. Mend or drop that column."
            )

    def _inspect_first_chunk(self, good_rows: pd.DataFrame, bars: Bars) -> None:
        """Reports the bar size, and refuses prices that parse well but are probably wrong."""
        if "volume" not in self.columns:
            unused = [index for index in self._unused_columns() if is_number(str(good_rows.iloc[0, index]))]
            self.report.unused_numbers = [
                self._label(index) for index in unused if not self.header or self.header[index]
            ]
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
