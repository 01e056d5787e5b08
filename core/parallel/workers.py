"""Loader workers that outlive a signal to the whole process group, so that the step in progress can finish."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing import resource_tracker

import psutil

from ..stop import STOP_SIGNALS

_CHECK_SECONDS = 0.25


@contextlib.contextmanager
def signals_blocked(start_method: str | None) -> Iterator[None]:
    """Workers started inside inherit the block. Ignoring signals in a worker's own set-up would be too late."""
    if sys.platform == "win32":
        yield
        return
    if multiprocessing.get_context(start_method).get_start_method() != "fork":
        # Its first start unblocks SIGINT and SIGTERM in the calling thread.
        resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_only(parent: int, _worker_id: int) -> None:
    """In a worker: end with the parent or on its SIGTERM, which is how a DataLoader shuts down, and no other way."""
    for signum in set(STOP_SIGNALS) - {signal.SIGTERM}:
        signal.signal(signum, signal.SIG_IGN)
    if sys.platform not in ("linux", "win32"):
        # Without sigtimedwait the sender is unknown, and a worker that nothing can end would hang the exit.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()


def _follow(parent: int) -> None:
    # torch's own watchdog misses a parent that died before the worker was up, or that a fork server stands in for.
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(parent).status() != psutil.STATUS_ZOMBIE:
            if sys.platform == "linux":
                sent = signal.sigtimedwait({signal.SIGTERM}, _CHECK_SECONDS)
                if sent and sent.si_pid == parent:
                    break
            else:
                time.sleep(_CHECK_SECONDS)
    os._exit(0)
