"""Maximum and average pooling."""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.functions import reducer
from dataflow_rt.backends.cpu.kernels.gemm import padded
from dataflow_rt.backends.cpu.kernels.windows import fill_row, point_at_taps, tap_count
from dataflow_rt.backends.cpu.native.simd import load_some, splat, store_some
from dataflow_rt.native.compiler import Floats, Ints, kernel
from dataflow_rt.native.pointers import as_rows, is_given


def pool(takes_maximum: int) -> Any:
    combine, neutral = reducer(takes_maximum)

    @kernel
    def pool_pixels(
        first: int,
        last: int,
        scratch: Floats,
        x: Floats,
        window: Ints,
        pixels: int,
        pixels_per_item: int,
        channels: int,
        factors: Floats,
        positions: int,
        y: Floats,
        y_stride: int,
    ) -> None:
        """Each of an image's `positions` is scaled by its entry in `factors`, if those are given."""
        table, taps = as_rows(scratch + padded(channels)), tap_count(window)
        fill_row(scratch, channels, neutral)
        for item in range(first, last):
            start = item * pixels_per_item
            count = min(pixels_per_item, pixels - start)
            point_at_taps(table, count, x, window, start, count, scratch)
            for pixel in range(count):
                factor = splat(factors[(start + pixel) % positions]) if is_given(factors) else splat(1.0)
                for channel in range(0, channels, LANES):
                    value = splat(neutral)
                    for tap in range(taps):
                        value = combine(
                            value, load_some(table[tap * count + pixel] + channel, channels - channel)
                        )
                    store_some(y + ((start + pixel) * y_stride + channel), value * factor, channels - channel)

    return pool_pixels
