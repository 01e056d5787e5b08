"""Numbers and times, however they are spelt. What could mean two things is refused."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from ....core.errors import UserError, require

_MULTIPLES = {"K": 1e3, "M": 1e6, "B": 1e9}
# A mark that cannot be grouping thousands: not followed by exactly three digits, after a lone 0, or after the other.
_SURE_DECIMAL = r"{mark}(?:\d{{1,2}}|\d{{4,}})(?:\D|$)|^\D*0{mark}|\d{{4}}{mark}|{other}\d{{3}}{mark}"
_YEAR_FIRST = r"^(\d{4})[./-](\d{1,2})[./-](\d{1,2})"
_YEAR_LAST = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?:\D|$)"
_ZONED = r"\d:\d\d.*(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_EARLIEST, _LATEST = pd.Timestamp("1925", tz="UTC"), pd.Timestamp("2064", tz="UTC")
_SPREADSHEET_DAYS, _SPREADSHEET_EPOCH = (10_000, 80_000), 25_569


def as_text(column: pd.Series) -> pd.Series:
    return column.astype("string").fillna("").str.strip()


def decimal_mark(columns: list[pd.Series], source: str) -> str:
    texts = [as_text(column) for column in columns if not is_numeric_dtype(column)]
    if not texts:
        return "."
    cells = pd.concat(texts)
    dots, commas = (
        int(cells.str.contains(_SURE_DECIMAL.format(mark=mark, other=other)).sum())
        for mark, other in ((r"\.", ","), (",", r"\."))
    )
    if dots or commas:
        return "." if dots >= commas else ","
    if cells.str.fullmatch(r"\d{3}").any() and cells.str.fullmatch(r"[1-9]\.\d{3}").any():
        raise UserError(f"In {source}, points may mark thousands or decimals. Give --decimal , or --decimal .")
    unclear = cells[cells.str.contains(r"\d,\d")]
    if len(unclear):
        raise UserError(
            f"In {source}, the comma in {unclear.iloc[0]} may mark decimals or thousands. "
            "Give --decimal , or --decimal ."
        )
    return "."


def numbers(column: pd.Series, decimal: str) -> np.ndarray:
    """NaN where a cell is no number."""
    if is_numeric_dtype(column):
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    text = as_text(column).str.replace("[\\s$€£¥₹'\u00a0\u202f]", "", regex=True).str.upper()
    grouping = "," if decimal == "." else r"\."
    # Only between groups of three: any other stray mark makes the cell no number, rather than another one.
    misplaced = text.str.contains(rf"{grouping}(?:\d{{0,2}}|\d{{4,}})(?:\D|$)") & ~text.str.contains(
        r"^\d\d?(?:,\d\d)+,\d{3}"
    )
    text = text.str.replace(grouping, "", regex=True).str.replace(",", ".").mask(misplaced, "")
    multiple = text.str[-1:].map(_MULTIPLES).astype(float).fillna(1.0).to_numpy()
    text = text.str.rstrip("KMB")
    valid = text.str.fullmatch(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:E[+-]?\d+)?")
    return text.where(valid, "nan").astype("float64").to_numpy() * multiple


def day_comes_first(column: pd.Series, source: str) -> bool:
    parts = as_text(column).drop_duplicates().str.extract(_YEAR_LAST).dropna()
    first, second = parts[0].astype(int), parts[1].astype(int)
    as_days, as_months = (first > 12).any(), (second > 12).any()
    if as_days == as_months and (as_days or (first != second).any()):
        example = as_text(column)[(first != second).idxmax()]
        raise UserError(
            f"In {source}, {example} may have the day or the month first. Give --date_order dmy or --date_order mdy."
        )
    # In 24/01/02 the part that moves from row to row is the day, even if it stands where a year could.
    short_years = parts[2][parts[2].str.len() == 2]
    require(
        short_years.nunique() <= 2 or short_years.nunique() <= max(first.nunique(), second.nunique()),
        f"In {source}, the dates seem to begin with a year of two digits. Save them with four, as in 2024-01-02.",
    )
    return bool(as_days)


def times(column: pd.Series, clock: pd.Series | None, day_first: bool, timezone: str, source: str) -> pd.Series:
    """UTC times, from one column or from a date and a clock time; NaT where a cell is no time."""
    if is_datetime64_any_dtype(column) and clock is None:
        return _in_utc(column, timezone)
    text = as_text(column).str.replace(r"^(\d+)\.0$", r"\1", regex=True).str.replace(r"\s+", " ", regex=True)
    if clock is not None:
        clock_text = as_text(clock)
        digits = clock_text.str.fullmatch(r"\d{1,6}")
        if digits.any():
            clock_text = clock_text.mask(
                digits, clock_text.str.zfill(6 if clock_text[digits].str.len().max() > 4 else 4)
            )
        text = text.str.replace(r"[ T]00:00:00$", "", regex=True) + " " + clock_text
    # Each spelling is read once, however many tickers share it.
    codes, distinct = pd.factorize(text)
    parsed = _parse(pd.Series(distinct, dtype="string"), day_first, timezone, source)
    # Such as 9999-12-31 for "never", a date with no year, or an epoch in another unit than its size suggests.
    parsed = parsed.where(parsed.between(_EARLIEST, _LATEST))
    return parsed.take(codes).set_axis(column.index)


def name_their_zone(column: pd.Series, clock: pd.Series | None, day_first: bool) -> bool:
    """Whether these cells, which are known to be times, mean the same in any zone, as offsets and epochs do."""
    return times(column, clock, day_first, "UTC", "").equals(times(column, clock, day_first, "Etc/GMT+1", ""))


def _in_utc(moments: pd.Series, timezone: str) -> pd.Series:
    if moments.dt.tz is None:
        # The hour that a change of clocks repeats or skips is no one time.
        moments = moments.dt.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT")
    return moments.dt.tz_convert("UTC").dt.as_unit("ms")


def _parse(text: pd.Series, day_first: bool, timezone: str, source: str) -> pd.Series:
    rounded = text[text.str.fullmatch(r"\d[.,]\d{1,8}[eE]\+?\d+")]
    if len(rounded):
        raise UserError(f"In {source}, a spreadsheet has rounded times to {rounded.iloc[0]}. Export them in full.")
    compact = r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:[ T]?(\d\d):?(\d\d):?(\d\d)?)?$"
    # An epoch in seconds has 10 digits, and one in milliseconds 13.
    is_compact = text.str.contains(re.sub(r"\((?!\?)", "(?:", compact)) & ~text.str.fullmatch(r"\d{10}|\d{13}")
    text = text.mask(is_compact, text.str.replace(compact, r"\1-\2-\3 \4:\5:\6", regex=True).str.rstrip(" :"))
    is_count = text.str.fullmatch(r"\d+(?:\.\d+)?(?:[eE]\+?\d+)?")
    hours = text[text.str.fullmatch(r"(?:19|20)\d\d(?:0\d|1[0-2])[0-3]\d[0-2]\d")]
    require(
        len(hours) < max(3, 0.9 * len(text)),
        f"In {source}, times of ten digits may be epochs or YYYYMMDDHH. Save them as 2024-01-15 09:00.",
    )
    result = pd.Series(pd.NaT, index=text.index, dtype="datetime64[ms, UTC]")
    result[is_count] = _from_counts(text[is_count].astype("float64"), timezone)

    text = text[~is_count & text.str.contains(r"\d")]
    # The lenient parser reads GMT-0500 as POSIX does, with the sign reversed.
    text = text.str.replace(r" ?(?:GMT|UTC) ?([+-])(\d)(:\d\d)?$", r" \g<1>0\2\3", regex=True)
    text = text.str.replace(r"(?:GMT|UTC) ?([+-]\d)", r"\1", regex=True)
    text = text.str.replace(r"^(\d{1,2}[./-]\d{1,2}[./-])([0-6]\d)(\D|$)", r"\g<1>20\2\3", regex=True)
    text = text.str.replace(r"^(\d{1,2}[./-]\d{1,2}[./-])([7-9]\d)(\D|$)", r"\g<1>19\2\3", regex=True)
    text = text.str.replace(
        r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4})", r"\3-\2-\1" if day_first else r"\3-\1-\2", regex=True
    )
    text = text.str.replace(_YEAR_FIRST, r"\1-\2-\3", regex=True)
    # The lenient parser would swap an impossible month with its day, and fill in whatever is missing.
    numeric_day = text.str.extract(r"^(\d{4}-\d+-\d+)")[0]
    is_sound = pd.to_datetime(numeric_day, format="%Y-%m-%d", errors="coerce").notna()
    text = text[is_sound | (numeric_day.isna() & text.str.contains(r"[A-Za-z]{3}") & text.str.contains(r"\d\D+\d"))]
    is_zoned = text.str.contains(_ZONED)
    for part, zoned in ((text[is_zoned], True), (text[~is_zoned], False)):
        for spelling in ("ISO8601", "mixed"):
            if len(part):
                with warnings.catch_warnings(action="ignore"):
                    found = pd.to_datetime(part, format=spelling, errors="coerce", utc=True).dropna()
                result[found.index] = _in_utc(found if zoned else found.dt.tz_localize(None), timezone)
                part = part.drop(found.index)
    return result


def _from_counts(counts: pd.Series, timezone: str) -> pd.Series:
    """Epochs in s, ms, us or ns, told apart by size row by row, or a spreadsheet's day numbers."""
    sizes = [counts < 1e8, counts < 1e11, counts < 1e14, counts < 1e17, counts < 1e19]
    epochs = counts * np.select(sizes, [np.nan, 1e3, 1, 1e-3, 1e-6], np.nan)
    moments = pd.to_datetime(epochs.round(), unit="ms", utc=True, errors="coerce").dt.as_unit("ms")
    is_day_number = counts.between(*_SPREADSHEET_DAYS)
    seconds = ((counts[is_day_number] - _SPREADSHEET_EPOCH) * 86_400).round()
    moments[is_day_number] = _in_utc(pd.to_datetime(seconds, unit="s"), timezone)
    return moments
