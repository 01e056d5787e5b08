"""Records how each table of bars was read, and tells the user."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....core.errors import require
from ....core.messages import counted, warn
from ...market.bars import DAY_MS, bar_size_text
from .options import ReadOptions
from .tickers import check_files_of_one_name

_FILES_SHOWN = 8
_ALWAYS_LISTED = ("columns", "rows", "bad_rows", "first_bad_row", "bar_ms", "assumed_zone")


@dataclass
class Understood:
    """Reports how one table was read. It becomes an entry under ``files`` in meta.json."""

    name: str
    #: The name of the column that was taken for each role.
    columns: dict[str, str] = field(default_factory=dict)
    rows: int = 0
    bad_rows: int = 0
    first_bad_row: str = ""
    bar_ms: int | None = None
    #: The zone that its times were taken to be in, if they name none.
    assumed_zone: str | None = None
    #: How many of the bad rows had prices in another unit than the rest.
    off_scale_rows: int = 0
    #: How many of the bad rows had a close and no adjusted one.
    unadjusted_rows: int = 0
    #: Whether its bars were taken to be of a day or longer, and so keep only their dates.
    is_daily: bool = False
    #: Whether it has a column of adjusted closes in which too many are missing.
    lacks_adjusted_closes: bool = False
    #: Whether its daily bars have a zone and a time of day, so that their exchange may have had another date.
    has_doubtful_dates: bool = False
    #: The ticker that it got for lack of a column, unless the user named it.
    ticker_by_name: str | None = None
    #: The columns of numbers that were left out, if it has no volume.
    unused_numbers: list[str] = field(default_factory=list)


def check_reports(reports: Sequence[Understood], options: ReadOptions) -> None:
    """Refuses or names what only shows once all files are read, and what one warning should say for all of them."""
    if options.market_rules == 1:
        return
    check_files_of_one_name({report.name: report.ticker_by_name for report in reports if report.ticker_by_name})
    if report := next((report for report in reports if report.unused_numbers), None):
        warn(
            f"{report.name} has no column that is known as a volume, so its volume is 0. If that is one of "
            f"{', '.join(report.unused_numbers)}, give --columns volume=NAME."
        )
    if report := next((report for report in reports if report.lacks_adjusted_closes), None):
        warn(f"Many adjusted closes of {report.name} are missing or not above 0, so its plain prices are used.")
    doubtful = next((report for report in reports if report.has_doubtful_dates), None)
    if doubtful and options.timezone == "UTC":
        warn(
            f"The daily bars of {doubtful.name} have a time of day, and keep the date that is written beside it, or "
            "for an epoch that of UTC. If their exchange had another date then, give its --timezone."
        )
    timed = next((report for report in reports if not report.is_daily), None)
    if timed and not timed.bar_ms and any(report.is_daily for report in reports):
        warn(f"{timed.name} has a time of day, and other files have daily bars. Save it with dates alone.")
    if closes_only := [report.name for report in reports if report.columns["open"] == report.columns["close"]]:
        more = f" and {len(closes_only) - 1:,} more files" if len(closes_only) > 1 else ""
        warn(f"The close is the only price in {closes_only[0]}{more}, so it stands for the open, high and low too.")


def common_bar_size(reports: Sequence[Understood]) -> int | None:
    """Returns the tables' smallest bar size in milliseconds, and refuses tables whose sizes clearly differ."""
    sizes = sorted((report.bar_ms, report.name) for report in reports if report.bar_ms)
    if not sizes:
        return None
    smallest, finest_table = sizes[0]
    largest, coarsest_table = sizes[-1]
    # A thinly traded ticker's commonest gap may be a few bars, so a small factor proves nothing.
    require(
        largest < 5 * smallest,
        f"{finest_table} has {bar_size_text(smallest)} bars, and {coarsest_table} {bar_size_text(largest)} bars. "
        "Horizons count bars, so give files of one bar size.",
    )
    return smallest


def meta_entry(report: Understood) -> dict[str, Any]:
    """Returns a table's entry in meta.json, without the remarks that do not apply to it."""
    entry = {name: value for name, value in vars(report).items() if value or name in _ALWAYS_LISTED}
    entry.pop("is_daily", None)  # bar_ms says so
    return entry | {"name": Path(report.name).name}


def describe_market(meta: dict[str, Any]) -> str:
    """Tells the user how :func:`prepare_market` read the files, and what it dropped, from its meta.json."""
    files = meta["files"]
    with_bad_rows_first = sorted(files, key=lambda file: not file["bad_rows"])
    lines = [_describe_file(file) for file in with_bad_rows_first[:_FILES_SHOWN]]
    if len(files) > _FILES_SHOWN:
        lines.append(f"and {len(files) - _FILES_SHOWN:,} more files, which meta.json lists.")

    tickers = meta["tickers"]
    ticker_list = ", ".join(tickers[:5]) + (f" and {len(tickers) - 5:,} more" if len(tickers) > 5 else "")
    size = f"{bar_size_text(meta['bar_ms'])} " if meta["bar_ms"] else ""
    lines.append(f"{meta['bars']:,} {size}bars of {ticker_list}, from {meta['first']} to {meta['last']} UTC.")

    if meta.get("extra_columns"):
        lines.append(f"Kept as features: {', '.join(meta['extra_columns'])}.")
    if adjusted := meta.get("adjusted"):
        lines.append(
            f"The prices of {counted(len(adjusted), 'ticker')} are adjusted, so their large moves count as real."
        )
    zone = next(filter(None, (file.get("assumed_zone") for file in files)), None)
    if zone and (meta["bar_ms"] or DAY_MS) < DAY_MS:
        lines.append(f"Times that name no zone were taken as {zone}{'; see --timezone' if zone == 'UTC' else ''}.")
    conflicts = f" ({meta['conflicts']:,} with another close; the last was kept)" if meta["conflicts"] else ""
    bad_rows = sum(file["bad_rows"] for file in files)
    lines.append(f"Dropped {counted(bad_rows, 'bad row')} and {counted(meta['duplicates'], 'duplicate')}{conflicts}.")
    return "\n".join(lines)


def _describe_file(file: dict[str, Any]) -> str:
    columns = ", ".join(role if role == name else f"{role}={name}" for role, name in file["columns"].items())
    text = f"{file['name']}: {columns}{'' if 'volume' in file['columns'] else ', no volume'}"
    if file["bad_rows"]:
        text += f"\n  {file['bad_rows']:,} of {file['rows']:,} rows are bad, such as: {file['first_bad_row']}"
    if file.get("off_scale_rows"):
        text += f"\n  {file['off_scale_rows']:,} of those have prices that are off by a factor, as in another unit."
    if file.get("unadjusted_rows"):
        text += f"\n  {file['unadjusted_rows']:,} of those lack only an adjusted close; --adjusted false keeps them."
    return text
