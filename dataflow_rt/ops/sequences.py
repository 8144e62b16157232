"""Sequences, which are lists of arrays, and optionals, which are a value or None.

Their types have the elements' dtype and no shape.
"""

from __future__ import annotations

from itertools import accumulate, pairwise

import numpy as np

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.parameters import read_ints, read_scalar
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import common_dtype, normalize_axis

_FLOAT32 = np.dtype(np.float32)


def _scalar(*_: TensorType | None) -> Shape:
    return ()


def _as_sequence(value: Array) -> list[Array]:
    if not isinstance(value, list):
        raise TypeError("its first input must be a sequence")
    return value


def _index(position: Array, length: int, last: int) -> int:
    index = int(read_scalar(position, "the position"))
    if not -length <= index <= last:
        raise IndexError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


def _given_dtype(*, dtype: np.dtype | None) -> np.dtype:
    return _FLOAT32 if dtype is None else dtype


@operator("SequenceEmpty", dtype=_given_dtype)
def sequence_empty(xp: Namespace, *, dtype: np.dtype | None = None) -> list[Array]:
    return []


@operator("SequenceConstruct", dtype=common_dtype)
def sequence_construct(xp: Namespace, first: Array, *others: Array) -> list[Array]:
    return [first, *others]


@operator("SequenceLength", shape=_scalar, dtype=lambda _: np.int64)
def sequence_length(xp: Namespace, sequence: list[Array]) -> Array:
    return xp.asarray(len(_as_sequence(sequence)), np.int64)


@operator("SequenceAt")
def sequence_at(xp: Namespace, sequence: list[Array], position: Array) -> Array:
    return _as_sequence(sequence)[_index(position, len(sequence), len(sequence) - 1)]


@operator("SequenceInsert", dtype=lambda sequence, tensor, *_: common_dtype(sequence, tensor))
def sequence_insert(
    xp: Namespace, sequence: list[Array], tensor: Array, position: Array = None
) -> list[Array]:
    length = len(_as_sequence(sequence))
    index = length if position is None else _index(position, length, length)
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceErase")
def sequence_erase(xp: Namespace, sequence: list[Array], position: Array = None) -> list[Array]:
    length = len(_as_sequence(sequence))
    index = _index(np.array(-1) if position is None else position, length, length - 1)
    return sequence[:index] + sequence[index + 1 :]


def part_sizes(length: int, split: Array | TensorType | None) -> list[int]:
    """How SplitToSequence cuts an axis."""
    sizes = [1] if split is None else read_ints(split)
    if split is None or not split.shape:
        if sizes[0] < 1:
            raise ValueError(f"the size of a part must be positive, and is {sizes[0]}")
        whole, rest = divmod(length, sizes[0])
        return sizes * whole + [rest] * (rest > 0)
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise ValueError(f"size {length} cannot be split into parts of sizes {sizes}")
    return sizes


@operator("SplitToSequence")
def split_to_sequence(
    xp: Namespace, x: Array, split: Array = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = normalize_axis(axis, x.ndim)
    edges = accumulate(part_sizes(x.shape[axis], split), initial=0)
    parts = [x[(slice(None),) * axis + (slice(start, end),)] for start, end in pairwise(edges)]
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@operator("ConcatFromSequence")
def concat_from_sequence(xp: Namespace, sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return (xp.stack if new_axis else xp.concatenate)(_as_sequence(sequence), axis)


def _optional_dtype(x: TensorType | None = None, *, type: np.dtype | None) -> np.dtype | None:
    return x.dtype if x else type


@operator("Optional", dtype=_optional_dtype)
def optional(xp: Namespace, x: Array = None, *, type: np.dtype | None = None) -> Array:
    return x


@operator("OptionalHasElement", shape=_scalar, dtype=lambda *_: np.bool_)
def optional_has_element(xp: Namespace, x: Array = None) -> Array:
    return xp.asarray(x is not None)


@operator("OptionalGetElement")
def optional_get_element(xp: Namespace, x: Array) -> Array:
    if x is None:
        raise ValueError("the optional is empty")
    return x
