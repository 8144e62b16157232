"""Writes tasks out as a plain Dask graph."""

from __future__ import annotations

import operator
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

DaskGraph: TypeAlias = dict[Any, Any]


@dataclass(frozen=True, eq=False)
class TaskSpec:
    """A pure function from named values to named values: one alone, or a list of several."""

    function: Callable[..., Any]
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    label: str


class DaskGraphWriter:
    """Collects one call's tasks, in an order that can run."""

    def __init__(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None) -> None:
        from dask import task_spec  # A call of one task never needs Dask, nor its start-up time.

        self._spec = task_spec
        self._wrap = wrap
        self.graph: DaskGraph = {}
        # A cluster answers a key that it has seen with the old result, so each call has its own.
        self._call = uuid.uuid4().hex

    def add(self, label: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """A reference to the result. Arguments are references, or values that travel with the task."""
        key = (f"{label}-{self._call}", len(self.graph))
        self.graph[key] = self._spec.Task(key, self._wrap(function) if self._wrap else function, *arguments)
        return self._spec.TaskRef(key)

    def add_tasks(
        self, tasks: Sequence[TaskSpec], inputs: Mapping[Hashable, Any], outputs: Sequence[Hashable]
    ) -> list[Any]:
        values = dict(inputs)
        for task in tasks:
            result = self.add(task.label, task.function, *(values[name] for name in task.inputs))
            if len(task.outputs) == 1:
                values[task.outputs[0]] = result
            else:  # A key for each, so that each is dropped after its own last use.
                for index, name in enumerate(task.outputs):
                    values[name] = self.add("output", operator.getitem, result, index)
        return [values[name] for name in outputs]
