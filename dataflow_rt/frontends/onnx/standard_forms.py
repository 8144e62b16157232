"""Rewrites, for export, what our operators allow and ONNX's do not."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np

from dataflow_rt.ir.dims import Dim, Sym, name_of
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ops.convolution import convolution_window
from dataflow_rt.passes.rewriting import Replacement, Rewriter, apply_patterns, pattern
from dataflow_rt.passes.simplify import permutation


def in_standard_form(graph: Graph) -> Graph:
    graph = apply_patterns(graph, (dimensions, transpose, split, dilated_same, swish, scalar_bounds))
    operations = []
    for operation in graph.operations:
        bodies = {name: in_standard_form(body) for name, body in operation.subgraphs.items()}
        operations.append(replace(operation, attributes={**operation.attributes, **bodies}))
    return replace(graph, operations=tuple(operations))


@pattern("Dimensions")
def dimensions(graph: Rewriter, operation: Operation) -> Replacement:
    """Arithmetic on the shapes of the graph's inputs."""
    places = {
        name: (x, axis)
        for x in graph.inputs
        for axis, dim in enumerate(x.type.known_shape or ())
        if (name := name_of(dim))
    }

    def computed(dim: Dim) -> Operand:
        if not isinstance(dim, Sym):
            return graph.constant([dim], np.int64)
        terms = []
        for monomial, factor in dim.terms.items():
            factors = [atom(each.text, each.function, each.arguments) for each in monomial]
            if factor != 1 or not factors:
                factors.append(computed(factor))
            terms.append(reduce(lambda a, b: graph.op("Mul", a, b), factors))
        return reduce(lambda a, b: graph.op("Add", a, b), terms)

    def atom(name: str, function: str, arguments: tuple[Dim, ...]) -> Operand:
        if not function:
            x, axis = places[name]
            return graph.op("Shape", x, start=axis, end=axis + 1)
        a, b = map(computed, arguments)
        if function == "floordiv":  # Div rounds towards zero.
            return graph.op("Div", graph.op("Sub", a, graph.op("Mod", a, b)), b)
        if function == "broadcast":
            return graph.op("Where", graph.op("Equal", a, 1), b, a)
        return graph.op(function.capitalize(), a, b)

    attributes = operation.attributes
    sizes = graph.op("Concat", *map(computed, attributes["dims"]), axis=0)
    if len(attributes["shape"]) != 1:
        sizes = graph.op("Reshape", sizes, np.array(attributes["shape"], np.int64))
    return sizes if attributes["dtype"] == np.int64 else graph.op("Cast", sizes, to=attributes["dtype"])


@pattern("Transpose")
def transpose(graph: Rewriter, operation: Operation) -> Replacement:
    counts_from_end = min(operation.attributes["perm"] or [0]) < 0
    return graph.redo(operation, perm=permutation(operation)) if counts_from_end else None


@pattern("Split")
def split(graph: Rewriter, operation: Operation) -> Replacement:
    """ONNX wants the number of parts stated, and an output for each."""
    sizes, stated, used = operation.input(1), operation.attributes["num_outputs"], len(operation.outputs)
    count = sizes.type.size if sizes and sizes.type.is_static else stated or used
    if count == used and (sizes or stated):
        return None
    attributes = {**operation.attributes, "num_outputs": None if sizes else count}
    return graph.add("Split", operation.inputs, attributes, outputs=int(count), name=operation.name)[:used]


@pattern("Conv")
def dilated_same(graph: Rewriter, conv: Operation) -> Replacement:
    """onnxruntime refuses automatic padding with dilations."""
    if not conv.attributes["auto_pad"].startswith("SAME") or max(conv.attributes["dilations"] or [1]) == 1:
        return None
    window = convolution_window(conv.operands[0].type, conv.operands[1].type, None, **conv.attributes)
    return graph.redo(conv, auto_pad="NOTSET", pads=[*map(int, window.pads_before + window.pads_after)])


@pattern("Swish")
def swish(graph: Rewriter, operation: Operation) -> Replacement:
    """It came with opset 24, which few runtimes have."""
    x = operation.operands[0]
    return graph.op("Mul", x, graph.op("Sigmoid", graph.op("Mul", x, operation.attributes["alpha"])))


@pattern("Clip")
def scalar_bounds(graph: Rewriter, clip: Operation) -> Replacement:
    ranked = {at: x for at, x in enumerate(clip.inputs) if at and x and x.type.rank}
    scalars = {at: graph.op("Reshape", x, np.zeros(0, np.int64)) for at, x in ranked.items()}
    return graph.redo(clip, scalars) if scalars else None
