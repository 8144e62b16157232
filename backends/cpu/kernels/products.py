"""Matrix products and direct convolutions, cut into blocks of rows and columns."""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.kernels import gemm, paired
from dataflow_rt.backends.cpu.kernels.gemm import moved, padded, point_at_rows
from dataflow_rt.backends.cpu.kernels.windows import fill_row, point_at_taps, tap_count
from dataflow_rt.native.compiler import Floats, Ints, inline, kernel
from dataflow_rt.native.pointers import as_rows, is_given


def multiplier(is_paired: int) -> tuple[Any, Any, Any]:
    """One of the two products, with its functions that find a matrix's size and its first block."""
    module = paired if is_paired else gemm
    return module.multiply, module.matrix_size, module.first_block


@inline
def locate_block(item: int, rows: int, columns: int, blocking: Ints) -> tuple[int, int, int, int, int]:
    """An item's group, first row, row count, first column and column count. See `Blocking`."""
    row_blocks, row_unit, column_blocks, column_unit, rows_outermost = (
        blocking[0],
        blocking[1],
        blocking[2],
        blocking[3],
        blocking[4],
    )
    group, item = divmod(item, row_blocks * column_blocks)
    if rows_outermost:
        row_block, column_block = divmod(item, column_blocks)
    else:
        column_block, row_block = divmod(item, row_blocks)
    row, row_count = _share(row_block, row_blocks, rows, row_unit)
    column, column_count = _share(column_block, column_blocks, columns, column_unit)
    return group, row, row_count, column, column_count


@inline
def _share(index: int, shares: int, length: int, unit: int) -> tuple[int, int]:
    units = (length + unit - 1) // unit
    start = units * index // shares * unit
    return start, min(units * (index + 1) // shares * unit, length) - start


def product(is_paired: int) -> Any:
    multiply, matrix_size, first_block = multiplier(is_paired)

    @kernel
    def multiply_blocks(
        first: int,
        last: int,
        scratch: Floats,
        blocking: Ints,
        work_floats: int,
        groups: Ints,
        x: Floats,
        x_stride: int,
        window: Ints,
        rows: int,
        depth: int,
        weights: Floats,
        columns: int,
        bias: Floats,
        residual: Floats,
        residual_stride: int,
        y: Floats,
        y_stride: int,
        code: int,
        alpha: float,
        beta: float,
    ) -> None:
        """`groups` has three numbers for each product: its offset in x, its matrix, its offset in y.

        Rows of x are `x_stride` apart, unless a window gives them.
        """
        taps = tap_count(window) if is_given(window) else 1
        padding = scratch + work_floats
        table, size = as_rows(padding + padded(depth)), matrix_size(taps * depth, columns)
        if is_given(window):
            fill_row(padding, depth, 0.0)
        pointed_at = (-1, -1)
        for item in range(first, last):
            group, row, count, column, width = locate_block(item, rows, columns, blocking)
            x_offset, y_offset = groups[3 * group], groups[3 * group + 2] + column
            matrix = weights + groups[3 * group + 1] * size
            if pointed_at != (group, row):
                pointed_at = (group, row)
                if is_given(window):
                    point_at_taps(table, count, x + x_offset, window, row, count, padding)
                else:
                    point_at_rows(table, x + (x_offset + row * x_stride), x_stride, count)
            next_group, _, _, next_column, _ = locate_block(item + 1, rows, columns, blocking)
            following = first_block(matrix + (next_group - group) * size, taps * depth, next_column)
            addends = (
                moved(bias, y_offset),
                moved(residual, y_offset + row * residual_stride),
                residual_stride,
            )
            result = (y + (y_offset + row * y_stride), y_stride, code, alpha, beta)
            left, right = (table, count, 0, count, taps, depth), (matrix, columns, column, width)
            multiply(*left, *right, *addends, *result, following, scratch)

    return multiply_blocks
