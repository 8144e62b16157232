"""The three executors. Each takes a Dask graph, and drops every value after its last use."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import CancelledError, InvalidStateError
from threading import Lock
from typing import Any

from dataflow_rt.scheduler.forking import ForkAware
from dataflow_rt.scheduler.task_graph import DaskGraph
from dataflow_rt.scheduler.threads import Pool, shielded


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
        try:
            return dask.local.get_sync(graph, list(keys), callbacks=[])
        except InvalidStateError as error:  # What Dask makes of Ctrl-C just as a task's result is set.
            raise (error.__context__ or error) from None


class ParallelExecutor(Executor):
    runs_tasks_at_once = True

    def renew(self) -> None:
        self._pool = Pool(self._threads, "dataflow-rt-task")

    def execute(self, graph: DaskGraph, keys: Sequence[Any]) -> Sequence[Any]:
        """All ready tasks at once. After a failure, tasks still running keep their arenas until they end."""
        import dask.threaded

        is_wanted = True

        def before_task(*_: Any) -> None:
            if not is_wanted:
                raise CancelledError

        callbacks = [(None, None, before_task, None, None)]
        try:
            return shielded(
                lambda: dask.threaded.get(graph, list(keys), pool=self._pool, callbacks=callbacks)
            )
        finally:
            is_wanted = False  # After Ctrl-C, no more tasks start.

    def close(self) -> None:
        self._pool.close()


def _unlock_dask() -> None:
    """Each threaded call takes this lock, and a forked child has lost the thread that held it."""
    if threaded := sys.modules.get("dask.threaded"):
        threaded.pools_lock = Lock()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_unlock_dask)


EXECUTORS: dict[str, type[Executor]] = {
    "linear": LinearExecutor,
    "dataflow": DataflowExecutor,
    "parallel": ParallelExecutor,
}
