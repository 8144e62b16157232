"""Pooling. Maxima and sums over a box are separable, so each spatial axis is reduced in turn."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, product
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import float_dtype, indexed_dtype, number_dtype, promote
from dataflow_rt.ops.folding import fold
from dataflow_rt.ops.parameters import read_ints, read_sizes
from dataflow_rt.ops.reductions import spread_gradient
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import BatchAxes, leading_axis, require_choice, require_shape
from dataflow_rt.ops.windows import Window, pad_for, patches, resolve_window, spatial_sizes
from dataflow_rt.ops.working import CACHED_BLOCK, blocks

# From this many taps along an axis, one reduction over whole windows beats a pass for each tap.
_LONG_KERNEL = 32


def _window(
    x: TensorType,
    auto_pad: str,
    ceil_mode: int,
    dilations: Sequence[int] | None,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Window:
    return resolve_window(
        spatial_sizes(x.shape),
        kernel_shape or (),
        auto_pad=auto_pad,
        strides=strides,
        dilations=dilations,
        pads=pads,
        ceil_mode=ceil_mode,
    )


def _pool_shapes(
    x: TensorType,
    *,
    auto_pad: str,
    ceil_mode: int,
    dilations: Sequence[int] | None,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
    storage_order: int | None = None,
) -> list[Shape]:
    shape = x.shape[:2] + _window(x, auto_pad, ceil_mode, dilations, kernel_shape, pads, strides).output
    if storage_order is None:
        return [shape]
    require_choice("storage_order", storage_order, 0, 1)
    return [shape, shape]


def _pool_flops(x: TensorType, *, kernel_shape: Sequence[int]) -> int:
    return math.prod(kernel_shape)


def _reduce_windows(xp: Namespace, x: Array, window: Window, fill: float, reduction: str) -> Array:
    """The "max" or "sum" of each window."""
    y = xp.empty(x.shape[:2] + window.output, x.dtype)
    if not y.size:
        return y
    combine: Callable[..., Array] = xp.maximum if reduction == "max" else xp.add
    planes = x.reshape(math.prod(x.shape[:2]), *x.shape[2:])
    pooled = y.reshape(len(planes), *window.output)
    for block in blocks(xp, len(planes), planes[0].size, 2 * CACHED_BLOCK):
        part = pad_for(xp, planes[block], window, fill)
        if max(window.kernel) >= _LONG_KERNEL:
            part = getattr(patches(xp, part, window), reduction)(axis=tuple(range(1, part.ndim)))
        else:
            for axis in range(len(window.kernel)):
                part = reduce(
                    combine, (part[(slice(None),) * (axis + 1) + (tap,)] for tap in window.tap_slices(axis))
                )
        pooled[block] = part
    return y


def _indices_of_maxima(xp: Namespace, x: Array, maxima: Array, window: Window, storage_order: int) -> Array:
    """Where each window's first maximum lies in the flattened input."""
    plane = math.prod(x.shape[2:])
    positions = xp.arange(plane, dtype=np.int64).reshape(x.shape[2:], order="F" if storage_order else "C")
    positions, padded = pad_for(xp, positions, window, -1), pad_for(xp, x, window)
    indices = xp.zeros(maxima.shape, np.int64)
    for tap in reversed(list(window.taps())):
        values = padded[(..., *tap)]
        found = ((values == maxima) | (values != values)) & (positions[tap] >= 0)
        indices = xp.where(found, positions[tap], indices)
    starts = xp.arange(math.prod(x.shape[:2]), dtype=np.int64) * plane
    return indices + starts.reshape(x.shape[:2] + (1,) * len(window.kernel))


def _max_pool_rows(axes: BatchAxes, x: TensorType, *, output_count: int) -> bool:
    # Indices count from the start of the whole batch.
    return axes[0] == 0 and output_count == 1


@operator(
    "MaxPool",
    shape=_pool_shapes,
    dtype=lambda x: [number_dtype(x), np.int64],
    rows=_max_pool_rows,
    flops=_pool_flops,
)
def max_pool(
    xp: Namespace,
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
    output_count: int = 1,
) -> Array:
    window = _window(x, auto_pad, ceil_mode, dilations, kernel_shape, pads, strides)
    values, lowest = (x, np.iinfo(x.dtype).min) if x.dtype.kind in "iu" else (promote(x), -math.inf)
    maxima = _reduce_windows(xp, values, window, lowest, "max")
    y = maxima.astype(x.dtype, copy=False)
    return y if output_count == 1 else (y, _indices_of_maxima(xp, values, maxima, window, storage_order))


