"""Gives one name to the leading sizes of inputs, where the graph can only run if they are equal.

Exporters of scikit-learn and Keras models name each input's batch apart, which would hide that rows are
independent.
"""

from __future__ import annotations

from dataclasses import replace

from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.dims import Dim, name_of
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.passes.dead_code import remove_dead_code


def name_common_batch(graph: Graph) -> Graph:
    names = _equal_batches(graph)
    if all(old == new for old, new in names.items()):
        return graph
    new: dict[Operand | None, Operand] = {}
    for x in graph.inputs:
        shape = x.type.known_shape and tuple(names.get(dim, dim) for dim in x.type.shape)
        new[x] = replace(x, type=replace(x.type, known_shape=shape))
    builder = GraphBuilder()
    builder.adopt_inputs([*new.values()])
    for op in graph.operations:
        inputs, outputs = [new.get(x, x) for x in op.inputs], [x.name for x in op.outputs]
        results = builder.add(op.type, inputs, op.attributes, outputs=outputs, name=op.name)
        new.update(zip(op.outputs, results, strict=True))
    results = tuple(new.get(x, x) for x in graph.outputs)
    return replace(graph, inputs=tuple(builder.inputs), outputs=results, operations=tuple(builder.operations))


def _equal_batches(graph: Graph) -> dict[Dim, Dim]:
    """For each input's leading name, one that stands for all that are concatenated side by side with it."""
    names = {dim: dim for x in graph.inputs for dim in (x.type.known_shape or ())[:1] if name_of(dim)}
    # A Dimensions operation spells the old names out.
    if len(names) < 2 or any(op.type == "Dimensions" for op in graph.operations):
        return {}
    for op in remove_dead_code(graph).operations:
        shapes = [x.type.shape for x in op.operands if x.type.known_shape] if op.type == "Concat" else []
        if shapes and op.attributes["axis"] % len(shapes[0]):
            equal = [names[shape[0]] for shape in shapes if shape[0] in names]
            names = {old: equal[0] if name in equal else name for old, name in names.items()}
    return names
