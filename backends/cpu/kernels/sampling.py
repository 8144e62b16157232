"""Reads channels-last images at the fractional positions of a grid."""

from __future__ import annotations

import math

from numpy import float32

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.native.simd import fma, load_some, store_some
from dataflow_rt.native.compiler import Bytes, Floats, inline, kernel


@inline
def _taps(unit: float, size: int, aligns_corners: int) -> tuple[int, float32]:
    """The pixel before a position, which is given from -1 to 1, and the weight of the one after it."""
    one, half, span = float32(1), float32(0.5), float32(size)
    position = (unit + one) * half * (span - one) if aligns_corners else ((unit + one) * span - one) * half
    if math.isnan(position):
        return 0, position
    position = min(max(position, float32(-2)), span + one)
    before = math.floor(position)
    return before, position - float32(before)


@kernel
def bilinear(
    first: int,
    last: int,
    scratch: Bytes,
    x: Floats,
    height: int,
    width: int,
    channels: int,
    grid: Floats,
    points: int,
    aligns_corners: int,
    repeats_border: int,
    y: Floats,
) -> None:
    """An item is one of each image's `points`."""
    for item in range(first, last):
        image = x + item // points * height * width * channels
        column, right = _taps(grid[2 * item], width, aligns_corners)
        line, down = _taps(grid[2 * item + 1], height, aligns_corners)
        target = y + item * channels
        for corner in range(4):
            v, u = line + corner // 2, column + corner % 2
            weight = (down if corner // 2 else 1 - down) * (right if corner % 2 else 1 - right)
            pixel = image + (min(max(v, 0), height - 1) * width + min(max(u, 0), width - 1)) * channels
            is_read = repeats_border or (0 <= v < height and 0 <= u < width)
            for channel in range(0, channels, LANES):
                count = channels - channel
                value = load_some(pixel + channel, count if is_read else 0)
                earlier = load_some(target + channel, count if corner else 0)
                store_some(target + channel, fma(value, weight, earlier), count)
