"""People's files of price bars, as tables in the shards' layout."""

import zoneinfo
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from ....core.errors import UserError, require, require_positive
from ...market.bars import Bars, merge, unsorted_bars
from ..sources import text_encoding
from ..tables import Table, errors_named, open_tables
from . import cells
from .columns import PRICES, SYNONYMS, column_names, find_columns, ticker_of

# Past this share the file has been misunderstood, or is not what the user thinks it is.
_MOST_BAD_ROWS = 0.2
_FIXED_POINT_PRICE = 1e8
_PRICE_TOLERANCE = 1.001


@dataclass
class ReadOptions:
    """How to read files of bars, where they leave it open.

    Args:
        ticker: The ticker of a file that has no ticker column; by default from its name.
        timezone: The zone of times that name none, such as America/New_York.
        date_order: dmy or mdy, for dates such as 01/02/2024.
        decimal: The decimal mark.
        price_scale: Multiply prices by this, for files that hold them as scaled whole numbers.
        columns: Which column is which, by name or by number from 1: ``"timestamp=DATA,close=5"``, or a dict.
        encoding: Encoding of text files.
    """

    ticker: str | None = None
    timezone: str = "UTC"
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None
    price_scale: float | None = None
    columns: str | Mapping[str, str] | None = None
    encoding: str = "utf-8"
    roles: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        require(self.date_order in (None, "dmy", "mdy"), "--date_order must be dmy or mdy.")
        require(self.decimal in (None, ".", ","), "--decimal must be a point or a comma.")
        require_positive("", price_scale=self.price_scale)
        try:
            zoneinfo.ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError) as error:
            raise UserError(f"--timezone {self.timezone} is unknown. Name one such as America/New_York.") from error
        text_encoding(self.encoding)
        given = self.columns or {}
        pairs = [pair.partition("=")[::2] for pair in given.split(",")] if isinstance(given, str) else given.items()
        self.roles = {role.strip().lower(): str(name).strip() for role, name in pairs}
        require(
            set(self.roles) <= set(SYNONYMS) and all(self.roles.values()),
            f"--columns must be ROLE=NAME pairs between commas. The roles are {', '.join(SYNONYMS)}.",
        )


@dataclass
class Understood:
    """What was made of one table."""

    name: str
    columns: dict[str, str] = field(default_factory=dict)
    rows: int = 0
    bad_rows: int = 0
    first_bad_row: str = ""
    bar_ms: int | None = None
    #: The zone that its times were taken to be in, if they name none.
    assumed_zone: str | None = None


def read_bars(name: str, options: ReadOptions, report: list[Understood]) -> Iterator[Bars]:
    """A file's usable bars, in unsorted chunks. Each of its tables adds an entry to ``report``."""
    with errors_named(name, options.encoding):
        for table in open_tables(name, options.encoding):
            report.append(Understood(table.name))
            yield from _read_table(table, options, report[-1])


