"""Windows that treat each channel alone: depthwise convolution and pooling."""

from __future__ import annotations

import math
from typing import Any

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.functions import activate, clamp_bounds
from dataflow_rt.backends.cpu.kernels.gemm import moved, padded
from dataflow_rt.backends.cpu.kernels.windows import fill_row, point_at_taps, tap_count
from dataflow_rt.backends.cpu.native.compiler import Floats, Ints, inline, kernel
from dataflow_rt.backends.cpu.native.pointers import as_rows, is_given
from dataflow_rt.backends.cpu.native.simd import load_some, maximum, splat, store_some
from dataflow_rt.backends.cpu.native.tile import (
    Tile,
    add_lane_products,
    add_rows,
    clamp_tile,
    row_pointers,
    store_rows,
    tile_rows,
    zero_tile,
)

_eight_pixels, _one_pixel = zero_tile(8, 1), zero_tile(1, 1)


@inline
def _convolve_pixels(zero: Tile, pixel: int, block: Any) -> int:
    table, pixels, taps, channels, weights, bias, residual, residual_stride, y, y_stride, low, high = block
    while pixel + tile_rows(zero) <= pixels:
        for channel in range(0, channels, LANES):
            count = channels - channel
            sums = add_rows(zero, bias + channel, 0, count) if is_given(bias) else zero
            for tap in range(taps):
                pointers = row_pointers(zero, table + (tap * pixels + pixel), channel)
                sums = add_lane_products(sums, pointers, weights + (channel * taps + tap * LANES), count)
            if is_given(residual):
                sums = add_rows(sums, residual + (pixel * residual_stride + channel), residual_stride, count)
            store_rows(clamp_tile(sums, low, high), y + (pixel * y_stride + channel), y_stride, count)
        pixel += tile_rows(zero)
    return pixel


@kernel
def convolve(
    first: int,
    last: int,
    scratch: Floats,
    x: Floats,
    window: Ints,
    pixels: int,
    pixels_per_item: int,
    channels: int,
    weights: Floats,
    bias: Floats,
    residual: Floats,
    residual_stride: int,
    y: Floats,
    y_stride: int,
    code: int,
    alpha: float,
    beta: float,
) -> None:
    """Weights are [channels / LANES, taps, LANES]. Scratch is a row of padding, then the table."""
    table = as_rows(scratch + padded(channels))
    fill_row(scratch, channels, 0.0)
    low, high = clamp_bounds(code, alpha, beta)
    for item in range(first, last):
        start = item * pixels_per_item
        count = min(pixels_per_item, pixels - start)
        point_at_taps(table, count, x, window, start, count, scratch)
        target, addend = y + start * y_stride, moved(residual, start * residual_stride)
        block = (
            table,
            count,
            tap_count(window),
            channels,
            weights,
            bias,
            addend,
            residual_stride,
            target,
            y_stride,
            low,
            high,
        )
        _convolve_pixels(_one_pixel(), _convolve_pixels(_eight_pixels(), 0, block), block)
        activate(code, alpha, beta, count, channels, target, y_stride)


def pool(takes_maximum: int) -> Any:
    neutral = -math.inf if takes_maximum else 0.0
    combine = inline(lambda a, b: maximum(a, b)) if takes_maximum else inline(lambda a, b: a + b)

    @kernel
    def pool_pixels(
        first: int,
        last: int,
        scratch: Floats,
        x: Floats,
        window: Ints,
        pixels: int,
        pixels_per_item: int,
        channels: int,
        factors: Floats,
        positions: int,
        y: Floats,
        y_stride: int,
    ) -> None:
        """Each of an image's `positions` is scaled by its entry in `factors`, if those are given."""
        table, taps = as_rows(scratch + padded(channels)), tap_count(window)
        fill_row(scratch, channels, neutral)
        for item in range(first, last):
            start = item * pixels_per_item
            count = min(pixels_per_item, pixels - start)
            point_at_taps(table, count, x, window, start, count, scratch)
            for pixel in range(count):
                factor = splat(factors[(start + pixel) % positions]) if is_given(factors) else splat(1.0)
                for channel in range(0, channels, LANES):
                    value = splat(neutral)
                    for tap in range(taps):
                        value = combine(
                            value, load_some(table[tap * count + pixel] + channel, channels - channel)
                        )
                    store_some(y + ((start + pixel) * y_stride + channel), value * factor, channels - channel)

    return pool_pixels
