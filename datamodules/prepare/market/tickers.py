"""Finds what a file's path says about its bars, and notices different tickers that would be taken for one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from ....core.errors import require
from ....core.messages import warn
from ..tables import Table
from .cells import as_text
from .names import normalized

#: Matches the parts of a file's name that give a bar size (5min, M5), a date, or the kind of data.
_NOT_A_TICKER = re.compile(r"\d+[a-z]{1,6}|[mhdw]\d{1,2}|(19|20)\d\d(\d\d){0,2}|\d\d|daily|ohlcv?|data", re.IGNORECASE)
#: Matches a name that any ticker's file may have, such as HistoricalQuotes.
_GENERIC = re.compile(
    r"(historical|history|quotes?|prices?|data|daily|weekly|minutes?|intraday|stocks?|bars|candles|klines|ohlcv?"
    r"|download|export|table|chart|eod|part\d*|[-_ ])+",
    re.IGNORECASE,
)
_PARTITION = re.compile(r"(?:ticker|symbol)=(.+)", re.IGNORECASE)
#: Matches a name for a year, a month, a day or a bar size.
_PERIOD = re.compile(
    r"(year|month|day|date)=.*|(19|20)\d\d([-_.]?q?\d\d?){0,2}|\d\d?|daily"
    r"|\d+(s|m|mins?|minutes?|h|hours?|d|days?|w|wk|mo)|m1|m5|m15|m30|h1|h4|d1",
    re.IGNORECASE,
)
_IDENTIFIER = r"[A-Z0-9^][A-Z0-9./:=^_-]{0,19}"
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
#: The spellings of a date in a file's name, each with one that :mod:`.cells` reads.
_DATES = (
    (r"((?:19|20)\d\d)[-_.]?(0[1-9]|1[0-2])[-_.]?([0-2]\d|3[01])", r"\1-\2-\3"),
    (rf"(\d\d?)[-_. ]?({_MONTH})[a-z]*[-_. ]?((?:19|20)\d\d)", r"\1 \2 \3"),
    (r"([0-3]\d)[-_.]?([0-3]\d)[-_.]?((?:19|20)\d\d)", r"\1/\2/\3"),
)


def _stem(path: str) -> str:
    stem = re.sub(r"(\.(csv|tsv|txt|parquet|gz|zip))+$", "", PurePosixPath(path).name, flags=re.IGNORECASE)
    # A browser names a second download "AAPL (1).csv".
    return re.sub(r" ?\(\d+\)$", "", stem)


def _parts(path: str) -> list[str]:
    return [part for part in re.split(r"[_\s,]+|-(?=\d)", _stem(path)) if part]


def _words(path: str) -> list[str]:
    return [part for part in _parts(path) if not _NOT_A_TICKER.fullmatch(part)]


def _is_generic(path: str) -> bool:
    return all(_GENERIC.fullmatch(part) or _PERIOD.fullmatch(part) for part in _parts(path))


def _in_name(path: str) -> str:
    words = _words(path) or _parts(path)[:1]
    return "_".join([word for word in words if word.isupper()] or words).upper()


def _folder(path: str) -> str:
    """Returns the nearest folder whose name is no year, date or bar size."""
    names = (folder.name for folder in PurePosixPath(path).parents)
    return next((name for name in names if not _PERIOD.fullmatch(name)), "")


def _is_code(name: str) -> bool:
    """Returns whether a folder is named like a ticker: in capitals, or as a number such as 600000."""
    return (_stem(name).isupper() or bool(re.fullmatch(r"\d{4,6}", name))) and not _is_generic(name)


def ticker_of(table: Table, first_time: str, reads_folders: bool) -> str:
    """Names the ticker of a table with no ticker column: from a header row, the file's name, or else its folder's."""
    for label, *cells in table.headers:
        values = set(filter(None, cells))
        if normalized(label) in ("ticker", "symbol") and len(values) == 1:
            return values.pop()
    if reads_folders:
        folder = _folder(table.name)
        if partition := _PARTITION.fullmatch(folder):
            return partition[1]
        # 2002.csv may hold a year or a ticker.
        stem = _stem(table.name)
        is_number = re.fullmatch(r"\d{1,6}", stem) and stem[:4] not in first_time
        if _is_generic(table.name) and _is_code(folder) and not is_number:
            return _in_name(folder)
    return _in_name(table.name)


def date_in_name(path: str, date_order: str | None) -> str | None:
    """Returns the one date in a file's name. Six digits count as a date only with a ``date_order``."""
    short = [(r"(\d\d)(\d\d)(\d\d)", r"\1/\2/\3")] if date_order else []
    for pattern, spelling in (*_DATES, *short):
        found = list(re.finditer(rf"(?<!\d){pattern}(?!\d)", _stem(path), re.IGNORECASE))
        if found:
            return found[0].expand(spelling) if len(found) == 1 else None
    return None


