"""The one product of bytes, which serves matrices and convolutions.

Weights are packed in panels as for floats, with four bytes of depth in the place of each float. The sums
of a block go to the first-level cache, and are scaled from there, so that narrow rows share a vector.
"""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.host import FAVOURS_SMALL_WEIGHTS, LANES, MOST_SMALL_WEIGHT, PANEL, TILE_VECTORS
from dataflow_rt.backends.cpu.kernels.functions import activate, clamp_bounds
from dataflow_rt.backends.cpu.kernels.gemm import by_width, padded
from dataflow_rt.backends.cpu.kernels.products import locate_block
from dataflow_rt.backends.cpu.kernels.scaling import store_scaled
from dataflow_rt.backends.cpu.native.integers import Words, bits_as_floats, load_words, splat_word, to_floats
from dataflow_rt.backends.cpu.native.layout import (
    MOST_BYTE_TILE_ROWS,
    SMALL_WEIGHTS_TILE_ROWS,
    byte_tile_rows,
)
from dataflow_rt.backends.cpu.native.quads import dot_products
from dataflow_rt.backends.cpu.native.simd import clamp, load, load_some, store_some
from dataflow_rt.backends.cpu.native.tile import (
    Tile,
    row_length,
    row_pointers,
    store_rows,
    tile_rows,
    zero_tile,
)
from dataflow_rt.native.compiler import (
    Bytes,
    Floats,
    Int32s,
    Ints,
    Rows,
    inline,
    kernel,
    routine,
)
from dataflow_rt.native.pointers import (
    as_floats,
    as_int32s,
    as_rows,
    is_given,
)


def _multiplier(small_weights: bool) -> Any:
    add_dot_products = dot_products(small_weights)

    @inline
    def sweep(zero: Tile, row: int, least: int, block: Any) -> int:
        """Multiply tiles from `row` on, while `least` rows are left. A tile may reach past the last."""
        table, rows, offsets, flip, weights, sums, stride, columns = block
        while row + least <= rows:
            tile, w, pointers = zero, weights, row_pointers(zero, table + row, 0)
            offset = offsets
            while offset[0] >= 0:  # Given a count, LLVM would unroll this loop, and spill.
                tile = add_dot_products(tile, pointers, offset[0], flip, w)
                offset += 1
                w += 4 * row_length(zero)
            store_rows(tile, as_floats(sums + row * stride), stride, columns)
            row += tile_rows(zero)
        return row

    def sweeper(vectors: int) -> Any:
        rows = SMALL_WEIGHTS_TILE_ROWS if small_weights else byte_tile_rows(vectors)
        tall, single = zero_tile(rows, vectors), zero_tile(1, vectors)
        return inline(lambda block: sweep(single(), sweep(tall(), 0, 3, block), 1, block))

    sweep_panel = by_width(sweeper, TILE_VECTORS)

    @inline
    def multiply_panels(
        table: Rows,
        rows: int,
        offsets: Ints,
        quads: int,
        flip: Words,
        weights: Bytes,
        columns: int,
        sums: Int32s,
    ) -> None:
        for column in range(0, columns, PANEL):
            width, panel = min(PANEL, columns - column), weights + column * quads * 4
            sweep_panel(width, (table, rows, offsets, flip, panel, sums + column, columns, width))

    return multiply_panels


_multiply, _multiply_small = _multiplier(False), _multiplier(True)


@routine
def multiply(
    table: Rows, rows: int, offsets: Ints, quads: int, weights: Bytes, columns: int, sums: Int32s
) -> None:
    """`offsets` says how far past a row's pointer each four bytes of its depth lie, and then has -1."""
    _multiply(table, rows, offsets, quads, splat_word(0), weights, columns, sums)


@routine
def multiply_flipped(
    table: Rows, rows: int, offsets: Ints, quads: int, weights: Bytes, columns: int, sums: Int32s
) -> None:
    """For an input whose sign is not the dot product's. A vector of sign bits follows `offsets`."""
    # From memory, since LLVM's code generator never finishes with this constant.
    _multiply(table, rows, offsets, quads, load_words(offsets + (quads + 1)), weights, columns, sums)


@routine
def multiply_small(
    table: Rows, rows: int, offsets: Ints, quads: int, weights: Bytes, columns: int, sums: Int32s
) -> None:
    _multiply_small(table, rows, offsets, quads, splat_word(0), weights, columns, sums)


def _block_multiplier(flips: int) -> Any:
    """A function of the size of the largest weight, and then of `multiply`'s arguments."""
    usual = multiply_flipped if flips else multiply
    small = multiply_small if FAVOURS_SMALL_WEIGHTS and not flips else usual

    @inline
    def multiply_block(largest: Ints, block: Any) -> None:
        if largest[0] <= MOST_SMALL_WEIGHT:
            small(*block)
        else:
            usual(*block)

    return multiply_block


