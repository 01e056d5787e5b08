"""The forecast verb."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.errors import require
from ...core.files import write_text
from ...core.messages import counted, say, warn
from ...core.run.folder import StrPath
from ...datamodules.market.bars import Bars, bar_size_text, merge
from ...datamodules.market.features import MEMORY_BARS, WARM_UP_BARS, bar_features
from ...datamodules.prepare.demo import demos_written_out
from ...datamodules.prepare.market.files import ReadOptions, Understood, read_bars
from ...datamodules.prepare.market.shards import common_bar_size, require_few_conflicts, without_duplicates
from ...datamodules.prepare.sources import list_files
from ...datamodules.prepare.tables import KINDS, is_table_file
from ...lit_models import Conformer
from ..weights.trained import load_for
from .forecast_plot import plot_forecasts
from .outputs import check_new, check_plot_path, csv_text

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
    1%) and ``p_rise``.

    Args:
        run: A Conformer's run folder, checkpoint file or export.
        bars: Files of bars, as ``prepare market`` takes them.
        out: Also write the rows to this new CSV file.
        plot: Also draw them in this new .png, .svg or .pdf file.
        **options: Those of ``prepare market``, such as ``timezone``.
    """
    require(not (is_table_file(str(run)) and Path(run).is_file()), f"Give the run first, and then {run}.")
    check_new(out, plot)
    check_plot_path(plot)
    reading = ReadOptions(**options)
    model = load_for("forecast", run, Conformer)
    require(model.hparams["bar_seconds"], f"{run} was not trained on MarketShards, so its features are not known.")
    lookback = model.hparams["lookback"]
    bar_ms = round(1000 * model.hparams["bar_seconds"])
    with demos_written_out("market", bars) as sources:
        recent = _read_recent_bars(list_files(sources, is_table_file, KINDS), reading, lookback, bar_ms)
    recent = _with_enough_history(recent, lookback + WARM_UP_BARS, bar_ms)
    rows = _forecast_rows(model, recent, bar_ms)
    if out:
        write_text(Path(out), as_csv(rows))
        say(f"Wrote {counted(len(rows), 'forecast')} to {out}.")
    if plot:
        plot_forecasts(recent, rows, bar_ms, Path(plot))
        say(f"Drew {plot}.")
    return rows


def _forecast_rows(model: Conformer, bars: Bars, bar_ms: int) -> list[dict[str, Any]]:
    """Runs the model on the last window of each ticker."""
    inputs = bar_features(bars, bar_ms, model.hparams["max_move"])
    window = np.arange(1 - model.hparams["lookback"], 1)
    last_bars = np.flatnonzero(bars.bars_after() == 0)
    rows = []
    for start in range(0, len(last_bars), _BATCH_SIZE):
        ends = last_bars[start : start + _BATCH_SIZE]
        features = torch.from_numpy(inputs.features[ends[:, None] + window]).to(model.device)
        volatility = torch.from_numpy(inputs.volatility[ends]).to(model.device)
        with torch.no_grad():
            log_returns, logits = model(features, volatility)
        for end, returns, p_rises in zip(ends, log_returns.expm1().tolist(), logits.sigmoid().tolist(), strict=True):
            last_bar = {
                "ticker": bars.names[bars.ticker[end]],
                "close": float(bars.values["close"][end]),
                "timestamp": np.datetime_as_string(bars.time[end].astype("datetime64[ms]"), "s", "UTC"),
            }
            for horizon, simple_return, p_rise in zip(model.horizons, returns, p_rises, strict=True):
                rows.append(last_bar | {"horizon": horizon, "return": simple_return, "p_rise": p_rise})
    return rows


def _read_recent_bars(files: list[str], reading: ReadOptions, lookback: int, bar_ms: int) -> Bars:
    """Reads the files in chunks, and keeps only the last bars of each ticker, on which its forecast depends."""
    kept: list[Bars] = []
    report: list[Understood] = []
    for name in files:
        for chunk in read_bars(name, reading, report):
            bars, conflicts = without_duplicates([*kept, chunk])
            require_few_conflicts(conflicts, len(chunk))
            kept = [bars.take(bars.bars_after() < lookback + MEMORY_BARS)]
    for file in report:
        if file.bad_rows:
            warn(f"Dropped {file.bad_rows:,} bad rows of {file.name}, such as: {file.first_bad_row}")
    if reading.timezone == "UTC" and any(file.assumed_zone for file in report):
        say("The times name no zone, and are taken as UTC. If the training data had a --timezone, give it here too.")
    found_ms = common_bar_size(report)
    require(
        found_ms in (None, bar_ms),
        f"These are {bar_size_text(found_ms or 1)} bars, and the model was trained on {bar_size_text(bar_ms)} bars. "
        "Give bars of that size.",
    )
    return merge(kept)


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
    return csv_text(rows, _COLUMNS)
