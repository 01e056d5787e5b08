"""Brings a checkpoint to the disk, in the background where that is worth it and there is memory for a copy."""

import os
import threading
import time
from dataclasses import dataclass

from lightning import Trainer

from ...core import lightning_internals as internals
from ...core.errors import RunError
from ...core.files import PARTIAL
from ...core.memory import available_bytes
from ...core.messages import log, say
from ...core.parallel.ranks import on_rank_zero
from ...core.run.checkpoint import Checkpoint
from ...core.run.folder import RunFolder
from ...core.run.owner import is_lost, lost_error
from ..checkpoint_io import AtomicCheckpointIO, write_failure
from ..sharding.staging import staged_tensors
from ..sharding.strategy import Sharding
from . import checkpoint_files
from .state_copy import StateCopier, size_in_bytes

#: A smaller checkpoint is written in about the time that it would take to copy.
SMALLEST_IN_BACKGROUND = 16 << 20
#: The copy may take half of the free memory. The next step's activations and batches need room too.
_MEMORY_MARGIN = 2


@dataclass
class Save:
    """Says what a new checkpoint is."""

    step: int
    #: The global step of the last.ckpt that it replaces, if that one is to be kept.
    keeps_step: int | None
    is_best: bool
    #: When training paused for it, by ``time.monotonic``.
    started: float


class CheckpointWriter:
    """Writes one checkpoint at a time. After a write in the background has failed, it writes no other."""

    def __init__(self, run: RunFolder, keep_last: int) -> None:
        self._run = run
        self._keep_last = keep_last
        self._incoming = run.checkpoints / f".incoming{PARTIAL}"
        self._copier = StateCopier()
        self._written: threading.Event | None = None
        self._has_explained = False
        self.failure: Exception | None = None

    @property
    def is_writing(self) -> bool:
        written = self._written
        return written is not None and not written.is_set()

    def wait(self) -> None:
        """Returns when the save in progress is on the disk, and raises if it has failed."""
        self._join()
        if self.failure:
            raise self.failure

    def close(self) -> None:
        """Waits for the save in progress, and gives the copy's memory back."""
        self._join()
        self._copier.release()

    def _join(self) -> None:
        # Not Thread.join: once an exception has broken into that, it takes the thread for finished.
        if self._written:
            self._written.wait()
            self._written = None

    def write(self, trainer: Trainer, checkpoint: Checkpoint, save: Save, in_background: bool) -> None:
        """Is called on all ranks, after :meth:`wait`."""
        strategy = trainer.strategy
        is_ours = type(strategy.checkpoint_io) is AtomicCheckpointIO and not internals.saves_shards(trainer)
        if isinstance(strategy, Sharding):
            checkpoint = strategy.stage(checkpoint, self._incoming)
            is_ours = True
        if in_background and is_ours and on_rank_zero(trainer, lambda: self._begin(checkpoint, save)):
            return
        failure: Exception | None = None
        try:
            strategy.save_checkpoint(checkpoint, self._incoming)
            internals.wait_for_checkpoint_writes(trainer)
        except (RunError, OSError) as error:
            failure = error
        on_rank_zero(trainer, lambda: self._install(save, failure))
        log(f"Saved step {save.step} in {time.monotonic() - save.started:.2f} s.")

    def _begin(self, checkpoint: Checkpoint, save: Save) -> bool:
        size = size_in_bytes(checkpoint)
        if size + sum(tensor.nbytes for tensor in staged_tensors(checkpoint)) < SMALLEST_IN_BACKGROUND:
            return False
        if available_bytes() + self._copier.held_bytes < _MEMORY_MARGIN * size:
            self._copier.release()
            if not self._has_explained:
                say(f"Memory is too short for a copy of the {size / 1e9:.3g} GB checkpoint, so saves hold training up.")
            self._has_explained = True
            return False
        written = threading.Event()
        arguments = self._copier.copy(checkpoint), save, time.monotonic() - save.started, written
        threading.Thread(target=self._write_copy, args=arguments, name="checkpoint writer").start()
        self._written = written
        return True

    def _write_copy(self, checkpoint: Checkpoint, save: Save, paused: float, written: threading.Event) -> None:
        try:
            AtomicCheckpointIO().save_checkpoint(checkpoint, self._incoming)
            self._install(save, None)
        except Exception as error:  # the training thread raises it
            self.failure = error
        else:
            seconds = time.monotonic() - save.started
            log(f"Saved step {save.step} in {seconds:.2f} s, of which training waited {paused:.2f} s.")
        finally:
            written.set()

    def _install(self, save: Save, failure: Exception | None) -> None:
        if is_lost(self._run):
            raise lost_error(self._run)
        try:
            if failure:
                raise failure
            # Under a stock Trainer, Lightning's own writer neither syncs nor reports a refused write.
            with self._incoming.open("r+b") as file:
                os.fsync(file.fileno())
            checkpoint_files.install(self._run, self._incoming, save.keeps_step, save.is_best)
            checkpoint_files.prune(self._run, self._keep_last)
        except OSError as error:
            raise write_failure(self._run.checkpoints, error) from error
        finally:
            self._incoming.unlink(missing_ok=True)
