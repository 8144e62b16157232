"""A matrix product that runs faster than the multipliers' peak, on cores with separate adders.

Winograd's inner product of 1968 trades a multiplication for two additions:

    x0*w0 + x1*w1 = (x0 + w1) * (x1 + w0) - x0*x1 - w0*w1

The last two terms are summed once for each row and once for each column. Two thirds of every sum are
paired like this and the last third is plain, which keeps two multipliers and two adders all busy.

Adding x to w is accurate only where they are of one size. So the weights are balanced when they are
packed, and each row is brought to the same size here, all by powers of two. A row that cannot be (not
finite, or of extreme size) takes the plain product.
"""

from __future__ import annotations

import math
from typing import Any

from numpy import float32

from dataflow_rt.backends.cpu.host import LANES, TILE_ROWS
from dataflow_rt.backends.cpu.kernels.functions import activate, clamp_bounds, no_bounds
from dataflow_rt.backends.cpu.kernels.gemm import addends_of, by_width, finish_tile, padded
from dataflow_rt.backends.cpu.native.layout import MOST_THIRD, PAIRED_PANEL, PAIRED_PITCH, paired_blocks
from dataflow_rt.backends.cpu.native.simd import (
    Vector,
    absolute,
    first_lane,
    fma,
    load,
    load_some,
    power_of_two_below,
    splat,
    store,
    total,
)
from dataflow_rt.backends.cpu.native.tile import (
    Tile,
    add_outer_product,
    add_paired_products,
    outer_sum,
    row_length,
    rows_at,
    scale_tile,
    tile_rows,
    zero_tile,
)
from dataflow_rt.native.compiler import Floats, Rows, inline, routine
from dataflow_rt.native.pointers import prefetch

_blocks = inline(paired_blocks)

# After each row's elements: minus the sum of its pairs' products, the factor that undoes its scaling,
# and the first row from this one on that cannot be paired.
_CORRECTION, _FACTOR, _STOP = PAIRED_PITCH - 1, PAIRED_PITCH - 2, PAIRED_PITCH - 3
_LINES_PER_STEP = 3 * PAIRED_PANEL // LANES


@inline
def _block_of_row(left: Any, row: int, start: int, length: int, spare: Floats) -> Floats:
    """`length` elements of a row's sum from `start` on, gathered into `spare` if they span taps."""
    table, pitch, shift, _, taps, depth = left
    if taps == 1:
        return table[row] + (shift + start)
    tap, offset = divmod(start, depth)
    done = 0
    while done < length:
        run, source = min(depth - offset, length - done), table[tap * pitch + row] + (shift + offset)
        for index in range(0, run, LANES):
            store(spare + (done + index), load_some(source + index, run - index))
        tap, offset, done = tap + 1, 0, done + run
    return spare


@inline
def _balanced(x: Floats, value: Vector, balance: Floats, index: int) -> Vector:
    value *= load(balance + index)
    store(x + index, value)
    return value


@inline
def _is_zero(x: Floats, third: int) -> bool:
    sizes = splat(0.0)
    for index in range(0, third, LANES):
        for part in range(index, index + 3 * MOST_THIRD, MOST_THIRD):
            sizes += absolute(load(x + part))
    return first_lane(total(sizes)) == 0


@inline
def _prepare_rows(work: Floats, left: Any, balance: Floats, start: int, third: int) -> None:
    """Gather one block of each row in thirds, balanced and scaled."""
    table, _, shift, rows, taps, depth = left
    length = min(3 * third, taps * depth - start)
    whole = max(0, length - 2 * third) // LANES * LANES
    for row in range(rows):
        x = work + row * PAIRED_PITCH
        source = _block_of_row(left, row, start, length, work + rows * PAIRED_PITCH)
        upcoming = table[min(row + 4, rows - 1)] + (shift + start) if taps == 1 else source
        squares = others = products = splat(0.0)
        for index in range(0, third, LANES):
            p, rest, count = source + index, length - index, third - index
            for line in range(3):
                prefetch(upcoming + (3 * index + line * LANES))
            if index < whole:
                a, b, c = load(p), load(p + third), load(p + 2 * third)
            else:
                a = load_some(p, max(0, min(count, rest)))
                b = load_some(p + third, max(0, min(count, rest - third)))
                c = load_some(p + 2 * third, max(0, rest - 2 * third))
            a = _balanced(x, a, balance, index)
            b = _balanced(x, b, balance, index + MOST_THIRD)
            c = _balanced(x, c, balance, index + 2 * MOST_THIRD)
            squares, others, products = squares + fma(a, a, b * b), fma(c, c, others), fma(a, b, products)
        x[_FACTOR], x[_CORRECTION] = first_lane(total(squares + others)), first_lane(total(products))
    # A pass of its own, so that one row's reductions overlap with the next row's work.
    stop, weight = rows, float32(2 / length)
    for row in range(rows - 1, -1, -1):
        x = work + row * PAIRED_PITCH
        if 1e-30 < x[_FACTOR] < 1e30:
            size = first_lane(power_of_two_below(math.sqrt(x[_FACTOR] * weight)))
            scale = float32(1) / size
            for index in range(0, third, LANES):
                for part in range(index, index + 3 * MOST_THIRD, MOST_THIRD):
                    store(x + part, load(x + part) * scale)
            x[_CORRECTION], x[_FACTOR] = -x[_CORRECTION] * scale * scale, size
        elif x[_FACTOR] != 0 or not _is_zero(x, third):  # Zeros, as in padding, keep a factor of 0.
            stop, x[_FACTOR] = row, 1
        x[_STOP] = stop