def window_counts(window: Window, spatial: Sequence[int], count_include_pad: int) -> np.ndarray:
    """How many elements each window averages.

    The standard's reference counts what `ceil_mode` adds past the padding as padding too. PyTorch does
    not, and its exports rely on that. So the reference is followed only in dilated pools, which
    PyTorch does not have.
    """
    dilated = max(window.dilations) > 1
    counts = np.ones((), np.int64)
    for axis, size in enumerate(spatial):
        before, after = window.pads_before[axis], window.pads_after[axis]
        padded = window.reach[axis] if dilated else before + size + after
        low, high = (0, padded) if count_include_pad else (before, before + size)
        starts = np.arange(window.output[axis]) * window.strides[axis]
        first, end = (
            np.clip(-((starts - edge) // window.dilations[axis]), 0, window.kernel[axis])
            for edge in (low, high)
        )
        counts = np.multiply.outer(counts, end - first)
    return np.maximum(counts, 1)


@operator("AveragePool", shape=_pool_shapes, dtype=float_dtype, rows=leading_axis, flops=_pool_flops)
def average_pool(
    xp: Namespace,
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = _window(x, auto_pad, ceil_mode, dilations, kernel_shape, pads, strides)
    y = _reduce_windows(xp, promote(x), window, 0, "sum")
    y /= xp.asarray(window_counts(window, x.shape[2:], count_include_pad), y.dtype)
    return y.astype(x.dtype, copy=False)


def _lp_dtype(x: TensorType, *, p: int) -> np.dtype | None:
    if p <= 0:
        raise ValueError(f"p must be positive, and is {p}")
    return float_dtype(x)


@operator("LpPool", shape=_pool_shapes, dtype=_lp_dtype, rows=leading_axis, flops=_pool_flops)
def lp_pool(
    xp: Namespace,
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = _window(x, auto_pad, ceil_mode, dilations, kernel_shape, pads, strides)
    sums = _reduce_windows(xp, xp.abs(promote(x)) ** p, window, 0, "sum")
    return (sums ** (1 / p)).astype(x.dtype, copy=False)


def _global_shape(x: TensorType) -> Shape:
    if len(x.shape) < 2:
        raise ValueError(f"the input must have a batch and channels, and has shape {x.shape}")
    return x.shape[:2] + (1,) * (len(x.shape) - 2)


def _global_flops(x: TensorType) -> Dim:
    return product(x.shape[2:])


def _planes(x: Array) -> Array:
    return promote(x).reshape(*x.shape[:2], math.prod(x.shape[2:]))


@operator("GlobalAveragePool", shape=_global_shape, dtype=float_dtype, rows=leading_axis, flops=_global_flops)
def global_average_pool(xp: Namespace, x: Array) -> Array:
    shape, planes = _global_shape(x), _planes(x)
    # A product with ones is quick in either memory order, and on short planes.
    sums = xp.matmul(planes, xp.ones(planes.shape[2], planes.dtype))
    return (sums / planes.shape[2]).reshape(shape).astype(x.dtype, copy=False)


@operator("GlobalMaxPool", shape=_global_shape, rows=leading_axis, flops=_global_flops)
def global_max_pool(xp: Namespace, x: Array) -> Array:
    shape = _global_shape(x)
    return _planes(x).max(axis=2).reshape(shape).astype(x.dtype, copy=False)


@operator("GlobalLpPool", shape=_global_shape, dtype=_lp_dtype, rows=leading_axis, flops=_global_flops)
def global_lp_pool(xp: Namespace, x: Array, *, p: int = 2) -> Array:
    shape = _global_shape(x)
    return ((xp.abs(_planes(x)) ** p).sum(axis=2) ** (1 / p)).reshape(shape).astype(x.dtype, copy=False)


def pool_window(shape: Shape, pool: Mapping[str, Any]) -> Window:
    """The window of a pool with these attributes, over an input of this shape."""
    names = ("auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides")
    return _window(TensorType(None, shape), *(pool[name] for name in names))


def _unpooled_shape(
    g: TensorType, x: TensorType, y: TensorType | None = None, *, pool: Mapping[str, Any]
) -> Shape:
    for name, pooled in ("the gradient", g), ("the result", y):
        require_shape(name, pooled, x.shape[:2] + pool_window(x.shape, pool).output)
    return x.shape


@operator("MaxPoolGradient", shape=_unpooled_shape, dtype=float_dtype, flops=lambda *_: 4)
def max_pool_gradient(xp: Namespace, g: Array, x: Array, y: Array, *, pool: Mapping[str, Any]) -> Array:
    """Each window's gradient goes to its first maximum."""
    window = pool_window(x.shape, pool)
    padded, waiting = pad_for(xp, x, window, -math.inf), xp.ones(y.shape, bool)
    columns = xp.empty((*y.shape[:2], math.prod(window.kernel), *window.output), g.dtype)
    for index, tap in enumerate(window.taps()):
        wins = waiting & (padded[(..., *tap)] == y)
        columns[:, :, index] = xp.where(wins, g, xp.zeros((), g.dtype))
        waiting ^= wins
    return fold(xp, columns, window, x.shape[2:])


def _spread_shape(g: TensorType, shape: TensorType, *, pool: Mapping[str, Any]) -> Shape:
    return _unpooled_shape(g, TensorType(None, tuple(read_sizes(shape))), pool=pool)


@operator("AveragePoolGradient", shape=_spread_shape, dtype=indexed_dtype, flops=lambda *_: 4)
def average_pool_gradient(xp: Namespace, g: Array, shape: Array, *, pool: Mapping[str, Any]) -> Array:
    sizes = tuple(read_ints(shape))
    window = pool_window(sizes, pool)
    shares = g / xp.asarray(window_counts(window, sizes[2:], pool["count_include_pad"]), g.dtype)
    columns = xp.broadcast_to(shares[:, :, None], (*g.shape[:2], math.prod(window.kernel), *window.output))
    return fold(xp, columns, window, sizes[2:])


@gradient("MaxPool")
def _max_pool_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return op("MaxPoolGradient", g, x, op.y, pool=dict(op.forward.attributes))


@gradient("AveragePool")
def _average_pool_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return op("AveragePoolGradient", g, op.sizes(x), pool=dict(op.forward.attributes))


@gradient("GlobalAveragePool", "GlobalMaxPool")
def _global_pool_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    kind = "ReduceMax" if op.forward.type == "GlobalMaxPool" else "ReduceMean"
    return spread_gradient(op, kind, g, x, op.y, np.arange(2, x.type.rank))
