"""Closes the subgraphs of If, Loop, Scan and SequenceMap, and types their inputs from the node's."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from onnx import GraphProto

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.onnx.importer import Scope
from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.frontends.onnx.ordering import outer_names
from dataflow_rt.ir.builder import GraphBuilder, constant_operand
from dataflow_rt.ir.dims import Dim, Sym, name_of, unknown
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.control_flow import Signature, scanned_shapes
from dataflow_rt.ops.parameters import read_scalar

_COUNTERS = [TensorType(np.dtype(np.int64), ()), TensorType(np.dtype(np.bool_), ())]
# Finding a loop's steady shapes imports its body a few times, which multiplies with each level of nesting.
_DEEPEST_SHAPED_LOOP = 2
_MOST_ATTEMPTS = 4

Fill = Callable[[Scope, list[Operand]], Sequence[Operand]]


def _outer_values(node: Node) -> dict[str, Operand | None]:
    graphs = [value for value in node.attributes.values() if isinstance(value, GraphProto)]
    names = sorted(set().union(*map(outer_names, graphs)), key=str)
    return {name: node.scope.find(name, f"a subgraph of {node.type} node {node.name!r}") for name in names}


def _captured(node: Node) -> list[Operand]:
    return list(dict.fromkeys(x for x in _outer_values(node).values() if x and x.type.value is None))


def _close(node: Node, types: Sequence[TensorType], fill: Fill) -> Graph:
    """A body whose inputs have these types, followed by all that the node's subgraphs capture."""
    # A body knows only its own inputs, so a size that is computed from outer ones gets a name of its own.
    names: dict[Dim, Sym] = defaultdict(unknown)

    def declare(name: str, type_: TensorType) -> Operand:
        shape = type_.known_shape
        dims = shape and tuple(
            names[dim] if isinstance(dim, Sym) and not name_of(dim) else dim for dim in shape
        )
        return Operand(name, TensorType(type_.dtype, dims, container=type_.container))

    own = [declare(f"{node.name}/input_{index}", type_) for index, type_ in enumerate(types)]
    captured = {x: declare(x.name, x.type) for x in _captured(node)}
    values = {
        name: captured[x] if x in captured else x and _as_constant(x)
        for name, x in _outer_values(node).items()
    }
    builder = GraphBuilder(f"{node.name}/body")
    builder.adopt_inputs([*own, *captured.values()])
    depth = node.scope.loop_depth + (node.type != "If")
    scope = replace(node.scope, builder=builder, values=ChainMap(values), loop_depth=depth, sequences={})
    for index, operand in enumerate(fill(scope, own)):
        builder.output(f"output_{index}", operand)
    return builder.build()


def _as_constant(x: Operand) -> Operand:
    return x if x.is_constant else constant_operand(x.type.contents, x.name)


def _nodes_of(graph: GraphProto) -> Fill:
    def fill(scope: Scope, inputs: list[Operand]) -> list[Operand]:
        weights = {tensor.name for tensor in graph.initializer}
        names = [value.name for value in graph.input if value.name not in weights]
        if len(names) != len(inputs):
            raise ValueError(
                f"its subgraph {graph.name!r} takes {len(names)} inputs, and is given {len(inputs)}"
            )
        return scope.inline(graph, dict(zip(names, inputs, strict=True)))

    return fill


def _steady_body(
    node: Node, states: Sequence[Operand], build: Callable[[list[TensorType]], Graph], at: int
) -> Graph:
    """A body whose types hold on every iteration: those of the first, less whatever an iteration changes.

    The new states are the body's outputs from `at` on.
    """
    types = [TensorType(x.type.dtype, x.type.known_shape) for x in states]
    varying: set[Dim] = set()
    for _ in range(_MOST_ATTEMPTS if node.scope.loop_depth < _DEEPEST_SHAPED_LOOP else 0):
        try:
            body = build(types)
        except ModelError:
            break  # The first shapes may be those of a loop that never runs.
        before = [x.type for x in body.inputs[2 * at :]]
        after = [x.type for x in body.outputs[at : at + len(states)]]
        wider = [_widened(a, b, varying) for a, b in zip(before, after, strict=False)]
        if all(a is b for a, b in zip(wider, before, strict=False)):
            return body
        types[: len(wider)] = wider
    return build([TensorType(type_.dtype) for type_ in types])


