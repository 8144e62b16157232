"""A matrix product that runs faster than the multipliers' peak, on cores with separate adders.

Winograd's inner product of 1968 trades a multiplication for two additions:

    x0*w0 + x1*w1 = (x0 + w1) * (x1 + w0) - x0*x1 - w0*w1

The last two terms are summed once for each row and once for each column. Two thirds of every sum are
paired like this and the last third is plain, which keeps two multipliers and two adders all busy.

Adding x to w is accurate only where they are of one size. So the weights are balanced when they are
packed, and each row is brought to the same size here, all by powers of two. A row that cannot be (all
zeros, not finite, or of extreme size) takes the plain product.
"""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.host import LANES, TILE_ROWS
from dataflow_rt.backends.cpu.kernels.functions import activate, clamp_bounds
from dataflow_rt.backends.cpu.kernels.gemm import addends_of, by_width, finish_tile, padded, prefetch_step
from dataflow_rt.backends.cpu.native.compiler import Floats, Rows, inline, routine
from dataflow_rt.backends.cpu.native.layout import PAIRED_PANEL, PAIRED_PITCH, Code, paired_blocks
from dataflow_rt.backends.cpu.native.pointers import as_bytes, prefetch
from dataflow_rt.backends.cpu.native.simd import (
    first_lane,
    fma,
    keep_some,
    load,
    load_some,
    power_of_two_below,
    splat,
    sqrt,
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

_blocks = inline(paired_blocks)

# After each row's elements: minus the sum of its pairs' products, the factor that undoes its scaling,
# and the first row from this one on that cannot be paired.
_CORRECTION, _FACTOR, _STOP = PAIRED_PITCH - 1, PAIRED_PITCH - 2, PAIRED_PITCH - 3


@inline
def _prepare_rows(work: Floats, left: Any, balance: Floats, start: int, third: int) -> None:
    """Gather one block of each row, from element `start` of its sum on, balanced and scaled."""
    table, pitch, shift, rows, taps, depth = left
    length = min(3 * third, taps * depth - start)
    first_tap, first_offset = divmod(start, depth)
    for row in range(rows):
        x, squares = work + row * PAIRED_PITCH, splat(0.0)
        tap, offset, done = first_tap, first_offset, 0
        while done < length:
            run, source = min(depth - offset, length - done), table[tap * pitch + row] + (shift + offset)
            for index in range(0, run, LANES):
                value = load_some(source + index, run - index) * load(balance + (start + done + index))
                store(x + (done + index), value)
                squares = fma(value, value, squares)
            tap, offset, done = tap + 1, 0, done + run
        for index in range(length, 3 * third, LANES):
            store(x + index, 0.0)
        x[_FACTOR] = first_lane(total(squares))
    # A pass of its own, so that one row's reductions overlap with the next row's work.
    stop = rows
    for row in range(rows - 1, -1, -1):
        x = work + row * PAIRED_PITCH
        if 1e-30 < x[_FACTOR] < 1e30:
            size = power_of_two_below(sqrt(splat(x[_FACTOR]) * (2 / splat(length))))
            scale, products = 1.0 / size, splat(0.0)
            for index in range(0, third, LANES):
                pair = (
                    keep_some(load(x + index), third - index, 0.0),
                    load_some(x + (third + index), third - index),
                )
                products = fma(pair[0], pair[1], products)
            for index in range(0, length, LANES):
                store(x + index, load(x + index) * scale)
            x[_CORRECTION], x[_FACTOR] = -first_lane(total(products) * scale * scale), first_lane(size)
        else:
            stop, x[_FACTOR] = row, 1
        x[_STOP] = stop


@inline
def _sweep(zero: Tile, row: int, stop: int, block: Any) -> int:
    """A block of weights is its columns' corrections, their factors, and three rows for each step."""
    work, _, third, weights, ahead, ahead_step, addends, result = block
    width = row_length(zero)
    ahead += row // TILE_ROWS * third * 3 * ahead_step
    while row + tile_rows(zero) <= stop:
        x = rows_at(zero, work + row * PAIRED_PITCH, PAIRED_PITCH)
        sums, w = outer_sum(zero, x, _CORRECTION, weights), weights + 2 * width
        for index in range(third):
            sums = add_paired_products(sums, x, index, third, w)
            w += 3 * width
            prefetch(ahead)
            prefetch(ahead + 2 * ahead_step)
            ahead += 3 * ahead_step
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
            sums = add_outer_product(sums, x, part * third + index, w)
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
    return blocks * (2 + 3 * third) * padded(columns) + padded(depth) + LANES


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
    """As `gemm.multiply`. Weights are blocks of panels, then the balance; `work` is PAIRED_PITCH for each row."""
    blocks, third = _blocks(taps * depth)
    height = 2 + 3 * third
    balance = weights + blocks * height * padded(all_columns)
    ahead_step = prefetch_step(rows, PAIRED_PANEL)
    for index in range(blocks):
        _prepare_rows(work, (table, pitch, shift, rows, taps, depth), balance, 3 * third * index, third)
        is_last = index == blocks - 1
        low, high = clamp_bounds(code if is_last else Code.ADD.value, alpha, beta)
        panels = weights + height * (index * padded(all_columns) + first_column)
        for column in range(0, columns, PAIRED_PANEL):
            width, panel = min(PAIRED_PANEL, columns - column), panels + height * column
            if column + PAIRED_PANEL < columns:
                ahead = panel + height * PAIRED_PANEL
            else:
                ahead = following if is_last else panels + height * padded(all_columns)
            addends = addends_of(index == 0, column, bias, residual, residual_stride, y, y_stride)
            result = (y + column, y_stride, width, low, high)
            _sweep_panel(width, (work, rows, third, panel, as_bytes(ahead), ahead_step, addends, result))
            if is_last:
                activate(code, alpha, beta, rows, width, y + column, y_stride)
