"""Parses columns of numbers and of times, however they are spelt. It refuses what could mean two things.

``source`` is the name of the file, for error messages.
"""

import warnings

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from ....core.errors import UserError, require

_MULTIPLIERS = {"K": 1e3, "M": 1e6, "B": 1e9}
_CURRENCY_SIGNS_AND_SPACES = "[\\s$€£¥₹'\u00a0\u202f]"
#: As in 12,34,567.
_INDIAN_GROUPING = r"^\d\d?(?:,\d\d)+,\d{3}"
_PLAIN_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:E[+-]?\d+)?"

_YEAR_FIRST = r"^(\d{4})[./-](\d{1,2})[./-](\d{1,2})"
_YEAR_LAST = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?:\D|$)"
#: As in 20240131, 20240131 1000 or 20240131T10:00:00.
_COMPACT_TIME = r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:[ T]?(\d\d):?(\d\d):?(\d\d)?)?$"
_ENDS_WITH_ZONE = r"\d:\d\d.*(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_EARLIEST = pd.Timestamp("1925", tz="UTC")
_LATEST = pd.Timestamp("2064", tz="UTC")
# Spreadsheets count days from the end of 1899.
_SPREADSHEET_DAY_RANGE = (10_000, 80_000)
_SPREADSHEET_DAY_OF_1970 = 25_569


def as_text(column: pd.Series) -> pd.Series:
    """Returns the cells as stripped strings, with "" for a missing one."""
    return column.astype("string").fillna("").str.strip()


def decimal_mark(columns: list[pd.Series], source: str) -> str:
    """Returns "." or ",", whichever marks the decimals in these columns of prices."""
    texts = [as_text(column) for column in columns if not is_numeric_dtype(column)]
    if not texts:
        return "."
    cells = pd.concat(texts)
    points = _count_sure_decimals(cells, mark=r"\.", other_mark=",")
    commas = _count_sure_decimals(cells, mark=",", other_mark=r"\.")
    if points or commas:
        return "." if points >= commas else ","
    # Prices such as 999 and 1.002 in one table suggest thousands.
    if cells.str.fullmatch(r"\d{3}").any() and cells.str.fullmatch(r"[1-9]\.\d{3}").any():
        raise UserError(f"In {source}, points may mark thousands or decimals. Give --decimal , or --decimal .")
    unclear = cells[cells.str.contains(r"\d,\d")]
    if len(unclear):
        raise UserError(
            f"In {source}, the comma in {unclear.iloc[0]} may mark decimals or thousands. "
            "Give --decimal , or --decimal ."
        )
    return "."


def _count_sure_decimals(cells: pd.Series, mark: str, other_mark: str) -> int:
    """Counts the cells in which the mark cannot be grouping thousands."""
    patterns = (
        mark + r"(?:\d{1,2}|\d{4,})(?:\D|$)",  # 1.5 or 1.2345
        r"^\D*0" + mark,  # 0.123
        r"\d{4}" + mark,  # 1234.567
        other_mark + r"\d{3}" + mark,  # 1,234.567
    )
    return int(cells.str.contains("|".join(patterns)).sum())


def numbers(column: pd.Series, decimal: str) -> np.ndarray:
    """Parses cells such as $1,234.50 or 2.5M into float64 (rows,), with NaN for a cell that is no number."""
    if is_numeric_dtype(column):
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    text = as_text(column).str.replace(_CURRENCY_SIGNS_AND_SPACES, "", regex=True).str.upper()
    thousands_mark = "," if decimal == "." else r"\."
    # A thousands mark must have three digits after it. Dropping any other would misread 1,5 as 15.
    has_stray_mark = text.str.contains(thousands_mark + r"(?:\d{0,2}|\d{4,})(?:\D|$)")
    has_stray_mark &= ~text.str.contains(_INDIAN_GROUPING)
    text = text.str.replace(thousands_mark, "", regex=True).str.replace(",", ".").mask(has_stray_mark, "")
    multiplier = text.str[-1:].map(_MULTIPLIERS).astype(float).fillna(1.0).to_numpy()
    text = text.str.rstrip("KMB")
    return text.where(text.str.fullmatch(_PLAIN_NUMBER), "nan").astype("float64").to_numpy() * multiplier


def day_comes_first(column: pd.Series, source: str) -> bool:
    """Returns whether dates such as 01/02/2024 begin with the day, judging by which part exceeds 12."""
    parts = as_text(column).drop_duplicates().str.extract(_YEAR_LAST).dropna()
    first, second, years = parts[0].astype(int), parts[1].astype(int), parts[2]
    first_is_day = (first > 12).any()
    second_is_day = (second > 12).any()
    is_contradictory = first_is_day and second_is_day
    is_undecided = not first_is_day and not second_is_day and (first != second).any()
    if is_contradictory or is_undecided:
        example = as_text(column)[(first != second).idxmax()]
        raise UserError(
            f"In {source}, {example} may have the day or the month first. Give --date_order dmy or --date_order mdy."
        )
    # In 24/01/02, the part that changes from row to row is the day, even though it stands where a year could.
    short_years = years[years.str.len() == 2].nunique()
    require(
        short_years <= max(2, first.nunique(), second.nunique()),
        f"In {source}, the dates seem to begin with a year of two digits. Save them with four, as in 2024-01-02.",
    )
    return bool(first_is_day)


