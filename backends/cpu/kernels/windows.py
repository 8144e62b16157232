"""Turns a window table into pointers, for everything that slides over channels-last images."""

from __future__ import annotations

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.native.layout import (
    COLUMN_TAPS,
    COLUMNS,
    IMAGE_STRIDE,
    LINE_TAPS,
    LINES,
    PADDING,
    WINDOW_HEADER,
)
from dataflow_rt.backends.cpu.native.simd import store
from dataflow_rt.native.compiler import Floats, Ints, Rows, inline, routine


@inline
def tap_count(window: Ints) -> int:
    return window[LINE_TAPS] * window[COLUMN_TAPS]


@routine
def point_at_taps(
    table: Rows, pitch: int, x: Floats, window: Ints, first: int, count: int, padding: Floats
) -> None:
    """table[tap * pitch + i] becomes the pixel that output position first + i reads, or `padding`."""
    lines, columns, column_taps = window[LINES], window[COLUMNS], window[COLUMN_TAPS]
    line_offsets = window + WINDOW_HEADER
    column_offsets = line_offsets + lines * window[LINE_TAPS]
    image, line, column = first // columns // lines, first // columns % lines, first % columns
    while count:
        run = min(count, columns - column)
        for line_tap in range(window[LINE_TAPS]):
            start = image * window[IMAGE_STRIDE] + line_offsets[line_tap * lines + line]
            for column_tap in range(column_taps):
                pointers = table + (line_tap * column_taps + column_tap) * pitch
                offsets = column_offsets + (column_tap * columns + column)
                for index in range(run):
                    offset = start + offsets[index]
                    pointers[index] = x + offset if offset > PADDING // 2 else padding
        table += run
        count -= run
        column, line = 0, line + 1
        if line == lines:
            image, line = image + 1, 0


@inline
def fill_row(row: Floats, count: int, value: float) -> None:
    """The row has room for whole vectors."""
    for index in range(0, count, LANES):
        store(row + index, value)
