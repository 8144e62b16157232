"""The layers of linear-attention models, which carry a state of fixed size from call to call."""

from __future__ import annotations

import math

import numpy as np

from dataflow_rt.ir.dims import Dim, differ
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.activations import swish
from dataflow_rt.ops.attention import heads_shape
from dataflow_rt.ops.convolution import conv
from dataflow_rt.ops.elements import float_dtype, promote
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import batch_at, require_choice, require_rank, require_shape
from dataflow_rt.ops.windows import Sizes, check_kernel, per_axis


def _shapes(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    past: TensorType | None = None,
    decay: TensorType | None = None,
    beta: TensorType | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    v_num_heads: int,
) -> list[Sizes]:
    require_rank("the query", query, 3)
    batch, _, length, key_size = heads_shape("the query", query, q_num_heads)
    heads = v_num_heads or kv_num_heads
    value_size = heads_shape("the value", value, heads)[3]
    readers = v_num_heads or q_num_heads
    if kv_num_heads < 1 or readers % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ValueError(f"{q_num_heads} query, {kv_num_heads} key and {heads} value heads do not group")
    state = (heads, key_size, value_size)
    require_shape("the key", key, (batch, length, kv_num_heads * key_size))
    require_shape("the value", value, (batch, length, heads * value_size))
    require_shape("past_state", past, (batch, *state))
    for name, gate, other_width in ("decay", decay, heads * key_size), ("beta", beta, 1):
        if gate is not None:
            require_rank(name, gate, 3)
            require_shape(
                name, gate, (batch, length, other_width if differ(gate.shape[2], heads) else gate.shape[2])
            )
    return [(batch, length, readers * value_size), (batch, *state), (batch, length, *state)]


def _dtypes(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    past: TensorType | None = None,
    decay: TensorType | None = None,
    beta: TensorType | None = None,
    *,
    update_rule: str,
) -> list[np.dtype | None]:
    require_choice("update_rule", update_rule, "linear", "gated", "delta", "gated_delta")
    for name, gate, word in ("decay", decay, "gated"), ("beta", beta, "delta"):
        if (gate is None) == (word in update_rule):
            raise ValueError(f"the rule {update_rule!r} {'needs' if gate is None else 'takes no'} {name}")
    dtype = float_dtype(query, key, value, decay, beta)
    return [dtype, *[dtype if past is None else float_dtype(past)] * 2]


def _flops(query: TensorType, *_: TensorType | None, q_num_heads: int) -> Dim:
    return 7 * (query.shape[2] // q_num_heads)


@operator("LinearAttention", shape=_shapes, dtype=_dtypes, rows=batch_at(0, 0, 0, 0, 0, 0), flops=_flops)
def linear_attention(
    xp: Namespace,
    query: Array,
    key: Array,
    value: Array,
    past: Array = None,
    decay: Array = None,
    beta: Array = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    output_count: int = 1,
) -> tuple[Array, ...]:
    """Each head keeps a matrix, which every token decays, updates and reads."""
    counts = {"kv_num_heads": kv_num_heads, "q_num_heads": q_num_heads, "v_num_heads": v_num_heads}
    output_shape, state_shape, history_shape = _shapes(query, key, value, past, decay, beta, **counts)
    batch, length, heads, key_size, value_size = history_shape

    def per_head(x: Array, given_heads: int, *matrix: int) -> Array:
        """(batch, length, state heads, *matrix), with a head repeated for those that share it."""
        x = promote(x).reshape(batch, length, given_heads, *matrix)
        return x if given_heads == heads else xp.repeat(x, heads // given_heads, axis=2)

    sharing = q_num_heads // kv_num_heads
    q = per_head(query, kv_num_heads, sharing, key_size) * (scale or 1 / math.sqrt(key_size))
    k, v = per_head(key, kv_num_heads, 1, key_size), per_head(value, heads, 1, value_size)
    retained = None if decay is None else xp.exp(per_head(decay, heads, decay.shape[2] // heads, 1))
    rate = None if beta is None else per_head(beta, beta.shape[2], 1, 1)
    state = xp.zeros(state_shape, q.dtype) if past is None else past.astype(q.dtype)
    state_dtype = query.dtype if past is None else past.dtype
    y = xp.empty((batch, length, heads, sharing, value_size), query.dtype)
    history = xp.empty(history_shape, state_dtype) if output_count > 2 else None
    for time in range(length):
        if retained is not None:
            state *= retained[:, time]
        update = v[:, time] if rate is None else rate[:, time] * (v[:, time] - k[:, time] @ state)
        state += k[:, time].swapaxes(2, 3) * update
        y[:, time] = q[:, time] @ state
        if history is not None:
            history[:, time] = state
    return y.reshape(output_shape), state.astype(state_dtype, copy=False), history


def _causal_shapes(
    x: TensorType,
    w: TensorType,
    bias: TensorType | None = None,
    past: TensorType | None = None,
    *,
    dilation: int,
) -> list[Sizes]:
    require_rank("the input", x, 3)
    require_rank("the weight", w, 3)
    check_kernel(w.shape[2:], 1)
    per_axis("dilation", (dilation,), 1, 1)
    state = (*x.shape[:2], (w.shape[2] - 1) * dilation)
    require_shape("the weight", w, (x.shape[1], 1, w.shape[2]))
    require_shape("the bias", bias, x.shape[1:2])
    require_shape("past_state", past, state)
    return [x.shape, state]


def _causal_dtype(*inputs: TensorType | None, activation: str) -> np.dtype | None:
    require_choice("activation", activation, "none", "silu", "swish")
    return float_dtype(*inputs)


@operator("CausalConvWithState", shape=_causal_shapes, dtype=_causal_dtype, rows=batch_at(0, None, None, 0))
def causal_conv_with_state(
    xp: Namespace,
    x: Array,
    w: Array,
    bias: Array = None,
    past: Array = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    state = _causal_shapes(x, w, bias, past, dilation=dilation)[1]
    samples = xp.concatenate([xp.zeros(state, x.dtype) if past is None else past, x], axis=2)
    y = conv(xp, promote(samples), w, bias, dilations=(dilation,), group=len(w)) if x.size else x
    y = y if activation == "none" else swish(xp, y)
    return y.astype(x.dtype, copy=False), samples[:, :, x.shape[2] :]
