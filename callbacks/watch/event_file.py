"""Writes TensorBoard's events in such a way that a full disk or a deleted folder does not end the run."""

import io
import os
import socket
import time
import uuid
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from .optional_file import OptionalFile


class EventFile:
    """Stands in for TensorBoard's EventFileWriter, whose thread dies at the first failed write and stays dead.

    After a failure the events go to a new file, since a reader stops at a torn record.
    """

    def __init__(self, folder: OptionalFile) -> None:
        self._folder = folder
        self._name: str | None = None

    def get_logdir(self) -> str:
        return str(self._folder.path)

    def add_event(self, event: Any) -> None:
        if not self._folder.write(lambda folder: self._append(folder, event)):
            self._name = None

    def _append(self, folder: Path, event: Any) -> None:
        events = [event]
        if self._name is None:
            folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads a folder's files in the order of their names.
            self._name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{uuid.uuid4().hex[:6]}"
            events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
        records = io.BytesIO()
        for one in events:
            RecordWriter(records).write(one.SerializeToString())
        with (folder / self._name).open("ab") as file:
            file.write(records.getvalue())

    def flush(self) -> None:
        """Does nothing, since every event is written at once."""

    def close(self) -> None:
        """Does nothing, since the file is open only during a write."""


class _FileWriter(FileWriter):
    def __init__(self, folder: OptionalFile) -> None:
        self.event_writer = EventFile(folder)


class ForgivingWriter(SummaryWriter):
    """Is the default logger's ``experiment``, so a project's own ``add_image`` is as safe as ``self.log``."""

    def __init__(self, folder: OptionalFile) -> None:
        self._folder = folder
        self._events = _FileWriter(folder)
        self._writers = {os.fspath(folder.path): self._events}
        super().__init__(os.fspath(folder.path))

    def _get_file_writer(self) -> FileWriter:
        self.file_writer: Any = self._events
        self.all_writers: Any = self._writers
        return self._events

    def add_scalars(self, main_tag: str, tag_scalar_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Each of these curves has a folder of its own, for which torch would start a stock writer."""
        for tag in tag_scalar_dict:
            folder = f"{self.log_dir}/{main_tag.replace('/', '_')}_{tag}"
            if folder not in self._writers:
                self._writers[folder] = _FileWriter(OptionalFile(self._folder.run, Path(folder)))
        super().add_scalars(main_tag, tag_scalar_dict, *args, **kwargs)
