"""The options of the verbs that read files of bars."""

import zoneinfo
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ....core.errors import UserError, require, require_positive
from ...market.bars import extra_names
from ..sources import text_encoding
from .names import SYNONYMS


@dataclass
class ReadOptions:
    """The options that settle what a file of bars leaves ambiguous.

    Args:
        ticker: The ticker of a file that has no ticker column; by default from its name.
        timezone: The zone of times that name none, such as America/New_York.
        date_order: dmy or mdy, for dates such as 01/02/2024.
        decimal: The decimal mark.
        price_scale: Multiply prices by this, for files that hold them as scaled whole numbers.
        columns: Which column is which, by name or by number from 1: ``"timestamp=DATA,close=5"``, or a dict.
        encoding: The encoding of text files.
        extra_columns: Numeric columns of your own to keep, as features: ``"rsi,spread"``, or a list.
        adjusted: True if the prices are adjusted for splits as they stand, and False to leave Adj Close unused.
        market_rules: The version of the rules. 1 leaves Adj Close unused, keeps prices that are off by a factor,
            gives daily bars a time of day, and knows fewer names of columns.
    """

    ticker: str | None = None
    timezone: str = "UTC"
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None
    price_scale: float | None = None
    columns: str | Mapping[str, str] | None = None
    encoding: str = "utf-8"
    extra_columns: str | Sequence[str] | None = None
    adjusted: bool | None = None
    market_rules: Literal[1, 2] = 2
    #: ``extra_columns``, as the shards name them.
    extras: tuple[str, ...] = field(init=False)
    #: ``columns``, as a dict from each role to a column's name or number.
    roles: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        require(self.date_order in (None, "dmy", "mdy"), "--date_order must be dmy or mdy.")
        require(self.decimal in (None, ".", ","), "--decimal must be a point or a comma.")
        require(self.market_rules in (1, 2), "--market_rules must be 1 or 2.")
        self.extras = extra_names(self.extra_columns, "--extra_columns")
        require_positive("", price_scale=self.price_scale)
        try:
            zoneinfo.ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError) as error:
            raise UserError(f"--timezone {self.timezone} is unknown. Name one such as America/New_York.") from error
        text_encoding(self.encoding)  # refuses an unknown one
        given = self.columns or {}
        if isinstance(given, str):
            given = {role: name for role, _, name in (pair.partition("=") for pair in given.split(","))}
        self.roles = {role.strip().lower(): str(name).strip() for role, name in given.items()}
        require(
            set(self.roles) <= set(SYNONYMS) and all(self.roles.values()),
            f"--columns must be ROLE=NAME pairs between commas. The roles are {', '.join(SYNONYMS)}.",
        )
