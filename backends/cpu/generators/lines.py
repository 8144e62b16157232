"""Operators that work along one axis at a time, in whatever layout their input has."""

from __future__ import annotations

import math

import numpy as np

from dataflow_rt.backends.cpu.generators.launching import FLOAT32, is_float32, launch
from dataflow_rt.backends.cpu.generators.rows import axis_innermost
from dataflow_rt.backends.cpu.host import LANES, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.elements import DTYPES
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site, any_strides, channels_last
from dataflow_rt.ops.resize import CROP, resampling_steps
from dataflow_rt.scheduler.tensors import Tensor

_RESAMPLED_ELEMENTS = 4096


def _around(x: Tensor, axis: int) -> tuple[int, int, int]:
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


def _bands(site: Site, outer: int, inner: int) -> tuple[int, int]:
    """The widest band of the inner axis that leaves an item for each core, and the number of items."""
    band = round_up(math.ceil(inner / math.ceil(site.cores / outer)), LANES)
    return band, outer * math.ceil(inner / band)


def channel_moments(site: Site) -> None:
    lying = site.input(0, fits=any_strides)
    batch, channels, *spatial = lying.shape
    is_channels_last = lying.strides[1] == 1
    x = site.input(0, channels_last(len(lying.shape)) if is_channels_last else None)
    outer, inner = (batch, channels) if is_channels_last else (batch * channels, 1)
    (band, items), mean, variance = _bands(site, outer, inner), site.output(0), site.output(1)
    launch(
        site,
        load_kernel("lines.moments"),
        items,
        (mean, variance),
        flops=32 * x.size,
        x=x,
        length=math.prod(spatial),
        inner=inner,
        band=band,
        mean=mean,
        variance=variance,
    )


def is_plain_running_sum(operation: Operation) -> bool:
    x, axis = operation.operands
    is_plain = not operation.attributes["exclusive"] and not operation.attributes["reverse"]
    return is_plain and axis.is_constant and x.type.dtype in (np.float32, np.int32, np.int64)


def running_sum(site: Site) -> None:
    order = site.input(0, fits=any_strides).order
    x, y = site.input(0, order), site.output(0, order)
    outer, length, inner = _around(x, order.index(site.operand(1).type.ints()[0] % len(order)))
    band, items = _bands(site, outer, inner)
    kernel = load_kernel("lines.running_sum", DTYPES.index(x.dtype))
    launch(site, kernel, items, y, flops=32 * x.size, x=x, length=length, inner=inner, band=band, y=y)


def log_softmax(site: Site) -> None:
    order = axis_innermost(site)
    x = site.input(0, order)
    y, length = site.output(0, order, overwrite=[x]), x.shape[-1]
    launch(
        site,
        load_kernel("lines.log_softmax"),
        x.size // length,
        y,
        flops=64 * x.size,
        x=x,
        length=length,
        y=y,
    )


def is_plain_resize(operation: Operation) -> bool:
    x, *parameters = operation.operands
    crops = operation.attributes["coordinate_transformation_mode"] == CROP
    return x.type.dtype == FLOAT32 and not crops and all(operand.is_constant for operand in parameters)


def resize(site: Site) -> None:
    lying = site.input(0, fits=any_strides)
    order = lying.order
    parameters = (x and x.value for x in site.operation.input_types[1:])
    steps = resampling_steps(site.operand(0).type, *parameters, attributes=site.attributes)
    if not steps:
        return site.output_is(lying)
    x = site.input(0, order)
    for step in steps:
        axis, (taps, count) = order.index(step.axis), step.indices.shape
        outer, length, inner = _around(x, axis)
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        y = site.output(0, order) if step is steps[-1] else site.extra(shape)
        band = max(1, _RESAMPLED_ELEMENTS // inner)
        launch(
            site,
            load_kernel("lines.resample"),
            outer * math.ceil(count / band),
            y,
            flops=taps * y.size * (64 if inner == 1 else 8),
            x=x,
            length=length,
            inner=inner,
            count=count,
            band=band,
            taps=taps,
            indices=np.ascontiguousarray(step.indices, np.int64),
            weights=None if step.weights is None else np.ascontiguousarray(step.weights, np.float32),
            y=y,
        )
        x = y


GENERATORS = {
    "ChannelMoments": (channel_moments, is_float32),
    "CumSum": (running_sum, is_plain_running_sum),
    "LogSoftmax": (log_softmax, is_float32),
    "Resize": (resize, is_plain_resize),
}
