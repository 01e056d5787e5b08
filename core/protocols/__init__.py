"""What the packages ask of each other's objects, which they do not import.

Each protocol is optional, and is met by having its members: nothing has to inherit from it. A user's own module,
DataModule or loader can therefore offer any of them.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from ..language.chat import TokenPrompt
    from ..run.checkpoint import SplitSizes
    from ..tokenizer import Tokenizer

# Asked of a DataModule.


@runtime_checkable
class DecidesModelSettings(Protocol):
    @property
    def model_settings(self) -> Mapping[str, Any]:
        """The model's arguments that the data decides, such as the size of the vocabulary."""


@runtime_checkable
class HasTokenizer(Protocol):
    @property
    def tokenizer(self) -> "Tokenizer | None":
        """The tokenizer of the data or of a model. Someone else's may be of any class."""


@runtime_checkable
class HasSplitSizes(Protocol):
    @property
    def split_sizes(self) -> "SplitSizes | None":
        """Lets a model notice that its own training data was split anew."""


@runtime_checkable
class MixesCorpora(Protocol):
    #: The names of the corpora, if there are several. An evaluation batch then has each token's as its ``corpus``.
    corpora: Sequence[str]


@runtime_checkable
class HasChatTemplate(Protocol):
    #: The template through which the chats went, or None if there are none.
    chat_template: str | None


@runtime_checkable
class OffersPrompts(Protocol):
    def held_out_prompts(self, count: int) -> "list[TokenPrompt]":
        """Returns up to so many prompts of the validation split, always the same."""


@runtime_checkable
class SplitsByTime(Protocol):
    @property
    def spans(self) -> Mapping[str, tuple[int, int]]:
        """Where each of train, val and test starts and ends, in Unix milliseconds."""


@runtime_checkable
class SamplesTrainingSplit(SplitsByTime, Protocol):
    def training_sample(self) -> Iterator[Any]:
        """Returns batches from all over the training split, for a baseline to be fitted on. There may be none."""


@runtime_checkable
class RemembersReading(Protocol):
    @property
    def bar_reading(self) -> dict[str, Any]:
        """The options that the bars' files were read with, such as the time zone, which a forecast repeats."""


@runtime_checkable
class StreamsShards(Protocol):
    @property
    def current_shard(self) -> str | None:
        """Names the shards that the step in progress draws from."""


@runtime_checkable
class CountsBatches(Protocol):
    def count_batch(self, batch: Any) -> tuple[int, int]:
        """Returns the samples and the tokens in a batch, for telemetry's rates."""


# Asked of a training loader, or of its dataset.


@runtime_checkable
class DetectsChangedData(Protocol):
    def require_unchanged(self) -> None:
        """Raises a UserError if the data is no longer what training began with. It is called before each save."""


# Asked of a training loader.


@runtime_checkable
class ResumesItself(Protocol):
    #: The Trainer that reads it. litrig sets this where it is None.
    trainer: Any

    def resume_settings(self) -> dict[str, Any]:
        """Returns what decides the batches, for comparison with a checkpoint."""

    def batches_from(self, epoch: int, cycle: int, first_batch: int) -> Iterator[Any]:
        """Returns the rest of a pass. ``cycle`` is above 0 where a short loader begins again beside a longer one."""


@runtime_checkable
class ReadsWholeSteps(Protocol):
    #: All the micro-batches of the optimizer step that the latest batch is of, for a module that CountsTargets.
    step_batches: Sequence[Any]


# Asked of a LightningModule, or of its class.


@runtime_checkable
class CountsTargets(Protocol):
    def count_targets(self, batch: Any) -> Mapping[str, Any]:
        """Returns, for each mean in the loss, the number of the batch's targets that it is over."""


@runtime_checkable
class WritesSamples(Protocol):
    def sample_text(self, prompt: "str | TokenPrompt", on_text: Callable[[str], None], **sampling: Any) -> str:
        """Returns what the model writes for a prompt, and gives each piece to ``on_text`` as it comes.

        ``sampling`` has ``max_new_tokens``, ``temperature`` and ``seed``. No global generator may be drawn from.
        """


@runtime_checkable
class OmitsFrozenWeights(Protocol):
    #: Whether the state dict has only the weights that are trained.
    omits_frozen_weights: bool


@runtime_checkable
class HasFreeSettings(Protocol):
    #: The hyperparameters that may differ between the start of a run and its resume.
    free_settings: Sequence[str]


@runtime_checkable
class HasTunableSettings(Protocol):
    #: The hyperparameters that may differ with ``allow_changes``. They include all of the optimizer's.
    tunable_settings: Sequence[str]


@runtime_checkable
class HasArchitectureSettings(Protocol):
    #: The hyperparameters that change what the weights mean without changing their shapes.
    architecture_settings: Sequence[str]


@runtime_checkable
class HasShapelessSettings(Protocol):
    #: Another name for ``architecture_settings``.
    shapeless_settings: Sequence[str]


@runtime_checkable
class HasOptionalWeights(Protocol):
    #: The beginnings of the names of weights that ``init_from``'s source may lack. They then start anew.
    optional_weights: tuple[str, ...]


@runtime_checkable
class NamesRawData(Protocol):
    #: Which of its DataModule's raw formats the model learns from, such as text or midi.
    raw_data: str


@runtime_checkable
class CompletesArguments(Protocol):
    @classmethod
    def complete_arguments(
        cls, model: MutableMapping[str, Any], data: MutableMapping[str, Any], saved: Mapping[str, Any]
    ) -> None:
        """Fills in a command's ``model`` and ``data`` arguments before any raw file is prepared.

        ``saved`` has the hyperparameters of the run's own checkpoint, and is empty for a run that has not begun.
        """


@runtime_checkable
class DescribesMetrics(Protocol):
    def describe_metrics(self, results: Mapping[str, float]) -> str:
        """Returns the results of validate or test as a table for people to read."""


@runtime_checkable
class DetectsOverlap(Protocol):
    #: Whether the split that was measured last holds some of the data that the model was trained on.
    has_seen_split: bool
