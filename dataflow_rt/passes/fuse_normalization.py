"""Recognises layer and RMS normalisation in their spelled-out forms, and unfolds batch normalisation."""

from __future__ import annotations

import numpy as np

from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.passes.matching import either_way, factors_of, is_float, keeps_shape, per_channel, scalar
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern


@pattern("BatchNormalization")
def batch_norm_as_affine(graph: Rewriter, norm: Operation) -> Replacement:
    """A product and a sum, which then fold into a convolution, or join an elementwise chain."""
    x, *parameters = norm.operands
    if norm.attributes["training_mode"] or x.type.dtype is None or not all(p.is_constant for p in parameters):
        return None
    shape = (-1,) + (1,) * (x.type.rank - 2)
    scale, bias, mean, variance = (p.type.contents.astype(np.float64).reshape(shape) for p in parameters)
    if len(norm.outputs) > 1 or x.type.rank < 2 or x.type.dtype.itemsize < 4 or x.type.shape[1] != len(scale):
        return None
    with np.errstate(all="ignore"):
        scale = scale / np.sqrt(variance + norm.attributes["epsilon"])
        shift = bias - mean * scale
    return graph.op("Add", graph.op("Mul", x, scale.astype(x.type.dtype)), shift.astype(x.type.dtype))


@pattern("Div", "Mul")
def spelled_out_norm(graph: Rewriter, operation: Operation) -> Replacement:
    """d / sqrt(mean(d * d) + epsilon), where d is x, or x less its mean."""
    for deviation, root in _quotients(graph, operation):
        square_root = graph.sole_producer(root, "Sqrt")
        for variance, epsilon in either_way(
            square_root and graph.sole_producer(square_root.operands[0], "Add")
        ):
            squares = _mean_over_last_axis(graph, variance)
            if scalar(epsilon) is None or not squares or factors_of(graph, squares) != (1, [deviation] * 2):
                continue
            if (
                not is_float(deviation)
                or deviation.type.dtype == np.float64
                or not keeps_shape(operation, deviation)
            ):
                continue  # The fused operators keep their statistics in float32.
            ones = np.ones(int(deviation.type.shape[-1]), deviation.type.dtype)
            centring = graph.producer(deviation, "Sub")
            if centring and _mean_over_last_axis(graph, centring.operands[1]) is centring.operands[0]:
                return graph.op("LayerNormalization", centring.operands[0], ones, epsilon=scalar(epsilon))
            return graph.op("RMSNormalization", deviation, ones, epsilon=scalar(epsilon))
    return None


def _quotients(graph: Rewriter, operation: Operation) -> list[tuple[Operand, Operand]]:
    if operation.type == "Div":
        return [(operation.operands[0], operation.operands[1])]
    inverses = [(x, graph.sole_producer(other, "Reciprocal", "Div")) for x, other in either_way(operation)]
    return [
        (x, inverse.operands[-1])
        for x, inverse in inverses
        if inverse and (inverse.type == "Reciprocal" or scalar(inverse.operands[0]) == 1)
    ]


def _mean_over_last_axis(graph: Rewriter, operand: Operand) -> Operand | None:
    mean = graph.producer(operand, "ReduceMean")
    if mean is None or len(mean.operands) != 2 or not mean.attributes["keepdims"]:
        return None
    x, axes = mean.operands
    return x if axes.type.ints() in ([-1], [x.type.rank - 1]) else None


@pattern("Mul", "Add")
def affine_after_norm(graph: Rewriter, operation: Operation) -> Replacement:
    for x, constant in either_way(operation):
        norm = graph.sole_producer(x, "LayerNormalization", "RMSNormalization")
        if (
            norm is None
            or len(norm.outputs) > 1
            or norm.input(2)
            or (value := per_channel(constant, x, -1)) is None
        ):
            continue
        if operation.type == "Add":
            return graph.redo(norm, {2: value}) if norm.type == "LayerNormalization" else None
        if (scale := per_channel(norm.operands[1], x, -1)) is not None:
            return graph.redo(norm, {1: scale * value})
    return None


NORMALIZATION_FUSIONS = (batch_norm_as_affine, spelled_out_norm, affine_after_norm)
