"""Which column of a table is which: by its name where there is a header, and by its values where there is none."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from ....core.errors import UserError, require
from ..tables import Table, is_number
from .cells import as_text, numbers

PRICES = ("open", "high", "low", "close")
#: In order of preference, without case, spaces or punctuation.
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
_HOW_TO_MAP = "Name them with --columns timestamp=NAME,open=NAME,high=NAME,low=NAME,close=NAME,volume=NAME"
_NOT_A_TICKER = re.compile(r"\d+[a-z]{1,6}|[mhdw]\d{1,2}|(19|20)\d\d(\d\d){0,2}|\d\d|daily|ohlcv?|data", re.IGNORECASE)


def _plain(name: str) -> str:
    """`<OPEN>`, `1. open` and `Open (USD)` are all open."""
    return re.sub(r"[\W_]", "", re.sub(r"^\d+\. |(?<=\w) ?[(\[].*[)\]]$", "", name.strip())).lower()


def column_names(table: Table, width: int) -> list[str]:
    """The header row with the most known names, with the rows below it filling in the name of the time column."""
    known = {name for names in SYNONYMS.values() for name in names}
    rows = [
        (row + [""] * width)[:width] for row in table.headers if sum(map(bool, row)) >= 4 or _plain(row[0]) in known
    ]
    if not any(sum(map(bool, row)) >= 4 for row in rows):
        return []
    best = max(reversed(rows), key=lambda row: (len({_plain(cell) for cell in row} & known), sum(map(bool, row))))
    index_names = [row[0] for row in rows[rows.index(best) + 1 :] if _plain(row[0]) in SYNONYMS["timestamp"]]
    return [index_names[0] if index_names else best[0], *best[1:]]


def find_columns(table: Table, rows: pd.DataFrame, given: Mapping[str, str]) -> dict[str, int]:
    """The number of the column for each role that the table has."""
    names = column_names(table, rows.shape[1])
    found = {role: _named(table.name, names, rows.shape[1], name) for role, name in given.items()}
    if not names:
        return found if {"timestamp", *PRICES} <= set(found) else _by_values(table.name, rows) | found
    plain = [_plain(name) for name in names]
    for role, synonyms in SYNONYMS.items():
        matches = [
            n for synonym in synonyms for n, name in enumerate(plain) if name == synonym and n not in found.values()
        ]
        if role == "volume":
            # MetaTrader has a VOL of zeros beside the real one.
            matches = [n for n in matches if as_text(rows[n]).str.contains("[1-9]").any()] or matches
        if matches and role not in found:
            require(
                plain.count(plain[matches[0]]) == 1,
                f"{table.name} has several columns named {names[matches[0]]}. Save one ticker a file, or a ticker "
                f"column, or choose by number with --columns {role}={matches[0] + 1}.",
            )
            found[role] = matches[0]
    if "timestamp" not in found and not plain[0]:
        found["timestamp"] = 0
    if "time" in found and "time" not in given and not _is_clock(rows[found["time"]]):
        whole_time = found.pop("time")
        if "timestamp" not in given and plain[found["timestamp"]] in ("date", "day"):
            require(
                not as_text(rows[whole_time]).str.fullmatch(r"\d{7,9}").any(),
                f"In {table.name}, {names[whole_time]} is neither a clock nor an epoch. Save it as 09:30:00.",
            )
            found["timestamp"] = whole_time
    elif "time" in found and "timestamp" in found and _has_clock(rows[found["timestamp"]]):
        del found["time"]
    missing = [role for role in ("timestamp", *PRICES) if role not in found]
    require(
        not missing, f"{table.name} has no column for {', '.join(missing)} among {', '.join(names)}. {_HOW_TO_MAP}."
    )
    return found


def _named(source: str, names: list[str], width: int, name: str) -> int:
    matches = [number for number, own in enumerate(names) if own.casefold() == name.casefold()]
    if matches:
        return matches[0]
    if name.isdigit() and 1 <= int(name) <= width:
        return int(name) - 1
    raise UserError(f"--columns names {name}, and {source} has only: {', '.join(names) or f'columns 1 to {width}'}.")


def _is_clock(column: pd.Series) -> bool:
    return as_text(column).str.fullmatch(r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?|\d{1,6}").mean() > 0.5


def _has_clock(column: pd.Series) -> bool:
    """Whether these are whole times, and not dates alone."""
    text = as_text(column).str.replace(r"[ T]0?0:00(?::00)?.*$", "", regex=True)
    return bool(text.str.contains(r"\d:\d|\d{9}").any())


def _by_values(source: str, rows: pd.DataFrame) -> dict[str, int]:
    """Time, a ticker if there is text, then four prices and a volume. The prices' order is checked, not assumed."""
    refusal = f"{source} has no header, and its columns are not plain to see. {_HOW_TO_MAP}, counting columns from 1."
    first = {number: as_text(rows[number]).iloc[0] for number in rows}
    found = {}
    if words := [n for n, cell in first.items() if re.fullmatch(r"[\^A-Za-z][\w./=^-]*", cell) and n < 3]:
        found["ticker"] = words[0]
    rest = [number for number in first if number not in found.values()]
    found["timestamp"] = rest.pop(0)
    has_clock = rest and (
        ":" in first[rest[0]] or (len(first[found["timestamp"]]) == 8 and len(first[rest[0]]) in (4, 6))
    )
    if has_clock and _is_clock(rows[rest[0]]) and len(rest) > 4:
        found["time"] = rest.pop(0)
    rest = [number for number in rest if is_number(first[number])]
    require(len(rest) >= 4, refusal)
    mark = "," if any(re.search(r",\d+$", first[number]) for number in rest[:4]) else "."
    prices = np.stack([numbers(rows[number], mark) for number in rest[:4]], axis=1)
    prices = prices[np.isfinite(prices).all(1)]
    require(len(prices) and np.median(prices.max(1) - 2 * prices.min(1)) < 0, refusal)
    is_top, is_bottom = (prices == prices.max(1)[:, None]).mean(0), (prices == prices.min(1)[:, None]).mean(0)
    # On a tie the usual order wins.
    high = max((1, 0, 2, 3), key=lambda place: is_top[place])
    low = max((place for place in (2, 0, 1, 3) if place != high), key=lambda place: is_bottom[place])
    require(min(is_top[high], is_bottom[low]) > 0.95, refusal)
    opening, closing = (place for place in range(4) if place not in (high, low))
    found |= {role: rest[place] for role, place in zip(PRICES, (opening, high, low, closing), strict=True)}
    return found | ({"volume": rest[4]} if len(rest) > 4 else {})


def ticker_of(table: Table) -> str:
    """For a table with no ticker column: a header row's, else the capitals in the file's name, else all its words."""
    for row in table.headers:
        if _plain(row[0]) in ("ticker", "symbol") and len(set(filter(None, row[1:]))) == 1:
            return next(filter(None, row[1:]))
    stem = re.sub(r"(\.(csv|tsv|txt|parquet|gz))+$", "", PurePosixPath(table.name).name, flags=re.IGNORECASE)
    parts = [part for part in re.split(r"[_\s,]+|-(?=\d)", re.sub(r" ?\(\d+\)$", "", stem)) if part]
    words = [part for part in parts if not _NOT_A_TICKER.fullmatch(part)] or parts[:1]
    return "_".join([word for word in words if word.isupper()] or words).upper()
