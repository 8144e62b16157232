"""Convolution, as matrix products over blocks of unfolded input."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dataflow_rt.ir.dims import Dim, Shape, differ, product
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype, promote
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import leading_axis, require_rank, require_shape
from dataflow_rt.ops.windows import Window, kernel_of, pad_for, patches, resolve_window, spatial_sizes
from dataflow_rt.ops.working import PRODUCT_BLOCK, blocks


def check_groups(name: str, count: Dim, group: int) -> None:
    if group < 1 or (isinstance(count, int) and count % group):
        raise ValueError(f"{count} {name} cannot be split into {group} groups")


def convolution_window(
    x: TensorType,
    w: TensorType,
    b: TensorType | None,
    auto_pad: str,
    dilations: Sequence[int] | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Window:
    """Check a convolution's operands, as types or arrays, and resolve its window."""
    spatial = spatial_sizes(x.shape)
    require_rank("the weights", w, len(x.shape))
    check_groups("filters", w.shape[0], group)
    if differ(x.shape[1], w.shape[1] * group):
        raise ValueError(f"the input has {x.shape[1]} channels, and the weights need {w.shape[1] * group}")
    require_shape("the bias", b, w.shape[:1])
    kernel = kernel_of(w.shape, kernel_shape)
    return resolve_window(spatial, kernel, auto_pad=auto_pad, strides=strides, dilations=dilations, pads=pads)


def conv_shape(
    x: TensorType,
    w: TensorType,
    b: TensorType | None = None,
    *,
    auto_pad: str,
    dilations: Sequence[int] | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Shape:
    window = convolution_window(x, w, b, auto_pad, dilations, group, kernel_shape, pads, strides)
    return (x.shape[0], w.shape[0], *window.output)


def conv_flops(x: TensorType, w: TensorType, *_: TensorType | None) -> Dim:
    return 2 * product(w.shape[1:])


def convolve(xp: Namespace, x: Array, w: Array, window: Window, group: int) -> Array:
    """The convolution of two arrays of one BLAS type, with no bias."""
    filters, depth, rank = len(w), math.prod(w.shape[1:]), len(window.kernel)
    y = xp.zeros((len(x), filters, *window.output), x.dtype)
    if not y.size or not depth:
        return y
    w = w.reshape(group, filters // group, depth)
    per_line = group * depth * math.prod(window.output[1:])
    # A block has to be wide enough to pay for one reading of the weights.
    limit = max(PRODUCT_BLOCK, w.size)
    for images in blocks(xp, len(x), per_line * window.output[0], limit):
        # As (channels, *kernel, images, *output), all the images of a block share one product.
        unfolded = xp.moveaxis(patches(xp, pad_for(xp, x[images], window), window), 0, rank + 1)
        for lines in blocks(xp, window.output[0], per_line, limit):
            columns = unfolded[(slice(None),) * (rank + 2) + (lines,)]
            result = xp.matmul(w, xp.ascontiguousarray(columns).reshape(group, depth, -1))
            y[images, :, lines] = result.reshape(filters, *columns.shape[rank + 1 :]).swapaxes(0, 1)
    return y


def per_channel(values: Array, rank: int) -> Array:
    """A vector shaped to broadcast along axis 1 of a tensor of this rank."""
    return values.reshape(values.size, *(1,) * (rank - 2))


@operator("Conv", shape=conv_shape, dtype=float_dtype, rows=leading_axis, flops=conv_flops)
def conv(
    xp: Namespace,
    x: Array,
    w: Array,
    b: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = convolution_window(x, w, b, auto_pad, dilations, group, kernel_shape, pads, strides)
    y = convolve(xp, promote(x), promote(w), window, group)
    if b is not None:
        y += per_channel(promote(b), y.ndim)
    return y.astype(x.dtype, copy=False)
