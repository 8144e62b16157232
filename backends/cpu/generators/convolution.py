"""Convolution on channels-last tensors: direct, depthwise or by Winograd, whichever costs least."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dataflow_rt.backends.cpu.generators import depthwise, narrow, winograd
from dataflow_rt.backends.cpu.generators.launching import (
    has_adjacent_columns,
    is_matrix,
    row_count,
    row_stride,
)
from dataflow_rt.backends.cpu.generators.matmul import ONE_GROUP, epilogue_tensors, launch_product
from dataflow_rt.backends.cpu.generators.padding import padded_lines
from dataflow_rt.backends.cpu.generators.weights import Weights, pack_constant, pack_now
from dataflow_rt.backends.cpu.generators.windows import window_of, window_table
from dataflow_rt.lowering.site import Site, any_strides, channels_last
from dataflow_rt.ops.windows import Window
from dataflow_rt.scheduler.tensors import Tensor

# With fewer channels than this, a tap is too short a run, and a whole line of taps is made one.
_FEW_CHANNELS = 16


def convolution(site: Site) -> None:
    batch, channels, *spatial = map(int, site.operand(0).type.shape)
    filters, depth, *kernel = map(int, site.operand(1).type.shape)
    window = window_of(spatial, kernel, site.attributes["conv"])
    weights = site.operand(1).type.value
    if depth == 1 and filters == channels > 1 and kernel[-1] <= depthwise.MOST_TAPS:
        depthwise.convolve(site, window, weights)
    elif depth == channels and winograd.pays(window, batch, depth, filters, weights is not None, site.cores):
        winograd.convolve(site, window, weights)
    elif (
        depth == channels < _FEW_CHANNELS
        and window.dilations[-1] == 1
        and window.kernel[-1] > 1
        and narrow.takes_two_pixels(site, window)
    ):
        _direct_on_two_pixels(site, window, depth, filters)
    else:
        _direct(site, window, channels // depth, depth, filters)


def _direct(site: Site, window: Window, groups: int, depth: int, filters: int) -> None:
    order = channels_last(len(window.kernel) + 2)
    columns = filters // groups
    weights = _direct_weights(site, order, (groups, math.prod(window.kernel) * depth, columns))
    x, window, depth = windowed_input(site, window, groups, depth)
    keeps_pixels = set(window.kernel + window.strides) == {1} and x.shape[1:-1] == window.output
    is_pointwise = keeps_pixels and is_matrix(x)
    bias, residual, y = epilogue_tensors(site, order)
    launch_product(
        site,
        x,
        weights,
        y,
        shape=(row_count(y), depth, columns),
        groups=np.arange(groups)[:, None] * (depth, 1, columns),
        strides=(row_stride(x) if is_pointwise else 0, row_stride(y)),
        window=None if is_pointwise else window_table(window, x),
        bias=bias,
        residual=residual,
    )


def windowed_input(site: Site, window: Window, groups: int, depth: int) -> tuple[Tensor, Window, int]:
    """The input with its channels last, the window to slide over it, and the depth of a tap."""
    order = channels_last(len(window.kernel) + 2)
    if groups > 1 or depth >= _FEW_CHANNELS or window.kernel[-1] == 1 or window.dilations[-1] > 1:
        return site.input(0, order, has_adjacent_columns), window, depth
    x = padded_lines(site, site.input(0, order, any_strides), window)
    lines = replace(window, kernel=(*window.kernel[:-1], 1), pads_before=(*window.pads_before[:-1], 0))
    return x, lines, depth * window.kernel[-1]


def _direct_on_two_pixels(site: Site, window: Window, channels: int, filters: int) -> None:
    order, stride = channels_last(len(window.kernel) + 2), window.strides[-1]
    depth = channels * (window.kernel[-1] + stride)
    weights = pack_constant(
        site,
        site.operand(1).type.contents,
        f"filters for two pixels {stride} apart",
        (1, math.prod(window.kernel[:-1]) * depth, 2 * filters),
        lambda w: narrow.two_pixel_filters(w, stride).transpose(order).reshape(2 * filters, -1).T,
    )
    x = padded_lines(site, site.input(0, order, any_strides), window)
    bias, _, y = narrow.two_pixel_result(site, order)
    window = replace(narrow.two_pixel_window(window), kernel=(*window.kernel[:-1], 1))
    shape, table = (row_count(y), depth, 2 * filters), window_table(window, x)
    launch_product(
        site,
        x,
        weights,
        y,
        shape=shape,
        groups=ONE_GROUP,
        strides=(0, 2 * filters),
        window=table,
        bias=bias,
    )


def _direct_weights(site: Site, order: tuple[int, ...], shape: tuple[int, int, int]) -> Weights:
    groups, depth, columns = shape
    value = site.operand(1).type.value
    if value is None:
        filters_last = site.input(1, (*order[1:], 0), any_strides)
        if filters_last.is_contiguous():  # As training keeps them.
            return pack_now(site, replace(filters_last, shape=shape, strides=(columns, groups * columns, 1)))
        return pack_now(site, replace(site.input(1, order), shape=shape, strides=(columns * depth, 1, depth)))
    return pack_constant(
        site,
        value,
        "filters",
        shape,
        lambda w: w.transpose(order).reshape(groups, columns, depth).swapaxes(1, 2),
    )
