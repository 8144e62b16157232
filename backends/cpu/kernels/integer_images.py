"""Sums over boxes of bytes, bilinear resizing, and the position of the largest byte."""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.host import BYTE_LANES, LANES
from dataflow_rt.backends.cpu.kernels.scaling import load_storage, scale_twice, splat_four, stored
from dataflow_rt.backends.cpu.native.integers import (
    Words,
    bits_as_floats,
    float_bits,
    greater,
    greatest,
    lane_numbers,
    load_bytes,
    load_widened,
    splat_byte,
    splat_word,
    store_bytes,
    store_narrowed,
    to_floats,
    truncated,
)
from dataflow_rt.backends.cpu.native.layout import LAST_POSITION
from dataflow_rt.backends.cpu.native.quads import interleave
from dataflow_rt.backends.cpu.native.simd import load, store
from dataflow_rt.native.compiler import Bytes, Floats, Ints, inline, kernel
from dataflow_rt.native.pointers import is_given


@inline
def _finish_sum(total: Words, count: int, zero_point: int, multiplier: Ints) -> Words:
    total -= count * zero_point
    if is_given(multiplier):
        return scale_twice(total, *splat_four(multiplier))
    # A mean with ties away from zero. The quotient of floats is within one, and its remainder says which way.
    sign = total >> 31
    size = (total ^ sign) - sign + count // 2
    mean = truncated(to_floats(size) / count + 0.5)
    mean += (size - mean * count) >> 31
    return (mean ^ sign) - sign


@kernel
def box_sums(
    first: int,
    last: int,
    scratch: Bytes,
    x: Bytes,
    height: int,
    width: int,
    channels: int,
    line_bounds: Ints,
    lines: int,
    column_bounds: Ints,
    columns: int,
    flip: int,
    zero_point: int,
    multiplier: Ints,
    storage: Ints,
    y: Bytes,
) -> None:
    """An item is a vector of one output pixel's channels. Without a multiplier, it takes the mean."""
    limits, flips, zero = load_storage(storage), splat_byte(flip), splat_word(0)
    for item in range(first, last):
        pixel, vector = divmod(item, (channels + BYTE_LANES - 1) // BYTE_LANES)
        image, line, column, channel = (
            pixel // columns // lines,
            pixel // columns % lines,
            pixel % columns,
            vector * BYTE_LANES,
        )
        top, bottom = line_bounds[2 * line], line_bounds[2 * line + 1]
        left, right = column_bounds[2 * column], column_bounds[2 * column + 1]
        a = b = c = d = zero
        for row in range(image * height + top, image * height + bottom):
            for source in range(row * width + left, row * width + right):
                wide = interleave(
                    load_bytes(x + (source * channels + channel), channels - channel) ^ flips, 0, 0, 0
                )
                a, b, c, d = a + wide[0], b + wide[1], c + wide[2], d + wide[3]
        count = (bottom - top) * (right - left)
        a, b = _finish_sum(a, count, zero_point, multiplier), _finish_sum(b, count, zero_point, multiplier)
        c, d = _finish_sum(c, count, zero_point, multiplier), _finish_sum(d, count, zero_point, multiplier)
        store_bytes(y + (pixel * channels + channel), stored(a, b, c, d, limits, False), channels - channel)


def resize(signed: int) -> Any:
    """int8 is weighed in integers, with weights of ten bits, and uint8 in floats. See `quantized_resize`."""
    flip = 128 * signed

    @inline
    def weighed(x: Words, weight: float) -> Any:
        if signed:
            return bits_as_floats(((x ^ flip) - flip) * int(weight * 1024))
        return to_floats(x) * weight

    @inline
    def blended(upper: Floats, lower: Floats, left: int, right: int, weight: float) -> Words:
        if signed:
            before, after = (
                float_bits(load(upper + left)) + float_bits(load(lower + left)),
                float_bits(load(upper + right)) + float_bits(load(lower + right)),
            )
            total = (before << 10) + (after - before) * int(weight * 1024)
            return (total + (total >> 31) + 2**19) >> 20
        rest = 1 - weight
        y = load(upper + left) * rest + load(lower + left) * rest
        return truncated(y + load(upper + right) * weight + load(lower + right) * weight + 0.5)

    @kernel
    def resize_lines(
        first: int,
        last: int,
        scratch: Floats,
        x: Bytes,
        height: int,
        length: int,
        channels: int,
        lines: int,
        line_taps: Ints,
        line_weights: Floats,
        columns: int,
        column_taps: Ints,
        column_weights: Floats,
        y: Bytes,
    ) -> None:
        """An item is a line of y. Scratch has the two lines of x, of `length` bytes, that it lies between."""
        upper, lower = scratch, scratch + (length + 2 * LANES)
        for item in range(first, last):
            image, line = divmod(item, lines)
            top, bottom = (
                x + (image * height + line_taps[2 * line]) * length,
                x + (image * height + line_taps[2 * line + 1]) * length,
            )
            for index in range(0, length, LANES):
                store(
                    upper + index, weighed(load_widened(top + index, length - index), 1 - line_weights[line])
                )
                store(
                    lower + index, weighed(load_widened(bottom + index, length - index), line_weights[line])
                )
            for column in range(columns):
                left, right, weight = (
                    column_taps[2 * column] * channels,
                    column_taps[2 * column + 1] * channels,
                    column_weights[column],
                )
                for channel in range(0, channels, LANES):
                    value = blended(upper + channel, lower + channel, left, right, weight)
                    # Later stores cover what this one writes past its pixel.
                    position = column * channels + channel
                    store_narrowed(
                        y + (item * columns * channels + position), value, columns * channels - position
                    )

    return resize_lines


@kernel
def largest_position(
    first: int, last: int, scratch: Bytes, x: Bytes, rows: int, length: int, flip: int, y: Ints
) -> None:
    """A key has the byte above its position, which counts down so that the first of equals wins."""
    for row in range(first, last):
        best = splat_word(0)
        for index in range(0, length, LANES):
            position = lane_numbers() + index
            value = load_widened(x + (row * length + index), (rows - row) * length - index) ^ flip
            key = value * (LAST_POSITION + 1) + (LAST_POSITION - position)
            best = greater(best, key & ((position - length) >> 31))
        y[row] = LAST_POSITION - (greatest(best) & LAST_POSITION)
