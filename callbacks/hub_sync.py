"""Keeps a run in a repository of the Hugging Face Hub, so that it outlives its machine."""

import os

from ..core.errors import require, require_positive
from ..core.hub import is_repo_id
from ..core.run.folder import StrPath
from ..core.stores.hub_client import require_token
from ..core.stores.repository import HubRepository
from ..core.stores.store import Store
from .backup.push import Options
from .backup.sync import Sync

REPO_VARIABLE = "HF_REPO_ID"


class HubSync(Sync):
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
        super().__init__(run_dir)
        self.repo_id = repo_id or os.environ.get(REPO_VARIABLE, "")
        require(
            is_repo_id(self.repo_id),
            f"--hub.repo_id (or {REPO_VARIABLE}) must be OWNER/NAME, not {self.repo_id!r}.",
        )
        require_positive("hub.", status_minutes=status_minutes, timeout_seconds=timeout_seconds)
        self.allow_public = allow_public
        self.delete_superseded = delete_superseded
        self.grace_seconds = grace_seconds
        self.min_commit_seconds = min_commit_seconds
        self.status_minutes = status_minutes
        self.timeout_seconds = timeout_seconds

    def make_store(self) -> Store:
        from huggingface_hub.utils import disable_progress_bars

        require_token(self.repo_id)
        disable_progress_bars()
        return HubRepository(self.repo_id, self.run.root.name, self.timeout_seconds, self.delete_superseded)

    def upload_options(self) -> Options:
        return Options(self.allow_public, self.grace_seconds, self.min_commit_seconds, self.status_minutes)
