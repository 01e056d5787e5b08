import gzip
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litrig.core import UserError
from litrig.datamodules.prepare import prepare_market
from litrig.datamodules.prepare.market import cells, times

TIMES = [datetime(2024, 1, 31, 10, tzinfo=UTC) + timedelta(hours=hours) for hours in range(30)]
CLOSES = [1200.5 + 3.25 * (number * number % 7) + number for number in range(31)]
BARS = [
    (t, o, max(o, c) + 1.5, min(o, c) - 0.75, c, 1000 + n)
    for n, (t, o, c) in enumerate(zip(TIMES, CLOSES, CLOSES[1:], strict=False))
]
HEADER = "timestamp,open,high,low,close,volume"


def lines(row="{t:%Y-%m-%d %H:%M:%S},{o},{h},{l},{c},{v}", header=HEADER):
    rows = [row.format(t=t, s=int(t.timestamp()), o=o, h=h, l=low, c=c, v=v) for t, o, h, low, c, v in BARS]
    return "\n".join([header, *rows] if header else rows) + "\n"


def prepared(content, name="ACME_1h.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    meta = prepare_market(name, "out", **options)
    return pd.concat(map(pd.read_parquet, sorted(Path("out").glob("*.parquet")))), meta


def rows_of(frame):
    return [tuple(row) for row in frame.drop(columns="ticker").itertuples(index=False)]


SPELLINGS = {
    "clean": lines(),
    "windows, title, blank rows": "\ufeffPrices, as exported\n\n" + lines().replace("\n", "\r\n,,,,,\r\n"),
    "a title with numbers and other delimiters": "Sheet 1;2;3;4 of 2024|01|31\n" + lines(),
    "bars in one cell": lines("{s},{o},{h},{l},{c},{v},", HEADER + ",note").replace(",1003,", ",1003,0|1|2|3|4"),
    "newest first": "\n".join([HEADER, *reversed(lines(header=None).splitlines())]),
    "reordered": lines("{v},{c},0,{t:%Y-%m-%dT%H:%M:%SZ},{l},{h},{o}", "Vol.,Close,Adj Close,Date,LOW,High (USD),open"),
    "seconds": lines("{s},{o},{h},{l},{c},{v}"),
    "milliseconds, no header": lines("{s}000,{o},{h},{l},{c},{v},{s}999,7", None),
    "microseconds": lines("{s}000000,{o},{h},{l},{c},{v}"),
    "nanoseconds": lines("{s}000000000,{o},{h},{l},{c},{v}"),
    "low first, no header": lines("{s},{l},{h},{o},{c},{v}", None),
    "compact, no header": lines("{t:%Y%m%d %H%M%S};{o};{h};{l};{c};{v}", None),
    "ticker first, no header": lines("ACME,{t:%Y%m%d},{t:%H%M%S},{o},{h},{l},{c},{v}", None),
    "date and time apart": lines(
        "{t:%Y.%m.%d}\t{t:%H:%M}\t{o}\t{h}\t{l}\t{c}\t{v}\t0",
        "<DATE>\t<TIME>\t<OPEN>\t<HIGH>\t<LOW>\t<CLOSE>\t<TICKVOL>\t<VOL>",
    ),
    "dollars": lines(
        '{t:%m/%d/%y %I:%M %p}, "${c:,}", "{v:,}", ${o}, ${h}, ${l}', "Date, Close/Last, Volume, Open, High, Low"
    ),
    "decimal commas": lines("{t:%d/%m/%Y %H:%M};{o};{h};{l};{c};{v}", HEADER.replace(",", ";")).replace(".", ","),
    "GMT with an offset": lines("{t:%d.%m.%Y %H:%M:%S}.000 GMT+0000,{o},{h},{l},{c},{v}")
    .replace("10:00:00.000 GMT+0000", "05:00:00.000 GMT-0500")
    .replace("11:00:00.000 GMT+0000", "19:00:00 UTC+8"),
    "two spaces, a stray quote": lines("{t:%Y%m%d  %H:%M:%S},{o},{h},{l},{c},{v}").replace(",1003", ',"1003'),
    "timestamp and time": lines("{t:%Y-%m-%d},{t:%H:%M},{o},{h},{l},{c},{v}", "Timestamp,Time,o,h,l,c,v"),
    "six names over seven fields": lines(
        "{t:%Y-%m-%d},{t:%H:%M:%S},{o},{h},{l},{c},{v}", "Date,Open,High,Low,Close,Volume"
    ),
    "no name for the index, as R writes": lines(header="Open,High,Low,Close,Volume"),
    "a line break in a cell": lines("{s},,{o},{h},{l},{c},{v}", "time,note,o,h,l,c,v").replace(
        ",,1200.5,", ',"halted,\n\n""twice""\n",1200.5,'
    ),
    "two stray quotes": lines().replace(",1003", ',"1003').replace(",1005", ',1005"'),
    "Chinese": lines("{t:%Y-%m-%d %H:%M},{o},{c},{h},{l},{v},9", "时间,开盘,收盘,最高,最低,成交量,成交额"),
    "Polish": lines(
        "{t:%Y-%m-%d},{t:%H:%M},{o},{h},{l},{c},{v}", "Data,Czas,Otwarcie,Najwyższy,Najnizszy,Zamknięcie,Wolumen"
    ),
    "shares": lines(
        "{t:%d-%B-%Y %H:%M},{o},{h},{l},{c},{v},7",
        "Date,Open Price,High Price,Low Price,Close Price,No.of Shares,No. of Trades",
    ),
    "the volume's unit": lines("{s},{o},{h},{l},{c},9,{v}", "unix,open,high,low,close,Volume USD,Volume BTC"),
    "full-width digits": lines().translate({digit: digit + 0xFEE0 for digit in b"0123456789"}),
    "an epoch with thousands marks": lines('"{s:,}",{o},{h},{l},{c},{v}'),
    "month names": lines('"{t:%b %d, %Y %H:%M}",{o},{h},{l},{c},{v}'),
    "three header rows": lines(
        "{t:%Y-%m-%d %H:%M}+00:00,{c},{h},{l},{o},{v}",
        "Price,Close,High,Low,Open,Volume\nTicker,ACME,ACME,ACME,ACME,ACME\nDatetime,,,,,",
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_bars(spelling):
    frame, meta = prepared(SPELLINGS[spelling])
    assert rows_of(frame) == BARS
    assert list(frame.columns) == ["timestamp", "ticker", "open", "high", "low", "close", "volume"]
    assert (meta["tickers"], meta["bar_ms"], meta["shards"]) == (["ACME"], 3_600_000, 2)
    assert meta["files"][0]["bad_rows"] == 0


def test_gzip_zip_and_parquet_with_text_prices():
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.writestr("deep/B-2024-01.csv", lines())
        archive.writestr("__MACOSX/._B.csv", "junk")
    Path("a.csv.GZ").write_bytes(gzip.compress(lines().encode()))
    frame = pd.DataFrame(BARS, columns=HEADER.split(",")).astype({"open": str, "close": str})
    frame.set_index("timestamp").to_parquet("BRK.B_1h.parquet")
    assert prepare_market(".", "out")["tickers"] == ["A", "B", "BRK.B"]
    for _, own in pd.concat(map(pd.read_parquet, sorted(Path("out").glob("*.parquet")))).groupby("ticker"):
        assert rows_of(own) == BARS


def test_na_and_nan_are_tickers_and_volume_may_be_missing():
    table = lines("NA,{s},{o},{h},{l},{c}", "Symbol,time,o,h,l,c") + lines("NAN,{s},{o},{h},{l},{c}", None)
    frame, meta = prepared(table)
    assert meta["tickers"] == ["NA", "NAN"]
    assert (frame.volume == 0).all()


def test_times_without_a_zone_follow_the_option_and_others_their_own():
    text = lines().replace("2024-01-31 10:00:00", "2024-01-31 10:00:00-05:00")
    frame, meta = prepared(text, timezone="America/New_York", ticker="X")
    assert list(frame.timestamp) == [time + timedelta(hours=5) for time in TIMES]
    assert meta["tickers"] == ["X"]


def test_bad_rows_and_duplicates_are_dropped_and_reported(litrig):
    bad = [
        "2024-02-00 01:00:00,1,2,1,1,1",
        "2024-13-01 01:00:00,1,2,1,1,1",
        "2024-03-01,null,,,,",
        "2024-03-02,5,4,6,5,1",
    ]
    Path("ACME.csv").write_text(lines() + "\n".join([*bad, "2024-03-03,1,200.5,2,1,1,1", lines().splitlines()[3]]))
    printed = litrig("prepare", "market", "ACME.csv", "--out", "out")
    assert "30 1-hour bars of ACME, from 2024-01-31 10:00 to 2024-02-01 15:00 UTC" in printed
    assert "Dropped 5 bad rows and 1 duplicate." in printed
    assert "2024-02-00" in printed


@pytest.mark.parametrize(
    ("content", "message", "cure"),
    [
        (
            lines("{t:%d/%m/%Y %H:%M},{o},{h},{l},{c},{v}").replace("31/01", "02/02"),
            "Give date_order dmy",
            {"date_order": "dmy"},
        ),
        (
            lines(header="kedy,prva,max,min,posledna,volume"),
            "no column for timestamp, open, close.*with columns",
            {"columns": "timestamp=KEDY,open=prva,close=5"},
        ),
        (
            lines("{s},{o:.0f}000000000,{h:.0f}000000000,{l:.0f}000000000,{c:.0f}000000000,1"),
            "Give price_scale",
            {"price_scale": 1e-9},
        ),
        (lines("{s};{o:,.0f};{h:,.0f};{l:,.0f};{c:,.0f}", "t;o;h;l;c"), "Give decimal", {"decimal": "."}),
        (lines("{s},{c},{h},{l},{o},{v}", None), "close seems to come before its open", {"columns": "open=5,close=2"}),
        (lines().encode("utf-16"), "Give its encoding", {"encoding": "utf-16"}),
        (
            lines("{t:%Y-%m-%d},{t:%H:%M},{o},{h},{l},{c}", "date,hodina,o,h,l,c"),
            "lack their clock",
            {"columns": "time=hodina"},
        ),
    ],
    ids=["day or month", "unknown columns", "price scale", "comma", "close first", "encoding", "clock"],
)
def test_what_is_ambiguous_is_refused_with_the_option_that_settles_it(content, message, cure):
    with pytest.raises(UserError, match=message):
        prepared(content)
    assert [path.name for path in Path().iterdir()] == ["ACME_1h.csv"]
    assert prepared(content, **cure)[0].close.max() == pytest.approx(max(CLOSES), abs=0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no table of bars"),
        (lines("{s:.5e},{o},{h},{l},{c},{v}"), "a spreadsheet has rounded times"),
        (lines("{s},{o},{l},{h},{c},{v}"), "30 of the 30 rows .* are no bars"),
        (lines("{s},{o},{h},{l},{c},{c}", "date,open,high,low,close,close"), "several columns named close"),
        (lines() + lines(header="timestamp,close,high,low,open,volume"), "second header, in another order"),
        (lines("{t:%Y%m%d%H},{o},{h},{l},{c},{v}"), "epochs or YYYYMMDDHH"),
        (lines("24/01/{t:%H},{o},{h},{l},{c},{v}"), "year of two digits"),
        (lines("{t:%b %d %H:%M},{o},{h},{l},{c},{v}"), "are no bars"),
        (lines("{s},{o},{h},{l},{c},{v} Mio"), "volumes such as 1000 Mio"),
        (lines("{s};999;1.002;998;1.001", "t;o;h;l;c"), "Give decimal"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_no_table_of_bars_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        prepared(content)


@pytest.mark.parametrize("header", [HEADER, None])
def test_a_bad_first_row_is_counted_and_decides_nothing(header):
    frame, meta = prepared(lines(header=header).replace(",1200.5,", ",n/a,", 1))
    assert (rows_of(frame), meta["files"][0]["bad_rows"]) == (BARS[1:], 1)


@pytest.mark.parametrize(("volume", "close"), [("25259,1", 4.252), ("7,459,400", 4252)])
def test_the_volume_settles_what_a_comma_in_the_prices_is(volume, close):
    frame, _ = prepared(lines(f"{{s}};4,255;4,256;4,251;4,252;{volume}", "t;o;h;l;c;v"))
    assert set(frame.close) == {close}


def test_files_of_two_bar_sizes_are_refused():
    Path("A.csv").write_text(lines())
    Path("B.csv").write_text(lines("2023-01-01 00:{t:%H}:00,{o},{h},{l},{c},{v}")[:600].rpartition("\n")[0])
    with pytest.raises(UserError, match=r"1-minute bars, and .*A\.csv 1-hour bars"):
        prepare_market(".", "out")


@given(
    st.lists(st.datetimes(datetime(1975, 1, 1), datetime(2060, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(
        [
            "%Y-%m-%dT%H:%M:%S",
            "%Y/%m/%d %H:%M:%S",
            "%d.%m.%Y %H:%M:%S",
            "%Y%m%d%H%M%S",
            "%d %B %Y %I:%M:%S %p",
            "%d-%m-%y %H:%M:%S",
        ]
    ),
)
def test_any_time_in_any_spelling(moments, spelling):
    column = pd.Series([moment.strftime(spelling) for moment in moments])
    expected = [moment.replace(microsecond=0, tzinfo=UTC) for moment in moments]
    assert list(pd.to_datetime(times.parse(column, None, True, "x").moments("UTC"), unit="ms", utc=True)) == expected


@given(
    st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(
        ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y%m%d", "%d-%b-%Y", "%d/%m/%Y", "%m/%d/%Y", "%Y-%m-%dT%H:%M:%S-03:30", "%s"]
    ),
    st.booleans(),
)
def test_a_column_of_one_spelling_reads_as_it_would_among_others(moments, spelling, day_first):
    texts = [moment.strftime(spelling) for moment in moments]
    alone, mixed = (times.parse(pd.Series(column), None, day_first, "x") for column in (texts, [*texts, "never"]))
    for read in (times.Written.moments, times.Written.dates):
        assert read(alone, "Asia/Tokyo").tolist() == read(mixed, "Asia/Tokyo").tolist()[:-1]


@given(st.lists(st.integers(1, 10**12), min_size=1, max_size=4), st.sampled_from([",.", ".,", " ,", "'."]))
def test_any_price_with_any_marks(cents, marks):
    column = pd.Series([f"{value / 100:,.2f}".translate(str.maketrans(",.", marks)) for value in cents])
    assert cells.numbers(column, cells.decimal_mark([column], "x")).tolist() == (np.array(cents) / 100).tolist()
