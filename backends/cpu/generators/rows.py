"""Normalisations, softmax and reductions."""

from __future__ import annotations

import math

from dataflow_rt.backends.cpu.generators.launching import FLOAT32, is_matrix, launch, row_count, row_stride
from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.scheduler.tensors import Tensor


def has_full_parameters(norm: Operation) -> bool:
    """Whether the scale and bias each have exactly the normalised axes."""
    x, *parameters = norm.operands
    shape = x.type.shape[norm.attributes["axis"] :]
    return all(
        p.type.size == math.prod(map(int, shape)) and p.type.shape[-len(shape) :] == shape for p in parameters
    )


def normalization(site: Site) -> None:
    length = int(site.operand(1).type.size)
    is_last_axis = length == site.operand(0).type.shape[-1]
    fits = is_matrix if is_last_axis else Tensor.is_contiguous
    x = site.input(0, fits=fits)
    scale, bias = site.input(1), site.input(2) if site.has_input(2) else None
    y = site.output(fits=fits, overwrite=[x])
    launch(
        site,
        load_kernel("rows.normalize"),
        x.size // length,
        y,
        flops=32 * x.size,
        x=x,
        x_stride=row_stride(x) if is_last_axis else length,
        length=length,
        centres=int(site.operation.type == "LayerNormalization"),
        epsilon=site.attributes["epsilon"],
        scale=scale,
        bias=bias,
        y=y,
        y_stride=row_stride(y) if is_last_axis else length,
    )


def axis_innermost(site: Site) -> tuple[int, ...]:
    """The order that the input lies in, but with the operation's axis last."""
    lying = site.input(0, fits=any_strides).order
    axis = site.attributes["axis"] % len(lying)
    return (*(other for other in lying if other != axis), axis)


def softmax(site: Site) -> None:
    order = axis_innermost(site)
    x = site.input(0, order, is_matrix)
    y = site.output(0, order, is_matrix, overwrite=[x])
    launch(
        site,
        load_kernel("rows.softmax"),
        row_count(x),
        y,
        flops=64 * x.size,
        x=x,
        x_stride=row_stride(x),
        length=x.shape[-1],
        y=y,
        y_stride=row_stride(y),
    )


def reduced_axes(operation: Operation) -> list[int] | None:
    """The axes of a float32 reduction that has some, and knows them."""
    x, *axes = operation.operands
    if x.type.dtype != FLOAT32 or not all(operand.is_constant for operand in axes):
        return None
    if operation.type.startswith("Global"):
        return list(range(2, x.type.rank)) or None
    if axes:
        return sorted({axis % x.type.rank for axis in axes[0].type.ints()})
    return None if operation.attributes["noop_with_empty_axes"] else list(range(x.type.rank)) or None


def reduction(site: Site) -> None:
    axes = reduced_axes(site.operation) or []
    lying = site.input(0, fits=any_strides)
    order = lying.order
    # The reduced axes must be adjacent in memory, not counting axes of one element.
    moving = [axis in axes for axis in order if lying.shape[axis] > 1]
    if sum(here and not before for before, here in zip([False, *moving], moving, strict=False)) > 1:
        order = (*(axis for axis in order if axis not in axes), *axes)
    x = site.input(0, order)
    last = max((index for index, axis in enumerate(order) if axis in axes and x.shape[index] > 1), default=-1)
    length, inner = math.prod(lying.shape[axis] for axis in axes), math.prod(x.shape[last + 1 :])
    if site.operation.outputs[0].type.rank < len(order):
        kept = [axis for axis in range(len(order)) if axis not in axes]
        order = tuple(kept.index(axis) for axis in order if axis in kept)
    y = site.output(0, order)
    kind = site.operation.type
    launch(
        site,
        load_kernel("rows.reduce", int("Max" in kind)),
        y.size // inner * math.ceil(inner / LANES),
        y,
        x=x,
        length=length,
        inner=inner,
        factor=1 / length if kind in ("ReduceMean", "GlobalAveragePool") else 1.0,
        y=y,
    )
