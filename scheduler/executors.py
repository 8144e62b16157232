"""The three executors. Each takes a Dask graph, and drops every value after its last use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dataflow_rt.scheduler.forking import ForkAware
from dataflow_rt.scheduler.task_graph import DaskGraph


class Executor(ForkAware, ABC):
    runs_tasks_at_once = False

    def __init__(self, threads: int) -> None:
        self._threads = threads
        super().__init__()

    @abstractmethod
    def execute(self, graph: DaskGraph, keys: Sequence[Any]) -> Sequence[Any]:
        """The values of the keys."""

    def close(self) -> None:
        """End any threads."""


class LinearExecutor(Executor):
    def execute(self, graph: DaskGraph, keys: Sequence[Any]) -> Sequence[Any]:
        """One fixed order, with no scheduler."""
        readers = Counter([*keys, *(key for task in graph.values() for key in task.dependencies)])
        values: dict[Any, Any] = {}
        for key, task in graph.items():
            values[key] = task(values)
            for dependency in task.dependencies:
                readers[dependency] -= 1
                if not readers[dependency]:
                    del values[dependency]
        return [values[key] for key in keys]


class DataflowExecutor(Executor):
    def execute(self, graph: DaskGraph, keys: Sequence[Any]) -> Sequence[Any]:
        """Whichever task is ready, one at a time."""
        import dask.local

        # Dask's global callbacks are not thread-safe; an explicit list keeps them out.
        return dask.local.get_sync(graph, list(keys), callbacks=[])


class ParallelExecutor(Executor):
    runs_tasks_at_once = True

    def renew(self) -> None:
        self._pool = ThreadPoolExecutor(self._threads, "dataflow-rt-task")

    def execute(self, graph: DaskGraph, keys: Sequence[Any]) -> Sequence[Any]:
        """All ready tasks at once. After a failure, tasks still running keep their arenas until they end."""
        import dask.threaded

        return dask.threaded.get(graph, list(keys), pool=self._pool, callbacks=[])

    def close(self) -> None:
        self._pool.shutdown()


EXECUTORS: dict[str, type[Executor]] = {
    "linear": LinearExecutor,
    "dataflow": DataflowExecutor,
    "parallel": ParallelExecutor,
}
