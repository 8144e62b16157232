"""Resizes images with Pillow's filters and rounding, which models were trained on, and more quickly."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dataflow_rt.batch.kernels import run_routine
from dataflow_rt.batch.kernels.layout import RUN, WEIGHT_BITS

Box = tuple[float, float, float, float]

# How far each filter reaches, and its weight at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) / -2)),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


class _Axis(NamedTuple):
    """The pixels that are read, and the kernels' table, which counts from the first of them."""

    first: int
    length: int
    table: np.ndarray


def resize(image: np.ndarray, box: Box, interpolation: str, result: np.ndarray) -> None:
    """`image` has an int32 for each pixel. `box` is the part to take: its left, top, right and bottom."""
    height, width, channels = result.shape
    x = _axis(image.shape[1], box[0], box[2], width, interpolation)
    y = _axis(image.shape[0], box[1], box[3], height, interpolation)
    strip = np.empty((x.length, RUN), np.int32)
    narrowed = np.empty([RUN * math.ceil(size / RUN) for size in (y.length, width)], np.int32)
    read = (image[y.first :, x.first :], image.shape[1], y.length, x.length)
    run_routine("resizing.across", *read, x.table, x.table.shape[1], strip, narrowed, width)
    run_routine("resizing.down", narrowed, y.table, y.table.shape[1], result, height, width, channels)


@lru_cache(maxsize=256)
def _axis(size: int, start: float, end: float, count: int, interpolation: str) -> _Axis:
    start, length = float(np.float32(start)), float(np.float32(end) - np.float32(start))
    centres = start + (np.arange(count)[:, None] + 0.5) * (length / count)
    if interpolation == "nearest":
        # Summed step by step, so that a centre on the edge of a pixel falls the way that Pillow's does.
        walked = np.append(centres[0], np.full(count - 1, length / count)).cumsum()
        firsts = np.minimum(walked.astype(int), size - 1)[:, None]
        ends, weights = firsts + 1, np.ones(centres.shape)
    else:
        reach, weight_at = _FILTERS[interpolation]
        stretch = max(length / count, 1)
        firsts = np.maximum((centres - reach * stretch + 0.5).astype(int), 0)
        ends = np.minimum((centres + reach * stretch + 0.5).astype(int), size)
        taps = firsts + np.arange((ends - firsts).max())
        distances = np.abs(taps - centres + 0.5) / stretch
        weights = np.where((taps < ends) & (distances < reach), weight_at(distances), 0)
    weights = np.rint(weights / weights.sum(axis=1, keepdims=True) * (1 << WEIGHT_BITS))
    first = int(firsts[0, 0])
    table = np.hstack([firsts - first, ends - firsts, weights]).astype(np.int32)
    return _Axis(first, int(ends[-1, 0]) - first, table)
