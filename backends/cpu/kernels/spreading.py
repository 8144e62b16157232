"""Gradients of the windows that treat each channel alone: each result is spread back over its window."""

from __future__ import annotations

import math
from typing import Any

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.gemm import padded
from dataflow_rt.backends.cpu.kernels.windows import fill_row, point_at_taps, tap_count
from dataflow_rt.backends.cpu.native.layout import COLUMNS, IMAGE_STRIDE, LINES, Spread
from dataflow_rt.backends.cpu.native.simd import (
    Vector,
    absolute,
    if_less,
    load_some,
    maximum,
    splat,
    store_some,
)
from dataflow_rt.native.compiler import Floats, Ints, inline, kernel
from dataflow_rt.native.pointers import as_rows


@kernel
def pool_noting_winners(
    first: int,
    last: int,
    scratch: Floats,
    x: Floats,
    window: Ints,
    pixels: int,
    pixels_per_item: int,
    channels: int,
    winners: Floats,
    y: Floats,
    y_stride: int,
) -> None:
    """Max pooling that also writes the number of each window's first largest tap."""
    table, taps = as_rows(scratch + padded(channels)), tap_count(window)
    fill_row(scratch, channels, -math.inf)
    for item in range(first, last):
        start = item * pixels_per_item
        count = min(pixels_per_item, pixels - start)
        point_at_taps(table, count, x, window, start, count, scratch)
        for pixel in range(count):
            for channel in range(0, channels, LANES):
                lanes, best, winner = channels - channel, splat(-math.inf), splat(0.0)
                for tap in range(taps):
                    value = load_some(table[tap * count + pixel] + channel, lanes)
                    best, winner = maximum(best, value), if_less(best, value, splat(tap), winner)
                store_some(y + ((start + pixel) * y_stride + channel), best, lanes)
                store_some(winners + ((start + pixel) * channels + channel), winner, lanes)


def spread(kind: int) -> Any:
    by_winner, by_weight = kind == Spread.TO_WINNER, kind == Spread.BY_WEIGHT

    @inline
    def share(g: Vector, shares: Floats, place: Any, tap: int, lanes: int) -> Vector:
        pixel, position, channel, channels = place
        if by_winner:
            return if_less(
                absolute(load_some(shares + (pixel * channels + channel), lanes) - tap), 0.5, g, 0.0
            )
        if by_weight:
            return g * load_some(shares + (tap * channels + channel), lanes)
        return g * shares[position]

    @kernel
    def spread_pixels(
        first: int,
        last: int,
        scratch: Floats,
        g: Floats,
        g_stride: int,
        shares: Floats,
        window: Ints,
        block: int,
        channels: int,
        width: int,
        y: Floats,
    ) -> None:
        """An item is `width` channels of one image of y, which is contiguous. Padding lands in scratch."""
        table, taps = as_rows(scratch + padded(width)), tap_count(window)
        positions, cuts = window[LINES] * window[COLUMNS], (channels + width - 1) // width
        fill_row(scratch, width, 0.0)
        for item in range(first, last):
            image, begin = item // cuts, item % cuts * width
            own, origin = min(width, channels - begin), y + (image * window[IMAGE_STRIDE] + begin)
            for pixel in range(window[IMAGE_STRIDE] // channels):
                for channel in range(0, own, LANES):
                    store_some(origin + (pixel * channels + channel), splat(0.0), own - channel)
            start = 0
            while start < positions:
                count = min(block, positions - start)
                point_at_taps(table, count, y + begin, window, image * positions + start, count, scratch)
                for index in range(count):
                    pixel = image * positions + start + index
                    for channel in range(0, own, LANES):
                        lanes, place = own - channel, (pixel, start + index, begin + channel, channels)
                        value = load_some(g + (pixel * g_stride + begin + channel), lanes)
                        for tap in range(taps):
                            target = table[tap * count + index] + channel
                            total = load_some(target, lanes) + share(value, shares, place, tap, lanes)
                            store_some(target, total, lanes)
                start += count

    return spread_pixels
