"""Recognises GELU, Swish and hard swish in their spelled-out forms."""

from __future__ import annotations

import math

from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.passes.matching import (
    either_way,
    factors,
    factors_of,
    is_double,
    is_near,
    keeps_shape,
    plus_constant,
)
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern


@pattern("Mul", "Div")
def gelu(graph: Rewriter, product: Operation) -> Replacement:
    """x/2 * (1 + erf(x / sqrt 2)), or its tanh approximation."""
    coefficient, found = factors(graph, product)
    if not is_near(coefficient, 0.5) or len(found) != 2 or is_double(product.outputs[0]):
        return None
    for x, gate in found, found[::-1]:
        curve = graph.sole_producer(plus_constant(graph, gate, 1), "Erf", "Tanh")
        if curve is None or not keeps_shape(product, x):
            continue
        slope, arguments = factors_of(graph, curve.operands[0])
        if curve.type == "Erf" and is_near(slope, math.sqrt(0.5)) and arguments == [x]:
            return graph.op("Gelu", x)
        is_cubic = len(arguments) == 1 and _is_gelu_cubic(graph, arguments[0], x)
        if curve.type == "Tanh" and is_near(slope, math.sqrt(2 / math.pi)) and is_cubic:
            return graph.op("Gelu", x, approximate="tanh")
    return None


def _is_gelu_cubic(graph: Rewriter, operand: Operand, x: Operand) -> bool:
    for linear, cubic in either_way(graph.sole_producer(operand, "Add")):
        coefficient, found = factors_of(graph, cubic)
        if linear is x and is_near(coefficient, 0.044715) and found == [x, x, x]:
            return True
    return False


@pattern("Mul")
def swish(graph: Rewriter, product: Operation) -> Replacement:
    for x, gate in either_way(product):
        curve = graph.sole_producer(gate, "Sigmoid", "HardSigmoid")
        if curve is None or not keeps_shape(product, x):
            continue
        slope, arguments = factors_of(graph, curve.operands[0])
        if arguments != [x]:
            continue
        if curve.type == "Sigmoid":
            return graph.op("Swish", x, alpha=slope)
        if is_double(x):
            continue
        if is_near(slope * curve.attributes["alpha"], 1 / 6) and is_near(curve.attributes["beta"], 0.5):
            return graph.op("HardSwish", x)
    return None


ACTIVATION_FUSIONS = (gelu, swish)
