"""The start of a fit: which checkpoint it goes on from, and whether it may."""

import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer

from ...core.errors import require
from ...core.files import PARTIAL, link_or_copy, remove_partials
from ...core.lightning_internals import force_validation, keep_loop_open, rewrite_counters
from ...core.messages import say, warn
from ...core.run.checkpoint import RunState, run_state
from ...core.run.folder import RunFolder, shown
from ...core.run.reading import is_intact, read_checkpoint
from . import settings
from .checkpoint_files import repair_last
from .ranks import largest_over_ranks, on_rank_zero
from .unsaved_state import unsaved_state


def staged_start(run: RunFolder) -> Path:
    """Lightning fixes the path to load before any hook runs, so a checkpoint chosen later is linked here."""
    return run.checkpoints / f".start{PARTIAL}"


def limits(trainer: Trainer) -> list[int | None]:
    return [trainer.max_steps, trainer.max_epochs]


class Resume:
    """One fit's start. Settings become known in three stages, and each is compared as soon as it is."""

    def __init__(self, run: RunFolder, allow_changes: bool, start_from: Path | None) -> None:
        self.run, self.allow_changes, self.start_from = run, allow_changes, start_from
        self.settings: settings.Settings = {}
        self.saved: RunState = {}
        #: Every deliberate change that the run has been through.
        self.changes: list[dict[str, Any]] = []
        #: The step of the folder's last.ckpt, and of the checkpoint that this fit loaded.
        self.last_step: int | None = None
        self.loaded_step: int | None = None
        #: The checkpoint that this fit went back to, when that is not the folder's last.
        self.rewound_to: str | None = None
        self.is_changed = False
        self._checkpoint: dict[str, Any] = {}
        self._warned_of: set[str] = set()
        self._undo: list[Callable[[], None]] = []

    def choose(self, trainer: Trainer, module: LightningModule) -> None:
        settings.check_reloadable(module)
        settings.check_reloadable(trainer.datamodule)  # type: ignore[attr-defined]
        self.settings = settings.model_settings(trainer, module)
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        if trainer.ckpt_path and datamodule is not None:
            self.settings |= settings.loader_settings(trainer, datamodule.train_dataloader())
        self.last_step, self.changes, self.rewound_to = on_rank_zero(trainer, lambda: self._choose(trainer, module))

    def _choose(self, trainer: Trainer, module: LightningModule) -> tuple[int | None, list[Any], str | None]:
        remove_partials(self.run.checkpoints)
        repair_last(self.run)
        last = read_checkpoint(self.run.last) if self.run.last.exists() else {}
        source, changes = self.run.last, run_state(last).get("changes", [])
        if self.start_from is not None:
            # The same command again must not go back a second time, and lose what it has done since.
            # Other ranks or micro-batches are a matter of the machine that it got this time.
            is_same_cure = all(name.startswith("batch.") for name in self._differences(last))
            done_already = changes and changes[-1]["from"] == self.start_from.name and is_same_cure
            if not done_already and self.start_from.resolve() != self.run.last.resolve():
                source = self.start_from
                kept = ", ".join(path.name for path in self.run.all_checkpoints()) or "no checkpoint"
                require(source.is_file(), f"--ckpt_path {source} does not exist. The run has {kept}.")
                require(is_intact(source), f"--ckpt_path {source} is damaged. Use another of the run's checkpoints.")
        if trainer.ckpt_path:
            checkpoint = last if last and source == self.run.last else read_checkpoint(source)
            require(
                not last or run_state(checkpoint).get("run_id") in (None, run_state(last).get("run_id")),
                f"--ckpt_path {source} is of another run than the one in {self.run}. Give a new --run_dir, "
                "with --ckpt_path to go on from it or --init_from to take its weights alone.",
            )
            settings.check_changes(self._differences(checkpoint), module, self.allow_changes, self.run)
            settings.check_shapes(checkpoint["state_dict"], module, shown(source))
            if self.start_from is not None:
                link_or_copy(source, staged_start(self.run))
        return last.get("global_step"), changes, None if source == self.run.last else str(source)

    def _differences(self, checkpoint: dict[str, Any]) -> settings.Differences:
        return self._changed_since(run_state(checkpoint).get("settings", {}))

    def _changed_since(self, saved: settings.Settings) -> settings.Differences:
        # A checkpoint that says nothing of an average was trained with none.
        return settings.differences(saved and {"ema": None, **saved}, self.settings)

    def loaded(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Lightning has read the checkpoint, and has yet to restore loops and optimizers from it."""
        self._checkpoint, self.saved, self.loaded_step = checkpoint, run_state(checkpoint), checkpoint["global_step"]
        if Path(str(trainer.ckpt_path)).resolve() not in (self.run.last.resolve(), staged_start(self.run).resolve()):
            self.rewound_to = str(trainer.ckpt_path)
        if self.saved:
            old_window = self.saved["settings"]["batch.accumulation"]
            place, epoch = self.saved["place"], self.saved["epoch"]
            rewrite_counters(checkpoint, place, epoch, old_window, trainer.accumulate_grad_batches)

    def optimizers_built(self, trainer: Trainer, module: LightningModule) -> None:
        step = -1 if self.loaded_step is None else self.loaded_step
        highest, lowest = largest_over_ranks(trainer, step, -step)
        require(highest == -lowest, f"The ranks see different checkpoints in {self.run}. All nodes must share it.")
        require(
            self.loaded_step is not None or self.last_step is None,
            f"{self.run} has checkpoints, and this fit was about to start afresh over them. Make the Trainer anew "
            f"with litrig.workflows.trainer, or pass ckpt_path={shown(self.run.last)!r} to fit.",
        )
        self.settings |= settings.optimizer_settings(trainer, module)
        checkpoint, self._checkpoint = self._checkpoint, {}
        if not self.saved:
            return
        changed = self._check(module)
        about_optimizer = "model." if hasattr(module, "tunable_settings") else "optimizer."
        settings.apply_optimizer_settings(trainer, checkpoint, any(n.startswith(about_optimizer) for n in changed))
        if self.owes_validation(trainer) and step == trainer.max_steps:
            self._undo.append(keep_loop_open(trainer))
        elif self.saved["stopped_early"] and self.saved["limits"] == limits(trainer) and not changed:
            trainer.should_stop = True

    def _check(self, module: LightningModule) -> settings.Differences:
        changed = self._changed_since(self.saved["settings"])
        settings.check_changes(changed, module, self.allow_changes, self.run)
        return changed

    def owes_validation(self, trainer: Trainer) -> bool:
        return self.saved.get("place") == "validation" and trainer.enable_validation

    def training_starts(self, trainer: Trainer, module: LightningModule) -> None:
        self.settings |= settings.loader_settings(trainer, trainer.train_dataloader)
        changed = self._check(module) if self.saved else {}
        if self.owes_validation(trainer):
            self._undo.append(force_validation(trainer))
        self.is_changed = bool(changed or self.rewound_to)
        if self.is_changed:
            earlier = self.changes[-1]["from"] if self.changes else None
            origin = Path(self.rewound_to).name if self.rewound_to else earlier
            change = {"step": trainer.global_step, "time": time.time(), "from": origin, "settings": changed}
            self.changes = [*self.changes, change]
        if trainer.is_global_zero:
            staged_start(self.run).unlink(missing_ok=True)
            self._announce(trainer, module, changed)

    def validation_starts(self) -> None:
        while self._undo:
            self._undo.pop()()

    def warn_of_epoch_means(self, trainer: Trainer, means: Collection[str]) -> None:
        """Lightning does not save its running means over an epoch, so whatever they steer cannot resume exactly."""
        watchers = [*trainer.lr_scheduler_configs, *trainer.early_stopping_callbacks]
        for name in {str(watcher.monitor) for watcher in watchers}.intersection(means) - self._warned_of:  # type: ignore[attr-defined]
            self._warned_of.add(name)
            warn(
                f"{name} steers this run, and is a mean over the training epoch, of which a resume forgets the part "
                "before the stop. For exact resume, monitor a validation metric."
            )

    def _announce(self, trainer: Trainer, module: LightningModule, changed: settings.Differences) -> None:
        if self.loaded_step is not None:
            say(f"Resuming at step {trainer.global_step}, from {self.rewound_to or shown(self.run.last)}.")
        if changed:
            say(f"Going on with changed settings:{settings.listed(changed)}")
        if moved := settings.differences(self.saved.get("environment", {}), settings.environment(trainer, module)):
            warn(f"The run goes on, but its rounding will differ from an unbroken run's:{settings.listed(moved)}")
        if not hasattr(trainer.train_dataloader, "resume_settings"):
            warn(
                f"The training loader is a {type(trainer.train_dataloader).__name__}, so a resumed run will repeat "
                "some samples and skip others. For exact resume use litrig.datamodules.TrainLoader."
            )
        if unsaved := unsaved_state(trainer, module):
            warn(
                f"Training changes {', '.join(unsaved)}, and no checkpoint holds that. If it steers training, a resume "
                "will differ: save it in a callback's state_dict, or in the module's on_save_checkpoint."
            )
