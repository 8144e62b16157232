"""The one matrix product, and the packing of its right-hand side.

The left-hand side is a table of row pointers for each tap, so that the same code serves matrices,
convolutions, Winograd's products and attention. The right-hand side is packed in panels of PANEL
columns, each [taps * depth, PANEL]; the last is only as many vectors wide as it needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from dataflow_rt.backends.cpu.host import LANES, PANEL, TILE_ROWS, TILE_VECTORS
from dataflow_rt.backends.cpu.kernels.functions import activate, clamp_bounds, no_bounds
from dataflow_rt.backends.cpu.native.layout import MOST_DEPTH, Code
from dataflow_rt.backends.cpu.native.simd import load_some, store, transpose_square
from dataflow_rt.backends.cpu.native.tile import (
    Tile,
    add_outer_product,
    add_rows,
    clamp_tile,
    row_length,
    row_pointers,
    store_rows,
    tile_rows,
    zero_tile,
)
from dataflow_rt.native.compiler import Bytes, Floats, Ints, Rows, inline, kernel, routine
from dataflow_rt.native.pointers import as_bytes, as_floats, is_given, prefetch

_LINE_BYTES = 64


@inline
def moved(pointer: Floats, count: int) -> Floats:
    """An optional argument stays absent."""
    return pointer + count if is_given(pointer) else pointer


@inline
def _prefetch_step(rows: int) -> int:
    """Bytes for each line of weights used, so that a panel's tiles between them fetch all of the next."""
    return min(_LINE_BYTES, 4 * PANEL // max(1, rows // TILE_ROWS) + 1)


@inline
def addends_of(
    is_first: bool,
    column: int,
    bias: Floats,
    residual: Floats,
    residual_stride: int,
    y: Floats,
    y_stride: int,
) -> Any:
    """What a block's sums are added to: the bias and residual, or what the blocks before it left in y."""
    if is_first:
        return moved(bias, column), moved(residual, column), residual_stride
    return as_floats(0), y + column, y_stride


@inline
def finish_tile(sums: Tile, row: int, addends: Any, result: Any) -> None:
    bias, others, stride = addends
    y, y_stride, columns, low, high = result
    if is_given(bias):
        sums = add_rows(sums, bias, 0, columns)
    if is_given(others):
        sums = add_rows(sums, others + row * stride, stride, columns)
    store_rows(clamp_tile(sums, low, high), y + row * y_stride, y_stride, columns)


@inline
def _sweep(zero: Tile, row: int, block: Any) -> int:
    """Multiply by one block of weights as many tiles as fit from `row` on, and say where they end."""
    left, weights, ahead, ahead_step, addends, result = block
    table, pitch, shift, rows, taps, depth = left
    ahead += row // TILE_ROWS * taps * depth * ahead_step
    while row + tile_rows(zero) <= rows:
        sums, w = zero, weights
        for tap in range(taps):
            pointers = row_pointers(zero, table + (tap * pitch + row), shift)
            for index in range(depth):
                sums = add_outer_product(sums, pointers, index, w)
                w += row_length(zero)
                prefetch(ahead)
                ahead += ahead_step
        finish_tile(sums, row, addends, result)
        row += tile_rows(zero)
    return row


def by_width(sweeper: Callable[[int], Any], most_vectors: int) -> Any:
    """A function of a panel's columns and a block, which calls the sweeper for that many vectors."""
    sweepers = [sweeper(vectors + 1) for vectors in range(most_vectors)]
    one, two, three, four = (sweepers + sweepers[-1:] * 3)[:4]

    @inline
    def sweep_panel(columns: int, block: Any) -> None:
        if most_vectors > 3 and columns > 3 * LANES:
            four(block)
        elif most_vectors > 2 and columns > 2 * LANES:
            three(block)
        elif columns > LANES:
            two(block)
        else:
            one(block)

    return sweep_panel


def in_tallest_tiles(sweep: Any) -> Any:
    """The `by_width` function that takes the tallest tiles that fit, through one like `_sweep`."""

    def sweeper(vectors: int) -> Any:
        tall, short, single = (zero_tile(rows, vectors) for rows in (TILE_ROWS, 2, 1))
        return inline(lambda block: sweep(single(), sweep(short(), sweep(tall(), 0, block), block), block))

    return by_width(sweeper, TILE_VECTORS)


_sweep_panel = in_tallest_tiles(_sweep)


@inline
def padded(columns: int) -> int:
    return (columns + LANES - 1) // LANES * LANES


@inline
def matrix_size(depth: int, columns: int) -> int:
    return depth * padded(columns)


@inline
def first_block(weights: Floats, depth: int, column: int) -> Floats:
    return weights + column * depth


@routine
def multiply(
    table: Rows,
    pitch: int,
    shift: int,
    rows: int,
    taps: int,
    depth: int,
    weights: Floats,
    all_columns: int,
    first_column: int,
    columns: int,
    bias: Floats,
    residual: Floats,
    residual_stride: int,
    y: Floats,
    y_stride: int,
    code: int,
    alpha: float,
    beta: float,
    following: Floats,
    work: Floats,
) -> None:
    """y[r] = activation(bias + residual[r] + the sum of x[t, r, k] * weights[t * depth + k]).

    x[t, r, k] is table[t * pitch + r][shift + k]. Only `columns` of the weights are used, from
    `first_column` on. Each block of weights is fetched while the one before it is used, and
    `following` during the last. `work` is for the paired product, which takes the same arguments.
    """
    weights = first_block(weights, taps * depth, first_column)
    taps_at_once = max(1, MOST_DEPTH // depth)
    pieces = (depth + MOST_DEPTH - 1) // MOST_DEPTH
    depth_at_once = (depth + pieces - 1) // pieces
    ahead_step = _prefetch_step(rows)
    for tap_block in range((taps + taps_at_once - 1) // taps_at_once):
        for piece in range((depth + depth_at_once - 1) // depth_at_once):
            tap, start = tap_block * taps_at_once, piece * depth_at_once
            tap_count, length = min(taps_at_once, taps - tap), min(depth_at_once, depth - start)
            left = (table + tap * pitch, pitch, shift + start, rows, tap_count, length)
            done = tap * depth + start
            is_last = done + tap_count * length == taps * depth
            low, high = clamp_bounds(code, alpha, beta) if is_last else no_bounds()
            for column in range(0, columns, PANEL):
                width = min(PANEL, columns - column)
                block = weights + (column * taps * depth + done * padded(width))
                if column + PANEL < columns:
                    ahead = weights + ((column + PANEL) * taps * depth + done * PANEL)
                else:
                    ahead = following if is_last else weights + (done + tap_count * length) * PANEL
                addends = addends_of(done == 0, column, bias, residual, residual_stride, y, y_stride)
                result = (y + column, y_stride, width, low, high)
                _sweep_panel(width, (left, block, as_bytes(ahead), ahead_step, addends, result))
                if is_last:
                    activate(code, alpha, beta, rows, width, y + column, y_stride)


@inline
def bare(y: Floats, y_stride: int) -> Any:
    """The arguments of `multiply` from the bias to the activation, for a product with no epilogue."""
    return as_floats(0), as_floats(0), 0, y, y_stride, Code.CLAMP.value, -math.inf, math.inf


@inline
def point_at_rows(table: Rows, first: Floats, stride: int, count: int) -> None:
    for row in range(count):
        table[row] = first + row * stride


@routine
def pack(
    target: Floats, source: Floats, depth: int, depth_stride: int, columns: int, column_stride: int
) -> None:
    for column in range(0, columns, PANEL):
        width = min(PANEL, columns - column)
        pitch = padded(width)
        for offset in range(0, width, LANES):
            count = min(LANES, width - offset)
            x, y = source + (column + offset) * column_stride, target + (column * depth + offset)
            done = 0
            if depth_stride == 1 and count == LANES:
                done = depth // LANES * LANES
                for k in range(0, done, LANES):
                    transpose_square(y + k * pitch, pitch, x + k, column_stride)
            for k in range(done, depth):
                if column_stride == 1:
                    store(y + k * pitch, load_some(x + k * depth_stride, count))
                    continue
                store(y + k * pitch, 0.0)
                for lane in range(count):
                    y[k * pitch + lane] = x[k * depth_stride + lane * column_stride]


@kernel
def pack_matrices(
    first: int,
    last: int,
    scratch: Bytes,
    target: Floats,
    source: Floats,
    offsets: Ints,
    depth: int,
    depth_stride: int,
    columns: int,
    column_stride: int,
) -> None:
    """An item is one panel of the matrix at one of `offsets`."""
    panels = (columns + PANEL - 1) // PANEL
    for item in range(first, last):
        matrix, column = item // panels, item % panels * PANEL
        x = source + (offsets[matrix] + column * column_stride)
        y = target + (matrix * padded(columns) + column) * depth
        pack(y, x, depth, depth_stride, min(PANEL, columns - column), column_stride)
