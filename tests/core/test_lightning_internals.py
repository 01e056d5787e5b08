"""Names the private part of Lightning that is gone, where a new version would otherwise fail deep in a resume."""

import ast
import inspect
import re
from operator import attrgetter
from pathlib import Path

import lightning
import pytest
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn

from litrig.core import lightning_internals as internals
from tests.stock import Net, Project

#: By their owner's path from a stock Trainer that is training. Setting one that is gone would raise no error.
ON_A_TRAINER = {
    "": "_checkpoint_connector _signal_connector _logger_connector _results _val_check_time_interval",
    "lightning_module": "_trainer _current_fx_name _hparams _metric_attributes _device _dtype",
    "_checkpoint_connector": "_user_managed _ckpt_path _loaded_checkpoint _select_ckpt_path resume_start",
    "_signal_connector": "register_signal_handlers",
    "_logger_connector": "_first_loop_iter _callback_metrics",
    "fit_loop": "_data_source _data_fetcher _combined_loader _combined_loader_states_to_load _should_reload_train_dl "
    "_last_train_dl_reload_epoch _restarting _loaded_from_state_dict _resuming_from_checkpoint max_batches skip done "
    "run reset setup_data on_run_start on_advance_start advance on_advance_end on_run_end",
    "fit_loop._data_source": "dataloader",
    "fit_loop._data_fetcher": "fetched done prefetch_batches setup teardown",
    "fit_loop._combined_loader": "_iterator _mode _spec _state_dicts flattened limits",
    "fit_loop.epoch_progress.current": "ready started processed completed",
    "fit_loop.epoch_loop": "_results _should_check_val_fx _restarting _loaded_from_state_dict "
    "_resuming_from_checkpoint done on_run_start advance on_advance_end",
    "fit_loop.epoch_loop.batch_progress": "is_last_batch total.processed current.completed",
    "fit_loop.epoch_loop.automatic_optimization": "_skip_backward",
    "fit_loop.epoch_loop.val_loop": "_data_source _combined_loader _last_val_dl_reload_epoch _module_mode _results "
    "batch_progress run setup_data",
}
ON_A_LOGGED_VALUE = "has_reset is_tensor cumulated_batch_size _forward_cache _defaults _update_count meta._sync"


def missing_from(owner, names):
    def has(name):
        try:
            attrgetter(name)(owner)
        except AttributeError:
            return False
        return True

    return [f"{type(owner).__name__}.{name}" for name in names.split() if not has(name)]


def test_a_trainer_has_the_attributes_that_are_read_and_set():
    missing = []

    def look(trainer, *_):
        for path, names in ON_A_TRAINER.items():
            missing.extend(missing_from(attrgetter(path)(trainer) if path else trainer, names))
        missing.extend(missing_from(trainer._results["training_step.train_loss"], ON_A_LOGGED_VALUE))

    looking = callbacks.LambdaCallback(on_train_batch_end=look)
    assert Project(Net, lambda: {"callbacks": [looking], "max_steps": 1}).fit("run", stock=True).global_step == 1
    assert missing == []


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (callbacks.LearningRateFinder, "_early_exit"),
        (callbacks.BatchSizeFinder, "_early_exit"),
        (lambda: callbacks.ModelPruning("l1_unstructured", [(nn.Linear(1, 1), "weight")]), "_original_layers"),
        (lambda: callbacks.ModelCheckpoint("folder"), "_fs _last_time_checked"),
        (lambda: CSVLogger("folder"), "_fs _root_dir _save_dir _experiment"),
        (AsyncCheckpointIO, "_executor"),
        (DDPStrategy, "_ddp_kwargs"),
        (ModelParallelStrategy, "_data_parallel_size _tensor_parallel_size"),
    ],
)
def test_a_trainers_optional_parts_have_theirs(make, names):
    assert missing_from(make(), names) == []


def test_every_private_name_in_the_file_is_still_in_lightnings_source():
    """This also holds for a name that the tables above lack."""
    nodes = list(ast.walk(ast.parse(inspect.getsource(internals))))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    names = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    private = {name for name in (*names, *texts) if re.fullmatch(r"_[A-Za-z]\w*", name)}
    files = Path(lightning.__file__).parent.rglob("*.py")
    known = set(re.findall(r"\b_\w+", "\n".join(path.read_text(encoding="utf-8") for path in files)))
    assert len(private) > 40
    # The two are torchmetrics', whose Metric is the base of a logged value.
    assert private - known - set(vars(internals)) - {"_defaults", "_update_count"} == set()
