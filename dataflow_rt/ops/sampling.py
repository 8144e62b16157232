"""Operators that read images at fractional positions given by another tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import add, mul

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape
from dataflow_rt.ir.dims import product as dim_product
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.convolution import check_groups, conv_flops, convolution_window, per_channel
from dataflow_rt.ops.elements import float_dtype, integer_dtype, is_number, promote, promoting
from dataflow_rt.ops.interpolation import filter_taps
from dataflow_rt.ops.parameters import read_sizes
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import (
    BatchAxes,
    batch_at,
    leading_axis,
    require_choice,
    require_rank,
    require_shape,
)
from dataflow_rt.ops.windows import Sizes, Window, spatial_sizes
from dataflow_rt.ops.working import PRODUCT_BLOCK, blocks


def _pixels(xp: Namespace, x: Array, dtype: np.dtype) -> Array:
    """Images as a table with a row of channels for each pixel, and then a row of zeros for outside."""
    count = len(x) * math.prod(x.shape[2:])
    table = xp.empty((count + 1, x.shape[1]), dtype)
    table[:count].reshape(len(x), *x.shape[2:], x.shape[1])[...] = xp.moveaxis(x, 1, -1)
    table[count] = "" if table.dtype.hasobject else 0
    return table


def _reflect(xp: Namespace, positions: Array, low: float, high: float) -> Array:
    span = high - low
    return high - xp.abs((positions - low) % (2 * span) - span) if span else xp.full_like(positions, low)


def _sample(
    xp: Namespace,
    pixels: Array,
    sizes: Sequence[int],
    images: Array,
    coordinates: Sequence[Array],
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: int = 0,
) -> Array:
    """Channels, on a new last axis, at pixel coordinates in the numbered images. All of those broadcast."""
    outside, margin = len(pixels) - 1, 0 if align_corners else 0.5
    axes = []
    for axis, (positions, size) in enumerate(zip(coordinates, sizes, strict=True)):
        if padding == "reflection":
            positions = _reflect(xp, positions, -margin, size - 1 + margin)
        else:  # Nothing changes further out, where floats would run out of digits to tell taps apart.
            positions = xp.clip(positions, -3, size + 2)
        whole, weights = (
            (xp.rint(positions)[None], [1]) if mode == "nearest" else filter_taps(xp, positions, mode)
        )
        if padding == "reflection" and mode == "cubic":
            whole = _reflect(xp, whole, -margin, size - 1 + margin)
        # fmax and fmin also bring NaN inside.
        inside = xp.fmin(xp.fmax(whole, 0), size - 1)
        offsets = inside.astype(np.intp) * math.prod(sizes[axis + 1 :])
        if axis == 0:
            offsets = offsets + images * math.prod(sizes)
        if padding == "zeros":
            offsets = xp.where(inside == whole, offsets, outside)
        axes.append(zip(offsets, weights, strict=True))
    y = None
    for corner in product(*axes):
        offsets, weights = zip(*corner, strict=True)
        term = xp.take(pixels, xp.minimum(reduce(add, offsets), outside), axis=0)
        if mode != "nearest":
            term *= reduce(mul, weights)[..., None]
        y = term if y is None else xp.add(y, term, out=y)
    return y


def _grid_sample_shape(x: TensorType, grid: TensorType) -> Sizes:
    spatial = spatial_sizes(x.shape)
    require_rank("the grid", grid, len(x.shape))
    require_shape("the grid", grid, (x.shape[0], *grid.shape[1:-1], len(spatial)))
    if 0 in spatial:
        raise ValueError("it cannot sample an empty image")
    return x.shape[:2] + grid.shape[1:-1]


def _grid_sample_dtype(x: TensorType, grid: TensorType, *, mode: str, padding_mode: str) -> np.dtype | None:
    numeric = x.dtype is None or is_number(x.dtype)
    require_choice("mode", mode, *(("linear", "nearest", "cubic") if numeric else ("nearest",)))
    require_choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    float_dtype(grid)
    return x.dtype


def _grid_sample_flops(x: TensorType, grid: TensorType, *, mode: str) -> int:
    return 2 * {"nearest": 1, "linear": 2, "cubic": 4}[mode] ** (x.rank - 2)


@operator(
    "GridSample",
    shape=_grid_sample_shape,
    dtype=_grid_sample_dtype,
    rows=batch_at(0, 0),
    flops=_grid_sample_flops,
)
def grid_sample(
    xp: Namespace,
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    shape, sizes = _grid_sample_shape(x, grid), x.shape[2:]
    points = math.prod(shape[2:])
    grid = promote(grid).reshape(len(x), points, len(sizes))
    working = x.dtype if mode == "nearest" else np.result_type(promote(x[:0]).dtype, np.float32)
    y = xp.empty((*shape[:2], points), x.dtype)
    width = max(x.shape[1], 8)
    for images in blocks(xp, len(x), max(points, math.prod(sizes)) * width):
        pixels = _pixels(xp, x[images], working)
        numbers = xp.arange(images.stop - images.start)[:, None]
        for part in blocks(xp, points, width):
            # The grid lists the innermost axis first.
            units = [grid[images, part, -1 - axis] + 1 for axis in range(len(sizes))]
            coordinates = [
                unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
                for unit, size in zip(units, sizes, strict=True)
            ]
            samples = _sample(xp, pixels, sizes, numbers, coordinates, mode, padding_mode, align_corners)
            y[images, :, part] = samples.swapaxes(1, 2)
    return y.reshape(shape)


def _affine_grid_shape(theta: TensorType, size: TensorType) -> Shape:
    sizes = read_sizes(size)
    require_choice("the length of size", len(sizes), 4, 5)
    rank = len(sizes) - 2
    require_shape("theta", theta, (sizes[0], rank, rank + 1))
    return (theta.shape[0], *sizes[2:], rank)


def _affine_grid_dtype(theta: TensorType, size: TensorType) -> np.dtype | None:
    integer_dtype(size)
    return float_dtype(theta)


def _affine_grid_rows(axes: BatchAxes, theta: TensorType, size: TensorType) -> bool:
    return leading_axis(axes) and size.dims()[0] == theta.shape[0]


@operator(
    "AffineGrid",
    shape=_affine_grid_shape,
    dtype=_affine_grid_dtype,
    rows=_affine_grid_rows,
    shape_inputs=(1,),
)
@promoting
def affine_grid(xp: Namespace, theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    shape: Sizes = _affine_grid_shape(theta, size)
    base = xp.ones((*shape[1:-1], shape[-1] + 1), theta.dtype)
    for axis, count in enumerate(reversed(shape[1:-1])):
        edge = 1 if align_corners else 1 - 1 / max(count, 1)
        base[..., axis] = xp.linspace(-edge, edge, count).reshape(count, *(1,) * axis)
    return xp.matmul(base.reshape(-1, shape[-1] + 1), theta.swapaxes(1, 2)).reshape(shape)


def _deform_window(
    x: TensorType,
    w: TensorType,
    offset: TensorType,
    b: TensorType | None,
    mask: TensorType | None,
    dilations: Sequence[int] | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    offset_group: int,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Window:
    window = convolution_window(x, w, b, "NOTSET", dilations, group, kernel_shape, pads, strides)
    check_groups("channels", x.shape[1], offset_group)
    taps: Dim = offset_group * dim_product(window.kernel)
    require_shape("the offsets", offset, (x.shape[0], taps * len(window.kernel), *window.output))
    require_shape("the mask", mask, (x.shape[0], taps, *window.output))
    return window


def _deform_shape(
    x: TensorType,
    w: TensorType,
    offset: TensorType,
    b: TensorType | None = None,
    mask: TensorType | None = None,
    *,
    dilations: Sequence[int] | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    offset_group: int,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Shape:
    window = _deform_window(
        x, w, offset, b, mask, dilations, group, kernel_shape, offset_group, pads, strides
    )
    return (x.shape[0], w.shape[0], *window.output)


def _regular_positions(window: Window) -> np.ndarray:
    """The coordinates that a plain convolution reads, as (spatial axes, positions, taps)."""
    rank = len(window.kernel)
    starts = np.indices(window.output).reshape(rank, -1).T * window.strides - window.pads_before
    steps = np.indices(window.kernel).reshape(rank, -1).T * window.dilations
    return np.moveaxis(starts[:, None] + steps, -1, 0)


@operator(
    "DeformConv", shape=_deform_shape, dtype=float_dtype, rows=batch_at(0, None, 0, None, 0), flops=conv_flops
)
@promoting
def deform_conv(
    xp: Namespace,
    x: Array,
    w: Array,
    offset: Array,
    b: Array = None,
    mask: Array = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = _deform_window(
        x, w, offset, b, mask, dilations, group, kernel_shape, offset_group, pads, strides
    )
    channels, sizes = x.shape[1], x.shape[2:]
    regular = xp.asarray(_regular_positions(window), x.dtype)[..., None]
    rank, points, taps, _ = regular.shape
    # Samples come as (points, taps, channels), so the weights are put in that order.
    filters = w.reshape(group, len(w) // group, w.shape[1], taps).swapaxes(2, 3)
    filters = filters.reshape(group, len(w) // group, taps * w.shape[1])
    y = xp.zeros((len(x), len(w), points), x.dtype)
    for image in range(len(x) if x.size else 0):
        # Each group of channels that shares offsets is sampled as an image of its own.
        pixels = _pixels(xp, x[image].reshape(offset_group, -1, *sizes), x.dtype)
        shifts = offset[image].reshape(offset_group, taps, rank, points).transpose(2, 3, 1, 0)
        for part in blocks(xp, points, taps * channels, PRODUCT_BLOCK // 4):
            samples = _sample(xp, pixels, sizes, xp.arange(offset_group), regular[:, part] + shifts[:, part])
            if mask is not None:
                samples *= mask[image].reshape(offset_group, taps, points).T[part, :, :, None]
            columns = samples.reshape(len(samples), taps, group, -1).transpose(2, 0, 1, 3)
            columns = columns.reshape(group, len(samples), -1).swapaxes(1, 2)
            y[image, :, part] = xp.matmul(filters, columns).reshape(len(w), len(samples))
    if b is not None:
        y += per_channel(b, 3)
    return y.reshape(len(x), len(w), *window.output)
