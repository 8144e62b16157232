"""Keeps masks at their own size. Ensures: an Expand comes after the work on a mask, where it is a view."""

from __future__ import annotations

import numpy as np

from dataflow_rt.ir.graph import Operation
from dataflow_rt.passes.matching import either_way, keeps_shape, scalar
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern


@pattern("Add", "Sub", "Mul", "Cast", "Not", "And", "Or", "Equal", "Less", "Greater", "Where")
def expand_afterwards(graph: Rewriter, operation: Operation) -> Replacement:
    for index, operand in enumerate(operation.operands):
        expand = graph.producer(operand, "Expand")
        others = [x for x in operation.operands if x is not operand]
        # Beside activations there is nothing to save, and an Expand would come between parts of a formula.
        if expand and all(x.type.dtype == np.bool_ or x.type.size == 1 for x in others):
            small, shape = expand.operands
            return graph.op("Expand", graph.redo(operation, {index: small}), shape)
    return None


@pattern("And")
def and_true(graph: Rewriter, operation: Operation) -> Replacement:
    return next((x for x, y in either_way(operation) if scalar(y) == 1 and keeps_shape(operation, x)), None)


@pattern("ConstantOfShape")
def constant_of_shape(graph: Rewriter, operation: Operation) -> Replacement:
    value = operation.attributes["value"]
    return None if value is None else graph.op("Expand", np.reshape(value, ()), operation.operands[0])


@pattern("Reshape")
def reshape_of_one_number(graph: Rewriter, operation: Operation) -> Replacement:
    expand, shape = graph.producer(operation.operands[0], "Expand"), operation.outputs[0].type.shape
    value = expand.operands[0].type.value if expand else None
    if value is None or value.size != 1 or operation.outputs[0].type.size != operation.operands[0].type.size:
        return None
    sizes = graph.dimensions(shape)
    return sizes and graph.op("Expand", value.reshape(()), sizes)


EXPANSION_REWRITES = (expand_afterwards, and_true, constant_of_shape, reshape_of_one_number)
