"""Keeps built blocks on disk, and builds one again if it is damaged.

A block is synced before it gets its name, and has a checksum. It is read through to verify that whenever its files may
differ from those that were last verified: after a write to one, a copy of the folder, or a restart of the machine.
"""

import contextlib
import json
import shutil
import threading
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil

from ...core.errors import RunError, UserError, first_line
from ...core.files import atomic_folder, digest, file_state, read_json, remove_partials, write_json
from ...core.messages import say, warn
from ...core.parallel.locks import one_at_a_time
from ...core.run.folder import shown
from .blocks import ARRAY_TYPES, Block, CancelledError, build
from .shard_catalog import Shard, ShardGuard, ticker_counts

_CONTENT = (*ARRAY_TYPES, "meta.json")
_CHECKSUM = "checksum"
#: An empty file whose modification time is the block's last use.
_LAST_USED = "used"
_READ_BYTES = 1 << 20


class BlockArrays:
    """Maps a built block into memory. Its bars are sorted by ticker and time; see :class:`~.features.BarFeatures`."""

    def __init__(self, folder: Path) -> None:
        self._states = {folder / name: file_state(folder / name) for name in ARRAY_TYPES}
        meta = json.loads((folder / "meta.json").read_bytes())
        self.names = np.array(meta["names"])
        self.features = _map(folder / "features").reshape(-1, meta["features"])
        self.log_close = _map(folder / "log_close")
        #: The log return from each bar's open to its close, (bars,).
        self.open_to_close = _map(folder / "open_to_close")
        self.volatility = _map(folder / "volatility")
        self.last_move = _map(folder / "last_move")
        self.time = _map(folder / "time")
        self.ticker = _map(folder / "ticker")
        #: A running count of masked bars and changes of ticker, (bars,). A return is known only if it spans none.
        self.breaks = _map(folder / "breaks")
        #: The row of each window's last bar, (windows,).
        self.anchors = _map(folder / "anchors")

    def is_stale(self) -> bool:
        """Returns whether a file has been written to since it was mapped. A map outlives the file's removal."""
        return any(file_state(path) not in (state, None) for path, state in self._states.items())


def _map(path: Path) -> np.ndarray:
    dtype = ARRAY_TYPES[path.name]
    # An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def _checksum(folder: Path, key: str) -> bytes:
    """Covers the block's key too, so that one block's files cannot pass for another's."""
    sums = []
    for name in _CONTENT:
        crc = 0
        with (folder / name).open("rb") as file:
            while chunk := file.read(_READ_BYTES):
                crc = zlib.crc32(chunk, crc)
            sums.append((file.tell(), crc))
    return digest(repr((key, sums)).encode()).encode()


@cache
def _boot_time() -> int:
    return round(psutil.boot_time())


def _verified_marker(folder: Path) -> Path:
    """Names the empty file which says that the block, as it is now, was verified since this machine started.

    The start counts because a power cut can lose the files' content and keep their times.
    """
    states = [file_state(folder / name) for name in (*_CONTENT, _CHECKSUM)]
    return folder / f"verified-{digest(repr((_boot_time(), states)).encode())}"


def _verify(folder: Path, key: str) -> bool:
    """Returns whether the block has its checksum, and notes that if so."""
    marker = _verified_marker(folder)
    try:
        is_intact = (folder / _CHECKSUM).read_bytes() == _checksum(folder, key)
    except OSError:
        return False
    if is_intact:
        (folder / _LAST_USED).touch()
        marker.touch()
    return is_intact


@dataclass(frozen=True)
class BlockCache:
    """Keeps the ``capacity`` most recently used blocks on disk. A lock lets one process build at a time."""

    folder: Path
    capacity: int
    #: Keeps anything from being cached that was read from a changed shard.
    guard: ShardGuard

    def open(self, block: Block) -> BlockArrays:
        """Maps a block into memory, building it first if need be."""
        block_folder = self.folder / block.key
        # It loops because another process may evict the block between its building and its opening.
        while True:
            if _verified_marker(block_folder).exists():
                with contextlib.suppress(FileNotFoundError):
                    arrays = BlockArrays(block_folder)
                    (block_folder / _LAST_USED).touch()
                    return arrays
            self.build_if_missing(block)

    def build_if_missing(self, block: Block) -> None:
        """Builds the block unless the cache has it intact."""
        block_folder = self.folder / block.key
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with one_at_a_time(self.folder / ".lock"):
                if _verified_marker(block_folder).exists() or _verify(block_folder, block.key):
                    return
                if (block_folder / _CHECKSUM).exists():
                    warn(f"The cached copy of {block.name} in {shown(self.folder)} is damaged. Building it again.")
                shutil.rmtree(block_folder, ignore_errors=True)
                self._make_room()
                with atomic_folder(block_folder) as partial:
                    summary = self.guard.read((*block.history, *block.shards), lambda: build(block, partial))
                    (partial / _CHECKSUM).write_bytes(_checksum(partial, block.key))
                    (partial / _LAST_USED).touch()
                    _verified_marker(partial).touch()
                say(summary)
        except OSError as error:
            raise RunError(
                f"Cannot write the shard cache in {self.folder}: {first_line(error)}. "
                "Free some space, or give another --data.cache_dir."
            ) from error

    def prefetch(self, blocks: Sequence[Block]) -> None:
        """Builds the blocks in a background thread."""

        def build_all() -> None:
            # A failure comes up again, and is reported, when training needs the block.
            with contextlib.suppress(CancelledError, RunError, UserError):
                for block in blocks:
                    self.build_if_missing(block)

        threading.Thread(target=build_all, name="fetch-shards").start()

    def ticker_counts(self, shard: Shard) -> dict[str, int]:
        """Returns the number of bars of each ticker in a shard, which is counted once."""
        path = self.folder / "tickers" / f"{shard.name}-{shard.digest}.counts.json"
        saved = read_json(path)
        if isinstance(saved, dict) and saved.get("checksum") == digest(repr(saved.get("counts")).encode()):
            return saved["counts"]
        counts = self.guard.read([shard], lambda: ticker_counts(shard))
        write_json(path, {"counts": counts, "checksum": digest(repr(counts).encode())})
        return counts

    def _make_room(self) -> None:
        """Evicts the least recently used blocks until one more fits."""
        remove_partials(self.folder)
        any_key = "?" * 16
        markers = sorted(self.folder.glob(f"{any_key}/{_LAST_USED}"), key=lambda marker: marker.stat().st_mtime_ns)
        for marker in markers[: max(0, len(markers) + 1 - self.capacity)]:
            shutil.rmtree(marker.parent, ignore_errors=True)
