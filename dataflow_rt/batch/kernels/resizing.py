"""Resizes an image with pixels of four bytes, first across and then down.

Both passes blend runs of neighbouring pixels, which makes whole vectors. For that, the first pass turns a
strip of lines on its side. A table has a line for each pixel of the result: the first pixel that it reads,
how many, and their weights.
"""

from __future__ import annotations

from dataflow_rt.batch.kernels.layout import RUN, WEIGHT_BITS
from dataflow_rt.native.compiler import Bytes, Int32s, inline, routine
from dataflow_rt.native.pointers import as_bytes, as_int32s, stack_ints

_RUN_BYTES = 4 * RUN
_RUN_WORDS, _SUM_WORDS = _RUN_BYTES // 8, _RUN_BYTES // 2


@inline
def _blend(result: Bytes, pixels: Int32s, step: int, line: Int32s) -> None:
    sums = as_int32s(stack_ints(_SUM_WORDS))
    for at in range(_RUN_BYTES):
        sums[at] = 1 << (WEIGHT_BITS - 1)
    for tap in range(line[1]):
        source, weight = as_bytes(pixels + (line[0] + tap) * step), line[2 + tap]
        for at in range(_RUN_BYTES):
            sums[at] += source[at] * weight
    for at in range(_RUN_BYTES):
        result[at] = min(max(sums[at] >> WEIGHT_BITS, 0), 255)


@routine
def across(
    image: Int32s,
    pitch: int,
    lines: int,
    width: int,
    table: Int32s,
    table_pitch: int,
    strip: Int32s,
    result: Int32s,
    columns: int,
) -> None:
    """`strip` has room for `width` runs. The result has whole runs of lines, and its lines whole runs."""
    run, result_pitch = as_int32s(stack_ints(_RUN_WORDS)), -(-columns // RUN) * RUN
    for index in range(-(-lines // RUN)):
        for line in range(RUN):
            source = image + min(index * RUN + line, lines - 1) * pitch
            for column in range(width):
                strip[column * RUN + line] = source[column]
        for column in range(columns):
            _blend(as_bytes(run), strip, RUN, table + column * table_pitch)
            for line in range(RUN):
                result[(index * RUN + line) * result_pitch + column] = run[line]


@routine
def down(
    image: Int32s, table: Int32s, table_pitch: int, result: Bytes, lines: int, columns: int, channels: int
) -> None:
    """The image is what `across` made. The result has only the first one or three of each pixel's bytes."""
    run, runs = as_bytes(stack_ints(_RUN_WORDS)), -(-columns // RUN)
    for line in range(lines):
        for index in range(runs):
            _blend(run, image + index * RUN, runs * RUN, table + line * table_pitch)
            target = result + (line * columns + index * RUN) * channels
            for pixel in range(min(RUN, columns - index * RUN)):
                if channels == 1:
                    target[pixel] = run[4 * pixel]
                else:
                    for channel in range(3):
                        target[3 * pixel + channel] = run[4 * pixel + channel]
