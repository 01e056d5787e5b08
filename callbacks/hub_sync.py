"""Keeps a run on the Hugging Face Hub, so that it outlives its machine."""

import os
from typing import Any

from lightning import LightningModule, Trainer

from ..core.errors import Stopped, require, require_positive
from ..core.hub import LAST, HubFolder, is_repo_id, reason
from ..core.messages import say, warn
from ..core.parallel.ranks import on_rank_zero
from ..core.run.folder import RunFolder, StrPath
from .backup.pull import Unreachable, open_repository, patiently, pull_if_later, read_remote
from .backup.push import Uploader, holder_is_alive, second_writer
from .watch.fit_tracker import FitTracker

REPO_VARIABLE = "HF_REPO_ID"
# With a checkpoint at hand there is no reason to wait for the Hub.
_SHORT_PATIENCE_SECONDS = 3.0


class HubSync(FitTracker):
    """Backs up RUN/checkpoints/last.ckpt, best.ckpt, config, log and telemetry, and pulls them on a new machine.

    The token comes from HF_TOKEN or ``hf auth login``; there is no option for it, so that it reaches no config.

    Args:
        run_dir: The run folder. The folder in the repository has the same name.
        repo_id: A model repository, as OWNER/NAME; by default HF_REPO_ID. A new one is made private.
        allow_public: Consent to upload to a repository that exists and is public.
        delete_superseded: Bound the storage by deleting this run's old checkpoints from the Hub, for good.
        grace_seconds: How long the last upload may take after a signal, or be retried at the end of a run.
        min_commit_seconds: The least time between two checkpoint commits, to stay under the rate limits.
        status_minutes: Time between updates of the status page.
        timeout_seconds: A connection that is silent for this long is given up. Also how long start-up retries.
    """

    def __init__(
        self,
        run_dir: StrPath,
        repo_id: str | None = None,
        allow_public: bool = False,
        delete_superseded: bool = False,
        grace_seconds: float = 120.0,
        min_commit_seconds: float = 60.0,
        status_minutes: float = 3.0,
        timeout_seconds: float = 60.0,
    ) -> None:
        super().__init__()
        self.run, self.repo_id = RunFolder(run_dir), repo_id or os.environ.get(REPO_VARIABLE, "")
        require(
            is_repo_id(self.repo_id),
            f"--hub.repo_id (or {REPO_VARIABLE}) must be OWNER/NAME, not {self.repo_id!r}.",
        )
        require_positive("hub.", status_minutes=status_minutes, timeout_seconds=timeout_seconds)
        self.allow_public, self.delete_superseded = allow_public, delete_superseded
        self.grace_seconds, self.min_commit_seconds = grace_seconds, min_commit_seconds
        self.status_minutes, self.timeout_seconds = status_minutes, timeout_seconds
        self._remote: dict[str, Any] | None = None
        self._was_reached = self._is_active = False
        self._uploader: Uploader | None = None

    def _folder(self) -> HubFolder:
        from huggingface_hub import get_token

        require(get_token(), f"Backing up to {self.repo_id} needs a token that may write to it. Set HF_TOKEN.")
        return HubFolder(self.repo_id, self.run.root.name, self.timeout_seconds)

    def resume_path(self) -> str | None:
        """What to give Lightning as ``ckpt_path``. The file may be there only once ``fit`` has pulled it."""
        if not self.run.all_checkpoints():
            hub = self._folder()
            _, manifest = patiently(hub, lambda: read_remote(hub), self.timeout_seconds)
            if not manifest or LAST not in manifest["files"]:
                return None
        return str(self.run.last)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            on_rank_zero(trainer, self._connect)

    def _connect(self) -> None:
        hub, has_local = self._folder(), bool(self.run.all_checkpoints())

        def connect() -> None:
            revision, self._remote = open_repository(hub, self.allow_public)
            self._was_reached = True
            if self._remote:
                require(not holder_is_alive(self._remote), second_writer(hub))
                pull_if_later(hub, self.run, revision, self._remote)

        self._remote, self._was_reached = None, False
        try:
            patiently(hub, connect, _SHORT_PATIENCE_SECONDS if has_local else self.timeout_seconds)
        except Unreachable as error:
            if not has_local:
                raise
            warn(f"Cannot get the run from {hub} ({reason(error.__cause__ or error)}). Going on from the one here.")
        self.run.ensure_run_id()
        if self._remote and holder_is_alive(self._remote) is None:
            say(f"Another machine wrote to {hub} a moment ago. Backups begin once it has missed its next status.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        has_backup = trainer.strategy.broadcast(bool(self._remote and LAST in self._remote["files"]))
        require(
            trainer.ckpt_path or not has_backup,
            f"{self.repo_id} has a checkpoint of this run, and this fit was about to start afresh. "
            "Pass ckpt_path=hub_sync.resume_path() to fit, or use litrig.workflows.trainer.",
        )

    def _begin(self, trainer: Trainer) -> None:
        """Only after every check of the start has passed, so that a refused command writes nothing to the Hub."""
        self._is_active = True
        if trainer.is_global_zero and self._uploader is None:
            from huggingface_hub.utils import disable_progress_bars

            disable_progress_bars()
            self._uploader = Uploader(self._folder(), self.run, self.snapshot, self)
            self._uploader.start(self._remote, self._was_reached)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._begin(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        self._begin(trainer)
        self._end(trainer, hurried=False, together=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        has_trained = self.state == "running"
        super().on_exception(trainer, pl_module, exception)
        is_stop = isinstance(exception, Stopped)
        if is_stop and has_trained:
            self._begin(trainer)
        if self._is_active and not isinstance(exception, KeyboardInterrupt):
            self._end(trainer, hurried=True, together=is_stop)
        elif self._uploader:
            self._uploader.abandon()
            self._uploader = None

    def _end(self, trainer: Trainer, hurried: bool, together: bool) -> None:
        if self._uploader:
            self._uploader.close(hurried)
        self._uploader, self._is_active = None, False
        if together:
            # Launchers take the other ranks down as soon as one has exited.
            trainer.strategy.barrier()
