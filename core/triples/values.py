"""Reads the dates and numbers of English text, which a graph usually spells in another way."""

import re
from datetime import date

_MONTH_NAMES = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTHS = [name[:3].lower() for name in _MONTH_NAMES]
_MONTH = rf"(?:{'|'.join([*_MONTH_NAMES, 'sept', *_MONTHS])})\b\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
#: Matches 2007-03-30, March 30th, 2007 and 30 March 2007. 03/04/2007 is ambiguous, and stays as it is written.
DATE = re.compile(
    rf"\b(?:\d{{4}}-\d\d-\d\d|(?:{_MONTH} (?:the )?{_DAY}|{_DAY} (?:of )?{_MONTH})(?:, ?| )\d{{4}})\b", re.IGNORECASE
)
NUMBER = re.compile(r"(?<![\w.,])-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?![.,]?\d)")


def iso_date(text: str) -> str | None:
    """Returns "2007-03-30" for "March 30th, 2007", and None for a text that is no date."""
    if not DATE.fullmatch(text):
        return None
    numbers = [int(digits) for digits in re.findall(r"\d+", text)]
    if month := re.search(_MONTH, text, re.IGNORECASE):
        numbers = [numbers[1], _MONTHS.index(month[0][:3].lower()) + 1, numbers[0]]
    try:
        return date(*numbers).isoformat()
    except ValueError:
        return None


def day_first(iso: str) -> str:
    """Returns "02 May 1908" for "1908-05-02", whatever the locale."""
    year, month, day = iso.split("-")
    return f"{day} {_MONTH_NAMES[int(month) - 1]} {year}"


def plain_number(text: str) -> str | None:
    """Returns "1873" for "1,873" and for "1873.0", and None for a text that is no number. Leading zeros stay."""
    if not NUMBER.fullmatch(text):
        return None
    digits = text.replace(",", "")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def kind_of(text: str) -> str:
    """Returns date, number or words."""
    return "date" if iso_date(text) else "number" if plain_number(text) else "words"
