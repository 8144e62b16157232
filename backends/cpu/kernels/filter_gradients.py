"""The gradient of a convolution's weights: a sum over every pixel of the batch.

Pixels are cut into `parts`, each with a result of its own, so that no two items write one number.
A result is [taps, depth, filters], and g is a matrix with a row for each pixel.
"""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.host import LANES, PANEL
from dataflow_rt.backends.cpu.kernels.gemm import in_tallest_tiles, pack, padded
from dataflow_rt.backends.cpu.kernels.windows import fill_row, point_at_taps, tap_count
from dataflow_rt.backends.cpu.native.simd import fma, load_some, splat, store_some
from dataflow_rt.backends.cpu.native.tile import (
    Tile,
    add_outer_product,
    add_rows,
    row_length,
    rows_at,
    store_rows,
    tile_rows,
)
from dataflow_rt.native.compiler import Floats, Ints, Rows, inline, kernel, routine
from dataflow_rt.native.pointers import as_rows


@inline
def _sweep(zero: Tile, row: int, block: Any) -> int:
    left, shift, count, rows, right, columns, y, y_stride, adds = block
    while row + tile_rows(zero) <= rows:
        sums = zero
        for index in range(count):
            sums = add_outer_product(
                sums, rows_at(zero, left[index], 1), shift + row, right + index * row_length(zero)
            )
        if adds:
            sums = add_rows(sums, y + row * y_stride, y_stride, columns)
        store_rows(sums, y + row * y_stride, y_stride, columns)
        row += tile_rows(zero)
    return row


_sweep_panel = in_tallest_tiles(_sweep)


@routine
def sum_outer_products(
    left: Rows,
    shift: int,
    count: int,
    rows: int,
    right: Floats,
    columns: int,
    y: Floats,
    y_stride: int,
    adds: int,
) -> None:
    """y[r] becomes, or `adds`, the sum of left[i][shift + r] * right[i]. `right` is one packed panel.

    This is a product whose left-hand side is transposed, which spares a copy of each tap of the input.
    """
    _sweep_panel(columns, (left, shift, count, rows, right, columns, y, y_stride, adds))


@kernel
def dense(
    first: int,
    last: int,
    scratch: Floats,
    x: Floats,
    window: Ints,
    g: Floats,
    g_stride: int,
    pixels: int,
    parts: int,
    block: int,
    groups: int,
    depth: int,
    columns: int,
    y: Floats,
) -> None:
    """An item is one panel of one group, in one part. Scratch is a packed block, padding and the table."""
    taps, filters, panels = tap_count(window), groups * columns, (columns + PANEL - 1) // PANEL
    padding = scratch + block * PANEL
    table = as_rows(padding + padded(depth))
    fill_row(padding, depth, 0.0)
    for item in range(first, last):
        part, group, column = item // panels // groups, item // panels % groups, item % panels * PANEL
        width, offset = min(PANEL, columns - column), group * columns + column
        start = begin = pixels * part // parts
        end = pixels * (part + 1) // parts
        while start < end:
            count = min(block, end - start)
            pack(scratch, g + (start * g_stride + offset), count, g_stride, width, 1)
            point_at_taps(table, count, x + group * depth, window, start, count, padding)
            for tap in range(taps):
                target = y + ((part * taps + tap) * depth * filters + offset)
                sum_outer_products(
                    table + tap * count, 0, count, depth, scratch, width, target, filters, start - begin
                )
            start += count


@kernel
def depthwise(
    first: int,
    last: int,
    scratch: Floats,
    x: Floats,
    window: Ints,
    g: Floats,
    g_stride: int,
    pixels: int,
    parts: int,
    block: int,
    channels: int,
    y: Floats,
) -> None:
    """An item is one part. Scratch is a row of padding, then the table."""
    taps, table = tap_count(window), as_rows(scratch + padded(channels))
    fill_row(scratch, channels, 0.0)
    for part in range(first, last):
        start = begin = pixels * part // parts
        end = pixels * (part + 1) // parts
        while start < end:
            count = min(block, end - start)
            point_at_taps(table, count, x, window, start, count, scratch)
            for channel in range(0, channels, LANES):
                lanes, rows = channels - channel, g + (start * g_stride + channel)
                for tap in range(taps):
                    target, pointers = y + ((part * taps + tap) * channels + channel), table + tap * count
                    # Two sums take turns, since each addition waits for the one before it.
                    one, other = load_some(target, lanes) if start > begin else splat(0.0), splat(0.0)
                    for pixel in range(count):
                        value = load_some(pointers[pixel] + channel, lanes)
                        one, other = other, fma(value, load_some(rows + pixel * g_stride, lanes), one)
                    store_some(target, one + other, lanes)
            start += count
