"""Automatic placement.

Costs depend on sizes, so a placement is chosen at the first call of each size, to within a factor of two.
The candidates are each backend alone and the earliest-finish-time schedule. Each is timed on that call's
inputs, so a mixture is used only where it was seen to win.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dataflow_rt.cache import cache_errors, cache_folder
from dataflow_rt.ir.graph import Graph
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.artifact import store_artifact
from dataflow_rt.lowering.backend import Backend
from dataflow_rt.lowering.binding import input_types, signature_of
from dataflow_rt.lowering.costs import nbytes_of
from dataflow_rt.lowering.lower import check_precision, lower_placed, ready_to_place
from dataflow_rt.lowering.placement import Placement, allowed_backends
from dataflow_rt.lowering.specialize import specialize
from dataflow_rt.options import Options
from dataflow_rt.runtime.cost_profile import (
    Costs,
    add_to_profile,
    least_seconds,
    measure_kernels,
    measure_transfer,
    read_profile,
)
from dataflow_rt.runtime.engine import Engine
from dataflow_rt.runtime.model import CompiledModel, converted_inputs
from dataflow_rt.scheduler.memory import HOST
from dataflow_rt.scheduler.partition import TASK_SECONDS
from dataflow_rt.scheduler.placement import Job, place_jobs

# A backend for each operation, in the graph's order.
Assignment: TypeAlias = tuple[str, ...]
# A mixture has to win by more than the noise of its timing.
_MIXTURE_HANDICAP = 1.05
_MOST_REMEMBERED_SIZES = 4096


class AutomaticModel(CompiledModel):
    """`engine`, and so plans, task graphs and pickled copies, follow the placement chosen last."""

    def __init__(
        self, graph: Graph, backends: Mapping[str, Backend], options: Options, placement: Placement
    ) -> None:
        check_precision(backends, options)
        self.options = options
        self._source = store_artifact(ready_to_place(graph))
        self._allowed = allowed_backends(self._source.graph, backends, placement)
        self._alone = [
            tuple(name if name in able else able[0] for able in self._allowed.values()) for name in backends
        ]
        with cache_errors():
            self._profile = Path(placement.profile or cache_folder("profiles") / f"{self._source.name}.json")
        read_profile(self._profile)  # A bad file is refused now, not at the first call.
        self._on_host = {name for name, backend in backends.items() if backend.memory is HOST}
        self._engines: dict[tuple[Assignment, bool], Engine] = {}
        self._by_host_arrays: dict[tuple[Any, ...], Engine] = {}
        self._by_size: dict[tuple[int, bool], Engine] = {}
        super().__init__(self._engine_of(self._alone[0], on_device=True))
        self._choosing = self.engine.program.store

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Arrays like an earlier call's, which needed no converting, go straight to its engine.

        That saves what choosing costs, which would show on a small model.
        """
        given = inputs.items() if type(inputs) is dict else [("", None)]
        kinds = tuple([(name, x.dtype, x.shape) if type(x) is np.ndarray else None for name, x in given])
        if engine := self._by_host_arrays.get(kinds):
            return CompiledModel._execute(self, engine, [*inputs.values()])
        values = converted_inputs(self.engine, inputs)
        engine = self._engine_for(self.engine, values)
        are_plain = all(kind and not kind[1].hasobject for kind in kinds)
        are_as_given = [*map(id, values)] == [*map(id, inputs.values())]
        are_in_order = [*inputs] == [operand.name for operand in engine.graph.inputs]
        if are_plain and are_as_given and are_in_order and len(self._by_host_arrays) < _MOST_REMEMBERED_SIZES:
            self._by_host_arrays[kinds] = engine
        return super()._execute(engine, values)

    def close(self) -> None:
        self._by_host_arrays.clear()
        super().close()

    def _release(self, engine: Engine) -> None:
        super()._release(engine)
        for placed in self._engines.values():
            placed.program.release()
        self._engines.clear()
        self._by_size.clear()
        self._by_host_arrays.clear()

    def _execute(self, engine: Engine, values: list[Array]) -> dict[str, Array]:
        return super()._execute(self._engine_for(engine, values), values)

    def _engine_for(self, engine: Engine, values: list[Array]) -> Engine:
        elements = sum([getattr(value, "size", 1) for value in values])
        size = (elements.bit_length(), bool(engine.crossing and engine.crossing.is_on_device(values)))
        if size not in self._by_size:
            with self._choosing.lock:
                if size not in self._by_size:
                    self._choose(size, values)
        return self._by_size[size]

    def _choose(self, size: tuple[int, bool], values: list[Array]) -> None:
        key = _digest((self._source.name, self.options, self.options.thread_count, size))
        costs = read_profile(self._profile).get(key, Costs())
        known_runs = len(costs.runs)
        seconds = {alone: self._seconds(alone, size[1], values, costs) for alone in self._alone}
        if (mixture := self._schedule(values, costs)) not in seconds:
            seconds[mixture] = self._seconds(mixture, size[1], values, costs) * _MIXTURE_HANDICAP
        if len(costs.runs) > known_runs:
            add_to_profile(self._profile, key, costs)
        chosen = min(seconds, key=seconds.__getitem__)
        self._by_size[size] = self._engine_of(chosen, size[1])
        self._engine = self._engine and self._engine_of(chosen, on_device=True)
        for engine in self._engines.values():
            if engine not in self._by_size.values():
                engine.program.release()

    def _seconds(self, assignment: Assignment, on_device: bool, values: list[Array], costs: Costs) -> float:
        """The time of a whole call, from the profile if it is there."""
        name = _digest(assignment)
        if name not in costs.runs:
            engine = self._engine_of(assignment, on_device)
            call = partial(super()._execute, engine, values)
            call()
            costs.runs[name] = least_seconds(call)
            for backend, by_node in measure_kernels(engine, values, costs.runs[name]).items():
                costs.kernels[backend] = by_node | costs.kernels.get(backend, {})
            crossing = self._engine_of(self._alone[0], on_device=True).crossing
            costs.transfer = costs.transfer or measure_transfer(crossing.device if crossing else HOST)
        return costs.runs[name]

    def _schedule(self, values: Sequence[Array], costs: Costs) -> Assignment:
        graph = self._source.graph
        concrete = specialize(graph, input_types(graph, signature_of(values)))
        nbytes = {x.name: nbytes_of(x) for operation in concrete.operations for x in operation.outputs}
        producer = {x: index for index, operation in enumerate(graph.operations) for x in operation.outputs}
        namesakes = Counter(operation.name for operation in graph.operations)
        jobs = [
            Job(
                {
                    b: costs.kernels.get(b, {}).get(operation.name, 0) / namesakes[operation.name]
                    for b in able
                },
                # What is not in the concrete graph has become a constant, which every backend has.
                {
                    producer[x]: nbytes[x.name]
                    for x in operation.operands
                    if x in producer and x.name in nbytes
                },
            )
            for operation, able in self._allowed.items()
        ]
        latency, per_byte = costs.transfer

        def transfer(source: str, target: str, count: int) -> float:
            return TASK_SECONDS + latency + per_byte * count

        return place_jobs(jobs, transfer, overlap=self.options.executor == "parallel").devices

    def _engine_of(self, assignment: Assignment, on_device: bool) -> Engine:
        """Unless inputs may be `on_device`, an engine that works on the host alone is told of no device."""
        names = self.options.backends
        ignores_device = not on_device and {*assignment} <= self._on_host < {*names}
        if (assignment, ignores_device) not in self._engines:
            choice = dict(zip(self._allowed, assignment, strict=True))
            lowered = lower_placed(self._source.graph, choice.__getitem__, self.options)
            kept = tuple(name for name in names if name in self._on_host or not ignores_device)
            budget = next((engine.program.budget for engine in self._engines.values()), None)
            engine = Engine(store_artifact(lowered), replace(self.options, backends=kept), budget)
            self._engines[assignment, ignores_device] = engine
        return self._engines[assignment, ignores_device]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
