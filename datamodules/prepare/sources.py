"""Lists and reads the input files, which may be given as files, folders or globs, local or at any fsspec URL."""

import codecs
import contextlib
import glob
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from fsspec.core import url_to_fs
from fsspec.utils import infer_compression

from ...core.errors import UserError, first_line, require
from ...core.files import natural_key
from ...core.messages import warn
from ...core.run.folder import StrPath
from ...core.secrets import has_doubtful_secret, redact, without_credentials

_WEB = ("http://", "https://")
_SCRIPT_SUFFIXES = ("", ".php", ".asp", ".aspx", ".ashx", ".jsp", ".cgi", ".do")


def is_url(source: str) -> bool:
    return "://" in source


def _query_picks_the_file(source: str) -> bool:
    """Returns whether a web address is like /download?id=7, and not like /a.csv?token=X."""
    if not (source.lower().startswith(_WEB) and "?" in source):
        return False
    path = source.partition("?")[0].partition("://")[2].partition("/")[2]
    return PurePosixPath(path.lower()).suffix in _SCRIPT_SUFFIXES


def plain_name(source: str) -> str:
    """Returns an input's name without a URL's credentials, so that it ends as the file's own name does."""
    if not is_url(source):
        return source
    has_idle_query = source.lower().startswith(_WEB) and not _query_picks_the_file(source)
    return without_credentials(source.partition("?")[0] if has_idle_query else source)


def url_identity(url: str) -> str:
    """Returns what stays the same of a URL when its credentials are renewed. Those that may pick the file stay in."""
    return url if _query_picks_the_file(url) or has_doubtful_secret(url) else redact(url)


def suffix_of(name: str) -> str:
    """Returns the suffix that tells a file's format: ".csv" for both a.CSV and a.csv.gz."""
    return PurePosixPath(plain_name(name).lower().removesuffix(".gz")).suffix


def is_gzipped(name: str) -> bool:
    return plain_name(name).lower().endswith(".gz")


def text_encoding(name: str) -> str:
    """Checks an encoding's name and returns its codec. UTF-8's is the one that drops a byte order mark."""
    try:
        "".encode(name)
    except LookupError as error:
        raise UserError(f"--encoding {name} is no text encoding. Try utf-8, cp1252 or utf-16.") from error
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def read_bytes(name: str, limit: int) -> bytes:
    """Reads and decompresses a whole file. An error gives only the cause ("it is ..."), for :class:`Skipped`."""
    system, path = url_to_fs(name)
    try:
        with system.open(path, "rb", compression=infer_compression(plain_name(name))) as file:
            content = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"it cannot be read ({first_line(error)})") from error
    require(len(content) <= limit, f"it is larger than {limit // 1_000_000} MB")
    return content


class Skipped(dict[str, str]):
    """Collects the files that could not be used, as a dict from each name to the cause."""

    _MAX_SHOWN = 20

    @contextlib.contextmanager
    def on_error(self, name: str) -> Iterator[None]:
        """Records a UserError under the file's name, instead of raising it."""
        try:
            yield
        except UserError as error:
            self[redact(name)] = str(error)

    def report(self, file_count: int, listed_in: str | None = "meta.json") -> None:
        """Warns about the skipped files, or raises if all ``file_count`` were skipped."""
        listed = "".join(f"\n  {name}: {cause}" for name, cause in list(self.items())[: self._MAX_SHOWN])
        unlisted = len(self) - self._MAX_SHOWN
        if unlisted > 0:
            listed += f"\n  and {unlisted} more"
        require(len(self) < file_count, f"No file can be used:{listed}")
        if self:
            the_rest = f", which {listed_in} lists" if listed_in and unlisted > 0 else ""
            warn(f"Skipped {len(self)} of {file_count} files:{listed}{the_rest}")


def new_folder(out: StrPath) -> Path:
    """Returns ``out`` as an absolute path, after checking that it is absent or an empty folder."""
    folder = Path(out).expanduser().absolute()
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{out} already exists. Remove it, or give another --out.",
    )
    return folder


def as_names(inputs: StrPath | Sequence[StrPath]) -> list[str]:
    """Returns one path or several as a list of strings."""
    return [os.fspath(path) for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]


def list_files(
    inputs: StrPath | Sequence[StrPath], wanted: Callable[[str], bool], kinds: str, hint: str = ""
) -> list[str]:
    """Returns each input file once. The files of one folder or glob are in natural order.

    Args:
        inputs: Files, folders, globs or URLs. A file that is named or matched is taken whatever its suffix.
        wanted: Says whether to take a file that is found under a folder. Hidden ones are never taken.
        kinds: The wanted suffixes in words, for the error when there are none.
        hint: A sentence to add to that error.
    """
    files: dict[str, None] = {}
    for source in as_names(inputs):
        try:
            found = _expand(source, wanted)
        except UserError:
            raise
        except Exception as error:  # each remote file system raises classes of its own
            raise UserError(f"Cannot list {source}: {first_line(error)}.") from error
        require(found, f"{source} has no {kinds} files.{hint}")
        files.update(dict.fromkeys(sorted(found, key=natural_key)))
    return list(files)


def _expand(source: str, wanted: Callable[[str], bool]) -> list[str]:
    system, path = url_to_fs(source if is_url(source) else str(Path(source).expanduser().absolute()))
    # fsspec reports a server's refusal as a missing file.
    refused = ", or its credentials have expired or are wrong" if redact(source) != source else ""
    # A local name such as "part [1].txt" may only look like a glob. A remote one would cost a request to check.
    if glob.has_magic(path) and (is_url(source) or not system.exists(path)):
        # Unlike a shell's, fsspec's * also matches the ._NAME file that macOS writes beside each file.
        is_folder = {
            name: entry["type"] == "directory"
            for name, entry in system.glob(path, detail=True).items()
            if not PurePosixPath(name).name.startswith("._")
        }
        require(is_folder, f"Nothing matches {source}{refused}.")
    else:
        require(system.exists(path), f"{source} does not exist{refused}.")
        is_folder = {path: system.isdir(path)}
    files = []
    for root in is_folder:
        if is_folder[root]:
            files += [name for name in system.find(root) if wanted(name) and not _is_hidden(name, root)]
        else:
            files.append(root)
    return [system.unstrip_protocol(name) if is_url(source) else name for name in files]


def _is_hidden(name: str, root: str) -> bool:
    """Returns whether the file, or a folder between it and ``root``, begins with a dot."""
    return "/." in name[len(root) :]
