"""The forecast verb."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...core.errors import require
from ...core.files import write_text
from ...core.messages import counted, say, warn
from ...core.run.folder import StrPath
from ...datamodules.market.bars import DAY_MS, Bars, bar_size_text
from ...datamodules.market.features import FEATURES, MEMORY_BARS, WARM_UP_BARS, bar_features
from ...datamodules.prepare.demo import demos_written_out
from ...datamodules.prepare.market.files import read_bars
from ...datamodules.prepare.market.options import ReadOptions
from ...datamodules.prepare.market.reports import Understood, check_reports, common_bar_size
from ...datamodules.prepare.market.shards import require_few_conflicts, without_duplicates
from ...datamodules.prepare.market.tickers import warn_of_letter_case
from ...datamodules.prepare.sources import list_files
from ...datamodules.prepare.tables import KINDS, is_table_file
from ...lit_models import Conformer
from ..outputs import check_new, check_plot_path, csv_text
from ..weights.trained import load_for
from .forecast_plot import plot_forecasts

_BATCH_SIZE = 16
_COLUMNS = {"ticker": "s", "timestamp": "", "close": "", "horizon": "", "return": ".8f", "p_rise": ".4f"}


def forecast(
    run: StrPath,
    bars: StrPath | Sequence[StrPath],
    out: StrPath | None = None,
    plot: StrPath | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Forecasts from each ticker's latest bar, and returns a row for each ticker and horizon.

    A row has ``ticker``, ``timestamp`` and ``close`` of that bar, ``horizon`` in bars, ``return`` (0.01 is a rise of
    1%) and ``p_rise``; and the return's quantiles, such as ``q0.9``, if the model has any.

    Args:
        run: A Conformer's run folder, checkpoint file or export.
        bars: Files of bars, as ``prepare market`` takes them.
        out: Also write the rows to this new CSV file.
        plot: Also draw them in this new .png, .svg or .pdf file.
        **options: Those of ``prepare market``, such as ``timezone``. By default those of the training data.
    """
    require(not (is_table_file(str(run)) and Path(run).is_file()), f"Give the run first, and then {run}.")
    check_new(out, plot)
    check_plot_path(plot)
    ReadOptions(**options)  # refuses a bad one before the model is read
    model = load_for("forecast", run, Conformer)
    require(model.hparams["bar_seconds"], f"{run} was not trained on MarketShards, so its features are not known.")
    lookback = model.hparams["lookback"]
    bar_ms = round(1000 * model.hparams["bar_seconds"])
    reading = _reading_for(model, bar_ms, options)
    with demos_written_out("market", bars) as sources:
        recent, reports = _read_recent_bars(list_files(sources, is_table_file, KINDS), reading, lookback)
    _check_files(reports, reading, bar_ms, knows_zone="timezone" in model.bar_reading | options)
    warn_of_letter_case(recent.names)
    recent = _with_enough_history(recent, lookback + WARM_UP_BARS, bar_ms)
    if message := model.about_untrained_horizons():
        warn(f"{message} Those forecasts are left out.")
    rows = _forecast_rows(model, recent, bar_ms, reading)
    if out:
        write_text(Path(out), as_csv(rows))
        say(f"Wrote {counted(len(rows), 'forecast')} to {out}.")
    if plot:
        plot_forecasts(recent, rows, bar_ms, Path(plot))
        say(f"Drew {plot}.")
    return rows


def _reading_for(model: Conformer, bar_ms: int, given: dict[str, Any]) -> ReadOptions:
    """Returns the options that the model's own bars were read with, but for those that the user gives."""
    remembered = dict(model.bar_reading)
    # Only daily bars need the model's own rules, since the first ones gave them a time of day, which it has seen.
    rules = remembered.get("market_rules", 1)
    remembered["market_rules"] = rules if bar_ms >= DAY_MS else 2
    reading = ReadOptions(**remembered | given)
    needed = model.hparams["features"] - len(FEATURES)
    require(
        len(reading.extras) == needed,
        f"The model has {counted(needed, 'extra column')}, and --extra_columns names {len(reading.extras)}.",
    )
    return reading


