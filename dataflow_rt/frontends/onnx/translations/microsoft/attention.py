"""Attention in onnxruntime's forms. Inside, tensors are [batch, heads, positions, depth]."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated
from dataflow_rt.frontends.onnx.translations.microsoft.expansion import (
    cast_like,
    count_to,
    expands,
    plus,
    refuse,
    reshape,
    size,
    times,
)
from dataflow_rt.ir.graph import Operand

INT64 = np.dtype(np.int64)
MASKED = -10000.0


def split_heads(node: Node, x: Operand, heads: int | Operand) -> Operand:
    count = [heads] if isinstance(heads, int) else heads
    x = reshape(node, x, node.op("Shape", x, end=2), count, node.op("Div", size(node, x, 2), count))
    return node.op("Transpose", x, perm=(0, 2, 1, 3))


def merge_heads(node: Node, x: Operand) -> Operand:
    x = node.op("Transpose", x, perm=(0, 2, 1, 3))
    return reshape(node, x, node.op("Shape", x, end=2), node.op("Mul", size(node, x, 2), size(node, x, 3)))


def scaled_scores(node: Node, q: Operand, k: Operand, scale: float) -> Operand:
    """A scale of 0 stands for the usual one."""
    axes = range(k.type.rank)
    scores = node.op("MatMul", q, node.op("Transpose", k, perm=(*axes[:-2], axes[-1], axes[-2])))
    if scale or isinstance(q.type.shape[-1], int):
        return times(node, scores, scale or int(q.type.shape[-1]) ** -0.5)
    return node.op("Div", scores, node.op("Sqrt", node.op("CastLike", size(node, q, -1), q)))


def additive_mask(node: Node, allowed: Operand, penalty: float, like: Operand) -> Operand:
    return node.op("Where", allowed, cast_like(node, 0, like), cast_like(node, penalty, like))


def _padding(node: Node, mask: Operand, q: Operand, k: Operand) -> Operand:
    """Which keys may be read, from a 0/1 mask, or from each row's end and then perhaps each row's start."""
    if mask.type.rank in (2, 3):
        return node.op("Unsqueeze", node.op("Greater", mask, 0), [1, 2][: 4 - mask.type.rank])
    if mask.type.rank != 1:
        raise ValueError(f"its mask must have rank 1, 2 or 3, and has rank {mask.type.rank}")
    batch, keys = size(node, q, 0), count_to(node, size(node, k, 2))
    if mask.type.shape[0] == q.type.shape[0]:  # Read in place, so that the rows are seen to be independent.
        return node.op("Less", keys, node.op("Unsqueeze", node.op("Cast", mask, to=INT64), [1, 2, 3]))
    # Zeros stand in for starts that are not given. Reshape refuses a mask of any other length.
    rest = node.op("Sub", node.op("Mul", batch, 2), size(node, mask, 0))
    zeros = node.op("Expand", 0, rest)
    bounds = reshape(
        node, node.op("Concat", node.op("Cast", mask, to=INT64), zeros, axis=0), [2], batch, [1, 1, 1]
    )
    ends, starts = (node.op("Gather", bounds, index) for index in (0, 1))
    return node.op("And", node.op("Less", keys, ends), node.op("GreaterOrEqual", keys, starts))


def _causal(node: Node, q: Operand, k: Operand, past: Operand | None) -> Operand:
    queries, keys = size(node, q, 2), size(node, k, 2)
    # onnxruntime lets a lone query read every key.
    offset = node.op("Where", node.op("Equal", queries, 1), keys, size(node, past, 2) if past else [0])
    last = node.op("Unsqueeze", node.op("Add", count_to(node, queries), offset), [1])
    return node.op("LessOrEqual", count_to(node, keys), last)


def attend(
    node: Node,
    qkv: Sequence[Operand],
    past: Sequence[Operand | None],
    mask: Operand | None,
    bias: Operand | None,
) -> tuple[Operand, Operand, Operand]:
    """The output, and the keys and values with their past."""
    q = qkv[0]
    k, v = (
        node.op("Concat", old, new, axis=2) if old else new for old, new in zip(past, qkv[1:], strict=True)
    )
    terms = [bias] if bias else []
    if mask:
        penalty = node.attributes.get("mask_filter_value", MASKED)
        terms.append(additive_mask(node, _padding(node, mask, q, k), penalty, q))
    if node.attributes.get("unidirectional"):
        terms.append(additive_mask(node, _causal(node, q, k, past[0]), -np.inf, q))
    scores = scaled_scores(node, q, k, node.attributes.get("scale", 0.0))
    weights = node.op("Softmax", plus(node, scores, plus(node, *terms) if terms else None))
    return merge_heads(node, node.op("MatMul", weights, v)), k, v


def attend_to_projections(
    node: Node, projections: Operand, mask: Operand | None, past: Operand | None, bias: Operand | None
) -> Translated:
    """Queries, keys and values lie side by side, and past keys and values are stacked."""
    sizes = node.attributes.get("qkv_hidden_sizes")
    parts = node.ops(3, "Split", projections, sizes and list(sizes), axis=2, num_outputs=None if sizes else 3)
    qkv = [split_heads(node, part, node.attributes["num_heads"]) for part in parts]
    output, *cache = attend(node, qkv, [past and node.op("Gather", past, i) for i in (0, 1)], mask, bias)
    if len(node.outputs) == 1:
        return output
    return output, node.op("Concat", *(node.op("Unsqueeze", x, [0]) for x in cache), axis=0)


@expands("Attention")
def attention(
    node: Node,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    past: Operand | None = None,
    attention_bias: Operand | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Translated:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    return attend_to_projections(
        node, plus(node, node.op("MatMul", x, weights), bias), mask, past, attention_bias
    )


@expands("MultiHeadAttention")
def multi_head_attention(
    node: Node,
    q: Operand,
    k: Operand | None = None,
    v: Operand | None = None,
    bias: Operand | None = None,
    mask: Operand | None = None,
    attention_bias: Operand | None = None,
    past_key: Operand | None = None,
    past_value: Operand | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Translated:
    if k is None or v is None:
        raise ValueError("packed queries, keys and values are not supported; export the model for the CPU")
    biases: Sequence[Operand | None] = [None] * 3
    if bias:
        width = size(node, q, 2)
        rest = node.op("Sub", size(node, bias, 0), node.op("Mul", width, 2))
        biases = node.ops(3, "Split", bias, node.op("Concat", width, width, rest, axis=0))
    # Keys and values of rank 4 come from a cache, and have their bias already.
    qkv = [
        x if x.type.rank == 4 else split_heads(node, plus(node, x, b), num_heads)
        for x, b in zip((q, k, v), biases, strict=True)
    ]
    return attend(node, qkv, [past_key, past_value], mask, attention_bias)


def rotate(
    node: Node, x: Operand, cos: Operand, sin: Operand, positions: Operand, interleaved: int
) -> Operand:
    """The tables' width says how much of each head turns."""
    turned = 2 * int(cos.type.shape[-1])
    positions = node.op("Expand", positions, node.op("Concat", size(node, x, 0), size(node, x, 2), axis=0))
    return node.op(
        "RotaryEmbedding", x, cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=turned
    )


@expands("RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Operand,
    positions: Operand,
    cos: Operand,
    sin: Operand,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Translated:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if rotary_embedding_dim:
        cos, sin = (node.op("Slice", table, [0], [rotary_embedding_dim // 2], [1]) for table in (cos, sin))
    if positions.type.rank < 2:  # The first position alone.
        positions = node.op("Add", positions, count_to(node, size(node, x, -2)))
    if x.type.rank == 4:
        return rotate(node, x, cos, sin, positions, interleaved)
    heads = num_heads or node.op("Div", size(node, x, 2), node.op("Mul", size(node, cos, 1), 2))
    return merge_heads(node, rotate(node, split_heads(node, x, heads), cos, sin, positions, interleaved))
