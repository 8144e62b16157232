"""Quantised operators. Weights in blocks of a few bits are restored to floats once, at load."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.frontends.onnx.tensors import unpack_bits
from dataflow_rt.frontends.onnx.translations.microsoft.attention import MASKED, attend_to_projections
from dataflow_rt.frontends.onnx.translations.microsoft.expansion import DOMAIN, expands, plus, refuse, times
from dataflow_rt.frontends.onnx.translations.microsoft.layers import embed_and_normalize
from dataflow_rt.frontends.onnx.translations.older_opsets import over_all_later_axes
from dataflow_rt.ir.builder import constant_operand
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.rules import require_choice

# What the four bits of bitsandbytes' FP4 and NF4 stand for, in units of a block's largest magnitude.
_FP4 = np.outer([1, -1], [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]).ravel()
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


@translates(f"{DOMAIN}.QuantizeLinear", f"{DOMAIN}.DequantizeLinear")
def standard_in_all_but_name(node: Node) -> Translated:
    return replace(node, type=node.type.removeprefix(f"{DOMAIN}."))


def _scaled(node: Node, integers: Operand, a_scale: Operand, b_scale: Operand) -> Operand:
    return node.op("Mul", node.op("CastLike", integers, a_scale), node.op("Mul", a_scale, b_scale))


@expands("MatMulIntegerToFloat")
def matmul_to_float(
    node: Node,
    a: Operand,
    b: Operand,
    a_scale: Operand,
    b_scale: Operand,
    a_zero: Operand | None = None,
    b_zero: Operand | None = None,
    bias: Operand | None = None,
) -> Operand:
    return plus(node, _scaled(node, node.op("MatMulInteger", a, b, a_zero, b_zero), a_scale, b_scale), bias)


@expands("DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node,
    a: Operand,
    b: Operand,
    b_scale: Operand,
    b_zero: Operand | None = None,
    bias: Operand | None = None,
) -> Translated:
    a, a_scale, a_zero = node.ops(3, "DynamicQuantizeLinear", a)
    return matmul_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@expands("QAttention")
def quantized_attention(
    node: Node,
    x: Operand,
    weights: Operand,
    bias: Operand,
    x_scale: Operand,
    weight_scale: Operand,
    mask: Operand | None = None,
    x_zero: Operand | None = None,
    weight_zero: Operand | None = None,
    past: Operand | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Translated:
    projections: Any = matmul_to_float(node, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attend_to_projections(node, projections, mask, past, None)


@expands("QEmbedLayerNormalization")
def quantized_embedding(node: Node, ids: Operand, *_: Operand, epsilon: float = 1e-12) -> Translated:
    """Five tables and the mask follow the two lists of ids; then come the tables' scales and zero points."""
    tables = [
        node.input(at) and node.op("DequantizeLinear", *map(node.input, (at, at + 6, at + 11)))
        for at in range(2, 7)
    ]
    return embed_and_normalize(node, ids, node.input(1), *tables, node.input(7), epsilon=epsilon)


