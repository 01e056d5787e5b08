"""Turns a sharded checkpoint into the same single file as any other, without any rank holding all of it.

First all ranks write their shards at once, with ``torch.distributed.checkpoint``, to a temporary folder. Then rank 0
joins them into the file one tensor at a time, which it can do while training goes on. So backups, the verbs and
``load_from_checkpoint`` need to know nothing of shards, and a run may resume on any number of ranks.
"""

import copy
import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ...core.files import PARTIAL
from ...core.parallel.shards import is_sharded
from ...core.run.checkpoint import Checkpoint


class StagedTensor:
    """Stands, in a checkpoint, for a tensor whose shards are in the temporary folder."""

    def __init__(self, shards: "ShardFolder", key: str, sharded: Tensor) -> None:
        self.shards = shards
        self.key = key
        self.shape = sharded.shape
        self.dtype = sharded.dtype
        self.nbytes = sharded.numel() * sharded.element_size()

    def __deepcopy__(self, memo: dict[int, Any]) -> "StagedTensor":
        return self

    def read(self) -> Tensor:
        return self.shards.read(self.key, torch.empty(self.shape, dtype=self.dtype, device="cpu"))


class ShardFolder:
    """Is the temporary folder beside the checkpoint ``path``. All ranks must see it."""

    def __init__(self, path: Path) -> None:
        self._folder = path.with_name(f".{path.name.lstrip('.')}.shards{PARTIAL}")
        self._metadata: Any = None

    def stage(self, checkpoint: Checkpoint) -> Checkpoint:
        """Writes this rank's shards, and returns a copy with a :class:`StagedTensor` for each. All ranks call it."""
        import torch.distributed.checkpoint as dcp

        shards: dict[str, Tensor] = {}
        staged: dict[int, StagedTensor] = {}

        def set_aside(tensor: Tensor) -> StagedTensor:
            if id(tensor) not in staged:  # a tied weight comes twice
                staged[id(tensor)] = StagedTensor(self, str(len(shards)), tensor)
                shards[staged[id(tensor)].key] = tensor.detach()
            return staged[id(tensor)]

        checkpoint = _replaced(checkpoint, is_sharded, set_aside)
        if not shards:
            return checkpoint
        writer = dcp.FileSystemWriter(self._folder, sync_files=False, overwrite=True)
        # The writer would pickle its index for a reader to unpickle, and no file gets to run code here.
        writer.finish = self._keep_index  # type: ignore[method-assign]
        try:
            dcp.save(shards, storage_writer=writer)
        except dcp.CheckpointException as failed:  # it is no Exception, and has each rank's own error
            self.remove()
            error, _ = next(iter(failed.failures.values()))
            raise error from None
        return checkpoint

    def _keep_index(self, metadata: Any, results: list[list[Any]]) -> None:
        metadata.storage_data = {written.index: written.storage_data for rank in results for written in rank}
        self._metadata = metadata

    def read(self, key: str, whole: Tensor) -> Tensor:
        """Fills a tensor from its shards. It is for rank 0, and asks no other rank."""
        import torch.distributed.checkpoint as dcp

        planner = dcp.DefaultLoadPlanner()
        planner.set_up_planner({key: whole}, self._metadata, is_coordinator=True)
        reader = dcp.FileSystemReader(self._folder)
        reader.set_up_storage_reader(self._metadata, is_coordinator=True)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return whole

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def staged_tensors(checkpoint: Checkpoint) -> set[StagedTensor]:
    found: set[StagedTensor] = set()
    _replaced(checkpoint, _is_staged, found.add)
    return found


def save_joined(checkpoint: Checkpoint, file: IO[bytes]) -> None:
    """Is ``torch.save`` for a checkpoint that may have staged tensors. Their folder is removed afterwards."""
    staged = staged_tensors(checkpoint)
    if not staged:
        torch.save(checkpoint, file)
        return
    # Memory that is never touched costs nothing. torch.empty would fill it, in deterministic mode.
    blanks = {
        one: torch.empty(0, dtype=one.dtype, device="cpu").set_(torch.UntypedStorage(one.nbytes)).view(one.shape)
        for one in staged
    }
    by_address = {blank.data_ptr(): one for one, blank in blanks.items() if one.nbytes}
    try:
        # These two are torch.save. It has no public way to ask for each tensor only when it is about to write it.
        with torch.serialization._open_zipfile_writer(file) as archive:
            filling = _FillingArchive(archive, by_address)
            torch.serialization._save(_replaced(checkpoint, _is_staged, blanks.get), filling, pickle, 2, False)
    finally:
        next(iter(staged)).shards.remove()


class _FillingArchive:
    """Passes records on to torch's archive, and writes a staged tensor's values in the place of its blank."""

    def __init__(self, archive: Any, by_address: dict[int, StagedTensor]) -> None:
        self._archive = archive
        self._by_address = by_address

    def write_record(self, name: str, content: Any, size: int) -> None:
        if isinstance(content, torch.UntypedStorage) and (staged := self._by_address.get(content.data_ptr())):
            content = staged.read().untyped_storage()
        self._archive.write_record(name, content, size)


def _is_staged(value: object) -> bool:
    return isinstance(value, StagedTensor)


def _replaced(value: Any, is_wanted: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """Returns a copy of nested containers in which each wanted value is replaced."""
    if is_wanted(value):
        return replace(value)
    if isinstance(value, dict):
        copied = copy.copy(value)  # with a state dict's _metadata
        copied.update({key: _replaced(item, is_wanted, replace) for key, item in value.items()})
        return copied
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, is_wanted, replace) for item in value)
    return value