@inline
def _sweep(zero: Tile, row: int, stop: int, block: Any) -> int:
    """A block of weights is its columns' corrections, their factors, and three rows for each step."""
    work, _, third, weights, ahead, lines, addends, result = block
    width = row_length(zero)
    while row + tile_rows(zero) <= stop:
        x = rows_at(zero, work + row * PAIRED_PITCH, PAIRED_PITCH)
        # The first tiles between them fetch the next block, at an even pace.
        fetched = (row + TILE_ROWS - 1) // TILE_ROWS * lines
        fetches, following = min(lines, _LINES_PER_STEP - fetched), ahead + fetched * third * LANES
        sums, w = outer_sum(zero, x, _CORRECTION, weights), weights + 2 * width
        for index in range(third):
            sums = add_paired_products(sums, x, index, MOST_THIRD, w)
            w += 3 * width
            for _ in range(fetches):
                prefetch(following)
                following += LANES
        finish_tile(scale_tile(sums, x, _FACTOR, weights + width), row, addends, result)
        row += tile_rows(zero)
    return row


@inline
def _plain_row(zero: Tile, row: int, block: Any) -> None:
    work, _, third, weights, _, _, addends, result = block
    width = row_length(zero)
    x, sums, w = rows_at(zero, work + row * PAIRED_PITCH, 0), zero, weights + 2 * width
    for index in range(third):
        for part in range(3):
            sums = add_outer_product(sums, x, part * MOST_THIRD + index, w)
            w += width
    finish_tile(scale_tile(sums, x, _FACTOR, weights + width), row, addends, result)


def _sweeper(vectors: int) -> Any:
    tall, short, single = (zero_tile(rows, vectors) for rows in (TILE_ROWS, 2, 1))

    @inline
    def sweep_rows(block: Any) -> None:
        work, rows, row = block[0], block[1], 0
        while row < rows:
            stop = int(work[row * PAIRED_PITCH + _STOP])
            row = _sweep(short(), _sweep(tall(), row, stop, block), stop, block)
            if row < rows:
                _plain_row(single(), row, block)
                row += 1

    return sweep_rows


_sweep_panel = by_width(_sweeper, PAIRED_PANEL // LANES)


@inline
def matrix_size(depth: int, columns: int) -> int:
    blocks, third = _blocks(depth)
    return blocks * (2 + 3 * third) * padded(columns) + blocks * 3 * MOST_THIRD


@inline
def first_block(weights: Floats, depth: int, column: int) -> Floats:
    return weights + column * (2 + 3 * _blocks(depth)[1])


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
    """As `gemm.multiply`. Weights are blocks of panels, then each block's balance in thirds.

    `work` has PAIRED_PITCH floats for each row, and for one more.
    """
    blocks, third = _blocks(taps * depth)
    height = 2 + 3 * third
    balance = weights + blocks * height * padded(all_columns)
    tiles = max((rows + TILE_ROWS // 2) // TILE_ROWS, 1)
    lines = (_LINES_PER_STEP + tiles - 1) // tiles if tiles > 1 else 0
    for index in range(blocks):
        _prepare_rows(
            work,
            (table, pitch, shift, rows, taps, depth),
            balance + 3 * MOST_THIRD * index,
            3 * third * index,
            third,
        )
        is_last = index == blocks - 1
        low, high = clamp_bounds(code, alpha, beta) if is_last else no_bounds()
        panels = weights + height * (index * padded(all_columns) + first_column)
        for column in range(0, columns, PAIRED_PANEL):
            width, panel = min(PAIRED_PANEL, columns - column), panels + height * column
            if column + PAIRED_PANEL < columns:
                ahead = panel + height * PAIRED_PANEL
            else:
                ahead = following if is_last else panels + height * padded(all_columns)
            addends = addends_of(index == 0, column, bias, residual, residual_stride, y, y_stride)
            result = (y + column, y_stride, width, low, high)
            _sweep_panel(width, (work, rows, third, panel, ahead, lines, addends, result))
            if is_last:
                activate(code, alpha, beta, rows, width, y + column, y_stride)
