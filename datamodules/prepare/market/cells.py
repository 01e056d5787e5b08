"""Parses columns of numbers, however they are spelt. It refuses what could mean two things.

``source`` is the name of the file, for error messages.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_numeric_dtype

from ....core.errors import UserError

_MULTIPLIERS = {"K": 1e3, "M": 1e6, "B": 1e9}
_CURRENCY_SIGNS_AND_SPACES = "[\\s$€£¥₹'\u00a0\u202f]"
#: As in 12,34,567.
_INDIAN_GROUPING = r"^\d\d?(?:,\d\d)+,\d{3}"
_PLAIN_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:E[+-]?\d+)?"


def as_text(column: pd.Series) -> pd.Series:
    """Returns the cells as stripped strings, with "" for a missing one."""
    return column.astype("string").fillna("").str.strip()


def with_plain_digits(text: pd.Series) -> pd.Series:
    """Rewrites the full-width digits and marks that East Asian keyboards type."""
    return text if pc.all(pc.string_is_ascii(pa.array(text))).as_py() is not False else text.str.normalize("NFKC")


def all_match(column: pd.Series, pattern: str) -> bool:
    """Returns whether the cells are all text of this pattern. It is the quick test for a column that needs no care."""
    cells = pa.array(column)
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    return is_text and bool(pc.all(pc.match_substring_regex(cells, f"^(?:{pattern})$"), skip_nulls=False).as_py())


def decimal_mark(prices: list[pd.Series], source: str, others: Sequence[pd.Series] = ()) -> str:
    """Returns "." or ",", whichever marks the decimals in these prices, or else in the ``others`` beside them."""
    if all(all_match(column, "[^,]*") for column in prices) and _count_sure_decimals(prices[0][:100], r"\.", ","):
        return "."
    cells = _joined_text(prices)
    if mark := _sure_mark(cells) or _sure_mark(_joined_text(others), min_share=0.2):
        return mark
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


def _joined_text(columns: Sequence[pd.Series]) -> pd.Series:
    texts = [column for column in columns if not is_numeric_dtype(column)]
    return as_text(pd.concat(texts)) if texts else pd.Series([], dtype="string")


def _sure_mark(cells: pd.Series, min_share: float = 0) -> str | None:
    points = _count_sure_decimals(cells, mark=r"\.", other_mark=",")
    commas = _count_sure_decimals(cells, mark=",", other_mark=r"\.")
    return ("." if points >= commas else ",") if max(points, commas) > min_share * len(cells) else None


def _count_sure_decimals(cells: pd.Series, mark: str, other_mark: str) -> int:
    """Counts the cells in which the mark cannot be grouping thousands."""
    patterns = (
        mark + r"(?:\d{1,2}|\d{4,})(?:[^\d.,]|$)",  # 1.5 or 1.2345, but not 12,34,567
        r"^\D*0" + mark,  # 0.123
        r"\d{4}" + mark,  # 1234.567
        other_mark + r"\d{3}" + mark,  # 1,234.567
        other_mark + r"\d{3}" + other_mark,  # 1,234,567
    )
    return int(cells.str.contains("|".join(patterns)).sum())


def numbers(column: pd.Series, decimal: str) -> np.ndarray:
    """Parses cells such as $1,234.50 or 2.5M into float64 (rows,), with NaN for a cell that is no number."""
    if is_numeric_dtype(column):
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    if decimal == "." and all_match(column, r"\$?-?\d+(?:\.\d*)?|null|"):
        digits = pc.utf8_ltrim(pa.array(column), "$nul")
        return pc.cast(pc.if_else(pc.equal(digits, ""), None, digits), pa.float64()).to_numpy(zero_copy_only=False)
    text = with_plain_digits(as_text(column)).str.replace(_CURRENCY_SIGNS_AND_SPACES, "", regex=True).str.upper()
    thousands_mark = "," if decimal == "." else r"\."
    # A thousands mark must have three digits after it. Dropping any other would misread 1,5 as 15.
    has_stray_mark = text.str.contains(thousands_mark + r"(?:\d{0,2}|\d{4,})(?:\D|$)")
    has_stray_mark &= ~text.str.contains(_INDIAN_GROUPING)
    text = text.str.replace(thousands_mark, "", regex=True).str.replace(",", ".").mask(has_stray_mark, "")
    multiplier = text.str[-1:].map(_MULTIPLIERS).astype(float).fillna(1.0).to_numpy()
    text = text.str.rstrip("KMB")
    return text.where(text.str.fullmatch(_PLAIN_NUMBER), "nan").astype("float64").to_numpy() * multiplier
