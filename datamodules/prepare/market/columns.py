"""Finds each column's role in a table of bars: by its name where there is a header, and by its values where not."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from ....core.errors import UserError, require
from ...market.bars import PRICES
from ..tables import Table, is_number
from .cells import as_text, numbers
from .names import FIRST_SYNONYMS, SYNONYMS, VAGUE_TICKER_NAMES, Synonyms, normalized

_HOW_TO_MAP = "Name them with --columns timestamp=NAME,open=NAME,high=NAME,low=NAME,close=NAME,volume=NAME"
_ROWS_SAMPLED = 5
_TICKER = re.compile(r"[\^A-Za-z][\w./=^-]*")
#: Matches a name such as Volume BTC or Trade Volume, but not that of a part of the volume or of its worth.
_ANY_VOLUME = re.compile(r"(?!.*(quote|taker|buy|sell|avg|average|weighted|ratio|change|usd$)).*volume.*")


def _filled_cells(row: list[str]) -> int:
    return sum(map(bool, row))


def _typical_row(rows: pd.DataFrame) -> list[str]:
    """Returns the cells of the first row that has as many numbers as any near the top, since some may be bad."""
    top = rows[:_ROWS_SAMPLED].to_numpy(object, na_value="")
    return max(([str(cell).strip() for cell in row] for row in top), key=lambda row: sum(map(is_number, row)))


def column_names(table: Table, rows: pd.DataFrame, synonyms: Synonyms) -> list[str]:
    """Returns a name for each column, from the header row with the most known names; or [] if there is no header."""
    width = rows.shape[1]
    known = {name for names in synonyms.values() for name in names}
    enough = 4 if sum(map(is_number, _typical_row(rows))) >= 4 else 2
    candidates = [row for row in table.headers if _filled_cells(row) >= enough or normalized(row[0]) in known]
    padded = [(row + [""] * width)[:width] for row in candidates]
    if not any(_filled_cells(row) >= enough for row in padded):
        return []
    # On a tie, the row nearest to the data wins.
    best = max(reversed(padded), key=lambda row: (len(set(map(normalized, row)) & known), _filled_cells(row)))
    # pandas writes the name of the index, such as Datetime, in a row of its own below a header of several rows.
    index_names = [row[0] for row in padded[padded.index(best) + 1 :] if normalized(row[0]) in synonyms["timestamp"]]
    return _with_missing_name([index_names[0] if index_names else best[0], *best[1:]], rows)


def _with_missing_name(names: list[str], rows: pd.DataFrame) -> list[str]:
    """Mends a header that is one name short: of the clock beside the date, or of the dates, as R writes them."""
    if names[-1] or not all(names[:-1]) or len(names) < 3:
        return names
    roles = {normalized(name): index for index, name in enumerate(names[:-1])}
    dates = [roles[name] for name in SYNONYMS["timestamp"] if name in roles]
    if not dates and not is_number(str(rows.iloc[0, 0])) and normalized(names[0]) in SYNONYMS["open"]:
        return ["", *names[:-1]]
    if len(dates) == 1 and ":" in str(rows.iloc[0, dates[0] + 1]) and is_clock(rows[dates[0] + 1]):
        following = normalized(names[dates[0] + 1])
        if any(following in SYNONYMS[role] for role in (*PRICES, "volume")):
            return [*names[: dates[0] + 1], "time", *names[dates[0] + 1 : -1]]
    return names


def find_columns(
    names: list[str], rows: pd.DataFrame, given: Mapping[str, str], synonyms: Synonyms, source: str
) -> dict[str, int]:
    """Returns the index of the column for each role that the table has.

    Args:
        names: Its header, if it has one.
        rows: Its first chunk of data.
        given: The roles that the user has assigned, each to a column's name or number.
        synonyms: The names to know.
        source: The table's name.
    """
    columns = {role: index_of(name, names, rows.shape[1], source) for role, name in given.items()}
    if not names:
        return columns if {"timestamp", *PRICES} <= set(columns) else _columns_by_values(rows, source) | columns
    _add_columns_by_name(columns, names, rows, synonyms, source)
    if "time" in columns:
        _resolve_time_column(columns, names, rows, given, source)
    return columns


def require_roles(columns: dict[str, int], names: list[str], rows: pd.DataFrame, source: str) -> None:
    """Refuses a table that lacks a time or a price. One whose only price is its close gets that for all four."""
    if "close" not in columns and "adjusted_close" in columns and columns.keys().isdisjoint(PRICES):
        columns["close"] = columns["adjusted_close"]
    if columns.keys() & set(PRICES) == {"close"} and not _has_other_prices(columns, rows):
        columns.update(dict.fromkeys(PRICES, columns["close"]))
    missing = [role for role in ("timestamp", *PRICES) if role not in columns]
    require(not missing, f"{source} has no column for {', '.join(missing)} among {', '.join(names)}. {_HOW_TO_MAP}.")


def _has_other_prices(columns: dict[str, int], rows: pd.DataFrame) -> bool:
    """Returns whether three unknown columns lie near the close, as an open, a high and a low would."""
    unused = [index for index in rows if index not in columns.values()]
    if len(unused) < 3:
        return False
    decimal = "," if re.search(r",\d\d?$", str(rows.iloc[0, columns["close"]])) else "."
    close = numbers(rows[columns["close"]], decimal)
    return sum(np.mean(np.abs(numbers(rows[index], decimal) - close) < 0.1 * close) > 0.5 for index in unused) >= 3


def index_of(name: str, names: list[str], width: int, source: str, option: str = "columns") -> int:
    """Returns the index of the column that the user means by a name, or by a number from 1."""
    folded = [header.casefold() for header in names]
    if name.casefold() in folded:
        return folded.index(name.casefold())
    if name.isdigit() and 1 <= int(name) <= width:
        return int(name) - 1
    raise UserError(f"--{option} names {name}, and {source} has only: {', '.join(names) or f'columns 1 to {width}'}.")


def _add_columns_by_name(
    columns: dict[str, int], names: list[str], rows: pd.DataFrame, synonyms: Synonyms, source: str
) -> None:
    """Gives each role that is not yet in ``columns`` the free column with its best synonym."""
    plain = [normalized(name) for name in names]
    for role, wanted in synonyms.items():
        if role in columns:
            continue
        free = [index for index in range(len(names)) if index not in columns.values()]
        matches = [index for synonym in wanted for index in free if plain[index] == synonym]
        if role == "ticker":
            matches = [index for index in matches if _has_tickers(plain[index], rows[index])]
        if role == "volume" and not matches and synonyms is SYNONYMS:
            matches = [index for index in free if _ANY_VOLUME.fullmatch(plain[index])]
        if role == "volume" and len(matches) > 1:
            # MetaTrader has a VOL of zeros beside the real one.
            matches = [index for index in matches if as_text(rows[index]).str.contains("[1-9]").any()] or matches
        if matches:
            best = matches[0]
            require(
                plain.count(plain[best]) == 1,
                f"{source} has several columns named {names[best]}. Save one ticker a file, or a ticker "
                f"column, or choose by number with --columns {role}={best + 1}.",
            )
            columns[role] = best
    # pandas writes an index that has no name as a first column with an empty header.
    if "timestamp" not in columns and not plain[0]:
        columns["timestamp"] = 0


def _has_tickers(name: str, column: pd.Series) -> bool:
    if name in FIRST_SYNONYMS["ticker"]:
        return True
    text = as_text(column)
    return bool((text != "").mean() > 0.9) and (name not in VAGUE_TICKER_NAMES or text.nunique() > 1)


def _resolve_time_column(
    columns: dict[str, int], names: list[str], rows: pd.DataFrame, given: Mapping[str, str], source: str
) -> None:
    """Keeps ``time`` in ``columns`` only if it is the clock that a column of dates lacks."""
    if "time" in given or is_clock(rows[columns["time"]]):
        if "timestamp" in columns and _includes_clock(rows[columns["timestamp"]]):
            del columns["time"]
        return
    # It is no clock, so it holds whole times, which are better than a column of dates.
    whole_times = columns.pop("time")
    if "timestamp" not in columns:
        columns["timestamp"] = whole_times
    elif "timestamp" not in given and normalized(names[columns["timestamp"]]) in ("date", "day"):
        require(
            not as_text(rows[whole_times]).str.fullmatch(r"\d{7,9}").any(),
            f"In {source}, {names[whole_times]} is neither a clock nor an epoch. Save it as 09:30:00.",
        )
        columns["timestamp"] = whole_times


def is_clock(column: pd.Series) -> bool:
    """Returns whether most cells are times of day, such as 9:30, 9:30:00 AM or 093000."""
    return as_text(column).str.fullmatch(r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?|\d{1,6}").mean() > 0.5


def _includes_clock(column: pd.Series) -> bool:
    """Returns whether any cell is an epoch, or has a time of day other than midnight."""
    text = as_text(column).str.replace(r"[ T]0?0:00(?::00)?.*$", "", regex=True)
    return bool(text.str.contains(r"\d:\d|\d{9}").any())


def _columns_by_values(rows: pd.DataFrame, source: str) -> dict[str, int]:
    """Finds the roles in a table with no header: perhaps a ticker, the time, four prices, and perhaps a volume."""
    first_row = _typical_row(rows)
    columns = {}
    if tickers := [index for index, cell in enumerate(first_row[:3]) if _TICKER.fullmatch(cell)]:
        columns["ticker"] = tickers[0]
    free = [index for index in range(len(first_row)) if index not in columns.values()]
    columns["timestamp"] = free.pop(0)
    if len(free) > 4:
        date, following = first_row[columns["timestamp"]], first_row[free[0]]
        looks_like_clock = ":" in following or (len(date) == 8 and len(following) in (4, 6))
        if looks_like_clock and is_clock(rows[free[0]]):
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
