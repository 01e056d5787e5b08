"""The only callback that saves.

It saves between two batches, before anything of the next has happened. Only there are the step before, its validation
and its epoch's end all done.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import Callback, LightningModule, Trainer

from ..core import lightning_internals as internals
from ..core.errors import require, require_positive
from ..core.lightning_internals import LoopHooks
from ..core.parallel.ranks import largest_over_ranks, on_any_rank, on_rank_zero
from ..core.run.checkpoint import RANK_STATES, RUN_STATE, Checkpoint, LoopPhase, RunState, stamp
from ..core.run.environment import environment
from ..core.run.folder import RunFolder, StrPath
from ..core.run.owner import is_lost, lost_error
from ..core.run.reading import with_plain_values
from ..core.steps import is_out_of_time, opens_step, steps_done
from .data.feed import FeedPosition
from .data.unchanged import require_unchanged_data
from .faults.losses import LossWatch
from .resume import checkpoint_files, train_end
from .resume.best import Best
from .resume.fit_state import FitState, RankState
from .resume.obstacles import say_if_exact
from .resume.rank_states import add_rank_states, plain_rank_state
from .resume.start import Start
from .resume.writer import CheckpointWriter, Save
from .watch.fit_tracker import current_shard
from .watch.fresh_metrics import as_numbers
from .watch.monitors import best_mode


class Checkpointing(Callback, LoopHooks):
    """Keeps RUN/checkpoints: last.ckpt, best.ckpt and the older step-N.ckpt. A run always saves at its end.

    Args:
        run_dir: The run folder.
        every_minutes: Save when this long has passed since the last save; null turns it off.
        every_n_steps: Save at each multiple of this many optimizer steps.
        every_n_epochs: Save at each multiple of this many epochs.
        every_shard: Save whenever a streaming DataModule moves on to other shards.
        keep_last: How many of the newest checkpoints to keep, last.ckpt included; -1 keeps all.
        monitor: The metric that picks best.ckpt. By default val/loss or val_loss, if the module logs one.
        mode: Whether the best value is the smallest or the largest. A loss needs none.
        allow_changes: Go on with other optimizer settings, or another division of the same global batch.
        start_from: Go back to this checkpoint instead of going on from last.ckpt.
        skip_nan_updates: How many updates with a gradient that is not finite the whole run may skip.
        in_background: Go on training while a large checkpoint is written, if there is memory for a copy of it.
    """

    def __init__(
        self,
        run_dir: StrPath,
        every_minutes: float | None = 10.0,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        keep_last: int = 3,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        allow_changes: bool = False,
        start_from: StrPath | None = None,
        every_shard: bool = False,
        skip_nan_updates: int = 0,
        in_background: bool = True,
    ) -> None:
        require_positive("checkpoint.", every_minutes=every_minutes)
        require_positive("checkpoint.", every_n_steps=every_n_steps, every_n_epochs=every_n_epochs)
        require(keep_last > 0 or keep_last == -1, "--checkpoint.keep_last must be above 0, or -1 to keep all.")
        require(skip_nan_updates >= 0, "--checkpoint.skip_nan_updates must be 0 or above.")
        self.run = RunFolder(run_dir)
        self.skip_nan_updates = skip_nan_updates
        self.in_background = in_background
        self.every_minutes = every_minutes
        self.every_n_steps = every_n_steps
        self.every_n_epochs = every_n_epochs
        self.every_shard = every_shard
        self.keep_last = keep_last
        self.monitor = monitor
        self.mode = best_mode("checkpoint", monitor, mode)
        self.allow_changes = allow_changes
        self.start_from = None if start_from is None else Path(start_from).expanduser()
        #: The ckpt_path of a fit that is given none.
        self.default_path: str | None = None
        self.state = FitState()
        self._has_finished_a_fit = False
        self._reset()

    def _reset(self) -> None:
        self.start = Start(self.run, self.allow_changes, self.start_from)
        self.best = Best(self.monitor, self.mode)
        self._writer = CheckpointWriter(self.run, self.keep_last)
        self._losses = LossWatch(self.run, self.skip_nan_updates, self._writer.wait)
        self._has_trained = False
        self._run_id: str | None = None
        self._known_feed: object = None
        self._shard: str | None = None
        self._after_end_hooks: Callable[[], None] | None = None
        self._saved_batches = 0
        self._saved_step = 0
        self._saved_at = time.monotonic()

    @property
    def state_key(self) -> str:
        return RUN_STATE

    def loop_hooks(self) -> list[LoopHooks]:
        return [self.start, self.state, self]

    def resume_path(self) -> str | None:
        """Returns what to give Lightning as ``ckpt_path``."""
        if self.start_from is not None:
            return str(self.start_from)
        return str(self.run.last) if self.run.all_checkpoints() else None

    # The start of a fit, in order.

    def choose_checkpoint(self, trainer: Trainer, requested: str | None) -> str | None:
        if internals.is_tuning(trainer):
            return None  # on every start, the Tuner searches from the same first weights
        return self.default_path or requested if requested in (None, "last") else requested

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            internals.add_loop_hooks(trainer)
            self._reset()

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        self.start.check_shapes(trainer)
        self.best.load(trainer, checkpoint)
        self._end_epoch = checkpoint.get("epoch", 0)
        if trainer.strategy.restore_checkpoint_after_setup:
            self._optimizers_built(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.restore_checkpoint_after_setup:
            self._optimizers_built(trainer)

    def _optimizers_built(self, trainer: Trainer) -> None:
        start = self.start
        start.optimizers_built(trainer, may_start_over=self._has_finished_a_fit)
        self.state.is_same_command = start.is_same_command()
        self.state.optimizers_built(trainer, start.checkpoint)
        start.checkpoint = {}
        # Early stopping may have asked for a stop that min_epochs has held off so far.
        if start.saved.get("stopped_early") and self.state.is_same_command:
            trainer.should_stop = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        start = self.start
        self._record_loaders(trainer)
        start.training_starts(trainer)
        if trainer.is_global_zero:
            say_if_exact(trainer)
        self._has_trained = True
        self._losses.restore(start.saved)
        self._note_save(trainer)
        self._run_id = on_rank_zero(trainer, self.run.ensure_run_id)
        # Early stopping or a scheduler may read one of these before the next validation.
        saved_metrics = start.saved.get("metrics", {})
        internals.latest_metrics(trainer).update({name: torch.tensor(value) for name, value in saved_metrics.items()})
        if start.source and start.last_step is not None:
            on_rank_zero(trainer, lambda: checkpoint_files.abandon_after(self.run, trainer.global_step))
        if not on_rank_zero(trainer, self.run.best.exists):
            self.best.score = None
        self.best.forget_if_incomparable(trainer)

    def _record_loaders(self, trainer: Trainer) -> None:
        feed = self.state.feed
        if feed is not None and feed is not self._known_feed:
            self._known_feed = feed
            self.start.loaders_made(trainer, feed.loaders.flattened)

    # While it trains.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._record_loaders(trainer)

    def before_batch(self, trainer: Trainer) -> None:
        batch_idx = internals.current_batch(trainer) + 1
        if not opens_step(trainer, batch_idx):
            if self.best.is_unsaved:  # Lightning's own schedule may validate in the middle of a step
                self.save(trainer, "step", may_overlap=True)
            return
        is_overdue = self.every_minutes is not None and time.monotonic() - self._saved_at >= 60 * self.every_minutes
        has_failed = self._writer.failure is not None or is_lost(self.run)
        is_overdue, has_failed = map(bool, largest_over_ranks(trainer, is_overdue, has_failed))
        if has_failed:
            on_rank_zero(trainer, self.wait)
        if self._losses.divergence.is_due(trainer):
            self._losses.read(trainer)
        every = self.every_n_steps
        by_step = every and _step_count(trainer) // every > self._saved_step // every
        by_epoch = self.every_n_epochs and batch_idx == 0 and trainer.current_epoch % self.every_n_epochs == 0
        if is_overdue or by_step or by_epoch or self.best.is_unsaved or self.start.is_changed:
            self.save(trainer, "step", may_overlap=True)
        self._losses.updates.step_begins(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.every_shard and opens_step(trainer, batch_idx) and current_shard(trainer) != self._shard:
            self._shard = current_shard(trainer)
            self.save(trainer, "step", has_taken_batch=True, may_overlap=True)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self._losses.before_update(trainer, optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._losses.batch_ends(trainer, outputs, batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.best.validation_starts(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self.best.validation_ends(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state.seed_hooks(trainer, "epoch end")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        info = stamp(checkpoint, pl_module)
        if self._run_id:
            info["run_id"] = self._run_id

    # The end of a fit.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        out_of_time = on_any_rank(trainer, is_out_of_time(trainer))
        stopped_early = trainer.should_stop and not out_of_time
        # Lightning counts an epoch that was cut short as done; an extended run has to finish it.
        is_cut_short = not trainer.is_last_batch and (
            trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        )
        phase: LoopPhase = "step" if is_cut_short else "epoch"
        self._write(trainer, phase, trainer.current_epoch - is_cut_short, is_end=True)
        if trainer.is_global_zero:
            train_end.announce(trainer, self.run, self.best.score, stopped_early, out_of_time)
        self.state.seed_hooks(trainer, "train end")
        self._after_end_hooks = train_end.watch_end_hooks(trainer, self.run)

    def on_nothing_to_train(self, trainer: Trainer) -> None:
        owes_hooks = not self.start.is_past_the_end(trainer) and train_end.owes_end_hooks(trainer, self.run)
        if owes_hooks:
            train_end.call_start_hooks(trainer)
        if self.state.project:
            self.state.project.first_epoch_begins()
        self.state.restore_project(trainer)
        if owes_hooks:
            with internals.in_epoch(trainer, self._end_epoch):
                self.state.seed_hooks(trainer, "train end")
                self._after_end_hooks = train_end.watch_end_hooks(trainer, self.run)
                train_end.call_end_hooks(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._after_end_hooks:
            self._after_end_hooks()
            self._after_end_hooks = None
        if not self._has_trained and self.start.loaded_step is not None:
            require(
                self.start_from is None or self.start.last_step is not None,
                f"--ckpt_path {self.start_from} is of step {trainer.global_step}, so nothing is left to train. Raise "
                "--trainer.max_steps to go on from it, or give it as --init_from to start anew from its weights.",
            )
            if trainer.is_global_zero:
                train_end.announce_earlier_end(trainer, self.run, self.start.saved)
        # A later call on this Trainer goes on from the weights in memory, unless the checkpoint is of that later fit.
        self.default_path = str(self.run.last) if self.start.is_past_the_end(trainer) else None
        self.start_from = None
        self._has_finished_a_fit = True
        trainer.ckpt_path = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._writer.close()
            self.state.end_fit()
            if internals.is_tuning(trainer):
                trainer.ckpt_path = self.default_path

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn != "fit":
            return
        self._writer.close()
        self._losses.updates.allow_clipping(trainer)
        if self.state.project:
            self.state.project.undo_trainer_changes()
        self.state.end_fit()
        if self._has_trained and self.run.last.exists():
            # So that fit() on this same Trainer, as in a notebook, resumes.
            self.start_from = None
            self.default_path = trainer.ckpt_path = str(self.run.last)

    # Saving.

    def batches_since_save(self, trainer: Trainer) -> int:
        return internals.batches_done(trainer) - self._saved_batches

    def has_unsaved_work(self, trainer: Trainer) -> bool:
        return bool(self.batches_since_save(trainer)) or self.best.is_unsaved or self.start.is_changed

    @property
    def is_writing(self) -> bool:
        return self._writer.is_writing

    def wait(self) -> None:
        """Returns when the last save is on the disk. Raises if it has failed, or the folder is no longer this fit's."""
        if is_lost(self.run):
            raise lost_error(self.run)
        self._writer.wait()

    def save(
        self, trainer: Trainer, place: LoopPhase, has_taken_batch: bool = False, may_overlap: bool = False
    ) -> None:
        """Saves, on all ranks at once, unless nothing has happened since the last save.

        The checkpoint is on the disk when this returns, unless its writing ``may_overlap`` with training.
        """
        if self.has_unsaved_work(trainer):
            self._write(trainer, place, trainer.current_epoch, has_taken_batch=has_taken_batch, may_overlap=may_overlap)
        elif not may_overlap:
            on_rank_zero(trainer, self.wait)

    def save_alone(self, trainer: Trainer, phase: LoopPhase, mark: FeedPosition | None, others: list[Any]) -> None:
        """Saves on rank 0 after a failure. ``others`` are the states that the other ranks have left."""
        started = time.monotonic()
        checkpoint = self._common_part(trainer, phase, trainer.current_epoch)
        checkpoint[RANK_STATES] = [plain_rank_state(self.rank_state(trainer, phase, mark)), *others]
        self._hand_over(trainer, checkpoint, started, may_overlap=False)

    def _write(
        self,
        trainer: Trainer,
        phase: LoopPhase,
        epoch: int,
        is_end: bool = False,
        has_taken_batch: bool = False,
        may_overlap: bool = False,
    ) -> None:
        started = time.monotonic()
        checkpoint = self._common_part(trainer, phase, epoch)
        rank_state = self.rank_state(trainer, phase, is_end=is_end)
        if has_taken_batch:
            rank_state.pop("feed", None)  # it is one batch ahead; Lightning's count has the place
        add_rank_states(trainer, checkpoint, rank_state)
        self._hand_over(trainer, checkpoint, started, may_overlap)

    def _common_part(self, trainer: Trainer, phase: LoopPhase, epoch: int) -> Checkpoint:
        """Returns what is the same on all ranks, once it is certain that it should be saved."""
        on_rank_zero(trainer, self.wait)
        require_unchanged_data(trainer, self.state.feed)
        self._losses.read(trainer)
        self._losses.divergence.require_finite_weights(trainer)
        checkpoint = internals.dump_checkpoint(trainer)
        checkpoint["callbacks"][RUN_STATE] = self._run_state(trainer, phase, epoch)
        stamp(checkpoint, trainer.lightning_module).pop("run_id", None)
        return with_plain_values(checkpoint)

    def rank_state(
        self, trainer: Trainer, phase: LoopPhase, mark: FeedPosition | None = None, is_end: bool = False
    ) -> RankState:
        is_in_step = phase == "step" and not is_end and not opens_step(trainer, internals.current_batch(trainer) + 1)
        is_epoch_over = is_end or (phase == "validation" and trainer.is_last_batch)
        return self.state.save(trainer, is_epoch_over, is_in_step, mark)

    def _hand_over(self, trainer: Trainer, checkpoint: Checkpoint, started: float, may_overlap: bool) -> None:
        previous = self.start.last_step
        save = Save(
            steps_done(trainer), None if previous == trainer.global_step else previous, self.best.is_unsaved, started
        )
        self._writer.write(trainer, checkpoint, save, may_overlap and self.in_background)
        self.start.last_step = trainer.global_step
        self.start.is_changed = False
        self.best.is_unsaved = False
        self._note_save(trainer)

    def _run_state(self, trainer: Trainer, phase: LoopPhase, epoch: int) -> RunState:
        return self._losses.state() | RunState(
            run_id=str(self._run_id),
            place=phase,
            epoch=epoch,
            stopped_early=trainer.should_stop and not on_any_rank(trainer, is_out_of_time(trainer)),
            limits=self.start.limits,
            best=self.best.score,
            validation_sample=self.best.sample,
            metrics=as_numbers(internals.latest_metrics(trainer)),
            settings=self.start.settings,
            environment=environment(trainer),
            changes=self.start.changes,
            are_ranks_alike=self.state.are_ranks_alike,
        )

    def _note_save(self, trainer: Trainer) -> None:
        self._saved_batches = internals.batches_done(trainer)
        self._saved_step = _step_count(trainer)
        self._losses.saved_step = steps_done(trainer)
        self._saved_at = time.monotonic()


def _step_count(trainer: Trainer) -> int:
    """Optimizer steps or, where a module steps the bare optimizer behind Lightning's back, batches."""
    return trainer.global_step or steps_done(trainer)
