"""Cutting tensors into parts, and joining them."""

from __future__ import annotations

from functools import reduce
from itertools import accumulate, pairwise
from operator import index
from typing import NamedTuple

from dataflow_rt.ir.dims import Dim, Shape, Sym, Undecided, ceil_div, differ, dim_max, dim_min, unknown
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import indexed_dtype
from dataflow_rt.ops.parameters import (
    distinct_axes,
    matching_shape,
    read_dims,
    read_ints,
    unknown_shape,
    with_size,
)
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import BatchAxes, across_axis, all_across_axis, common_dtype, normalize_axis

# Exporters write "to the end" as the largest int64, or the largest int32.
_FAR = 2**31 - 1


class _Cut(NamedTuple):
    start: Dim
    end: Dim
    step: int

    def of(self, size: int) -> slice:
        # Going backwards from before the first element, ONNX starts at that element; Python takes nothing.
        return slice(max(index(self.start), -size), index(self.end), self.step)

    def length(self, size: Dim) -> Dim:
        if not any(isinstance(dim, Sym) for dim in (size, self.start, self.end)):
            return len(range(size)[self.of(index(size))])
        try:
            span = self._forward_span(size) if self.step > 0 else self._backward_span(size)
        except Undecided:
            return unknown()
        return ceil_div(span, abs(self.step))

    def _forward_span(self, size: Dim) -> Dim:
        """The least distance from a lower limit to an upper one, which keeps the expression short."""
        lowers = [size + self.start, 0] if self.start < 0 else [self.start]
        uppers = (
            [size + self.end] if self.end < 0 else [size] if _is_far(self.end, size) else [self.end, size]
        )
        spans = [upper - lower for upper in uppers for lower in lowers]
        return reduce(dim_min, [span if span == size else dim_max(span, 0) for span in spans])

    def _backward_span(self, size: Dim) -> Dim:
        if self.start == -1 or _is_far(self.start, size):
            upper = size
        else:
            upper = dim_min(dim_max(size + self.start, 0) + 1 if self.start < 0 else self.start + 1, size)
        if _is_far(-self.end, size):
            return upper
        return dim_max(upper - (dim_max(size + self.end + 1, 0) if self.end < 0 else self.end + 1), 0)


def _is_far(position: Dim, size: Dim) -> bool:
    return isinstance(size, Sym) and not isinstance(position, Sym) and position >= _FAR


def _cut_axes(rank: int, starts: Array, axes: Array) -> tuple[int, ...]:
    return distinct_axes(range(index(starts.size)) if axes is None else read_ints(axes), rank)


def _cuts(rank: int, starts: Array, ends: Array, axes: Array = None, steps: Array = None) -> dict[int, _Cut]:
    """The cut along each axis, from arrays or from types."""
    cut_axes = _cut_axes(rank, starts, axes)
    strides = [1] * len(cut_axes) if steps is None else read_ints(steps)
    if (
        differ(starts.size, len(cut_axes))
        or differ(ends.size, len(cut_axes))
        or len(strides) != len(cut_axes)
    ):
        raise ValueError("starts, ends, axes and steps must have the same length")
    if 0 in strides:
        raise ValueError("a step must not be 0")
    return dict(zip(cut_axes, map(_Cut, read_dims(starts), read_dims(ends), strides), strict=True))


def _slice_shape(
    x: TensorType,
    starts: TensorType,
    ends: TensorType,
    axes: TensorType | None = None,
    steps: TensorType | None = None,
) -> Shape:
    try:
        cut_axes = _cut_axes(x.rank, starts, axes)
    except Undecided:
        return unknown_shape(x.rank)
    try:
        cuts = _cuts(x.rank, starts, ends, axes, steps)
    except Undecided:
        return tuple(unknown() if axis in cut_axes else size for axis, size in enumerate(x.shape))
    return tuple(cuts[axis].length(size) if axis in cuts else size for axis, size in enumerate(x.shape))


def _slice_rows(axes: BatchAxes, x: TensorType, *parameters: TensorType | None) -> bool:
    if axes[0] is None or any(axis is not None for axis in axes[1:]):
        return False
    cut, size = _cuts(x.rank, *parameters).get(axes[0]), x.shape[axes[0]]
    return cut is None or (cut.step == 1 and cut.length(size) == size)


