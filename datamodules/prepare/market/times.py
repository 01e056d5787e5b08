"""Parses columns of dates and times, however they are spelt. It refuses what could mean two things.

``source`` is the name of the file, for error messages. Times are Unix milliseconds in int64.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_datetime64_any_dtype

from ....core.errors import UserError, require
from ...market.bars import DAY_MS, Bars, merge
from .cells import all_match, as_text, with_plain_digits

#: Stands for a cell that is no time.
MISSING = np.iinfo(np.int64).min

_YEAR_FIRST = r"^(\d{4})[./-](\d{1,2})[./-](\d{1,2})"
_YEAR_LAST = r"^(?P<first>\d{1,2})[./-](?P<second>\d{1,2})[./-](?P<year>\d{4}|\d{2})(?:\D|$)"
#: As in 20240131, 20240131 1000 or 20240131T10:00:00.
_COMPACT_TIME = r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:[ T]?(\d\d):?(\d\d):?(\d\d)?)?$"
#: A spreadsheet may show an epoch as 1,637,971,200.
_GROUPED_EPOCH = r"\d{1,3}(?:[,. ']\d{3}){3,}"
_ZONE = r"(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_ENDS_WITH_ZONE = r"\d:\d\d.*" + _ZONE
_ISO = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d)?)?"
_ISO_WITH_ZONE = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:Z|[+-](?:0\d|1[0-4]):[0-5]\d)"
_MONTH_NAME_FORMATS = ("%d-%b-%Y", "%d-%B-%Y", "%b %d, %Y")
_EARLIEST, _LATEST = np.array(["1925", "2064"], "datetime64[ms]").astype(np.int64)
# Spreadsheets count days from the end of 1899.
_SPREADSHEET_DAY_RANGE = (10_000, 80_000)
_SPREADSHEET_DAY_OF_1970 = 25_569
# A change of clocks makes a day this short.
_SHORTEST_DAY_MS = DAY_MS * 23 // 24


class Written(NamedTuple):
    """Times as a file has them. Each array is (rows,)."""

    #: The date and the time of day, without their zone. An epoch's are those of UTC.
    clock: np.ndarray
    #: Whether the cell says which moment it is, as an epoch or a time with an offset does.
    has_zone: np.ndarray
    #: How far that zone is ahead of UTC.
    offset: np.ndarray

    def moments(self, timezone: str) -> np.ndarray:
        """Returns the times in UTC. ``timezone`` is the zone of those that name none."""
        local = self.clock
        if timezone != "UTC":
            # A time in the hour that a change of clocks repeats or skips names no single moment.
            local = _milliseconds(_index(self.clock).tz_localize(timezone, ambiguous="NaT", nonexistent="NaT"))
        return _plausible(np.where(self.has_zone, self.clock - self.offset, local))

    def are_daily(self, ticker: np.ndarray, is_good: np.ndarray, if_unclear: bool) -> bool:
        """Returns whether the good rows of these tickers, both (rows,), are bars of a day or longer.

        It is unclear where each ticker has one row, with a time of day.
        """
        rows = is_good & (self.clock != MISSING)
        names = [str(number) for number in range(ticker.max() + 1)]
        size_ms = merge([Bars(names, ticker[rows], self.clock[rows], {})]).size_ms()
        minute_of_day = self.clock[rows] % DAY_MS // 60_000
        if size_ms is None:
            return if_unclear or not minute_of_day.any()
        # A day's bar has one time of day in summer and one in winter. Sparse bars of a minute have any.
        return size_ms >= _SHORTEST_DAY_MS and bool(np.sort(np.bincount(minute_of_day))[-2:].sum() > rows.sum() / 2)

    def dates(self, timezone: str) -> np.ndarray:
        """Returns each date as written, at midnight UTC.

        A time of day that is in UTC, or is midnight in ``timezone``, gets its date in that zone.
        """
        has_moment = self.has_zone & (self.clock % DAY_MS != 0)
        clock = self.clock
        if has_moment.any():
            moments = _index(self.moments("UTC")).tz_localize("UTC")
            local = _milliseconds(moments.tz_convert(timezone).tz_localize(None))
            clock = np.where(has_moment & ((self.offset == 0) | (local % DAY_MS == 0)), local, clock)
        return _plausible(np.where(clock == MISSING, MISSING, clock - clock % DAY_MS))


def _index(clock: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(clock.view("datetime64[ms]"))


def _milliseconds(times: pd.Series | pd.DatetimeIndex) -> np.ndarray:
    return pd.DatetimeIndex(times).as_unit("ms").asi8


def _plausible(times: np.ndarray) -> np.ndarray:
    """Drops 9999-12-31 for "never", a date with no year, and an epoch in another unit than its size suggests."""
    return np.where((times >= _EARLIEST) & (times <= _LATEST), times, MISSING)


def day_comes_first(column: pd.Series, source: str) -> bool:
    """Returns whether dates such as 01/02/2024 begin with the day, judging by which part exceeds 12."""
    text = pa.array(with_plain_digits(as_text(column)))
    text = text.filter(pc.match_substring_regex(text, _YEAR_LAST))
    if not len(text):
        return False
    parts = pc.extract_regex(text, _YEAR_LAST)
    first, second = (np.asarray(pc.cast(pc.struct_field(parts, name), pa.int64())) for name in ("first", "second"))
    years = pc.unique(pc.struct_field(parts, "year")).to_pylist()
    first_is_day = (first > 12).any()
    second_is_day = (second > 12).any()
    is_contradictory = first_is_day and second_is_day
    is_undecided = not first_is_day and not second_is_day and (first != second).any()
    if is_contradictory or is_undecided:
        example = text[int((first != second).argmax())].as_py()
        raise UserError(
            f"In {source}, {example} may have the day or the month first. Give --date_order dmy or --date_order mdy."
        )
    # In 24/01/02, the part that changes from row to row is the day, even though it stands where a year could.
    short_years = sum(len(year) == 2 for year in years)
    require(
        short_years <= max(2, len(np.unique(first)), len(np.unique(second))),
        f"In {source}, the dates seem to begin with a year of two digits. Save them with four, as in 2024-01-02.",
    )
    return bool(first_is_day)


def parse(column: pd.Series, clock: pd.Series | None, day_first: bool, source: str) -> Written:
    """Parses one column of times, or one of dates and one of ``clock`` times."""
    if is_datetime64_any_dtype(column) and clock is None:
        local = _milliseconds(column.dt.tz_localize(None))
        return Written(local, np.full(len(column), column.dt.tz is not None), local - _milliseconds(column))
    # A column of floats writes the date 20240131 as 20240131.0.
    text = _replaced(with_plain_digits(as_text(column)), r"^(\d+)\.0$", r"\1")
    text = _replaced(text, r"\s\s+|[^\S ]", " ")
    if clock is not None:
        text = (
            text.str.replace(r"[ T]00:00:00$", "", regex=True) + " " + _zero_padded(with_plain_digits(as_text(clock)))
        )
    # Each distinct text is parsed once, however many tickers share it.
    codes, distinct = pd.factorize(text)
    text = pd.Series(distinct, dtype="string")
    written = _parse_alike(text, day_first, source) or _parse_any(text, day_first, source)
    clock_ms = _plausible(written.clock)
    return Written(clock_ms[codes], written.has_zone[codes], np.where(clock_ms == MISSING, 0, written.offset)[codes])


def _zero_padded(clock: pd.Series) -> pd.Series:
    """Restores the leading zeros of clock times that were saved as numbers: 930 becomes 0930."""
    is_digits = clock.str.fullmatch(r"\d{1,6}")
    if not is_digits.any():
        return clock
    has_seconds = clock[is_digits].str.len().max() > 4
    return clock.mask(is_digits, clock.str.zfill(6 if has_seconds else 4))


def _parse_alike(text: pd.Series, day_first: bool, source: str) -> Written | None:
    """Parses a column whose cells all have one of the commonest spellings, much faster than :func:`_parse_any`."""
    formats = {
        _ISO: "ISO8601",
        r"\d\d?-[A-Za-z]{3}-\d{4}": "%d-%b-%Y",
        r"(?:19|20)\d{6}": "%Y%m%d",
        r"\d\d?/\d\d?/\d{4}": "%d/%m/%Y" if day_first else "%m/%d/%Y",
    }
    for pattern, time_format in formats.items():
        if all_match(text, pattern):
            clock = _milliseconds(pd.to_datetime(text, format=time_format, errors="coerce", cache=False))
            return Written(clock, np.zeros(len(text), bool), np.zeros(len(text), np.int64))
    if all_match(text, _ISO_WITH_ZONE):
        clock = _milliseconds(pd.to_datetime(text.str.slice(0, 19), format="ISO8601", errors="coerce", cache=False))
        codes, zones = pd.factorize(text.str.slice(19))
        offsets = np.array([pd.Timestamp(f"2000-01-01T00:00{zone}").utcoffset().total_seconds() for zone in zones])
        return Written(clock, np.ones(len(text), bool), 1000 * offsets.astype(np.int64)[codes])
    if all_match(text, r"\d{9,10}|\d{13}"):
        _refuse_ambiguous_times(text, source)
        return _parse_numbers(text.astype("float64").to_numpy())
    return None


def _parse_any(text: pd.Series, day_first: bool, source: str) -> Written:
    _refuse_ambiguous_times(text, source)
    if (is_grouped := text.str.fullmatch(_GROUPED_EPOCH)).any():
        text = text.mask(is_grouped, text.str.replace(r"\D", "", regex=True))
    text = _expand_compact_times(text)
    is_number = text.str.fullmatch(r"\d+(?:\.\d+)?(?:[eE]\+?\d+)?")
    result = _parse_numbers(text.where(is_number, "nan").astype("float64").to_numpy())

    text = _normalized(text[~is_number & text.str.contains(r"\d")], day_first)
    text = text[_has_whole_date(text)]
    has_zone = text.str.contains(_ENDS_WITH_ZONE)
    # The two kinds are parsed apart, since pandas may give a time with no zone that of the cell before.
    result.clock[text.index[~has_zone]] = _parse_text(text[~has_zone])
    result.has_zone[text.index] = has_zone
    if len(zoned := text[has_zone]):
        moments = _parse_text(zoned)
        clock = _parse_text(zoned.str.replace(" ?" + _ZONE, "", regex=True))
        clock = np.where((moments == MISSING) | (clock == MISSING), moments, clock)
        result.clock[zoned.index] = clock
        result.offset[zoned.index] = clock - moments
    return result


def _parse_text(text: pd.Series) -> np.ndarray:
    """Returns the moments, taking those without a zone as UTC."""
    moments = np.full(len(text), MISSING)
    # pandas parses ISO 8601 quickly. Its lenient "mixed" parser is slow, so it gets only what is left.
    for time_format in ("ISO8601", *_MONTH_NAME_FORMATS, "mixed"):
        if (is_left := moments == MISSING).any():
            with warnings.catch_warnings(action="ignore"):
                parsed = pd.to_datetime(text[is_left], format=time_format, errors="coerce", utc=True, cache=False)
            moments[is_left] = _milliseconds(parsed)
    return moments


def _refuse_ambiguous_times(text: pd.Series, source: str) -> None:
    rounded = text[text.str.fullmatch(r"\d[.,]\d{1,8}[eE]\+?\d+")]
    if len(rounded):
        raise UserError(f"In {source}, a spreadsheet has rounded times to {rounded.iloc[0]}. Export them in full.")
    like_date_and_hour = text.str.fullmatch(r"(?:19|20)\d\d(?:0\d|1[0-2])[0-3]\d[0-2]\d").sum()
    require(
        like_date_and_hour < max(3, 0.9 * len(text)),
        f"In {source}, times of ten digits may be epochs or YYYYMMDDHH. Save them as 2024-01-15 09:00.",
    )


def _replaced(text: pd.Series, pattern: str, replacement: str) -> pd.Series:
    """Rewrites only the cells that match, since pandas does a replacement with groups in Python."""
    matches = np.asarray(pc.match_substring_regex(pa.array(text), pattern))
    return text.mask(matches, text[matches].str.replace(pattern, replacement, regex=True)) if matches.any() else text


def _expand_compact_times(text: pd.Series) -> pd.Series:
    """Rewrites 20240131 1000 as 2024-01-31 10:00."""
    # An epoch in seconds has 10 digits, and one in milliseconds 13.
    is_compact = text.str.match(_COMPACT_TIME) & ~text.str.fullmatch(r"\d{10}|\d{13}")
    if not is_compact.any():
        return text
    return text.mask(is_compact, text.str.replace(_COMPACT_TIME, r"\1-\2-\3 \4:\5:\6", regex=True).str.rstrip(" :"))


def _normalized(text: pd.Series, day_first: bool) -> pd.Series:
    """Rewrites numeric dates as year-month-day and zones as plain offsets, so that pandas has nothing to guess."""
    day_and_month = r"^(\d{1,2}[./-]\d{1,2}[./-])"
    rewrites = (
        # UTC+8 becomes +08, and GMT-0500 becomes -0500. The lenient parser would reverse their signs, as POSIX does.
        (r" ?(?:GMT|UTC) ?([+-])(\d)(:\d\d)?$", r" \g<1>0\2\3"),
        (r"(?:GMT|UTC) ?([+-]\d)", r"\1"),
        # A year of two digits lies between 1970 and 2069.
        (day_and_month + r"([0-6]\d)(\D|$)", r"\g<1>20\2\3"),
        (day_and_month + r"([7-9]\d)(\D|$)", r"\g<1>19\2\3"),
        # 31/01/2024 and 2024.01.31 become 2024-01-31.
        (r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4})", r"\3-\2-\1" if day_first else r"\3-\1-\2"),
        (_YEAR_FIRST, r"\1-\2-\3"),
    )
    for pattern, replacement in rewrites:
        text = _replaced(text, pattern, replacement)
    return text


def _has_whole_date(text: pd.Series) -> pd.Series:
    """Marks the cells that have a valid numeric date, or a month's name and two numbers.

    The lenient parser would swap an impossible month with its day, and would fill in whatever is missing.
    """
    numeric_date = text.str.replace(r"^(\d{4}-\d+-\d+).*", r"\1", regex=True).where(text.str.match(r"\d{4}-\d+-\d"))
    is_valid = pd.to_datetime(numeric_date, format="%Y-%m-%d", errors="coerce", cache=False).notna()
    has_month_name = text.str.contains(r"[A-Za-z]{3}") & text.str.contains(r"\d\D+\d")
    return is_valid | (numeric_date.isna() & has_month_name)


def _parse_numbers(values: np.ndarray) -> Written:
    """Reads epochs in s, ms, µs or ns, and a spreadsheet's day numbers. Each value's size tells its unit."""
    sizes = [values < 1e8, values < 1e11, values < 1e14, values < 1e17, values < 1e19]
    epoch_ms = np.round(values * np.select(sizes, [np.nan, 1e3, 1, 1e-3, 1e-6], np.nan))
    is_day_number = (values >= _SPREADSHEET_DAY_RANGE[0]) & (values <= _SPREADSHEET_DAY_RANGE[1])
    clock = np.where(is_day_number, 1000 * np.round((values - _SPREADSHEET_DAY_OF_1970) * 86_400), epoch_ms)
    return Written(np.nan_to_num(clock, nan=MISSING).astype(np.int64), ~is_day_number, np.zeros(len(values), np.int64))
