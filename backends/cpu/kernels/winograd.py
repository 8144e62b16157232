"""3x3 convolution by Winograd's F(4x4, 3x3): 36 products for 16 outputs, in place of 144.

A tile is a 6x6 window of the input. No tile spans two images, so nothing passes between rows of a batch.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.functions import activate, clamp_bounds
from dataflow_rt.backends.cpu.kernels.gemm import bare, moved, padded, point_at_rows
from dataflow_rt.backends.cpu.kernels.products import locate_block, multiplier
from dataflow_rt.backends.cpu.kernels.windows import fill_row, point_at_taps
from dataflow_rt.backends.cpu.native.simd import Vector, clamp, fma, load, load_some, splat, store, store_some
from dataflow_rt.native.compiler import Floats, Ints, Rows, inline, kernel
from dataflow_rt.native.pointers import as_rows, is_given

Vectors: TypeAlias = tuple[Vector, ...]


@inline
def _spread(d: Vectors) -> Vectors:
    """B'd, for the points 0, 1, -1, 2, -2 and infinity."""
    even, odd = fma(d[2], -4.0, d[4]), fma(d[1], -4.0, d[3])
    near, far = d[4] - d[2], d[3] - d[1]
    first, last = fma(d[0], 4.0, fma(d[2], -5.0, d[4])), fma(d[1], 4.0, fma(d[3], -5.0, d[5]))
    return first, even + odd, even - odd, fma(far, 2.0, near), fma(far, -2.0, near), last


@inline
def _gather(m: Vectors) -> Vectors:
    """A'm, for the same points."""
    plus, minus, wide_plus, wide_minus = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + plus + wide_plus,
        fma(wide_minus, 2.0, minus),
        fma(wide_plus, 4.0, plus),
        fma(wide_minus, 8.0, minus) + m[5],
    )


@inline
def load_six(x: Floats, step: int) -> Vectors:
    return (
        load(x),
        load(x + step),
        load(x + 2 * step),
        load(x + 3 * step),
        load(x + 4 * step),
        load(x + 5 * step),
    )


@inline
def store_all(y: Floats, step: int, values: Vectors) -> None:
    for index in range(len(values)):
        store(y + index * step, values[index])


@inline
def transform_input(
    pixels: Rows, pitch: int, channel: int, count: int, v: Floats, plane: int, work: Floats
) -> None:
    for column in range(6):
        p, step = pixels + column * pitch, 6 * pitch
        d = (
            load_some(p[0] + channel, count),
            load_some(p[step] + channel, count),
            load_some(p[2 * step] + channel, count),
            load_some(p[3 * step] + channel, count),
            load_some(p[4 * step] + channel, count),
            load_some(p[5 * step] + channel, count),
        )
        store_all(work + column * LANES, 6 * LANES, _spread(d))
    for line in range(6):
        store_all(v + 6 * line * plane, plane, _spread(load_six(work + 6 * line * LANES, LANES)))


@inline
def _transform_output(
    m: Floats, plane: int, work: Floats, targets: Any, channel: int, count: int, finish: Any
) -> None:
    outputs, residuals, pitch = targets
    bias, low, high = finish
    for column in range(6):
        store_all(work + column * LANES, 6 * LANES, _gather(load_six(m + column * plane, 6 * plane)))
    for line in range(4):
        values = _gather(load_six(work + 6 * line * LANES, LANES))
        for column in range(4):
            position, value = (4 * line + column) * pitch, values[column] + bias
            if is_given(residuals):
                value += load_some(residuals[position] + channel, count)
            store_some(outputs[position] + channel, clamp(value, low, high), count)


def convolve(is_paired: int) -> Any:
    multiply, matrix_size, first_block = multiplier(is_paired)

    @kernel
    def convolve_tiles(
        first: int,
        last: int,
        scratch: Floats,
        blocking: Ints,
        work_floats: int,
        most_tiles: int,
        tile_stride: int,
        plane_stride: int,
        x: Floats,
        window: Ints,
        tiles: int,
        depth: int,
        weights: Floats,
        columns: int,
        bias: Floats,
        residual: Floats,
        residual_window: Ints,
        y: Floats,
        y_window: Ints,
        code: int,
        alpha: float,
        beta: float,
    ) -> None:
        """Weights are 36 packed matrices. Outputs past the image's edge go to a row of scratch."""
        # Each product overwrites the plane that the one before it read, which halves what the cache holds.
        m = scratch + work_floats
        v = m + plane_stride
        work = v + 36 * plane_stride
        zeros = work + 36 * LANES
        spare = zeros + padded(max(depth, columns))
        pixels = as_rows(spare + padded(columns))
        v_rows = pixels + 36 * most_tiles
        outputs = v_rows + most_tiles
        residuals = outputs + 16 * most_tiles if is_given(residual) else as_rows(0)
        fill_row(zeros, max(depth, columns), 0.0)
        point_at_rows(v_rows, v, tile_stride, most_tiles)
        low, high = clamp_bounds(code, alpha, beta)
        size = matrix_size(depth, columns)
        for item in range(first, last):
            _, tile, count, column, width = locate_block(item, tiles, columns, blocking)
            point_at_taps(pixels, count, x, window, tile, count, zeros)
            for index in range(count):
                for channel in range(0, depth, LANES):
                    target = v + (index * tile_stride + channel)
                    transform_input(
                        pixels + index, count, channel, depth - channel, target, plane_stride, work
                    )
            for plane in range(36):
                u = weights + plane * size
                following = first_block(u + size if plane < 35 else weights, depth, column)
                left, right = (v_rows, 0, plane * plane_stride, count, 1, depth), (u, columns, column, width)
                multiply(*left, *right, *bare(m + plane * plane_stride, tile_stride), following, scratch)
            point_at_taps(outputs, count, y + column, y_window, tile, count, spare)
            if is_given(residual):
                point_at_taps(residuals, count, residual + column, residual_window, tile, count, zeros)
            for index in range(count):
                targets = (outputs + index, moved(residuals, index), count)
                for channel in range(0, width, LANES):
                    addend = (
                        load_some(bias + (column + channel), width - channel)
                        if is_given(bias)
                        else splat(0.0)
                    )
                    source = m + (index * tile_stride + channel)
                    _transform_output(
                        source, plane_stride, work, targets, channel, width - channel, (addend, low, high)
                    )
                for position in range(16):
                    activate(code, alpha, beta, 1, width, outputs[position * count + index], 0)

    return convolve_tiles
