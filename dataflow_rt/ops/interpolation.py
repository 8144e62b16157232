"""Interpolation filters, as the whole positions that a fractional one reads and their weights."""

from __future__ import annotations

import math

from dataflow_rt.ir.types import Array
from dataflow_rt.ops.registry import Namespace


def filter_taps(
    xp: Namespace, positions: Array, mode: str, cubic_a: float = -0.75, stretch: float = 1.0
) -> tuple[Array, Array]:
    """Whole positions, as floats, and weights: each is (taps, *positions.shape).

    `mode` is "linear" or "cubic". A `stretch` above 1 widens the filter, for antialiasing.
    """
    radius = math.ceil(stretch * (1 if mode == "linear" else 2))
    steps = xp.arange(1 - radius, radius + 1, dtype=positions.dtype).reshape(-1, *(1,) * positions.ndim)
    whole = xp.floor(positions) + steps
    distance = xp.abs(whole - positions) / stretch
    if mode == "linear":
        return whole, xp.maximum(1 - distance, 0)
    # Keys' cubic convolution filter, factored so that it is exactly 0 at whole distances.
    near = (distance - 1) * (((cubic_a + 2) * distance - 1) * distance - 1)
    far = cubic_a * (distance - 1) * xp.minimum(distance - 2, 0) ** 2
    return whole, xp.where(distance <= 1, near, far)
