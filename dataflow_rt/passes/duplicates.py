"""Computes each expression once: exporters repeat masks and shapes for every layer."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ir.inference import TRACKED_ELEMENTS
from dataflow_rt.ops.registry import is_random


def merge_duplicates(graph: Graph) -> Graph:
    seen: dict[Hashable, Operation] = {}
    replaced: dict[Operand, Operand] = {}
    operations = []
    for operation in graph.operations:
        operation = replace(operation, inputs=tuple(x and replaced.get(x, x) for x in operation.inputs))
        earlier = seen.setdefault(_key(operation), operation)
        if earlier is operation:
            operations.append(operation)
        else:
            replaced.update(zip(operation.outputs, earlier.outputs, strict=True))
    outputs = tuple(replaced.get(output, output) for output in graph.outputs)
    return replace(graph, outputs=outputs, operations=tuple(operations))


def _key(operation: Operation) -> Hashable:
    attributes = tuple(sorted(operation.attributes.items()))
    try:
        hash(attributes)
    except TypeError:
        return operation
    if is_random(operation):
        return operation
    quantization = tuple(output.quantization for output in operation.outputs)
    signs = tuple(math.copysign(1, x) for _, x in attributes if isinstance(x, float))  # 0.0 equals -0.0.
    return operation.type, attributes, signs, tuple(map(_identity, operation.inputs)), quantization


def _identity(operand: Operand | None) -> Hashable:
    value = operand.type.value if operand and not operand.quantization else None
    if value is None or value.size > TRACKED_ELEMENTS or value.dtype.hasobject:
        return operand
    return value.dtype, value.shape, value.tobytes()
