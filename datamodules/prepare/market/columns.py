"""Finds each column's role in a table of bars: by its name where there is a header, and by its values where not.

A role is a key of :data:`SYNONYMS`. ``timestamp`` is a whole time or a date, and ``time`` the clock beside a date.
"""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from ....core.errors import UserError, require
from ...market.bars import PRICES
from ..tables import Table, is_number
from .cells import as_text, numbers

#: Each role's column names, in order of preference, as :func:`_normalized` spells them.
SYNONYMS = {
    "timestamp": (
        *("timestamp", "timestamps", "datetime", "opentime", "tsevent", "windowstart", "unix", "unixtime"),
        *("unixtimestamp", "epoch", "gmttime", "localtime", "timeutc", "ts", "t", "date", "tradedate"),
        *("dtyyyymmdd", "day", "time", "index", "indexlevel0"),
    ),
    "time": ("time",),
    "ticker": ("ticker", "symbol", "pair", "instrument", "sym", "code", "stock", "name"),
    "open": ("open", "openprice", "priceopen", "opening", "o", "first"),
    "high": ("high", "highprice", "pricehigh", "h", "max", "hi"),
    "low": ("low", "lowprice", "pricelow", "l", "min", "lo"),
    "close": ("close", "closeprice", "priceclose", "closelast", "closing", "c", "last", "lastprice", "price"),
    "volume": ("volume", "vol", "v", "basevolume", "totalvolume", "volumefrom", "tickvolume", "tickvol"),
}
_KNOWN_NAMES = {name for names in SYNONYMS.values() for name in names}
_REQUIRED_ROLES = ("timestamp", *PRICES)
_HOW_TO_MAP = "Name them with --columns timestamp=NAME,open=NAME,high=NAME,low=NAME,close=NAME,volume=NAME"
_TICKER = re.compile(r"[\^A-Za-z][\w./=^-]*")
#: Matches the parts of a file's name that give a bar size (5min, M5), a date, or the kind of data.
_NOT_A_TICKER = re.compile(r"\d+[a-z]{1,6}|[mhdw]\d{1,2}|(19|20)\d\d(\d\d){0,2}|\d\d|daily|ohlcv?|data", re.IGNORECASE)


def _normalized(name: str) -> str:
    """Turns `<OPEN>`, `1. open` and `Open (USD)` into open."""
    without_number_or_unit = re.sub(r"^\d+\. |(?<=\w) ?[(\[].*[)\]]$", "", name.strip())
    return re.sub(r"[\W_]", "", without_number_or_unit).lower()


def _filled_cells(row: list[str]) -> int:
    return sum(map(bool, row))


def column_names(table: Table, width: int) -> list[str]:
    """Returns the ``width`` names of the header row with the most known names, or [] if there is no header."""
    candidates = [row for row in table.headers if _filled_cells(row) >= 4 or _normalized(row[0]) in _KNOWN_NAMES]
    rows = [(row + [""] * width)[:width] for row in candidates]
    if not any(_filled_cells(row) >= 4 for row in rows):
        return []
    # On a tie, the row nearest to the data wins.
    best = max(reversed(rows), key=lambda row: (len(set(map(_normalized, row)) & _KNOWN_NAMES), _filled_cells(row)))
    # pandas writes the name of the index, such as Datetime, in a row of its own below a header of several rows.
    index_names = [row[0] for row in rows[rows.index(best) + 1 :] if _normalized(row[0]) in SYNONYMS["timestamp"]]
    return [index_names[0] if index_names else best[0], *best[1:]]


def find_columns(table: Table, rows: pd.DataFrame, given: Mapping[str, str]) -> dict[str, int]:
    """Returns the index of the column for each role that the table has.

    Args:
        table: Its header rows give the names.
        rows: Its first chunk of data.
        given: The roles that the user has assigned, each to a column's name or number.
    """
    names = column_names(table, rows.shape[1])
    columns = {role: _index_of(name, names, rows.shape[1], table.name) for role, name in given.items()}
    if not names:
        return columns if set(_REQUIRED_ROLES) <= set(columns) else _columns_by_values(rows, table.name) | columns
    _add_columns_by_name(columns, names, rows, table.name)
    if "time" in columns:
        _resolve_time_column(columns, names, rows, given, table.name)
    missing = [role for role in _REQUIRED_ROLES if role not in columns]
    require(
        not missing, f"{table.name} has no column for {', '.join(missing)} among {', '.join(names)}. {_HOW_TO_MAP}."
    )
    return columns


def _index_of(name: str, names: list[str], width: int, source: str) -> int:
    """Returns the index of the column that the user means by a name, or by a number from 1."""
    folded = [header.casefold() for header in names]
    if name.casefold() in folded:
        return folded.index(name.casefold())
    if name.isdigit() and 1 <= int(name) <= width:
        return int(name) - 1
    raise UserError(f"--columns names {name}, and {source} has only: {', '.join(names) or f'columns 1 to {width}'}.")


