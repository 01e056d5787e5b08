"""The start of a fit: which checkpoint it resumes from, and whether it may."""

import contextlib
import time
from pathlib import Path

from lightning import Trainer
from torch import nn

from ...core import lightning_internals as internals
from ...core.errors import require
from ...core.files import remove_partials
from ...core.lightning_internals import LoopHooks
from ...core.messages import say, warn
from ...core.parallel.ranks import largest_over_ranks, on_rank_zero
from ...core.protocols import HasTunableSettings
from ...core.run.checkpoint import Change, Checkpoint, RunState, model_info, run_state
from ...core.run.environment import environment
from ...core.run.folder import RunFolder, shown
from ...core.run.plain import revive, unreadable_in
from ...core.run.reading import is_intact, read_checkpoint, restore_types
from ...core.secrets import HIDDEN
from ...core.steps import steps_done
from ..state.project import is_foreign, with_own_hook
from . import settings
from .checkpoint_files import repair_last


class Start(LoopHooks):
    """One fit's start. The settings become known in three stages, and each is compared as soon as it is.

    Args:
        run: The run folder.
        allow_changes: Whether settings that do not make another run may differ.
        rollback: A checkpoint to go back to, instead of resuming from last.ckpt.
    """

    def __init__(self, run: RunFolder, allow_changes: bool, rollback: Path | None) -> None:
        self.run = run
        self.allow_changes = allow_changes
        self.rollback = rollback
        self.settings: settings.Settings = {}
        #: What the checkpoint says of its run; empty in a new run.
        self.saved: RunState = {}
        #: The checkpoint itself, until the optimizers have been restored from it.
        self.checkpoint: Checkpoint = {}
        #: Every deliberate change that the run has been through.
        self.changes: list[Change] = []
        #: The global step of the folder's last.ckpt, and of the checkpoint that this fit loaded.
        self.last_step: int | None = None
        self.loaded_step: int | None = None
        #: The checkpoint that this fit loaded, when that is not the folder's last.
        self.source: str | None = None
        self.differences: settings.Differences = {}
        #: Whether this fit differs from the last in a way that no checkpoint records yet.
        self.is_changed = False
        #: The command's max_steps and max_epochs. A start hook may change the Trainer's, as SWA's adds an epoch.
        self.limits: list[int | None] = []
        self._run_id: str | None = None

    def checkpoint_to_read(self, trainer: Trainer, path: str | None) -> str | None:
        if internals.is_tuning(trainer):
            return None
        self.settings = settings.model_settings(trainer)
        datamodule = internals.datamodule_of(trainer)
        if path and datamodule is not None and not is_foreign(datamodule):
            # Making litrig's own loaders has no side effect, and other data is then refused before anything is written.
            self.settings |= settings.loader_settings(trainer, [datamodule.train_dataloader()])  # type: ignore[attr-defined]
        self.last_step, self.changes, self._run_id = on_rank_zero(trainer, self._read_folder)
        path = on_rank_zero(trainer, lambda: self._choose(path))
        if path is not None and Path(path) != self.run.last:
            self.source = path
        return path

    def _read_folder(self) -> tuple[int | None, list[Change], str | None]:
        remove_partials(self.run.checkpoints)
        repair_last(self.run)
        last = read_checkpoint(self.run.last) if self.run.last.exists() else {}
        self._last_settings = run_state(last).get("settings", {})
        return last.get("global_step"), run_state(last).get("changes", []), run_state(last).get("run_id")

    def _choose(self, requested: str | None) -> str | None:
        if requested is None:
            return None
        wanted = self.rollback or Path(requested)
        if wanted.resolve() == self.run.last.resolve():
            return str(self.run.last)
        if self.rollback is None and wanted.resolve().parent != self.run.checkpoints.resolve():
            return self._instead_of_their_checkpoint(str(requested))
        # The same command again must not roll back a second time, and lose what it has done since.
        # Other ranks or micro-batches are a matter of the machine that it got this time.
        differences = settings.differences(self._last_settings, self.settings)
        is_same_command = all(name.startswith("batch.") for name in differences)
        if self.changes and self.changes[-1]["from"] == wanted.name and is_same_command:
            return str(self.run.last)
        kept = ", ".join(path.name for path in self.run.all_checkpoints()) or "no checkpoint"
        require(wanted.is_file(), f"--ckpt_path {wanted} does not exist. The run has {kept}.")
        require(is_intact(wanted), f"--ckpt_path {wanted} is damaged. Use another of the run's checkpoints.")
        return str(wanted)

    def _instead_of_their_checkpoint(self, requested: str) -> str | None:
        """A script that always passes ``ckpt_path`` to ``fit`` means it as a start, or as its own way to resume."""
        if self.last_step is not None:
            say(f"{requested} is not used: the run in {self.run} has a checkpoint of its own.")
            return str(self.run.last)
        with contextlib.suppress(ValueError):
            # Their ModelCheckpoint saved it before litrig's first save, and without what an exact resume needs.
            if model_info(read_checkpoint(Path(requested))).get("run_id", "") == self.run.run_id():
                return None
        return requested

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        if not checkpoint:
            return
        restore_types(checkpoint)
        self.checkpoint = checkpoint
        self.saved = run_state(checkpoint)
        self.loaded_step = checkpoint["global_step"]
        require(
            self._run_id is None or self.saved.get("run_id") in (None, self._run_id),
            f"--ckpt_path {self.source} is of another run than the one in {self.run}. Give a new --run_dir, "
            "with --ckpt_path to go on from it or --init_from to take its weights alone.",
        )
        self._compare(trainer)
        _revive_states(trainer, checkpoint)

    def on_checkpoint_read_to_evaluate(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        _revive_states(trainer, checkpoint)

    def check_shapes(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        may_adapt = module in with_own_hook(trainer, "on_load_checkpoint")
        if self.checkpoint and not may_adapt and not any(map(_loads_in_its_own_way, module.modules())):
            settings.check_shapes(self.checkpoint["state_dict"], module, self.source or shown(self.run.last))

    def is_past_the_end(self, trainer: Trainer) -> bool:
        """Returns whether a later, longer fit has saved the checkpoint, as in a script that trains in stages."""
        max_epochs = trainer.max_epochs if trainer.max_epochs is not None and trainer.max_epochs >= 0 else None
        has_more_steps = 0 <= trainer.max_steps < (self.loaded_step or 0)
        has_more_epochs = (
            max_epochs is not None and self.saved.get("epoch", 0) + (self.saved.get("place") != "epoch") > max_epochs
        )
        return bool(self.saved) and (has_more_steps or has_more_epochs)

    def _compare(self, trainer: Trainer) -> None:
        def compare() -> settings.Differences:
            found = settings.differences(self.saved.get("settings", {}), self.settings, trainer.lightning_module)
            if not isinstance(trainer.lightning_module, HasTunableSettings):
                found = settings.without_run_names(found)
            if self.is_past_the_end(trainer):
                found = {name: values for name, values in found.items() if name == "model"}
            settings.check_changes(found, trainer.lightning_module, self.allow_changes, self.run)
            return found

        self.differences = on_rank_zero(trainer, compare)

    def optimizers_built(self, trainer: Trainer, may_start_over: bool) -> None:
        """``may_start_over`` is for a second fit on the same Trainer, which goes on from the weights in memory."""
        self.limits = [trainer.max_steps, trainer.max_epochs]
        step = -1 if self.loaded_step is None else self.loaded_step
        highest, lowest = largest_over_ranks(trainer, step, -step)
        require(highest == -lowest, f"The ranks see different checkpoints in {self.run}. All nodes must share it.")
        require(
            self.loaded_step is not None or self.last_step is None or may_start_over,
            f"{self.run} has checkpoints, and this fit was about to start afresh over them. Make the Trainer anew "
            f"with litrig.workflows.trainer, or pass ckpt_path={shown(self.run.last)!r} to fit.",
        )
        self.settings |= settings.optimizer_settings(trainer)
        if self.saved:
            self._compare(trainer)
            section = "model." if isinstance(trainer.lightning_module, HasTunableSettings) else "optimizer."
            is_retuned = any(name.startswith(section) for name in self.differences)
            settings.apply_optimizer_settings(trainer, self.checkpoint, is_retuned)

    def is_same_command(self) -> bool:
        return self.saved.get("limits") == self.limits and not self.differences

    def loaders_made(self, trainer: Trainer, loaders: list[object]) -> None:
        """Records the data that is being trained on, which a reload may change."""
        self.settings = {name: value for name, value in self.settings.items() if not name.startswith("data.")}
        self.settings |= settings.loader_settings(trainer, loaders)

    def training_starts(self, trainer: Trainer) -> None:
        if self.saved:
            self._compare(trainer)
        self.is_changed = bool(self.differences or self.source)
        if self.is_changed:
            earlier = self.changes[-1]["from"] if self.changes else None
            origin = Path(self.source).name if self.source else earlier
            change: Change = {
                "step": trainer.global_step,
                "time": time.time(),
                "from": origin,
                "settings": self.differences,
            }
            self.changes = [*self.changes, change]
        if trainer.is_global_zero:
            self._announce(trainer)

    def _announce(self, trainer: Trainer) -> None:
        if self.loaded_step is not None:
            say(f"Resuming at step {steps_done(trainer)}, from {self.source or shown(self.run.last)}.")
        if self.differences:
            say(f"Going on with changed settings:{settings.listed(self.differences)}")
        if moved := settings.differences(self.saved.get("environment", {}), environment(trainer)):
            warn(f"The run goes on, but its rounding may differ from an unbroken run's:{settings.listed(moved)}")


def _loads_in_its_own_way(layer: nn.Module) -> bool:
    """Such a layer may take weights of another shape, as a quantization observer does."""
    loaders = (type(layer).load_state_dict, type(layer)._load_from_state_dict)
    return bool(layer._load_state_dict_pre_hooks) or not all(one.__module__.startswith("torch.nn.") for one in loaders)


def _revive_states(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Takes from the live objects those parts of the user's own saved state that are code, or hidden credentials."""
    for callback in internals.callbacks_of(trainer):
        if unreadable_in(saved := checkpoint.get("callbacks", {}).get(callback.state_key)):
            revive(saved, callback.state_dict())
    datamodule = internals.datamodule_of(trainer)
    if unreadable_in(saved := checkpoint.get(type(datamodule).__qualname__)):
        revive(saved, datamodule.state_dict())  # type: ignore[attr-defined]
    module = trainer.lightning_module
    live: Checkpoint = {"state_dict": module.state_dict()}
    theirs = [
        key for key in checkpoint if key not in ("optimizer_states", "lr_schedulers") and "hyper_param" not in key
    ]
    if any(unreadable_in(checkpoint[key]) for key in theirs):
        with contextlib.suppress(KeyError):  # their hook may look for keys of Lightning's
            module.on_save_checkpoint(live)
        checkpoint.update({key: revive(checkpoint[key], live.get(key)) for key in theirs})
        if lost := {name for key in theirs for name in unreadable_in(checkpoint[key])}:
            warn(f"The checkpoint has a {', '.join(sorted(lost))} that only code could rebuild. Save plain values.")
    for key, owner in (("hyper_parameters", module), ("datamodule_hyper_parameters", datamodule)):
        for name, value in checkpoint.get(key, {}).items():
            if unreadable_in(value) or HIDDEN in str(value):
                checkpoint[key][name] = getattr(owner, "hparams", {}).get(name, value)
