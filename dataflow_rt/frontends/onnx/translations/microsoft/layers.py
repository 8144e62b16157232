"""Activations, normalisations, embeddings and products with something fused in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.frontends.onnx.translations.microsoft.expansion import (
    cast_like,
    checked,
    count_to,
    expands,
    plus,
    refuse,
    size,
    times,
)
from dataflow_rt.ir.graph import Operand

_EPSILON = 1e-12
# The attributes that each fused activation takes from the node's parameters, in order.
_ACTIVATIONS = {
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}


@expands("Gelu", "BiasGelu")
def gelu(node: Node, x: Operand, bias: Operand | None = None) -> Translated:
    return node.op("Gelu", plus(node, x, bias))


@expands("FastGelu")
def fast_gelu(node: Node, x: Operand, bias: Operand | None = None) -> Translated:
    return node.op("Gelu", plus(node, x, bias), approximate="tanh")


@expands("QuickGelu")
def quick_gelu(node: Node, x: Operand, *, alpha: float = 1.702) -> Translated:
    return node.op("Mul", x, node.op("Sigmoid", times(node, x, alpha)))


@translates("SimplifiedLayerNormalization")
@checked
def simplified_normalization(node: Node, x: Operand, scale: Operand, **attributes: Any) -> Translated:
    return node.op("RMSNormalization", x, scale, **attributes)


def _with_sum(node: Node, normalized: Operand, total: Operand) -> Translated:
    refuse(**{"a mean or variance output": any(node.outputs[1:3])})
    return normalized, None, None, total


@expands("SkipLayerNormalization")
def skip_normalization(
    node: Node,
    x: Operand,
    skip: Operand,
    gamma: Operand,
    beta: Operand | None = None,
    bias: Operand | None = None,
    *,
    epsilon: float = _EPSILON,
) -> Translated:
    total = plus(node, x, bias, skip)
    return _with_sum(node, node.op("LayerNormalization", total, gamma, beta, epsilon=epsilon), total)


@expands("SkipSimplifiedLayerNormalization")
def skip_simplified_normalization(
    node: Node,
    x: Operand,
    skip: Operand,
    gamma: Operand,
    bias: Operand | None = None,
    *,
    epsilon: float = _EPSILON,
) -> Translated:
    total = plus(node, x, bias, skip)
    return _with_sum(node, node.op("RMSNormalization", total, gamma, epsilon=epsilon), total)


@expands("EmbedLayerNormalization")
def embed_and_normalize(
    node: Node,
    ids: Operand,
    segment_ids: Operand | None = None,
    words: Operand | None = None,
    positions: Operand | None = None,
    segments: Operand | None = None,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    mask: Operand | None = None,
    position_ids: Operand | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> Translated:
    total = plus(
        node,
        node.op("Gather", words, ids),
        node.op("Gather", positions, position_ids or count_to(node, size(node, ids, 1))),
        segment_ids and node.op("Gather", segments, segment_ids),
    )
    if mask is None:
        lengths = node.op("Expand", np.int32(0), size(node, ids, 0))
    else:
        kept = node.op("Cast", node.op("Equal", mask, 1), to=np.dtype(np.int32))
        lengths = node.op("ReduceSum", kept, [1], keepdims=0)
    return node.op("LayerNormalization", total, gamma, beta, epsilon=epsilon), lengths, total


@expands("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    node: Node,
    a: Operand,
    b: Operand,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Translated:
    def arranged(x: Operand, swap: int, rows_come_first: int) -> Operand:
        if not (swap or rows_come_first) or x.type.rank < 2:
            return x
        order = list(range(x.type.rank))
        if rows_come_first:
            order.insert(-1, order.pop(0))
        return node.op("Transpose", x, perm=order[:-2] + order[-2:][:: -1 if swap else 1])

    product = node.op("MatMul", arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return times(node, product, alpha)


def _activate(node: Node, x: Operand, activation: str, parameters: Sequence[float]) -> Operand:
    if not activation:
        return x
    if activation == "Clip":
        return node.op("Clip", x, *(cast_like(node, bound, x) for bound in parameters))
    if activation not in _ACTIVATIONS:
        raise ValueError(f"the activation {activation!r} is not supported")
    return node.op(activation, x, **dict(zip(_ACTIVATIONS[activation], parameters, strict=False)))


@expands("FusedGemm")
def fused_gemm(
    node: Node, a: Operand, b: Operand, c: Operand | None = None, *, activation: str = "", **attributes: Any
) -> Translated:
    names = [f"activation_{name}" for name in _ACTIVATIONS.get(activation, ())]
    parameters = [attributes.pop(name) for name in names if name in attributes]
    return _activate(node, node.op("Gemm", a, b, c, **attributes), activation, parameters)


@expands("FusedConv")
def fused_conv(
    node: Node,
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    residual: Operand | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Translated:
    total = plus(node, node.op("Conv", x, w, bias, **attributes), residual)
    return _activate(node, total, activation, activation_params)
