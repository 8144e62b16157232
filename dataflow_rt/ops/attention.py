"""Scaled dot-product attention, and the rotary position embedding that feeds it."""

from __future__ import annotations

import math
from functools import reduce
from itertools import product

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, differ, is_nonnegative
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype, integer_dtype, promote
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import (
    BatchAxes,
    batch_at,
    require_broadcast,
    require_choice,
    require_indices,
    require_rank,
    require_shape,
    rows_line_up,
)
from dataflow_rt.ops.windows import Sizes
from dataflow_rt.ops.working import CACHED_BLOCK, blocks

# Scores held at once. Their full table grows with the square of the length.
_SCORE_BLOCK = 4 * CACHED_BLOCK


def heads_shape(name: str, x: TensorType, heads: int | None) -> Sizes:
    """(batch, heads, length, head size) of a tensor of that shape, or with heads packed in its last axis."""
    require_rank(name, x, 3, 4)
    if len(x.shape) == 4:
        return x.shape
    if not heads or heads < 1 or differ(x.shape[2] % heads, 0):
        raise ValueError(f"{name} needs a number of heads that divides {x.shape[2]}, and has {heads}")
    return x.shape[0], heads, x.shape[1], x.shape[2] // heads


def split_heads(x: Array, heads: int | None) -> Array:
    batch, heads, length, size = heads_shape("an input", x, heads)
    return x if x.ndim == 4 else x.reshape(batch, length, heads, size).swapaxes(1, 2)


def _attention_shapes(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    mask: TensorType | None = None,
    past_key: TensorType | None = None,
    past_value: TensorType | None = None,
    key_counts: TensorType | None = None,
    *,
    kv_num_heads: int | None,
    q_num_heads: int | None,
) -> list[Sizes]:
    batch, heads, queries, size = heads_shape("Q", q, q_num_heads)
    require_rank("K", k, len(q.shape))
    require_rank("V", v, len(q.shape))
    key, value = heads_shape("K", k, kv_num_heads), heads_shape("V", v, kv_num_heads)
    _, shared_heads, keys, _ = key
    require_shape("K, split into heads,", TensorType(None, key), (batch, shared_heads, keys, size))
    require_shape("V, split into heads,", TensorType(None, value), (batch, shared_heads, keys, value[3]))
    if shared_heads == 0 or differ(heads % shared_heads, 0):
        raise ValueError(f"{heads} query heads cannot share {shared_heads} key heads equally")
    if past_key is not None and past_value is not None and key_counts is None:
        require_rank("past_key", past_key, 4)
        require_shape("past_key", past_key, (batch, shared_heads, past_key.shape[2], size))
        require_shape("past_value", past_value, (batch, shared_heads, past_key.shape[2], value[3]))
        keys = keys + past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise ValueError("past_key and past_value go together, and without nonpad_kv_seqlen")
    require_shape("nonpad_kv_seqlen", key_counts, (batch,))
    if mask is not None and mask.shape:
        # A mask may stop short of the last keys, which are then hidden.
        covered = keys if is_nonnegative(mask.shape[-1] - keys - 1) else mask.shape[-1]
        require_broadcast("attn_mask", mask, (batch, heads, queries, covered))
    y = (batch, heads, queries, value[3]) if len(q.shape) == 4 else (batch, queries, heads * value[3])
    cache = (batch, shared_heads, keys)
    return [y, (*cache, size), (*cache, value[3]), (batch, heads, queries, keys)]


def _attention_dtypes(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    mask: TensorType | None = None,
    past_key: TensorType | None = None,
    past_value: TensorType | None = None,
    key_counts: TensorType | None = None,
    *,
    left_window_size: int,
    qk_matmul_output_mode: int,
    right_window_size: int,
) -> list[np.dtype | None]:
    require_choice("qk_matmul_output_mode", qk_matmul_output_mode, *range(4))
    if min(left_window_size, right_window_size) < -1:
        raise ValueError("a window size must be -1, for no bound, or more")
    integer_dtype(key_counts)
    dtype = float_dtype(q, k, past_key)
    return [dtype, dtype, float_dtype(v, past_value), dtype]


def _attention_rows(axes: BatchAxes, *inputs: TensorType | None) -> bool:
    mask_axis = axes[3] if len(inputs) > 3 else None
    scores = TensorType(None, (inputs[0].shape[0], 1, 1, 1)) if inputs[0] else None
    return batch_at(0, 0, 0, mask_axis, 0, 0, 0)(axes, *inputs) and rows_line_up(
        (0, mask_axis), (scores, *inputs[3:4]), 4
    )