def check_files_of_one_name(tickers: Mapping[str, str]) -> None:
    """Takes the ticker that each file got from its path. Refuses or names those that may be of different stocks."""
    paths_by_ticker = defaultdict(list)
    for path, ticker in tickers.items():
        if ticker == _in_name(path):
            paths_by_ticker[ticker].append(path)
    doubtful = []
    for ticker, paths in paths_by_ticker.items():
        by_folder = {_folder(path): path for path in paths if not path.lower().rpartition("/")[0].endswith(".zip")}
        examples = " and ".join([*by_folder.values()][:2] if len(by_folder) > 1 else paths[:2])
        says_nothing = _is_generic(paths[0]) or (all(map(_is_code, by_folder)) and ticker not in _stem(paths[0]))
        require(
            len(by_folder) < 2 or not says_nothing,
            f"{examples} would be one ticker, {ticker}. Name each file after its ticker, as in AAPL.csv. "
            "If they are of one, give --ticker NAME.",
        )
        if len(by_folder) > 1 or (len(paths) > 1 and _is_generic(paths[0])):
            doubtful.append(f"{examples} are taken as one ticker, {ticker}.")
    if doubtful:
        others = f" So are the files of {len(doubtful) - 1:,} more tickers." if len(doubtful) > 1 else ""
        warn(f"{doubtful[0]}{others} If they are not, name each file after its own.")


def check_identifier(column: pd.Series, label: str, time: np.ndarray, source: str) -> None:
    """Refuses or names an unused column that seems to tell the tickers of a table apart."""
    text = as_text(column)
    codes, values = pd.factorize(text)
    if len(values) < 2 or (text == "").mean() > 0.5:
        return
    is_few = len(values) <= len(text) / 2
    is_named = values.str.contains(r"[^\W\d_]{2}|^[A-Za-z]$").all()
    if not (is_named or (is_few and values.str.fullmatch(r"\d+(\.0)?").all())):
        return
    advice = f"{source} has a column {label} with values such as {values[0]} and {values[1]}"
    repeated = len(time) - len(np.unique(time))
    if repeated > 2:
        still_repeated = pd.DataFrame({"code": codes, "time": time}).duplicated().sum()
        require(
            still_repeated > repeated / 10,
            f"{advice}, which tell bars of the same time apart. Give --columns ticker={label}.",
        )
    # A year, a quarter or a weekday is no identifier.
    is_in_runs = np.count_nonzero(np.diff(codes)) == len(values) - 1
    is_period = values.str.fullmatch(rf"\d{{1,3}}|(19|20)\d\d.*|Q\d|(?i:{_MONTH})[a-z]*").all()
    if is_few and is_in_runs and not is_period and values.str.upper().str.fullmatch(_IDENTIFIER).all():
        warn(f"{advice}, and is taken as one ticker. If those are tickers, give --columns ticker={label}.")


def warn_of_letter_case(tickers: Iterable[str]) -> None:
    spellings = defaultdict(list)
    for ticker in tickers:
        spellings[ticker.casefold()].append(ticker)
    if pairs := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        more = f"; and {len(pairs) - 5:,} more" if len(pairs) > 5 else ""
        warn(
            f"Tickers that differ only in letter case are kept apart, as share classes may: {'; '.join(pairs[:5])}"
            f"{more}. If they are one, spell them alike."
        )
