"""Windows over images of bytes: padding, depthwise convolution and pooling.

Padded lines are staged with their columns dealt out to `phases` runs, as many as the stride. Every tap
of a line of outputs then reads one unbroken run, and vectors are full whatever the number of channels.
"""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.host import BYTE_LANES
from dataflow_rt.backends.cpu.kernels.scaling import load_four, load_scales, load_storage, to_bytes
from dataflow_rt.backends.cpu.native.integers import (
    Words,
    greater_bytes,
    load_bytes,
    load_words,
    splat_byte,
    splat_word,
    store_bytes,
    store_words,
)
from dataflow_rt.backends.cpu.native.quads import dot, interleave, transpose_blocks
from dataflow_rt.native.compiler import Bytes, Int32s, Ints, inline, kernel, routine


@inline
def _fill(target: Bytes, count: int, value: Words) -> None:
    for index in range(0, count, BYTE_LANES):
        store_words(target + index, value)


@routine
def stage_lines(
    target: Bytes, image: Bytes, first: int, count: int, staging: Ints, fill: int, flip: int
) -> None:
    """Lines of one padded image, with every byte flipped. See `Staging`; each run has a vector to spare."""
    height, width, channels, top, left = staging[0], staging[1], staging[2], staging[3], staging[4]
    phases, columns, pitch = staging[5], staging[6], staging[7]
    padding, flips = splat_byte(fill ^ flip), splat_byte(flip)
    for phase in range(phases):
        start = min((left - phase + phases - 1) // phases, columns)
        stop = min((left + width - phase + phases - 1) // phases, columns)
        runs, length = (1, (stop - start) * channels) if phases == 1 else (stop - start, channels)
        for line in range(first - top, first - top + count):
            y = target + ((line + top - first) * phases + phase) * pitch
            if not 0 <= line < height:
                _fill(y, columns * channels, padding)
                continue
            _fill(y, start * channels, padding)
            offset = (line * width + start * phases + phase - left) * channels
            x, y, remaining = image + offset, y + start * channels, height * width * channels - offset
            for _ in range(runs):
                for index in range(0, length, BYTE_LANES):
                    store_words(y + index, load_bytes(x + index, remaining - index) ^ flips)
                x += phases * channels
                y += length
                remaining -= phases * channels
            _fill(y, (columns - stop) * channels, padding)


@kernel
def stage(
    first: int,
    last: int,
    scratch: Bytes,
    x: Bytes,
    staging: Ints,
    lines: int,
    fill: Bytes,
    flip: int,
    y: Bytes,
) -> None:
    """An item is one of each image's `lines`."""
    while first < last:
        image, line = divmod(first, lines)
        count = min(lines - line, last - first)
        stage_lines(
            y + first * staging[7],
            x + image * staging[0] * staging[1] * staging[2],
            line,
            count,
            staging,
            fill[0],
            flip,
        )
        first += count


@inline
def _stage_item(
    item: int, scratch: Bytes, x: Bytes, staging: Ints, walk: Ints, fill: int, flip: int
) -> tuple[int, int]:
    """Stage what an item reads, and give its first output line, over all images, and its number of lines."""
    lines, lines_per_item, stride, reach = walk[0], walk[1], walk[2], walk[3]
    image, block = divmod(item, (lines + lines_per_item - 1) // lines_per_item)
    line = block * lines_per_item
    count = min(lines_per_item, lines - line)
    source = x + image * staging[0] * staging[1] * staging[2]
    stage_lines(scratch, source, line * stride, (count - 1) * stride + reach, staging, fill, flip)
    return image * lines + line, count


def _dots(planes: int) -> Any:
    @inline
    def add_dots(sums: Any, x: Any, weights: Bytes) -> Any:
        for plane in range(planes):
            w = load_four(weights + 4 * plane * BYTE_LANES, BYTE_LANES)
            sums = (
                dot(sums[0], x[0], w[0]),
                dot(sums[1], x[1], w[1]),
                dot(sums[2], x[2], w[2]),
                dot(sums[3], x[3], w[3]),
            )
        return sums

    return add_dots


def depthwise(taps: int, planes: int, scaling: int) -> Any:
    add_dots, fours = _dots(planes), taps // 4
    step = 4 * planes * BYTE_LANES
    weights_step = (fours + taps % 4) * step

    @inline
    def window_sums(x: Bytes, offsets: Ints, weights: Bytes) -> Any:
        sums = (splat_word(0), splat_word(0), splat_word(0), splat_word(0))
        for group in range(fours):
            at = offsets + 4 * group
            quads = interleave(
                load_words(x + at[0]), load_words(x + at[1]), load_words(x + at[2]), load_words(x + at[3])
            )
            sums = add_dots(sums, quads, weights + group * step)
        for single in range(taps % 4):  # Its weights are zero but for one byte of each word.
            quad = transpose_blocks(load_words(x + offsets[4 * fours + single]))
            sums = add_dots(sums, (quad, quad, quad, quad), weights + (fours + single) * step)
        return sums

    @kernel
    def convolve(
        first: int,
        last: int,
        scratch: Bytes,
        x: Bytes,
        staging: Ints,
        walk: Ints,
        offsets: Ints,
        fill: int,
        flip: int,
        length: int,
        y: Bytes,
        weights: Bytes,
        scales: Int32s,
        period: int,
        storage: Ints,
    ) -> None:
        """A line of y has `length` bytes, and its channels line up with vectors again after `period`."""
        line_step, limits = walk[2] * staging[5] * staging[7], load_storage(storage)
        for item in range(first, last):
            start, lines = _stage_item(item, scratch, x, staging, walk, fill, flip)
            for phase in range(0, min(period, length), BYTE_LANES):
                own, w = load_scales(scales + phase, period), weights + phase // BYTE_LANES * weights_step
                for line in range(lines):
                    source, target, position = scratch + line * line_step, y + (start + line) * length, phase
                    while position < length:
                        value = to_bytes(scaling, window_sums(source + position, offsets, w), own, limits)
                        store_bytes(target + position, value, length - position)
                        position += period

    return convolve


@kernel
def max_pool(
    first: int,
    last: int,
    scratch: Bytes,
    x: Bytes,
    staging: Ints,
    walk: Ints,
    offsets: Ints,
    fill: int,
    flip: int,
    length: int,
    y: Bytes,
    taps: int,
) -> None:
    for item in range(first, last):
        start, lines = _stage_item(item, scratch, x, staging, walk, fill, flip)
        for line in range(lines):
            source = scratch + line * walk[2] * staging[5] * staging[7]
            for position in range(0, length, BYTE_LANES):
                value = splat_word(0)
                for tap in range(taps):
                    value = greater_bytes(value, load_words(source + (position + offsets[tap])))
                store_bytes(
                    y + ((start + line) * length + position), value ^ splat_byte(flip), length - position
                )
