"""Writes what ``predict_step`` returns to one Parquet file."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lightning import Callback, LightningModule, Trainer

from ...core.files import PARTIAL, atomic_file
from ...core.messages import say
from ...core.run.folder import shown

_ROWS_PER_PART = 16_384
#: Marks a file as one that predict wrote.
_METADATA = {b"litrig": b"predictions"}


def may_replace(path: Path) -> bool:
    """Says whether predict may write here: the path is free, or holds earlier predictions."""
    try:
        return not path.exists() or pq.read_schema(path).metadata == _METADATA
    except (OSError, pa.ArrowException):
        return False


def _column(values: Any) -> pa.Array:
    """Converts a tensor, an array or a list with an entry for each sample. Times are taken as UTC."""
    if isinstance(values, torch.Tensor):
        values = torch.atleast_1d(values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()
        values = values if values.ndim == 1 else values.tolist()
    column = pa.array(values)
    return column.cast(pa.timestamp("ms", "UTC")) if pa.types.is_timestamp(column.type) else column


class ParquetPredictions(Callback):
    """Writes the predictions to ``path``.

    Each rank writes parts as it goes, so that memory does not grow with the split. Rank 0 then joins them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parts_folder = path.with_name(f".{path.name}{PARTIAL}")
        self._pending: list[pa.Table] = []
        self._pending_rows = 0

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            shutil.rmtree(self._parts_folder, ignore_errors=True)
            self._parts_folder.mkdir(parents=True)
        trainer.strategy.barrier()
        self._parts_written = 0

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        columns = outputs if isinstance(outputs, Mapping) else {"prediction": outputs}
        self._pending.append(pa.table({name: _column(values) for name, values in columns.items()}))
        self._pending_rows += len(self._pending[-1])
        if self._pending_rows >= _ROWS_PER_PART:
            self._write_part(trainer)

    def _write_part(self, trainer: Trainer) -> None:
        if self._pending:
            part = self._parts_folder / f"{self._parts_written:08d}-{trainer.global_rank:05d}.parquet"
            pq.write_table(pa.concat_tables(self._pending), part)
            self._pending = []
            self._pending_rows = 0
            self._parts_written += 1

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_part(trainer)
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            parts = sorted(self._parts_folder.iterdir())
            schema = pq.read_schema(parts[0]).with_metadata(_METADATA)
            with atomic_file(self.path) as file, pq.ParquetWriter(file, schema) as writer:
                for part in parts:
                    writer.write_table(pq.read_table(part))
            shutil.rmtree(self._parts_folder)
            say(f"Wrote {pq.read_metadata(self.path).num_rows:,} rows to {shown(self.path)}.")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        shutil.rmtree(self._parts_folder, ignore_errors=True)
