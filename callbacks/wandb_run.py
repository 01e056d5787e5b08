"""One Weights & Biases run across restarts."""

from collections.abc import Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from ..core.errors import Stopped, UserError, first_line
from ..core.messages import warn
from ..core.parallel.ranks import on_rank_zero
from ..core.run.folder import RunFolder, StrPath
from ..core.secrets import without_secrets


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
        self.run, self.config = RunFolder(run_dir), config
        self._options: dict[str, Any] = {"project": project, "entity": entity, "tags": tags}
        self._options["name"] = name or self.run.root.name
        self._logger: WandbLogger | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run_id = on_rank_zero(trainer, self.run.ensure_run_id)
        logger = WandbLogger(save_dir=self.run.root, id=run_id, resume="allow", **self._options)
        config = without_secrets(dict(self.config or pl_module.hparams))
        if on_rank_zero(trainer, lambda: self._start(logger, config)):
            self._logger = logger
            trainer.loggers = [*trainer.loggers, logger]

    @staticmethod
    def _start(logger: WandbLogger, config: dict[str, Any]) -> bool:
        import wandb

        try:
            logger.experiment.config.update(config, allow_val_change=True)
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise UserError(
                f"W&B refused to start: {first_line(error)}. Check the --wandb options and WANDB_API_KEY, "
                "or set WANDB_MODE=offline."
            ) from error
        except wandb.errors.Error as error:
            warn(f"W&B cannot be reached ({first_line(error)}). Training goes on without it.")
            return False
        return True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer, 0)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(trainer, 0 if isinstance(exception, Stopped) else 1)

    def _finish(self, trainer: Trainer, exit_code: int) -> None:
        # Or the next fit in this process would log into this run.
        if self._logger:
            trainer.loggers = [logger for logger in trainer.loggers if logger is not self._logger]
            if trainer.is_global_zero:
                self._logger.experiment.finish(exit_code)
            self._logger = None
