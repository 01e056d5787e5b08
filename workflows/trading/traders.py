"""The strategies that book a tape to an account: one that follows forecasts, and one that buys and holds."""

from collections.abc import Iterable
from dataclasses import replace
from tempfile import TemporaryFile

import numpy as np

from ...core.errors import UserError
from ...core.run.folder import StrPath
from .account import Account
from .positions import Positions, Rule
from .tape import LastValues, Stretch, replay, save

#: The thresholds to choose from leave out these shares of the validation split's forecasts, the smallest first.
_SHARES_LEFT_OUT = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
_SAMPLE_ROWS = 1 << 18


def _sums_by_time(time: np.ndarray, *columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the distinct times, and each column's sum for each."""
    times, index = np.unique(time, return_inverse=True)
    return times, *(np.bincount(index, column) for column in columns)


class Trader:
    """Trades one column of a tape's forecasts by a rule."""

    def __init__(self, rule: Rule, forecaster: int, account: Account) -> None:
        self.account = account
        self._positions = Positions(rule, forecaster)
        self._held = LastValues()

    def trade(self, stretch: Stretch) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of the bars at which a position changes, and the new positions."""
        positions = self._positions.at(stretch)
        held = self._held.shift(stretch.ticker, positions)
        self.account.add(*_sums_by_time(stretch.time, held * np.expm1(stretch.move), np.abs(positions - held)))
        rows = np.flatnonzero(positions != held)
        self.account.trades += len(rows)
        self.account.masked_bars += int((stretch.is_masked & ((held != 0) | (positions != 0))).sum())
        return rows, positions[rows]


class Holder:
    """Buys equal amounts of the tickers that there are at the tape's start, and sells them at its end."""

    def __init__(self, account: Account) -> None:
        self.account = account
        self._log_values = LastValues()
        self._tickers = 0
        #: The worth of all the holdings, each of which began at 1.
        self._worth = 0.0

    def trade(self, stretch: Stretch) -> None:
        is_opening = not self._tickers
        if is_opening:
            self._tickers = int(stretch.tickers.min())
            self._worth = self._tickers
        ticker = stretch.ticker
        move = np.where(ticker < self._tickers, stretch.move, 0)
        totals = np.cumsum(move)
        log_value = self._log_values.of(ticker) + totals - (totals - move)[np.searchsorted(ticker, ticker)]
        times, gains = _sums_by_time(
            stretch.time, np.exp(log_value) - np.exp(self._log_values.shift(ticker, log_value))
        )
        worth = self._worth + np.cumsum(gains)
        self._worth = worth[-1]
        turnover = np.zeros(len(times))
        turnover[0] = is_opening or stretch.is_closing
        self.account.trades += int(turnover[0]) * self._tickers
        self.account.masked_bars += int((stretch.is_masked & (ticker < self._tickers)).sum())
        self.account.add(times, gains / (worth - gains), turnover)


def best_rules(tape: Iterable[Stretch], rule: Rule, cost: float, scratch: StrPath) -> list[tuple[Rule, float]]:
    """Returns for each forecaster the rule whose threshold earns most on the tape after costs, and that net return.

    The tape is read twice, so it is kept in a file under ``scratch`` meanwhile.
    """
    with TemporaryFile(dir=scratch) as file:
        sample, step = None, 1
        for stretch in tape:
            save(stretch, file)
            sample = (
                stretch.forecasts[::step] if sample is None else np.concatenate([sample, stretch.forecasts[::step]])
            )
            if len(sample) > _SAMPLE_ROWS:
                sample, step = sample[::2], 2 * step
        if sample is None:
            raise UserError("The validation split has no bars. Move --data.val_start, or give --threshold_bps.")
        traders = []
        for column, forecasts in enumerate(sample.T):
            sizes = forecasts[forecasts > 0] if rule.long_only else np.abs(forecasts[~np.isnan(forecasts)])
            thresholds = [0.0, *np.quantile(sizes, _SHARES_LEFT_OUT).tolist()] if len(sizes) else [0.0]
            rules = [replace(rule, threshold=threshold) for threshold in thresholds]
            traders.append({candidate: Trader(candidate, column, Account(cost)) for candidate in rules})
        for stretch in replay(file):
            for trader in (trader for candidates in traders for trader in candidates.values()):
                trader.trade(stretch)
    best = [max(candidates.items(), key=lambda item: item[1].account.log_net_return) for candidates in traders]
    return [(chosen, float(np.expm1(trader.account.log_net_return))) for chosen, trader in best]
