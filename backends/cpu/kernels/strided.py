"""Kernels over tensors of any strides: copies, and chains of elementwise functions.

Both walk a `space`: the number of outer axes, a block's rows and columns, and then the sizes of the
outer axes, the rows and the columns. Each tensor has a stride for each of those. An item is one block.
"""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.functions import apply_binary, apply_unary
from dataflow_rt.backends.cpu.native.layout import Code
from dataflow_rt.backends.cpu.native.numbers import pointer_to_bits
from dataflow_rt.backends.cpu.native.simd import transpose_square
from dataflow_rt.native.compiler import Bytes, Floats, Ints, inline, kernel
from dataflow_rt.native.pointers import as_ints, as_rows, copy_bytes


@inline
def find_block(item: int, space: Ints, strides: Ints) -> tuple[int, int, int]:
    """The offset of an item's block in one tensor, and its rows and columns."""
    outer, block_rows, block_columns, sizes = space[0], space[1], space[2], space + 3
    rows, columns = sizes[outer], sizes[outer + 1]
    item, column = divmod(item, (columns + block_columns - 1) // block_columns)
    item, row = divmod(item, (rows + block_rows - 1) // block_rows)
    row, column = row * block_rows, column * block_columns
    offset = row * strides[outer] + column * strides[outer + 1]
    for axis in range(outer - 1, -1, -1):
        item, index = divmod(item, sizes[axis])
        offset += index * strides[axis]
    return offset, min(block_rows, rows - row), min(block_columns, columns - column)


@inline
def _copy_elements(
    y: Any, y_stride: int, y_step: int, x: Any, x_stride: int, x_step: int, rows: int, columns: int
) -> None:
    if columns < rows and columns < LANES:
        y_stride, y_step, x_stride, x_step, rows, columns = y_step, y_stride, x_step, x_stride, columns, rows
    for row in range(rows):
        for column in range(columns):
            y[row * y_stride + column * y_step] = x[row * x_stride + column * x_step]


def copy(itemsize: int) -> Any:
    as_elements = pointer_to_bits(itemsize)

    @kernel
    def copy_blocks(
        first: int,
        last: int,
        scratch: Bytes,
        space: Ints,
        source: Bytes,
        source_strides: Ints,
        target: Bytes,
        target_strides: Ints,
    ) -> None:
        x_stride, x_step = source_strides[space[0]], source_strides[space[0] + 1]
        y_stride, y_step = target_strides[space[0]], target_strides[space[0] + 1]
        for item in range(first, last):
            offset, rows, columns = find_block(item, space, source_strides)
            x, y = (
                as_elements(source) + offset,
                as_elements(target) + find_block(item, space, target_strides)[0],
            )
            if x_step == 1 and y_step == 1 and columns * itemsize >= 32:
                for row in range(rows):
                    copy_bytes(y + row * y_stride, x + row * x_stride, columns * itemsize)
            elif itemsize == 4 and x_stride == 1 and y_step == 1 and min(rows, columns) >= LANES:
                for row in range(0, rows, LANES):  # The last squares overlap their neighbours.
                    for column in range(0, columns, LANES):
                        r, c = min(row, rows - LANES), min(column, columns - LANES)
                        transpose_square(y + (r * y_stride + c), y_stride, x + (r + c * x_step), x_step)
            elif columns == 3 and y_stride == 3 and y_step == 1 and x_stride == 1:
                for row in range(rows):  # Colour planes to pixels. LLVM vectorises it for a constant count.
                    y[3 * row], y[3 * row + 1], y[3 * row + 2] = x[row], x[row + x_step], x[row + 2 * x_step]
            else:
                _copy_elements(y, y_stride, y_step, x, x_stride, x_step, rows, columns)

    return copy_blocks


@kernel
def chain(
    first: int,
    last: int,
    scratch: Floats,
    space: Ints,
    strides: Ints,
    inputs: int,
    steps: int,
    program: Ints,
    parameters: Floats,
    y: Floats,
    x0: Floats,
    x1: Floats,
    x2: Floats,
    x3: Floats,
    x4: Floats,
    x5: Floats,
    x6: Floats,
    x7: Floats,
) -> None:
    """A step is (code, a, b), with two parameters. Each value has a block of scratch, should it need one.

    `strides` has a row for each input and then for y, whose columns are adjacent.
    """
    outer, block = space[0], space[1] * space[2]
    values = as_rows(scratch + (inputs + steps) * block)
    value_strides = as_ints(values + (inputs + steps))
    value_steps = value_strides + (inputs + steps)
    sources = (x0, x1, x2, x3, x4, x5, x6, x7)
    y_strides = strides + inputs * (outer + 2)
    for item in range(first, last):
        y_offset, rows, columns = find_block(item, space, y_strides)
        for index in range(inputs + steps):
            values[index], value_strides[index], value_steps[index] = scratch + index * block, columns, 1
        values[inputs + steps - 1], value_strides[inputs + steps - 1] = y + y_offset, y_strides[outer]
        for index in range(inputs):
            own = strides + index * (outer + 2)
            x = sources[index % len(sources)] + find_block(item, space, own)[0]
            if own[outer + 1] == 1 or own[outer + 1] == 0:
                values[index], value_strides[index], value_steps[index] = x, own[outer], own[outer + 1]
            else:
                _copy_elements(values[index], columns, 1, x, own[outer], own[outer + 1], rows, columns)
        for step in range(steps):
            code, a, b = program[3 * step], program[3 * step + 1], program[3 * step + 2]
            target, stride = values[inputs + step], value_strides[inputs + step]
            if Code.ADD <= code <= Code.GATE:
                apply_binary(
                    code,
                    rows,
                    columns,
                    target,
                    stride,
                    values[a],
                    value_strides[a],
                    value_steps[a],
                    values[b],
                    value_strides[b],
                    value_steps[b],
                )
                continue
            x, x_stride = values[a], value_strides[a]
            if not value_steps[a]:
                _copy_elements(target, stride, 1, x, x_stride, 0, rows, columns)
                x, x_stride = target, stride
            apply_unary(
                code,
                parameters[2 * step],
                parameters[2 * step + 1],
                rows,
                columns,
                target,
                stride,
                x,
                x_stride,
            )