def _add_columns_by_name(columns: dict[str, int], names: list[str], rows: pd.DataFrame, source: str) -> None:
    """Gives each role that is not yet in ``columns`` the free column with its best synonym."""
    normalized = [_normalized(name) for name in names]
    for role, synonyms in SYNONYMS.items():
        if role in columns:
            continue
        free = [index for index in range(len(names)) if index not in columns.values()]
        matches = [index for synonym in synonyms for index in free if normalized[index] == synonym]
        if role == "volume":
            # MetaTrader has a VOL of zeros beside the real one.
            matches = [index for index in matches if as_text(rows[index]).str.contains("[1-9]").any()] or matches
        if matches:
            best = matches[0]
            require(
                normalized.count(normalized[best]) == 1,
                f"{source} has several columns named {names[best]}. Save one ticker a file, or a ticker "
                f"column, or choose by number with --columns {role}={best + 1}.",
            )
            columns[role] = best
    # pandas writes an index that has no name as a first column with an empty header.
    if "timestamp" not in columns and not normalized[0]:
        columns["timestamp"] = 0


def _resolve_time_column(
    columns: dict[str, int], names: list[str], rows: pd.DataFrame, given: Mapping[str, str], source: str
) -> None:
    """Keeps ``time`` in ``columns`` only if it is the clock that a column of dates lacks."""
    if "time" in given or _is_clock(rows[columns["time"]]):
        if "timestamp" in columns and _includes_clock(rows[columns["timestamp"]]):
            del columns["time"]
        return
    # It is no clock, so it holds whole times, which are better than a column of dates.
    whole_times = columns.pop("time")
    if "timestamp" not in given and _normalized(names[columns["timestamp"]]) in ("date", "day"):
        require(
            not as_text(rows[whole_times]).str.fullmatch(r"\d{7,9}").any(),
            f"In {source}, {names[whole_times]} is neither a clock nor an epoch. Save it as 09:30:00.",
        )
        columns["timestamp"] = whole_times


def _is_clock(column: pd.Series) -> bool:
    """Returns whether most cells are times of day, such as 9:30, 9:30:00 AM or 093000."""
    return as_text(column).str.fullmatch(r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?|\d{1,6}").mean() > 0.5


def _includes_clock(column: pd.Series) -> bool:
    """Returns whether any cell is an epoch, or has a time of day other than midnight."""
    text = as_text(column).str.replace(r"[ T]0?0:00(?::00)?.*$", "", regex=True)
    return bool(text.str.contains(r"\d:\d|\d{9}").any())


def _columns_by_values(rows: pd.DataFrame, source: str) -> dict[str, int]:
    """Finds the roles in a table with no header: perhaps a ticker, the time, four prices, and perhaps a volume."""
    first_row = [as_text(rows[index]).iloc[0] for index in rows]
    columns = {}
    if tickers := [index for index, cell in enumerate(first_row[:3]) if _TICKER.fullmatch(cell)]:
        columns["ticker"] = tickers[0]
    free = [index for index in range(len(first_row)) if index not in columns.values()]
    columns["timestamp"] = free.pop(0)
    if len(free) > 4:
        date, following = first_row[columns["timestamp"]], first_row[free[0]]
        looks_like_clock = ":" in following or (len(date) == 8 and len(following) in (4, 6))
        if looks_like_clock and _is_clock(rows[free[0]]):
            columns["time"] = free.pop(0)

    numeric = [index for index in free if is_number(first_row[index])]
    decimal = "," if any(re.search(r",\d+$", first_row[index]) for index in numeric[:4]) else "."
    order = _price_order([numbers(rows[index], decimal) for index in numeric[:4]])
    if order is None:
        raise UserError(
            f"{source} has no header, and its columns are not plain to see. {_HOW_TO_MAP}, counting columns from 1."
        )
    columns |= {role: numeric[position] for role, position in zip(PRICES, order, strict=True)}
    if len(numeric) > 4:
        columns["volume"] = numeric[4]
    return columns


def _price_order(candidates: list[np.ndarray]) -> list[int] | None:
    """Returns which of four columns are the open, high, low and close, or None if they do not behave like prices."""
    if len(candidates) < 4:
        return None
    prices = np.stack(candidates, axis=1)
    prices = prices[np.isfinite(prices).all(axis=1)]
    highest, lowest = prices.max(axis=1), prices.min(axis=1)
    # The prices of one bar are close together, which a volume among them would not be.
    if not len(prices) or np.median(highest - 2 * lowest) >= 0:
        return None
    share_highest = (prices == highest[:, None]).mean(axis=0)
    share_lowest = (prices == lowest[:, None]).mean(axis=0)
    # The usual position comes first, so that it wins a tie.
    high = max((1, 0, 2, 3), key=lambda position: share_highest[position])
    low = max((position for position in (2, 0, 1, 3) if position != high), key=lambda position: share_lowest[position])
    if min(share_highest[high], share_lowest[low]) <= 0.95:
        return None
    opening, closing = (position for position in range(4) if position not in (high, low))
    return [opening, high, low, closing]


def ticker_of(table: Table) -> str:
    """Names the ticker of a table with no ticker column, from a header row or else from the file's name."""
    for label, *cells in table.headers:
        values = set(filter(None, cells))
        if _normalized(label) in ("ticker", "symbol") and len(values) == 1:
            return values.pop()
    stem = re.sub(r"(\.(csv|tsv|txt|parquet|gz))+$", "", PurePosixPath(table.name).name, flags=re.IGNORECASE)
    # A browser names a second download "AAPL (1).csv".
    stem = re.sub(r" ?\(\d+\)$", "", stem)
    parts = [part for part in re.split(r"[_\s,]+|-(?=\d)", stem) if part]
    words = [part for part in parts if not _NOT_A_TICKER.fullmatch(part)] or parts[:1]
    capitalized = [word for word in words if word.isupper()]
    return "_".join(capitalized or words).upper()
