"""Convolutions whose output pixels fill only half a vector, taken two pixels at a time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.lowering.site import Site
from dataflow_rt.ops.windows import Window
from dataflow_rt.scheduler.tensors import Tensor


def takes_two_pixels(site: Site, window: Window) -> bool:
    _, weights, *others = site.operation.inputs
    return (
        all(x is None or x.is_constant for x in (weights, *others))
        and not site.has_input(3)
        and 2 * int(site.operand(1).type.shape[0]) <= LANES
        and window.output[-1] % 2 == 0
    )


def two_pixel_result(site: Site, order: tuple[int, ...]) -> tuple[np.ndarray | None, None, Tensor]:
    """The bias, the residual and the output."""
    y = site.output(0, order)
    *lines, columns, channels = y.shape
    y = replace(y, shape=(*lines, columns // 2, 2 * channels), strides=(*y.strides[:-2], 2 * channels, 1))
    return np.tile(site.operand(2).type.contents, 2) if site.has_input(2) else None, None, y


def two_pixel_window(window: Window) -> Window:
    """Over lines that are already padded."""
    lasts = {"strides": 2 * window.strides[-1], "pads_before": 0, "output": window.output[-1] // 2}
    return replace(window, **{name: (*getattr(window, name)[:-1], last) for name, last in lasts.items()})


def two_pixel_filters(weights: np.ndarray, stride: int) -> np.ndarray:
    """The filters, and the same again one stride further along the line."""
    outer = [(0, 0)] * (weights.ndim - 1)
    return np.concatenate([np.pad(weights, [*outer, margins]) for margins in ((0, stride), (stride, 0))])
