"""The process's one record of a request to stop. Signal handlers are process-wide, so this is too.

A handler only notes the signal. Doing more there, such as saving or talking to other ranks, would cut into a
half-done step or a collective.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from types import FrameType
from typing import Any

_ALWAYS = (signal.SIGINT, signal.SIGTERM)
#: These stop a run only where they would otherwise kill it. nohup ignores SIGHUP, and a program may use the others.
_UNLESS_IN_USE = tuple(getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name))
STOP_SIGNALS = (*_ALWAYS, *_UNLESS_IN_USE)
#: Tells the ranks that Lightning launches which process to end with.
LAUNCHER_VARIABLE = "LITRIG_LAUNCHER_PID"
# Wrappers such as `timeout` forward a Ctrl-C that the process group has already received.
_SAME_KEYPRESS_SECONDS = 0.1

received = 0
command_started: float | None = None
_interrupted_at: float | None = None
_to_raise: BaseException | None = None


def clear() -> None:
    global received, _interrupted_at, _to_raise
    received = 0
    _interrupted_at = None
    _to_raise = None


def is_interactive() -> bool:
    return "ipykernel" in sys.modules or hasattr(sys, "ps1")


def note(signum: int, _frame: FrameType | None = None) -> None:
    global received, _interrupted_at, _to_raise
    if (error := _to_raise) is not None:
        _to_raise = None
        raise error
    if signum == signal.SIGINT:
        if _interrupted_at is None:
            _interrupted_at = time.monotonic()
        elif time.monotonic() - _interrupted_at > _SAME_KEYPRESS_SECONDS:
            if is_interactive():
                raise KeyboardInterrupt
            _leave(signum)
    _forget_closed_terminal()
    received = received or signum


def raise_in_main_thread(error: BaseException) -> None:
    """Breaks into a main thread that sleeps, waits for a lock or runs Python. One inside a C call raises afterwards."""
    global _to_raise
    if signal.getsignal(signal.SIGTERM) is not note:
        return
    _to_raise = error
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:
        signal.raise_signal(signal.SIGTERM)


def listen(*signums: int) -> None:
    """Notes these signals, by default the stop signals, from now on. Only the main thread may set handlers."""
    if is_main_thread():
        for signum in signums or _free_signals():
            signal.signal(signum, note)


def restore(handlers: Mapping[Any, Any]) -> None:
    """Puts back what ``signal.getsignal`` gave, by signal. That is None for a handler which was not set from Python."""
    for signum, handler in handlers.items():
        if handler is not None and is_main_thread():
            signal.signal(signum, handler)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _free_signals() -> list[int]:
    return [*_ALWAYS, *(one for one in _UNLESS_IN_USE if signal.getsignal(one) in (signal.SIG_DFL, note, _leave))]


def begin_command() -> None:
    """For ``litrig fit``, before its slow imports: until there is something to save, a signal ends the process.

    One rank of several notes it instead, because the others would wait for it in vain.
    """
    global command_started
    command_started = time.time()
    if int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1))) > 1:
        listen()
    else:
        for signum in _free_signals():
            signal.signal(signum, _leave)


def _forget_closed_terminal() -> None:
    """Sends output nowhere once its terminal has closed, since any print would then raise before the save."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _leave(signum: int, _frame: FrameType | None = None) -> None:
    os._exit(128 + signum)
