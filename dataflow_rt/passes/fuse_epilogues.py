"""Folds into a convolution or a matrix product what follows it: scale, bias, residual and activation."""

from __future__ import annotations

import numpy as np

from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.ops.fused import Activation
from dataflow_rt.passes.matching import either_way, is_float, keeps_shape, per_channel, scalar
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern
from dataflow_rt.passes.simplify import permutation

ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh", "Gelu", "Swish", "HardSwish")
_WEIGHTS, _BIAS, _RESIDUAL = 1, 2, 3
_CHANNEL_AXIS = {"FusedConv": 1, "FullyConnected": -1}


@pattern("Conv")
def conv(graph: Rewriter, operation: Operation) -> Replacement:
    if not is_float(operation.outputs[0]):
        return None
    return graph.op("FusedConv", *operation.inputs, conv=dict(operation.attributes))


@pattern("MatMul")
def matmul(graph: Rewriter, operation: Operation) -> Replacement:
    x, w = operation.operands
    return graph.op("FullyConnected", x, w) if is_float(x) and w.type.rank == 2 and x.type.rank > 1 else None


@pattern("Gemm")
def gemm(graph: Rewriter, operation: Operation) -> Replacement:
    a, b, *addend = operation.operands
    attributes = operation.attributes
    if not is_float(a) or (addend and attributes["beta"] != 1) or (a.type.rank, b.type.rank) != (2, 2):
        return None
    if addend and (
        addend[0].type.rank > 2 or not addend[0].is_constant or 1 in operation.outputs[0].type.shape[1:]
    ):
        return None  # Gemm's addend may not widen the result, where Add's would.
    if addend and per_channel(addend[0], operation.outputs[0], -1) is None:
        return None
    y = graph.op(
        "FullyConnected",
        _transposed(graph, a, (1, 0)) if attributes["transA"] else a,
        _transposed(graph, b, (1, 0)) if attributes["transB"] else b,
    )
    if attributes["alpha"] != 1:
        y = graph.op("Mul", y, attributes["alpha"])
    return graph.op("Add", y, addend[0]) if addend else y


def _transposed(graph: Rewriter, operand: Operand, order: tuple[int, ...]) -> Operand:
    if operand.type.value is None:
        return graph.op("Transpose", operand, perm=order)
    value = operand.type.value
    return graph.constant(value.reshape((1,) * (len(order) - value.ndim) + value.shape).transpose(order))


def _unfinished(graph: Rewriter, operand: Operand, *others: str) -> Operation | None:
    """The product that makes an operand, if only one operation reads it and it has no activation yet."""
    producer = graph.sole_producer(operand, *_CHANNEL_AXIS, *others)
    return producer if producer and producer.attributes["activation"] is None else None


@pattern("Mul", "Add")
def affine(graph: Rewriter, operation: Operation) -> Replacement:
    for x, constant in either_way(operation):
        producer = _unfinished(graph, x)
        if producer is None or (value := per_channel(constant, x, _CHANNEL_AXIS[producer.type])) is None:
            continue
        weights, bias = producer.operands[_WEIGHTS], producer.input(_BIAS)
        if bias and not bias.is_constant:
            continue
        if operation.type == "Add":
            return graph.redo(producer, {_BIAS: value + bias.type.contents if bias else value})
        # In a narrower float, scaled weights may overflow or vanish where the scaled result would not.
        is_safe = value.itemsize >= 4 and np.isfinite(value).all()
        if weights.is_constant and not producer.input(_RESIDUAL) and is_safe:
            shape = (-1,) + (1,) * (weights.type.rank - 1) if producer.type == "FusedConv" else (-1,)
            scaled = weights.type.contents * value.reshape(shape)
            return graph.redo(producer, {_WEIGHTS: scaled, _BIAS: bias and bias.type.contents * value})
    return None


@pattern("Add")
def residual(graph: Rewriter, addition: Operation) -> Replacement:
    # The later of two products takes the other's result, so that neither has to wait.
    for x, other in sorted(either_way(addition), key=lambda pair: -graph.position(pair[0])):
        producer = _unfinished(graph, x)
        if producer and not producer.input(_RESIDUAL) and x.type.shape == other.type.shape:
            return graph.redo(producer, {_RESIDUAL: other})
    return None


@pattern(*ACTIVATIONS)
def activation(graph: Rewriter, operation: Operation) -> Replacement:
    x, *others = operation.inputs
    producer = x and _unfinished(graph, x, "ScaledMatMul")
    if not x or not producer or any(other and scalar(other) is None for other in others):
        return None
    if not keeps_shape(operation, x):
        return None
    fused = Activation(operation.type, dict(operation.attributes), tuple(map(scalar, others)))
    return graph.redo(producer, activation=fused)


@pattern("Add", "Mul", *ACTIVATIONS)
def through_transpose(graph: Rewriter, operation: Operation) -> Replacement:
    """Channels-last models transpose after each convolution. Move what follows to before that."""
    for x in operation.operands:
        transpose = graph.sole_producer(x, "Transpose")
        source = transpose and _unfinished(graph, transpose.operands[0])
        if not transpose or not source or source.type != "FusedConv" or not keeps_shape(operation, x):
            continue
        if any(not other.is_constant and other.type.rank != x.type.rank for other in operation.operands):
            continue
        order = permutation(transpose)
        back = tuple(np.argsort(order).tolist())
        inputs = {
            index: transpose.operands[0] if other is x else _transposed(graph, other, back)
            for index, other in enumerate(operation.inputs)
            if other is not None and other.type.rank > 0
        }
        return graph.op("Transpose", graph.redo(operation, inputs), perm=order)
    return None


@pattern("Reshape")
def through_reshape(graph: Rewriter, reshape: Operation) -> Replacement:
    """Some exporters flatten rows around a product. Reshape its input instead, which is as free."""
    source, shape = graph.sole_producer(reshape.operands[0], "FullyConnected"), reshape.outputs[0].type.shape
    if (
        not source
        or source.input(_RESIDUAL)
        or len(shape) < 2
        or shape[-1] != source.outputs[0].type.shape[-1]
    ):
        return None
    rows = source.operands[0]
    sizes = graph.dimensions((*shape[:-1], rows.type.shape[-1]))
    return sizes and graph.redo(source, {0: graph.op("Reshape", rows, sizes, allowzero=1)})


EPILOGUE_FUSIONS = (conv, matmul, gemm, affine, residual, activation, through_transpose, through_reshape)