def _widened(before: TensorType, after: TensorType, varying: set[Dim]) -> TensorType:
    """A size that changes gets a name that nothing else shares, and joins `varying`."""
    if before.known_shape is None:
        return before
    if after.known_shape is None or after.rank != before.rank:
        return TensorType(before.dtype)
    pairs = zip(before.shape, after.shape, strict=True)
    shape = tuple(dim if dim == later or dim in varying else unknown() for dim, later in pairs)
    varying.update(set(shape) - set(before.shape))
    return before if shape == before.shape else TensorType(before.dtype, shape)


def _with_body(node: Node, inputs: Sequence[Operand | None], body: Graph) -> Node:
    captured = _captured(node)
    return node.taking(*inputs, *captured).but(
        body=body, num_captured=len(captured), signature=Signature.of(body)
    )


@translates("If")
def if_(node: Node) -> Translated:
    (condition,) = node.inputs
    if condition.type.value is not None:
        # Exporters branch on shapes, and the other branch is often invalid for these.
        taken = "then_branch" if read_scalar(condition.type, "the condition") else "else_branch"
        return _nodes_of(node.attributes[taken])(node.scope, [])
    branches = {name: _close(node, [], _nodes_of(graph)) for name, graph in node.attributes.items()}
    return replace(node, inputs=(condition, *_captured(node)), attributes=branches)


@translates("Loop")
def loop(node: Node) -> Translated:
    limit, condition, *states = node.inputs
    graph = node.attributes["body"]

    def fill(scope: Scope, inputs: list[Operand]) -> Sequence[Operand]:
        for index, declared in enumerate(graph.input[:2]):
            if len(declared.type.tensor_type.shape.dim) == 1:
                inputs[index] = replace(node, scope=scope).op("Reshape", inputs[index], [1])
        return _nodes_of(graph)(scope, inputs)

    body = _steady_body(node, states, lambda types: _close(node, _COUNTERS + types, fill), at=1)
    if (
        limit
        and _is_always_true(condition)
        and (body.outputs[0] is body.inputs[1] or _is_always_true(body.outputs[0]))
    ):
        condition = None  # A plain `for`, whose outputs have a known length.
    return _with_body(node, [limit, condition, *states], body)


def _is_always_true(x: Operand | None) -> bool:
    return x is not None and x.type.value is not None and bool(x.type.value.all())


@translates("Scan")
def scan(node: Node) -> Translated:
    return _scan(node, _nodes_of(node.attributes["body"]))


def _scan(node: Node, fill: Fill) -> Node:
    count = node.attributes["num_scan_inputs"]
    if not 0 < count <= len(node.inputs):
        raise ValueError(f"num_scan_inputs is {count}, and it has {len(node.inputs)} inputs")
    states, scanned = node.inputs[:-count], node.inputs[-count:]
    _, shapes = scanned_shapes([x.type.known_shape for x in scanned], node.attributes.get("scan_input_axes"))
    slices = [TensorType(x.type.dtype, shape) for x, shape in zip(scanned, shapes, strict=True)]
    body = _steady_body(node, states, lambda types: _close(node, types + slices, fill), at=0)
    return _with_body(node, node.inputs, body)


@translates("Scan", before=9)
def batched_scan(node: Node) -> Translated:
    """Version 8 has a batch axis and a length for each row, so it becomes a Scan of Scans."""
    lengths, *inputs = node.inputs
    count, directions = node.attributes["num_scan_inputs"], node.attributes.get("directions")
    node = node.but(without=["directions"])

    def one_row(scope: Scope, row: list[Operand]) -> Sequence[Operand]:
        inner = replace(node, scope=scope).but(scan_input_directions=directions)
        states, scanned = row[: len(inputs) - count], row[len(inputs) - count : len(inputs)]
        if lengths is None:
            return _scan(inner.taking(*row), _nodes_of(node.attributes["body"])).emit()
        length = inner.op("Reshape", row[-1], [1])
        cut = [inner.op("Slice", x, [0], length, [0]) for x in scanned]
        results = _scan(inner.taking(*states, *cut), _nodes_of(node.attributes["body"])).emit()
        rest = inner.op("Sub", inner.op("Shape", scanned[0], end=1), length)
        pads = inner.op("Concat", [0], rest, axis=0)
        return [
            *results[: len(states)],
            *(inner.op("Pad", x, pads, None, [0]) for x in results[len(states) :]),
        ]

    rows = inputs if lengths is None else [*inputs, lengths]
    return _scan(node.taking(*rows).but(num_scan_inputs=len(rows)), one_row).emit()


@translates("SequenceMap")
def sequence_map(node: Node) -> Translated:
    types = [TensorType(x.type.dtype, x.type.known_shape) for x in node.inputs]
    body = _close(node, types, _nodes_of(node.attributes["body"]))
    return _with_body(node, node.inputs, body).but(without=["signature"])
