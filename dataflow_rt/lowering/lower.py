"""From an imported graph to the one that is stored: rewritten, with a backend for each operation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.lowering.backend import Backend
from dataflow_rt.options import Options
from dataflow_rt.passes.pipeline import optimize


def lower(graph: Graph, backends: Mapping[str, Backend], options: Options) -> Graph:
    if not any(options.precision in backend.precisions for backend in backends.values()):
        raise Error(f"precision {options.precision!r} is not available on backend {' or '.join(backends)}")
    default = next(iter(backends))
    graph = optimize(graph, backends[default].rewrite)
    return assign_backends(graph, lambda operation: default)


def assign_backends(graph: Graph, choose: Callable[[Operation], str]) -> Graph:
    """Give each operation a backend, and insert a Permute wherever an operand crosses to another."""
    home: dict[Operand, str] = {}
    moved: dict[tuple[Operand, str], Operand] = {}
    operations: list[Operation] = []

    def on(backend: str, operand: Operand) -> Operand:
        if home.get(operand, backend) == backend:
            return operand
        if (operand, backend) not in moved:
            moved[operand, backend] = copy = replace(operand, name=f"{operand.name} on {backend}")
            attributes = {"source": home[operand]}
            operations.append(Operation("Permute", (operand,), (copy,), attributes, copy.name, backend))
        return moved[operand, backend]

    for operation in graph.operations:
        backend = choose(operation)
        inputs = tuple(operand and on(backend, operand) for operand in operation.inputs)
        bodies = {
            name: assign_backends(body, lambda _, backend=backend: backend)  # type: ignore[misc]
            for name, body in operation.subgraphs.items()
        }
        operations.append(
            replace(operation, inputs=inputs, attributes={**operation.attributes, **bodies}, backend=backend)
        )
        if operation.type != "Dimensions":  # Those become constants at binding, on every backend.
            home.update(dict.fromkeys(operation.outputs, backend))
    return replace(graph, operations=tuple(operations))
