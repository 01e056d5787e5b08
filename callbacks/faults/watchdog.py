"""Acts when the training loop does not: on a hang, on a stop request that goes unanswered, and on a lost rank."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from functools import cache
from typing import IO

from lightning import Callback, LightningModule, Trainer

from ...core import lightning_internals as internals
from ...core import stop
from ...core.errors import RunError, Stopped, Unanswered
from ...core.lightning_internals import LoopHooks
from ...core.messages import duration, say, warn
from ...core.parallel.ranks import is_launched_child
from ...core.run.owner import is_lost
from ...core.secrets import redact
from ..checkpointing import Checkpointing
from ..heartbeat import Heartbeat
from .failures import FailureFiles

_TICK_SECONDS = 0.25
#: How long the main thread gets to raise an exception that was sent to it, and the process to exit afterwards.
_LAST_SECONDS = 15.0
_TICKS_BETWEEN_ALARMS = 4


class Watchdog(Callback):
    """Watches the fit from a thread, on every rank. It comes before the other callbacks, and ``off`` after them.

    To end a fit it first raises an exception in the main thread, so that the last finished step is saved and backed up.
    If that thread does not respond, it ends the process.
    """

    def __init__(self, heartbeat: Heartbeat, checkpointing: Checkpointing) -> None:
        self._heartbeat = heartbeat
        self._checkpointing = checkpointing
        self._run = heartbeat.run
        self._thread: threading.Thread | None = None
        self.off = _WatchdogOff(self, heartbeat)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer: Trainer | None = trainer
        self._is_ending = False
        self._is_in_main_thread = stop.is_main_thread()
        #: The exception that was sent to the main thread.
        self._sent: BaseException | None = None
        self._signal = 0
        #: Seconds since the last progress, the stop request and the sending. They stand still in a suspended process.
        self._quiet = self._since_request = self._since_sent = 0.0
        self._has_dumped = False
        self._ended: threading.Event | None = threading.Event()
        self._requests: _StopRequests | None = _StopRequests()
        self._log: IO[str] | None = None
        with contextlib.suppress(OSError):
            self._log = self._run.log.open("a", encoding="utf-8")
        _cancel_alarm_before_forks()
        internals.delay_killing_of_ranks(_LAST_SECONDS + self._heartbeat.stuck_minutes * 60)
        self._thread = threading.Thread(target=self._watch, args=(trainer, self._ended), name="watchdog", daemon=True)
        self._thread.start()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._is_ending = True
        self._quiet = 0.0

    def _watch(self, trainer: Trainer, ended: threading.Event) -> None:
        progress = None
        ticks = 0
        while not ended.wait(_TICK_SECONDS):
            if (latest := self._heartbeat.last_progress) != progress:
                progress = latest
                self._quiet = self._since_request = 0.0
                self._has_dumped = False
            self._quiet += _TICK_SECONDS
            self._heartbeat.wait_at_most = self._quiet + 1
            self._signal = self._signal or self._requested()
            self._since_request += _TICK_SECONDS if self._signal else 0
            self._since_sent += _TICK_SECONDS if self._sent else 0
            if ticks % _TICKS_BETWEEN_ALARMS == 0:
                self._set_alarm()
                self._check_other_ranks(trainer)
            ticks += 1
            self._check(trainer)

    def _requested(self) -> int:
        signum = stop.received or (self._requests.signal() if self._requests else 0)
        if signum == signal.SIGINT and stop.is_interactive():
            return 0  # a second interrupt ends the cell, and the kernel must live
        return signum or (signal.SIGTERM if os.path.exists(self._run.stop_file) else 0)  # noqa: PTH110

    def _set_alarm(self) -> None:
        """Code that hangs while it holds the GIL stops this thread too. faulthandler's own needs no GIL."""
        if self._log:
            seconds = self._heartbeat.stuck_after + _LAST_SECONDS
            faulthandler.dump_traceback_later(seconds, file=self._log, exit=_is_restarted())

    def _check_other_ranks(self, trainer: Trainer) -> None:
        """On GPUs a rank that waits for a failed one gets no error for half an hour."""
        is_watching = trainer.is_global_zero and trainer.world_size > 1 and not (self._is_ending or self._sent)
        if is_watching and self._quiet > _LAST_SECONDS and (failure := FailureFiles(self._run).first(trainer)):
            self._write(f"{failure['summary']}\n{failure['traceback']}")
            self._send(RunError(failure["summary"]))

    def _check(self, trainer: Trainer) -> None:
        heartbeat = self._heartbeat
        if self._sent and not self._is_ending:
            if self._since_sent > _LAST_SECONDS:
                self._end_process(trainer, self._sent)
            return
        is_uploading = heartbeat.phase == "finishing" and not self._signal
        if self._quiet > heartbeat.stuck_after and not is_uploading and not self._has_dumped:
            error = RunError(f"Hung: no progress for {duration(self._quiet)} after step {heartbeat.step}")
            self._dump_stacks(trainer, str(error))
            if self._is_ending and (self._signal or self._sent or _is_restarted() or trainer.world_size > 1):
                self._end_process(trainer, self._sent or error)
            elif _is_restarted():
                self._send(error)
                return
        is_answering = self._checkpointing.is_writing or heartbeat.phase in ("saving", "finishing")
        grace = heartbeat.stuck_after if is_answering else heartbeat.grace
        if self._since_request > grace and self._is_in_main_thread and not self._is_ending:
            name = signal.Signals(self._signal).name
            self._dump_stacks(trainer, f"The training loop has not answered {name} for {duration(grace)}, and is ended")
            self._send(Unanswered(0 if is_launched_child(trainer) else 128 + self._signal))

    def _send(self, error: BaseException) -> None:
        self._sent = error
        stop.raise_in_main_thread(error)

    def _dump_stacks(self, trainer: Trainer, reason: str) -> None:
        self._has_dumped = True
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = [
            f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
            for ident, frame in sys._current_frames().items()
            if ident != threading.get_ident()
        ]
        self._write("\n".join([f"Rank {trainer.global_rank}. {reason}. Its threads are here:", *reversed(stacks)]))
        if trainer.is_global_zero:
            warn(f"{reason}. Every thread's stack is in {self._run.log.name}.")

    def _write(self, text: str) -> None:
        """Only rank 0 has the log open for messages, and any rank may be the one that hangs."""
        if self._log and not is_lost(self._run):
            with contextlib.suppress(OSError):
                print(time.strftime("%Y-%m-%d %H:%M:%S"), redact(text), file=self._log, flush=True)

    def _end_process(self, trainer: Trainer, error: BaseException) -> None:
        if not self._is_in_main_thread or (stop.is_interactive() and trainer.world_size == 1):
            return  # the process is a server's or a notebook's, with other work in it
        if trainer.is_global_zero:
            say("The main thread does not respond, so the process ends here. The last checkpoint stands.")
        self._heartbeat.record_end(error)
        _exit(error)

    def end(self) -> None:
        if self._thread is None or self._ended is None or self._requests is None:
            return
        self._ended.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        self._requests.close()
        if self._log:
            with contextlib.suppress(OSError):
                self._log.close()
        if self._sent and not stop.is_interactive():
            threading.Thread(target=_force_a_slow_exit, args=(self._sent,), daemon=True).start()
        self._thread = self._ended = self._requests = self._log = self._trainer = self._sent = None


