"""Brings ONNX's ways of writing a quantised layer to the integer layers that TFLite's become."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.ops.fixed_point import Storage
from dataflow_rt.ops.integer_arithmetic import every_byte, is_byte
from dataflow_rt.ops.registry import find_operator, run_operation
from dataflow_rt.passes.matching import either_way, keeps_shape, per_channel
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern

_BIAS, _RESIDUAL = 6, 7
_KEEP_VALUES = ("Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class _Stored:
    """Bytes, with constant float32 scales and zero points: one of each, or a vector along `axis`."""

    values: Operand
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None


def _constant(graph: Rewriter, operand: Operand | None) -> np.ndarray | None:
    """Exporters may leave weights as floats that pass through a QuantizeLinear."""
    producer = graph.producer(operand, "QuantizeLinear", "DequantizeLinear", "Cast", "Identity")
    if operand is None or operand.type.value is not None or producer is None:
        return None if operand is None else operand.type.value
    values = [_constant(graph, x) for x in producer.inputs]
    if any(x is not None and value is None for x, value in zip(producer.inputs, values, strict=True)):
        return None
    return run_operation(producer, np, values, {})[0]


def _stored(
    graph: Rewriter, values: Operand, parameters: Sequence[Operand | None], axis: int
) -> _Stored | None:
    scale, zero_point = (_constant(graph, x) for x in parameters)
    if parameters[1] is None and values.type.dtype is not None:
        zero_point = np.zeros((), values.type.dtype)
    if scale is None or zero_point is None or not is_byte(values.type.dtype) or scale.dtype != np.float32:
        return None
    if max(scale.ndim, zero_point.ndim) > 1 or not (np.isfinite(scale) & (scale > 0)).all():
        return None
    if scale.size == zero_point.size == 1:
        return _Stored(values, scale.reshape(()), zero_point.reshape(()), None)
    return _Stored(values, scale, zero_point, axis % values.type.rank)


def _converted(graph: Rewriter, conversion: Operation | None) -> _Stored | None:
    """The bytes of a QuantizeLinear or a DequantizeLinear whose other side is float32."""
    if conversion is None or conversion.attributes["block_size"] or conversion.attributes.get("precision"):
        return None
    values, reals = conversion.operands[0], conversion.outputs[0]
    if conversion.type == "QuantizeLinear":
        values, reals = reals, values
    if reals.type.dtype != np.float32:
        return None
    return _stored(graph, values, (conversion.input(1), conversion.input(2)), conversion.attributes["axis"])


def _dequantized(graph: Rewriter, operand: Operand | None) -> _Stored | None:
    return _converted(graph, graph.producer(operand, "DequantizeLinear"))


def _storage(y: _Stored) -> Storage:
    return Storage.whole_range(y.zero_point.dtype, int(y.zero_point), "even")


def _layer(
    graph: Rewriter, x: _Stored, w: _Stored, bias: Any, y: _Stored, storage: Storage, conv: Any = None
) -> Operand | None:
    rank = w.values.type.rank
    if (
        x.axis is not None
        or w.axis not in (None, 0 if conv else rank - 1)
        or min(rank, x.values.type.rank) < 2
    ):
        return None
    inputs = x.values, w.values, x.zero_point, w.zero_point, bias, np.asarray(x.scale * w.scale / y.scale)
    if conv:
        return graph.op("QuantizedConv", *inputs, conv=dict(conv), storage=storage)
    return graph.op("QuantizedMatMul", *inputs, storage=storage)


@pattern("QLinearConv", "QLinearMatMul")
def linear_operator(graph: Rewriter, operation: Operation) -> Replacement:
    inputs, conv = operation.operands, operation.attributes if operation.type == "QLinearConv" else None
    x = _stored(graph, inputs[0], inputs[1:3], 0)
    w = _stored(graph, inputs[3], inputs[4:6], 0 if conv else -1)
    y = _stored(graph, operation.outputs[0], inputs[6:8], 0)
    if not x or not w or not y or y.axis is not None:
        return None
    return _layer(graph, x, w, operation.input(8) or np.zeros((), np.int32), y, _storage(y), conv)


def _integer_bias(graph: Rewriter, bias: Operand | None, unit: np.ndarray) -> np.ndarray | None:
    """The bias in units of the sums, if it is whole numbers of them."""
    if bias is None:
        return np.zeros((), np.int32)
    if (value := _constant(graph, bias)) is None or value.ndim > 1:
        return None
    steps = value.astype(np.float64) / unit
    whole = np.rint(steps)
    is_whole = np.allclose(steps, whole, rtol=1e-6, atol=1e-3) and (abs(whole) < _LARGEST_BIAS).all()
    return whole.astype(np.int32) if is_whole else None


@pattern("QuantizeLinear")
def product_between_conversions(graph: Rewriter, quantize: Operation) -> Replacement:
    y, source = _converted(graph, quantize), graph.sole_producer(quantize.operands[0])
    if not y or not source or y.axis is not None:
        return None
    storage = _storage(y)
    if source.type in ("Relu", "Clip"):
        given = [
            (0, np.inf)[i] if source.type == "Relu" else _constant(graph, source.input(i + 1)) for i in (0, 1)
        ]
        if any(limit is None or np.ndim(limit) for limit in given):
            return None
        low, high = storage.store(np, np.rint(np.array(given, np.float32) / y.scale)).tolist()
        storage, source = replace(storage, low=low, high=high), graph.sole_producer(source.operands[0])
    if not source or source.type not in ("Conv", "MatMul", "Gemm"):
        return None
    x, w = (_dequantized(graph, side) for side in source.operands[:2])
    if not x or not w or x.axis is not None:
        return None
    if source.type == "Gemm":
        attributes = source.attributes
        if attributes["transA"] or attributes["alpha"] != 1 or attributes["beta"] != 1:
            return None
        if attributes["transB"]:
            w = replace(
                w, values=graph.op("Transpose", w.values), axis=None if w.axis is None else 1 - w.axis
            )
    if w.axis not in (None, 0 if source.type == "Conv" else w.values.type.rank - 1):
        return None
    if (bias := _integer_bias(graph, source.input(2), x.scale * w.scale)) is None:
        return None
    return _layer(graph, x, w, bias, y, storage, source.attributes if source.type == "Conv" else None)


@pattern("QuantizeLinear")
def moved_between_conversions(graph: Rewriter, quantize: Operation) -> Replacement:
    """Moving or choosing among values needs no floats, if both conversions are the same."""
    source = graph.sole_producer(quantize.operands[0], *_KEEP_VALUES)
    x, y = source and _dequantized(graph, source.operands[0]), _converted(graph, quantize)
    if not source or not x or not y or len(source.outputs) > 1 or (x.axis, y.axis) != (None, None):
        return None
    is_same = (x.scale, x.zero_point, x.zero_point.dtype) == (y.scale, y.zero_point, y.zero_point.dtype)
    return graph.redo(source, {0: x.values}) if is_same else None


@pattern("QuantizeLinear", "Quantize")
def function_of_a_byte(graph: Rewriter, quantize: Operation) -> Replacement:
    """Elementwise operators between two conversions are run once, on every byte, to make a table."""
    if not is_byte(quantize.outputs[0].type.dtype):
        return None
    chain = [quantize]
    while chain[0].type != "DequantizeLinear":
        varying = {x for x in chain[0].operands if x.type.value is None or x.type.value.size != 1}
        source = graph.producer(varying.pop()) if len(varying) == 1 else None
        if source is None or not keeps_shape(chain[0], source.outputs[0]):
            return None
        if source.type != "DequantizeLinear" and not find_operator(source.type).elementwise:
            return None
        chain.insert(0, source)
    x = _converted(graph, chain[0])
    if (
        not x
        or x.axis is not None
        or x.values.is_constant
        or any(find_operator(step.type).random for step in chain)
    ):
        return None
    table = run_operation(chain[0], np, [every_byte(x.zero_point.dtype), x.scale, x.zero_point], {})[0]
    for step in chain[1:]:
        inputs = [y and (table if y.type.value is None else y.type.value.reshape(())) for y in step.inputs]
        (table,) = run_operation(step, np, inputs, {})
    return graph.op("Lookup", x.values, table)


@pattern("Mul")
def rescaled_sums(graph: Rewriter, product: Operation) -> Replacement:
    """Dynamic quantisation: Cast(MatMulInteger) * (the input's scale * the weights' scales)."""
    for sums, scales in either_way(product):
        cast = graph.sole_producer(sums, "Cast")
        matmul = cast and graph.sole_producer(cast.operands[0], "MatMulInteger")
        if not matmul or sums.type.dtype != np.float32 or not keeps_shape(product, sums):
            continue
        x, w, x_zero, w_zero = (matmul.input(index) for index in range(4))
        if not x or not w or w.type.rank != 2 or x.type.rank < 2 or (x_zero and x_zero.type.rank):
            continue
        for x_scale, w_scale in either_way(graph.producer(scales, "Mul")):
            if x_scale.type.rank == 0 and (columns := per_channel(w_scale, sums, -1)) is not None:
                zeros = x_zero or np.zeros((), x.type.dtype), w_zero or np.zeros((), w.type.dtype)
                return graph.op("ScaledMatMul", x, w, *zeros, x_scale, columns, np.zeros((), np.float32))
    return None


@pattern("Add")
def addend(graph: Rewriter, addition: Operation) -> Replacement:
    for x, other in sorted(either_way(addition), key=lambda pair: -graph.position(pair[0])):
        producer = graph.sole_producer(x, "ScaledMatMul")
        if not producer or producer.attributes["activation"] or producer.input(_RESIDUAL):
            continue
        if (bias := per_channel(other, x, -1)) is not None:
            return graph.redo(producer, {_BIAS: bias + producer.operands[_BIAS].type.contents})
        if x.type.shape == other.type.shape:
            return graph.redo(producer, {_RESIDUAL: other})
    return None


# These come before folding, which would turn dequantised weights into floats.
CONVERSION_FUSIONS = (linear_operator, product_between_conversions, moved_between_conversions)
QUANTIZED_FUSIONS = (function_of_a_byte, rescaled_sums, addend)
