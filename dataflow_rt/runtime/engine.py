"""An artifact opened in one process, with the tasks for each shape that it has been called with."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.artifact import Artifact
from dataflow_rt.lowering.backend import create_backend
from dataflow_rt.lowering.binding import Signature
from dataflow_rt.lowering.packings import PackingStore
from dataflow_rt.lowering.program import Program
from dataflow_rt.options import Options
from dataflow_rt.passes.rows import find_row_axes
from dataflow_rt.runtime.division import BindingKey, Divider, Part, Run, as_one_task
from dataflow_rt.runtime.interface import check_shapes
from dataflow_rt.runtime.slicing import join_rows, take_rows
from dataflow_rt.scheduler.budget import Budget
from dataflow_rt.scheduler.executors import EXECUTORS
from dataflow_rt.scheduler.task_graph import DaskGraph, DaskGraphWriter, TaskSpec


class Engine:
    """It pickles as a reference to its artifact, so weights and addresses never travel with a task."""

    def __init__(self, artifact: Artifact, options: Options) -> None:
        self.artifact = artifact
        self.options = options
        self.graph = self.artifact.graph
        self.threads = options.thread_count
        self.lanes = self.threads if EXECUTORS[options.executor].runs_tasks_at_once else 1
        self.row_axes = find_row_axes(self.graph)
        backends = {name: create_backend(name, options) for name in options.backends}
        budget = None if options.memory_limit is None else Budget(options.memory_limit, self.threads)
        self.program = Program(self.graph, backends, PackingStore(self.artifact), self.threads, budget=budget)
        self.divider = Divider(self.program, self.row_axes, options.granularity, self.lanes)

    def __reduce__(self) -> tuple[Any, ...]:
        self.artifact.ensure_stored()
        return open_engine, (self.artifact.folder, self.options)

    def parts(self, signature: Signature) -> tuple[Part, ...]:
        return self.program.cached(signature, lambda: self._divide(signature))

    def task_graph(self, parts: Sequence[Part], values: Sequence[Array]) -> tuple[DaskGraph, list[Any]]:
        writer = DaskGraphWriter()
        results = []
        for part in parts:
            graph = part.binding.graph
            given = take_rows(self.row_axes, values, part.rows) if self.row_axes and part.rows else values
            tasks = self._tasks(part)
            results.append(
                writer.add_tasks(tasks, dict(zip(graph.inputs, given, strict=True)), graph.outputs)
            )
        outputs = results[0]
        if self.row_axes and len(parts) > 1:
            by_output = zip(self.row_axes.outputs, *results, strict=True)
            outputs = [writer.add("join", join_rows, axis, *slices) for axis, *slices in by_output]
        return writer.graph, [reference.key for reference in outputs]

    def _tasks(self, part: Part) -> list[TaskSpec]:
        graph, tasks = part.binding.graph, part.binding.tasks
        if part.run and self.program.budget:
            call = TaskCall(self, part.key, None, part.run)
            return [TaskSpec(call, graph.inputs, graph.outputs, tasks[0].backend)]
        return [
            TaskSpec(TaskCall(self, part.key, index, task.run), task.inputs, task.outputs, task.backend)
            for index, task in enumerate(tasks)
        ]

    def _divide(self, signature: Signature) -> tuple[Part, ...]:
        check_shapes(self.graph, [entry and entry[1] for entry in signature])
        return self.divider.divide(signature)


@lru_cache(maxsize=4)
def open_engine(folder: Path, options: Options) -> Engine:
    """The engine that unpickled models and tasks share in a process."""
    return Engine(Artifact(folder), options)


class TaskCall:
    """What a Dask task calls. Elsewhere it is bound again, the first time that it runs there.

    An `index` of None stands for all of the binding's tasks, as one.
    """

    def __init__(self, engine: Engine, key: BindingKey, index: int | None, run: Run | None = None) -> None:
        self._engine = engine
        self._key = key
        self._index = index
        self._run = run

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskCall, (self._engine, self._key, self._index)

    def __call__(self, *values: Array) -> Any:
        results = (self._run or self._bind())(values)
        return results[0] if len(results) == 1 else results

    def _bind(self) -> Run:
        program = self._engine.program
        if self._index is not None:
            return program.binding(*self._key).tasks[self._index].run
        run = as_one_task(program.binding(*self._key), program.budget)
        assert run is not None
        return run
