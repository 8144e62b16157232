"""Operators that spread each position over a window: the transposes of convolution, unfolding and pooling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dataflow_rt.ir.dims import Dim, Shape, differ, dim_max, is_nonnegative, product
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.convolution import check_groups, per_channel, window_between
from dataflow_rt.ops.elements import float_dtype, indexed_dtype, promote, promoting
from dataflow_rt.ops.parameters import read_sizes
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import leading_axis, require_indices, require_rank, require_shape
from dataflow_rt.ops.windows import (
    Sizes,
    Window,
    check_kernel,
    declared_pads,
    extent,
    kernel_of,
    per_axis,
    resolve_window,
    spatial_sizes,
    split_padding,
)
from dataflow_rt.ops.working import PRODUCT_BLOCK, blocks


def transposed_window(
    spatial: Sequence[Dim],
    kernel: Sequence[Dim],
    *,
    auto_pad: str = "NOTSET",
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> tuple[Window, Sizes]:
    """The window of the convolution whose output is `spatial`, and the sizes of that convolution's input.

    `pads_after` is negative where the result goes on past the last window.
    """
    rank = len(spatial)
    check_kernel(kernel, rank)
    strides = per_axis("strides", strides, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    output_padding = per_axis("output_padding", output_padding, rank, 0)
    pads = declared_pads(auto_pad, pads, rank)
    if output_shape:
        # Some exporters list the batch and the channels too.
        output_shape = per_axis("output_shape", output_shape[2 * (len(output_shape) == rank + 2) :], rank, 1)
    axes = []
    for axis, count in enumerate(spatial):
        reach = (count - 1) * strides[axis] + extent(kernel[axis], dilations[axis])
        full = reach + output_padding[axis]
        before: Dim = pads[axis]
        size = full - before - pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis] if output_shape else count * strides[axis]
            before = split_padding(dim_max(full - size, 0), auto_pad)[0]
        if is_nonnegative(-size) or count == 0:
            raise ValueError(f"spatial axis {axis}, of size {count}, would give an output of size {size}")
        axes.append((before, reach - before - size, size))
    pads_before, pads_after, sizes = zip(*axes, strict=True)
    return Window(tuple(kernel), strides, dilations, pads_before, pads_after, tuple(spatial)), sizes


def fold(xp: Namespace, columns: Array, window: Window, sizes: Sizes) -> Array:
    """Sum (images, channels, taps, *positions) into (images, channels, *sizes), each tap at its place."""
    inner = [slice(pad, pad + size) for pad, size in zip(window.pads_before, sizes, strict=True)]
    padded = tuple(max(part.stop, reach) for part, reach in zip(inner, window.reach, strict=True))
    canvas = xp.zeros(columns.shape[:2] + padded, columns.dtype)
    for index, tap in enumerate(window.taps()):
        visited = canvas[(..., *tap)]
        visited += columns[:, :, index]
    return canvas[(..., *inner)]


def _conv_transpose_geometry(
    x: TensorType,
    w: TensorType,
    b: TensorType | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    **sliding: Any,
) -> tuple[Window, Sizes]:
    spatial = spatial_sizes(x.shape)
    require_rank("the weights", w, len(x.shape))
    check_groups("channels", w.shape[0], group)
    if differ(x.shape[1], w.shape[0]):
        raise ValueError(f"the input has {x.shape[1]} channels, and the weights need {w.shape[0]}")
    require_shape("the bias", b, (w.shape[1] * group,))
    window, sizes = transposed_window(spatial, kernel_of(w.shape, kernel_shape), **sliding)
    return window, (x.shape[0], w.shape[1] * group, *sizes)


def _conv_transpose_shape(
    x: TensorType,
    w: TensorType,
    b: TensorType | None = None,
    *,
    auto_pad: str,
    dilations: Sequence[int] | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Shape:
    sliding = {"auto_pad": auto_pad, "strides": strides, "dilations": dilations, "pads": pads}
    return _conv_transpose_geometry(
        x, w, b, group, kernel_shape, output_padding=output_padding, output_shape=output_shape, **sliding
    )[1]


def _conv_transpose_flops(
    x: TensorType, w: TensorType, *_: TensorType | None, group: int, strides: Sequence[int] | None
) -> Dim:
    return 2 * (w.shape[0] // group) * product(w.shape[2:]) // math.prod(strides or ()) + 1


@operator(
    "ConvTranspose",
    shape=_conv_transpose_shape,
    dtype=float_dtype,
    rows=leading_axis,
    flops=_conv_transpose_flops,
)
@promoting
def conv_transpose(
    xp: Namespace,
    x: Array,
    w: Array,
    b: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    sliding = {"auto_pad": auto_pad, "strides": strides, "dilations": dilations, "pads": pads}
    window, shape = _conv_transpose_geometry(
        x, w, b, group, kernel_shape, output_padding=output_padding, output_shape=output_shape, **sliding
    )
    y = _spread_products(xp, x, w, window, shape, group)
    if b is not None:
        y += per_channel(b, y.ndim)
    return y


def _spread_products(xp: Namespace, x: Array, w: Array, window: Window, shape: Sizes, group: int) -> Array:
    depth, taps, positions = len(w) // group, math.prod(window.kernel), math.prod(window.output)
    filters = w.shape[1]
    w = w.reshape(group, depth, filters * taps).swapaxes(1, 2)
    x = x.reshape(len(x), group, depth, positions)
    y = xp.empty((len(x), group, filters, *shape[2:]), x.dtype)
    for images in blocks(xp, len(x), shape[1] * taps * positions, PRODUCT_BLOCK):
        for part in blocks(xp, filters, group * taps * positions, PRODUCT_BLOCK):
            columns = xp.matmul(w[:, part.start * taps : part.stop * taps], x[images])
            target = y[images, :, part]
            columns = columns.reshape(len(columns), -1, taps, *window.output)
            target[...] = fold(xp, columns, window, shape[2:]).reshape(target.shape)
    return y.reshape(shape)


@gradient("ConvTranspose")
def _conv_transpose_gradient(
    op: Backward, g: Operand, x: Operand, w: Operand, b: Operand | None = None
) -> Gradients:
    window, _ = _conv_transpose_geometry(x.type, w.type, None, **op.forward.attributes)
    # Where the result goes on past the last window, that part came from the bias alone.
    cut = [0, 0, *[0] * len(window.kernel), 0, 0, *(min(int(pad), 0) for pad in window.pads_after)]
    reached = op("Pad", g, cut) if any(cut) else g
    pads = [max(int(pad), 0) for pad in window.pads_before + window.pads_after]
    group = op.forward.attributes["group"]
    of_x = op("Conv", reached, w, dilations=window.dilations, group=group, pads=pads, strides=window.strides)
    conv = dict(op.builder.operations[-1].attributes)
    return of_x, op("ConvWeightGradient", reached, x, op.sizes(w), conv=conv), op.summed_per_channel(g)


def _conv_input_shape(g: TensorType, w: TensorType, shape: TensorType, *, conv: Mapping[str, Any]) -> Shape:
    sizes = tuple(read_sizes(shape))
    window_between(sizes, w.shape, g, conv)
    return sizes


@operator(
    "ConvInputGradient",
    shape=_conv_input_shape,
    dtype=lambda g, w, shape: float_dtype(g, w),
    flops=lambda g, w, shape, *, conv: _conv_transpose_flops(
        g, w, group=conv["group"], strides=conv["strides"]
    ),
)
@promoting
def conv_input_gradient(xp: Namespace, g: Array, w: Array, shape: Array, *, conv: Mapping[str, Any]) -> Array:
    """The ConvTranspose that undoes a Conv, whose input's shape need not be known before a call."""
    sizes = tuple(read_sizes(shape))
    return _spread_products(xp, g, w, window_between(sizes, w.shape, g, conv), sizes, conv["group"])