def times(column: pd.Series, clock: pd.Series | None, day_first: bool, timezone: str, source: str) -> pd.Series:
    """Parses one column of times, or one of dates and one of ``clock`` times, to UTC. A bad cell gives NaT.

    ``timezone`` is the zone of the times that name none.
    """
    if is_datetime64_any_dtype(column) and clock is None:
        return _to_utc(column, timezone)
    # A column of floats writes the date 20240131 as 20240131.0.
    text = as_text(column).str.replace(r"^(\d+)\.0$", r"\1", regex=True).str.replace(r"\s+", " ", regex=True)
    if clock is not None:
        text = text.str.replace(r"[ T]00:00:00$", "", regex=True) + " " + _zero_padded(as_text(clock))
    # Each distinct text is parsed once, however many tickers share it.
    codes, distinct = pd.factorize(text)
    parsed = _parse_times(pd.Series(distinct, dtype="string"), day_first, timezone, source)
    # This drops 9999-12-31 for "never", a date with no year, and an epoch in another unit than its size suggests.
    parsed = parsed.where(parsed.between(_EARLIEST, _LATEST))
    return parsed.take(codes).set_axis(column.index)


def have_own_zone(column: pd.Series, clock: pd.Series | None, day_first: bool) -> bool:
    """Returns whether valid times mean the same whatever the ``timezone``, as epochs and times with an offset do."""
    return times(column, clock, day_first, "UTC", "").equals(times(column, clock, day_first, "Etc/GMT+1", ""))


def _zero_padded(clock: pd.Series) -> pd.Series:
    """Restores the leading zeros of clock times that were saved as numbers: 930 becomes 0930."""
    is_digits = clock.str.fullmatch(r"\d{1,6}")
    if not is_digits.any():
        return clock
    has_seconds = clock[is_digits].str.len().max() > 4
    return clock.mask(is_digits, clock.str.zfill(6 if has_seconds else 4))


def _to_utc(moments: pd.Series, timezone: str) -> pd.Series:
    if moments.dt.tz is None:
        # A time in the hour that a change of clocks repeats or skips names no single moment.
        moments = moments.dt.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT")
    return moments.dt.tz_convert("UTC").dt.as_unit("ms")


def _parse_times(text: pd.Series, day_first: bool, timezone: str, source: str) -> pd.Series:
    _refuse_ambiguous_times(text, source)
    text = _expand_compact_times(text)
    result = pd.Series(pd.NaT, index=text.index, dtype="datetime64[ms, UTC]")
    is_number = text.str.fullmatch(r"\d+(?:\.\d+)?(?:[eE]\+?\d+)?")
    result[is_number] = _parse_numeric_times(text[is_number].astype("float64"), timezone)

    text = _normalized(text[~is_number & text.str.contains(r"\d")], day_first)
    text = text[_has_whole_date(text)]
    has_zone = text.str.contains(_ENDS_WITH_ZONE)
    for unparsed, is_zoned in ((text[has_zone], True), (text[~has_zone], False)):
        # pandas parses ISO 8601 quickly. Its lenient "mixed" parser is slow, so it gets only what is left.
        for time_format in ("ISO8601", "mixed"):
            if len(unparsed):
                with warnings.catch_warnings(action="ignore"):
                    parsed = pd.to_datetime(unparsed, format=time_format, errors="coerce", utc=True).dropna()
                result[parsed.index] = _to_utc(parsed if is_zoned else parsed.dt.tz_localize(None), timezone)
                unparsed = unparsed.drop(parsed.index)
    return result


def _refuse_ambiguous_times(text: pd.Series, source: str) -> None:
    rounded = text[text.str.fullmatch(r"\d[.,]\d{1,8}[eE]\+?\d+")]
    if len(rounded):
        raise UserError(f"In {source}, a spreadsheet has rounded times to {rounded.iloc[0]}. Export them in full.")
    like_date_and_hour = text.str.fullmatch(r"(?:19|20)\d\d(?:0\d|1[0-2])[0-3]\d[0-2]\d").sum()
    require(
        like_date_and_hour < max(3, 0.9 * len(text)),
        f"In {source}, times of ten digits may be epochs or YYYYMMDDHH. Save them as 2024-01-15 09:00.",
    )


def _expand_compact_times(text: pd.Series) -> pd.Series:
    """Rewrites 20240131 1000 as 2024-01-31 10:00."""
    # An epoch in seconds has 10 digits, and one in milliseconds 13.
    is_compact = text.str.match(_COMPACT_TIME) & ~text.str.fullmatch(r"\d{10}|\d{13}")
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
        text = text.str.replace(pattern, replacement, regex=True)
    return text


def _has_whole_date(text: pd.Series) -> pd.Series:
    """Marks the cells that have a valid numeric date, or a month's name and two numbers.

    The lenient parser would swap an impossible month with its day, and would fill in whatever is missing.
    """
    numeric_date = text.str.extract(r"^(\d{4}-\d+-\d+)")[0]
    is_valid = pd.to_datetime(numeric_date, format="%Y-%m-%d", errors="coerce").notna()
    has_month_name = text.str.contains(r"[A-Za-z]{3}") & text.str.contains(r"\d\D+\d")
    return is_valid | (numeric_date.isna() & has_month_name)


def _parse_numeric_times(values: pd.Series, timezone: str) -> pd.Series:
    """Reads epochs in s, ms, µs or ns, and a spreadsheet's day numbers. Each value's size tells its unit."""
    sizes = [values < 1e8, values < 1e11, values < 1e14, values < 1e17, values < 1e19]
    epoch_ms = values * np.select(sizes, [np.nan, 1e3, 1, 1e-3, 1e-6], np.nan)
    moments = pd.to_datetime(epoch_ms.round(), unit="ms", utc=True, errors="coerce").dt.as_unit("ms")
    is_day_number = values.between(*_SPREADSHEET_DAY_RANGE)
    seconds = ((values[is_day_number] - _SPREADSHEET_DAY_OF_1970) * 86_400).round()
    moments[is_day_number] = _to_utc(pd.to_datetime(seconds, unit="s"), timezone)
    return moments
