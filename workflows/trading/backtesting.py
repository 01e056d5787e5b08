"""The backtest verb."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from ...core.errors import require, require_positive
from ...core.files import atomic_file, write_json, write_text
from ...core.messages import say, warn
from ...core.run.folder import StrPath, shown
from ...datamodules.market.bars import time_text
from ...datamodules.prepare.sources import as_names
from ..outputs import as_text_cell
from .account import BASIS_POINT, Account
from .page import page_html
from .period import Period
from .positions import Rule
from .summary import STRATEGIES, Backtest, verdict
from .tape import Stretch
from .traders import Holder, Trader, best_rules

_MAX_COST_BPS = 1000
_MAX_DELAY = 10_000


def backtest(
    runs: StrPath | Sequence[StrPath],
    cost_bps: float = 5.0,
    horizon: int | None = None,
    delay: int = 0,
    long_only: bool = False,
    top_k: int | None = None,
    threshold_bps: float | None = None,
    data: Mapping[str, Any] | None = None,
) -> Backtest:
    """Trades a Conformer's test split from its forecasts. Returns what it writes to RUN/metrics/backtest.json.

    Beside that it writes backtest.csv, with each change of position, and backtest.html, with the equity curve.

    Args:
        runs: A run folder, or several with successive test splits. Those are joined, and the latest takes the files.
        cost_bps: Paid on every change of position, in basis points of the amount traded.
        horizon: Trade the forecast this many bars ahead, and hold for as long. By default the model's shortest.
        delay: Fill this many bars after the open that follows the forecast.
        long_only: Never sell short.
        top_k: Buy the k tickers with the highest forecasts, and sell the k lowest.
        threshold_bps: Instead, trade each forecast beyond this. By default it is chosen on the validation split.
        data: Other arguments for the DataModule, such as ``{"path": "newer-bars"}``.
    """
    require(0 <= cost_bps <= _MAX_COST_BPS, f"--cost_bps must be between 0 and {_MAX_COST_BPS}.")
    require(isinstance(delay, int) and 0 <= delay <= _MAX_DELAY, f"--delay must be between 0 and {_MAX_DELAY} bars.")
    require(threshold_bps is None or 0 <= threshold_bps < math.inf, "--threshold_bps must be 0 or more.")
    require(top_k is None or threshold_bps is None, "Give --top_k or --threshold_bps, not both.")
    require_positive("", top_k=top_k, horizon=horizon)
    periods = _successive([Period(run, data or {}) for run in as_names(runs)])
    horizon = horizon or min(periods[0].model.horizons)
    for period in periods:
        period.require_horizon(horizon)
    rule = Rule(horizon, delay, long_only, top_k, (threshold_bps or 0) * BASIS_POINT)
    accounts = {name: Account(cost_bps * BASIS_POINT, (periods[0].start, periods[-1].end)) for name in STRATEGIES}
    folder = periods[-1].folder.metrics
    with atomic_file(folder / "backtest.csv") as file:
        file.write(b"ticker,timestamp,filled_at,price,position\n")
        is_chosen = top_k is None and threshold_bps is None
        traded = [_trade(period, rule, is_chosen, accounts, file) for period in periods]

    settings = {"cost_bps": cost_bps, "horizon": horizon, "delay": delay, "long_only": long_only, "top_k": top_k}
    figures = {name: account.figures() for name, account in accounts.items()}
    result = Backtest(**figures.pop("model"), **settings, **figures, periods=traded)
    result["summary"] = verdict(result)
    write_json(folder / "backtest.json", result)
    write_text(folder / "backtest.html", page_html(result, accounts))
    if masked := result["masked_bars"]:
        warn(
            f"Positions were held over {masked:,} masked bars. A likely split counts as no move, and a jump with its "
            "rebound as their sum. If the prices have no splits, prepare them with `--adjusted true`."
        )
    say(f"Wrote backtest.json, backtest.csv and backtest.html in {shown(Path(folder))}.")
    return result


def _successive(periods: list[Period]) -> list[Period]:
    """Sorts the periods by time, and refuses those that cannot be joined."""
    require(periods, "Give a run to backtest.")
    periods = sorted(periods, key=lambda period: period.start)
    for earlier, later in pairwise(periods):
        require(
            earlier.end <= later.start,
            f"The test splits overlap: that of {earlier.name} ends at {time_text(earlier.end)}, and that of "
            f"{later.name} begins at {time_text(later.start)} UTC. Train each run with the next one's "
            "--data.test_start as its --data.end.",
        )
        require(
            earlier.model.hparams["bar_seconds"] == later.model.hparams["bar_seconds"],
            f"{earlier.name} and {later.name} have bars of different sizes. Backtest each alone.",
        )
    return periods


def _trade(
    period: Period, rule: Rule, chooses_threshold: bool, accounts: Mapping[str, Account], file: IO[bytes]
) -> dict[str, Any]:
    """Books one period to the accounts, and writes the model's trades. Returns its entry under ``periods``."""
    say(f"Using {period.trained}.")
    tape = period.tape("test", rule.horizon)
    if rule.top_k and tape.names:
        needed = rule.top_k + 1 if rule.long_only else 2 * rule.top_k
        require(
            len(tape.names) >= needed, f"--top_k {rule.top_k} needs {needed} tickers, and there are {len(tape.names)}."
        )
    rules, on_validation = [rule, rule], None
    if chooses_threshold:
        chosen = best_rules(period.tape("val", rule.horizon), rule, accounts["model"].cost, period.folder.root)
        rules, on_validation = [one for one, _ in chosen], chosen[0][1]
    model, linear = Trader(rules[0], 0, accounts["model"]), Trader(rules[1], 1, accounts["linear"])
    holder = Holder(accounts["buy_and_hold"])
    before = model.account.log_net_return
    forecasts = 0
    for stretch in tape:
        _write_trades(stretch, *model.trade(stretch), tape.names, file)
        linear.trade(stretch)
        holder.trade(stretch)
        forecasts += int((~np.isnan(stretch.forecasts[:, 0])).sum())
    require(forecasts, f"The test split of {period.name} has no bar with enough history for a forecast.")
    return {
        "run": period.name,
        "step": period.trained.checkpoint["global_step"],
        "start": time_text(period.start),
        "end": time_text(period.end),
        "tickers": len(tape.names),
        "threshold_bps": None if rule.top_k else rules[0].threshold / BASIS_POINT,
        "validation_net_return": on_validation,
        "net_return": float(np.expm1(model.account.log_net_return - before)),
    }


def _write_trades(stretch: Stretch, rows: np.ndarray, positions: np.ndarray, names: list[str], file: IO[bytes]) -> None:
    order = np.argsort(stretch.time[rows], kind="stable")
    rows = rows[order]
    columns = {
        "ticker": pa.array(map(as_text_cell, names), pa.string()).take(stretch.ticker[rows]),
        "timestamp": pa.array(stretch.time[rows], pa.timestamp("ms", "UTC")),
        "filled_at": pa.repeat("close" if stretch.is_closing else "open", len(rows)),
        "price": stretch.price[rows].astype(np.float32),
        "position": positions[order],
    }
    csv.write_csv(pa.table(columns), file, csv.WriteOptions(include_header=False))
