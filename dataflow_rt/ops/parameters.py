"""Reads the small tensors that steer an operator: axes, sizes and positions."""

from __future__ import annotations

from collections.abc import Iterable
from operator import index

from dataflow_rt.ir.dims import Dim, Shape, Sym, Undecided, differ, unknown
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.rules import normalize_axis

# NumPy's own limit.
MAX_RANK = 64


def read_dims(tensor: Array | TensorType) -> list[Dim]:
    """The elements of an array or of a type, so that one function serves a rule and `compute` alike."""
    return tensor.dims() if isinstance(tensor, TensorType) else tensor.ravel().tolist()


def read_ints(tensor: Array | TensorType) -> list[int]:
    return [index(element) for element in read_dims(tensor)]


def read_scalar(tensor: Array | TensorType, name: str) -> Dim:
    elements = read_dims(tensor)
    if len(elements) != 1:
        raise ValueError(f"{name} must be one number, and has {len(elements)}")
    return elements[0]


def read_sizes(tensor: Array | TensorType) -> list[Dim]:
    """The sizes that a tensor lists, or as many unknown ones."""
    if len(tensor.shape) > 1:
        raise ValueError(f"a list of sizes must have rank 1, and has rank {len(tensor.shape)}")
    if index(tensor.size) > MAX_RANK:
        raise ValueError(f"a tensor has at most {MAX_RANK} axes, and {tensor.size} were asked for")
    try:
        return read_dims(tensor)
    except Undecided:
        return list(unknown_shape(index(tensor.size)))


def unknown_shape(rank: int) -> Shape:
    return tuple(unknown() for _ in range(rank))


def distinct_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normalized = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normalized)) != len(normalized):
        raise ValueError(f"axes {list(normalized)} name an axis twice")
    return normalized


def with_size(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """The shape with one axis replaced by any number of others."""
    axis = normalize_axis(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def matching_shape(a: Shape, b: Shape, what: str) -> Shape:
    """The better known of two shapes that must be equal."""
    if len(a) != len(b) or any(map(differ, a, b)):
        raise ValueError(f"{what} must match, and are {list(a)} and {list(b)}")
    return tuple(left if isinstance(right, Sym) else right for left, right in zip(a, b, strict=True))
