"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow_rt.backends.cpu.generators.launching import (
    has_adjacent_columns,
    is_matrix,
    launch,
    row_count,
    row_stride,
)
from dataflow_rt.backends.cpu.generators.windows import POINTER_BYTES, window_of, window_table
from dataflow_rt.backends.cpu.host import LANES, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.lowering.site import ExtraScope, Site, channels_last
from dataflow_rt.native.loader import Kernel
from dataflow_rt.ops.pooling import window_counts
from dataflow_rt.ops.windows import Window
from dataflow_rt.scheduler.tensors import Tensor


def launch_per_channel(
    site: Site,
    kernel: Kernel,
    x: Tensor,
    window: Window,
    y: Tensor,
    also_writes: tuple[Tensor, ...] = (),
    **arguments: Any,
) -> None:
    pixels, channels, taps = row_count(y), y.shape[-1], math.prod(window.kernel)
    pixels_per_item = min(64, round_up(math.ceil(pixels / site.cores / 2), 8))
    launch(
        site,
        kernel,
        math.ceil(pixels / pixels_per_item),
        (y, *also_writes),
        flops=8 * taps * y.size,
        scratch_bytes=4 * round_up(channels, LANES) + POINTER_BYTES * taps * pixels_per_item,
        x=x,
        window=window_table(window, x),
        pixels=pixels,
        pixels_per_item=pixels_per_item,
        channels=channels,
        y=y,
        y_stride=row_stride(y),
        **arguments,
    )


def pooling(site: Site) -> None:
    """MaxPool without indices, and AveragePool."""
    order = channels_last(site.operand(0).type.rank)
    x, y = site.input(0, order, has_adjacent_columns), site.output(0, order, is_matrix)
    window = window_of(x.shape[1:-1], site.attributes["kernel_shape"], site.attributes)
    takes_maximum = site.operation.type == "MaxPool"
    if takes_maximum and site.has_backward("MaxPoolGradient"):
        winners = site.extra(y.shape, scope=ExtraScope.FORWARD_TO_BACKWARD)
        return pool_noting_winners(site, x, window, y, winners)
    factors = (
        None if takes_maximum else inverse_counts(window, x.shape[1:-1], site.attributes["count_include_pad"])
    )
    kernel = load_kernel("pooling.pool", int(takes_maximum))
    launch_per_channel(site, kernel, x, window, y, factors=factors, positions=math.prod(window.output))


def pool_noting_winners(site: Site, x: Tensor, window: Window, y: Tensor, winners: Tensor) -> None:
    kernel = load_kernel("spreading.pool_noting_winners")
    launch_per_channel(site, kernel, x, window, y, (winners,), winners=winners)


def inverse_counts(window: Window, spatial: Sequence[int], includes_padding: bool) -> np.ndarray:
    return (1 / window_counts(window, spatial, includes_padding)).astype(np.float32)
