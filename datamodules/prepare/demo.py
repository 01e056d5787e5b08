"""Data for the demos, which need no network."""

import contextlib
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import require
from ...core.files import atomic_file, write_text
from ...core.run.folder import StrPath
from .sources import as_names

if TYPE_CHECKING:
    import symusic

DEMO_TEXT = "demo:text"
DEMO_BARS = "demo:bars"
DEMO_MIDI = "demo:midi"
DEMO_CODE = "demo:code"
DEMO_STDLIB = "demo:stdlib"
_TICKS_PER_BEAT = 480
_MAJOR_SCALE = (0, 2, 4, 5, 7, 9, 11)
_SUSTAIN_PEDAL = 64
_DEMO_PACKAGES = ("concurrent", "email", "http", "json", "wsgiref")
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def write_demo_text(path: Path) -> None:
    """Writes the English help topics that Python itself ships, about half a megabyte."""
    from pydoc_data.topics import topics

    # Several topics quote others whole, and a paragraph on both sides of the split would flatter validation.
    paragraphs = dict.fromkeys(
        paragraph.strip("\n") for _, topic in sorted(topics.items()) for paragraph in topic.split("\n\n")
    )
    write_text(path, "\n\n".join(filter(None, paragraphs)) + "\n", durable=False)


def synthetic_bars(
    tickers: int = 4, bars: int = 10_000, minutes: int = 15, signal: float = 0.6, seed: int = 0
) -> pa.Table:
    """Returns synthetic bars from 2020-01-01: a random walk, plus a planted signal unless ``signal`` is 0.

    A bar with a long upper wick pushes the next return up by ``signal`` standard deviations, and one with a long lower
    wick pushes it down. No rule that looks only at returns can see this.
    """
    random = np.random.default_rng(seed)
    shape = (tickers, bars)
    volatility = 0.001 * np.arange(1, tickers + 1)[:, None] ** 0.5
    upper_is_long = random.random(shape) < 0.5
    push = np.roll(np.where(upper_is_long, signal, -signal), 1, axis=1)
    close = 100 * np.exp(np.cumsum(volatility * (random.standard_normal(shape) + push), axis=1))
    opening = np.concatenate([close[:, :1], close[:, :-1]], axis=1)
    long_wick = 1 + volatility * 2.0 * random.uniform(0.5, 1.5, shape)
    short_wick = 1 + volatility * 0.3 * random.uniform(0.5, 1.5, shape)
    times = np.datetime64("2020-01-01", "ms") + np.arange(bars) * np.timedelta64(minutes, "m")
    columns = {
        "open": opening,
        "high": np.maximum(opening, close) * np.where(upper_is_long, long_wick, short_wick),
        "low": np.minimum(opening, close) / np.where(upper_is_long, short_wick, long_wick),
        "close": close,
        "volume": np.rint(random.lognormal(8, 1, shape)),
    }
    names = np.repeat([f"SYNTHETIC{number}" for number in range(tickers)], bars)
    time = pa.array(np.tile(times, tickers), pa.timestamp("ms", "UTC"))
    return pa.table({"timestamp": time, "ticker": names, **{name: values.ravel() for name, values in columns.items()}})


def write_demo_bars(path: Path) -> None:
    with atomic_file(path, durable=False) as file:
        pq.write_table(synthetic_bars(), file)


