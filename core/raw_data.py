"""How a DataModule's class says which raw files it reads, and how they are prepared."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, runtime_checkable

from .run.folder import StrPath

#: The content of a prepared folder's meta.json.
Meta = dict[str, Any]
#: Arguments of :meth:`RawFormat.prepare`, by name.
Options = dict[str, Any]


class RawFormat(ABC):
    """One kind of raw files, and how they become a folder that a DataModule reads.

    When ``--data.path`` names raw files, they are prepared into the run folder, and the DataModule gets that folder
    as its ``path``. For a format of your own, ``litrig.datamodules.FileFormat`` leaves one method to write.
    """

    #: What a model's ``raw_data`` and ``litrig prepare`` call the format, such as text.
    name: str
    #: What a prepared folder holds, such as tokens. The ``kind`` in its meta.json is this after "litrig-".
    holds: str
    #: The DataModule's arguments that are passed on to :meth:`prepare`.
    options: tuple[str, ...] = ()
    #: Those of the ``options`` that name a further input file.
    file_options: tuple[str, ...] = ()
    #: The arguments of :meth:`prepare` that a trained model decides: its tokenizer, or hyperparameters of these names.
    model_options: tuple[str, ...] = ()
    #: Whether a file's name is part of the data, as a ticker can be.
    reads_file_names = False
    #: Options that a run keeps as it began, each with its value for a run that is older than the option.
    kept_options: Mapping[str, object] = MappingProxyType({})

    @abstractmethod
    def prepare(self, inputs: Sequence[str], out: StrPath, **options: Any) -> Meta:
        """Turns files, folders, globs or URLs into the new folder ``out``, which appears whole or not at all."""

    @abstractmethod
    def list_files(self, path: str, options: Options) -> list[str]:
        """Returns the raw files that a file, folder or glob stands for."""

    @abstractmethod
    def is_prepared(self, path: str) -> bool:
        """Returns whether the DataModule reads this path as it is."""

    @abstractmethod
    def describe(self, meta: Meta) -> str:
        """Returns what a prepared folder holds, in a phrase."""

    def settle_options(self, options: Options) -> Options:
        """Turns a DataModule's arguments into those of :meth:`prepare`. They enter the prepared folder's name."""
        return options

    def options_for_files(self, files: Sequence[str], options: Options) -> Options:
        """Returns the settled options without those of a preset that do not apply to these files."""
        return options

    def reads_folders(self, options: Options) -> bool:
        """Returns whether it matters which folder a file is in. Then :meth:`prepare` gets the path, not its files."""
        return False

    def unused_options(self, path: str) -> Sequence[str]:
        """Returns the DataModule's arguments that have no effect on this prepared folder."""
        return self.options


@runtime_checkable
class ReadsRawFiles(Protocol):
    #: A model's ``raw_data`` picks one of these by name. The first serves any other model.
    raw_formats: Sequence[RawFormat]
