"""Lets a run stop and resume under ddp_spawn, ddp_fork and ddp_notebook.

There the process that called ``fit`` trains nothing. It starts every rank and waits, so it has to pass a signal on to
them, and they have to pass back how they ended.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from lightning import Trainer

from ...callbacks import Checkpointing
from ...callbacks.state.project import is_foreign
from ...core import lightning_internals as internals
from ...core import stop
from ...core.errors import RunError, Stopped, UserError
from ...core.run.checkpoint import run_state
from ...core.run.reading import read_checkpoint
from .ddp import exit_with

_FORWARD_SECONDS = 0.1


def relay_stops(trainer: Trainer, saver: Checkpointing) -> None:
    internals.wrap_spawning_launcher(trainer, partial(_launch, saver))


def _launch(
    saver: Checkpointing, launch: Callable[..., Any], function: Callable[..., Any], *args: Any, trainer: Trainer
) -> Any:
    if trainer.state.fn != "fit":
        return launch(function, *args, trainer=trainer)
    handlers = {signum: signal.getsignal(signum) for signum in stop.STOP_SIGNALS}
    if not stop.command_started:
        stop.clear()
    stop.listen()
    ended = threading.Event()
    threading.Thread(target=_forward_stop, args=(trainer, ended), daemon=True).start()
    errors, report = multiprocessing.Pipe(duplex=False)
    result = None
    try:
        result = launch(partial(_fit_rank, os.getpid(), report, trainer, function), *args, trainer=trainer)
    except Exception as error:
        # After one rank has ended for a known reason, the others fail on a closed connection.
        if not errors.poll():
            if stop.received:  # it reached a rank that had no handler yet
                raise Stopped(128 + stop.received) from error
            raise
    finally:
        received = stop.received
        ended.set()
        stop.clear()
        stop.restore(handlers)
        saver.default_path = trainer.ckpt_path = saver.resume_path() or saver.default_path
    if errors.poll():
        internals.allow_another_fit(trainer)
        raise _first_error(errors, received)
    saver.best.score = run_state(read_checkpoint(saver.run.last)).get("best") if saver.run.last.exists() else None
    trainer.ckpt_path = None  # or a later test would load it
    return result


def _first_error(errors: Connection, received: int) -> BaseException:
    reported: list[BaseException] = []
    while errors.poll():
        reported.append(errors.recv())
    if not isinstance(reported[0], Stopped):
        return reported[0]
    # Only rank 0's status names the signal.
    statuses = [int(error.code or 0) for error in reported if isinstance(error, Stopped)]
    return Stopped(128 + received if received else max(statuses) or 128 + signal.SIGTERM)


def _forward_stop(trainer: Trainer, ended: threading.Event) -> None:
    """Sends SIGTERM whatever came, since a rank would take a second SIGINT for a second Ctrl-C."""
    while not ended.wait(_FORWARD_SECONDS):
        if stop.received and trainer.strategy.launcher:
            trainer.strategy.launcher.kill(signal.SIGTERM)


def _fit_rank(parent: int, report: Connection, trainer: Trainer, function: Callable[..., Any], *args: Any) -> Any:
    exit_with(parent)
    stop.listen()
    try:
        return function(*args)
    except BaseException as error:
        # Lightning calls on_exception in the parent alone, which has nothing to save or upload.
        for callback in list(internals.callbacks_of(trainer)):
            if not is_foreign(callback):
                callback.on_exception(trainer, trainer.lightning_module, error)
        if not isinstance(error, Stopped | UserError | RunError):
            raise
        # Raised here, it would have the other ranks killed in their last upload.
        report.send(error)
        return None
