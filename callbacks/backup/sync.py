"""The hooks of a backup, which are the same for every store."""

from typing import Any

import yaml
from lightning import LightningModule, Trainer

from ...core import lightning_internals as internals
from ...core.errors import Stopped, require
from ...core.messages import say, warn
from ...core.parallel.ranks import on_rank_zero, wait_for_rank_zero
from ...core.protocols import HasTunableSettings
from ...core.run.folder import RunFolder, StrPath
from ...core.stores.errors import Damaged, reason
from ...core.stores.store import LAST, Manifest, Store
from ..checkpointing import Checkpointing
from ..resume import settings
from ..state.project import is_foreign
from ..watch.fit_tracker import FitTracker
from .lease import holder_is_alive, second_writer
from .pull import Pull, Unreachable, bytes_pulled, open_store, patiently
from .push import Options, Uploader
from .room import checkpoint_size, seconds_between_saves, tell_room
from .snapshot import as_json

#: With a checkpoint at hand there is no reason to wait for the store.
_SHORT_PATIENCE_SECONDS = 3.0
#: After this many steps the optimizers have their state, and there is a rate.
_STEPS_BEFORE_ESTIMATE = 4


class Sync(FitTracker):
    """Pulls a run before a fit, and uploads it meanwhile. A subclass names the store."""

    def __init__(self, run_dir: StrPath) -> None:
        super().__init__()
        self.run = RunFolder(run_dir)
        self._store: Store | None = None
        self._remote: Manifest | None = None
        self._uploader: Uploader | None = None
        self._was_reached = False
        self._is_active = False
        self._estimate_at: int | None = None

    def make_store(self) -> Store:
        raise NotImplementedError

    def upload_options(self) -> Options:
        raise NotImplementedError

    def resume_path(self) -> str | None:
        """Returns what to give Lightning as ``ckpt_path``. The file may be there only once ``fit`` has pulled it."""
        if not self.run.all_checkpoints():
            store = self.make_store()
            manifest = patiently(store, store.manifest, store.timeout)
            if not manifest or LAST not in manifest["files"]:
                return None
        return str(self.run.last)

    def backed_up_config(self) -> dict[str, Any]:
        """Returns the config that went up with the backup's checkpoint, to look at: it is not the user's own."""
        store = self.make_store()

        def read() -> bytes:
            files = (store.manifest() or {}).get("files", {})
            name = self.run.config.name
            try:
                return b"".join(store.read(name, files[name], 0)) if LAST in files and name in files else b""
            except (FileNotFoundError, Damaged):
                return b""  # a store may be late with a file, and the run does not depend on this one

        try:
            config = yaml.safe_load(patiently(store, read, store.timeout))
        except yaml.YAMLError:
            return {}
        return config if isinstance(config, dict) else {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            on_rank_zero(trainer, lambda: self._connect(trainer), may_be_long=True)

    def _connect(self, trainer: Trainer) -> None:
        store = self._store = self.make_store()
        has_local = bool(self.run.all_checkpoints())

        def connect() -> None:
            self._remote = open_store(store, self.upload_options().allow_public)
            self._was_reached = True
            if self._remote:
                require(not holder_is_alive(self._remote), second_writer(store))
                if not has_local:
                    _require_same_command(trainer, store, self._remote)
                Pull(store, self.run).if_later(self._remote)

        self._remote = None
        self._was_reached = False
        patience = _SHORT_PATIENCE_SECONDS if has_local else store.timeout
        try:
            patiently(store, connect, patience, lambda: bytes_pulled(self.run))
        except Unreachable as error:
            if not has_local:
                raise
            warn(f"Cannot get the run from {store} ({reason(error.__cause__ or error)}). Going on from the one here.")
        self.run.ensure_run_id()
        if self._remote and holder_is_alive(self._remote) is None:
            say(f"Another machine wrote to {store} a moment ago. Backups begin once it has missed its next status.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        has_backup = trainer.strategy.broadcast(bool(self._remote and LAST in self._remote["files"]))
        require(
            trainer.ckpt_path or not has_backup,
            f"{self._store or 'The backup'} has a checkpoint of this run, and this fit was about to start afresh. "
            "Pass this callback's resume_path() to fit as ckpt_path, or use litrig.workflows.trainer.",
        )

    def _begin(self, trainer: Trainer) -> None:
        """Is called after every check of the start has passed, so that a refused command changes no backup."""
        self._is_active = True
        if trainer.is_global_zero and self._store and self._uploader is None:
            self._uploader = Uploader(self._store, self.run, self.snapshot, self.upload_options())
            self._uploader.start(self._remote, self._was_reached)
            self._estimate_at = self.step + _STEPS_BEFORE_ESTIMATE

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._begin(trainer)
        if self._uploader and self._estimate_at is not None and self.step >= self._estimate_at:
            self._estimate_at = None
            self._tell_room(trainer, self._uploader)

    def _tell_room(self, trainer: Trainer, uploader: Uploader) -> None:
        beat = self.snapshot()
        interval = beat["steps_per_second"] and seconds_between_saves(trainer, beat["steps_per_second"])
        interval = interval and max(interval, uploader.options.min_interval_seconds)
        size = checkpoint_size(trainer, self.run)
        tell_room(uploader.store, size, interval, beat["seconds_left"], has_quota=not uploader.options.allow_public)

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
        self._uploader = None
        self._store = None
        self._is_active = False
        if together:
            # Launchers take the other ranks down as soon as one has exited.
            wait_for_rank_zero(trainer)


def _require_same_command(trainer: Trainer, store: Store, manifest: Manifest) -> None:
    """Refuses another run of the same name before it is pulled, by those settings that are known this early.

    The whole comparison follows when the checkpoint is read, so this one leaves out whatever is in doubt.
    """
    module = trainer.lightning_module
    saver = internals.find_callback(trainer, Checkpointing)
    if saver is None or saver.start_from or not manifest.get("settings") or internals.finders_of(trainer):
        return
    now = settings.model_settings(trainer)
    datamodule = internals.datamodule_of(trainer)
    if datamodule is not None and not is_foreign(datamodule):
        now |= settings.loader_settings(trainer, [datamodule.train_dataloader()])  # type: ignore[attr-defined]
    found = settings.differences(manifest["settings"], as_json(now))
    if not isinstance(module, HasTunableSettings):
        found = settings.without_run_names(found)
    # A script that trains in stages passes through the earlier ones, with their own settings.
    may_be_later_stage = 0 <= trainer.max_steps < manifest["position"][1] or (
        trainer.max_epochs is not None and 0 <= trainer.max_epochs <= manifest["epoch"]
    )
    if may_be_later_stage or settings.builds_layers_late(module):
        found = {name: values for name, values in found.items() if name == "model"}
    settings.check_changes(found, module, saver.allow_changes, store)
