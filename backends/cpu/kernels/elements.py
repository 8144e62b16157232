"""Casts, comparisons, selection, and arithmetic outside float32: plain loops, which LLVM vectorises."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow_rt.backends.cpu.kernels.strided import find_block
from dataflow_rt.backends.cpu.native.elements import DTYPES, OPERATORS
from dataflow_rt.backends.cpu.native.numbers import from_half, pointer_to, pointer_to_bits, to_half
from dataflow_rt.native.compiler import Bytes, Ints, inline, kernel

_FUNCTIONS = {
    "Cast": lambda a, b: a,
    "Not": lambda a, b: a == 0,
    "And": lambda a, b: (a != 0) & (b != 0),
    "Or": lambda a, b: (a != 0) | (b != 0),
    "Xor": lambda a, b: (a != 0) ^ (b != 0),
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "Max": lambda a, b: a if (a > b) | (a != a) else b,
    "Min": lambda a, b: a if (a < b) | (a != a) else b,
    "Equal": lambda a, b: a == b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
}
_unchanged = inline(lambda x: x)


def _conversion(source: np.dtype, target: np.dtype) -> Any:
    if target == np.bool_:
        return inline(lambda x: x != 0)
    if target == np.float16:
        return to_half
    if source.kind != "f" or target.kind == "f":
        return _unchanged
    # LLVM leaves a float out of range undefined. Here it is the least integer, as it is on x86.
    whole = np.int64 if target == np.int64 else np.int32
    limit = np.float32(-np.iinfo(whole).min)
    return inline(lambda x: whole(x if abs(x) < limit else -limit))


@inline
def _adjacent(x: Any, step: int, columns: int, spare: Any) -> Any:
    """A row whose elements lie side by side: its own, or a copy."""
    if step == 1:
        return x
    if step == 0:
        value = x[0]
        for column in range(columns):
            spare[column] = value
    else:
        for column in range(columns):
            spare[column] = x[column * step]
    return spare


def apply(operator: int, source: int, target: int) -> Any:
    name, source_type, target_type = OPERATORS[operator], DTYPES[source], DTYPES[target]
    selects = name == "Where"
    if selects:
        as_source = as_target = pointer_to_bits(source_type.itemsize)
        read = write = _unchanged
    else:
        as_source, as_target = pointer_to(source_type.name), pointer_to(target_type.name)
        read = from_half if source_type == np.float16 else _unchanged
        write = _conversion(source_type, target_type)
    function = inline(_FUNCTIONS["Cast" if selects else name])
    is_binary = name not in ("Cast", "Not")

    @kernel
    def apply_to_blocks(
        first: int,
        last: int,
        scratch: Bytes,
        space: Ints,
        strides: Ints,
        a: Bytes,
        b: Bytes,
        condition: Bytes,
        y: Bytes,
    ) -> None:
        """`strides` has a row for each of a, b, condition and y, whose columns are adjacent."""
        outer, spare = space[0], 8 * space[2]
        of_a, of_b = strides, strides + (outer + 2)
        of_condition, of_y = strides + 2 * (outer + 2), strides + 3 * (outer + 2)
        for item in range(first, last):
            offset, rows, columns = find_block(item, space, of_y)
            out = as_target(y) + offset
            a_row = as_source(a) + find_block(item, space, of_a)[0]
            b_row = as_source(b) + find_block(item, space, of_b)[0] if is_binary else a_row
            flag_row = condition + find_block(item, space, of_condition)[0] if selects else condition
            for _ in range(rows):
                left = _adjacent(a_row, of_a[outer + 1], columns, as_source(scratch))
                right = left
                if is_binary:
                    right = _adjacent(b_row, of_b[outer + 1], columns, as_source(scratch + spare))
                if selects:
                    flags = _adjacent(flag_row, of_condition[outer + 1], columns, scratch + 2 * spare)
                    for column in range(columns):
                        chosen, other = left[column], right[column]
                        out[column] = chosen if flags[column] else other
                else:
                    for column in range(columns):
                        out[column] = write(function(read(left[column]), read(right[column])))
                a_row, b_row = a_row + of_a[outer], b_row + of_b[outer]
                flag_row, out = flag_row + of_condition[outer], out + of_y[outer]

    return apply_to_blocks
