"""Winograd's transform of weights that change between calls."""

from __future__ import annotations

from dataflow_rt.backends.cpu.host import LANES, PANEL
from dataflow_rt.backends.cpu.kernels.gemm import padded
from dataflow_rt.backends.cpu.native.simd import Vector, fma, load, load_some, store
from dataflow_rt.native.compiler import Floats, inline, kernel


@inline
def _widen(a: Vector, b: Vector, c: Vector) -> tuple[Vector, ...]:
    """Gw, for the points 0, 1, -1, 2, -2 and infinity."""
    near, far = (a + c) * (-1 / 6), fma(a, 1 / 24, c * (1 / 6))
    return a * 0.25, fma(b, -1 / 6, near), fma(b, 1 / 6, near), fma(b, 1 / 12, far), fma(b, -1 / 12, far), c


@kernel
def transform(
    first: int,
    last: int,
    scratch: Floats,
    w: Floats,
    line_stride: int,
    column_stride: int,
    depth_stride: int,
    depth: int,
    columns: int,
    y: Floats,
) -> None:
    """[3, 3, depth, columns] to 36 packed matrices. An item is one row of one panel."""
    size = depth * padded(columns)
    for item in range(first, last):
        column, row = item // depth * PANEL, item % depth
        width = min(PANEL, columns - column)
        for offset in range(0, width, LANES):
            for tap in range(3):
                x, lanes = w + (tap * column_stride + row * depth_stride + column + offset), width - offset
                values = _widen(
                    load_some(x, lanes),
                    load_some(x + line_stride, lanes),
                    load_some(x + 2 * line_stride, lanes),
                )
                for line in range(6):
                    store(scratch + (3 * line + tap) * PANEL + offset, values[line])
        # A plane's row is written whole, since the planes compete for the same sets of the cache.
        target = y + (column * depth + row * padded(width))
        for line in range(6):
            for offset in range(0, width, LANES):
                taps = scratch + (3 * line * PANEL + offset)
                values = _widen(load(taps), load(taps + PANEL), load(taps + 2 * PANEL))
                for index in range(6):
                    store(target + ((6 * line + index) * size + offset), values[index])