def _attention_flops(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    mask: TensorType | None = None,
    past: TensorType | None = None,
    *_: TensorType | None,
) -> Dim:
    return 4 * (k.shape[-2] + (0 if past is None else past.shape[2]))


def _mask_bias(xp: Namespace, mask: Array, keys: int, dtype: np.dtype) -> Array:
    """A mask as numbers to add to the scores, with rank 4 and an entry for every key."""
    bias = (
        xp.where(mask, dtype.type(0), dtype.type(-math.inf))
        if mask.dtype == bool
        else mask.astype(dtype, copy=False)
    )
    if mask.ndim and mask.shape[-1] < keys:
        hidden = xp.full((*mask.shape[:-1], keys - mask.shape[-1]), -math.inf, dtype)
        bias = xp.concatenate([bias, hidden], axis=-1)
    return bias.reshape((1,) * (4 - bias.ndim) + bias.shape)


def _visible(
    xp: Namespace, queries: slice, keys: int, offset: Array, counts: Array, left: int, right: int
) -> Array:
    """Which keys each query may see by position alone, or None for all. A bound of -1 is no bound."""
    position, key = xp.arange(queries.start, queries.stop)[:, None] + offset, xp.arange(keys)
    conditions = [] if counts is None else [key < counts]
    if left >= 0:
        conditions.append(position - key <= left)
    if right >= 0:
        conditions.append(key - position <= right)
    return reduce(xp.logical_and, conditions) if conditions else None


def _exponentiate(xp: Namespace, scores: Array) -> Array:
    """Turn scores into unnormalised weights in place, and give their divisors. A hidden row stays 0."""
    top = scores.max(axis=-1, keepdims=True)
    scores -= xp.where(top == -math.inf, 0, top)
    xp.exp(scores, out=scores)
    # Any row that sees a key sums to at least 1.
    return xp.maximum(scores.sum(axis=-1, keepdims=True), 1)


@operator(
    "Attention",
    shape=_attention_shapes,
    dtype=_attention_dtypes,
    rows=_attention_rows,
    flops=_attention_flops,
)
def attention(
    xp: Namespace,
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    key_counts: Array = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: np.dtype | None = None,
    output_count: int = 1,
) -> tuple[Array, ...]:
    """The softmax runs in float32 or wider, whatever less `softmax_precision` would allow."""
    shapes = _attention_shapes(
        q, k, v, mask, past_key, past_value, key_counts, kv_num_heads=kv_num_heads, q_num_heads=q_num_heads
    )
    batch, heads, queries, keys = shapes[3]
    y = xp.zeros(shapes[0], q.dtype)
    kept = xp.empty(shapes[3], q.dtype) if output_count > 3 else None
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    offset, counts = keys - k.shape[2], None
    if past_key is not None:
        k, v = xp.concatenate([past_key, k], axis=2), xp.concatenate([past_value, v], axis=2)
    if key_counts is not None:
        require_indices("nonpad_kv_seqlen", key_counts, keys + 1)
        counts = xp.asarray(key_counts).reshape(batch, 1, 1, 1)
        offset = counts - queries
    if not math.prod(shapes[3]):
        return y, k, v, kept

    working = np.dtype(np.float64 if np.float64 in (q.dtype, v.dtype, softmax_precision) else np.float32)
    scale = 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale
    wide_keys, wide_values = k.astype(working, copy=False).swapaxes(2, 3), v.astype(working, copy=False)
    sharing, output = heads // k.shape[1], split_heads(y, heads)
    given = None if mask is None else _mask_bias(xp, mask, keys, working)
    for rows in blocks(xp, queries, sharing * keys, max(_SCORE_BLOCK, 64 * keys)):
        count = rows.stop - rows.start
        bias = given if given is None or given.shape[2] == 1 else given[:, :, rows]
        visible = _visible(
            xp, rows, keys, offset, counts, left_window_size, 0 if is_causal else right_window_size
        )
        if visible is not None:
            bias = xp.where(visible, working.type(0) if bias is None else bias, working.type(-math.inf))
        per_head = sharing * count * keys
        for images, shared in product(
            blocks(xp, batch, k.shape[1] * per_head, _SCORE_BLOCK),
            blocks(xp, k.shape[1], per_head, _SCORE_BLOCK),
        ):
            own = slice(shared.start * sharing, shared.stop * sharing)
            # The query heads that share a key head are stacked into one matrix.
            asked = q[images, own, rows].astype(working, copy=False) * scale
            stacked = (len(asked), shared.stop - shared.start, sharing * count)
            scores = xp.matmul(asked.reshape(*stacked, q.shape[3]), wide_keys[images, shared])
            scores = scores.reshape(*asked.shape[:3], keys)
            addend = None if bias is None else xp.broadcast_to(bias, (batch, heads, count, keys))[images, own]
            stage = None if kept is None else kept[images, own, rows]
            totals = _weigh(xp, scores, softcap, addend, stage, qk_matmul_output_mode)
            mixed = xp.matmul(scores.reshape(*stacked, keys), wide_values[images, shared])
            output[images, own, rows] = mixed.reshape(*asked.shape[:3], v.shape[3]) / totals
    return y, k, v, kept


