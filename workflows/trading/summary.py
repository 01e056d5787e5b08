"""Says what a backtest found, as a table and in words."""

from collections.abc import Mapping
from typing import Any

from ...core.messages import counted
from ...lit_models.forecast.table import aligned, is_significant

#: The key of each strategy, and its name for people.
STRATEGIES = {"model": "model", "linear": "linear model", "buy_and_hold": "buy and hold"}


class Backtest(dict[str, Any]):
    """What ``backtest`` returns: a dict that prints as a table."""

    def __str__(self) -> str:
        return "\n".join([*method_lines(self), "", aligned(table_rows(self)), "", self["summary"]])


def _percent(share: float) -> str:
    return f"{share:+,.2%}" if share < 1e6 else f"{share:.1e} times"


def _column(figures: Mapping[str, Any]) -> dict[str, str]:
    sharpe, break_even = figures["sharpe"], figures["break_even_bps"]
    return {
        "gross return": _percent(figures["gross_return"]),
        "net return": _percent(figures["net_return"]),
        "break-even cost, bp": "none" if break_even is None else f"{break_even:,.2f}",
        "turnover a bar": f"{figures['turnover']:.3f}",
        "trades": f"{figures['trades']:,}",
        "worst drawdown": f"{figures['max_drawdown']:.2%}",
        "Sharpe ratio a year": "none" if sharpe is None else f"{sharpe:.2f} +- {figures['sharpe_se']:.2f}",
    }


def table_rows(result: Mapping[str, Any]) -> list[list[str]]:
    columns = [_column(result.get(key, result)) for key in STRATEGIES]
    return [["", *STRATEGIES.values()], *([name, *(column[name] for column in columns)] for name in columns[0])]


def method_lines(result: Mapping[str, Any]) -> list[str]:
    """Says how it traded, and then a line for each period."""
    sides = "Long only" if result["long_only"] else "Long and short"
    chosen = f", the top {result['top_k']}" if result["top_k"] else ""
    fill = f"{counted(result['delay'], 'bar')} after the next open" if result["delay"] else "at the next open"
    lines = [
        f"{sides}{chosen}, {counted(result['horizon'], 'bar')} ahead, filled {fill} for {result['cost_bps']:g} bp."
    ]
    for period in result["periods"]:
        line = f"{period['run']}: {counted(period['tickers'], 'ticker')}, {period['start']} to {period['end']} UTC"
        if period["threshold_bps"] is not None:
            line += f", forecasts beyond {period['threshold_bps']:.2f} bp"
        if period["validation_net_return"] is not None:
            line += f" (the best on validation, with {_percent(period['validation_net_return'])})"
        lines.append(line + (f": {_percent(period['net_return'])}." if len(result["periods"]) > 1 else "."))
    return lines


def verdict(result: Mapping[str, Any]) -> str:
    """Answers in one sentence whether the model would have made money."""
    linear, holding = (result[key]["net_return"] for key in ("linear", "buy_and_hold"))
    others = f"the linear model returned {_percent(linear)}, and buying and holding {_percent(holding)}"
    # A long position in a rising market passes any test against zero.
    if 0 < result["net_return"] <= max(linear, holding):
        others = f"but a baseline did as well or better: {others}"
    if not result["trades"]:
        return f"The model never traded; {others}."
    net, sharpe = result["net_return"], result["sharpe"]
    outcome = f"{'made' if net > 0 else 'lost'} {_percent(abs(net)).lstrip('+')} in {counted(result['days'], 'day')}"
    if net > 0:
        is_sure = sharpe is not None and is_significant(sharpe, result["sharpe_se"], result["days"])
        outcome += ", more than luck explains" if is_sure else ", which may be luck"
    break_even = result["break_even_bps"]
    limit = f"it breaks even at {break_even:,.2f} bp" if break_even > 0 else "it loses even with no costs"
    return f"At {result['cost_bps']:g} bp a trade the model {outcome}, and {limit}; {others}."
