"""From 32-bit sums to bytes, a vector of bytes at a time, with each rounding of ops/fixed_point.py."""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.host import BYTE_LANES, LANES
from dataflow_rt.backends.cpu.native.integers import (
    Words,
    bits_as_floats,
    float_bits,
    greater,
    greater_bytes,
    halved_high_product,
    high_product,
    lesser,
    lesser_bytes,
    load_words,
    splat_byte,
    splat_word,
    store_bytes,
    times_double,
    to_floats,
)
from dataflow_rt.backends.cpu.native.layout import (
    BIAS,
    FLIP,
    HIGH,
    LEFT_SHIFT,
    LIMIT,
    LOW,
    MANTISSA,
    RIGHT_SHIFT,
    ZERO_POINT,
    Scaling,
)
from dataflow_rt.backends.cpu.native.quads import in_sequence, narrow, narrow_halved
from dataflow_rt.backends.cpu.native.simd import Vector, clamp
from dataflow_rt.native.compiler import Bytes, Int32s, Ints, inline, routine

# Adding this rounds to even, and leaves the integer in the lowest bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_FAR = 2.0**15


@inline
def round_even(x: Vector) -> Words:
    """Anything far outside a byte's range stays outside it."""
    return float_bits(clamp(x, -_FAR, _FAR) + _ROUNDER) - _ROUNDER_BITS


@inline
def scale_down(x: Words, mantissa: Words, right_shift: Words) -> Words:
    product, shifts = high_product(x, mantissa), lesser(right_shift, 1)
    # All but the last bit go first, so that adding a half cannot overflow.
    return (((product + ((product >> 31) & (0 - shifts))) >> (right_shift - shifts)) + shifts) >> shifts


@inline
def scale_twice(x: Words, mantissa: Words, right_shift: Words, left_shift: Words, limit: Words) -> Words:
    return scale_down(greater(lesser(x, limit), 0 - limit) << left_shift, mantissa, right_shift)


@inline
def _channel_scales(table: Int32s, pitch: int) -> Any:
    return (
        load_words(table + BIAS * pitch),
        load_words(table + MANTISSA * pitch),
        load_words(table + RIGHT_SHIFT * pitch),
        load_words(table + LEFT_SHIFT * pitch),
        load_words(table + LIMIT * pitch),
    )


@inline
def load_scales(table: Int32s, pitch: int) -> Any:
    """The entries of a scaling table for one vector of bytes."""
    first, second = _channel_scales(table, pitch), _channel_scales(table + LANES, pitch)
    return first, second, _channel_scales(table + 2 * LANES, pitch), _channel_scales(table + 3 * LANES, pitch)


@inline
def load_storage(storage: Ints) -> Any:
    return (
        storage[ZERO_POINT],
        splat_byte(storage[LOW]),
        splat_byte(storage[HIGH]),
        splat_byte(storage[FLIP]),
    )


@inline
def scaled(scaling: int, sums: Words, scales: Any) -> Words:
    bias, mantissa, right_shift, left_shift, limit = scales
    sums += bias
    if scaling == Scaling.RECTIFIED:
        # Ties below zero do not matter. The table's shift leaves one bit for `stored` to round.
        return halved_high_product(sums, mantissa) >> right_shift
    if scaling == Scaling.SHRINKING:
        product = high_product(sums, mantissa)
        return (product + (product >> 31)) >> right_shift
    if scaling == Scaling.TWICE:
        return scale_twice(sums, mantissa, right_shift, left_shift, limit)
    if scaling == Scaling.EVEN:
        return round_even(to_floats(sums) * bits_as_floats(mantissa))
    return times_double(sums, mantissa, right_shift)


@inline
def stored(a: Words, b: Words, c: Words, d: Words, storage: Any, halves: bool) -> Words:
    zero_point, low, high, flip = storage
    y = narrow_halved(a, b, c, d, 2 * zero_point + 1) if halves else narrow(a, b, c, d, zero_point)
    return lesser_bytes(greater_bytes(y, low), high) ^ flip


@inline
def to_bytes(scaling: int, sums: Any, scales: Any, storage: Any) -> Words:
    """`scaling` must be a constant, so that only its own code is left."""
    a, b = scaled(scaling, sums[0], scales[0]), scaled(scaling, sums[1], scales[1])
    c, d = scaled(scaling, sums[2], scales[2]), scaled(scaling, sums[3], scales[3])
    return stored(a, b, c, d, storage, scaling == Scaling.RECTIFIED or scaling == Scaling.SHRINKING)


@inline
def load_four(source: Any, step: int) -> Any:
    return (
        load_words(source),
        load_words(source + step),
        load_words(source + 2 * step),
        load_words(source + 3 * step),
    )


@inline
def splat_four(numbers: Ints) -> Any:
    return splat_word(numbers[0]), splat_word(numbers[1]), splat_word(numbers[2]), splat_word(numbers[3])


@inline
def _store_rows(scaling: int, block: Any) -> None:
    sums, count, width, table, pitch, storage, y, y_stride = block
    limits = load_storage(storage)
    for column in range(0, width, BYTE_LANES):
        scales = load_scales(table + column, pitch)
        position, target = column, y + column
        while position < count:
            value = in_sequence(to_bytes(scaling, load_four(sums + position, LANES), scales, limits))
            store_bytes(target, value, min(width - column, count - position))
            position += width
            target += y_stride


@routine
def store_scaled(
    scaling: int,
    sums: Int32s,
    count: int,
    width: int,
    table: Int32s,
    pitch: int,
    storage: Ints,
    y: Bytes,
    y_stride: int,
) -> None:
    """`count` sums, in rows of `width` of which the last may be short. A vector past them may be read."""
    block = (sums, count, width, table, pitch, storage, y, y_stride)
    if scaling == Scaling.RECTIFIED:
        _store_rows(Scaling.RECTIFIED.value, block)
    elif scaling == Scaling.SHRINKING:
        _store_rows(Scaling.SHRINKING.value, block)
    elif scaling == Scaling.TWICE:
        _store_rows(Scaling.TWICE.value, block)
    elif scaling == Scaling.EVEN:
        _store_rows(Scaling.EVEN.value, block)
    else:
        _store_rows(Scaling.AWAY.value, block)
