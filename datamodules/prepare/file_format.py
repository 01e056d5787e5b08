"""The base class for a raw format of your own."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.files import atomic_folder, read_json, write_json
from ...core.messages import counted
from ...core.raw_data import Meta, Options, RawFormat
from ...core.run.folder import StrPath
from .sources import list_files, new_folder


class FileFormat(RawFormat):
    """Raw files that are known by their suffix. A subclass sets ``name`` and ``suffixes``, and defines :meth:`write`.

    A DataModule lists an instance in its ``raw_formats``, and then takes such files as ``--data.path``.
    """

    #: The endings, in lower case, of the files that are read from a folder, such as (".csv",).
    suffixes: tuple[str, ...]

    def __init__(self) -> None:
        self.holds = self.name

    @abstractmethod
    def write(self, files: list[str], folder: Path, **options: Any) -> Meta | None:
        """Reads the files and fills the empty folder. What it returns is added to the folder's meta.json."""

    def prepare(self, inputs: Sequence[str], out: StrPath, **options: Any) -> Meta:
        files = self._files(inputs)
        with atomic_folder(new_folder(out)) as folder:
            written = self.write(files, folder, **options) or {}
            meta = {**written, "kind": f"litrig-{self.holds}", "raw_files": len(files)}
            write_json(folder / "meta.json", meta)
        return meta

    def list_files(self, path: str, options: Options) -> list[str]:
        return self._files([path])

    def _files(self, inputs: Sequence[str]) -> list[str]:
        return list_files(inputs, lambda name: name.lower().endswith(self.suffixes), " or ".join(self.suffixes))

    def is_prepared(self, path: str) -> bool:
        return prepared_contents(path) == self.holds

    def describe(self, meta: Meta) -> str:
        return f"{self.holds} from {counted(meta['raw_files'], 'file')}"


def prepared_contents(path: str) -> str | None:
    """Returns what a folder's meta.json says that it holds, such as tokens; None unless litrig prepared it."""
    meta = read_json(Path(path, "meta.json")) if Path(path).is_dir() else {}
    kind = str(meta.get("kind")) if isinstance(meta, dict) else ""
    return kind.removeprefix("litrig-") if kind.startswith("litrig-") else None
