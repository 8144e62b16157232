"""Joins products of one input by several constant matrices, such as queries, keys and values."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from dataflow_rt.ir.builder import GraphBuilder, constant_operand
from dataflow_rt.ir.graph import Graph, Operand, Operation


def merge_projections(graph: Graph) -> Graph:
    """Only where each result is next split into heads, since that works on a sub-tensor as it lies."""
    consumers = graph.consumers()
    groups: dict[Operand, list[Operation]] = defaultdict(list)
    for operation in graph.operations:
        if _is_plain_projection(operation) and {c.type for c in consumers[operation.outputs[0]]} == {
            "Reshape"
        }:
            groups[operation.operands[0]].append(operation)
    # Larger groups serve several layers, whose results would then all be live at once.
    group_of = {operation: group for group in groups.values() if 1 < len(group) <= 3 for operation in group}

    builder = GraphBuilder()
    builder.adopt_inputs(graph.inputs)
    for operation in graph.operations:
        if operation not in group_of:
            builder.append(operation)
        elif operation is group_of[operation][0]:
            _add_merged(builder, group_of[operation])
    return replace(graph, operations=tuple(builder.operations))


def _is_plain_projection(operation: Operation) -> bool:
    return (
        operation.type == "FullyConnected"
        and operation.attributes["activation"] is None
        and operation.input(3) is None
        and all(operand.is_constant for operand in operation.operands[1:])
    )


def _add_merged(builder: GraphBuilder, group: list[Operation]) -> None:
    weights = [operation.operands[1].type.contents for operation in group]
    biases = [
        bias.type.contents if (bias := operation.input(2)) else np.zeros(w.shape[1], w.dtype)
        for operation, w in zip(group, weights, strict=True)
    ]
    parameters = (constant_operand(np.concatenate(arrays, axis=-1)) for arrays in (weights, biases))
    name = group[0].name
    merged = builder.op("FullyConnected", group[0].operands[0], *parameters, name=name)
    builder.add("Split", [merged, [w.shape[1] for w in weights]], {"axis": -1}, outputs=len(group), name=name)
    builder.append(
        replace(builder.operations.pop(), outputs=tuple(operation.outputs[0] for operation in group))
    )
