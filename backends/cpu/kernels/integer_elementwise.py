"""Sums and products of bytes, tables, and conversions to and from floats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dataflow_rt.backends.cpu.host import BYTE_LANES, LANES
from dataflow_rt.backends.cpu.kernels.scaling import (
    load_four,
    load_storage,
    round_even,
    scale_down,
    scale_twice,
    splat_four,
    stored,
)
from dataflow_rt.backends.cpu.kernels.strided import find_block
from dataflow_rt.backends.cpu.native.integers import (
    Words,
    any_set,
    greatest,
    load_bytes,
    load_widened,
    splat_byte,
    splat_word,
    store_bytes,
    store_narrowed,
    to_floats,
    truncated,
)
from dataflow_rt.backends.cpu.native.layout import RUN
from dataflow_rt.backends.cpu.native.quads import HAS_BYTE_TABLES, in_sequence, interleave, look_up
from dataflow_rt.backends.cpu.native.simd import (
    Vector,
    first_lane,
    if_less,
    largest,
    load_some,
    splat,
    store_some,
    total,
)
from dataflow_rt.native.compiler import Bytes, Floats, Ints, inline, kernel
from dataflow_rt.ops.integer_arithmetic import HEADROOM_BITS


@inline
def _estimate(a: Words, b: Words, line: Any, doubts: Words) -> tuple[Words, Words]:
    """A sum in one step. `doubts` gains bits if its error could change how it rounds."""
    a_factor, b_factor, constant, error, shift = line
    least = a * a_factor + b * b_factor + constant
    return least >> shift, doubts | (least ^ (least + error))


def arithmetic(multiplies: int) -> Any:
    @inline
    def combine(a: Words, b: Words, numbers: Any) -> Words:
        (a_zero, a_mantissa, a_shift), (b_zero, b_mantissa, b_shift), sign, scale = numbers
        if multiplies:
            return scale_twice((a - a_zero) * (b - b_zero), *scale)
        a = scale_down((a - a_zero) << HEADROOM_BITS, a_mantissa, a_shift)
        b = scale_down((b - b_zero) << HEADROOM_BITS, b_mantissa, b_shift)
        return scale_twice(a + ((b ^ sign) - sign), *scale)

    @inline
    def operand(row: Bytes, step: int, column: int, count: int, flip: Words) -> Any:
        return interleave((load_bytes(row + column, count) if step else splat_byte(row[0])) ^ flip, 0, 0, 0)

    @kernel
    def combine_blocks(
        first: int,
        last: int,
        scratch: Bytes,
        space: Ints,
        strides: Ints,
        a: Bytes,
        b: Bytes,
        flip: int,
        terms: Ints,
        sign: int,
        multiplier: Ints,
        estimate: Ints,
        storage: Ints,
        y: Bytes,
    ) -> None:
        """`terms` has each input's zero point, mantissa and shift. `sign` is -1 to subtract, and else 0."""
        outer, flips, limits = space[0], splat_byte(flip), load_storage(storage)
        numbers = (
            (splat_word(terms[0]), splat_word(terms[1]), splat_word(terms[2])),
            (splat_word(terms[3]), splat_word(terms[4]), splat_word(terms[5])),
            splat_word(sign),
            splat_four(multiplier),
        )
        line = (*splat_four(estimate), splat_word(estimate[4]))
        of_a, of_b, of_y = strides, strides + (outer + 2), strides + 2 * (outer + 2)
        for item in range(first, last):
            offset, rows, columns = find_block(item, space, of_y)
            left, right, target = (
                a + find_block(item, space, of_a)[0],
                b + find_block(item, space, of_b)[0],
                y + offset,
            )
            for _ in range(rows):
                for column in range(0, columns, BYTE_LANES):
                    p = operand(left, of_a[outer + 1], column, columns - column, flips)
                    q = operand(right, of_b[outer + 1], column, columns - column, flips)
                    r, doubts = _estimate(p[0], q[0], line, splat_word(0))
                    s, doubts = _estimate(p[1], q[1], line, doubts)
                    t, doubts = _estimate(p[2], q[2], line, doubts)
                    u, doubts = _estimate(p[3], q[3], line, doubts)
                    if multiplies or any_set(doubts >> line[4]):
                        r, s = combine(p[0], q[0], numbers), combine(p[1], q[1], numbers)
                        t, u = combine(p[2], q[2], numbers), combine(p[3], q[3], numbers)
                    store_bytes(target + column, stored(r, s, t, u, limits, False), columns - column)
                left, right, target = left + of_a[outer], right + of_b[outer], target + of_y[outer]

    return combine_blocks


@kernel
def lookup(first: int, last: int, scratch: Bytes, x: Bytes, count: int, y: Bytes, table: Bytes) -> None:
    """Here and below, an item is a RUN of elements."""
    stop = min(last * RUN, count)
    if HAS_BYTE_TABLES:
        entries = load_four(table, BYTE_LANES)
        for index in range(first * RUN, stop, BYTE_LANES):
            store_bytes(y + index, look_up(load_bytes(x + index, stop - index), *entries), stop - index)
    else:
        for index in range(first * RUN, stop):
            y[index] = table[x[index]]


