"""Operators that only the compiler emits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow_rt.ir.dims import Dim
from dataflow_rt.ir.types import Array
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import any_axis, same_shape


@operator(
    "Dimensions", shape=lambda *, shape: shape, dtype=lambda *, dtype: dtype, symbolic=lambda *, dims: dims
)
def dimensions(xp: Namespace, *, dims: Sequence[Dim], dtype: np.dtype, shape: Sequence[int]) -> Array:
    """A tensor of expressions of the inputs' sizes. Binding puts numbers in their place."""
    return xp.asarray([int(dim) for dim in dims], dtype).reshape(shape)


@operator("Permute", shape=same_shape, rows=any_axis)
def permute(xp: Namespace, x: Array, *, source: str) -> Array:
    """The same tensor, brought from the backend called `source`."""
    return x
