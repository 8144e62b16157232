"""The client's loop: keep a window of chunks running, and commit what comes back.

When a worker dies, its chunks are suspects. Once all else has come back they run alone, in pieces. A piece
that kills is split again, until a single row is left. That row is bad only if it kills twice by itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import flat_array, numpy_values, storable
from dataflow_rt.batch.chunks import Chunk, Chunker
from dataflow_rt.batch.commits import Committer
from dataflow_rt.batch.lanes import Lanes, SendAgain, WorkerDied
from dataflow_rt.batch.pipeline import Outcome, Plan, assemble, check_distinct
from dataflow_rt.batch.progress_bar import Progress
from dataflow_rt.batch.schemas import ERROR
from dataflow_rt.batch.sources.base import FAULT
from dataflow_rt.errors import Error

KILLED_ITS_WORKER = "this row killed its worker twice while it ran alone, by a crash or by its use of memory"
_TICK_SECONDS = 0.25
# Each death costs a worker's restart and each piece only a task, so many pieces beat halves.
_PIECES = 16


@dataclass
class Driver:
    chunker: Chunker
    lanes: Lanes
    committer: Committer
    plan: Plan
    progress: Progress

    def __post_init__(self) -> None:
        self._running: dict[Any, Chunk] = {}
        self._done: SimpleQueue[Any] = SimpleQueue()
        self._suspects: list[tuple[Chunk, bool]] = []

    def run(self) -> None:
        try:
            while self._step():
                self.committer.commit()
        except BaseException:
            with suppress(Error):  # The first failure is the one to report.
                self.committer.commit(everything=True)
            raise
        self.committer.commit(everything=True)

    def _step(self) -> bool:
        while not self._suspects and len(self._running) < self.lanes.window():
            chunk = self.chunker.take(self.lanes.count())
            if chunk is None:
                break
            self._submit(chunk)
        if self._running:
            self.progress.show_lanes(self.lanes.count())
            with suppress(Empty):
                self._collect(self._done.get(timeout=_TICK_SECONDS))
        elif self._suspects:
            self._suspects.sort(key=lambda suspect: suspect[0].start)
            self._investigate(*self._suspects.pop(0))
        else:
            return False
        return True

    def _inputs(self, chunk: Chunk) -> pa.RecordBatch:
        """Columns that are only kept never leave the client."""
        return chunk.rows.select(list(dict.fromkeys(self.plan.encoder.columns)))

    def _submit(self, chunk: Chunk) -> None:
        future = self.lanes.submit(self._inputs(chunk))
        self._running[future] = chunk
        future.add_done_callback(self._done.put)

    def _collect(self, future: Any) -> None:
        chunk = self._running.pop(future)
        try:
            outcome = self.lanes.result(future)
        except SendAgain:
            self._submit(chunk)
        except WorkerDied:
            self._suspect(chunk)
        else:
            # Nulls cost nothing, and would make the next chunk of real rows far too long.
            moved = outcome.table.nbytes + outcome.sent_bytes
            self.chunker.record(len(chunk) - len(outcome.nulls), outcome.seconds, moved)
            self._accept(chunk, outcome)

    def _suspect(self, chunk: Chunk) -> None:
        self._suspects += [(piece, False) for piece in chunk.split(_PIECES)]

    def _investigate(self, chunk: Chunk, has_killed: bool) -> None:
        try:
            self._accept(chunk, self.lanes.run_alone(self._inputs(chunk)))
        except SendAgain:
            self._suspects.append((chunk, has_killed))
        except WorkerDied:
            if len(chunk) > 1:
                self._suspect(chunk)
            elif not has_killed:
                self._suspects.append((chunk, True))
            else:
                table = assemble([], {0: KILLED_ITS_WORKER}, [] if self.plan.encoder.truncates else None, 1)
                self._accept(chunk, Outcome(table, np.empty(0, np.intp), 0.0))

    def _accept(self, chunk: Chunk, outcome: Outcome) -> None:
        table, nulls = outcome.table, outcome.nulls
        if FAULT in chunk.rows.schema.names and chunk.rows[FAULT].null_count < len(chunk):
            table = _with_faults(table, chunk.rows[FAULT])
            nulls = nulls[numpy_values(chunk.rows[FAULT].is_null())[nulls]]
        table = _with_kept(table, chunk.rows, self.plan.recipe.keep)
        self.progress.add(chunk.start, table[ERROR])
        self.committer.add(chunk.start, table, nulls)


def _with_faults(table: pa.Table, faults: pa.Array) -> pa.Table:
    """A row that could not be read has that as its error, and no results."""
    import pyarrow.compute as pc

    table = table.take(flat_array(np.arange(len(table)), valid=numpy_values(faults.is_null())))
    return table.set_column(table.num_columns - 1, ERROR, pc.coalesce(faults, table[ERROR]))


def _with_kept(table: pa.Table, rows: pa.RecordBatch, keep: Sequence[str]) -> pa.Table:
    names = [*keep, *table.column_names]
    check_distinct(names)
    return pa.Table.from_arrays([*(storable(rows[name]) for name in keep), *table.columns], names)