@kernel
def dequantize(
    first: int,
    last: int,
    scratch: Bytes,
    x: Bytes,
    count: int,
    y: Floats,
    scale: float,
    zero_point: int,
    flip: int,
) -> None:
    stop = min(last * RUN, count)
    for index in range(first * RUN, stop, LANES):
        store_some(
            y + index,
            to_floats((load_widened(x + index, stop - index) ^ flip) - zero_point) * scale,
            stop - index,
        )


@inline
def _away(x: Vector) -> Words:
    whole = truncated(x)
    return whole + truncated((x - to_floats(whole)) * 2.0)


@inline
def _within(x: Vector, low: float, high: float) -> Vector:
    """NaN becomes the lower limit."""
    x = if_less(low, x, x, low)
    return if_less(x, high, x, high)


@inline
def _rounded(x: Floats, index: int, stop: int, scale: float, away: int) -> Words:
    value = _within(load_some(x + index, max(stop - index, 0)) / scale, -512.0, 512.0)
    return _away(value) if away else round_even(value)


@inline
def _quantize_run(x: Floats, start: int, stop: int, y: Bytes, scale: float, away: int, limits: Any) -> None:
    for index in range(start, stop, BYTE_LANES):
        a, b = _rounded(x, index, stop, scale, away), _rounded(x, index + LANES, stop, scale, away)
        c, d = (
            _rounded(x, index + 2 * LANES, stop, scale, away),
            _rounded(x, index + 3 * LANES, stop, scale, away),
        )
        store_bytes(y + index, in_sequence(stored(a, b, c, d, limits, False)), stop - index)


@kernel
def quantize(
    first: int,
    last: int,
    scratch: Bytes,
    x: Floats,
    count: int,
    y: Bytes,
    scale: float,
    away: int,
    storage: Ints,
) -> None:
    _quantize_run(x, first * RUN, min(last * RUN, count), y, scale, away, load_storage(storage))


@inline
def _extremes(x: Floats, start: int, stop: int) -> tuple[float, float]:
    """The lowest and the highest of some floats and zero. Both are NaN if any is NaN or infinite."""
    low, high, nans = splat(0.0), splat(0.0), splat(0.0)
    for index in range(start, stop, LANES):
        value = load_some(x + index, stop - index)
        low, high, nans = (
            if_less(value, low, value, low),
            if_less(high, value, value, high),
            nans + value * 0.0,
        )
    return -first_lane(largest(0.0 - low) + total(nans)), first_lane(largest(high) + total(nans))


@kernel
def find_ranges(
    first: int, last: int, scratch: Bytes, x: Floats, count: int, share: int, ranges: Floats
) -> None:
    for item in range(first, last):
        ranges[2 * item], ranges[2 * item + 1] = _extremes(x, item * share, min((item + 1) * share, count))


@kernel
def quantize_by_range(
    first: int,
    last: int,
    scratch: Bytes,
    x: Floats,
    count: int,
    ranges: Floats,
    shares: int,
    y: Bytes,
    y_scale: Floats,
    y_zero: Bytes,
) -> None:
    """DynamicQuantizeLinear, from the ranges of shares of x."""
    low, high = _extremes(ranges, 0, 2 * shares)
    scale = np.float32(1) if low == high else (high - low) / np.float32(255)
    zero_point = greatest(round_even(splat(-low / scale))) & 255
    if first == 0:
        y_scale[0], y_zero[0] = scale, zero_point
    limits = zero_point, splat_word(0), splat_word(-1), splat_word(0)
    _quantize_run(x, first * RUN, min(last * RUN, count), y, scale, 0, limits)


@kernel
def quantize_rows(
    first: int,
    last: int,
    scratch: Bytes,
    x: Floats,
    length: int,
    symmetric: int,
    y: Bytes,
    y_scales: Floats,
    y_zeros: Bytes,
) -> None:
    for row in range(first, last):
        source = x + row * length
        lowest, highest = _extremes(source, 0, length)
        low, high = np.float64(lowest), np.float64(highest)
        step = 1.0 if low == high else max(high, -low) / 127 if symmetric else (high - low) / 255
        zero = 0.0 if symmetric or not low < high else -128 - low / step
        zero = math.copysign(np.floor(abs(zero) + 0.5), zero)
        inverse = np.float32(1 / step) if symmetric else np.float32(1) / np.float32(step)
        y_scales[row], y_zeros[row] = step, int(zero)
        for index in range(0, length, LANES):
            value = _within(zero + load_some(source + index, length - index) * inverse, -128.0, 127.0)
            store_narrowed(y + (row * length + index), _away(value), length - index)