def synthetic_piece(seed: int, bars: int = 16) -> "symusic.Score":
    """Returns a melody that wanders over broken chords in a major key, with pedal and a slower close."""
    import symusic

    random = np.random.default_rng(seed)
    beat = _TICKS_PER_BEAT
    # The pitches of four octaves. Chords and the melody are degrees of this scale.
    scale = 48 + random.integers(-3, 4) + np.add.outer(12 * np.arange(4), _MAJOR_SCALE).ravel()
    progression = [0, *random.choice([1, 3, 5], 2, replace=False), 4]
    tempo = float(random.integers(80, 130))
    piano = symusic.Track("Synthetic piano")
    score = symusic.Score(beat)
    score.tempos = [symusic.Tempo(0, tempo), symusic.Tempo((bars - 1) * 4 * beat, 0.8 * tempo)]
    for bar in range(bars):
        start = bar * 4 * beat
        chord = progression[bar % 4] if bar < bars - 1 else 0
        degree = 14 + chord % 3 + 2 * random.integers(2)
        for number, above in enumerate((0, 4, 7, 4)):
            piano.notes.append(symusic.Note(start + number * beat, beat, scale[chord + above], 60))
            melody_notes = random.integers(1, 3)
            for eighth in range(melody_notes):
                time = start + number * beat + eighth * beat // 2
                piano.notes.append(symusic.Note(time, beat // melody_notes, scale[degree], 84))
                degree = np.clip(degree + random.choice([-1, 1]), 12, 22)
        piano.controls.append(symusic.ControlChange(start, _SUSTAIN_PEDAL, 127))
        piano.controls.append(symusic.ControlChange(start + 3 * beat, _SUSTAIN_PEDAL, 0))
    score.tracks.append(piano)
    return score


def demo_text_files(folder: Path) -> list[Path]:
    write_demo_text(folder / "demo.txt")
    return [folder / "demo.txt"]


def demo_bar_files(folder: Path) -> list[Path]:
    write_demo_bars(folder / "demo.parquet")
    return [folder / "demo.parquet"]


def demo_midi_files(folder: Path) -> list[Path]:
    paths = [folder / "synthetic" / f"{seed}.mid" for seed in range(100)]
    for seed, path in enumerate(paths):
        with atomic_file(path, durable=False) as file:
            file.write(synthetic_piece(seed).dumps_midi())
    return paths


def standard_library_files(_: Path) -> list[Path]:
    """Returns this Python's own modules, without its tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    parts = [part for part in root.iterdir() if part.name not in _NOT_LIBRARY and part.stem in sys.stdlib_module_names]
    files = [file for part in parts for file in (part.rglob("*.py") if part.is_dir() else [part])]
    modules = [file for file in files if file.suffix == ".py"]
    return sorted(file for file in modules if _NOT_LIBRARY.isdisjoint(file.relative_to(root).parts))


def demo_code_files(folder: Path) -> list[Path]:
    """Returns the modules of a few packages of the standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    return [file for file in standard_library_files(folder) if file.relative_to(root).parts[0] in _DEMO_PACKAGES]


@dataclass(frozen=True)
class Demo:
    """A data set that ``--data.path demo:NAME`` names."""

    #: The raw format of its files.
    raw_format: str
    #: Writes the files under a folder, unless they exist elsewhere, and returns their paths.
    write: Callable[[Path], list[Path]]


DEMOS = {
    DEMO_TEXT: Demo("text", demo_text_files),
    DEMO_BARS: Demo("market", demo_bar_files),
    DEMO_CODE: Demo("graphs", demo_code_files),
    DEMO_STDLIB: Demo("graphs", standard_library_files),
    DEMO_MIDI: Demo("midi", demo_midi_files),
}


def write_demo(kind: str, name: str, folder: Path) -> list[str]:
    """Writes a demo's files under the folder and returns their paths. ``kind`` is the raw format that is needed."""
    demo = DEMOS[name]
    require(demo.raw_format == kind, f"{name} is {demo.raw_format} data, and {kind} data is needed here.")
    return [str(path) for path in demo.write(folder)]


@contextlib.contextmanager
def demos_written_out(kind: str, inputs: StrPath | Sequence[StrPath]) -> Iterator[list[str]]:
    """Yields the inputs, with temporary files in place of a name such as demo:bars."""
    with tempfile.TemporaryDirectory() as scratch:
        files = []
        for name in as_names(inputs):
            files += write_demo(kind, name, Path(scratch)) if name in DEMOS else [name]
        yield files