def _read_table(table: Table, options: ReadOptions, seen: Understood) -> Iterator[Bars]:
    first = next(table.chunks, None)
    if first is None:
        raise UserError(f"{table.name} has no rows.")
    found, names = find_columns(table, first, options.roles), column_names(table, first.shape[1])
    seen.columns = {role: (names and names[number]) or f"column {number + 1}" for role, number in found.items()}
    require(
        not (options.ticker and "ticker" in found and cells.as_text(first[found["ticker"]]).nunique() > 1),
        f"{table.name} has a column of several tickers. Leave --ticker out.",
    )
    if options.ticker:
        found.pop("ticker", None)
    ticker = options.ticker or ticker_of(table)
    if "ticker" not in found:
        seen.columns["ticker"] = f"{ticker} ({'--ticker' if options.ticker else 'no column'})"
    decimal = options.decimal or cells.decimal_mark([first[found[role]] for role in PRICES], table.name)
    order = options.date_order
    day_first = order == "dmy" if order else cells.day_comes_first(first[found["timestamp"]], table.name)

    for rows in chain([first], table.chunks):
        clock = rows[found["time"]] if "time" in found else None
        time = cells.times(rows[found["timestamp"]], clock, day_first, options.timezone, table.name)
        values = {role: cells.numbers(rows[found[role]], decimal) * (options.price_scale or 1) for role in PRICES}
        values["volume"] = cells.numbers(rows[found["volume"]], decimal) if "volume" in found else np.zeros(len(rows))
        tickers = cells.as_text(rows[found["ticker"]]) if "ticker" in found else pd.Series(ticker, rows.index)
        good = _is_a_bar(values) & time.notna().to_numpy() & (tickers != "").to_numpy(bool)
        seen.rows, seen.bad_rows = seen.rows + len(rows), seen.bad_rows + int((~good).sum())
        _check_rest(rows, good, values["volume"], found, names, table.name)
        if not good.all() and not seen.first_bad_row:
            seen.first_bad_row = (
                " | ".join(map(str, rows[~good].iloc[0])).strip(" |")[:120] or "one with too many cells"
            )
        if good.any():
            columns = {"timestamp": time, "ticker": pa.array(tickers, pa.string()), **values}
            bars = unsorted_bars(pa.table(columns).filter(good))
            if rows is first:
                sample = rows[good].iloc[:1]
                names_zone = cells.name_their_zone(sample[found["timestamp"]], sample.get(found.get("time")), day_first)
                seen.assumed_zone = None if names_zone else options.timezone
                seen.bar_ms = _check_sample(merge([bars.take(slice(None))]), table.name, options, bool(names))
            yield bars
    require(
        seen.bad_rows < seen.rows and seen.bad_rows <= max(2, _MOST_BAD_ROWS * seen.rows),
        f"{seen.bad_rows:,} of the {seen.rows:,} rows of {table.name} are no bars, such as: {seen.first_bad_row}. "
        "A bar has a time (whose zone is an offset, not a name), and prices above 0 with high on top and low at the "
        "bottom. Check --columns, --date_order and --decimal.",
    )


def _check_rest(
    rows: pd.DataFrame, good: np.ndarray, volumes: np.ndarray, found: dict[str, int], names: list[str], source: str
) -> None:
    """Refuse what dropping a few bad rows would not mend."""
    if names:
        roles = {names[found[role]].casefold(): role for role in PRICES}
        for role in PRICES:
            named = set(cells.as_text(rows[found[role]][~good]).str.casefold().map(roles).dropna())
            require(named <= {role}, f"{source} has a second header, in another order. Split the file there.")
    if "volume" in found:
        unread = cells.as_text(rows[found["volume"]][good & np.isnan(volumes)])
        unread = unread[unread.str.contains(r"\d")]
        if len(unread) > _MOST_BAD_ROWS * len(rows):
            raise UserError(f"In {source}, volumes such as {unread.iloc[0]} are no numbers. Mend or drop that column.")


def _is_a_bar(values: dict[str, np.ndarray]) -> np.ndarray:
    prices = np.stack([values[role] for role in PRICES])
    in_order = (prices.max(0) <= values["high"] * _PRICE_TOLERANCE) & (
        values["low"] <= prices.min(0) * _PRICE_TOLERANCE
    )
    return in_order & (prices > 0).all(0) & np.isfinite(prices).all(0)


def _check_sample(bars: Bars, source: str, options: ReadOptions, has_header: bool) -> int | None:
    """Refuse what reads well and is probably wrong; returns the bar size."""
    opening, closing = bars.values["open"], bars.values["close"]
    require(
        options.price_scale or np.median(closing) < _FIXED_POINT_PRICE or (closing % 1).any(),
        f"The prices in {source} are whole numbers such as {closing[0]:.0f}, which look scaled. "
        "Give --price_scale, such as 1e-9, or 1 to take them as they are.",
    )
    if not has_header and "open" not in options.roles and len(bars) > 10:
        # A bar opens near the close before it.
        as_read, swapped = (np.abs(a[1:] - b[:-1]).mean() for a, b in ((opening, closing), (closing, opening)))
        require(
            as_read <= 1.5 * swapped,
            f"{source} has no header, and its close seems to come before its open. Say which is which with "
            "--columns open=N,close=N, counting columns from 1.",
        )
    return bars.size_ms()
