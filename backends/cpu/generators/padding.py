"""Zeros written out in memory, where a window table cannot stand in for them."""

from __future__ import annotations

import numpy as np

from dataflow_rt.lowering.site import Site
from dataflow_rt.ops.windows import Window
from dataflow_rt.scheduler.tensors import Tensor


def padded_lines(site: Site, x: Tensor, window: Window) -> Tensor:
    """A contiguous copy with zeros at the ends of its lines, where the taps of a line lie side by side."""
    axis, before = len(x.shape) - 2, window.pads_before[-1]
    after = max(0, window.reach[-1] - before - x.shape[axis])
    if not before and not after and x.is_contiguous():
        return x
    padded = site.extra((*x.shape[:axis], before + x.shape[axis] + after, x.shape[-1]))
    site.permute(x, padded.narrowed(axis, before, x.shape[axis]))
    for start, length in (0, before), (before + x.shape[axis], after):
        if length:
            fill_with_zeros(site, padded.narrowed(axis, start, length))
    return padded


def fill_with_zeros(site: Site, target: Tensor) -> None:
    zero = Tensor.contiguous("zero", np.float32, (), np.zeros(4, np.uint8))
    site.permute(zero.broadcast_to(target.shape), target)
