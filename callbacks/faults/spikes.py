"""Notices a jump in the training loss, and keeps the checkpoint from before it."""

import contextlib
import math
from itertools import pairwise
from statistics import median

from ...core.files import link_or_copy
from ...core.messages import figure, warn
from ...core.run.checkpoint import LossHistory
from ...core.run.folder import RunFolder, shown
from ...core.run.reading import step_of

_WINDOW = 50
#: The fewest steps that a jump is judged against, and the most that one is expected to take.
_FEW = 5
_TIMES_THE_LEVEL = 2
_TIMES_THE_NOISE = 20
_KEPT_PREFIX = "before-spike-step-"
_KEPT_AT_EACH_END = 2


class Spikes:
    """Judges each step's loss against those of the steps before. Its history is part of the checkpoint."""

    def __init__(self, history: LossHistory | None = None) -> None:
        self.history = history or LossHistory(recent=[], first=None, quiet_until=0)

    def find(self, losses: dict[int, float]) -> list[tuple[int, float, float]]:
        """Returns the step, the usual loss and the high one for each jump. A stretch of high losses is one jump."""
        found = []
        history = self.history
        for step, loss in losses.items():
            if not math.isfinite(loss):
                continue
            if step >= history["quiet_until"] and self._is_spike(loss):
                found.append((step, median(history["recent"]), loss))
                history["quiet_until"] = step + _WINDOW
            history["recent"] = [*history["recent"], loss][-_WINDOW:]
            if history["first"] is None and len(history["recent"]) >= _FEW:
                history["first"] = median(history["recent"])
        return found

    def _is_spike(self, loss: float) -> bool:
        recent = self.history["recent"]
        if self.history["first"] is None:
            return False
        level = median(recent)
        if loss <= level + _TIMES_THE_LEVEL * abs(level):
            return False
        noise = median(abs(after - before) for before, after in pairwise(recent))
        # A loss that has come near zero is many times its median whenever one sample goes wrong.
        is_unusual = loss > 2 * max(recent[:-_FEW] or recent) or loss > abs(self.history["first"]) / 2
        return loss > level + _TIMES_THE_NOISE * noise and is_unusual


def keep_and_warn(run: RunFolder, step: int, usual: float, loss: float, is_last_suspect: bool) -> None:
    """Gives the last checkpoint before a jump a name that pruning leaves alone.

    If that checkpoint has the very weights that gave the high loss, the one before it is kept too.
    """
    newest = [path for path in run.all_checkpoints() if path != run.best][: 1 + is_last_suspect]
    kept = [run.checkpoints / f"{_KEPT_PREFIX}{step_of(path):08d}.ckpt" for path in newest]
    with contextlib.suppress(OSError):  # a full disk, on a file system without links
        for source, path in zip(newest, kept, strict=True):
            link_or_copy(source, path)
    kept = [path for path in kept if path.exists()]
    for path in sorted(run.checkpoints.glob(f"{_KEPT_PREFIX}*"))[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]:
        path.unlink()
    advice = "The run has no checkpoint from before it."
    if kept:
        advice = f"If it does not recover, --ckpt_path goes back to {' or '.join(map(shown, kept))}, kept from before."
    warn(f"The loss jumped from {figure(usual)} to {figure(loss)} at step {step}. {advice}")
