"""An artifact opened in one process, with the tasks for each shape that it has been called with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.artifact import Artifact
from dataflow_rt.lowering.backend import create_backend
from dataflow_rt.lowering.binding import Binding, BoundTask, Signature, input_types
from dataflow_rt.lowering.costs import measure_workload
from dataflow_rt.lowering.packings import PackingStore
from dataflow_rt.lowering.program import Program
from dataflow_rt.lowering.specialize import specialize
from dataflow_rt.options import Options
from dataflow_rt.passes.rows import find_row_axes
from dataflow_rt.runtime.interface import check_shapes
from dataflow_rt.runtime.slicing import batch_size, even_slices, join_rows, take_rows, with_batch_size
from dataflow_rt.scheduler.executors import EXECUTORS
from dataflow_rt.scheduler.task_graph import DaskGraph, DaskGraphWriter, TaskSpec

# What `Program.binding` takes: the inputs' shapes, how to cut the graph, and for how many cores.
BindingKey = tuple[Signature, str, int]


@dataclass(frozen=True, eq=False)
class Part:
    """The tasks for some rows of a call, or for all of it where `rows` is None."""

    rows: range | None
    key: BindingKey
    binding: Binding


class Engine:
    """It pickles as a reference to its artifact, so weights and addresses never travel with a task."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.artifact = Artifact(folder)
        self.options = options
        self.graph = self.artifact.graph
        self.threads = options.thread_count
        self.lanes = self.threads if EXECUTORS[options.executor].runs_tasks_at_once else 1
        self.row_axes = find_row_axes(self.graph)
        backends = {name: create_backend(name, options) for name in options.backends}
        self.program = Program(self.graph, backends, PackingStore(self.artifact), self.threads)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_engine, (self.artifact.folder, self.options)

    def parts(self, signature: Signature) -> tuple[Part, ...]:
        return self.program.cached(signature, lambda: self._divide(signature))

    def task_graph(self, parts: Sequence[Part], values: Sequence[Array]) -> tuple[DaskGraph, list[Any]]:
        writer = DaskGraphWriter()
        results = []
        for part in parts:
            graph = part.binding.graph
            given = take_rows(self.row_axes, values, part.rows) if self.row_axes and part.rows else values
            tasks = [
                TaskSpec(TaskCall(self, part.key, index, task), task.inputs, task.outputs, task.backend)
                for index, task in enumerate(part.binding.tasks)
            ]
            results.append(
                writer.add_tasks(tasks, dict(zip(graph.inputs, given, strict=True)), graph.outputs)
            )
        outputs = results[0]
        if self.row_axes and len(parts) > 1:
            by_output = zip(self.row_axes.outputs, *results, strict=True)
            outputs = [writer.add("join", join_rows, axis, *slices) for axis, *slices in by_output]
        return writer.graph, [reference.key for reference in outputs]

    def _divide(self, signature: Signature) -> tuple[Part, ...]:
        check_shapes(self.graph, [entry and entry[1] for entry in signature])
        slices = self._slices(signature)
        if self.row_axes is None or len(slices) < 2:
            return (self._part(None, signature, self.threads),)
        cores = self.threads // min(self.lanes, len(slices))
        return tuple(
            self._part(rows, with_batch_size(self.row_axes, signature, len(rows)), cores) for rows in slices
        )

    def _part(self, rows: range | None, signature: Signature, cores: int) -> Part:
        cut = "op" if self.options.granularity == "op" else "branches" if self.lanes > 1 else "whole"
        key = (signature, cut, cores)
        return Part(rows, key, self.program.binding(*key))

    def _slices(self, signature: Signature) -> list[range]:
        if self.row_axes is None or self.options.granularity == "op":
            return []
        batch = batch_size(self.row_axes, signature)
        if batch < 2:
            return []
        one_row = with_batch_size(self.row_axes, signature, 1)
        workload = self.program.cached(
            ("workload", one_row),
            lambda: measure_workload(specialize(self.graph, input_types(self.graph, one_row))),
        )
        most_rows = min(backend.slice_rows(workload) for backend in self.program.backends.values())
        return even_slices(batch, most_rows, self.lanes)


@lru_cache(maxsize=4)
def open_engine(folder: Path, options: Options) -> Engine:
    """The engine that unpickled models and tasks share in a process."""
    return Engine(folder, options)


class TaskCall:
    """What a Dask task calls. Elsewhere it is bound again, the first time that it runs there."""

    def __init__(self, engine: Engine, key: BindingKey, index: int, task: BoundTask | None = None) -> None:
        self._engine = engine
        self._key = key
        self._index = index
        self._task = task

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskCall, (self._engine, self._key, self._index)

    def __call__(self, *values: Array) -> Any:
        task = self._task or self._engine.program.binding(*self._key).tasks[self._index]
        results = task.run(values)
        return results[0] if len(results) == 1 else results
