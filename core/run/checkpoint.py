"""The keys that litrig adds to a Lightning checkpoint. docs/formats.md describes them for other programs."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from ..parallel.shards import class_before_sharding
from .folder import FORMAT

#: Lightning's checkpoint: its own keys, those below, and whatever a user's hooks add.
Checkpoint = dict[str, Any]
#: The key of the averaged parameters, beside Lightning's ``state_dict``.
AVERAGED = "ema_state_dict"
#: The key of :class:`RunState` among the checkpoint's ``callbacks``.
RUN_STATE = "litrig.Checkpointing"
#: The key of what each rank needs to resume exactly: its loaders' positions and the attributes that have changed.
RANK_STATES = "litrig_ranks"
#: The key of the list that says which plain values stand for other types.
CONVERSIONS = "litrig_types"
#: Lightning's keys for the arguments of the module and of the DataModule.
HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")

#: Where in the training loop a checkpoint was saved.
#: step: between two steps of an epoch that has begun.
#: validation: after a step whose validation has yet to run.
#: epoch: after an epoch's end and before the next one's start.
LoopPhase = Literal["step", "validation", "epoch"]


class SplitSizes(TypedDict):
    """The size of a whole corpus and of its training split, which show when the same data was split anew."""

    corpus: Any
    train: int
    #: How many stretches of the corpus each had their end held out. Absent means one.
    stretches: NotRequired[int]


class Origin(TypedDict):
    """The model that ``init_from`` named."""

    name: str
    is_hub_model: bool


class ModelInfo(TypedDict, total=False):
    """``checkpoint["litrig"]``: what is needed to rebuild the model and to use it."""

    format: int
    model_class: str
    config: dict[str, Any]
    schedule_length: int | None
    #: Whether the run divides each loss by its count over the whole step. Absent means no.
    weighs_losses: bool
    started_from: Origin | None
    #: The text of a tokenizer.json.
    tokenizer: str | None
    #: How that tokenizer is used: the id between documents, and whether a control token's name is read as that token.
    separator: int | None
    markers: bool
    division: SplitSizes | None
    #: The end of a forecaster's training data, in Unix milliseconds.
    trained_until: int | None
    #: The options that a forecaster's bars were read with, such as their time zone.
    bar_reading: dict[str, Any]
    #: What a GraphMERT knows of its training split's names, and the least probability of a triple that it extracts.
    lexicon: dict[str, Any]
    threshold: float
    #: In a checkpoint that the user's own ModelCheckpoint saved: the run that it is of.
    run_id: str
    # Only an export has the rest.
    step: int
    settings: dict[str, Any]
    bf16: bool
    metrics: dict[str, Any]
    files: dict[str, str]


class BestScore(TypedDict):
    """The score of best.ckpt. ``metric`` is the metric's name and its mode, min or max."""

    metric: list[str]
    value: float
    step: int


#: A change of settings, or a rollback to the checkpoint named ``from``, that the user asked for.
Change = TypedDict("Change", {"step": int, "time": float, "from": str | None, "settings": dict[str, list[Any]]})


class LossHistory(TypedDict):
    """What a jump in the training loss is judged against."""

    recent: list[float]
    #: The loss with which the run began.
    first: float | None
    #: The step before which no further jump is reported.
    quiet_until: int


class RunState(TypedDict, total=False):
    """``checkpoint["callbacks"][RUN_STATE]``: what is needed to resume the run."""

    run_id: str
    place: LoopPhase
    epoch: int
    stopped_early: bool
    #: The Trainer's max_steps and max_epochs.
    limits: list[int | None]
    best: BestScore | None
    #: The settings that say how much of the validation split the best score is of.
    validation_sample: dict[str, Any]
    metrics: dict[str, float]
    #: What must stay the same for the run to go on.
    settings: dict[str, Any]
    #: What may change, at the price of other rounding.
    environment: dict[str, Any]
    changes: list[Change]
    are_ranks_alike: bool
    losses: LossHistory
    #: The steps whose gradient was not finite, and whose update was skipped.
    skipped_updates: list[int]


def model_info(checkpoint: Mapping[str, Any]) -> ModelInfo:
    """Returns what litrig recorded about the model, which is nothing for a checkpoint that it had no part in."""
    return checkpoint.get("litrig", {})


def run_state(checkpoint: Mapping[str, Any]) -> RunState:
    """Returns what the Checkpointing callback saved, which is nothing for a checkpoint made without it."""
    return checkpoint.get("callbacks", {}).get(RUN_STATE, {})


def stamp(checkpoint: Checkpoint, module: object) -> ModelInfo:
    """Records the format and the module's class, and returns the record for the caller to add to."""
    info: ModelInfo = checkpoint.setdefault("litrig", {})
    info["format"] = FORMAT
    info["model_class"] = class_path(class_before_sharding(module))
    return info


def use_averaged(checkpoint: Checkpoint) -> None:
    """Puts the averaged weights, if the run kept any, in place of the raw ones. Only a resume wants the raw ones."""
    checkpoint["state_dict"].update(checkpoint.get(AVERAGED, {}))


def default_settings(kind: type) -> dict[str, Any]:
    """Returns the defaults of the litrig model that a class is or derives from. An older checkpoint may lack some."""
    ours = next((base for base in kind.__mro__ if is_our_model(class_path(base))), None)
    parameters = inspect.signature(ours).parameters.values() if ours else ()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def class_name(path: str) -> str:
    return path.rpartition(".")[2]


def is_our_model(path: str) -> bool:
    return path.startswith("litrig.lit_models.")


def own_settings(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the hyperparameters that LightningCLI adds, which are no arguments of the class."""
    return {name: value for name, value in hyperparameters.items() if not name.startswith("_")}


def own_arguments(kind: type, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Also drops those that a subclass passes to its base, and does not take itself."""
    parameters = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in own_settings(hyperparameters).items() if takes_any or name in parameters}
