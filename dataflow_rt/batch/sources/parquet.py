"""Parquet, streamed page by page, so that one huge row group takes no more memory than many small ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from dataflow_rt.batch.sources.base import BATCH_BYTES, Reader, skipping

_MOST_BATCH_ROWS = 16384
_BUFFER_BYTES = 1 << 20


class ParquetReader(Reader):
    faults = (pa.ArrowException,)

    def inspect(self) -> tuple[Sequence[str], int]:
        with self.file.open() as stream:
            file = pq.ParquetFile(stream)
            return file.schema_arrow.names, file.metadata.num_rows

    def batches(self, columns: Sequence[str], start: int) -> Iterator[pa.RecordBatch]:
        with self.file.open() as stream:
            file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                if start < group.num_rows:
                    batches = file.iter_batches(_batch_rows(group), [index], columns, use_threads=False)
                    yield from skipping(batches, start)
                start = max(0, start - group.num_rows)


def _batch_rows(group: pq.RowGroupMetaData) -> int:
    # A column of few distinct values is far larger in memory than in the file.
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    row_bytes = max(group.total_byte_size, 4 * values, 1) / group.num_rows
    return max(1, min(_MOST_BATCH_ROWS, int(BATCH_BYTES / row_bytes)))