def _timestamp(time_ms: int, bar_ms: int, reading: ReadOptions) -> str:
    """Formats a bar's time in UTC, and a daily bar's as the midnight of its own date."""
    moment = pd.Timestamp(time_ms, unit="ms", tz="UTC")
    if bar_ms >= DAY_MS and time_ms % DAY_MS:
        moment = moment.tz_convert(reading.timezone).tz_localize(None).normalize()
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def _forecast_rows(model: Conformer, bars: Bars, bar_ms: int, reading: ReadOptions) -> list[dict[str, Any]]:
    """Runs the model on the last window of each ticker."""
    inputs = bar_features(bars, bar_ms, model.hparams["max_move"])
    window = np.arange(1 - model.hparams["lookback"], 1)
    last_bars = np.flatnonzero(bars.bars_after() == 0)
    untrained = model.untrained_horizons()
    rows = []
    for start in range(0, len(last_bars), _BATCH_SIZE):
        ends = last_bars[start : start + _BATCH_SIZE]
        features = torch.from_numpy(inputs.features[ends[:, None] + window]).to(model.device)
        volatility = torch.from_numpy(inputs.volatility[ends]).to(model.device)
        with torch.no_grad():
            forecasts = {name: values.tolist() for name, values in model.forecasts(features, volatility).items()}
        for number, end in enumerate(ends):
            last_bar = {
                "ticker": bars.names[bars.ticker[end]],
                "close": float(bars.values["close"][end]),
                "timestamp": _timestamp(int(bars.time[end]), bar_ms, reading),
            }
            rows += [
                last_bar | {"horizon": horizon} | {name: values[number][index] for name, values in forecasts.items()}
                for index, horizon in enumerate(model.horizons)
                if horizon not in untrained
            ]
    return rows


def _read_recent_bars(files: list[str], reading: ReadOptions, lookback: int) -> tuple[Bars, list[Understood]]:
    """Reads the files in chunks, and keeps only the last bars of each ticker, on which its forecast depends."""
    kept: list[Bars] = []
    pending: list[Bars] = []
    reports: list[Understood] = []

    def merge_pending() -> None:
        rows = sum(map(len, pending))
        bars, conflicts = without_duplicates([*kept, *pending])
        require_few_conflicts(conflicts, rows)
        kept[:] = [bars.take(bars.bars_after() < lookback + MEMORY_BARS)]
        pending.clear()

    for name in files:
        for chunk in read_bars(name, reading, reports):
            pending.append(chunk)
            # Waiting for as many rows as are kept makes the time linear in the number of files.
            if sum(map(len, pending)) >= sum(map(len, kept)):
                merge_pending()
    merge_pending()
    return kept[0], reports


def _check_files(reports: list[Understood], reading: ReadOptions, bar_ms: int, knows_zone: bool) -> None:
    """Says what was dropped and assumed, and refuses another bar size than the model's."""
    check_reports(reports, reading)
    for file in reports:
        if file.bad_rows:
            warn(f"Dropped {file.bad_rows:,} bad rows of {file.name}, such as: {file.first_bad_row}")
    if any(file.assumed_zone and not file.is_daily for file in reports):
        advice = "" if knows_zone else " If the training data had a --timezone, give it here too."
        say(f"The times name no zone, and are taken as {reading.timezone}.{advice}")
    found_ms = common_bar_size(reports)
    require(
        found_ms in (None, bar_ms),
        f"These are {bar_size_text(found_ms or 1)} bars, and the model was trained on {bar_size_text(bar_ms)} bars. "
        "Give bars of that size.",
    )


def _with_enough_history(bars: Bars, needed: int, bar_ms: int) -> Bars:
    """Leaves out the tickers with fewer than ``needed`` bars, and refuses bars longer than the model's."""
    counts = np.diff(bars.bounds())
    for name, times in zip(bars.names, np.split(bars.time, bars.bounds()[1:-1]), strict=True):
        # A thinly traded ticker has long gaps, but among enough bars some are adjacent.
        min_gap = int(np.diff(times).min()) if len(times) >= needed else bar_ms
        require(
            min_gap <= 1.1 * bar_ms,
            f"{name} has {bar_size_text(min_gap)} bars, and the model was trained on {bar_size_text(bar_ms)} bars.",
        )
    short = [f"{name} has {count}" for name, count in zip(bars.names, counts, strict=True) if count < needed]
    problem = f"Too little history: a forecast needs {needed} bars, and {', '.join(short[:10])}"
    require(len(short) < len(counts), f"{problem}. Give more bars.")
    if short:
        warn(f"{problem}. {len(short):,} of {len(counts):,} tickers are left out.")
    return bars.take(counts[bars.ticker] >= needed)


def as_csv(rows: list[dict[str, Any]]) -> str:
    quantiles = [name for row in rows[:1] for name in row if name not in _COLUMNS]
    return csv_text(rows, _COLUMNS | dict.fromkeys(quantiles, _COLUMNS["return"]))
