"""GroupQueryAttention: heads that share keys, over a cache whose rows are filled to different lengths."""

from __future__ import annotations

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated
from dataflow_rt.frontends.onnx.translations.microsoft.attention import (
    INT64,
    additive_mask,
    merge_heads,
    rotate,
    scaled_scores,
    split_heads,
)
from dataflow_rt.frontends.onnx.translations.microsoft.expansion import (
    cast_like,
    count_to,
    expands,
    refuse,
    reshape,
    size,
    times,
)
from dataflow_rt.ir.graph import Operand


@expands("GroupQueryAttention")
def group_query_attention(
    node: Node,
    q: Operand,
    k: Operand | None = None,
    v: Operand | None = None,
    past_key: Operand | None = None,
    past_value: Operand | None = None,
    last_positions: Operand | None = None,
    total_length: Operand | None = None,
    cos: Operand | None = None,
    sin: Operand | None = None,
    position_ids: Operand | None = None,
    attention_bias: Operand | None = None,
    head_sink: Operand | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> Translated:
    refuse(qk_output=qk_output, **{"causal=0": not causal})
    if kv_num_heads < 1 or num_heads % kv_num_heads:
        raise ValueError(f"num_heads ({num_heads}) must be a multiple of kv_num_heads ({kv_num_heads})")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if k is None or v is None:
        q, k, v = node.ops(3, "Split", split_heads(node, q, sum(counts)), counts, axis=1)
    else:
        q, k, v = (split_heads(node, x, count) for x, count in zip((q, k, v), counts, strict=True))

    total, ends = (
        node.op("Reshape", node.op("Cast", x, to=INT64), [-1]) for x in (total_length, last_positions)
    )
    length = size(node, q, 2)
    # A first prompt starts at 0 in every row, and is padded on the right.
    starts = node.op(
        "Where", node.op("Equal", length, total), 0, node.op("Sub", node.op("Add", ends, 1), length)
    )
    positions = node.op("Add", node.op("Unsqueeze", starts, [1]), count_to(node, length))
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        turns = _rotary_positions(node, positions, position_ids, total)
        q, k = (rotate(node, x, cos, sin, turns, rotary_interleaved) for x in (q, k))
    cache = [_appended(node, past, new, starts, total) for past, new in ((past_key, k), (past_value, v))]

    # The heads of a group get an axis of their own, over which their keys and values broadcast.
    groups = [kv_num_heads, num_heads // kv_num_heads]
    keys, values = (node.op("Unsqueeze", node.op("Slice", x, [0], total, [2]), [2]) for x in cache)
    scores = scaled_scores(node, _regroup(node, q, groups), keys, scale)
    if softcap:
        scores = times(node, node.op("Tanh", times(node, scores, 1 / softcap)), softcap)
    mask = additive_mask(node, _in_window(node, positions, keys, local_window_size), -np.inf, q)
    if attention_bias:
        bias = node.op("Slice", attention_bias, [0], total, [3])
        mask = node.op("Add", mask, _regroup(node, node.op("Expand", bias, [1, num_heads, 1, 1]), groups))
    scores = node.op("Add", scores, mask)
    if head_sink or smooth_softmax == 1:
        sink = node.op("Reshape", head_sink, [*groups, 1, 1]) if head_sink else cast_like(node, 0, q)
        weights = _softmax_with_sink(node, scores, sink)
    else:
        weights = node.op("Softmax", scores)
    output = node.op("MatMul", weights, values)
    output = reshape(node, output, size(node, output, 0), [num_heads], node.op("Shape", output, start=3))
    return merge_heads(node, output), *cache


def _rotary_positions(node: Node, positions: Operand, given: Operand | None, total: Operand) -> Operand:
    """Of the positions given for a first prompt, only the very first counts."""
    if given is None:
        return positions
    from_first = node.op("Add", positions, node.op("Slice", given, [0, 0], [1, 1]))
    return node.op("Where", node.op("Equal", size(node, positions, 1), total), from_first, given)


def _appended(node: Node, past: Operand | None, new: Operand, starts: Operand, total: Operand) -> Operand:
    """Each row's past, then what is new, then zeros. A cache that has room already does not grow."""
    past = past or node.op("Slice", new, [0], [0], [2])
    room = node.op("Sub", node.op("Max", total, size(node, past, 2)), size(node, past, 2))
    grown = node.op("Pad", past, node.op("Concat", [0], room, axis=0), None, [2])
    slots = node.op("Unsqueeze", count_to(node, size(node, grown, 2)), [1])
    filled = node.op("Less", slots, node.op("Unsqueeze", starts, [1, 2, 3]))
    return node.op(
        "TensorScatter", node.op("Where", filled, grown, cast_like(node, 0, new)), new, starts, axis=2
    )


def _regroup(node: Node, x: Operand, groups: list[int]) -> Operand:
    return reshape(node, x, size(node, x, 0), groups, node.op("Shape", x, start=2))


def _in_window(node: Node, positions: Operand, keys: Operand, window: int) -> Operand:
    age = node.op("Sub", node.op("Unsqueeze", positions, [1, 2, 4]), count_to(node, size(node, keys, 3)))
    allowed = node.op("GreaterOrEqual", age, 0)
    return node.op("And", allowed, node.op("Less", age, window)) if window > 0 else allowed


def _softmax_with_sink(node: Node, scores: Operand, sink: Operand) -> Operand:
    """The sink is one more score, whose share of the weight goes to no value."""
    column = node.op("Expand", sink, node.op("Concat", node.op("Shape", scores, end=4), [1], axis=0))
    return node.op("Slice", node.op("Softmax", node.op("Concat", scores, column, axis=4)), [0], [-1], [4])
