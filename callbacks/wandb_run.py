"""One Weights & Biases run across restarts."""

import threading
from collections.abc import Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..core.errors import Stopped, UserError, first_line
from ..core.messages import warn
from ..core.parallel.ranks import on_rank_zero
from ..core.run.folder import RunFolder, StrPath
from ..core.secrets import without_secrets
from .watch.loggers import RunWandb

#: How long a run that ends early waits for W&B to take its last values.
_FINISH_SECONDS = 10


class WandbRun(Callback):
    """Adds a W&B logger whose id is the run folder's, once it is certain that this fit will train.

    Args:
        run_dir: The run folder.
        project: The W&B project. Giving it turns W&B on.
        entity: The W&B user or team.
        name: The run's name; by default the run folder's.
        tags: The run's tags.
        config: What to log as the run's config; by default the module's hyperparameters.
    """

    def __init__(
        self,
        run_dir: StrPath,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        tags: list[str] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.run = RunFolder(run_dir)
        self.config = config
        self._options: dict[str, Any] = {"project": project, "entity": entity, "tags": tags}
        self._options["name"] = name or self.run.root.name
        self._logger: RunWandb | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run_id = on_rank_zero(trainer, self.run.ensure_run_id)
        logger = RunWandb(save_dir=self.run.root, id=run_id, resume="allow", **self._options)
        config = without_secrets(dict(self.config or pl_module.hparams))
        if on_rank_zero(trainer, lambda: self._start(logger, config)):
            self._logger = logger
            trainer.loggers = [*trainer.loggers, logger]

    @staticmethod
    def _start(logger: RunWandb, config: dict[str, Any]) -> bool:
        import wandb

        try:
            logger.experiment.config.update(config, allow_val_change=True)
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise UserError(
                f"W&B refused to start: {first_line(error)}. Check the --wandb options and WANDB_API_KEY, "
                "or set WANDB_MODE=offline."
            ) from error
        except (wandb.errors.Error, OSError) as error:
            warn(f"W&B cannot be reached ({first_line(error)}). Training goes on without it.")
            return False
        return True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if logger := self._detach(trainer):
            logger.attempt(lambda: logger.experiment.finish(0))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Comes after the save and the backup, which matter more while the machine is being taken away."""
        if not (logger := self._detach(trainer)):
            return
        if isinstance(exception, Stopped):
            # W&B shows a run as preempted if it was marked so and then ends with a status other than 0.
            logger.attempt(lambda: logger.experiment.mark_preempting())
        thread = threading.Thread(target=logger.attempt, args=(lambda: logger.experiment.finish(1),), daemon=True)
        thread.start()
        thread.join(_FINISH_SECONDS)

    def _detach(self, trainer: Trainer) -> RunWandb | None:
        """Returns the logger on rank 0. Left attached, it would get the next fit's values too."""
        logger = self._logger
        self._logger = None
        trainer.loggers = [one for one in trainer.loggers if one is not logger]
        return logger if trainer.is_global_zero else None
