"""Normalisations. Variances are taken around the mean, so a large offset costs no precision."""

from __future__ import annotations

import math

import numpy as np

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.convolution import per_channel
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import (
    BatchAxes,
    common_dtype,
    leading_axis,
    normalize_axis,
    require_broadcast,
    require_shape,
    rows_line_up,
)
from dataflow_rt.ops.working import blocks, widen, working_dtype


def _mean_square(xp: Namespace, rows: Array) -> Array:
    return xp.matmul(rows[:, None, :], rows[:, :, None])[:, 0] / rows.shape[1]


def _standardize(xp: Namespace, rows: Array, epsilon: float) -> tuple[Array, Array, Array]:
    """A new matrix whose rows have mean 0 and variance 1, with their means and inverse deviations."""
    y = xp.empty(rows.shape, rows.dtype)
    mean, inverse = (xp.empty((len(rows), 1), rows.dtype) for _ in range(2))
    for block in blocks(xp, *rows.shape):
        mean[block] = rows[block].sum(axis=1, keepdims=True) / rows.shape[1]
        centred = xp.subtract(rows[block], mean[block], out=y[block])
        inverse[block] = 1 / xp.sqrt(_mean_square(xp, centred) + epsilon)
        centred *= inverse[block]
    return y, mean, inverse


def _as_rows(x: Array, axis: int, stash_type: np.dtype | None = None) -> Array:
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    return rows.astype(working_dtype(x.dtype, stash_type), copy=False)


def _scale_and_shift(y: Array, scale: Array, bias: Array, dtype: np.dtype) -> Array:
    """Finish a normalised array, which is overwritten."""
    y *= widen(scale)
    if bias is not None:
        y += widen(bias)
    return y.astype(dtype, copy=False)


def _batch_shapes(x: TensorType, *parameters: TensorType, training_mode: int) -> list[Shape]:
    if not x.shape:
        raise ValueError("the input must have a batch axis")
    channels = x.shape[1:2] or (1,)
    for name, parameter in zip(("scale", "B", "input_mean", "input_var"), parameters, strict=True):
        require_shape(name, parameter, channels)
    return [x.shape, channels, channels] if training_mode else [x.shape]


def _batch_dtypes(
    x: TensorType, scale: TensorType, bias: TensorType, mean: TensorType, variance: TensorType
) -> list[np.dtype | None]:
    common_dtype(scale, bias)
    return [x.dtype, *[common_dtype(mean, variance)] * 2]


def _batch_rows(axes: BatchAxes, *_: TensorType, training_mode: int) -> bool:
    return not training_mode and leading_axis(axes)


@operator("BatchNormalization", shape=_batch_shapes, dtype=_batch_dtypes, rows=_batch_rows)
def batch_normalization(
    xp: Namespace,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array:
    _batch_shapes(x, scale, bias, mean, variance, training_mode=training_mode)
    values, running = widen(x), []
    if training_mode:
        others = tuple(axis for axis in range(x.ndim) if axis != 1)
        count = math.prod(x.shape[axis] for axis in others)
        batch_mean = values.sum(axis=others).reshape(mean.shape) / count
        y = values - per_channel(batch_mean, x.ndim)
        batch_variance = (y * y).sum(axis=others).reshape(mean.shape) / count
        for old, new in (mean, batch_mean), (variance, batch_variance):
            running.append((widen(old) * momentum + new * (1 - momentum)).astype(old.dtype))
        variance = batch_variance
    else:
        y = values - per_channel(mean.astype(values.dtype), x.ndim)
    factor = widen(scale) / xp.sqrt(widen(variance) + epsilon)
    return _scale_and_shift(y, per_channel(factor, x.ndim), per_channel(bias, x.ndim), x.dtype), *running


def _layer_shapes(
    x: TensorType, scale: TensorType, bias: TensorType | None = None, *, axis: int
) -> list[Shape]:
    axis = normalize_axis(axis, len(x.shape))
    require_broadcast("the scale", scale, x.shape)
    require_broadcast("the bias", bias, x.shape)
    statistics = x.shape[:axis] + (1,) * (len(x.shape) - axis)
    return [x.shape, statistics, statistics]


def _layer_dtypes(*inputs: TensorType | None, stash_type: np.dtype | None) -> list[np.dtype | None]:
    return [common_dtype(*inputs), *[np.dtype(np.float32 if stash_type is None else stash_type)] * 2]


def _layer_rows(axes: BatchAxes, x: TensorType, *parameters: TensorType | None, axis: int) -> bool:
    if axes[0] is None or axes[0] >= normalize_axis(axis, x.rank):
        return False
    return rows_line_up(axes, (x, *parameters), x.rank - axes[0])


@operator(
    "LayerNormalization", shape=_layer_shapes, dtype=_layer_dtypes, rows=_layer_rows, flops=lambda *_: 8
)
def layer_normalization(
    xp: Namespace,
    x: Array,
    scale: Array,
    bias: Array = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype | None = None,
) -> Array:
    shape = _layer_shapes(x, scale, bias, axis=axis)[1]
    y, *statistics = _standardize(xp, _as_rows(x, axis, stash_type), epsilon)
    stashed = (s.reshape(shape).astype(np.float32 if stash_type is None else stash_type) for s in statistics)
    return _scale_and_shift(y.reshape(x.shape), scale, bias, x.dtype), *stashed
