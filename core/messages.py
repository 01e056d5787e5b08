"""Prints messages on stderr and copies them to the run's log. Results go to stdout."""

import contextlib
import errno
import io
import os
import re
import sys
import time
from pathlib import Path

from tqdm import tqdm

from .options import respell
from .secrets import redact

_log_files: set[Path] = set()


def start_log(path: Path) -> None:
    """Appends every message to this file, until :func:`end_log`."""
    _log_files.add(path)


def end_log(path: Path) -> None:
    _log_files.discard(path)


def log(message: str) -> None:
    """Writes to the run's log only. It ignores a failed write, which must not stop training."""
    for path in list(_log_files):
        with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {redact(message)}\n")


def say(message: str) -> None:
    """Prints a message above any progress bar, and logs it."""
    message = respell(message)
    # A signal to a pipeline also ends its `tee`; the save that follows matters more than the line.
    with contextlib.suppress(OSError):
        tqdm.write(redact(message), file=sys.stderr)
    log(message)


def warn(message: str) -> None:
    say(f"WARNING: {message}")


def show(result: object, *, end: str = "\n") -> bool:
    """Prints a verb's result. Returns False if it finds that the reader has closed the pipe, as `head` does."""
    try:
        _let_stdout_take_any_text()
        print(result, end=end, flush=True)
    except OSError as error:
        # Windows reports a closed pipe as EINVAL.
        if error.errno not in (errno.EPIPE, errno.EINVAL):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails to flush it at exit
        return False
    return True


def _let_stdout_take_any_text() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows gives a pipe or a file the ANSI code page, which lacks most characters.
        is_ansi = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
        errors = "backslashreplace" if sys.stdout.errors == "strict" else sys.stdout.errors
        sys.stdout.reconfigure(encoding="utf-8" if is_ansi else None, errors=errors)


def printable(text: str) -> str:
    """Escapes the characters of someone else's text that a terminal would obey, and keeps line ends and tabs."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def figure(value: float) -> str:
    """Formats a metric with four decimals. A count gets none, and a small value keeps three significant digits."""
    if float(value).is_integer():
        return f"{value:.0f}"
    return f"{value:#.3g}" if abs(value) < 0.01 else f"{value:.4f}"


def duration(seconds: float) -> str:
    """Formats a time span, as in "47 s", "3 min 05 s" or "2 h 10 min"."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02d} min"
    return f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"


def counted(count: int, thing: str) -> str:
    """Formats a count with its noun, as in "1 file" or "1,200 files"."""
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
