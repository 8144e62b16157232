"""Depthwise convolution."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dataflow_rt.backends.cpu.generators import narrow
from dataflow_rt.backends.cpu.generators.functions import epilogue
from dataflow_rt.backends.cpu.generators.launching import has_adjacent_columns, launch, row_stride
from dataflow_rt.backends.cpu.generators.matmul import epilogue_tensors
from dataflow_rt.backends.cpu.generators.padding import fill_with_zeros, padded_lines
from dataflow_rt.backends.cpu.generators.windows import POINTER_BYTES, window_table
from dataflow_rt.backends.cpu.host import LANES, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.layout import (
    COLUMN_TAPS,
    LINE_TAPS,
    MOST_RUNS,
    RUN_PIXELS,
    run_positions,
)
from dataflow_rt.lowering.site import Site, channels_last
from dataflow_rt.ops.windows import Window
from dataflow_rt.scheduler.tensors import Tensor

# The kernel is unrolled along the last axis, for filters up to this wide.
MOST_TAPS = 128
_FLOATS_PER_ITEM = 8192


def _pack_now(site: Site, channels: int, taps: int) -> Tensor:
    w = site.input(1, (*range(1, site.operand(1).type.rank), 0))
    padded = site.extra((taps, round_up(channels, LANES)))
    site.permute(replace(w, shape=(taps, channels), strides=(channels, 1)), padded.narrowed(1, 0, channels))
    if channels % LANES:
        fill_with_zeros(site, padded.narrowed(1, channels, -channels % LANES))
    packed = site.extra((padded.shape[1] // LANES, taps, LANES))
    site.permute(replace(padded, shape=packed.shape, strides=(LANES, padded.shape[1], 1)), packed)
    return packed


def convolve(site: Site, window: Window, weights: np.ndarray | None) -> None:
    order = channels_last(len(window.kernel) + 2)
    copies = 2 if window.strides[-1] == 1 and narrow.takes_two_pixels(site, window) else 1
    channels, taps = copies * int(site.operand(1).type.shape[0]), math.prod(window.kernel)

    def pack(w: np.ndarray) -> np.ndarray:
        padded = np.pad(np.tile(w.reshape(-1, taps), (copies, 1)), [(0, -channels % LANES), (0, 0)])
        return padded.reshape(-1, LANES, taps).swapaxes(1, 2)

    variant, nbytes = f"depthwise {channels} by {LANES}", 4 * taps * round_up(channels, LANES)
    packed = (
        _pack_now(site, channels, taps) if weights is None else site.packed(weights, variant, nbytes, pack)
    )
    x = site.input(0, order, has_adjacent_columns)
    if copies > 1:
        x, window = padded_lines(site, x, window), narrow.two_pixel_window(window)
    bias, residual, y = (narrow.two_pixel_result if copies > 1 else epilogue_tensors)(site, order)
    *lines, width = window.output
    geometry = (window.kernel[-1], window.strides[-1], window.dilations[-1])
    in_runs = replace(
        window,
        strides=(*window.strides[:-1], RUN_PIXELS * window.strides[-1]),
        output=(*lines, math.ceil(width / RUN_PIXELS)),
    )
    table = window_table(in_runs, x, run_positions(*geometry))
    runs = x.shape[0] * math.prod(in_runs.output)
    runs_per_item = min(
        math.ceil(runs / site.cores), max(4, min(MOST_RUNS, _FLOATS_PER_ITEM // (RUN_PIXELS * channels)))
    )
    pointers = int(table[LINE_TAPS] * table[COLUMN_TAPS]) * MOST_RUNS
    launch(
        site,
        load_kernel("depthwise.convolve", *geometry),
        math.ceil(runs / runs_per_item),
        y,
        flops=4 * taps * y.size,
        scratch_bytes=4 * round_up(channels, LANES) + POINTER_BYTES * pointers,
        x=x,
        window=table,
        runs=runs,
        runs_per_item=runs_per_item,
        width=width,
        channels=channels,
        weights=packed,
        bias=bias,
        residual=residual,
        residual_stride=row_stride(residual),
        y=y,
        y_stride=row_stride(y),
        **epilogue(site.attributes["activation"]),
    )
