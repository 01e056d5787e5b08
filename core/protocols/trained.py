"""What export and the inference verbs ask of a model's class.

Like the others, each protocol is optional and is met by having its members, so a plain LightningModule can
offer any of them. An export never builds the model, which is why its hooks are class methods. ``settings`` are the
model's hyperparameters.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor

    from ..tokenizer import Tokenizer


@runtime_checkable
class NamesInferenceVerb(Protocol):
    #: The verb that uses the trained model, such as generate. The other verbs point the user to it.
    inference_verb: str


@runtime_checkable
class HasUsageExample(Protocol):
    #: The command or code that the model card shows. FOLDER stands for the export.
    usage_example: str


@runtime_checkable
class AddsExportFiles(Protocol):
    @classmethod
    def export_files(cls, settings: Mapping[str, Any]) -> Mapping[str, str | bytes]:
        """Returns the files to write beside the weights, as their content by file name."""


@dataclass
class TransformersModel:
    """A model as the transformers library stores it."""

    weights: "dict[str, Tensor]"
    #: transformers' keys of config.json, with ``model_type`` among them.
    config: dict[str, Any]
    #: Any other files that transformers needs, as their content by file name.
    files: dict[str, str] = field(default_factory=dict)


@runtime_checkable
class ConvertsToTransformers(Protocol):
    @classmethod
    def to_transformers(
        cls, state_dict: "Mapping[str, Tensor]", settings: Mapping[str, Any], tokenizer: "Tokenizer | None"
    ) -> TransformersModel | None:
        """Returns the model as a causal language model of transformers, or None if these settings make none."""

    @classmethod
    def from_transformers(cls, weights: "Mapping[str, Tensor]", settings: Mapping[str, Any]) -> "dict[str, Tensor]":
        """Returns the state dict from which :meth:`to_transformers` made these weights."""


@runtime_checkable
class ExplainsMissingLayout(Protocol):
    @classmethod
    def why_not_transformers(cls, settings: Mapping[str, Any]) -> str:
        """Returns a sentence on why transformers has no architecture for these settings."""


@runtime_checkable
class ExportsPretrained(Protocol):
    """A model that is built on a pretrained one, without whose files its checkpoint is incomplete."""

    @classmethod
    def write_pretrained(
        cls, state_dict: "Mapping[str, Tensor]", settings: Mapping[str, Any], folder: Path, adapter: bool, bf16: bool
    ) -> int:
        """Fills the folder for transformers or, with ``adapter``, for peft. Returns the number of weights there."""

    @classmethod
    def read_pretrained(cls, folder: Path, settings: Mapping[str, Any]) -> "tuple[dict[str, Tensor], dict[str, Any]]":
        """Returns the state dict of such a folder, and those settings that differ for it."""
