"""Files, folders and globs, here or at any fsspec URL, to a list of files."""

import codecs
import contextlib
import glob
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from fsspec.core import url_to_fs

from ...core.errors import UserError, first_line, require
from ...core.files import natural_key
from ...core.messages import warn
from ...core.run.folder import StrPath


def is_url(source: str) -> bool:
    return "://" in source


def suffix_of(name: str) -> str:
    """The lower-case suffix that tells the format, under any .gz."""
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def text_encoding(name: str) -> str:
    """The codec to open files with. For UTF-8 it is the one that also drops a byte order mark."""
    try:
        "".encode(name)
    except LookupError as error:
        raise UserError(f"--encoding {name} is no text encoding. Try utf-8, cp1252 or utf-16.") from error
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def read_bytes(name: str, limit: int) -> bytes:
    """A whole file. The error's text is the cause alone, as :class:`Skipped` wants it."""
    system, path = url_to_fs(name)
    try:
        with system.open(path, "rb", compression="infer") as file:
            content = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"it cannot be read ({first_line(error)})") from error
    require(len(content) <= limit, f"it is larger than {limit // 1_000_000} MB")
    return content


class Skipped(dict[str, str]):
    """The files that could not be used, each with its cause."""

    _SHOWN = 20

    @contextlib.contextmanager
    def on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self[name] = str(error)

    def report(self, files: int) -> None:
        listed = "".join(f"\n  {name}: {cause}" for name, cause in list(self.items())[: self._SHOWN])
        more = f"\n  and {len(self) - self._SHOWN} more" if len(self) > self._SHOWN else ""
        require(len(self) < files, f"No file can be used:{listed}{more}")
        if self:
            warn(f"Skipped {len(self)} of {files} files:{listed}{more and more + ', which meta.json lists'}")


def new_folder(out: StrPath) -> Path:
    folder = Path(out).expanduser().absolute()
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{out} already exists. Remove it, or give another --out.",
    )
    return folder


def as_names(inputs: StrPath | Sequence[StrPath]) -> list[str]:
    return [os.fspath(one) for one in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]


def list_files(
    inputs: StrPath | Sequence[StrPath], wanted: Callable[[str], bool], kinds: str, hint: str = ""
) -> list[str]:
    """Every named or matched file, and the ``wanted`` ones under named folders: each once, in natural order."""
    files: dict[str, None] = {}
    for source in as_names(inputs):
        try:
            found = _expand(source, wanted)
        except UserError:
            raise
        except Exception as error:  # each remote file system has classes of its own
            raise UserError(f"Cannot list {source}: {first_line(error)}.") from error
        require(found, f"{source} has no {kinds} files.{hint}")
        files.update(dict.fromkeys(sorted(found, key=natural_key)))
    return list(files)


def _expand(source: str, wanted: Callable[[str], bool]) -> list[str]:
    system, path = url_to_fs(source if is_url(source) else str(Path(source).expanduser().absolute()))
    # A local name may have brackets in it; a remote one costs a request to check.
    if glob.has_magic(path) and (is_url(source) or not system.exists(path)):
        matches = system.glob(path, detail=True)
        require(matches, f"Nothing matches {source}.")
        roots = {name: entry["type"] == "directory" for name, entry in matches.items()}
    else:
        require(system.exists(path), f"{source} does not exist.")
        roots = {path: system.isdir(path)}
    files = []
    for root, is_folder in roots.items():
        if is_folder:
            files += [name for name in system.find(root) if wanted(name) and "/." not in name[len(root) :]]
        else:
            files.append(root)
    return [system.unstrip_protocol(name) if is_url(source) else name for name in files]
