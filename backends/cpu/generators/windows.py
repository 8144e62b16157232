"""Writes the window tables that kernels/windows.py reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataflow_rt.backends.cpu.native.layout import PADDING
from dataflow_rt.ops.windows import Window, resolve_window
from dataflow_rt.scheduler.tensors import Tensor

POINTER_BYTES = 8


def window_of(spatial: Sequence[int], kernel: Sequence[int], attributes: Mapping[str, Any]) -> Window:
    """The window of a convolution or a pool with these attributes."""
    names = ("auto_pad", "strides", "dilations", "pads", "ceil_mode")
    return resolve_window(spatial, kernel, **{name: attributes[name] for name in names if name in attributes})


def window_table(window: Window, image: Tensor, column_taps: Sequence[int] | None = None) -> np.ndarray:
    """For a channels-last tensor. `column_taps` places the taps of the last axis, if they are uneven."""
    taps = [np.arange(size) * step for size, step in zip(window.kernel, window.dilations, strict=True)]
    if column_taps is not None:
        taps[-1] = np.array(column_taps)
    *line_axes, columns = (_offsets(window, image, axis, own) for axis, own in enumerate(taps))
    lines = np.zeros((1, 1), np.int64)
    for own in line_axes:
        both = np.maximum(lines[:, None, :, None] + own[None, :, None, :], PADDING)
        lines = both.reshape(len(lines) * len(own), -1)
    header = (*lines.shape[::-1], *columns.shape[::-1], image.strides[0])
    return np.concatenate([header, lines.ravel(), columns.ravel()], dtype=np.int64)


def _offsets(window: Window, image: Tensor, axis: int, taps: np.ndarray) -> np.ndarray:
    """[taps, outputs] along one spatial axis."""
    positions = taps[:, None] + (
        np.arange(window.output[axis]) * window.strides[axis] - window.pads_before[axis]
    )
    inside = (positions >= 0) & (positions < image.shape[axis + 1])
    return np.where(inside, positions * image.strides[axis + 1], PADDING)
