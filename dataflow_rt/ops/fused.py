"""Operators that passes make from several others. Each is defined by the ones that it replaces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dataflow_rt.ir.dims import Dim, Shape, differ
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import promote
from dataflow_rt.ops.registry import Namespace, find_operator, operator, output_shape
from dataflow_rt.ops.rules import BatchAxes, any_axis, broadcast_shape, broadcast_shapes, common_dtype


class Activation(NamedTuple):
    """An elementwise operator on one tensor. `parameters` are its other inputs, such as Clip's bounds."""

    operator: str
    attributes: Mapping[str, Any]
    parameters: tuple[float | None, ...] = ()


class ElementStep(NamedTuple):
    """One link of a chain. `sources` count through the chain's inputs, and then through earlier steps."""

    operator: str
    attributes: Mapping[str, Any]
    sources: tuple[int | None, ...]


def run_operator(xp: Namespace, name: str, *inputs: Array, **attributes: Any) -> Array:
    return find_operator(name).evaluate(xp, inputs, attributes, 1)[0]


def finish(xp: Namespace, y: Array, residual: Array, activation: Activation | None) -> Array:
    if residual is not None:
        y = y + residual
    if activation is None:
        return y
    parameters = [None if value is None else xp.asarray(value, y.dtype) for value in activation.parameters]
    return run_operator(xp, activation.operator, y, *parameters, **activation.attributes)


def with_residual(shape: Shape, residual: TensorType | None) -> Shape:
    if residual is not None and (residual.rank != len(shape) or any(map(differ, residual.shape, shape))):
        raise ValueError(f"the residual must have shape {shape}")
    return shape


def _parameters_are_shared(axes: BatchAxes) -> bool:
    """Weights and bias carry no batch, and a residual carries it where the input does."""
    return all(axis is None for axis in axes[1:3]) and all(axis == axes[0] for axis in axes[3:])


def _conv_shape(
    x: TensorType,
    w: TensorType,
    bias: TensorType | None = None,
    residual: TensorType | None = None,
    *,
    conv: Mapping[str, Any],
) -> Shape:
    return with_residual(output_shape("Conv", (x, w, bias), conv), residual)


@operator(
    "FusedConv",
    shape=_conv_shape,
    dtype=common_dtype,
    rows=lambda axes, *_: axes[0] == 0 and _parameters_are_shared(axes),
    flops=lambda x, w, *_: 2 * w.size // w.shape[0],
)
def fused_conv(
    xp: Namespace,
    x: Array,
    w: Array,
    bias: Array = None,
    residual: Array = None,
    *,
    conv: Mapping[str, Any],
    activation: Activation | None = None,
    dense_weights: bool = False,
) -> Array:
    """activation(Conv(x, w, bias) + residual), with Conv's attributes in `conv`."""
    return finish(xp, run_operator(xp, "Conv", x, w, bias, **conv), residual, activation)


def _fully_connected_shape(
    x: TensorType, w: TensorType, bias: TensorType | None = None, residual: TensorType | None = None
) -> Shape:
    if x.rank < 1 or w.rank != 2 or differ(x.shape[-1], w.shape[0]):
        raise ValueError("the input's last size must equal the first of a weight matrix")
    if bias is not None and (bias.rank != 1 or differ(bias.shape[0], w.shape[1])):
        raise ValueError(f"the bias must have shape ({w.shape[1]},)")
    return with_residual((*x.shape[:-1], w.shape[1]), residual)


def _fully_connected_dtype(x: TensorType, w: TensorType, *addends: TensorType | None) -> Any:
    """A product of 16-bit floats may be added to float32, and then gives that."""
    factors, sums = common_dtype(x, w), common_dtype(*addends)
    widens = factors is not None and "float16" in factors.name and sums == "float32"
    return sums if widens else common_dtype(x, w, *addends)


@operator(
    "FullyConnected",
    shape=_fully_connected_shape,
    dtype=_fully_connected_dtype,
    rows=lambda axes, x, *_: axes[0] not in (None, x.rank - 1) and _parameters_are_shared(axes),
    flops=lambda x, *_: 2 * x.shape[-1],
)
def fully_connected(
    xp: Namespace,
    x: Array,
    w: Array,
    bias: Array = None,
    residual: Array = None,
    *,
    activation: Activation | None = None,
    dense_weights: bool = False,
) -> Array:
    """activation(x @ w + bias + residual). `dense_weights` tells backends that w has no pattern of zeros."""
    y = run_operator(xp, "MatMul", x, w)
    return finish(xp, y if bias is None else y + bias, residual, activation)


def _attention_shape(q: TensorType, keys: TensorType, v: TensorType, mask: TensorType | None = None) -> Shape:
    if not q.rank == keys.rank == v.rank >= 2:
        raise ValueError("queries, keys and values must have one rank")
    if differ(q.shape[-1], keys.shape[-2]) or differ(keys.shape[-1], v.shape[-2]):
        raise ValueError("the sizes of queries, keys and values do not match")
    heads = broadcast_shapes(q.shape[:-2], keys.shape[:-2], v.shape[:-2], mask.shape[:-2] if mask else ())
    scores = (*heads, q.shape[-2], keys.shape[-1])
    if mask is not None:
        masked = broadcast_shapes(scores, mask.shape)
        if len(masked) != q.rank or any(map(differ, masked, scores)):
            raise ValueError(f"the mask must broadcast to {scores}")
    return (*heads, q.shape[-2], v.shape[-1])


def _attention_rows(axes: BatchAxes, q: TensorType, *others: TensorType) -> bool:
    return all(axis is None or axis < x.rank - 2 for axis, x in zip(axes, (q, *others), strict=True))


def _attention_flops(q: TensorType, keys: TensorType, v: TensorType, *_: TensorType) -> Dim:
    return 2 * keys.shape[-1] * (q.shape[-1] + v.shape[-1]) // (v.shape[-1] or 1)


@operator(
    "FusedAttention",
    shape=_attention_shape,
    dtype=lambda *inputs: common_dtype(*inputs[:3]),  # The mask may be wider.
    rows=_attention_rows,
    flops=_attention_flops,
)
def fused_attention(
    xp: Namespace,
    q: Array,
    keys: Array,
    v: Array,
    mask: Array = None,
    *,
    scale: float,
    nan_to_zero: bool = False,
) -> Array:
    """Softmax(scale * q @ keys + mask) @ v. `keys` is [..., depth, positions].

    With `nan_to_zero`, a row whose weights are NaN, as when every position is masked, attends to nothing.
    """
    # Promoted, since the scale may be all that keeps the scores within a narrow float's range.
    scores = run_operator(xp, "MatMul", promote(q), promote(keys)) * scale
    scores = scores if mask is None else scores + promote(mask)
    weights = run_operator(xp, "Softmax", scores).astype(v.dtype, copy=False)
    if nan_to_zero:
        weights = xp.where(xp.isnan(weights), xp.zeros((), weights.dtype), weights)
    return run_operator(xp, "MatMul", weights, v)


@operator(
    "Elementwise", shape=broadcast_shape, dtype=lambda *_, dtype: dtype, rows=any_axis, elementwise=True
)
def elementwise_chain(xp: Namespace, *inputs: Array, steps: Sequence[ElementStep], dtype: Any) -> Array:
    """The result of the last step."""
    values = list(inputs)
    for step in steps:
        sources = [None if source is None else values[source] for source in step.sources]
        values.append(run_operator(xp, step.operator, *sources, **step.attributes))
    return values[-1]
