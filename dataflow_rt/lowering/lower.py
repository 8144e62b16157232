"""From an imported graph to the one that is stored: rewritten, with a backend for each operation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from graphlib import TopologicalSorter
from heapq import heappop, heappush

from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.lowering.backend import Backend, create_backend
from dataflow_rt.lowering.placement import Placement, allowed_backends
from dataflow_rt.options import Options
from dataflow_rt.passes.pipeline import optimize


def lower(
    graph: Graph, backends: Mapping[str, Backend], options: Options, placement: Placement | None = None
) -> Graph:
    """Each operation goes where `placement` says, or else to the first backend that can run it."""
    check_precision(backends, options)
    default, backend = next(iter(backends.items()))
    if len(backends) == 1 and not backend.fallback and placement is None:
        return assign_backends(optimize(graph, backend.rewrite), lambda operation: default)
    graph = ready_to_place(graph)
    allowed = allowed_backends(graph, backends, placement or Placement())
    return lower_placed(graph, lambda operation: allowed[operation][0], options)


def check_precision(backends: Mapping[str, Backend], options: Options) -> None:
    if not any(options.precision in backend.precisions for backend in backends.values()):
        raise Error(f"precision {options.precision!r} is not available on backend {' or '.join(backends)}")


def ready_to_place(graph: Graph) -> Graph:
    """The graph after the passes that all backends share. Each output has an operation to place."""
    graph = optimize(graph, lambda unchanged: unchanged)
    given = [x for x in graph.outputs if x.is_constant or x in graph.inputs]
    copies = {x: replace(x, type=replace(x.type, value=None), is_constant=False) for x in given}
    identities = [_identity(x, copy) for x, copy in copies.items()]
    outputs = tuple(copies.get(x, x) for x in graph.outputs)
    return replace(graph, outputs=outputs, operations=(*graph.operations, *identities))


def lower_placed(graph: Graph, choose: Callable[[Operation], str], options: Options) -> Graph:
    """Assign backends, and let each rewrite its own operations."""
    graph = assign_backends(graph, choose)
    for name in dict.fromkeys(operation.backend for operation in graph.operations):
        graph = _rewrite_share(graph, name, create_backend(name, options))
    return graph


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


def _rewrite_share(graph: Graph, name: str, backend: Backend) -> Graph:
    """The backend sees its operations as one graph, whose edges are the permutes."""
    own = {op: None for op in graph.operations if op.backend == name and op.type != "Permute"}
    others = [operation for operation in graph.operations if operation not in own]
    made = dict.fromkeys(x for operation in own for x in operation.outputs)
    read = [x for operation in own for x in operation.operands if x not in made and not x.is_constant]
    wanted = {*graph.outputs, *(x for operation in others for x in operation.operands)}
    leaving = tuple(x for x in made if x in wanted)
    inputs = tuple(dict.fromkeys([*graph.inputs, *read]))
    share = _rewrite(Graph(inputs, leaving, tuple(x.name for x in leaving), tuple(own)), backend)
    restored = [
        _identity(new, old) for new, old in zip(share.outputs, leaving, strict=True) if new is not old
    ]
    share = assign_backends(replace(share, operations=(*share.operations, *restored)), lambda _: name)
    return replace(graph, operations=_runnable([*others, *share.operations]))


def _rewrite(graph: Graph, backend: Backend) -> Graph:
    graph = backend.rewrite(graph)
    operations = []
    for operation in graph.operations:
        bodies = {name: _rewrite(body, backend) for name, body in operation.subgraphs.items()}
        operations.append(replace(operation, attributes={**operation.attributes, **bodies}))
    return replace(graph, operations=tuple(operations))


def _identity(source: Operand, target: Operand) -> Operation:
    return Operation("Identity", (source,), (target,), {}, target.name)


def _runnable(operations: list[Operation]) -> tuple[Operation, ...]:
    """An order that can run, as near to the given one as may be."""
    producer = {x: index for index, operation in enumerate(operations) for x in operation.outputs}
    before = [{producer[x] for x in operation.operands if x in producer} for operation in operations]
    sorter = TopologicalSorter(dict(enumerate(before)))
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heappush(ready, index)
        order.append(heappop(ready))
        sorter.done(order[-1])
    return tuple(operations[index] for index in order)
