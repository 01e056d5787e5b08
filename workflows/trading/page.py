"""Draws a backtest on one self-contained page."""

from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np

from ..reporting.charts import color_of, svg_of
from ..reporting.html_report import page
from .account import Account
from .summary import STRATEGIES, method_lines, table_rows


def page_html(result: Mapping[str, Any], accounts: Mapping[str, Account]) -> str:
    header, *rows = table_rows(result)
    table = _row("th", header) + "".join(_row("td", row) for row in rows)
    curves = [np.array(list(accounts[key].curve.values())).T for key in STRATEGIES]
    charts = _chart(
        "Capital after costs, from 1", [(time, np.exp(capital.clip(-30, 30))) for time, capital, _ in curves]
    )
    charts += _chart("Drawdown, %", [(time, 100 * np.expm1(drawdown)) for time, _, drawdown in curves])
    body = (
        f"<div>{escape(result['summary'])}</div><p>{'<br>'.join(map(escape, method_lines(result)))}</p>"
        f'<div class="charts wide">{charts}</div><h2>Figures</h2><div class="scroll"><table>{table}</table></div>'
    )
    return page("backtest", "Backtest of " + ", ".join(period["run"] for period in result["periods"]), body)


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _chart(title: str, curves: list[tuple[np.ndarray, np.ndarray]]) -> str:
    from matplotlib import dates

    def draw(axes: Any) -> None:
        for index, (time, values) in reversed(list(enumerate(curves))):
            axes.plot(time.astype("datetime64[ms]"), values, color=color_of(index), linewidth=1.2)
        all_values = np.concatenate([values for _, values in curves])
        if all_values.min() > 0 and all_values.max() > 20 * all_values.min():
            axes.set_yscale("log")
            axes.minorticks_off()
        locator = dates.AutoDateLocator(minticks=3, maxticks=6)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator, show_offset=False))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:.4g}")

    legend = " ".join(
        f'<b style="color: {color_of(index)}">{name}</b>' for index, name in enumerate(STRATEGIES.values())
    )
    return (
        f"<figure><figcaption><span>{title}</span> {legend}</figcaption>"
        f'<div role="img" aria-label="{title}">{svg_of(draw)}</div></figure>'
    )
