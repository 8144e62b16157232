"""Rules that many operators share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import TypeAlias

import numpy as np

from dataflow_rt.ir.dims import Shape, broadcast_dims, differ
from dataflow_rt.ir.types import Array, TensorType

# For each input, the axis that carries the batch, or None.
BatchAxes: TypeAlias = Sequence[int | None]


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def broadcast_shapes(*shapes: Shape) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(reduce(broadcast_dims, column) for column in columns)[::-1]


def same_shape(x: TensorType, *_: TensorType | None) -> Shape:
    return x.shape


def same_shape_along(x: TensorType, *, axis: int) -> Shape:
    normalize_axis(axis, x.rank)
    return x.shape


def broadcast_shape(*inputs: TensorType | None) -> Shape:
    return broadcast_shapes(*(x.shape for x in inputs if x is not None))


def common_dtype(*inputs: TensorType | None) -> np.dtype | None:
    dtypes = {x.dtype for x in inputs if x is not None and x.dtype is not None}
    if len(dtypes) > 1:
        raise ValueError("its inputs must have one type")
    return next(iter(dtypes), None)


def any_axis(axes: BatchAxes, *_: TensorType | None) -> bool:
    """Row rule of an operator that never combines elements along an axis that survives."""
    return True


def leading_axis(axes: BatchAxes, *_: TensorType | None) -> bool:
    """Row rule of an operator whose first input is a batch, and whose others are parameters."""
    return axes[0] == 0 and all(axis is None for axis in axes[1:])


def across_axis(axes: BatchAxes, x: TensorType, *_: TensorType | None, axis: int) -> bool:
    """Row rule of an operator that works along `axis` of its first input, the others being parameters."""
    return axes[0] not in (None, normalize_axis(axis, x.rank)) and all(other is None for other in axes[1:])


def require_shape(name: str, x: TensorType | None, expected: Shape) -> None:
    """Refuse an input that is present and provably has another shape. Arrays are taken too."""
    if x is not None and (len(x.shape) != len(expected) or any(map(differ, x.shape, expected))):
        raise ValueError(f"{name} must have shape {expected}, and has {x.shape}")


def require_rank(name: str, x: TensorType, *ranks: int) -> None:
    if len(x.shape) not in ranks:
        raise ValueError(f"{name} must have rank {' or '.join(map(str, ranks))}, and has shape {x.shape}")


def require_broadcast(name: str, x: TensorType | None, target: Shape) -> None:
    """Refuse an input that is present and provably cannot be stretched to `target`."""
    if x is None:
        return
    pairs = zip(reversed(x.shape), reversed(target), strict=False)
    if len(x.shape) > len(target) or any(differ(dim, 1) and differ(dim, size) for dim, size in pairs):
        raise ValueError(f"{name} must broadcast to {target}, and has shape {x.shape}")


def require_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, and is {value!r}")


def rows_line_up(axes: BatchAxes, inputs: Sequence[TensorType | None], from_end: int) -> bool:
    """Whether each of some broadcast inputs carries the same rows at axis `-from_end`, or repeats there."""
    sizes = set()
    for axis, x in zip(axes, inputs, strict=False):
        if x is None:
            continue
        if axis is not None and x.rank - axis == from_end:
            sizes.add(x.shape[axis])
        elif axis is not None or (x.rank >= from_end and x.shape[-from_end] != 1):
            return False
    return len(sizes) == 1


def all_across_axis(axes: BatchAxes, *inputs: TensorType, axis: int) -> bool:
    """Row rule of an operator that works along `axis` of inputs that all hold the same rows."""
    if len(set(axes)) != 1 or axes[0] is None or axes[0] == normalize_axis(axis, inputs[0].rank):
        return False
    return len({x.shape[axes[0]] for x in inputs}) == 1


def matrices_rows(axes: BatchAxes, x: TensorType, *_: TensorType | None) -> bool:
    """Row rule of an operator that works on the last two axes."""
    return axes[0] is not None and axes[0] < x.rank - 2 and all(axis is None for axis in axes[1:])


def batch_at(*expected: int | None) -> Callable[..., bool]:
    """The row rule that each input present carries the batch at its given axis, and any others do not."""

    def rule(axes: BatchAxes, *inputs: TensorType | None) -> bool:
        wanted = [*expected, *[None] * len(inputs)]
        present = [
            (x, axis, want) for x, axis, want in zip(inputs, axes, wanted, strict=False) if x is not None
        ]
        sizes = {x.shape[axis] for x, axis, _ in present if axis is not None}
        return len(sizes) == 1 and all(axis == want for _, axis, want in present)

    return rule


def require_indices(name: str, indices: Array, count: int) -> None:
    """Refuse indices outside `range(count)`, for operators that do not count from the end."""
    for extreme in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not 0 <= extreme < count:
            raise IndexError(f"{name} must be at least 0 and below {count}, and holds {extreme}")
