"""What a backend provides, and how one is found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from time import perf_counter
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.costs import Workload, estimate_seconds
from dataflow_rt.lowering.reference import CopyFunction, ReferenceFunction
from dataflow_rt.options import Options
from dataflow_rt.scheduler.function import IFunction, Step
from dataflow_rt.scheduler.memory import HOST, Memory
from dataflow_rt.scheduler.plan import TaskPlan, plan_task
from dataflow_rt.scheduler.sequence import FunctionSequence
from dataflow_rt.scheduler.tensors import Tensor

if TYPE_CHECKING:
    from dataflow_rt.lowering.site import Site

ENTRY_POINT_GROUP = "dataflow_rt.backends"
BUILT_IN = {"numpy": "NumpyBackend", "cpu": "CpuBackend", "cuda": "open_backend"}

# Emits the functions for the operation at a site.
KernelGenerator: TypeAlias = Callable[["Site"], None]


class Cost(NamedTuple):
    """Estimated time on one core, and whether the function spreads over idle cores by itself."""

    seconds: float
    splits: bool = False


class Backend:
    """Runs every operator through its shared implementation. A subclass overrides what it does faster."""

    precisions: ClassVar[tuple[str, ...]] = ("float32",)
    fallback: ClassVar[str] = ""
    """The backend for the operations that this one does not support."""
    most_lanes: ClassVar[int | None] = None
    """How many of its tasks are worth running at once, where that is not one for each core."""
    xp = np
    memory: Memory = HOST

    def __init__(self, options: Options) -> None:
        self.options = options
        self.pinned_tensors: WeakKeyDictionary[Operand, Tensor] = WeakKeyDictionary()

    def supports(self, operation: Operation) -> bool:
        return True

    def rewrite(self, graph: Graph) -> Graph:
        """Passes that suit this backend alone. They run after the common ones."""
        return graph

    def pin(self, constant: Array) -> Array:
        """A constant in this backend's memory. On a device, every binding that reads it asks again."""
        return constant

    def kernel_generator(self, operation: Operation) -> KernelGenerator | None:
        """This backend's own way to run an operation whose shapes are all concrete, if it has one."""
        return None

    def shared(self, function: ReferenceFunction) -> IFunction:
        """An operator's shared implementation, as this backend runs it."""
        return function

    def permute(self, site: Site, source: Tensor, target: Tensor) -> None:
        """Emit a copy between two layouts of one shape."""
        site.emit(CopyFunction(), [source], [target], operator="Permute")

    def plan(self, steps: Sequence[Step], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> TaskPlan:
        return plan_task(steps, inputs, outputs, self.options.planner)

    def sequence(self, plan: TaskPlan) -> IFunction:
        """One function for a whole task. It appends the outputs, and its scratch is the arena."""
        return FunctionSequence(plan, self.memory, self.options.poison)

    def run_timed(
        self, function: IFunction, inputs: Sequence[Array], outputs: list[Array], scratch: Sequence[Array]
    ) -> float:
        """Run a function to its end, and return the seconds that it took."""
        start = perf_counter()
        function.run(inputs, outputs, scratch)
        return perf_counter() - start

    def cost(self, operation: Operation) -> Cost:
        return Cost(estimate_seconds(operation, flops_per_second=3e10, bytes_per_second=5e9) + 5e-6)

    def slice_rows(self, row: Workload) -> int:
        """How many rows of a batch a task should take, given the work for one."""
        return max(1, (32 << 20) // max(row.live_bytes, 1))


def create_backend(name: str, options: Options) -> Backend:
    if name in BUILT_IN:
        backend_class = getattr(import_module(f"dataflow_rt.backends.{name}"), BUILT_IN[name])
    else:
        from importlib.metadata import entry_points

        installed = entry_points(group=ENTRY_POINT_GROUP)
        if name not in installed.names:
            raise Error(f"there is no backend {name!r}; there are {', '.join([*BUILT_IN, *installed.names])}")
        backend_class = installed[name].load()
    return backend_class(options)
