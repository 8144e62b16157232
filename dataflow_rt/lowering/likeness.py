"""Keys that are equal for the layers that a network repeats, so that binding does their work once."""

from __future__ import annotations

import pickle
from collections.abc import Hashable

from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ir.inference import TRACKED_ELEMENTS
from dataflow_rt.ops.registry import find_operator


def graph_likeness(graph: Graph) -> Hashable:
    """Equal for graphs that compute the same from their inputs. They must have no subgraphs."""
    variables = [*graph.inputs, *(x for operation in graph.operations for x in operation.outputs)]
    numbers = {operand: number for number, operand in enumerate(variables)}
    steps = tuple(
        (_kind(operation), *(x and numbers.get(x, _contents(x)) for x in operation.inputs))
        for operation in graph.operations
    )
    return steps, tuple(numbers[operand] for operand in graph.outputs)


def rule_likeness(operation: Operation) -> Hashable:
    """Equal for operations whose rules give the same dtypes and shapes, if their variables have the same."""
    if operation.subgraphs:
        return operation
    is_heavy = find_operator(operation.type).flops is not None

    def constant(operand: Operand) -> Hashable:
        value = operand.type.contents
        # No rule reads a layer's weights, or any long list of real numbers.
        is_weight = value.size > TRACKED_ELEMENTS and (is_heavy or value.dtype.kind == "f")
        return (value.dtype, value.shape) if is_weight else _contents(operand)

    return _kind(operation), *(x and x.is_constant and constant(x) for x in operation.inputs)


def _kind(operation: Operation) -> Hashable:
    return operation.type, pickle.dumps(operation.attributes), len(operation.outputs), operation.backend


def _contents(operand: Operand) -> Hashable:
    value = operand.type.value
    if value is None or value.size > TRACKED_ELEMENTS or value.dtype.hasobject:
        return operand
    return value.dtype, value.shape, value.tobytes()
