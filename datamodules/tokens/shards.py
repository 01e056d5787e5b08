"""Reads the header of one file of token ids: a raw .bin, an llm.c .bin, or a .npy."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...core.errors import UserError, first_line, require

_LLMC_HEADER_BYTES = 1024
#: The version and the type of the ids, by the magic number with which an llm.c file begins.
_LLMC_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class Shard:
    """A file that holds ``count`` token ids of type ``dtype``, after a header of ``offset`` bytes."""

    path: Path
    dtype: str
    offset: int
    count: int

    def map(self) -> np.ndarray:
        """Returns the ids (count,), memory-mapped, to look at. Training reads them through ``DataFiles``."""
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.count,)))


@dataclass(frozen=True)
class _NpyHeader:
    dtype: np.dtype
    shape: tuple[int, ...]
    size_in_bytes: int


def read_shard(path: Path) -> Shard:
    """Opens a token file that no meta.json describes."""
    content = other_content(path)
    require(not content, f"{path} holds {content}. Token files hold one row of integers.")
    if not _is_npy(path):
        return _read_bin(path)
    header = _read_npy_header(path)
    return checked_shard(path, header.dtype.str, header.size_in_bytes, header.shape[0])


def checked_shard(path: Path, dtype: str, offset: int, count: int) -> Shard:
    """Returns the shard, after checking that the file has exactly the size that its ids need."""
    expected = offset + count * np.dtype(dtype).itemsize
    actual = path.stat().st_size
    require(
        actual == expected,
        f"{path} is {'truncated' if actual < expected else 'too long'}: it has {actual:,} bytes, "
        f"and its {count:,} tokens need {expected:,}. Copy or prepare it again.",
    )
    require(count, f"{path} is empty. Remove it, or copy or prepare it again.")
    return Shard(path, dtype, offset, count)


def may_hold_integers(path: Path) -> bool:
    """Returns False only for a file that says that it holds something else. A damaged one may have been tokens."""
    if not _is_npy(path):
        return not _is_archive(path)
    try:
        return _read_npy_header(path).dtype.kind in "iu"
    except UserError:
        return True


def other_content(path: Path) -> str | None:
    """Describes what a file holds, such as "float32 of shape (9,)", if that is surely not one row of integers."""
    if not _is_npy(path):
        return "a zip archive, such as torch.save writes" if _is_archive(path) else None
    header = _read_npy_header(path)
    is_one_row_of_integers = header.dtype.kind in "iu" and len(header.shape) == 1
    return None if is_one_row_of_integers else f"{header.dtype} of shape {header.shape}"


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        # Either sign alone could be two ordinary token ids.
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC and zipfile.is_zipfile(file)


def _read_npy_header(path: Path) -> _NpyHeader:
    npy = np.lib.format
    try:
        with path.open("rb") as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
            return _NpyHeader(dtype, shape, file.tell())
    except (ValueError, EOFError, OSError) as error:
        raise UserError(
            f"{path} is truncated or no .npy file ({first_line(error)}). "
            "Copy it again, or move it away if it is not meant as tokens."
        ) from error


def _read_bin(path: Path) -> Shard:
    header = np.fromfile(path, "<i4", 3).tolist()
    if len(header) == 3 and header[0] in _LLMC_FORMATS:
        magic, version, count = header
        known_version, dtype = _LLMC_FORMATS[magic]
        require(
            version == known_version, f"{path} has an llm.c header of version {version}; litrig reads {known_version}."
        )
        return checked_shard(path, dtype, _LLMC_HEADER_BYTES, count)
    # The count is rounded up, so that a file with an odd number of bytes is reported as truncated.
    shard = checked_shard(path, "<u2", 0, (path.stat().st_size + 1) // 2)
    require(
        not _looks_wider_than_uint16(np.fromfile(path, "<u2", 4096)),
        f"Read as uint16, every second id of {path} is 0, so it probably holds wider integers. "
        "Save the ids with numpy.save, which records their type.",
    )
    return shard


def _looks_wider_than_uint16(ids: np.ndarray) -> bool:
    return bool(len(ids) >= 64 and np.median(ids[1::2]) == 0 and np.median(ids[::2]) > 0)
