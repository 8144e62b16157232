"""Where chunks run. Here that is threads of this process, and in `cluster` it is the threads of workers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from dataflow_rt.batch.pipeline import Outcome, Pipeline, Plan
from dataflow_rt.runtime.model import CompiledModel


class WorkerDied(Exception):
    """A chunk's worker died under it, whether or not by its fault."""


class SendAgain(Exception):
    """A chunk has to be submitted once more."""


class Lanes(ABC):
    @abstractmethod
    def count(self) -> int:
        """How many chunks can run at once just now."""

    @abstractmethod
    def window(self) -> int:
        """How many chunks to keep submitted."""

    @abstractmethod
    def submit(self, rows: pa.RecordBatch) -> Any:
        """A future with `add_done_callback`."""

    def result(self, future: Any) -> Outcome:
        return future.result()

    def run_alone(self, rows: pa.RecordBatch) -> Outcome:
        """For rows that may kill a worker, while nothing else runs."""
        return self.result(self.submit(rows))


class _Threads(Lanes):
    def __init__(self, pool: Executor, count: int, pipeline: Pipeline) -> None:
        self._pool = pool
        self._count = count
        self._pipeline = pipeline

    def count(self) -> int:
        return self._count

    def window(self) -> int:
        """Few wait, to cover a commit: the next chunk is cut better once the last has been timed."""
        return self._count + self._count // 3

    def submit(self, rows: pa.RecordBatch) -> Any:
        return self._pool.submit(self._pipeline.process, rows)


@contextmanager
def thread_lanes(model: CompiledModel, plan: Plan, count: int) -> Iterator[Lanes]:
    from dask.threaded import ContextAwareThreadPoolExecutor

    pipeline = Pipeline(model, plan)
    with ContextAwareThreadPoolExecutor(count, "dataflow-rt-lane") as pool:
        try:
            yield _Threads(pool, count, pipeline)
        finally:
            pipeline.stop()
