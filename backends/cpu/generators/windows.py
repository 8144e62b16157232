"""Writes the window tables that kernels/windows.py reads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow_rt.backends.cpu.native.layout import PADDING
from dataflow_rt.ops.windows import Window
from dataflow_rt.scheduler.tensors import Tensor

POINTER_BYTES = 8


def tap_positions(window: Window, axis: int) -> np.ndarray:
    """[taps, outputs]: where each tap falls along a spatial axis of the unpadded input."""
    taps = np.arange(window.kernel[axis]) * window.dilations[axis] - window.pads_before[axis]
    return taps[:, None] + np.arange(window.output[axis]) * window.strides[axis]


def window_table(window: Window, image: Tensor) -> np.ndarray:
    """For a channels-last tensor."""
    *line_axes, column_axis = range(len(window.kernel))
    lines, columns = _offsets(window, image, line_axes), _offsets(window, image, [column_axis])
    header = (*lines.shape[::-1], *columns.shape[::-1], image.strides[0])
    return np.concatenate([header, lines.ravel(), columns.ravel()], dtype=np.int64)


def _offsets(window: Window, image: Tensor, axes: Sequence[int]) -> np.ndarray:
    merged = np.zeros((1, 1), np.int64)
    for axis in axes:
        positions = tap_positions(window, axis)
        inside = (positions >= 0) & (positions < image.shape[axis + 1])
        own = np.where(inside, positions * image.strides[axis + 1], PADDING)
        both = np.maximum(merged[:, None, :, None] + own[None, :, None, :], PADDING)
        merged = both.reshape(len(merged) * len(own), -1)
    return merged
