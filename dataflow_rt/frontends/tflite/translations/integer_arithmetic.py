"""Elementwise operators and reductions on bytes. A function of one byte becomes a table."""

from __future__ import annotations

import numpy as np

from dataflow_rt.frontends.tflite.node import ACTIVATIONS, Node, Translated, translates
from dataflow_rt.frontends.tflite.quantized import in_bytes, ratio, scale_of, storage_of, zero_of
from dataflow_rt.frontends.tflite.translations.arithmetic import keeps_axes
from dataflow_rt.ir.dims import Sym, product
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.fixed_point import requantize, shift_rounding, split_multipliers
from dataflow_rt.ops.integer_arithmetic import every_byte
from dataflow_rt.ops.rules import normalize_axis

_INT16 = (-(2**15), 2**15 - 1)


def _all_in_bytes(node: Node) -> bool:
    return in_bytes(*map(node.tensor, range(len(node.inputs))), node.result)


def _centred_bytes(node: Node) -> np.ndarray:
    return every_byte(node.tensor(0).dtype).astype(np.int64) - zero_of(node.tensor(0))


def _rescaled_bytes(node: Node, factor: float = 1) -> np.ndarray:
    """The table that takes the first input, times a factor, to the output's scale."""
    source, target = scale_of(node.tensor(0)), scale_of(node.result)
    multiplier = source / target if node.kind == "QUANTIZE" else ratio(source, abs(factor), over=target)
    storage = storage_of(node.result, "twice", ACTIVATIONS.get(node.kind))
    return requantize(np, _centred_bytes(node) * (-1 if factor < 0 else 1), multiplier, storage)


@translates("QUANTIZE", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", stored=True)
def rescale(node: Node) -> Translated:
    return node.op("Lookup", node.inputs[0], _rescaled_bytes(node)) if _all_in_bytes(node) else None


@translates("LEAKY_RELU", stored=True)
def leaky_relu(node: Node) -> Translated:
    if not _all_in_bytes(node):
        return None
    table = np.where(
        _centred_bytes(node) < 0, _rescaled_bytes(node, node.option("alpha")), _rescaled_bytes(node)
    )
    return node.op("Lookup", node.inputs[0], table)


@translates("HARD_SWISH", stored=True)
def hard_swish(node: Node) -> Translated:
    """x * relu6(x + 3) / 6, in TFLite's steps of 16 bits."""
    if not _all_in_bytes(node):
        return None
    fine_scale = scale_of(node.tensor(0)) / 128
    mantissas, (shift, gate_shift) = split_multipliers(
        [ratio(fine_scale, over=scale_of(node.result)), ratio(fine_scale, over=3 / 32768)]
    )
    if shift > 0:
        return None
    multiplier, gate_multiplier = np.minimum((mantissas + 2**15) >> 16, _INT16[1])
    x = _centred_bytes(node) << 7
    gate = (np.clip(x << max(gate_shift - 1, 0), *_INT16) * gate_multiplier + 2**14) >> 15
    gate = np.clip(gate * 2, *_INT16) if gate_shift > 0 else shift_rounding(gate, -gate_shift)
    y = np.trunc(((gate + 2**15) >> 1) * ((x * multiplier + 2**14) >> 15) / 2**15).astype(np.int64)
    return node.op(
        "Lookup", node.inputs[0], storage_of(node.result, "twice").store(np, shift_rounding(y, -shift))
    )


@translates("ADD", "SUB", stored=True)
def add(node: Node) -> Translated:
    if not _all_in_bytes(node):
        return None
    tensors = node.tensor(0), node.tensor(1)
    return node.op(
        "QuantizedAdd",
        *node.inputs,
        zero_points=tuple(map(zero_of, tensors)),
        scales=tuple(map(scale_of, (*tensors, node.result))),
        storage=storage_of(node.result, "twice", node.activation),
        subtract=node.kind == "SUB",
    )


@translates("MUL", stored=True)
def multiply(node: Node) -> Operand | None:
    if not _all_in_bytes(node):
        return None
    tensors = node.tensor(0), node.tensor(1)
    return node.op(
        "QuantizedMul",
        *node.inputs,
        zero_points=tuple(map(zero_of, tensors)),
        multiplier=ratio(*map(scale_of, tensors), over=scale_of(node.result)),
        storage=storage_of(node.result, "twice", node.activation),
    )


@translates("PRELU", stored=True)
def parametric_relu(node: Node) -> Translated:
    if not _all_in_bytes(node) or node.tensor(1).quantization.axis is not None:  # type: ignore[union-attr]
        return None
    x = node.inputs[0]
    negative = node.op("Less", x, zero_of(node.tensor(0)))
    return node.op("Where", negative, multiply(node), node.op("Lookup", x, _rescaled_bytes(node)))


@translates("MEAN", "SUM", stored=True)
def total(node: Node) -> Translated:
    x = node.inputs[0]
    if not in_bytes(node.tensor(0), node.result) or node.inputs[1].type.value is None:
        return None
    axes = sorted({normalize_axis(axis, x.type.rank) for axis in node.ints(1)})
    count = product(x.type.shape[axis] for axis in axes) if node.kind == "MEAN" else 1
    if isinstance(count, Sym) or not axes:
        return None
    # The count divides the mantissa, which first gains as many bits as it will lose.
    mantissa, exponent = map(int, split_multipliers(scale_of(node.tensor(0)) / scale_of(node.result)))
    gain = min(count.bit_length() - 1, 32, 31 + exponent)
    y = node.op(
        "QuantizedSum",
        x,
        axes=axes,
        zero_point=zero_of(node.tensor(0)),
        multiplier=((mantissa << gain) // count, exponent - gain),
        storage=storage_of(node.result, "twice"),
    )
    return y if keeps_axes(node) else node.op("Squeeze", y, axes)
