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

_ROWS_AT_ONCE = 16_384
_OWN_MARK = {b"litrig": b"predictions"}


def may_replace(path: Path) -> bool:
    try:
        return not path.exists() or pq.read_schema(path).metadata == _OWN_MARK
    except (OSError, pa.ArrowException):
        return False


def _column(values: Any) -> pa.Array:
    if isinstance(values, torch.Tensor):
        values = torch.atleast_1d(values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()
        values = values if values.ndim == 1 else values.tolist()
    column = pa.array(values)
    return column.cast(pa.timestamp("ms", "UTC")) if pa.types.is_timestamp(column.type) else column


class ParquetPredictions(Callback):
    """Each rank writes parts as it goes, so that memory does not grow with the split; rank 0 then joins them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parts = path.with_name(f".{path.name}{PARTIAL}")
        self._tables: list[pa.Table] = []
        self._rows = 0

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            shutil.rmtree(self._parts, ignore_errors=True)
            self._parts.mkdir(parents=True)
        trainer.strategy.barrier()
        self._written = 0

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
        self._tables.append(pa.table({name: _column(values) for name, values in columns.items()}))
        self._rows += len(self._tables[-1])
        if self._rows >= _ROWS_AT_ONCE:
            self._write_part(trainer)

    def _write_part(self, trainer: Trainer) -> None:
        if self._tables:
            part = self._parts / f"{self._written:08d}-{trainer.global_rank:05d}.parquet"
            pq.write_table(pa.concat_tables(self._tables), part)
            self._tables, self._rows, self._written = [], 0, self._written + 1

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_part(trainer)
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            parts = sorted(self._parts.iterdir())
            schema = pq.read_schema(parts[0]).with_metadata(_OWN_MARK)
            with atomic_file(self.path) as file, pq.ParquetWriter(file, schema) as writer:
                for part in parts:
                    writer.write_table(pq.read_table(part))
            shutil.rmtree(self._parts)
            say(f"Wrote {pq.read_metadata(self.path).num_rows:,} rows to {shown(self.path)}.")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        shutil.rmtree(self._parts, ignore_errors=True)
