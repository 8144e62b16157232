"""An artifact opened in one process, with the tasks for each shape that it has been called with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock
from typing import Any

import numpy as np

from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.artifact import Artifact
from dataflow_rt.lowering.backend import create_backend
from dataflow_rt.lowering.binding import Signature
from dataflow_rt.lowering.packings import PackingStore
from dataflow_rt.lowering.program import Program
from dataflow_rt.options import Options
from dataflow_rt.passes.rows import find_row_axes
from dataflow_rt.runtime.crossing import find_crossing
from dataflow_rt.runtime.division import BindingKey, Divider, Part, Run, as_one_task
from dataflow_rt.runtime.interface import check_shapes, convert_input
from dataflow_rt.runtime.reference import EngineReference
from dataflow_rt.runtime.slicing import join_rows, take_rows
from dataflow_rt.scheduler.budget import Budget
from dataflow_rt.scheduler.executors import EXECUTORS
from dataflow_rt.scheduler.forking import ForkAware
from dataflow_rt.scheduler.task_graph import DaskGraph, DaskGraphWriter, TaskSpec


class Engine:
    """It pickles as a reference to its artifact, so weights and addresses never travel with a task."""

    def __init__(self, artifact: Artifact, options: Options, budget: Budget | None = None) -> None:
        """`budget` is that of another engine of the same model."""
        self.artifact = artifact
        self.options = options
        self.graph = self.artifact.graph
        self.threads = options.thread_count
        self.row_axes = find_row_axes(self.graph)
        used = dict.fromkeys(operation.backend for operation in self.graph.operations) or options.backends[:1]
        named = {name: create_backend(name, options) for name in dict.fromkeys((*options.backends, *used))}
        backends = {name: backend for name, backend in named.items() if name in used}
        most_lanes = max(backend.most_lanes or self.threads for backend in backends.values())
        self.lanes = min(self.threads, most_lanes) if EXECUTORS[options.executor].runs_tasks_at_once else 1
        self.crossing = find_crossing(self.graph, named)
        self.convert_input = self.crossing.convert_input if self.crossing else convert_input
        if budget is None and options.memory_limit is not None:
            budget = Budget(options.memory_limit, self.threads)
        self.program = Program(self.graph, backends, PackingStore(self.artifact), self.threads, budget=budget)
        self.divider = Divider(self.program, self.row_axes, options.granularity, self.lanes)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_engine, (self.reference(),)

    def reference(self, client: Any = None) -> EngineReference:
        return EngineReference.to(self.artifact, self.options, client)

    def parts(self, signature: Signature) -> tuple[Part, ...]:
        return self.program.cached("parts", signature, lambda: self._divide(signature))

    def task_graph(self, parts: Sequence[Part], values: Sequence[Array]) -> tuple[DaskGraph, list[Any]]:
        crossing, wrap, deliver = self.crossing, None, None
        if crossing:
            device = crossing.device
            on_device = crossing.is_on_device(values)
            wrap, deliver = (device.in_order, device.adopt) if on_device else (None, device.access)
            values = crossing.arrive(values)
        writer = DaskGraphWriter(wrap)
        results = []
        for part in parts:
            graph = part.binding.graph
            given = take_rows(self.row_axes, values, part.rows) if self.row_axes and part.rows else values
            tasks = self._tasks(part)
            results.append(
                writer.add_tasks(tasks, dict(zip(graph.inputs, given, strict=True)), graph.outputs)
            )
        if deliver:  # Slice by slice, so that one's copy overlaps the next one's work.
            results = [[writer.add("deliver", deliver, value) for value in result] for result in results]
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
        specs = []
        for index, task in enumerate(tasks):
            internal = tuple(at for at, operand in enumerate(task.outputs) if operand not in graph.outputs)
            call = TaskCall(self, part.key, index, task.run, internal)
            specs.append(TaskSpec(call, task.inputs, task.outputs, task.backend))
        return specs

    def _divide(self, signature: Signature) -> tuple[Part, ...]:
        check_shapes(self.graph, [entry and entry[1] for entry in signature])
        parts = self.divider.divide(signature)
        if self.crossing and len(parts) == 1 and parts[0].run:
            return (replace(parts[0], run=partial(self.crossing.run, parts[0].run)),)
        return parts


class _SharedEngines(ForkAware):
    """The engines that unpickled models and tasks share in a process. The last few stay pinned."""

    def __init__(self) -> None:
        self._open = lru_cache(maxsize=4)(lambda known: Engine(known.open_artifact(), known.options))
        super().__init__()

    def renew(self) -> None:
        self._lock = Lock()

    def open(self, reference: EngineReference) -> Engine:
        with self._lock:
            return self._open(reference.here())


_SHARED = _SharedEngines()


def open_engine(reference: EngineReference) -> Engine:
    return _SHARED.open(reference)


def _read_only(value: Array) -> Array:
    """A view, since the array itself may be the caller's. Sequences and device arrays have no such flag."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value


class TaskCall:
    """What a Dask task calls. Elsewhere it is bound again, the first time that it runs there.

    An `index` of None stands for all of the binding's tasks, as one. Its `internal` results are for other
    tasks alone, and so are read-only.
    """

    def __init__(
        self,
        engine: Engine | EngineReference,
        key: BindingKey,
        index: int | None,
        run: Run | None = None,
        internal: tuple[int, ...] = (),
    ) -> None:
        self._engine = engine
        self._key = key
        self._index = index
        self._run = run
        self._internal = internal

    def __reduce__(self) -> tuple[Any, ...]:
        reference = self._engine.reference() if isinstance(self._engine, Engine) else self._engine
        return TaskCall, (reference, self._key, self._index, None, self._internal)

    def __call__(self, *values: Array) -> Any:
        results = (self._run or self._bind())([*map(_read_only, values)])
        for position in self._internal:
            results[position] = _read_only(results[position])
        return results[0] if len(results) == 1 else results

    def _bind(self) -> Run:
        program = (self._engine if isinstance(self._engine, Engine) else open_engine(self._engine)).program
        if self._index is not None:
            return program.binding(*self._key).tasks[self._index].run
        run = as_one_task(program.binding(*self._key), program.budget)
        assert run is not None
        return run
