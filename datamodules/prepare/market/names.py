"""The names that vendors give to the columns of bars.

A role is a key of :data:`SYNONYMS`. ``timestamp`` is a whole time or a date, and ``time`` the clock beside a date.
"""

import re
import unicodedata
from functools import lru_cache

#: Each role's column names, in order of preference, as :func:`normalized` spells them.
Synonyms = dict[str, tuple[str, ...]]


@lru_cache(maxsize=1024)
def normalized(name: str) -> str:
    """Turns `<OPEN>`, `1. open` and `Open (USD)` into open, and drops accents."""
    without_number_or_unit = re.sub(r"^\d+\. |(?<=\w) ?[(\[].*[)\]]$", "", name.strip())
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", without_number_or_unit)).lower()


#: The names that market rules 1 know. A run that was prepared with those must get the same columns again.
FIRST_SYNONYMS: Synonyms = {
    "timestamp": (
        *("timestamp", "timestamps", "datetime", "opentime", "tsevent", "windowstart", "unix", "unixtime"),
        *("unixtimestamp", "epoch", "gmttime", "localtime", "timeutc", "ts", "t", "date", "tradedate"),
        *("dtyyyymmdd", "day", "time", "index", "indexlevel0"),
    ),
    "time": ("time",),
    "ticker": ("ticker", "symbol", "pair", "instrument", "sym", "code", "stock", "name"),
    "open": ("open", "openprice", "priceopen", "opening", "o", "first"),
    "high": ("high", "highprice", "pricehigh", "h", "max", "hi"),
    "low": ("low", "lowprice", "pricelow", "l", "min", "lo"),
    "close": ("close", "closeprice", "priceclose", "closelast", "closing", "c", "last", "lastprice", "price"),
    "volume": ("volume", "vol", "v", "basevolume", "totalvolume", "volumefrom", "tickvolume", "tickvol"),
}
# Those of exchanges and data services; then Polish, German, Spanish, Portuguese, French, Italian, Russian,
# Chinese, Japanese and Korean.
_FURTHER_NAMES = {
    "timestamp": "tradingdate tradingday tradetime traddt date1 observationdate snappedat timeopen navdate "
    "data datum fecha дата 日期 交易日期 时间 時間 日付 날짜 일자",
    "time": "czas zeit uhrzeit hora heure ora время 时间 時間 時刻 시간",
    "ticker": "tscode tickersymbol tckrsymb stockcode stocksymbol sccode scripcode securityid securitycode secid "
    "permno ric isin asset coin walor simbolo codigo ativo symbole тикер "
    "股票代码 证券代码 代码 證券代號 コード 종목코드",
    "open": "openingprice opnpric otwarcie eröffnung eröffn erster apertura abertura ouverture ouv "
    "откр открытие 开盘 开盘价 開盤 開盤價 始値 시가",
    "high": "highest highestprice dayhigh hghpric najwyższy hoch höchst máximo máxima plushaut haut massimo "
    "макс максимум 最高 最高价 最高價 高値 고가",
    "low": "lowest lowestprice daylow lwpric najniższy tief tiefst mínimo mínima plusbas bas minimo "
    "мин минимум 最低 最低价 最低價 安値 저가",
    "close": "closingprice clspric zamknięcie schluss schlusskurs zuletzt cierre fechamento último clôture "
    "fermeture dernier chiusura цена закрытие 收盘 收盘价 收盤 收盤價 終値 종가 nav",
    "volume": "noofshares noofshrs numberofshares sharestraded tradedshares totaltradedquantity tottrdqty ttltrdqnty "
    "ttltradgvol tradedquantity tradedqty quantity qty shares wolumen volumen stück stücke quantidade volumi "
    "объём 成交量 成交股數 出来高 거래량",
    "adjusted_close": "adjclose adjustedclose closeadj closeadjusted adjcloseprice adjustedcloseprice adjprice "
    "cierreajustado fechamentoajustado 調整後終値",
}
#: These may also mean something else, so any other name of their role wins over them.
_VAGUE_NAMES = ("index", "indexlevel0", "name", "last", "lastprice", "price", "nav")
#: A column of such a name has tickers only if it has several values. One alone may be a class, such as ETF.
VAGUE_TICKER_NAMES = ("securityid", "secid", "permno", "ric", "isin", "asset", "coin", "codigo", "ativo")


def _joined(role: str) -> tuple[str, ...]:
    names = (*FIRST_SYNONYMS.get(role, ()), *map(normalized, _FURTHER_NAMES[role].split()))
    return tuple(sorted(dict.fromkeys(names), key=lambda name: name in _VAGUE_NAMES))


SYNONYMS: Synonyms = {role: _joined(role) for role in _FURTHER_NAMES}
