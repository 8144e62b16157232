"""The gradient of a 3x3 convolution's weights, by running Winograd's convolution backwards.

The result is A'(U * V)A with U = GwG', so the gradient of w is G'(the sum over tiles of V * AgA')G.
"""

from __future__ import annotations

from dataflow_rt.backends.cpu.host import LANES, PANEL
from dataflow_rt.backends.cpu.kernels.filter_gradients import sum_outer_products
from dataflow_rt.backends.cpu.kernels.gemm import padded, point_at_rows
from dataflow_rt.backends.cpu.kernels.windows import fill_row, point_at_taps
from dataflow_rt.backends.cpu.kernels.winograd import Vectors, load_six, store_all, transform_input
from dataflow_rt.backends.cpu.native.simd import Vector, fma, load, load_some, store_some
from dataflow_rt.native.compiler import Floats, Ints, Rows, inline, kernel
from dataflow_rt.native.pointers import as_rows


@inline
def _widen(a: Vector, b: Vector, c: Vector, d: Vector) -> Vectors:
    """Ag."""
    even, odd, far_even, far_odd = a + c, b + d, fma(c, 4.0, a), fma(d, 4.0, b)
    return a, even + odd, even - odd, fma(far_odd, 2.0, far_even), fma(far_odd, -2.0, far_even), d


@inline
def _narrow(u: Vectors) -> Vectors:
    """G'u."""
    near, far = (u[1] + u[2]) * (-1 / 6), u[3] + u[4]
    middle = fma(u[2] - u[1], 1 / 6, (u[3] - u[4]) * (1 / 12))
    return fma(u[0], 0.25, fma(far, 1 / 24, near)), middle, fma(far, 1 / 6, near) + u[5]


@inline
def _transform_gradient(
    pixels: Rows, pitch: int, at: int, count: int, m: Floats, plane: int, work: Floats
) -> None:
    for column in range(4):
        p, step = pixels + column * pitch, 4 * pitch
        upper = load_some(p[0] + at, count), load_some(p[step] + at, count)
        lower = load_some(p[2 * step] + at, count), load_some(p[3 * step] + at, count)
        store_all(work + column * LANES, 4 * LANES, _widen(*upper, *lower))
    for line in range(6):
        w = work + 4 * line * LANES
        values = _widen(load(w), load(w + LANES), load(w + 2 * LANES), load(w + 3 * LANES))
        store_all(m + 6 * line * plane, plane, values)


@inline
def _transform_sums(u: Floats, plane: int, y: Floats, tap_stride: int, count: int, work: Floats) -> None:
    for column in range(6):
        store_all(work + column * LANES, 6 * LANES, _narrow(load_six(u + column * plane, 6 * plane)))
    for line in range(3):
        values = _narrow(load_six(work + 6 * line * LANES, LANES))
        for column in range(3):
            store_some(y + (3 * line + column) * tap_stride, values[column], count)


@kernel
def sum_tiles(
    first: int,
    last: int,
    scratch: Floats,
    x: Floats,
    window: Ints,
    g: Floats,
    g_window: Ints,
    tiles: int,
    parts: int,
    block: int,
    depth: int,
    columns: int,
    y: Floats,
) -> None:
    """An item is a square of the result, a panel on each side, over one part of the tiles.

    y is [parts, 3, 3, depth, columns].
    """
    # The odd vector keeps the 36 planes out of each other's cache sets.
    plane, u_plane = block * PANEL + LANES, PANEL * PANEL + LANES
    v, m, u = scratch, scratch + 36 * plane, scratch + 72 * plane
    work = u + 36 * u_plane
    zeros = work + 36 * LANES
    v_rows = as_rows(zeros + PANEL)
    pixels = v_rows + block
    fill_row(zeros, PANEL, 0.0)
    point_at_rows(v_rows, v, PANEL, block)
    down, across = (depth + PANEL - 1) // PANEL, (columns + PANEL - 1) // PANEL
    for item in range(first, last):
        part, row, column = item // across // down, item // across % down * PANEL, item % across * PANEL
        rows, width = min(PANEL, depth - row), min(PANEL, columns - column)
        start = begin = tiles * part // parts
        end = tiles * (part + 1) // parts
        while start < end:
            left = end - start
            count = left // ((left + block - 1) // block)
            point_at_taps(pixels, count, x + row, window, start, count, zeros)
            for index in range(count):
                for at in range(0, rows, LANES):
                    transform_input(
                        pixels + index, count, at, rows - at, v + (index * PANEL + at), plane, work
                    )
            point_at_taps(pixels, count, g + column, g_window, start, count, zeros)
            for index in range(count):
                for at in range(0, width, LANES):
                    target = m + (index * padded(width) + at)
                    _transform_gradient(pixels + index, count, at, width - at, target, plane, work)
            for index in range(36):
                right, sums = m + index * plane, u + index * u_plane
                sum_outer_products(
                    v_rows, index * plane, count, rows, right, padded(width), sums, PANEL, start - begin
                )
            start += count
        for index in range(rows):
            target = y + ((9 * part * depth + row + index) * columns + column)
            for at in range(0, width, LANES):
                _transform_sums(
                    u + (index * PANEL + at), u_plane, target + at, depth * columns, width - at, work
                )
