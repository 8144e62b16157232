"""Small questions that patterns ask of operands."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.passes.rewriting import Rewriter

_MOST_FACTORS = 8


def is_float(operand: Operand) -> bool:
    dtype = operand.type.dtype
    return dtype is not None and (dtype.kind == "f" or dtype.name == "bfloat16")


def is_double(operand: Operand) -> bool:
    """Where a constant that `is_near` a formula's makes a visibly different formula."""
    return operand.type.dtype == np.float64


def scalar(operand: Operand | None) -> float | None:
    """The value of a real constant with one element. Its rank may still widen what it is broadcast with."""
    if operand is None or operand.type.value is None or operand.type.value.size != 1:
        return None
    return None if operand.type.value.dtype.kind in "Oc" else float(operand.type.value.item())


def is_near(value: float | None, expected: float) -> bool:
    """Exporters write the constants of a formula to five digits or more."""
    return value is not None and math.isclose(value, expected, rel_tol=1e-5)


def either_way(operation: Operation | None) -> Iterator[tuple[Operand, Operand]]:
    """The two inputs of a commutative operation, in both orders."""
    if operation is not None and len(operation.operands) == 2:
        first, second = operation.operands
        yield first, second
        yield second, first


def keeps_shape(operation: Operation, operand: Operand) -> bool:
    return operation.outputs[0].type.shape == operand.type.shape


def plus_constant(graph: Rewriter, operand: Operand, constant: float) -> Operand | None:
    """x, if the operand is x + constant."""
    additions = either_way(graph.sole_producer(operand, "Add"))
    return next((x for x, other in additions if is_near(scalar(other), constant)), None)


def factors(graph: Rewriter, operation: Operation) -> tuple[float, list[Operand]]:
    """An operation's result as a number times tensors, however its products were grouped."""
    coefficient = 1.0
    found: list[Operand] = []
    pending: list[tuple[Operand, Operation | None]] = [(operation.outputs[0], operation)]
    while pending:
        operand, producer = pending.pop()
        parameter = scalar(producer.input(1)) if producer else None
        kind = producer.type if producer and len(found) + len(pending) < _MOST_FACTORS else ""
        if (number := scalar(operand)) is not None:
            coefficient *= number
        elif producer and kind == "Mul":
            pending += [(x, graph.sole_producer(x)) for x in producer.operands]
        elif producer and kind == "Div" and parameter:
            coefficient /= parameter
            pending.append((producer.operands[0], graph.sole_producer(producer.operands[0])))
        elif producer and kind == "Pow" and parameter in (2, 3):
            found += [producer.operands[0]] * int(parameter)
        else:
            found.append(operand)
    return coefficient, found


def factors_of(graph: Rewriter, operand: Operand) -> tuple[float, list[Operand]]:
    producer = graph.sole_producer(operand)
    return factors(graph, producer) if producer and len(producer.outputs) == 1 else (1.0, [operand])


def per_channel(operand: Operand, like: Operand, axis: int) -> np.ndarray | None:
    """A constant as one value for each index along an axis of `like`, if that is how it broadcasts."""
    value, shape = operand.type.value, like.type.shape
    if value is None or value.ndim > len(shape) or not shape:
        return None
    channels = int(shape[axis])
    padded = (1,) * (len(shape) - value.ndim) + value.shape
    if padded[axis] not in (1, channels) or value.size != padded[axis]:
        return None
    return np.broadcast_to(value.reshape(-1), channels)
