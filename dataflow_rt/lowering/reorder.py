"""Puts a graph with concrete shapes in the order that needs the least memory."""

from __future__ import annotations

from dataclasses import replace

from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.lowering.costs import nbytes_of
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.scheduler.ordering import Node, lowest_peak_order


def reorder(graph: Graph) -> Graph:
    """Kernels are not chosen yet, so this knows of sub-tensors, but not of scratch or writing in place."""
    operations = graph.operations
    producer = {x: index for index, operation in enumerate(operations) for x in operation.outputs}
    reads = [[x for x in operation.inputs if x in producer] for operation in operations]
    is_view = [find_operator(operation.type).view for operation in operations]

    whole_of: dict[Operand, Operand] = {}
    for operation, read in zip(reversed(operations), reversed(reads), strict=True):
        if operation.type == "Concat":
            parts = [x for x in read if x and not is_view[producer[x]]]
            whole_of.update(dict.fromkeys(parts, operation.outputs[0]))

    # Buffer 0 stands for all that is not in an arena: inputs, outputs and constants.
    sizes = [0]
    buffer_of: dict[Operand | None, int] = dict.fromkeys(graph.outputs, 0)
    nodes = []
    for operation, read, view in zip(operations, reads, is_view, strict=True):
        for output in operation.outputs:
            whole = whole_of.get(output, output)
            if view:
                buffer_of[output] = buffer_of.get(operation.inputs[0], 0)
            elif whole in buffer_of:
                buffer_of[output] = buffer_of[whole]
            else:
                buffer_of[output] = buffer_of[whole] = len(sizes)
                sizes.append(nbytes_of(whole))
        buffers = {buffer_of[x] for x in (*read, *operation.outputs)} - {0}
        nodes.append(Node(list({producer[x] for x in read if x}), list(buffers)))
    return replace(graph, operations=tuple(operations[index] for index in lowest_peak_order(nodes, sizes)))