@operator("Slice", shape=_slice_shape, dtype=indexed_dtype, rows=_slice_rows, symbolic=True, view=True)
def slice_(
    xp: Namespace, x: Array, starts: Array, ends: Array, axes: Array = None, steps: Array = None
) -> Array:
    cuts = _cuts(x.ndim, starts, ends, axes, steps)
    return x[(*(cuts[axis].of(n) if axis in cuts else slice(None) for axis, n in enumerate(x.shape)), ...)]


def _part_sizes(
    size: Dim, split: Array | TensorType | None, num_outputs: int | None, count: int
) -> list[Dim]:
    if split is None:
        if num_outputs is not None and num_outputs < max(count, 1):
            raise ValueError(f"num_outputs is {num_outputs}, and it has {count} outputs")
        parts = num_outputs or count
        part = ceil_div(size, parts)
        if part * parts == size:
            return [part] * count
        return [dim_min(part, dim_max(size - part * i, 0)) if i else part for i in range(count)]
    sizes = read_dims(split)
    if len(sizes) < count or differ(sum(sizes), size) or any(isinstance(n, int) and n < 0 for n in sizes):
        raise ValueError(f"size {size} cannot be split into {count} parts of sizes {sizes}")
    return sizes[:count]


def _split_shapes(
    x: TensorType, split: TensorType | None = None, *, axis: int, num_outputs: int | None, output_count: int
) -> list[Shape]:
    size = x.shape[normalize_axis(axis, x.rank)]
    try:
        sizes = _part_sizes(size, split, num_outputs, output_count)
    except Undecided:
        sizes = list(unknown_shape(output_count))
    return [with_size(x.shape, axis, part) for part in sizes]


@operator("Split", shape=_split_shapes, dtype=indexed_dtype, rows=across_axis, symbolic=True, view=True)
def split_(
    xp: Namespace,
    x: Array,
    split: Array = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim)
    edges = accumulate(_part_sizes(x.shape[axis], split, num_outputs, output_count), initial=0)
    return tuple(x[(slice(None),) * axis + (slice(start, end),)] for start, end in pairwise(edges))


def _concat_shape(*inputs: TensorType, axis: int) -> Shape:
    if None in inputs:
        raise ValueError("none of its inputs may be omitted")
    shapes = [x.known_shape for x in inputs if x.known_shape is not None] or [inputs[0].shape]
    others = reduce(
        lambda a, b: matching_shape(a, b, f"the sizes beside axis {axis}"),
        [with_size(shape, axis) for shape in shapes],
    )
    axis = normalize_axis(axis, len(shapes[0]))
    size = sum(shape[axis] for shape in shapes) if len(shapes) == len(inputs) else unknown()
    return (*others[:axis], size, *others[axis:])


@operator("Concat", shape=_concat_shape, dtype=common_dtype, rows=all_across_axis, symbolic=True)
def concat(xp: Namespace, first: Array, *rest: Array, axis: int) -> Array:
    return xp.concatenate((first, *rest), axis)


@gradient("Slice", inputs=1)
def _slice_gradient(
    op: Backward,
    g: Operand,
    x: Operand,
    starts: Operand,
    ends: Operand,
    axes: Operand | None = None,
    steps: Operand | None = None,
) -> Gradients:
    """Each cut is a Gather of the positions that it leaves."""
    for place, axis in enumerate(_cut_axes(x.type.rank, starts.type, axes and axes.type)):
        size = op.size(x, axis)
        start, end, step = (each and op("Gather", each, [place]) for each in (starts, ends, steps))
        positions = op("Slice", op("Range", 0, op("Squeeze", size), 1), start, end, None, step)
        g = op("GatherGradient", g, positions, size, axis=axis)
    return g


@gradient("Split", inputs=1, all_outputs=True)
def _split_gradient(op: Backward, parts: list[Operand], x: Operand, *_: Operand, axis: int) -> Gradients:
    joined = op("Concat", *parts, axis=axis)
    if joined.type.shape == x.type.shape:
        return joined
    unused = op("Sub", op.size(x, axis), op.size(joined, axis))  # A node may leave out its last outputs.
    return op.reshaped(op("Pad", joined, op("Concat", [0], unused, axis=0), None, [axis]), x)


@gradient("Concat")
def _concat_gradient(op: Backward, g: Operand, *parts: Operand, axis: int) -> Gradients:
    sizes = op("Concat", *(op.size(part, axis) for part in parts), axis=0)
    return op.builder.add("Split", [g, sizes], {"axis": axis}, outputs=len(parts))
