"""A lowered graph with what it needs to run: backends, weights, arenas and a cache of bindings."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from dataflow_rt.collector import postponing_full_collections
from dataflow_rt.ir.dims import names_in
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.lowering.backend import Backend
from dataflow_rt.lowering.binding import Binding, Signature, bind, signature_of
from dataflow_rt.lowering.generate import Bodies
from dataflow_rt.lowering.packings import PackingStore
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.scheduler.budget import Budget, BudgetedManager
from dataflow_rt.scheduler.tensor_manager import TensorManager

T = TypeVar("T")

MOST_BINDINGS = 64
_MANY_OPERATIONS = 2000


class Program:
    """A subgraph is a program too, with bindings and lifetimes of its own."""

    def __init__(
        self,
        graph: Graph,
        backends: Mapping[str, Backend],
        store: PackingStore,
        threads: int,
        is_top_level: bool = True,
        budget: Budget | None = None,
    ) -> None:
        self.graph = graph
        self.backends = backends
        self.store = store
        self.threads = threads
        self.is_top_level = is_top_level
        self.budget = budget
        self.managers = {
            name: BudgetedManager(backend.memory, budget)
            if budget
            else TensorManager(backend.memory, threads)
            for name, backend in backends.items()
        }
        self._caches: defaultdict[Hashable, OrderedDict[Hashable, Any]] = defaultdict(OrderedDict)
        self._bodies: dict[Graph, Program] = {}

    def binding(self, signature: Signature, cut: str, cores: int) -> Binding:
        return self.cached("binding", (signature, cut, cores), lambda: self._bind(signature, cut, cores))

    @property
    def has_bindings(self) -> bool:
        return bool(self._caches["binding"])

    def cached(self, kind: Hashable, key: Hashable, make: Callable[[], T]) -> T:
        """Keep what was made for a shape, dropping the least recently used of its kind."""
        cache = self._caches[kind]
        try:
            cache.move_to_end(key)
            return cache[key]
        except KeyError:
            pass
        with self.store.lock:
            if key not in cache:
                cache[key] = make()
            result = cache[key]
            if len(cache) > MOST_BINDINGS:
                cache.popitem(last=False)
            return result

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Run as one task on the calling thread."""
        return self.binding(signature_of(inputs), "whole", self.threads).run_in_order(inputs)

    def backend_name(self, operation: Operation) -> str:
        return operation.backend or next(iter(self.backends))

    def bodies_of(self, operation: Operation) -> Bodies:
        """Programs for an operation's subgraphs, or for itself if it is heavy and its shapes are dynamic."""
        shapes = (operand.type.known_shape for operand in operation.operands if not operand.type.is_static)
        if find_operator(operation.type).flops and any(shape is None or names_in(shape) for shape in shapes):
            return {"alone": self._child(_alone(operation), operation).run}
        bodies = {}
        for name, body in operation.subgraphs.items():
            if body not in self._bodies:
                self._bodies[body] = self._child(body, operation)
            bodies[name] = self._bodies[body].run
        return bodies

    def release(self) -> None:
        """Free the arenas and bindings."""
        self._caches.clear()
        self._bodies.clear()
        for manager in self.managers.values():
            manager.release()

    def _bind(self, signature: Signature, cut: str, cores: int) -> Binding:
        # Not for ordinary graphs, since compiling their kernels leaves much that only a full one frees.
        is_large = len(self.graph.operations) > _MANY_OPERATIONS
        with postponing_full_collections() if is_large else nullcontext():
            return bind(self, signature, cut, cores)

    def _child(self, graph: Graph, operation: Operation) -> Program:
        name = self.backend_name(operation)
        return Program(graph, {name: self.backends[name]}, self.store, self.threads, False, self.budget)


def _alone(operation: Operation) -> Graph:
    """A graph of one operation, for inputs of any shape."""
    inputs = tuple(
        operand
        if operand is None or operand.is_constant
        else replace(operand, type=TensorType(operand.type.dtype))
        for operand in operation.inputs
    )
    variables: tuple[Operand, ...] = tuple(x for x in inputs if x and not x.is_constant)
    names = tuple(output.name for output in operation.outputs)
    return Graph(variables, operation.outputs, names, (replace(operation, inputs=inputs),))