class _WatchdogOff(Callback, LoopHooks):
    def __init__(self, watchdog: Watchdog, heartbeat: Heartbeat) -> None:
        self._watchdog = watchdog
        self._heartbeat = heartbeat

    def before_batch(self, trainer: Trainer) -> None:
        if self._heartbeat.phase == "saving":  # every callback has done so by now
            self._heartbeat.progressed("training")

    def on_nothing_to_train(self, trainer: Trainer) -> None:
        self._heartbeat.progressed("finishing")  # a finished run may still have a long upload to make

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._watchdog.end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._watchdog.end()


class _StopRequests:
    """Hears a signal at once. Python's handler runs only when the main thread comes back from a call into C."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._before: int | None = None
        if stop.is_main_thread():
            self._before = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
            _listening.append(self)

    def signal(self) -> int:
        with contextlib.suppress(BlockingIOError):
            for signum in self._reader.recv(4096):
                if signal.getsignal(signum) is stop.note:
                    return signum
        return 0

    def close(self) -> None:
        if self in _listening:
            _listening.remove(self)
            signal.set_wakeup_fd(-1 if self._before is None else self._before)
        self._reader.close()
        self._writer.close()


_listening: list[_StopRequests] = []


@cache
def _cancel_alarm_before_forks() -> None:
    """A forked child would wait at its exit for the alarm's thread, and pass its own signals off as ours."""

    def before() -> None:
        if _listening:
            faulthandler.cancel_dump_traceback_later()

    def in_child() -> None:
        if _listening:
            signal.set_wakeup_fd(-1)
            _listening.clear()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_child=in_child)


def _is_restarted() -> bool:
    """Returns whether ``--restarts`` or torchrun will start the run again, so that ending a hung one is a cure."""
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def _force_a_slow_exit(error: BaseException) -> None:
    """Whatever hung, such as a loader worker, may also hold up Python's exit. The script itself may take its time."""
    threading.main_thread().join()
    time.sleep(_LAST_SECONDS)
    _exit(error)


def _exit(error: BaseException) -> None:
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(int(error.code or 0) if isinstance(error, Stopped) else 1)
