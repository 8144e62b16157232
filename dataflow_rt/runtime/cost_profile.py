"""Measures what placement needs to know, and keeps it in a profile file."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from dataflow_rt.errors import Error
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.backend import Backend
from dataflow_rt.lowering.binding import signature_of
from dataflow_rt.runtime.engine import Engine
from dataflow_rt.runtime.slicing import take_rows
from dataflow_rt.scheduler.function import IFunction
from dataflow_rt.scheduler.memory import Memory
from dataflow_rt.staging import replacing

FORMAT_VERSION = 1
_SAMPLE_BYTES = 4 << 20


@dataclass
class Costs:
    """Seconds, for one model at one size of input."""

    kernels: dict[str, dict[str, float]] = field(default_factory=dict)
    """By backend, and then by node."""
    transfer: list[float] = field(default_factory=list)
    """For each copy between memories, and for each byte."""
    runs: dict[str, float] = field(default_factory=dict)
    """Whole calls, by placement."""


def read_profile(path: Path) -> dict[str, Costs]:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT_VERSION:
            raise ValueError(f"it has format {document['format']!r}, and this version reads {FORMAT_VERSION}")
        return {key: _checked(Costs(**costs)) for key, costs in document["costs"].items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as cause:
        raise Error(
            f"cannot read the placement profile {path} ({cause}); remove it or name another"
        ) from cause


def _checked(costs: Costs) -> Costs:
    kernels = [seconds for by_node in costs.kernels.values() for seconds in by_node.values()]
    numbers = [*kernels, *costs.transfer, *costs.runs.values()]
    if len(costs.transfer) != 2 or not all(0 <= seconds < float("inf") for seconds in numbers):
        raise ValueError("its costs are not times")
    return costs


def add_to_profile(path: Path, key: str, costs: Costs) -> None:
    entries = {name: asdict(entry) for name, entry in (read_profile(path) | {key: costs}).items()}
    try:
        with replacing(path) as draft:
            draft.write_text(json.dumps({"format": FORMAT_VERSION, "costs": entries}, indent=1))
    except OSError as cause:
        raise Error(f"cannot write the placement profile {path} ({cause})") from cause


def least_seconds(call: Callable[[], object], patience: float = 0.05) -> float:
    """The best of at least two calls."""
    samples: list[float] = []
    while len(samples) < 2 or sum(samples) < patience:
        start = perf_counter()
        call()
        samples.append(perf_counter() - start)
    return min(samples)


def measure_transfer(memory: Memory) -> list[float]:
    def one_way(nbytes: int) -> float:
        sample = np.ones(nbytes, np.uint8)
        return least_seconds(lambda: memory.access(memory.adopt(sample)).copy(), 0.01) / 2

    latency = one_way(1)
    return [latency, max(one_way(_SAMPLE_BYTES) - latency, 0) / _SAMPLE_BYTES]


def measure_kernels(
    engine: Engine, values: Sequence[Array], run_seconds: float
) -> dict[str, dict[str, float]]:
    """Each node's share of a run. One slice is timed, function by function."""
    part = engine.parts(signature_of(values))[0]
    values = engine.crossing.arrive(values) if engine.crossing else values
    given = take_rows(engine.row_axes, values, part.rows) if engine.row_axes and part.rows else values
    spent: dict[str, Counter[str]] = {name: Counter() for name in engine.program.backends}
    tasks = []
    for task in part.binding.tasks:
        backend = engine.program.backends[task.backend]
        steps = [
            replace(step, function=_Timed(step.function, backend, spent[task.backend], step.node))
            for step in task.plan.steps
        ]
        tasks.append(replace(task, sequence=backend.sequence(replace(task.plan, steps=tuple(steps)))))
        tasks[-1].sequence.prepare()
    replace(part.binding, tasks=tuple(tasks)).run_in_order(given)
    scale = run_seconds / (sum(by_node.total() for by_node in spent.values()) or 1)
    return {name: {node: time * scale for node, time in by_node.items()} for name, by_node in spent.items()}


@dataclass(frozen=True)
class _Timed:
    function: IFunction
    backend: Backend
    spent: Any
    node: str

    def prepare(self) -> None:
        self.function.prepare()

    def run(self, inputs: Sequence[Array], outputs: list[Array], scratch: Sequence[Array]) -> None:
        self.spent[self.node] += self.backend.run_timed(self.function, inputs, outputs, scratch)
