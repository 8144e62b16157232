"""Convolution, as matrix products over blocks of unfolded input."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dataflow_rt.ir.dims import Dim, Shape, differ, product
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import float_dtype, promote, promoted_dtype
from dataflow_rt.ops.parameters import read_ints, read_sizes
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import leading_axis, require_rank, require_shape
from dataflow_rt.ops.windows import Window, extent, kernel_of, pad_for, patches, resolve_window, spatial_sizes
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


def window_between(x: Shape, w: Shape, y: Array | TensorType, conv: Mapping[str, Any]) -> Window:
    """The window of a Conv with these attributes, checked against the shapes of all three tensors."""
    window = convolution_window(TensorType(None, x), TensorType(None, w), None, **conv)
    require_shape("the gradient", y, (x[0], w[0], *window.output))
    return window


def _weights_shape(x: TensorType, g: TensorType, shape: TensorType, *, conv: Mapping[str, Any]) -> Shape:
    sizes = tuple(read_sizes(shape))
    window_between(x.shape, sizes, g, conv)
    return sizes


@operator(
    "ConvWeightGradient",
    shape=_weights_shape,
    dtype=lambda x, g, shape: float_dtype(x, g),
    flops=lambda x, g, shape: 2 * g.shape[0] * product(g.shape[2:]),
)
def conv_weight_gradient(
    xp: Namespace, x: Array, g: Array, shape: Array, *, conv: Mapping[str, Any]
) -> Array:
    """The gradient of weights of this shape, from a Conv's input and its result's gradient."""
    sizes, group = tuple(read_ints(shape)), conv["group"]
    window, depth = window_between(x.shape, sizes, g, conv), math.prod(sizes[1:])
    total = xp.zeros((group, sizes[0] // group, depth), promoted_dtype(x.dtype))
    for images in blocks(xp, len(x), group * depth * math.prod(window.output), PRODUCT_BLOCK):
        unfolded = xp.moveaxis(patches(xp, pad_for(xp, promote(x[images]), window), window), 0, x.ndim - 1)
        columns = xp.ascontiguousarray(unfolded).reshape(group, depth, -1)
        rows = promote(g[images]).swapaxes(0, 1).reshape(*total.shape[:2], -1)
        total += xp.matmul(rows, columns.swapaxes(1, 2))
    return total.reshape(sizes).astype(x.dtype, copy=False)


def _mirrored_convolution(op: Backward, g: Operand, w: Operand, window: Window, group: int) -> Operand | None:
    """The input's gradient as a Conv, which has the best kernels, where there are no strides."""
    spans = [extent(taps, dilation) for taps, dilation in zip(window.kernel, window.dilations, strict=True)]
    pads = [
        span - 1 - pad for span, pad in zip(spans * 2, window.pads_before + window.pads_after, strict=True)
    ]
    if (
        set(window.strides) != {1}
        or not w.type.is_static
        or not all(isinstance(p, int) and p >= 0 for p in pads)
    ):
        return None
    filters, depth, *kernel = map(int, w.type.shape)
    axes = list(range(2, w.type.rank))
    if group == 1:
        w = op("Transpose", w, perm=(1, 0, *axes))
    elif filters != group or depth > 1:
        grouped = op("Transpose", op("Reshape", w, [group, filters // group, depth, -1]), perm=(0, 2, 1, 3))
        w = op("Reshape", grouped, [group * depth, filters // group, *kernel])
    mirrored = op("Slice", w, [-1] * len(axes), [-taps - 1 for taps in kernel], axes, [-1] * len(axes))
    return op("Conv", g, mirrored, dilations=window.dilations, group=group, pads=pads)


@gradient("Conv")
def _conv_gradient(op: Backward, g: Operand, x: Operand, w: Operand, b: Operand | None = None) -> Gradients:
    conv = dict(op.forward.attributes)
    window = convolution_window(x.type, w.type, None, **conv)
    return (
        _mirrored_convolution(op, g, w, window, conv["group"])
        or op("ConvInputGradient", g, w, op.sizes(x), conv=conv),
        op("ConvWeightGradient", x, g, op.sizes(w), conv=conv),
        op.summed_per_channel(g),
    )
