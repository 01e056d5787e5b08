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
from ...datamodules.prepare.market.files import ReadOptions, Understood, read_bars
from ...datamodules.prepare.market.shards import common_bar_size, require_few_conflicts, without_duplicates
from ...datamodules.prepare.sources import list_files
from ...datamodules.prepare.tables import KINDS, is_table_file
from ..command.preparation import demos_written_out
from ..weights.trained import load_for
from .forecast_plot import plot_forecasts
from .outputs import check_new, check_plot_path, csv_text

_TICKERS_AT_ONCE = 16
_COLUMNS = {"ticker": "s", "timestamp": "", "close": "", "horizon": "", "return": ".8f", "p_rise": ".4f"}


def forecast(
    run: StrPath,
    bars: StrPath | Sequence[StrPath],
    out: StrPath | None = None,
    plot: StrPath | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Forecast from each ticker's latest bar: a row for each ticker and horizon.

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
    model = load_for("forecast", run)
    require(model.hparams["bar_seconds"], f"{run} was not trained on MarketShards, so its features are not known.")
    lookback, bar_ms = model.hparams["lookback"], round(1000 * model.hparams["bar_seconds"])
    with demos_written_out("market", bars) as sources:
        recent = _recent_bars(list_files(sources, is_table_file, KINDS), reading, lookback, bar_ms)
    made = bar_features(recent, bar_ms, model.hparams["max_move"])

    rows = []
    last_rows = np.flatnonzero(recent.bars_after() == 0)
    for ends in np.split(last_rows, range(_TICKERS_AT_ONCE, len(last_rows), _TICKERS_AT_ONCE)):
        inputs = made.features[ends[:, None] + np.arange(1 - lookback, 1)], made.volatility[ends]
        with torch.no_grad():
            returns, logits = model(*(torch.from_numpy(part).to(model.device) for part in inputs))
        for end, own_returns, chances in zip(ends, returns.expm1().tolist(), logits.sigmoid().tolist(), strict=True):
            bar = {"ticker": recent.names[recent.ticker[end]], "close": float(recent.values["close"][end])}
            bar["timestamp"] = np.datetime_as_string(recent.time[end].astype("datetime64[ms]"), "s", "UTC")
            by_horizon = zip(model.horizons, own_returns, chances, strict=True)
            rows += [bar | {"horizon": h, "return": value, "p_rise": chance} for h, value, chance in by_horizon]
    if out:
        write_text(Path(out), as_csv(rows))
        say(f"Wrote {counted(len(rows), 'forecast')} to {out}.")
    if plot:
        plot_forecasts(recent, rows, bar_ms, Path(plot))
        say(f"Drew {plot}.")
    return rows


def _recent_bars(files: list[str], reading: ReadOptions, lookback: int, bar_ms: int) -> Bars:
    """All that a forecast depends on, of the tickers that have enough."""
    kept: list[Bars] = []
    report: list[Understood] = []
    for name in files:
        for chunk in read_bars(name, reading, report):
            bars, conflicts = without_duplicates([*kept, chunk])
            require_few_conflicts(conflicts, len(chunk))
            kept = [bars.take(bars.bars_after() < lookback + MEMORY_BARS)]
    for seen in report:
        if seen.bad_rows:
            warn(f"Dropped {seen.bad_rows:,} bad rows of {seen.name}, such as: {seen.first_bad_row}")
    if reading.timezone == "UTC" and any(seen.assumed_zone for seen in report):
        say("The times name no zone, and are taken as UTC. If the training data had a --timezone, give it here too.")
    found = common_bar_size(report)
    require(
        found in (None, bar_ms),
        f"These are {bar_size_text(found or 1)} bars, and the model was trained on {bar_size_text(bar_ms)} bars. "
        "Give bars of that size.",
    )
    bars, needed = merge(kept), lookback + WARM_UP_BARS
    counts = np.diff(bars.bounds())
    for name, times in zip(bars.names, np.split(bars.time, bars.bounds()[1:-1]), strict=True):
        # A thinly traded ticker has long gaps, but among enough bars some are adjacent.
        closest = int(np.diff(times).min()) if len(times) >= needed else bar_ms
        require(
            closest <= 1.1 * bar_ms,
            f"{name} has {bar_size_text(closest)} bars, and the model was trained on {bar_size_text(bar_ms)} bars.",
        )
    short = [f"{name} has {count}" for name, count in zip(bars.names, counts, strict=True) if count < needed]
    problem = f"Too little history: a forecast needs {needed} bars, and {', '.join(short[:10])}"
    require(len(short) < len(counts), f"{problem}. Give more bars.")
    if short:
        warn(f"{problem}. {len(short):,} of {len(counts):,} tickers are left out.")
    return bars.take(counts[bars.ticker] >= needed)


def as_csv(rows: list[dict[str, Any]]) -> str:
    return csv_text(rows, _COLUMNS)