@expands("QGemm")
def quantized_gemm(
    node: Node,
    a: Operand,
    a_scale: Operand,
    a_zero: Operand,
    b: Operand,
    b_scale: Operand,
    b_zero: Operand,
    c: Operand | None = None,
    y_scale: Operand | None = None,
    y_zero: Operand | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Translated:
    a, b = (node.op("Transpose", x) if swap else x for x, swap in ((a, transA), (b, transB)))
    integers = plus(node, node.op("MatMulInteger", a, b, a_zero, b_zero), c)
    y = _scaled(node, integers, times(node, a_scale, alpha), b_scale)
    return node.op("QuantizeLinear", y, y_scale, y_zero) if y_scale else y


def _real_inputs(node: Node, first: int, count: int) -> list[Operand]:
    """Inputs come in threes: a tensor, its scale and its zero point."""
    starts = range(first, first + 3 * count, 3)
    return [node.op("DequantizeLinear", *map(node.input, range(start, start + 3))) for start in starts]


def _quantized(node: Node, y: Operand, scale_at: int, like: Operand) -> Operand:
    scale, zero = node.input(scale_at), node.input(scale_at + 1)
    return node.op("QuantizeLinear", y, scale, zero or node.op("CastLike", 0, like))


@expands("QLinearAdd", "QLinearMul")
def quantized_arithmetic(node: Node, a: Operand, *_: Operand) -> Translated:
    return _quantized(node, node.op(node.type.partition("QLinear")[2], *_real_inputs(node, 0, 2)), 6, a)


@expands("QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool")
def quantized_unary(
    node: Node, x: Operand, *_: Operand, channels_last: int = 0, **attributes: Any
) -> Translated:
    (real,) = _real_inputs(node, 0, 1)
    if channels_last:
        real = node.op("Transpose", real, perm=(0, x.type.rank - 1, *range(1, x.type.rank - 1)))
    y = node.op(node.type.partition("QLinear")[2], real, **attributes)
    if channels_last:
        y = node.op("Transpose", y, perm=(0, *range(2, x.type.rank), 1))
    return _quantized(node, y, 3, x)


@expands("QLinearSoftmax")
def quantized_softmax(node: Node, x: Operand, *_: Operand, opset: int, axis: int = -1) -> Translated:
    softmax: Any = replace(node, type="Softmax", attributes={"axis": axis}).taking(*_real_inputs(node, 0, 1))
    if opset < 13:
        softmax = over_all_later_axes(softmax)
    return _quantized(node, softmax.emit()[0] if isinstance(softmax, Node) else softmax, 3, x)


@expands("QLinearConcat")
def quantized_concat(node: Node, scale: Operand, zero: Operand, *parts: Operand, axis: int) -> Translated:
    joined = node.op("Concat", *_real_inputs(node, 2, -(-len(parts) // 3)), axis=axis)
    return node.op("QuantizeLinear", joined, scale, zero)


@expands("QLinearWhere")
def quantized_where(node: Node, condition: Operand, x: Operand, *_: Operand) -> Translated:
    return _quantized(node, node.op("Where", condition, *_real_inputs(node, 1, 2)), 7, x)


def _stored(weight: Operand) -> np.ndarray:
    if weight.type.value is None:
        raise ValueError(f"{weight.name!r} must be an initializer")
    return weight.type.value


def _unpack_rows(packed: np.ndarray, bits: int) -> np.ndarray:
    if bits not in (2, 4, 8) or packed.dtype != np.uint8:
        raise ValueError(f"it needs fields of 2, 4 or 8 bits in uint8, and has {bits} bits in {packed.dtype}")
    return unpack_bits(packed.reshape(-1), bits).reshape(*packed.shape[:-1], -1)


def _restore(levels: np.ndarray, scales: np.ndarray, zeros: Any, block_size: int) -> np.ndarray:
    """Blocks lie along the last axis, and the last may be short."""
    length = levels.shape[-1]
    if block_size < 1 or scales.shape != (*levels.shape[:-1], -(-length // block_size)):
        raise ValueError(
            f"scales of shape {scales.shape} do not fit {levels.shape} in blocks of {block_size}"
        )
    block_of = np.arange(length) // block_size
    real = levels.astype(np.float32)
    real -= zeros if isinstance(zeros, int) else zeros[..., block_of].astype(np.float32)
    real *= scales[..., block_of]
    return real.astype(scales.dtype, copy=False)


@expands("MatMulNBits")
def matmul_n_bits(
    node: Node,
    a: Operand,
    b: Operand,
    scales: Operand,
    zero_points: Operand | None = None,
    g_idx: Operand | None = None,
    bias: Operand | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Translated:
    """`accuracy_level` only allows less precision than this."""
    refuse(g_idx=g_idx, weight_prepacked=weight_prepacked)
    levels = _unpack_rows(_stored(b).reshape(N, -1), bits)[:, :K]
    zeros: Any = _stored(zero_points).reshape(N, -1) if zero_points else 1 << bits - 1
    if zero_points and zeros.dtype == np.uint8:
        zeros = _unpack_rows(zeros, bits)
    weights = _restore(levels, _stored(scales).reshape(N, -1), zeros, block_size)
    return plus(node, node.op("MatMul", a, constant_operand(weights.T, b.name)), bias)


@expands("MatMulBnb4")
def matmul_four_bit_floats(
    node: Node,
    a: Operand,
    b: Operand,
    scales: Operand,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Translated:
    """Blocks run on from row to row, and each byte's high bits come first."""
    require_choice("quant_type", quant_type, 0, 1)
    codes = _unpack_rows(_stored(b).reshape(-1, 1), 4)[:, ::-1].ravel()[: N * K]
    levels = np.array(_NF4 if quant_type else _FP4, np.float32)[codes]
    weights = _restore(levels, _stored(scales), 0, block_size).reshape(N, K)
    return node.op("MatMul", a, constant_operand(weights.T if transB else weights, b.name))


@expands("GatherBlockQuantized")
def gather_quantized(
    node: Node,
    data: Operand,
    indices: Operand,
    scales: Operand,
    zero_points: Operand | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Translated:
    is_packed = _stored(data).dtype == np.uint8

    def along_blocks(weight: Operand, unpack: bool) -> np.ndarray:
        return np.moveaxis(
            _unpack_rows(_stored(weight), bits) if unpack else _stored(weight), quantize_axis, -1
        )

    zeros = along_blocks(zero_points, is_packed) if zero_points else is_packed << bits - 1
    table = _restore(along_blocks(data, is_packed), along_blocks(scales, False), zeros, block_size)
    table = np.ascontiguousarray(np.moveaxis(table, -1, quantize_axis))
    return node.op("Gather", constant_operand(table, data.name), indices, axis=gather_axis)