def _col2im_geometry(
    x: TensorType, image_shape: TensorType, block_shape: TensorType, **sliding: Any
) -> tuple[Window, Sizes]:
    require_rank("the input", x, 3)
    sizes = read_sizes(image_shape)
    window = resolve_window(sizes, read_sizes(block_shape), **sliding)
    taps = product(window.kernel)
    if differ(x.shape[1] % taps, 0) or differ(x.shape[2], product(window.output)):
        raise ValueError(
            f"the input must have a multiple of {taps} rows, and {product(window.output)} columns"
        )
    return window, (x.shape[0], x.shape[1] // taps, *sizes)


def _col2im_shape(
    *inputs: TensorType,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Shape:
    return _col2im_geometry(*inputs, dilations=dilations, pads=pads, strides=strides)[1]


@operator("Col2Im", shape=_col2im_shape, dtype=indexed_dtype, rows=leading_axis)
def col2im(
    xp: Namespace,
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window, shape = _col2im_geometry(
        x, image_shape, block_shape, dilations=dilations, pads=pads, strides=strides
    )
    columns = promote(x).reshape(*shape[:2], math.prod(window.kernel), *window.output)
    return fold(xp, columns, window, shape[2:]).astype(x.dtype, copy=False)


def _unpool_shape(
    x: TensorType,
    indices: TensorType,
    output_shape: TensorType | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Shape:
    require_shape("the indices", indices, x.shape)
    if output_shape is None:
        return (
            x.shape[:2]
            + transposed_window(spatial_sizes(x.shape), kernel_shape, strides=strides, pads=pads)[1]
        )
    require_shape("output_shape", output_shape, (len(x.shape),))
    return tuple(read_sizes(output_shape))


@operator("MaxUnpool", shape=_unpool_shape, dtype=indexed_dtype)
def max_unpool(
    xp: Namespace,
    x: Array,
    indices: Array,
    output_shape: Array = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    shape = _unpool_shape(x, indices, output_shape, kernel_shape=kernel_shape, pads=pads, strides=strides)
    y = xp.zeros(shape, x.dtype)
    require_indices("the indices", indices, y.size)
    y.reshape(-1)[indices] = x
    return y
