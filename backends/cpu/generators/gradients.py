"""The backward kernels of convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from dataflow_rt.backends.cpu.generators import winograd
from dataflow_rt.backends.cpu.generators.convolution import windowed_input
from dataflow_rt.backends.cpu.generators.launching import (
    FLOAT32,
    has_adjacent_columns,
    is_matrix,
    launch,
    row_count,
    row_stride,
)
from dataflow_rt.backends.cpu.generators.matmul import launch_product
from dataflow_rt.backends.cpu.generators.padding import fill_with_zeros
from dataflow_rt.backends.cpu.generators.pooling import inverse_counts, pool_noting_winners
from dataflow_rt.backends.cpu.generators.weights import pack_now
from dataflow_rt.backends.cpu.generators.windows import POINTER_BYTES, window_table
from dataflow_rt.backends.cpu.host import LANES, PANEL, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.layout import Spread
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.backend import KernelGenerator
from dataflow_rt.lowering.site import Site, any_strides, channels_last
from dataflow_rt.ops.convolution import window_between
from dataflow_rt.ops.pooling import pool_window
from dataflow_rt.ops.windows import Window
from dataflow_rt.scheduler.tensors import Tensor

# Pixels whose gradients, one panel wide, share the first-level cache with what they are multiplied by.
_BLOCK = 112
# Winograd's tiles whose 36 planes share the second-level cache with their sums.
_TILE_BLOCK = 32
_ITEMS_PER_CORE = 4


def _filters_last(rank: int) -> tuple[int, ...]:
    return (*range(2, rank), 1, 0)


def conv_weight_gradient(site: Site) -> None:
    shape, conv = site.operation.outputs[0].type.shape, site.attributes["conv"]
    window = window_between(site.operand(0).type.shape, shape, site.operand(1).type, conv)
    (filters, depth), groups = map(int, shape[:2]), conv["group"]
    g = site.input(1, channels_last(len(shape)), is_matrix)
    if (
        groups == 1
        and depth >= LANES
        and winograd.pays(window, g.shape[0], depth, filters, is_constant=False)
    ):
        return _sum_tiles(site, window, g)
    x, window, depth = windowed_input(site, window, groups, depth)
    taps, columns = math.prod(window.kernel), filters // groups
    is_depthwise = groups > 1 and depth == columns == 1
    _sum_in_parts(
        site,
        "filter_gradients.depthwise" if is_depthwise else "filter_gradients.dense",
        row_count(g),
        1 if is_depthwise else groups * math.ceil(columns / PANEL),
        scratch_bytes=4 * (_BLOCK * PANEL + round_up(depth * groups, LANES)) + POINTER_BYTES * taps * _BLOCK,
        block=_BLOCK,
        x=x,
        window=window_table(window, x),
        g=g,
        g_stride=row_stride(g),
        pixels=row_count(g),
        **({"channels": filters} if is_depthwise else {"groups": groups, "depth": depth, "columns": columns}),
    )


def _sum_tiles(site: Site, window: Window, g: Tensor) -> None:
    x = site.input(0, channels_last(4), has_adjacent_columns)
    inputs, outputs = winograd.tile_windows(window)
    tiles, depth, columns = x.shape[0] * math.prod(inputs.output), x.shape[-1], g.shape[-1]
    floats = 36 * ((2 * _TILE_BLOCK + PANEL) * PANEL + 4 * LANES) + PANEL
    _sum_in_parts(
        site,
        "winograd_gradient.sum_tiles",
        tiles,
        math.ceil(depth / PANEL) * math.ceil(columns / PANEL),
        scratch_bytes=4 * floats + POINTER_BYTES * 37 * _TILE_BLOCK,
        block=_TILE_BLOCK,
        x=x,
        window=window_table(inputs, x),
        g=g,
        g_window=window_table(outputs, g),
        tiles=tiles,
        depth=depth,
        columns=columns,
    )


def _sum_in_parts(site: Site, kernel: str, terms: int, items: int, **arguments: Any) -> None:
    """A result of few `items` is summed in parts, to give all cores work, and the parts are then added."""
    y = site.output(0, _filters_last(site.operand(0).type.rank))
    parts = min(math.ceil(_ITEMS_PER_CORE * site.cores / items), math.ceil(terms / arguments["block"]))
    sums = y if parts == 1 else site.extra((parts, y.size))
    launch(
        site,
        load_kernel(kernel),
        parts * items,
        sums,
        flops=2 * terms * y.size,
        parts=parts,
        y=sums,
        **arguments,
    )
    if parts > 1:
        add, vectors = load_kernel("rows.reduce", 0), math.ceil(y.size / LANES)
        launch(site, add, vectors, y, x=sums, length=parts, inner=y.size, factor=1.0, y=y)


def conv_input_gradient(site: Site) -> None:
    """Input pixels that are a stride apart meet the same taps, so each such phase is a plain convolution."""
    shape, conv = site.operation.outputs[0].type.shape, site.attributes["conv"]
    window = window_between(shape, site.operand(1).type.shape, site.operand(0).type, conv)
    order, groups = channels_last(len(shape)), conv["group"]
    if groups == shape[1] == site.operand(1).type.shape[0]:
        return _spread(site, Spread.BY_WEIGHT, window, site.input(1, _filters_last(len(shape))))
    g, w = site.input(0, order, has_adjacent_columns), site.input(1, fits=any_strides)
    y = site.output(0, order)
    depth, columns = w.shape[0] // groups, w.shape[1]
    # As [groups, *kernel, depth, columns].
    strides = (depth * w.strides[0], *w.strides[2:], *w.strides[:2])
    w = replace(w, shape=(groups, *w.shape[2:], depth, columns), strides=strides)
    for phase in product(*(range(min(pair)) for pair in zip(window.strides, y.shape[1:], strict=False))):
        target, taps, own = _phase(phase, y, w, window)
        if not taps.size:
            fill_with_zeros(site, target)
            continue
        matrices, result = site.extra(taps.shape), site.extra(target.shape)
        site.permute(taps, matrices)
        count = taps.size // groups
        stack = replace(matrices, shape=(groups, count // columns, columns), strides=(count, columns, 1))
        launch_product(
            site,
            g,
            pack_now(site, stack),
            result,
            shape=(row_count(result), depth, columns),
            groups=np.arange(groups)[:, None] * (depth, 1, columns),
            strides=(0, row_stride(result)),
            window=window_table(own, g),
        )
        site.permute(result, target)


def _phase(phase: tuple[int, ...], y: Tensor, w: Tensor, window: Window) -> tuple[Tensor, Tensor, Window]:
    """The pixels of a phase, the taps that reach them, and the window that slides those over the gradient."""
    dilations, pads = [], []
    for axis, start in enumerate(phase):
        stride, dilation, position = (
            window.strides[axis],
            window.dilations[axis],
            start + window.pads_before[axis],
        )
        taps = range(window.kernel[axis])
        first = next((tap for tap in taps if (position - tap * dilation) % stride == 0), len(taps))
        step = stride // math.gcd(stride, dilation)
        y, w = _every(y, axis + 1, start, stride), _every(w, axis + 1, first, step)
        dilations.append(-step * dilation // stride)
        pads.append((first * dilation - position) // stride)
    rank = len(phase)
    return y, w, Window(w.shape[1:-2], (1,) * rank, tuple(dilations), tuple(pads), (0,) * rank, y.shape[1:-1])


def _every(x: Tensor, axis: int, start: int, step: int) -> Tensor:
    strides = (*x.strides[:axis], x.strides[axis] * step, *x.strides[axis + 1 :])
    return replace(x.narrowed(axis, start, len(range(start, x.shape[axis], step))), strides=strides)


def max_pool_gradient(site: Site) -> None:
    """With the winners that the forward pass noted, neither its input nor its result has to be kept."""
    window = pool_window(site.operand(1).type.shape, site.attributes["pool"])
    winners = site.forward_extra(2)
    if winners is None:  # The forward pass is in another task, or on another backend.
        x = site.input(1, channels_last(len(window.kernel) + 2), has_adjacent_columns)
        y, winners = (site.extra((x.shape[0], *window.output, x.shape[-1])) for _ in range(2))
        pool_noting_winners(site, x, window, y, winners)
    _spread(site, Spread.TO_WINNER, window, winners)


def average_pool_gradient(site: Site) -> None:
    shape, pool = site.operation.outputs[0].type.shape, site.attributes["pool"]
    window = pool_window(shape, pool)
    _spread(
        site, Spread.EVENLY, window, inverse_counts(window, [*map(int, shape[2:])], pool["count_include_pad"])
    )


def _spread(site: Site, kind: Spread, window: Window, shares: Tensor | np.ndarray) -> None:
    order = channels_last(len(window.kernel) + 2)
    g, y = site.input(0, order, is_matrix), site.output(0, order)
    # A tensor of one image may have any stride between images.
    y = replace(y, strides=(y.size // y.shape[0], *y.strides[1:]))
    images, channels, taps = y.shape[0], y.shape[-1], math.prod(window.kernel)
    width = round_up(math.ceil(channels / math.ceil(site.cores / images)), LANES)
    launch(
        site,
        load_kernel("spreading.spread", kind.value),
        images * math.ceil(channels / width),
        y,
        flops=16 * taps * g.size,
        scratch_bytes=4 * width + POINTER_BYTES * taps * _BLOCK,
        g=g,
        g_stride=row_stride(g),
        shares=shares,
        window=window_table(window, y),
        block=_BLOCK,
        channels=channels,
        width=width,
        y=y,
    )


def _gives_float32(operation: Operation) -> bool:
    return operation.outputs[0].type.dtype == FLOAT32


GENERATORS: dict[str, tuple[KernelGenerator, Callable[[Operation], object]]] = {
    "ConvWeightGradient": (conv_weight_gradient, _gives_float32),
    "ConvInputGradient": (conv_input_gradient, _gives_float32),
    "MaxPoolGradient": (max_pool_gradient, _gives_float32),
    "AveragePoolGradient": (average_pool_gradient, _gives_float32),
}
