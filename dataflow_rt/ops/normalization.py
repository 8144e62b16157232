"""Normalisations. Variances are taken around the mean, so a large offset costs no precision."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.convolution import check_groups, per_channel
from dataflow_rt.ops.elements import float_dtype, promote, promoting
from dataflow_rt.ops.parameters import distinct_axes
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import (
    BatchAxes,
    across_axis,
    leading_axis,
    normalize_axis,
    require_broadcast,
    require_choice,
    require_shape,
    rows_line_up,
    same_shape_along,
)
from dataflow_rt.ops.working import around_axis, blocks, map_blocks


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
    return rows.astype(np.float64) if stash_type == np.float64 else promote(rows)


def _scale_and_shift(y: Array, scale: Array, bias: Array, dtype: np.dtype) -> Array:
    """Finish a normalised array, which is overwritten."""
    y *= promote(scale)
    if bias is not None:
        y += promote(bias)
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
    float_dtype(scale, bias)
    return [float_dtype(x), *[float_dtype(mean, variance)] * 2]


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
    values, running = promote(x), []
    if training_mode:
        others = tuple(axis for axis in range(x.ndim) if axis != 1)
        count = math.prod(x.shape[axis] for axis in others)
        batch_mean = values.sum(axis=others).reshape(mean.shape) / count
        values = values - per_channel(batch_mean, x.ndim)
        batch_variance = (values * values).sum(axis=others).reshape(mean.shape) / count
        for old, new in (mean, batch_mean), (variance, batch_variance):
            running.append((promote(old) * momentum + new * (1 - momentum)).astype(old.dtype))
        mean, variance = xp.zeros_like(batch_mean), batch_variance
    factor = promote(scale) / xp.sqrt(promote(variance) + epsilon)
    y = values * per_channel(factor.astype(values.dtype), x.ndim)
    y += per_channel(promote(bias) - promote(mean) * factor, x.ndim)
    return y.astype(x.dtype, copy=False), *running


def _layer_shapes(
    x: TensorType, scale: TensorType, bias: TensorType | None = None, *, axis: int
) -> list[Shape]:
    axis = normalize_axis(axis, len(x.shape))
    require_broadcast("the scale", scale, x.shape)
    require_broadcast("the bias", bias, x.shape)
    statistics = x.shape[:axis] + (1,) * (len(x.shape) - axis)
    return [x.shape, statistics, statistics]


def _layer_dtypes(*inputs: TensorType | None, stash_type: np.dtype | None) -> list[np.dtype | None]:
    return [float_dtype(*inputs), *[np.dtype(np.float32 if stash_type is None else stash_type)] * 2]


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


def _rms_dtype(x: TensorType, scale: TensorType) -> np.dtype | None:
    float_dtype(x)
    return float_dtype(scale)


def _rms_shape(x: TensorType, scale: TensorType, *, axis: int) -> Shape:
    return _layer_shapes(x, scale, axis=axis)[0]


@operator("RMSNormalization", shape=_rms_shape, dtype=_rms_dtype, rows=_layer_rows, flops=lambda *_: 4)
def rms_normalization(
    xp: Namespace,
    x: Array,
    scale: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype | None = None,
) -> Array:
    _rms_shape(x, scale, axis=axis)
    rows = _as_rows(x, axis, stash_type)
    y = rows * (1 / xp.sqrt(_mean_square(xp, rows) + epsilon))
    return _scale_and_shift(y.reshape(x.shape), scale, None, scale.dtype)


def _channels(x: TensorType) -> Dim:
    if len(x.shape) < 2:
        raise ValueError(f"the input must have a batch and channels, and has shape {x.shape}")
    return x.shape[1]


def _group_shape(x: TensorType, scale: TensorType, bias: TensorType, *, num_groups: int = 1) -> Shape:
    check_groups("channels", _channels(x), num_groups)
    require_shape("the scale", scale, x.shape[1:2])
    require_shape("the bias", bias, x.shape[1:2])
    return x.shape


@operator("GroupNormalization", shape=_group_shape, dtype=float_dtype, rows=leading_axis, flops=lambda *_: 8)
def group_normalization(
    xp: Namespace,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: np.dtype | None = None,
) -> Array:
    _group_shape(x, scale, bias, num_groups=num_groups)
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    y = _standardize(xp, _as_rows(groups, 2, stash_type), epsilon)[0].reshape(x.shape)
    return _scale_and_shift(y, per_channel(scale, x.ndim), per_channel(bias, x.ndim), x.dtype)


@operator(
    "InstanceNormalization", shape=_group_shape, dtype=float_dtype, rows=leading_axis, flops=lambda *_: 8
)
def instance_normalization(
    xp: Namespace, x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5
) -> Array:
    return group_normalization(xp, x, scale, bias, num_groups=int(_channels(x)) or 1, epsilon=epsilon)


@operator("ChannelMoments", shape=lambda x: [x.shape[:2]] * 2, dtype=float_dtype, rows=leading_axis)
def channel_moments(xp: Namespace, x: Array) -> tuple[Array, Array]:
    """The mean and the variance of each channel of each image. Only the compiler emits it."""
    rows = promote(x).reshape(math.prod(x.shape[:2]), math.prod(x.shape[2:]))
    mean = rows.sum(axis=1, keepdims=True) / rows.shape[1]
    mean, variance = (s.reshape(x.shape[:2]).astype(x.dtype) for s in (mean, _mean_square(xp, rows - mean)))
    return mean, variance


def _lrn_shape(x: TensorType, *, size: int) -> Shape:
    _channels(x)
    if size < 1:
        raise ValueError(f"size must be positive, and is {size}")
    return x.shape


@operator("LRN", shape=_lrn_shape, dtype=float_dtype, rows=leading_axis, flops=lambda x, *, size: size + 16)
def local_response_normalization(
    xp: Namespace, x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    def normalized(block: Array) -> Array:
        block = promote(block)
        squares = block * block
        sums = squares.copy()
        for shift in range(1, min(size // 2 + 1, block.shape[1])):
            sums[:, :-shift] += squares[:, shift:]
            if 2 * shift < size:
                sums[:, shift:] += squares[:, :-shift]
        return block * (sums * (alpha / size) + bias) ** -beta

    _lrn_shape(x, size=size)
    return map_blocks(xp, normalized, x.dtype, x)


def _lp_dtype(x: TensorType, *, p: int) -> np.dtype | None:
    require_choice("p", p, 1, 2)
    return float_dtype(x)


@operator("LpNormalization", shape=same_shape_along, dtype=_lp_dtype, rows=across_axis)
def lp_normalization(xp: Namespace, x: Array, *, axis: int = -1, p: int = 2) -> Array:
    def normalized(block: Array) -> Array:
        block = promote(block)
        sums = (xp.abs(block) if p == 1 else block * block).sum(axis=1, keepdims=True)
        return block / xp.where(sums == 0, math.inf, sums if p == 1 else xp.sqrt(sums))

    return map_blocks(xp, normalized, x.dtype, around_axis(x, normalize_axis(axis, x.ndim))).reshape(x.shape)


def _reduced_axes(x: TensorType, axes: Sequence[int] | None) -> tuple[int, ...]:
    return distinct_axes((0, 2, 3) if axes is None else axes or range(len(x.shape)), len(x.shape))


def _mean_variance_shape(x: TensorType, *, axes: Sequence[int] | None) -> Shape:
    _reduced_axes(x, axes)
    return x.shape


def _mean_variance_rows(batch: BatchAxes, x: TensorType, *, axes: Sequence[int] | None) -> bool:
    return batch[0] not in _reduced_axes(x, axes)


@operator(
    "MeanVarianceNormalization", shape=_mean_variance_shape, dtype=float_dtype, rows=_mean_variance_rows
)
@promoting
def mean_variance_normalization(
    xp: Namespace, x: Array, *, axes: Sequence[int] | None = None, epsilon: float = 1e-9
) -> Array:
    axes = _reduced_axes(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    centred = x - x.sum(axis=axes, keepdims=True) / count
    return centred / (xp.sqrt((centred * centred).sum(axis=axes, keepdims=True) / count) + epsilon)


def per_channel_operand(op: Backward, values: Operand, rank: int) -> Operand:
    return op("Reshape", values, [-1, *[1] * (rank - 2)])


@gradient("BatchNormalization", inputs=3)
def _batch_gradient(
    op: Backward,
    g: Operand,
    x: Operand,
    scale: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    *,
    epsilon: float,
    training_mode: int,
) -> Gradients:
    if training_mode:
        raise ValueError("it has one only with frozen statistics; export the model in evaluation mode")
    deviation, rank = op("Sqrt", op("Add", variance, epsilon)), x.type.rank
    centred = op("Sub", x, per_channel_operand(op, mean, rank))
    return (
        op("Mul", g, per_channel_operand(op, op("Div", scale, deviation), rank)),
        op("Div", op.summed_per_channel(op("Mul", g, centred)), deviation),
        op.summed_per_channel(g),
    )


def _through_standardizing(
    op: Backward, g: Operand, x: Operand, axes: list[int], epsilon: float, centres: bool = True
) -> tuple[Operand, Operand]:
    """The gradient of x from that of its standardised values, and those values, which are made again."""

    def mean(values: Operand) -> Operand:
        return op("ReduceMean", values, axes)

    centred = op("Sub", x, mean(x)) if centres else x
    inverse = op("Reciprocal", op("Sqrt", op("Add", mean(op("Mul", centred, centred)), epsilon)))
    standard = op("Mul", centred, inverse)
    rest = op("Sub", g, op("Mul", standard, mean(op("Mul", g, standard))))
    return op("Mul", op("Sub", rest, mean(g)) if centres else rest, inverse), standard


@gradient("LayerNormalization", "RMSNormalization")
def _layer_gradient(
    op: Backward,
    g: Operand,
    x: Operand,
    scale: Operand,
    bias: Operand | None = None,
    *,
    axis: int,
    epsilon: float,
) -> Gradients:
    axes = list(range(normalize_axis(axis, x.type.rank), x.type.rank))
    centres = op.forward.type == "LayerNormalization"
    of_x, standard = _through_standardizing(op, op("Mul", g, scale), x, axes, epsilon, centres)
    return of_x, op.summed(op("Mul", g, standard), scale), bias and op.summed(g, bias)


@gradient("GroupNormalization", "InstanceNormalization")
def _group_gradient(
    op: Backward,
    g: Operand,
    x: Operand,
    scale: Operand,
    bias: Operand,
    *,
    epsilon: float,
    num_groups: int = 0,
) -> Gradients:
    scaled = op("Mul", g, per_channel_operand(op, scale, x.type.rank))
    groups = (op("Reshape", each, [0, num_groups, -1]) for each in (scaled, x))
    of_x, standard = (
        op.reshaped(each, x) for each in _through_standardizing(op, next(groups), next(groups), [2], epsilon)
    )
    return of_x, op.summed_per_channel(op("Mul", g, standard)), op.summed_per_channel(g)


@gradient("LpNormalization")
def _lp_gradient(op: Backward, g: Operand, x: Operand, *, axis: int, p: int) -> Gradients:
    norm = op(f"ReduceL{p}", x, [axis])
    along = op("Mul", op("Sign", x) if p == 1 else op.y, op("ReduceSum", op("Mul", g, op.y), [axis]))
    return op("Gate", op("Div", op("Sub", g, along), norm), norm)