@inline
def _point_at_pixels(table: Rows, x: Bytes, pixels: Ints, first: int, count: int) -> None:
    """`pixels` has the lines and columns of an output image, and the input's step for images and for both."""
    lines, columns, image_step, line_step, column_step = pixels[0], pixels[1], pixels[2], pixels[3], pixels[4]
    image, line, column = first // columns // lines, first // columns % lines, first % columns
    while count:
        run, start = (
            min(count, columns - column),
            x + (image * image_step + line * line_step + column * column_step),
        )
        for index in range(run):
            table[index] = as_floats(start + index * column_step)
        table += run
        count -= run
        column, line = 0, line + 1
        if line == lines:
            image, line = image + 1, 0
    for index in range(MOST_BYTE_TILE_ROWS):
        table[index] = as_floats(x)


@inline
def _locate(item: int, table: Rows, x: Bytes, pixels: Ints, sizes: Ints, blocking: Ints) -> Any:
    """An item's rows, with their pointers in the table, and its columns, also as channels of all groups."""
    rows, columns, group_depth = sizes[0], sizes[1], sizes[2]
    group, row, row_count, column, column_count = locate_block(item, rows, columns, blocking)
    _point_at_pixels(table, x + group * group_depth, pixels, row, row_count)
    return row, row_count, group * padded(columns) + column, group * columns + column, column_count


def quantized_product(flips: int) -> Any:
    multiply_block = _block_multiplier(flips)

    @kernel
    def product(
        first: int,
        last: int,
        scratch: Bytes,
        blocking: Ints,
        sizes: Ints,
        x: Bytes,
        pixels: Ints,
        offsets: Ints,
        quads: int,
        weights: Bytes,
        largest: Ints,
        span: int,
        sums_bytes: int,
        y: Bytes,
        y_stride: int,
        scaling: int,
        scales: Int32s,
        pitch: int,
        period: int,
        storage: Ints,
    ) -> None:
        """`span` columns are scaled together. With a `period`, those are whole rows, taken as one run."""
        sums, table = as_int32s(scratch), as_rows(scratch + sums_bytes)
        for item in range(first, last):
            row, rows, packed, channel, columns = _locate(item, table, x, pixels, sizes, blocking)
            done = 0
            while done < columns:
                width, at = min(span, columns - done), channel + done
                panels = weights + (packed + done) * quads * 4
                multiply_block(largest, (table, rows, offsets, quads, panels, width, sums))
                target = y + (row * y_stride + at)
                store_scaled(
                    scaling,
                    sums,
                    rows * width,
                    period or width,
                    scales + at,
                    pitch,
                    storage,
                    target,
                    period or y_stride,
                )
                done += width

    return product


def scaled_product(flips: int) -> Any:
    multiply_block = _block_multiplier(flips)

    @kernel
    def product(
        first: int,
        last: int,
        scratch: Bytes,
        blocking: Ints,
        sizes: Ints,
        x: Bytes,
        pixels: Ints,
        offsets: Ints,
        quads: int,
        weights: Bytes,
        largest: Ints,
        sums_bytes: int,
        y: Floats,
        y_stride: int,
        totals: Int32s,
        x_zero: Bytes,
        zero_flip: int,
        zero_offset: int,
        x_scale: Floats,
        per_row: int,
        w_scales: Floats,
        bias: Floats,
        residual: Floats,
        residual_stride: int,
        code: int,
        alpha: float,
        beta: float,
    ) -> None:
        """The zero point comes with the input; `totals` are the weights' sums. Without scales, y is int32."""
        sums, table = as_int32s(scratch), as_rows(scratch + sums_bytes)
        low, high = clamp_bounds(code, alpha, beta)
        for item in range(first, last):
            start, rows, packed, channel, columns = _locate(item, table, x, pixels, sizes, blocking)
            for done in range(0, columns, PANEL):
                width, at = min(PANEL, columns - done), channel + done
                panels = weights + (packed + done) * quads * 4
                multiply_block(largest, (table, rows, offsets, quads, panels, width, sums))
                for offset in range(0, width, LANES):
                    column, count = at + offset, width - offset
                    total, w_scale, addend = (
                        load_words(totals + column),
                        load(w_scales + column),
                        load(bias + column),
                    )
                    for row in range(start, start + rows):
                        zero = (x_zero[row * per_row] ^ zero_flip) - zero_offset
                        exact = load_words(sums + ((row - start) * width + offset)) - total * zero
                        value = bits_as_floats(exact)
                        if is_given(x_scale):
                            value = to_floats(exact) * (w_scale * x_scale[row * per_row]) + addend
                            if is_given(residual):
                                value += load_some(residual + (row * residual_stride + column), count)
                            value = clamp(value, low, high)
                        store_some(y + (row * y_stride + column), value, count)
                activate(code, alpha, beta, rows, width, y + (start * y_stride + at), y_stride)

    return product
