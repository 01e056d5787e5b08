"""Keeps a run in a folder or a bucket, so that it outlives its machine."""

from pathlib import Path

from ..core.errors import require, require_positive
from ..core.run.folder import StrPath
from ..core.stores.addresses import store_under
from ..core.stores.filesystems import Folder
from ..core.stores.store import Store
from .backup.push import Options
from .backup.sync import Sync


class BackupSync(Sync):
    """Backs up RUN/checkpoints/last.ckpt, best.ckpt, config, log and telemetry, and pulls them on a new machine.

    The store keeps the last checkpoint, the one before and the best. Keys come from the environment; there is no
    option for them, so that they reach no config.

    Args:
        run_dir: The run folder. The run goes under its name at the URL.
        url: A folder, s3://BUCKET, gs://BUCKET or hf://buckets/OWNER/NAME, with or without a path after it.
        allow_public: Consent to upload to a bucket of the Hub that exists and is public.
        grace_seconds: How long the last upload may take after a signal, or be retried at the end of a run.
        min_interval_seconds: The least time between two uploads of a checkpoint.
        status_minutes: Time between updates of the status page.
        timeout_seconds: A connection that is silent for this long is given up. Also how long start-up retries.
    """

    def __init__(
        self,
        run_dir: StrPath,
        url: str | None = None,
        allow_public: bool = False,
        grace_seconds: float = 120.0,
        min_interval_seconds: float = 60.0,
        status_minutes: float = 3.0,
        timeout_seconds: float = 60.0,
    ) -> None:
        super().__init__(run_dir)
        require(url, "Give --backup.url, the folder or bucket to back up to.")
        require_positive("backup.", status_minutes=status_minutes, timeout_seconds=timeout_seconds)
        store = store_under(url or "", self.run.root.name, timeout_seconds)
        if isinstance(store, Folder):
            there, here = Path(store.root).resolve(), self.run.root.resolve()
            require(
                not (there.is_relative_to(here) or here.is_relative_to(there)),
                f"The backup in {store} and the run in {self.run} would lie one in the other. Give --backup.url a "
                "folder on another disk.",
            )
        self.url = store.home
        self.allow_public = allow_public
        self.grace_seconds = grace_seconds
        self.min_interval_seconds = min_interval_seconds
        self.status_minutes = status_minutes
        self.timeout_seconds = timeout_seconds

    def make_store(self) -> Store:
        return store_under(self.url, self.run.root.name, self.timeout_seconds)

    def upload_options(self) -> Options:
        return Options(self.allow_public, self.grace_seconds, self.min_interval_seconds, self.status_minutes)
