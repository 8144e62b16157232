"""Runs a model on its own executor, noting when each call, task and function began and ended."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from dataflow_rt.runtime.engine import Engine
from dataflow_rt.runtime.model import CompiledModel
from dataflow_rt.scheduler.function import IFunction, Step
from dataflow_rt.scheduler.memory import HOST, Memory
from dataflow_rt.scheduler.plan import TaskPlan
from dataflow_rt.scheduler.sequence import FunctionSequence

IN_ARENAS, OUTSIDE_ARENAS = "in arenas", "between tasks, and outputs"


class Span(NamedTuple):
    """`kind` is "call", "task" or "function". `own_seconds` leaves out the spans inside it."""

    kind: str
    name: str
    thread: str
    start: float
    seconds: float
    own_seconds: float
    details: Mapping[str, str]


class Change(NamedTuple):
    time: float
    series: str
    nbytes: int


@dataclass
class Recording:
    spans: list[Span] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    _inner_seconds: dict[int, float] = field(default_factory=dict)

    @contextmanager
    def span(self, kind: str, name: str, details: Mapping[str, str]) -> Iterator[None]:
        thread = threading.get_ident()
        before = self._inner_seconds.get(thread, 0.0)
        start = perf_counter()
        yield
        seconds = perf_counter() - start
        own = seconds - (self._inner_seconds.get(thread, 0.0) - before)
        self._inner_seconds[thread] = before + seconds
        self.spans.append(Span(kind, name, threading.current_thread().name, start, seconds, own, details))

    def change(self, series: str, nbytes: int) -> None:
        if nbytes:
            self.changes.append(Change(perf_counter(), series, nbytes))


def record(model: CompiledModel, inputs: Mapping[str, Any], runs: int) -> Recording:
    """It runs a twin of the model, whose functions are called one by one where a backend would merge them."""
    recording = Recording()
    engine = Engine(model.engine.artifact, model.options)
    for name, backend in engine.program.backends.items():
        backend.sequence = partial(_RecordedTask, recording, name, backend.memory)  # type: ignore[method-assign]
    with CompiledModel(engine) as twin:
        twin.run(inputs)
        recording.spans.clear()
        warm_up = len(recording.changes)
        for index in range(runs):
            with recording.span("call", f"call {index + 1}", {}):
                twin.run(inputs)
    return replace(recording, changes=recording.changes[warm_up:])


class _RecordedTask:
    def __init__(self, recording: Recording, backend: str, memory: Memory, plan: TaskPlan) -> None:
        self._recording = recording
        self._name = f"task on {backend}"
        self._details = {"functions": str(len(plan.steps)), "arena bytes": str(plan.arena_bytes)}
        starting, ending = [0] * len(plan.steps), [0] * len(plan.steps)
        for first, last, nbytes in map(plan.lifetimes.__getitem__, plan.offsets):
            starting[first] += nbytes
            ending[last] += nbytes
        steps = [
            replace(step, function=_RecordedFunction(recording, step, backend, memory, claimed, freed))
            for step, claimed, freed in zip(plan.steps, starting, ending, strict=True)
        ]
        self._sequence = FunctionSequence(replace(plan, steps=tuple(steps)), memory)

    def prepare(self) -> None:
        self._sequence.prepare()

    def run(self, inputs: Sequence[Any], outputs: list[Any], scratch: Sequence[Any]) -> None:
        with self._recording.span("task", self._name, self._details):
            self._sequence.run(inputs, outputs, scratch)
        for array in outputs:
            if hasattr(array, "nbytes"):
                self._recording.change(OUTSIDE_ARENAS, array.nbytes)
                weakref.finalize(array, self._recording.change, OUTSIDE_ARENAS, -array.nbytes)


class _RecordedFunction:
    def __init__(
        self, recording: Recording, step: Step, backend: str, memory: Memory, claimed: int, freed: int
    ) -> None:
        self._recording = recording
        self._function: IFunction = step.function
        self._operator = step.operator
        self._memory = memory
        self._claimed, self._freed = claimed, freed
        shapes = ", ".join("dynamic" if x.is_dynamic else f"{x.dtype}{list(x.shape)}" for x in step.outputs)
        self._details = {"node": step.node, "backend": backend, "outputs": shapes}

    def prepare(self) -> None:
        self._function.prepare()

    def run(self, inputs: Sequence[Any], outputs: list[Any], scratch: Sequence[Any]) -> None:
        self._recording.change(IN_ARENAS, self._claimed)
        with self._recording.span("function", self._operator, self._details):
            self._function.run(inputs, outputs, scratch)
            if self._memory is not HOST:  # A device is still at work until the host reads from it.
                self._memory.access(self._memory.allocate(1))
        self._recording.change(IN_ARENAS, -self._freed)
