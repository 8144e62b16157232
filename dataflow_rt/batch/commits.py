"""Decides when finished chunks are written, and stops a job that fails from its first row."""

from __future__ import annotations

import time
from collections import Counter, deque
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import numpy_values
from dataflow_rt.batch.output import Output, Part, as_parquet
from dataflow_rt.batch.schemas import ERROR, concatenate
from dataflow_rt.errors import InputError
from dataflow_rt.options import usable_cores

COMMIT_SECONDS = 2.0
PART_BYTES = 16 << 20
TRIAL_ROWS = 32
# One core makes Parquet more slowly than a GPU makes embeddings. Each part in the making takes memory.
PARTS_AHEAD = min(usable_cores() // 4, 4)


@dataclass(frozen=True)
class _Finished:
    table: pa.Table
    nulls: np.ndarray
    at: float


class Committer:
    """A chunk waits briefly for its neighbours, and each unbroken run of chunks becomes one part."""

    def __init__(self, output: Output, gaps: list[range], on_trial: bool, pool: Executor) -> None:
        self._output = output
        self._pool = pool
        self._making: deque[Future[tuple[Part, pa.Buffer]]] = deque()
        self._waiting: dict[int, _Finished] = {}
        # On trial, rows are judged in source order, and no failure is written until a good row is seen.
        self._unjudged = list(gaps) if on_trial else []
        self._failures: Counter[str] = Counter()

    def add(self, start: int, table: pa.Table, nulls: np.ndarray) -> None:
        self._waiting[start] = _Finished(table, nulls, time.monotonic())
        while self._unjudged and (chunk := self._waiting.get(self._unjudged[0].start)):
            rest = self._unjudged[0][len(chunk.table) :]
            self._unjudged[:1] = [rest] if rest else []
            self._judge(chunk)

    def commit(self, everything: bool = False) -> None:
        if self._failures:
            return
        for run in self._runs():
            chunks = [self._waiting[start] for start in run]
            age = time.monotonic() - min(chunk.at for chunk in chunks)
            due = everything or age >= COMMIT_SECONDS or sum(x.table.nbytes for x in chunks) >= PART_BYTES
            if due and not (self._unjudged and run[-1] >= self._unjudged[0].start):
                for start in run:
                    del self._waiting[start]
                table = self._output.conformed(concatenate([chunk.table for chunk in chunks]))
                self._making.append(self._pool.submit(as_parquet, run[0], table))
                self._write_made(PARTS_AHEAD)
        self._write_made(0 if everything else PARTS_AHEAD)

    def _write_made(self, most_left: int) -> None:
        while self._making and (len(self._making) > most_left or self._making[0].done()):
            made = self._making[0].result()
            # Forgotten first: after an interrupt, a part that may be on disk is never written again.
            self._making.popleft()
            self._output.commit(*made)

    def _runs(self) -> list[list[int]]:
        runs: list[list[int]] = []
        end = None
        for start in sorted(self._waiting):
            if start != end:
                runs.append([])
            runs[-1].append(start)
            end = start + len(self._waiting[start].table)
        return runs

    def _judge(self, chunk: _Finished) -> None:
        errors = chunk.table[ERROR].combine_chunks()
        tried = np.delete(np.arange(len(errors)), chunk.nulls)[: TRIAL_ROWS - self._failures.total()]
        if numpy_values(errors.is_null())[tried].any():
            self._unjudged, self._failures = [], Counter()
            return
        self._failures.update(errors[row].as_py() for row in tried.tolist())
        count = self._failures.total()
        if count == TRIAL_ROWS or (count and not self._unjudged):
            rows = f"the first {count} rows that are not null all" if count > 1 else "the only row to run"
            raise InputError(
                f"{rows} failed, so the job has stopped: {self._failures.most_common(1)[0][0]}. "
                "To go on regardless, give --keep-going"
            )