def _weigh(xp: Namespace, scores: Array, softcap: float, bias: Array, kept: Array, kept_stage: int) -> Array:
    """Turn products into unnormalised weights in place, copy one stage to `kept`, and give the divisors."""

    def keep(stage: int) -> None:
        if kept is not None and stage == kept_stage:
            kept[...] = scores

    keep(0)
    if softcap:
        xp.multiply(xp.tanh(scores / softcap), softcap, out=scores)
    keep(1)
    if bias is not None:
        scores += bias
    keep(2)
    totals = _exponentiate(xp, scores)
    if kept is not None and kept_stage == 3:
        kept[...] = scores / totals
    return totals


def _rotary_shape(
    x: TensorType,
    cos: TensorType,
    sin: TensorType,
    positions: TensorType | None = None,
    *,
    num_heads: int | None,
    rotary_embedding_dim: int,
) -> Shape:
    batch, _, length, size = heads_shape("the input", x, num_heads)
    rotated = rotary_embedding_dim or size
    if rotary_embedding_dim < 0 or differ(rotated % 2, 0) or is_nonnegative(rotated - size - 1):
        raise ValueError(
            f"it rotates an even number of a head's {size} elements, and was asked for {rotated}"
        )
    require_rank("cos_cache", cos, 3 if positions is None else 2)
    require_shape("cos_cache", cos, (*cos.shape[:-1], rotated // 2))
    require_shape("sin_cache", sin, cos.shape)
    if positions is None:
        require_broadcast("cos_cache", cos, (batch, length, rotated // 2))
    else:
        require_rank("position_ids", positions, 2)
        require_broadcast("position_ids", positions, (batch, length))
    return x.shape


def _rotary_dtype(
    x: TensorType, cos: TensorType, sin: TensorType, positions: TensorType | None = None
) -> np.dtype | None:
    integer_dtype(positions)
    return float_dtype(x, cos, sin)


def _rotary_rows(
    axes: BatchAxes, x: TensorType, cos: TensorType, sin: TensorType, positions: TensorType | None = None
) -> bool:
    if axes[0] != 0:
        return False
    if positions is None:
        return rows_line_up(axes, (TensorType(None, x.shape[:3]), cos, sin), 3)
    return (
        axes[1] is None
        and axes[2] is None
        and rows_line_up((0, axes[3]), (TensorType(None, x.shape[:2]), positions), 2)
    )


@operator("RotaryEmbedding", shape=_rotary_shape, dtype=_rotary_dtype, rows=_rotary_rows)
def rotary_embedding(
    xp: Namespace,
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    _rotary_shape(x, cos, sin, positions, num_heads=num_heads, rotary_embedding_dim=rotary_embedding_dim)
    if positions is not None:
        require_indices("position_ids", positions, len(cos))
        cos, sin = cos[positions], sin[positions]
    y = xp.empty(x.shape, x.dtype)
    source, target = split_heads(x, num_heads), split_heads(y, num_heads)
    batch, heads, length, size = source.shape
    half = cos.shape[2]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    cos, sin = (xp.broadcast_to(promote(table)[:, None], (batch, 1, length, half)) for table in (cos, sin))
    target[..., 2 * half :] = source[..., 2 * half :]
    for images, times in product(blocks(xp, batch, heads * length * size), blocks(xp, length, heads * size)):
        block = (images, slice(None), times)
        a, b = promote(source[(*block, first)]), promote(source[(*block, second)])
        target[(*block, first)] = a * cos[block] - b * sin[block]
        target[(*block, second)] = a * sin[block] + b * cos[block]
    return y
