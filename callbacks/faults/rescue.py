"""Saves the last finished step when an exception ends a fit."""

import signal
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...core import lightning_internals as internals
from ...core import stop
from ...core.errors import RunError, Unanswered, UserError, first_line, is_out_of_memory, set_summary
from ...core.lightning_internals import LoopHooks
from ...core.messages import log, say, warn
from ...core.parallel.ranks import alone
from ...core.run.checkpoint import LoopPhase
from ...core.run.owner import is_lost
from ...core.steps import closes_step, opens_step, steps_done
from ..checkpointing import Checkpointing
from ..ema import EMA
from ..reseed import Reseed
from ..resume.rank_states import plain_rank_state
from ..state.project import carries_gradients, is_foreign
from ..state.snapshot import Layout
from .failures import FailureFiles, memory_cure, summary_of
from .marks import Mark

_STEPS_BETWEEN_SURVEYS = 100
#: Reading a batch again is taken to be this many times as quick as training on it.
_REPLAY_SPEEDUP = 100


class Rescue(Callback, LoopHooks):
    """Marks the state before each step and validation, and on an exception goes back to the mark and saves.

    From the moment that an optimizer begins its update until the next mark there is nothing to go back to.
    """

    def __init__(self, checkpointing: Checkpointing) -> None:
        self._checkpointing = checkpointing
        self._files = FailureFiles(checkpointing.run)
        self._mark: Mark | None = None
        self._layout: Layout | None = None
        self._steps_since_survey = 0
        self._dead_worker: RuntimeError | None = None
        self._torchs_handler: Any = None
        self._optimizer_hook: Any = None
        self._is_active = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_active = stage == "fit"
        if self._is_active and trainer.is_global_zero:
            self._files.clear()

    def after_train_start(self, trainer: Trainer) -> None:
        self._optimizer_hook = register_optimizer_step_pre_hook(self._before_optimizer)
        self._carries_gradients = carries_gradients(trainer)
        stoppers = [one for one in internals.callbacks_of(trainer) if internals.is_a(one, "EarlyStopping")]
        self._bookkeepers = [
            *filter(None, [internals.find_callback(trainer, Reseed)]),
            *stoppers,
            self._checkpointing.best,
        ]
        self._steps_since_survey = 0

    def before_batch(self, trainer: Trainer) -> None:
        batch_idx = internals.current_batch(trainer) + 1
        if opens_step(trainer, batch_idx):
            # An epoch's hooks, and its first step, are where attributes come into being.
            is_early = batch_idx <= trainer.accumulate_grad_batches or self._steps_since_survey == 1
            self._steps_since_survey += 1
            self._take_mark(trainer, "step", is_early or self._steps_since_survey % _STEPS_BETWEEN_SURVEYS == 0)
        self._defer_dead_workers()

    def before_validation(self, trainer: Trainer) -> None:
        self._mark = None
        if not trainer.sanity_checking and closes_step(trainer, internals.current_batch(trainer)):
            self._take_mark(trainer, "validation", surveys=True)

    def _take_mark(self, trainer: Trainer, phase: LoopPhase, surveys: bool) -> None:
        self._mark = None
        state = self._checkpointing.state
        feed = state.feed.mark() if state.feed and phase == "step" else None
        if surveys or (self._layout is None and state.project):
            self._layout = state.layout(trainer)
        mark = Mark(trainer, phase, self._bookkeepers, self._layout, feed)
        if self._carries_gradients:
            mark.watch_gradients()
        self._mark = mark

    def _before_optimizer(self, _: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning gives an optimizer the forward and backward passes as its closure, so the update comes after it."""
        closure = kwargs.get("closure")
        if closure is None:
            self._mark = None
            return None

        def closure_then_update() -> Any:
            loss = closure()
            self._mark = None
            return loss

        return args, kwargs | {"closure": closure_then_update}

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._mark:
            self._mark.note_zeroed_gradients()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if closes_step(trainer, batch_idx):
            self._mark = None

    def after_validation(self, trainer: Trainer) -> None:
        self._mark = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mark = None

    def _defer_dead_workers(self) -> None:
        """torch raises from a signal handler when a loader worker dies, which could be in the middle of an update."""
        if error := self._dead_worker:
            self._dead_worker = None
            raise error
        handler: Any = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
        if getattr(handler, "__module__", "").startswith("torch.") and stop.is_main_thread():
            self._torchs_handler = handler
            signal.signal(signal.SIGCHLD, partial(self._note_dead_worker, handler))

    def _note_dead_worker(self, torchs_handler: Callable[..., None], signum: int, frame: FrameType | None) -> None:
        try:
            torchs_handler(signum, frame)
        except RuntimeError as error:
            # torch itself ignores a worker that dies while its loader shuts down.
            if all(caller.f_code.co_name != "_shutdown_workers" for caller, _ in traceback.walk_stack(frame)):
                self._dead_worker = self._dead_worker or error

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        mark = self._mark
        is_failure = isinstance(exception, Exception)
        try:
            if self._is_active and not is_lost(self._checkpointing.run):
                if is_failure:
                    self._explain(trainer, exception)
                if self._optimizer_hook and (is_failure or isinstance(exception, Unanswered)):
                    with alone():
                        self._save(trainer, mark, exception)
        finally:
            self._end()

    def _explain(self, trainer: Trainer, error: BaseException) -> None:
        is_known = isinstance(error, UserError | RunError)
        summary = first_line(error) if is_known else summary_of(self._dead_worker or error)
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the activations, and the save needs room
            cure = memory_cure(not is_foreign(trainer.lightning_module))
            error.add_note(cure)
            summary = f"{cure} ({first_line(error)[:120]})"
        if not trainer.is_global_zero:
            self._files.report(trainer, error, summary)
        elif not is_known and (other := self._files.first(trainer)):
            summary = other["summary"]
            log(f"{summary}\n{other['traceback']}")
            error.add_note(f"This follows from another rank's failure. {summary}")
        set_summary(error, summary)

    def _save(self, trainer: Trainer, mark: Mark | None, cause: BaseException) -> None:
        saver = self._checkpointing
        try:
            saver.wait()
            is_back = mark is not None and self._put_back(trainer, mark)
            if not trainer.is_global_zero:
                self._leave_state(trainer, mark if is_back else None)
                return
            if mark and is_back and self._is_worth_saving(trainer, mark):
                self._save_for_all_ranks(trainer, mark)
        except Exception as error:  # the first error is the one to report
            if type(error) is not type(cause):
                warn(f"The last finished step could not be saved: {first_line(error)}.")
            return
        if is_back and not saver.has_unsaved_work(trainer):
            say(f"Step {steps_done(trainer)}, the last that finished, is saved. The same command goes on from it.")
        elif saver.has_unsaved_work(trainer):
            whose = "Another rank's state" if is_back else "The state"
            say(f"{whose} cannot be put back to a finished step, so the last checkpoint stands.")

    def _put_back(self, trainer: Trainer, mark: Mark) -> bool:
        if internals.saves_shards(trainer) or any(hasattr(one, "consolidate_state_dict") for one in trainer.optimizers):
            return False  # a save would need the other ranks' shards
        ema = internals.find_callback(trainer, EMA)
        if ema:
            ema.swap_out(trainer, trainer.lightning_module)
        return mark.put_back(were_weights_swapped=ema is not None and mark.phase == "validation")

    def _is_worth_saving(self, trainer: Trainer, mark: Mark) -> bool:
        """A mark lacks a stream's own state, so a resume from it reads the epoch again, which may cost more."""
        feed = self._checkpointing.state.feed
        replayed = feed.taken_from_stateful_streams() if feed and mark.feed else 0
        return replayed <= _REPLAY_SPEEDUP * self._checkpointing.batches_since_save(trainer)

    def _place(self, trainer: Trainer, mark: Mark | None) -> list[Any]:
        return [internals.batches_done(trainer), mark and mark.phase]

    def _leave_state(self, trainer: Trainer, mark: Mark | None) -> None:
        if self._layout:
            state = mark and plain_rank_state(self._checkpointing.rank_state(trainer, mark.phase, mark.feed))
            self._files.leave_state(trainer.global_rank, self._place(trainer, mark), state)

    def _save_for_all_ranks(self, trainer: Trainer, mark: Mark) -> None:
        """With litrig's own module and loaders, rank 0's state is every rank's."""
        if self._checkpointing.has_unsaved_work(trainer):
            others = self._files.other_states(trainer.world_size, self._place(trainer, mark)) if self._layout else []
            if others is not None:
                self._checkpointing.save_alone(trainer, mark.phase, mark.feed, others)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end()

    def _end(self) -> None:
        if self._optimizer_hook:
            self._optimizer_hook.remove()
        if self._torchs_handler:
            stop.restore({signal.SIGCHLD: self._torchs_handler})
        self._torchs_handler = None
        self._optimizer_hook = None
        self._mark = None
        self._layout = None
        self._dead_worker = None
        self._is_active = False
