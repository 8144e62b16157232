"""Depthwise convolution, in runs of adjacent pixels."""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.functions import activate, clamp_bounds
from dataflow_rt.backends.cpu.kernels.gemm import moved, padded
from dataflow_rt.backends.cpu.kernels.windows import fill_row, point_at_taps
from dataflow_rt.backends.cpu.native.layout import COLUMN_TAPS, COLUMNS, LINE_TAPS, MOST_RUNS, RUN_PIXELS
from dataflow_rt.backends.cpu.native.tile import (
    add_rows,
    add_some_rows,
    clamp_tile,
    sliding_products,
    store_some_rows,
    zero_tile,
)
from dataflow_rt.native.compiler import Floats, Ints, inline, kernel
from dataflow_rt.native.pointers import as_rows, is_given


def convolve(taps: int, stride: int, dilation: int) -> Any:
    """For a filter with this geometry along the last axis."""
    zero, add_line = zero_tile(RUN_PIXELS, 1), sliding_products(taps, stride, dilation)

    @inline
    def convolve_vector(channel: int, count: int, left: Any, addends: Any, result: Any) -> None:
        table, line_pitch, lines, weights = left
        bias, residual, residual_stride = addends
        y, y_stride, live, low, high = result
        sums = add_rows(zero(), bias + channel, 0, count) if is_given(bias) else zero()
        for tap in range(lines):
            w = weights + (channel * lines + tap * LANES) * taps
            sums = add_line(sums, table + tap * line_pitch, channel, count, w)
        if is_given(residual):
            sums = add_some_rows(sums, residual + channel, residual_stride, count, live)
        store_some_rows(clamp_tile(sums, low, high), y + channel, y_stride, count, live)

    @kernel
    def convolve_runs(
        first: int,
        last: int,
        scratch: Floats,
        x: Floats,
        window: Ints,
        runs: int,
        runs_per_item: int,
        width: int,
        channels: int,
        weights: Floats,
        bias: Floats,
        residual: Floats,
        residual_stride: int,
        y: Floats,
        y_stride: int,
        code: int,
        alpha: float,
        beta: float,
    ) -> None:
        """The window's columns are runs, over lines of `width` pixels.

        Weights are [channels / LANES, taps, LANES]. Scratch is a row of padding, then the table.
        """
        table, lines = as_rows(scratch + padded(channels)), window[LINE_TAPS]
        fill_row(scratch, channels, 0.0)
        low, high = clamp_bounds(code, alpha, beta)
        whole = channels // LANES * LANES
        for item in range(first, last):
            count = min(runs_per_item, runs - item * runs_per_item)
            point_at_taps(table, MOST_RUNS, x, window, item * runs_per_item, count, scratch)
            line, run = divmod(item * runs_per_item, window[COLUMNS])
            column, line_pitch = run * RUN_PIXELS, window[COLUMN_TAPS] * MOST_RUNS
            start = pixel = line * width + column
            for index in range(count):
                live = min(RUN_PIXELS, width - column)
                left = (table + index, line_pitch, lines, weights)
                addends = (bias, moved(residual, pixel * residual_stride), residual_stride)
                result = (y + pixel * y_stride, y_stride, live, low, high)
                for channel in range(0, whole, LANES):
                    convolve_vector(channel, LANES, left, addends, result)
                if whole < channels:
                    convolve_vector(whole, channels - whole, left, addends, result)
                pixel += live
                column = column + RUN_PIXELS if column + RUN_PIXELS < width else 0
            activate(code, alpha, beta, pixel - start, channels, y + start * y_stride, y_stride)

    return convolve_runs
